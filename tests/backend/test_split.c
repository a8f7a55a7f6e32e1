/* Dividing a layer's picks between the CPU and the bus. */
#include <math.h>

#include "backend/offload/split.h"
#include "support/testing.h"

enum { EXPERTS = 256, USED = 6, RESIDENT = 48, MOST_ROWS = 1024, BYTES = 7 << 20 };

static rq_slot_map map = {EXPERTS, USED, .resident = RESIDENT};
static int32_t picks[MOST_ROWS * USED], asked[MOST_ROWS * USED];

static int place_experts(void **state)
{
    (void)state;
    for (int e = 0; e < EXPERTS; e++) {
        map.slot_of[e] = (int16_t)(EXPERTS - 1 - e);
        map.expert_in[EXPERTS - 1 - e] = (int16_t)e;
    }
    return 0;
}

static rq_pick_split split_random(int rows, rq_split_terms terms, const rq_way_rates *rates)
{
    static uint64_t draws;
    for (int i = 0; i < rows * USED; i++) {
        const int expert = (int)(rq_mix64(draws++) % EXPERTS);
        picks[i] = asked[i] = map.slot_of[expert] < RESIDENT ? -1 : expert;
    }
    terms.map = &map;
    terms.expert_bytes = BYTES;
    rq_pick_split split;
    rq_split_picks(&split, picks, rows * USED, &terms, rates);
    return split;
}

static void test_each_pick_goes_one_way_and_only_picked_experts_cross(void **state)
{
    (void)state;
    const rq_way_rates rates = rq_usual_way_rates();
    for (uint64_t trial = 0; trial < 300; trial++) {
        const uint64_t bits = rq_mix64(trial);
        const int rows = 1 + (int)(bits % (1 << trial % 11));
        const rq_split_terms terms = {.fetchable_end = (int)(bits >> 16 & 511),
                                      .can_stage = bits >> 32 & 1,
                                      .cpu_rests = (bits >> 32 & 7) == 7};
        const rq_pick_split split = split_random(rows, terms, &rates);
        int crossing[EXPERTS] = {0}, wanted[EXPERTS] = {0}, left = 0;
        for (int i = 0; i < split.count; i++) {
            assert_int_equal(crossing[map.expert_in[split.slots[i]]]++, 0);
            assert_true(terms.can_stage || split.slots[i] < terms.fetchable_end);
        }
        for (int i = 0; i < rows * USED; i++) {
            assert_int_equal(picks[i], asked[i] < 0 || crossing[asked[i]] ? -1 : asked[i]);
            left += picks[i] >= 0;
            if (asked[i] >= 0)
                wanted[asked[i]] = 1;
        }
        for (int e = 0; e < EXPERTS; e++)
            assert_true(crossing[e] <= wanted[e]);
        assert_int_equal(split.cpu_picks, left);
        assert_true(!terms.cpu_rests || left == 0);
    }
}

static void test_the_experts_with_most_rows_cross(void **state)
{
    (void)state;
    const rq_way_rates rates = rq_usual_way_rates();
    int32_t few[] = {1, 2, 3, 3, 3, 3, 3, 3, 4, -1};
    rq_pick_split split;
    rq_split_picks(&split, few, RQ_COUNT(few),
                   &(rq_split_terms){&map, BYTES, .fetchable_end = EXPERTS}, &rates);
    assert_int_equal(split.count, 1);
    assert_int_equal(map.expert_in[split.slots[0]], 3);
}

/* On a machine whose two sides take that long for a byte. Returns the CPU's time over the bus's. */
static double run_layers(rq_way_rates *rates, int layers, double cpu, double bus)
{
    rq_pick_split split = {0};
    while (layers--) {
        split = split_random(70, (rq_split_terms){.fetchable_end = EXPERTS}, rates);
        const double *work = split.work;
        rq_way_rates_learn(rates, RQ_WAY_CPU, work[RQ_WAY_CPU], work[RQ_WAY_CPU] * cpu);
        rq_way_rates_learn(rates, RQ_WAY_FETCHED, work[RQ_WAY_FETCHED], work[RQ_WAY_FETCHED] * bus);
    }
    return split.work[RQ_WAY_CPU] * cpu / (split.work[RQ_WAY_FETCHED] * bus);
}

static void test_both_sides_come_to_finish_together(void **state)
{
    (void)state;
    const double machines[][2] = {{200e9, 12e9}, {20e9, 50e9}, {70e9, 25e9}};
    for (size_t i = 0; i < RQ_COUNT(machines); i++) {
        rq_way_rates rates = rq_usual_way_rates();
        assert_float_equal(run_layers(&rates, 43, 1 / machines[i][0], 1 / machines[i][1]), 1, 0.15);
    }
}

static void test_a_way_that_seemed_slow_is_tried_again(void **state)
{
    (void)state;
    rq_way_rates rates = rq_usual_way_rates();
    rates.seconds[RQ_WAY_FETCHED] *= 1e4;
    assert_true(isinf(run_layers(&rates, 1, 1 / 70e9, 1 / 25e9)));
    assert_float_equal(run_layers(&rates, 3000, 1 / 70e9, 1 / 25e9), 1, 0.15);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_pick_goes_one_way_and_only_picked_experts_cross),
        cmocka_unit_test(test_the_experts_with_most_rows_cross),
        cmocka_unit_test(test_both_sides_come_to_finish_together),
        cmocka_unit_test(test_a_way_that_seemed_slow_is_tried_again),
    };
    return cmocka_run_group_tests(tests, place_experts, NULL);
}
