/* What a port must keep true. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/os.h"
#include "support/testing.h"

static short events_now(int fd, short wanted)
{
    struct pollfd watched = {fd, wanted, 0};
    assert_true(poll(&watched, 1, 0) >= 0);
    return watched.revents;
}

static void test_a_semaphore_counts_its_posts(void **state)
{
    (void)state;
    rq_semaphore semaphore;
    rq_semaphore_init(&semaphore);
    rq_semaphore_post(&semaphore);
    rq_semaphore_post(&semaphore);
    assert_true(rq_semaphore_wait(&semaphore));
    assert_true(rq_semaphore_wait_for(&semaphore, 0));
    assert_false(rq_semaphore_wait_for(&semaphore, 0.001));
    rq_semaphore_destroy(&semaphore);
}

typedef struct {
    rq_latch latch;
    bool written;
} handover;

static void *write_and_open(void *user)
{
    handover *h = user;
    h->written = true;
    rq_latch_open(&h->latch);
    return NULL;
}

static void test_a_latch_stays_open(void **state)
{
    (void)state;
    handover h = {0};
    pthread_t thread;
    rq_latch_init(&h.latch);
    assert_int_equal(pthread_create(&thread, NULL, write_and_open, &h), 0);
    rq_latch_wait(&h.latch);
    rq_latch_wait(&h.latch);
    assert_true(h.written);
    rq_latch_destroy(&h.latch);
    pthread_join(thread, NULL);
}

static void test_one_clear_undoes_every_raise(void **state)
{
    (void)state;
    const int wakeup = rq_wakeup_open();
    assert_int_equal(fcntl(wakeup, F_GETFD), FD_CLOEXEC);
    rq_wakeup_clear(wakeup); /* must not block */
    assert_int_equal(events_now(wakeup, POLLIN), 0);
    rq_wakeup_raise(wakeup);
    rq_wakeup_raise(wakeup);
    assert_int_equal(events_now(wakeup, POLLIN), POLLIN);
    rq_wakeup_clear(wakeup);
    assert_int_equal(events_now(wakeup, POLLIN), 0);
    close(wakeup);
}

static void test_a_peer_that_is_done_is_told_from_one_that_sends(void **state)
{
    (void)state;
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_int_equal(write(ends[1], "x", 1), 1);
    assert_int_equal(events_now(ends[0], RQ_POLL_PEER_DONE), 0);
    shutdown(ends[1], SHUT_WR);
    assert_int_equal(events_now(ends[0], RQ_POLL_PEER_DONE), RQ_POLL_PEER_DONE);
    close(ends[0]);
    close(ends[1]);
}

static void test_names(void **state)
{
    (void)state;
    char program[PATH_MAX];
    assert_true(rq_program_path(program));
    assert_string_equal(rq_base_name(program), "test_os");
    assert_string_equal(rq_base_name("folder/"), ""); /* unlike POSIX's basename */
    assert_true(rq_compare_numbered("part-9", "part-10") < 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_semaphore_counts_its_posts),
        cmocka_unit_test(test_a_latch_stays_open),
        cmocka_unit_test(test_one_clear_undoes_every_raise),
        cmocka_unit_test(test_a_peer_that_is_done_is_told_from_one_that_sends),
        cmocka_unit_test(test_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
