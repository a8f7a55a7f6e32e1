/* A model's file that changes under a running engine. */
#include <fcntl.h>
#include <glob.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/startup.h"
#include "support/golden.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { PROMPT = 70, REPLY = 8, SOUND_TOKENS = 3, BATCH = 64 };

typedef enum { OVERWRITE, TRUNCATE, RENAME } change;

typedef struct {
    rq_path file;
    change how;
    bool scores;
    int32_t tokens[REPLY];
    int heard, scored;
    rq_finish finish;
    rq_error error;
} trial;

/* Dated long ago, so that a write shows however coarse the clock is. */
static rq_path copy_model(const char *name)
{
    const rq_path folder = scratch_path(name);
    rq_buffer names;
    rq_error err;
    assert_ok(rq_make_folder(folder.text, &err), err);
    assert_ok(rq_folder_list(&names, DEMO_DSPARK, "*", &err), err);
    for (const char *file = names.data; file < names.data + names.size; file += strlen(file) + 1) {
        const rq_path copy = rq_path_format("%s/%s", folder.text, file);
        rq_mapping from;
        assert_ok(rq_file_map(&from, rq_path_format(DEMO_DSPARK "/%s", file).text, &err), err);
        assert_ok(rq_file_write(copy.text, from.data, from.size, &err), err);
        assert_int_equal(utimensat(AT_FDCWD, copy.text, (struct timespec[2]){0}, 0), 0);
        rq_file_unmap(&from);
    }
    rq_buffer_free(&names);
    return folder;
}

static void make_change(const trial *t)
{
    if (t->how == RENAME) {
        rq_file_write(t->file.text, "other", strlen("other"), NULL);
        return;
    }
    const int fd = open(t->file.text, O_WRONLY | O_CLOEXEC | (t->how == TRUNCATE ? O_TRUNC : 0));
    uint64_t noise[1024];
    for (off_t end = lseek(fd, 0, SEEK_END), at = 0; at + (off_t)sizeof noise <= end;) {
        for (size_t i = 0; i < RQ_COUNT(noise); i++)
            noise[i] = rq_mix64(at + i);
        at += pwrite(fd, noise, sizeof noise, at);
    }
    close(fd);
}

/* The change comes between two steps, so the next one computes with it. */
static bool hear(void *user, const rq_event *event)
{
    trial *t = user;
    if (event->kind == RQ_EVENT_TOKEN)
        t->tokens[t->heard++] = event->chosen.token;
    t->scored += event->kind == RQ_EVENT_PROMPT_TOKEN;
    const bool due = t->scores ? event->kind == RQ_EVENT_PROGRESS && t->scored == BATCH
                               : event->kind == RQ_EVENT_TOKEN && t->heard == SOUND_TOKENS;
    if (due && t->file.text[0])
        make_change(t);
    t->finish = event->finish;
    if (event->error)
        t->error = *event->error;
    return true;
}

/* cmocka sets its own handler of SIGBUS around each test, so no engine lasts from one to another.
 */
static rq_engine *start(const char *model, const char *cache)
{
    const rq_engine_settings settings = {
        .plan = {.threads = 1, .context = 2 * PROMPT, .batch_rows = BATCH, .pool = RQ_POOL_SMALL},
        .draft = "model",
        .draft_tokens = 1,
        .spill = {0, cache, RQ_DEFAULT_DISK_BYTES}};
    rq_startup s;
    rq_engine *engine;
    rq_error err;
    assert_ok(rq_startup_prepare(&s, model, &settings, &err), err);
    assert_ok(rq_engine_start(&engine, s.model, &s.plan, &s.config, &err), err);
    return engine;
}

static rq_status ask(trial *t, rq_engine *engine)
{
    const rq_request request = {.prompt = golden_prompts()[GOLDEN_PROSE].ids,
                                .prompt_length = PROMPT,
                                .max_tokens = REPLY,
                                .sampling = {.top_p = 1, .repetition_penalty = 1},
                                .prompt_logprobs = t->scores,
                                .listener = hear,
                                .user = t};
    rq_job *job;
    RQ_TRY(rq_engine_submit(&job, engine, &request, &t->error));
    rq_job_wait(job);
    rq_job_close(job);
    return t->error.status;
}

static trial untouched;

static int ask_untouched(void **state)
{
    (void)state;
    rq_engine *engine = start(DEMO_DSPARK, NULL);
    const rq_status status = ask(&untouched, engine);
    rq_engine_close(engine);
    return status;
}

static void assert_stops(const char *file, change how, bool scores)
{
    const rq_path name = rq_path_format("%s-%d-%d", file, how, scores);
    const rq_path model = copy_model(name.text), cache = rq_path_format("%s/cache", model.text);
    trial t = {.file = rq_path_format("%s/%s", model.text, file), .how = how, .scores = scores};
    rq_engine *engine = start(model.text, cache.text);
    assert_refused(ask(&t, engine), &t.error, RQ_ERR_IO, t.file.text);
    assert_int_equal(t.finish, RQ_FINISH_ERROR);
    assert_int_equal(t.scored, scores ? BATCH : 0);
    assert_true(t.heard <= (scores ? 0 : SOUND_TOKENS + 1)); /* a draft came with the last */
    assert_memory_equal(t.tokens, untouched.tokens, t.heard * sizeof *t.tokens);

    trial later = {0};
    assert_refused(ask(&later, engine), &later.error, RQ_ERR_IO, "was changed");
    assert_int_equal(later.finish, RQ_FINISH_NONE);
    rq_engine_close(engine);
    glob_t saved = {0};
    assert_int_equal(glob(rq_path_format("%s/*/*", cache.text).text, 0, NULL, &saved),
                     GLOB_NOMATCH);
    globfree(&saved);
}

static void test_any_part_overwritten_or_cut_short_stops_the_engine(void **state)
{
    (void)state;
    static const char *const FILES[] = {"model-00001-of-00002.safetensors",
                                        "model-00002-of-00002.safetensors",
                                        "model-dspark.safetensors"};
    for (size_t i = 0; i < RQ_COUNT(FILES); i++) {
        assert_stops(FILES[i], OVERWRITE, false);
        assert_stops(FILES[i], TRUNCATE, false);
    }
    assert_stops(FILES[1], TRUNCATE, true);
}

static void test_a_change_is_noticed_while_idle(void **state)
{
    (void)state;
    const rq_path model = copy_model("idle");
    trial t = {.file = rq_path_format("%s/model-dspark.safetensors", model.text), .how = TRUNCATE};
    rq_engine *engine = start(model.text, NULL);
    assert_ok(rq_engine_failure(engine, &t.error), t.error);
    make_change(&t);
    assert_refused(rq_engine_failure(engine, &t.error), &t.error, RQ_ERR_IO, t.file.text);
    rq_engine_close(engine);
}

static void test_replacing_by_rename_is_harmless(void **state)
{
    (void)state;
    const rq_path model = copy_model("renamed");
    trial t = {.file = rq_path_format("%s/model-00001-of-00002.safetensors", model.text),
               .how = RENAME};
    rq_engine *engine = start(model.text, NULL);
    assert_ok(ask(&t, engine), t.error);
    assert_memory_equal(t.tokens, untouched.tokens, sizeof t.tokens);
    rq_engine_close(engine);
    struct stat now;
    assert_true(stat(t.file.text, &now) == 0 && now.st_size == strlen("other"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_part_overwritten_or_cut_short_stops_the_engine),
        cmocka_unit_test(test_a_change_is_noticed_while_idle),
        cmocka_unit_test(test_replacing_by_rename_is_harmless),
    };
    return cmocka_run_group_tests(tests, ask_untouched, NULL);
}
