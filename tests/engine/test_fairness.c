/* Prompts beside longer ones, on the scripted back end. Work is counted in rows and batches. */
#include <limits.h>

#include "support/rig.h"

enum { LONG = 32000, BATCH_COST = 30 /* in rows, as the scripted clock has it */ };

static long work_of(const rig *r)
{
    return r->be->rows + (long)BATCH_COST * r->be->batches;
}

/* All the work that the device does from the prompt's arrival to its first token. */
static long work_to_answer(rig *r, uint64_t seed, int length)
{
    client c = {.request.preamble = length / 2};
    const long before = work_of(r);
    client_add(&c, seed, length);
    client_submit(&c, r, 1);
    while (!c.finish)
        rig_step(r);
    client_collect(&c);
    client_free(&c);
    return work_of(r) - before;
}

static void start(client *c, rig *r, uint64_t seed, int length, int max_tokens)
{
    *c = (client){0};
    client_add(c, seed, length);
    client_submit(c, r, max_tokens);
    rig_step(r);
}

static void end_all(rig *r, client *clients, int count)
{
    for (int i = 0; i < count; i++)
        rq_job_cancel(clients[i].job);
    rig_drain(r);
    for (int i = 0; i < count; i++) {
        client_collect(&clients[i]);
        client_free(&clients[i]);
    }
    rig_close(r);
}

/* It arrives between steps, so it has no batch to wait for. */
static void assert_prompt_is_quick(int max_rows, int length, int readers, int talkers)
{
    const rig_options options = {.max_rows = max_rows};
    client others[4];
    rig r;
    rig_open(&r, options);
    const long alone = work_to_answer(&r, 100, length);
    rig_close(&r);

    rig_open(&r, options);
    for (int i = 0; i < talkers + readers; i++)
        start(&others[i], &r, i, i < talkers ? 2 : (i + 2) * LONG / 2, INT_MAX);
    const long beside = work_to_answer(&r, 100, length);
    if (beside > 3 * alone)
        fail_msg("%d tokens took %ld, and %ld alone", length, beside, alone);
    assert_in_range(others[talkers].usage.read_tokens, 1, others[talkers].usage.prompt_tokens - 1);
    end_all(&r, others, talkers + readers);
}

static void test_a_prompt_beside_much_longer_ones_is_hardly_slower(void **state)
{
    (void)state;
    static const int LENGTHS[] = {2, 30, 257, 400, 1000, 1100, 4100, 6000};
    for (int max_rows = 128; max_rows <= 2048; max_rows *= 4)
        for (size_t i = 0; i < RQ_COUNT(LENGTHS); i++)
            for (int others = 0; others < 4; others++)
                assert_prompt_is_quick(max_rows, LENGTHS[i], 1 + others % 2, others / 2);
}

static void test_long_ones_end_though_short_ones_never_stop_coming(void **state)
{
    (void)state;
    enum { MIDDLING = 3000 };
    client clients[2 + 4];
    rig r;
    rig_open(&r, (rig_options){.max_rows = 512});
    start(&clients[0], &r, 0, LONG, 1);
    start(&clients[1], &r, 1, MIDDLING, 1);
    for (int i = 2; i < 6; i++)
        start(&clients[i], &r, i, 300, 1);
    for (uint64_t seed = 6; !clients[0].finish; rig_step(&r)) {
        assert_true(r.be->rows < 5 * (LONG + MIDDLING));
        assert_true(clients[1].finish || r.be->rows < 10 * MIDDLING);
        for (client *c = clients + 2; c < clients + 6; c++)
            if (c->finish) {
                client_collect(c);
                c->tokens.count = 0;
                client_add(c, seed++, 300);
                client_submit(c, &r, 1);
            }
    }
    assert_true(r.be->rows > 3 * LONG);
    end_all(&r, clients, 6);
}

/* Sharing would only make both late. */
static void test_prompts_of_like_length_go_in_turn(void **state)
{
    (void)state;
    client clients[2];
    rig r;
    rig_open(&r, (rig_options){.max_rows = 500});
    start(&clients[0], &r, 0, 10000, 1);
    start(&clients[1], &r, 1, 8000, 1);
    while (!clients[0].finish)
        rig_step(&r);
    assert_true(clients[1].usage.read_tokens < 3000);
    end_all(&r, clients, 2);
}

static void test_rows_that_cost_nothing_go_to_the_long_one(void **state)
{
    (void)state;
    client clients[2];
    rig r;
    rig_open(&r, (rig_options){.max_rows = 4000, .least_rows = 3000});
    start(&clients[0], &r, 0, LONG, 1);
    start(&clients[1], &r, 1, 100, 1);
    assert_int_equal(r.be->rows, 4000 + 3000);
    end_all(&r, clients, 2);
}

/* The pool holds one long prompt and a little more. */
static void test_a_prompt_that_waits_for_pages_lets_short_ones_pass_for_a_while(void **state)
{
    (void)state;
    client clients[4];
    rig r;
    rig_open(&r,
             (rig_options){.max_rows = 512, .context = LONG, .pages = LONG / RQ_PAGE_TOKENS + 4});
    start(&clients[0], &r, 0, LONG - 2000, 1);
    start(&clients[1], &r, 1, LONG, 0);
    assert_true(work_to_answer(&r, 100, 400) < 1000);
    assert_int_equal(rig_statistics(&r).waiting, 1);

    start(&clients[2], &r, 2, 1000, 1000);
    while (!clients[0].finish)
        rig_step(&r);
    start(&clients[3], &r, 3, 100, 1);
    assert_int_equal(clients[2].finish, RQ_FINISH_NONE);
    assert_int_equal(rig_statistics(&r).waiting, 2);
    rig_drain(&r);
    assert_int_equal(clients[1].usage.read_tokens, LONG);
    end_all(&r, clients, 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_prompt_beside_much_longer_ones_is_hardly_slower),
        cmocka_unit_test(test_long_ones_end_though_short_ones_never_stop_coming),
        cmocka_unit_test(test_prompts_of_like_length_go_in_turn),
        cmocka_unit_test(test_rows_that_cost_nothing_go_to_the_long_one),
        cmocka_unit_test(test_a_prompt_that_waits_for_pages_lets_short_ones_pass_for_a_while),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
