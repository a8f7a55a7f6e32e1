/* The disk cache: restarts, limits, damage and crashes. The rig checks each reply. */
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/rig.h"
#include "support/scratch.h"

enum { LENGTH = 3000, REPLY = 20, HEADER_BYTES = 1104, ROOMY = 1 << 30 };
enum { PAGE_FILE = HEADER_BYTES + 8 * RQ_PAGE_TOKENS };

static void open_in(rig *r, const char *name, size_t limit, uint64_t key)
{
    const rq_path folder = scratch_path(name);
    rig_open(r, (rig_options){.spill = {0, folder.text, limit}, .key = key});
}

/* Returns how many tokens of the prompt were computed. */
static int ask(rig *r, uint64_t seed, int length)
{
    client c = {0};
    client_add(&c, seed, length);
    const int computed = client_ask(&c, r, REPLY);
    client_free(&c);
    return computed;
}

static int ask_after_restart(const char *name, uint64_t key)
{
    rig r;
    open_in(&r, name, ROOMY, key);
    const int computed = ask(&r, 1, LENGTH);
    rig_close(&r);
    return computed;
}

static glob_t files_in(const char *name)
{
    glob_t found = {0};
    glob(rq_path_format("%s/*/*", scratch_path(name).text).text, 0, NULL, &found);
    return found;
}

/* Checks on the way that every file is private. */
static size_t bytes_in(const char *name)
{
    glob_t files = files_in(name);
    size_t bytes = 0;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        struct stat file, folder;
        assert_int_equal(stat(files.gl_pathv[i], &file), 0);
        assert_int_equal(stat(rq_path_parent(files.gl_pathv[i]).text, &folder), 0);
        assert_int_equal((file.st_mode | folder.st_mode) & 077, 0);
        bytes += file.st_size;
    }
    globfree(&files);
    return bytes;
}

static void test_a_prefix_outlives_a_restart_for_its_own_model(void **state)
{
    (void)state;
    assert_int_equal(ask_after_restart("restart", 1), LENGTH);
    const size_t bytes = bytes_in("restart");
    assert_int_equal(ask_after_restart("restart", 1), 1);
    assert_int_equal(bytes_in("restart"), bytes);
    assert_int_equal(ask_after_restart("restart", 2), LENGTH);
    assert_int_equal(ask_after_restart("restart", 1), 1);
}

static void test_salts_stay_apart_across_a_restart(void **state)
{
    (void)state;
    const uint64_t salts[] = {rq_cache_salt("one", 3), 0, rq_cache_salt("two", 3)};
    for (size_t known = 0; known < RQ_COUNT(salts); known++) {
        rig r;
        open_in(&r, "salted", ROOMY, 0);
        for (size_t i = 0; i <= known; i++) {
            client c = {.request.cache_salt = salts[i]};
            client_add(&c, 1, LENGTH);
            assert_int_equal(client_ask(&c, &r, REPLY), i < known ? 1 : LENGTH);
            client_free(&c);
        }
        rig_close(&r);
    }
}

static void test_files_of_another_model_are_discarded(void **state)
{
    (void)state;
    ask_after_restart("foreign", 1);
    assert_int_equal(rename(scratch_path("foreign/v1-0000000000000001").text,
                            scratch_path("foreign/v1-0000000000000002").text),
                     0);
    rig r;
    open_in(&r, "foreign", ROOMY, 2);
    assert_int_equal(bytes_in("foreign"), 0);
    rig_close(&r);
}

static void test_two_processes_cannot_share_a_folder(void **state)
{
    (void)state;
    rig r;
    open_in(&r, "locked", ROOMY, 0);
    const rq_path folder = scratch_path("locked");
    const rq_prefix_cache_options options = {SCRIPT_SIZES, 4, 4, .spill = {0, folder.text, ROOMY}};
    rq_prefix_cache *second;
    rq_error err;
    assert_refused(rq_prefix_cache_open(&second, &r.be->base, &options, &err), &err, RQ_ERR_IO,
                   "another process");
    rig_close(&r);
}

typedef enum { HEADER_BYTE, PAYLOAD_BYTE, CUT_SHORT, DELETED, DAMAGE_KINDS } damage;

static void spoil(const char *path, damage kind)
{
    FILE *file = fopen(path, "r+b");
    assert_non_null(file);
    const long at = kind == HEADER_BYTE ? HEADER_BYTES / 2 : HEADER_BYTES + 3;
    fseek(file, at, SEEK_SET);
    const int byte = fgetc(file);
    fseek(file, at, SEEK_SET);
    fputc(kind <= PAYLOAD_BYTE ? byte ^ 1 : byte, file);
    fclose(file);
    if (kind >= CUT_SHORT)
        assert_int_equal(kind == DELETED ? unlink(path) : truncate(path, at), 0);
}

/* Each file in turn, before a start and then under a running engine. */
static void test_a_damaged_file_costs_one_recomputation(void **state)
{
    (void)state;
    uint64_t failures = 0;
    for (size_t trial = 0; trial < 2 * DAMAGE_KINDS * 17; trial++) {
        const rq_path name = rq_path_format("damage-%zu", trial);
        const bool running = trial % 2;
        ask_after_restart(name.text, 0);
        glob_t files = files_in(name.text);
        assert_int_equal(files.gl_pathc, 17);
        rig r;
        if (running)
            open_in(&r, name.text, ROOMY, 0);
        spoil(files.gl_pathv[trial / 2 / DAMAGE_KINDS], trial / 2 % DAMAGE_KINDS);
        globfree(&files);
        if (!running)
            open_in(&r, name.text, ROOMY, 0);
        ask(&r, 1, LENGTH);
        assert_in_range(rig_statistics(&r).disk_failures, 0, 1);
        failures += rig_statistics(&r).disk_failures;
        rig_close(&r);
        assert_int_equal(ask_after_restart(name.text, 0), 1);
    }
    assert_true(failures > 17); /* the rest was found at start, or was not needed */
}

static void test_writing_grows_with_the_new_tokens(void **state)
{
    (void)state;
    enum { TURNS = 50, TURN = 1000 };
    rig r;
    client c = {0};
    open_in(&r, "growth", ROOMY, 0);
    for (int turn = 0; turn < TURNS; turn++) {
        client_add(&c, turn, TURN);
        client_ask(&c, &r, REPLY);
    }
    const rq_statistics s = rig_statistics(&r);
    /* The full pages once; then, each turn, two part-filled ones and their tails. */
    assert_true(s.disk_written_bytes <= (c.tokens.count / RQ_PAGE_TOKENS + 4 * TURNS) * PAGE_FILE);
    assert_int_equal(s.disk_written_bytes, s.disk_bytes);
    assert_int_equal(s.disk_bytes, bytes_in("growth"));
    client_free(&c);
    rig_close(&r);
}

static void test_a_preamble_outlives_one_offs_on_a_full_disk(void **state)
{
    (void)state;
    enum { PREAMBLE = 2000, LIMIT = 40 * PAGE_FILE };
    rig r;
    open_in(&r, "full", LIMIT, 0);
    for (int i = 0; i < 40; i++) {
        client c = {.request.preamble = i % 4 ? 0 : PREAMBLE};
        client_add(&c, 1, (int)c.request.preamble);
        client_add(&c, 100 + i, LENGTH);
        client_ask(&c, &r, REPLY);
        client_free(&c);
        assert_in_range(bytes_in("full"), 1, LIMIT);
    }
    const uint64_t written = rig_statistics(&r).disk_written_bytes;
    ask(&r, 2, 100);
    assert_int_equal(rig_statistics(&r).disk_written_bytes, written);
    rig_close(&r);

    open_in(&r, "full", LIMIT / 2, 0);
    assert_in_range(bytes_in("full"), 1, LIMIT / 2);
    assert_int_equal(ask(&r, 1, PREAMBLE + 10), 10);
    rig_close(&r);
}

static void test_what_can_never_fit_is_not_written(void **state)
{
    (void)state;
    rig r;
    open_in(&r, "small", 5 * PAGE_FILE, 0);
    ask(&r, 1, LENGTH);
    assert_int_equal(rig_statistics(&r).disk_written_bytes, 0);
    rig_close(&r);
}

/* A limit on the size of files cuts a write short, just as a full disk does. */
static void test_failing_writes_are_told_and_leave_nothing_behind(void **state)
{
    (void)state;
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    rig r;
    open_in(&r, "no-space", ROOMY, 0);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){PAGE_FILE / 2, before.rlim_max});
    ask(&r, 2, LENGTH);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_true(rig_statistics(&r).disk_failures > 1);
    assert_int_equal(r.notice_count, 1);
    assert_non_null(strstr(r.notice, "no-space: File too large"));
    assert_int_equal(bytes_in("no-space") + rig_statistics(&r).disk_bytes, 0);
    assert_int_equal(ask(&r, 2, LENGTH), 1);
    ask(&r, 1, LENGTH);
    rig_close(&r);
    assert_int_equal(ask_after_restart("no-space", 0), 1);
}

/* While this is held, the disk does not answer: the cache's writer comes here, not to libc. */
static pthread_mutex_t disk = PTHREAD_MUTEX_INITIALIZER;

ssize_t write(int fd, const void *buf, size_t n)
{
    pthread_mutex_lock(&disk);
    pthread_mutex_unlock(&disk);
    return writev(fd, &(struct iovec){(void *)buf, n}, 1);
}

static void test_a_stalled_disk_does_not_stall_decoding(void **state)
{
    (void)state;
    rig r;
    client c = {0};
    open_in(&r, "stalled", ROOMY, 0);
    client_add(&c, 1, LENGTH);
    client_submit(&c, &r, LENGTH);
    pthread_mutex_lock(&disk);
    while (!c.finish)
        rig_step(&r);
    const size_t handed_over = rig_statistics(&r).disk_written_bytes;
    pthread_mutex_unlock(&disk);
    assert_int_equal(handed_over, PAGE_FILE);
    assert_int_equal(c.usage.generated_tokens, LENGTH);
    rig_drain(&r);
    client_collect(&c);
    client_free(&c);
    rig_close(&r);
    assert_int_equal(ask_after_restart("stalled", 0), 1);
}

static void test_a_kill_at_any_moment_leaves_a_sound_cache(void **state)
{
    (void)state;
    enum { KILLS = 20, PROMPTS = 30, LIMIT = 200 * PAGE_FILE };
    long reused = 0;
    scratch_path("killed");
    for (int round = 0; round < KILLS; round++) {
        int ready[2];
        assert_int_equal(pipe(ready), 0);
        rig r;
        const pid_t child = fork();
        if (child == 0) {
            open_in(&r, "killed", LIMIT, 0);
            for (int i = 0;; i++) {
                ask(&r, round * PROMPTS + i, LENGTH);
                if (i == 0)
                    close(ready[1]);
            }
        }
        close(ready[1]);
        assert_int_equal(read(ready[0], &(char){0}, 1), 0);
        close(ready[0]);
        usleep(rq_mix64(round) % 5000);
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);

        open_in(&r, "killed", LIMIT, 0);
        assert_int_equal(bytes_in("killed"), rig_statistics(&r).disk_bytes);
        for (int i = 0; i < PROMPTS / 3; i++)
            reused += LENGTH - ask(&r, round * PROMPTS + i, LENGTH);
        rig_close(&r);
    }
    assert_true(reused > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_prefix_outlives_a_restart_for_its_own_model),
        cmocka_unit_test(test_salts_stay_apart_across_a_restart),
        cmocka_unit_test(test_files_of_another_model_are_discarded),
        cmocka_unit_test(test_two_processes_cannot_share_a_folder),
        cmocka_unit_test(test_a_damaged_file_costs_one_recomputation),
        cmocka_unit_test(test_writing_grows_with_the_new_tokens),
        cmocka_unit_test(test_a_preamble_outlives_one_offs_on_a_full_disk),
        cmocka_unit_test(test_what_can_never_fit_is_not_written),
        cmocka_unit_test(test_failing_writes_are_told_and_leave_nothing_behind),
        cmocka_unit_test(test_a_stalled_disk_does_not_stall_decoding),
        cmocka_unit_test(test_a_kill_at_any_moment_leaves_a_sound_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
