/* Drafts change how long a reply takes, and nothing else. The rig checks each reply. */
#include "support/rig.h"

static const rq_drafter_kind DRAFTERS[] = {RQ_DRAFTER_MTP, RQ_DRAFTER_DSPARK};

typedef struct {
    double seconds;
    rq_statistics totals;
} outcome;

/* A draft row costs `row_share` of a step of one row. */
static outcome generate(script model, rq_draft_mode mode, int sequences, double row_share)
{
    rig r;
    client clients[RQ_DECODE_ROWS] = {0};
    rig_open(&r, (rig_options){.model = model,
                               .sequences = sequences,
                               .drafts = mode != RQ_DRAFT_NONE,
                               .draft = mode});
    r.be->batch_seconds = 1e-3 * (1 - row_share);
    r.be->row_seconds = 1e-3 * row_share;
    for (int i = 0; i < sequences; i++) {
        client_add(&clients[i], i, 2);
        client_submit(&clients[i], &r, 2000);
    }
    rig_drain(&r);
    for (int i = 0; i < sequences; i++) {
        client_collect(&clients[i]);
        assert_int_equal(clients[i].usage.generated_tokens, 2000);
        client_free(&clients[i]);
    }
    assert_int_equal(r.be->prefill_batches, 0);
    const outcome result = {r.be->now, rig_statistics(&r)};
    rig_close(&r);
    return result;
}

static double speed_up(script model, rq_draft_mode mode, int sequences, double row_share)
{
    return generate(model, RQ_DRAFT_NONE, sequences, row_share).seconds /
           generate(model, mode, sequences, row_share).seconds;
}

static void test_drafts_are_accepted_and_rejected(void **state)
{
    (void)state;
    for (int sequences = 1; sequences < RQ_DECODE_ROWS; sequences *= 7) {
        const rq_statistics totals =
            generate((script){.period = 30, .slip_every = 6}, RQ_DRAFT_LOOKUP, sequences, 0.2)
                .totals;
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

static void test_auto_gains_from_a_good_drafter(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(DRAFTERS); i++) {
        const script good = {.drafter = DRAFTERS[i], .skill = 90};
        const double chosen = speed_up(good, RQ_DRAFT_AUTO, 1, 0.2);
        assert_true(chosen > 1.6);
        assert_true(chosen > 0.95 * speed_up(good, RQ_DRAFT_MODEL, 1, 0.2));
        assert_true(speed_up(good, RQ_DRAFT_AUTO, 8, 0.02) > 1.6);
    }
}

/* Whatever its skill and the cost of a row, with one sequence or many. */
static void test_auto_loses_little_to_any_drafter(void **state)
{
    (void)state;
    static const int SKILLS[] = {0, 30, 60, 100};
    static const double ROW_SHARES[] = {0.05, 0.5, 0.95};
    for (size_t i = 0; i < RQ_COUNT(DRAFTERS); i++) {
        assert_true(speed_up((script){.drafter = DRAFTERS[i]}, RQ_DRAFT_MODEL, 1, 0.2) < 0.8);
        for (size_t k = 0; k < RQ_COUNT(SKILLS) * RQ_COUNT(ROW_SHARES); k++) {
            const script model = {.drafter = DRAFTERS[i], .skill = SKILLS[k % RQ_COUNT(SKILLS)]};
            const double row_share = ROW_SHARES[k / RQ_COUNT(SKILLS)];
            const double one = speed_up(model, RQ_DRAFT_AUTO, 1, row_share);
            const double many = speed_up(model, RQ_DRAFT_AUTO, 32, row_share);
            assert_true(one > 0.97 && many > 0.97);
        }
    }
}

static void test_auto_is_not_misled_by_a_busy_machine(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(DRAFTERS); i++) {
        script busy = {.drafter = DRAFTERS[i], .skill = 55, .stall_every = 4};
        assert_true(speed_up(busy, RQ_DRAFT_AUTO, 1, 0.7) > 0.97);
        busy.skill = 85;
        assert_true(speed_up(busy, RQ_DRAFT_AUTO, 1, 0.2) > 1.4);
    }
}

static void test_auto_returns_to_a_drafter_that_has_become_right(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(DRAFTERS); i++) {
        const script late = {.drafter = DRAFTERS[i], .skill = 95, .skilled_from = 1000};
        assert_true(generate(late, RQ_DRAFT_AUTO, 1, 0.2).totals.accepted_tokens > 600);
    }
}

static void test_auto_prefers_lookup_where_it_is_as_good(void **state)
{
    (void)state;
    const script repeating = {.period = 50, .drafter = RQ_DRAFTER_DSPARK, .skill = 80};
    const rq_statistics totals = generate(repeating, RQ_DRAFT_AUTO, 1, 0.2).totals;
    assert_true(totals.accepted_tokens > 1600);
    assert_true(totals.drafter_passes < totals.draft_rounds / 4);
}

static void test_a_drafter_stays_within_the_context(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(DRAFTERS); i++) {
        rig r;
        client c = {0};
        rig_open(&r, (rig_options){.model = {.drafter = DRAFTERS[i], .skill = 50},
                                   .context = 100,
                                   .pages = 4,
                                   .drafts = true,
                                   .draft = RQ_DRAFT_MODEL,
                                   .draft_tokens = RQ_MAX_DRAFT});
        client_add(&c, 1, 10);
        client_ask(&c, &r, 500);
        assert_int_equal(c.finish, RQ_FINISH_CONTEXT);
        assert_in_range(r.be->furthest, 99, 100);
        client_free(&c);
        rig_close(&r);
    }
}

/* Ends a drafted reply at every offset around a page's edge, then goes on from its saved state. */
static void test_rejected_drafts_leave_no_trace_in_the_cache(void **state)
{
    (void)state;
    for (int turn = 0; turn < 150; turn++) {
        const int length = 230 + turn / 3;
        const rq_drafter_kind drafter = turn % 3;
        rig r;
        client c = {.stop_after = length - 10, .request = {.logprobs = true, .top_logprobs = 1}};
        rig_open(&r, (rig_options){
                         .model = {.period = 5, .slip_every = 4, .drafter = drafter, .skill = 70},
                         .context = 1000,
                         .drafts = true,
                         .draft = drafter ? RQ_DRAFT_MODEL : RQ_DRAFT_LOOKUP,
                         .draft_tokens = 1 + length % RQ_MAX_DRAFT});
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
        cmocka_unit_test(test_auto_gains_from_a_good_drafter),
        cmocka_unit_test(test_auto_loses_little_to_any_drafter),
        cmocka_unit_test(test_auto_is_not_misled_by_a_busy_machine),
        cmocka_unit_test(test_auto_returns_to_a_drafter_that_has_become_right),
        cmocka_unit_test(test_auto_prefers_lookup_where_it_is_as_good),
        cmocka_unit_test(test_a_drafter_stays_within_the_context),
        cmocka_unit_test(test_rejected_drafts_leave_no_trace_in_the_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
