/* Batching, ordering, ending and waiting, on the scripted back end. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "support/rig.h"

static void collect_all(rig *r, client *clients, int count, rq_finish finish)
{
    rig_drain(r);
    for (int i = 0; i < count; i++) {
        client_collect(&clients[i]);
        assert_int_equal(clients[i].finish, finish);
        client_free(&clients[i]);
    }
}

static void test_sequences_decode_together_and_the_rest_queue(void **state)
{
    (void)state;
    rig r;
    client clients[20] = {0};
    rig_open(&r, (rig_options){.sequences = 16});
    for (int i = 0; i < 20; i++) {
        client_add(&clients[i], i, 100 + i);
        client_submit(&clients[i], &r, 50);
    }
    rig_step(&r);
    assert_int_equal(rig_statistics(&r).running, 16);
    assert_int_equal(rig_statistics(&r).waiting, 4);
    collect_all(&r, clients, 20, RQ_FINISH_LENGTH);
    assert_int_equal(r.be->most_spans, 16);
    assert_int_equal(r.be->batches, 2 * (1 + 50));
    assert_int_equal(rig_statistics(&r).generated_tokens, 20 * 50);
    rig_close(&r);
}

static void test_each_way_of_ending(void **state)
{
    (void)state;
    static const struct {
        int prompt, max_tokens, stop_after;
        bool ignore_eos;
        rq_finish finish;
        int generated;
    } CASES[] = {
        {90, INT_MAX, 0, false, RQ_FINISH_STOP, 11},   {90, 11, 0, false, RQ_FINISH_STOP, 11},
        {90, 20, 0, true, RQ_FINISH_LENGTH, 20},       {90, 20, 3, false, RQ_FINISH_STOP, 3},
        {290, 32000, 0, false, RQ_FINISH_CONTEXT, 10}, {290, 10, 0, false, RQ_FINISH_LENGTH, 10},
        {300, 1, 0, false, RQ_FINISH_CONTEXT, 0},      {90, 0, 0, false, RQ_FINISH_LENGTH, 0},
        {1, 0, 0, false, RQ_FINISH_LENGTH, 0},         {1, 1, 0, false, RQ_FINISH_LENGTH, 1},
    };
    rig r;
    rig_open(&r, (rig_options){.model.eos_at = 100, .context = 300, .pages = 4});
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        client c = {.request.ignore_eos = CASES[i].ignore_eos, .stop_after = CASES[i].stop_after};
        client_add(&c, i, CASES[i].prompt);
        client_ask(&c, &r, CASES[i].max_tokens);
        assert_int_equal(c.finish, CASES[i].finish);
        assert_int_equal(c.usage.generated_tokens, CASES[i].generated);
        assert_int_equal(c.usage.read_tokens, CASES[i].prompt);
        client_free(&c);
    }
    rig_close(&r);
}

static void test_a_lone_prompt_is_cut_no_more_than_needed(void **state)
{
    (void)state;
    rig r;
    client c = {0};
    rig_open(&r, (rig_options){0});
    client_add(&c, 1, 4 * SCRIPT_MAX_ROWS);
    client_ask(&c, &r, 1);
    assert_int_equal(r.be->prefill_batches, 4 + 1); /* the last is for the stop near its end */
    client_add(&c, 2, 512);
    client_ask(&c, &r, 1);
    assert_int_equal(r.be->prefill_batches, 4 + 1 + 1);
    client_free(&c);
    rig_close(&r);
}

/* At 10,000 tokens a second, a whole batch would pause the others for 0.8 s. */
static void test_a_long_prompt_pauses_others_briefly(void **state)
{
    (void)state;
    rig r;
    client talker = {0}, reader = {0}, latecomer = {0};
    rig_open(&r, (rig_options){0});
    r.be->batch_seconds = 0.02;
    client_add(&talker, 1, 10);
    client_submit(&talker, &r, INT_MAX);
    rig_step(&r);
    client_add(&reader, 2, 100000);
    client_submit(&reader, &r, 1);
    while (reader.usage.read_tokens < 20000)
        rig_step(&r);

    client_add(&latecomer, 3, 200);
    client_submit(&latecomer, &r, 5);
    while (!latecomer.finish)
        rig_step(&r);
    assert_true(latecomer.usage.queue_seconds + latecomer.usage.prefill_seconds < 0.25);
    while (!reader.finish)
        rig_step(&r);
    assert_true(talker.longest_pause > 0.1 && talker.longest_pause < 0.25);
    assert_true(reader.usage.prefill_seconds < 2 * 100000 * r.be->row_seconds);
    assert_int_equal(r.be->single_rows_in_prefill, 0);

    rq_job_cancel(talker.job);
    collect_all(&r, &talker, 1, RQ_FINISH_CANCELLED);
    collect_all(&r, &reader, 1, RQ_FINISH_LENGTH);
    collect_all(&r, &latecomer, 1, RQ_FINISH_LENGTH);
    rig_close(&r);
}

/* The talkers fill a decode step, or leave room in it. Returns how many steps they missed. */
static int steps_missed_for_a_prompt(int talker_count, bool drafts, int prompt)
{
    rig r;
    client talkers[RQ_DECODE_ROWS] = {0}, reader = {0};
    rig_open(&r, (rig_options){.sequences = RQ_DECODE_ROWS, .drafts = drafts});
    for (int i = 0; i < talker_count; i++) {
        client_add(&talkers[i], i, 10);
        client_submit(&talkers[i], &r, 200);
    }
    for (int i = 0; i < 3; i++)
        rig_step(&r);
    client_add(&reader, 100, prompt);
    client_submit(&reader, &r, 1);
    int missed = 0;
    while (!reader.finish) {
        const int before = talkers[0].job->count;
        rig_step(&r);
        missed += talkers[0].job->count == before;
    }
    collect_all(&r, talkers, talker_count, RQ_FINISH_LENGTH);
    collect_all(&r, &reader, 1, RQ_FINISH_LENGTH);
    rig_close(&r);
    return missed;
}

static void test_a_short_prompt_shares_the_steps_of_those_that_decode(void **state)
{
    (void)state;
    assert_int_equal(steps_missed_for_a_prompt(3, false, 33), 0);
    assert_int_equal(steps_missed_for_a_prompt(3, true, 33), 0);
    assert_int_equal(steps_missed_for_a_prompt(3, false, 34), 1);
    assert_int_equal(steps_missed_for_a_prompt(RQ_DECODE_ROWS - 1, false, 20), 1);
}

/* Each batch waits a second for its experts, so small ones would take minutes. */
static void test_but_batches_stay_large_if_small_ones_are_no_quicker(void **state)
{
    (void)state;
    rig r;
    client talker = {0}, reader = {0};
    rig_open(&r, (rig_options){.least_rows = 5000});
    r.be->batch_seconds = 1;
    client_add(&talker, 1, 10);
    client_submit(&talker, &r, INT_MAX);
    rig_step(&r);
    client_add(&reader, 2, 20000);
    client_submit(&reader, &r, 1);
    while (!reader.finish)
        rig_step(&r);
    assert_true(reader.usage.prefill_seconds < 20);

    rq_job_cancel(talker.job);
    collect_all(&r, &talker, 1, RQ_FINISH_CANCELLED);
    collect_all(&r, &reader, 1, RQ_FINISH_LENGTH);
    rig_close(&r);
}

static void test_a_client_that_keeps_leaving_still_gets_there(void **state)
{
    (void)state;
    rig r;
    client c = {0};
    rig_open(&r, (rig_options){.max_rows = 500});
    client_add(&c, 1, 5000);
    for (int attempt = 0; attempt < 9; attempt++) {
        client_submit(&c, &r, 4);
        rig_step(&r);
        rq_job_cancel(c.job);
        rig_drain(&r);
        client_collect(&c);
        assert_int_equal(c.finish, RQ_FINISH_CANCELLED);
        assert_int_equal(c.usage.cached_tokens, 500 * attempt);
        assert_int_equal(r.be->rows, 500 * (attempt + 1));
    }
    assert_int_equal(client_ask(&c, &r, 4), 500);
    client_free(&c);
    rig_close(&r);
}

static void test_a_waiting_job_can_be_cancelled(void **state)
{
    (void)state;
    rig r;
    client first = {0}, second = {0};
    rig_open(&r, (rig_options){.sequences = 1});
    client_add(&first, 1, 10);
    client_add(&second, 2, 10);
    client_submit(&first, &r, 100);
    client_submit(&second, &r, 100);
    rig_step(&r);
    rq_job_cancel(second.job);
    rig_step(&r);
    assert_int_equal(second.finish, RQ_FINISH_CANCELLED);
    assert_int_equal(first.finish, RQ_FINISH_NONE);
    collect_all(&r, &first, 1, RQ_FINISH_LENGTH);
    collect_all(&r, &second, 1, RQ_FINISH_CANCELLED);
    rig_close(&r);
}

/* Returns the rows computed for six jobs that each grow to fill the pool. */
static long outgrow_the_pool(size_t ram_bytes)
{
    enum { JOBS = 6, CONTEXT = 8 * RQ_PAGE_TOKENS };
    rig r;
    client clients[JOBS] = {0};
    rig_open(&r, (rig_options){.context = CONTEXT, .pages = 10, .spill.ram_bytes = ram_bytes});
    for (int i = 0; i < JOBS; i++) {
        client_add(&clients[i], i, 200);
        client_submit(&clients[i], &r, INT_MAX);
    }
    collect_all(&r, clients, JOBS, RQ_FINISH_CONTEXT);
    assert_true(rig_statistics(&r).set_aside > 0);
    const long recomputed = r.be->rows - JOBS * (CONTEXT - 1);
    rig_close(&r);
    return recomputed;
}

static void test_jobs_are_set_aside_when_pages_run_out(void **state)
{
    (void)state;
    assert_in_range(outgrow_the_pool(0), 1, 12000);
    assert_int_equal(outgrow_the_pool(1 << 20), 0);
}

static void test_prompt_logprobs_are_computed_even_if_cached(void **state)
{
    (void)state;
    rig r;
    client c = {0};
    rig_open(&r, (rig_options){.max_rows = 100});
    client_add(&c, 1, 333);
    client_ask(&c, &r, 0);
    c.request = (rq_request){.prompt_logprobs = true, .logprobs = true, .top_logprobs = 2};
    assert_int_equal(client_ask(&c, &r, 3), 333);
    assert_int_equal(c.prompt_scores, 332);
    client_free(&c);
    rig_close(&r);
}

/* Allows only token 7 after every third token. */
typedef struct {
    uint32_t mask[1];
    int accepted;
} every_third;

static const uint32_t *allow(void *state)
{
    every_third *guide = state;
    return guide->accepted % 3 == 0 ? guide->mask : NULL;
}

static void count_token(void *state, int32_t token)
{
    every_third *guide = state;
    if (guide->accepted++ % 3 == 0)
        assert_int_equal(token, 7);
}

static void test_a_guide_is_obeyed_with_drafts_and_a_short_mask(void **state)
{
    (void)state;
    rig r;
    every_third guide = {.mask = {1 << 7}};
    client c = {.request.guide = {allow, count_token, &guide}};
    rig_open(&r, (rig_options){.model.period = 20, .drafts = true, .draft = RQ_DRAFT_LOOKUP});
    r.rules.guide_vocab = 32;
    client_add(&c, 1, 10);
    client_ask(&c, &r, 90);
    assert_int_equal(guide.accepted, 90);
    assert_true(c.usage.drafted_tokens > 0);
    client_free(&c);
    rig_close(&r);
}

static void test_a_device_failure_ends_every_job(void **state)
{
    (void)state;
    rig r;
    client clients[3] = {0};
    rig_open(&r, (rig_options){.sequences = 2});
    for (int i = 0; i < 3; i++) {
        client_add(&clients[i], i, 300);
        client_submit(&clients[i], &r, 100);
    }
    rig_step(&r);
    r.be->failure = RQ_ERR_DEVICE;
    rig_drain(&r);
    assert_int_equal(rq_scheduler_failure(r.scheduler)->status, RQ_ERR_DEVICE);
    assert_string_equal(clients[2].job->error.message, "scripted failure");
    collect_all(&r, clients, 3, RQ_FINISH_ERROR);
    rig_close(&r);
}

static void test_a_result_that_is_not_finite_ends_only_its_batch(void **state)
{
    (void)state;
    rig r;
    client first = {0}, second = {0};
    rig_open(&r, (rig_options){.sequences = 1});
    client_add(&first, 1, 300);
    client_add(&second, 1, 300);
    client_submit(&first, &r, 10);
    client_submit(&second, &r, 10);
    r.be->failure = rq_fail_not_finite(NULL);
    rig_step(&r);
    r.be->failure = RQ_OK;
    collect_all(&r, &first, 1, RQ_FINISH_ERROR);
    assert_int_equal(second.usage.cached_tokens, 0);
    collect_all(&r, &second, 1, RQ_FINISH_LENGTH);
    rig_close(&r);
}

static void expect_refusal(rq_request request, rq_status status, const char *words)
{
    const rq_job_rules rules = {.vocab = 100, .context = 4};
    rq_job *job;
    rq_error err;
    assert_int_equal(rq_job_open(&job, &request, &rules, 0, &err), status);
    assert_null(job);
    assert_non_null(strstr(err.message, words));
}

static void test_bad_requests_are_refused_by_name(void **state)
{
    (void)state;
    static const int32_t PROMPT[] = {1, 2, 3, 100, -1};
    const rq_request sound = {
        .prompt = PROMPT, .prompt_length = 3, .sampling = RQ_SAMPLING_DEFAULTS};
#define REFUSED(change, status, words)                                                             \
    do {                                                                                           \
        rq_request request = sound;                                                                \
        (change);                                                                                  \
        expect_refusal(request, status, words);                                                    \
    } while (0)
    REFUSED(request.prompt_length = 0, RQ_ERR_ARGUMENT, "empty");
    REFUSED(request.prompt_length = 4, RQ_ERR_ARGUMENT, "id 100");
    REFUSED(request.prompt_length = 5, RQ_ERR_CONTEXT, "5 tokens");
    REFUSED(request.max_tokens = -1, RQ_ERR_ARGUMENT, "max_tokens");
    REFUSED(request.top_logprobs = 33, RQ_ERR_ARGUMENT, "top_logprobs");
    REFUSED(request.sampling.temperature = NAN, RQ_ERR_ARGUMENT, "temperature");
    REFUSED(request.sampling.top_p = 1.5F, RQ_ERR_ARGUMENT, "top_p");
    REFUSED(request.sampling.repetition_penalty = 0, RQ_ERR_ARGUMENT, "repetition_penalty");
    static const rq_bias BIAS = {100, 1};
    REFUSED((request.sampling.biases = &BIAS, request.sampling.bias_count = 1), RQ_ERR_ARGUMENT,
            "logit_bias");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sequences_decode_together_and_the_rest_queue),
        cmocka_unit_test(test_each_way_of_ending),
        cmocka_unit_test(test_a_lone_prompt_is_cut_no_more_than_needed),
        cmocka_unit_test(test_a_long_prompt_pauses_others_briefly),
        cmocka_unit_test(test_a_short_prompt_shares_the_steps_of_those_that_decode),
        cmocka_unit_test(test_but_batches_stay_large_if_small_ones_are_no_quicker),
        cmocka_unit_test(test_a_client_that_keeps_leaving_still_gets_there),
        cmocka_unit_test(test_a_waiting_job_can_be_cancelled),
        cmocka_unit_test(test_jobs_are_set_aside_when_pages_run_out),
        cmocka_unit_test(test_prompt_logprobs_are_computed_even_if_cached),
        cmocka_unit_test(test_a_guide_is_obeyed_with_drafts_and_a_short_mask),
        cmocka_unit_test(test_a_device_failure_ends_every_job),
        cmocka_unit_test(test_a_result_that_is_not_finite_ends_only_its_batch),
        cmocka_unit_test(test_bad_requests_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
