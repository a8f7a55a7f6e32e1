/* Drafts change how long a reply takes, and nothing else. The rig checks each reply. */
#include "support/rig.h"

typedef struct {
    double seconds;
    rq_statistics totals;
} outcome;

/* A draft row costs `row_share` of a step of one row. */
static outcome generate(script model, rq_draft_mode mode, int streams, double row_share)
{
    rig r;
    client clients[RQ_DECODE_ROWS] = {0};
    rig_open(&r, (rig_options){.model = model,
                               .streams = streams,
                               .drafts = mode != RQ_DRAFT_NONE,
                               .draft = mode});
    r.be->batch_seconds = 1e-3 * (1 - row_share);
    r.be->row_seconds = 1e-3 * row_share;
    for (int i = 0; i < streams; i++) {
        client_add(&clients[i], i, 2);
        client_submit(&clients[i], &r, 2000);
    }
    rig_drain(&r);
    for (int i = 0; i < streams; i++) {
        client_collect(&clients[i]);
        assert_int_equal(clients[i].usage.generated_tokens, 2000);
        client_free(&clients[i]);
    }
    assert_int_equal(r.be->prefill_batches, streams > RQ_DECODE_ROWS / 2);
    const outcome result = {r.be->now, rig_statistics(&r)};
    rig_close(&r);
    return result;
}

static double speed_up(script model, rq_draft_mode mode, int streams, double row_share)
{
    return generate(model, RQ_DRAFT_NONE, streams, row_share).seconds /
           generate(model, mode, streams, row_share).seconds;
}

static void test_drafts_are_accepted_and_rejected(void **state)
{
    (void)state;
    for (int streams = 1; streams < RQ_DECODE_ROWS; streams *= 7) {
        const rq_statistics totals =
            generate((script){.period = 30, .slip_every = 6}, RQ_DRAFT_LOOKUP, streams, 0.2).totals;
        assert_true(totals.accepted_tokens > 500);
        assert_true(totals.drafted_tokens > totals.accepted_tokens + 500);
    }
}

static void test_auto_gains_on_text_that_repeats(void **state)
{
    (void)state;
    assert_true(speed_up((script){.period = 50, .slip_every = 40}, RQ_DRAFT_AUTO, 1, 0.2) > 2);
}

/* With a period of 12 and a slip at every token, lookup often proposes and is rarely right. */
static void test_auto_backs_off_when_drafts_are_wrong(void **state)
{
    (void)state;
    const script noise = {.period = 12, .slip_every = 1};
    assert_true(speed_up(noise, RQ_DRAFT_LOOKUP, 1, 0.2) < 0.8);
    assert_true(speed_up(noise, RQ_DRAFT_AUTO, 1, 0.2) > 0.97);
    assert_true(speed_up(noise, RQ_DRAFT_AUTO, 32, 0.2) > 0.97);
}

static void test_auto_backs_off_when_rows_are_dear(void **state)
{
    (void)state;
    const script fair = {.period = 30, .slip_every = 5};
    assert_true(speed_up(fair, RQ_DRAFT_LOOKUP, 1, 0.95) < 0.8);
    assert_true(speed_up(fair, RQ_DRAFT_AUTO, 1, 0.95) > 0.97);
}

/* Ends a drafted reply at every offset around a page's edge, then goes on from its saved state. */
static void test_rejected_drafts_leave_no_trace_in_the_cache(void **state)
{
    (void)state;
    for (int length = 230; length < 280; length++) {
        rig r;
        client c = {.stop_after = length - 10, .request = {.logprobs = true, .top_logprobs = 1}};
        rig_open(&r, (rig_options){.model = {.period = 5, .slip_every = 4},
                                   .context = 1000,
                                   .drafts = true,
                                   .draft = RQ_DRAFT_LOOKUP});
        client_add(&c, 1, 10);
        client_ask(&c, &r, 500);
        assert_int_equal(c.tokens.count, length);
        client_add(&c, 2, 3);
        assert_int_equal(client_ask(&c, &r, 20), 1 + 3);
        for (int back = 2; back < 2 * RQ_SPARE_SLOTS; back++) {
            c.tokens.count = length - back;
            client_add(&c, back, 2);
            client_ask(&c, &r, 2);
        }
        client_free(&c);
        rig_close(&r);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_drafts_are_accepted_and_rejected),
        cmocka_unit_test(test_auto_gains_on_text_that_repeats),
        cmocka_unit_test(test_auto_backs_off_when_drafts_are_wrong),
        cmocka_unit_test(test_auto_backs_off_when_rows_are_dear),
        cmocka_unit_test(test_rejected_drafts_leave_no_trace_in_the_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
