/* Mapped files that change under their reader. */
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/watch.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { SIZE = 1 << 17, FILLING = 7, HANDLED = 42 };

/* It is dated long ago, so that a write shows however coarse the clock is. */
static rq_mapping map_new(const char *name)
{
    static uint8_t bytes[SIZE];
    const rq_path path = scratch_path(name);
    rq_mapping file;
    rq_error err;
    assert_ok(rq_file_write(path.text, memset(bytes, FILLING, SIZE), SIZE, &err), err);
    assert_int_equal(utimensat(AT_FDCWD, path.text, (struct timespec[2]){0}, 0), 0);
    assert_ok(rq_file_map(&file, path.text, &err), err);
    return file;
}

static void test_a_write_is_noticed_and_nothing_is_committed(void **state)
{
    (void)state;
    rq_mapping file = map_new("written"), other = map_new("other");
    rq_error err;
    const int fd = open(scratch_path("written").text, O_WRONLY | O_CLOEXEC);
    assert_ok(rq_watch_check_all(&err), err);
    assert_int_equal(pwrite(fd, "x", 1, SIZE / 2), 1);
    assert_refused(rq_watch_check(file.data, &err), &err, RQ_ERR_IO, "written was changed");
    assert_int_equal(futimens(fd, (struct timespec[2]){0}), 0);
    close(fd);

    assert_ok(rq_watch_check(other.data, &err), err);
    const rq_path output = scratch_path("output");
    assert_refused(rq_file_write(output.text, "", 0, &err), &err, RQ_ERR_IO, "was changed");
    assert_false(rq_is_file(output.text));
    rq_file_unmap(&file);
    assert_ok(rq_watch_check_all(&err), err);
    rq_file_unmap(&other);
}

static void test_a_file_cut_short_reads_as_zeros(void **state)
{
    (void)state;
    rq_mapping file = map_new("cut");
    rq_error err;
    assert_int_equal(truncate(scratch_path("cut").text, 1), 0);
    assert_int_equal(file.data[SIZE - 1], 0);
    assert_refused(rq_watch_check(file.data, &err), &err, RQ_ERR_IO, "cut was changed");
    rq_file_unmap(&file);
}

static void test_names_and_permissions_may_change(void **state)
{
    (void)state;
    rq_mapping file = map_new("named");
    const rq_path path = scratch_path("named"), second = scratch_path("second");
    rq_error err;
    assert_int_equal(chmod(path.text, 0400), 0);
    assert_int_equal(link(path.text, second.text), 0);
    assert_ok(rq_file_write(path.text, "new", 3, &err), err);
    assert_int_equal(unlink(second.text), 0);
    assert_ok(rq_watch_check(file.data, &err), err);
    assert_int_equal(file.data[SIZE - 1], FILLING);
    rq_file_unmap(&file);
}

static void test_evicted_pages_leave_the_cache_and_stay_readable(void **state)
{
    (void)state;
    static uint8_t other[SIZE], resident[SIZE];
    rq_file_evict(memset(other, FILLING, SIZE), SIZE);
    assert_int_equal(other[SIZE / 2], FILLING);

    struct statfs disk;
    assert_int_equal(statfs(scratch_path("").text, &disk), 0);
    if (disk.f_type == TMPFS_MAGIC) /* its cache is the only copy */
        skip();
    rq_mapping file = map_new("evicted");
    assert_memory_equal(file.data, other, SIZE);
    rq_file_evict(file.data, SIZE);
    assert_int_equal(mincore((void *)file.data, SIZE, resident), 0);
    for (int page = 0; page < SIZE / getpagesize(); page++)
        assert_false(resident[page] & 1);
    assert_memory_equal(file.data, other, SIZE);
    rq_file_unmap(&file);
}

static void leave(int number)
{
    (void)number;
    _exit(HANDLED);
}

static int status_after_bus_error(void (*handler)(int))
{
    const pid_t child = fork();
    if (child == 0) {
        signal(SIGBUS, handler);
        map_new("idle");
        raise(SIGBUS);
        _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    return status;
}

static void test_other_bus_errors_go_where_they_went(void **state)
{
    (void)state;
    struct sigaction before, after;
    sigaction(SIGBUS, NULL, &before);
    rq_mapping file = map_new("idle");
    rq_file_unmap(&file);
    sigaction(SIGBUS, NULL, &after);
    assert_true(before.sa_handler == after.sa_handler);

    assert_int_equal(WEXITSTATUS(status_after_bus_error(leave)), HANDLED);
    assert_int_equal(WTERMSIG(status_after_bus_error(SIG_DFL)), SIGBUS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_write_is_noticed_and_nothing_is_committed),
        cmocka_unit_test(test_a_file_cut_short_reads_as_zeros),
        cmocka_unit_test(test_names_and_permissions_may_change),
        cmocka_unit_test(test_evicted_pages_leave_the_cache_and_stay_readable),
        cmocka_unit_test(test_other_bus_errors_go_where_they_went),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
