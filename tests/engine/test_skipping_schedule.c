/* What the scheduler does for a model that skips, on a scripted one with the released V4.1's reach.
 * That fails the test if a spoilt state is saved or used. */
#include <string.h>

#include "support/rig.h"

enum { LATE_LAYERS = 19, REACH = 2414 + RQ_SPARE_SLOTS, NEAR_END = 128, PROMPT = 1 << 15 };

static rig r;

static void open_rig(rig_options options)
{
    options.model.late_layers = LATE_LAYERS;
    rig_open(&r, options);
}

static long whole_rows(void)
{
    return r.be->rows - r.be->skipped_rows;
}

static void copy_prompt(client *to, const client *from, int count)
{
    assert_int_equal(rq_tokens_append(&to->tokens, from->tokens.ids, count, NULL), RQ_OK);
}

static void only_the_reach_of_each_stop_runs_whole(void **state)
{
    (void)state;
    client a = {0}, b = {.request.preamble = 10000}, c = {0};
    open_rig((rig_options){0});
    client_add(&a, 1, PROMPT);
    client_ask(&a, &r, 1);
    assert_int_equal(whole_rows(), REACH + NEAR_END);
    assert_int_equal(r.be->prefill_batches, 4 + 2);

    client_add(&b, 2, PROMPT);
    client_ask(&b, &r, 1);
    assert_int_equal(whole_rows(), 3 * REACH + 2 * NEAR_END);
    copy_prompt(&c, &b, 10000 - RQ_SPARE_SLOTS);
    client_add(&c, 3, 5);
    assert_int_equal(client_ask(&c, &r, 1), 5);
    client_free(&a), client_free(&b), client_free(&c);
    rig_close(&r);
}

static void the_next_batch_is_announced_once(void **state)
{
    (void)state;
    client c = {0};
    open_rig((rig_options){0});
    client_add(&c, 1, PROMPT);
    client_submit(&c, &r, 1);
    while (rig_step(&r))
        assert_int_equal(r.be->announced_rows, RQ_MIN(r.be->rows + SCRIPT_MAX_ROWS, PROMPT));
    client_collect(&c);
    client_free(&c);
    rig_close(&r);
}

static void a_prompt_that_is_scored_skips_nothing(void **state)
{
    (void)state;
    client c = {.request.prompt_logprobs = true};
    open_rig((rig_options){0});
    client_add(&c, 1, 2 * REACH);
    client_ask(&c, &r, 1);
    assert_int_equal(r.be->skipped_rows, 0);
    client_free(&c);
    rig_close(&r);
}

/* Its later batches are the same, so the reply of a model that rounds is too. */
static void a_long_prompt_resumes_from_a_spaced_stop(void **state)
{
    (void)state;
    enum { LONG = 100000, SPACING = 8 * 4096, REPLY = 8 };
    const rig_options options = {.model.rounds = true, .max_rows = 4096};
    client first = {0}, again = {0};
    open_rig(options);
    client_add(&first, 1, LONG);
    client_ask(&first, &r, REPLY);
    assert_int_equal(whole_rows(), 3 * REACH + NEAR_END + REPLY - 1);
    rig_close(&r);

    open_rig(options);
    copy_prompt(&again, &first, LONG);
    client_submit(&again, &r, REPLY);
    while (r.be->rows < 2 * SPACING)
        rig_step(&r);
    rq_job_cancel(again.job);
    rig_drain(&r);
    client_collect(&again);
    assert_int_equal(client_ask(&again, &r, REPLY), LONG - 2 * SPACING);
    assert_memory_equal(again.tokens.ids + LONG, first.tokens.ids + LONG, REPLY * sizeof(int32_t));
    client_free(&first), client_free(&again);
    rig_close(&r);
}

static void a_client_that_always_times_out_gets_through(void **state)
{
    (void)state;
    enum { PATIENCE = 6 }; /* batches */
    client c = {0};
    open_rig((rig_options){.max_rows = 1024});
    client_add(&c, 1, 16000);
    for (int attempts = 0; c.finish != RQ_FINISH_LENGTH; attempts++) {
        assert_true(attempts < 8);
        client_submit(&c, &r, 1);
        for (int i = 0; i < PATIENCE; i++)
            rig_step(&r);
        rq_job_cancel(c.job);
        rig_drain(&r);
        client_collect(&c);
    }
    client_free(&c);
    rig_close(&r);
}

/* One comes in time to be stopped for, and one when the reader has skipped too near. */
static void a_sibling_waits_only_if_its_state_can_be_sound(void **state)
{
    (void)state;
    for (int common = 9000; common <= 12000; common += 3000) {
        client reader = {0}, sibling = {0};
        open_rig((rig_options){0});
        client_add(&reader, 1, PROMPT);
        copy_prompt(&sibling, &reader, common);
        client_add(&sibling, 2, 50);
        client_submit(&reader, &r, 1);
        rig_step(&r);
        const bool in_time = common >= r.be->skipped_rows + REACH;
        assert_int_equal(in_time, common == 12000);
        assert_int_equal(client_ask(&sibling, &r, 1), in_time ? 50 : common + 50);
        client_collect(&reader);
        client_free(&reader), client_free(&sibling);
        rig_close(&r);
    }
}

static void prompts_that_come_together_skip_together(void **state)
{
    (void)state;
    enum { CLIENTS = 4 };
    client clients[CLIENTS] = {0};
    open_rig((rig_options){0});
    for (int i = 0; i < CLIENTS; i++) {
        client_add(&clients[i], i, PROMPT);
        client_submit(&clients[i], &r, 1);
    }
    rig_drain(&r);
    assert_true(whole_rows() <= CLIENTS * (REACH + NEAR_END) * 4 / 3);
    for (int i = 0; i < CLIENTS; i++) {
        client_collect(&clients[i]);
        client_free(&clients[i]);
    }
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_reach_of_each_stop_runs_whole),
        cmocka_unit_test(the_next_batch_is_announced_once),
        cmocka_unit_test(a_prompt_that_is_scored_skips_nothing),
        cmocka_unit_test(a_long_prompt_resumes_from_a_spaced_stop),
        cmocka_unit_test(a_client_that_always_times_out_gets_through),
        cmocka_unit_test(a_sibling_waits_only_if_its_state_can_be_sound),
        cmocka_unit_test(prompts_that_come_together_skip_together),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
