/* How a network is divided among ranks, and that each gets just its own weights. */
#include <stdlib.h>

#include "model/memory/costs.h"
#include "model/shard.h"
#include "support/testing.h"
#include "synth/synthetic.h"

static const rq_shape FLASH = {.groups = 8, .group_rank = 1024, .expert_width = 2048};

static void test_whole_slices_follow_the_proportions(void **state)
{
    (void)state;
    static const struct {
        int proportions[3], ends[3]; /* in eighths */
    } CASES[] = {{{1, 1, 1}, {3, 5, 8}},
                 {{2, 1, 1}, {4, 6, 8}},
                 {{1000000, 1, 1}, {6, 7, 8}},
                 {{1, 1, 1000000}, {1, 2, 8}}};
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        rq_shard_range ranges[3];
        rq_divide_units(ranges, &FLASH, CASES[i].proportions, 3);
        for (int rank = 0; rank < 3; rank++) {
            assert_int_equal(ranges[rank].end[RQ_ATTENTION_UNITS], 1024 * CASES[i].ends[rank]);
            assert_int_equal(ranges[rank].end[RQ_EXPERT_UNITS], 256 * CASES[i].ends[rank]);
        }
    }
}

static void test_every_unit_has_one_rank_and_every_rank_some(void **state)
{
    (void)state;
    for (int count = 2; count <= RQ_MAX_RANKS; count++) {
        int proportions[RQ_MAX_RANKS];
        rq_shard_range ranges[RQ_MAX_RANKS];
        for (int rank = 0; rank < count; rank++)
            proportions[rank] = 1 << rq_mix64(count * RQ_MAX_RANKS + rank) % 20;
        rq_divide_units(ranges, &FLASH, proportions, count);
        for (rq_unit_kind kind = 0; kind < RQ_UNIT_KINDS; kind++) {
            int next = 0;
            for (int rank = 0; rank < count; next = ranges[rank++].end[kind])
                assert_true(ranges[rank].first[kind] == next && ranges[rank].end[kind] > next);
            assert_int_equal(next, rq_all_units(&FLASH, kind));
        }
    }
}

static rq_model *make_model(const char *name)
{
    const rq_synthetic_spec spec = {name, .layers = 2, .experts = 6, .vocab = 512,
                                    .overlap_experts = true};
    rq_model *model;
    rq_error err;
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    return model;
}

/* Row `row` of the shard's matrix is part of row `whole_row` of the whole one, from `col`. */
static void assert_row(const rq_shard *shard, rq_weight_role role, int row, int whole_row, int col)
{
    static float got[1 << 13], wanted[RQ_COUNT(got)];
    const rq_tensor *own = rq_network_weight(&shard->network, 1, role, 5);
    rq_tensor_row(got, own, row);
    rq_tensor_row(wanted, rq_network_weight(shard->whole, 1, role, 5), whole_row);
    assert_memory_equal(got, wanted + col, own->cols * sizeof(float));
}

static void assert_zero_row(const rq_shard *shard, rq_weight_role role, int row)
{
    static float got[1 << 13];
    const rq_tensor *own = rq_network_weight(&shard->network, 1, role, 5);
    rq_tensor_row(got, own, row);
    for (int col = 0; col < own->cols; col++)
        assert_true(got[col] == 0);
}

/* The shard holds groups 2 and 3 and hidden units 512 to 1,280, and computes a little less. */
static void test_a_shard_has_the_values_of_its_part(void **state)
{
    (void)state;
    static const char *const NAMES[] = {"flash:official", "flash:mixed", "flash:mixed-iq2"};
    const rq_shard_range range = {{2048 + 10, 512}, {4096, 1280 - 10}};
    for (size_t i = 0; i < RQ_COUNT(NAMES); i++) {
        rq_model *model = make_model(NAMES[i]);
        rq_shard shard;
        rq_error err;
        assert_ok(rq_shard_lay_out(&shard, rq_model_network(model), range, false, &err), err);
        assert_ok(rq_shard_fill(&shard, RQ_COPY_ALL_COLUMNS, 2, &err), err);
        assert_int_equal(shard.network.shape.heads, 16);
        assert_int_equal(shard.network.shape.expert_width, 768);
        assert_row(&shard, RQ_W_SINKS, 0, 0, 16);
        assert_row(&shard, RQ_W_Q_B, 300, 16 * RQ_HEAD_DIM + 300, 0);
        assert_zero_row(&shard, RQ_W_OUT_A, 9);
        assert_row(&shard, RQ_W_OUT_A, 10, 2058, 0);
        assert_row(&shard, RQ_W_OUT_B, 4095, 4095, 2048);
        assert_row(&shard, RQ_W_EXPERT_GATE, 767, 1279, 0);
        assert_row(&shard, RQ_W_EXPERT_UP, 757, 1269, 0);
        assert_zero_row(&shard, RQ_W_EXPERT_UP, 758);
        assert_zero_row(&shard, RQ_W_SHARED_UP, 758);
        assert_row(&shard, RQ_W_EXPERT_DOWN, 4095, 4095, 512);
        assert_row(&shard, RQ_W_SHARED_DOWN, 129, 129, 512);
        assert_null(shard.network.weights[RQ_W_HEAD].data);
        rq_shard_close(&shard);
        rq_model_close(model);
    }
}

/* As a GPU loads them: some rows at a time. FP8's scales are for squares, and FP4's for one row. */
static void test_columns_that_are_not_copied_can_be_gathered(void **state)
{
    (void)state;
    enum { FIRST_ROW = 256, ROWS = 128, FIRST_UNIT = 512, UNITS = 768 };
    static const rq_weight_role ROLES[] = {RQ_W_SHARED_DOWN, RQ_W_EXPERT_DOWN};
    static uint8_t codes[ROWS * UNITS], scales[ROWS * UNITS];
    static float got[UNITS], wanted[2048];
    const rq_shard_range range = {{0, FIRST_UNIT}, {1024, FIRST_UNIT + UNITS}};
    rq_model *model = make_model("flash:official");
    rq_shard shard;
    rq_error err;
    assert_ok(rq_shard_lay_out(&shard, rq_model_network(model), range, false, &err), err);
    assert_int_equal(rq_shard_copy_bytes(&shard, RQ_COPY_NO_COLUMNS), 0);
    for (size_t i = 0; i < RQ_COUNT(ROLES); i++) {
        const rq_tensor piece =
            rq_tensor_rows(rq_network_weight(&shard.network, 1, ROLES[i], 5), FIRST_ROW, ROWS);
        const rq_tensor gathered = rq_tensor_gather(codes, scales, &piece);
        for (int row = 0; row < ROWS; row++) {
            rq_tensor_row(got, &gathered, row);
            rq_tensor_row(wanted, rq_network_weight(shard.whole, 1, ROLES[i], 5), FIRST_ROW + row);
            assert_memory_equal(got, wanted + FIRST_UNIT, sizeof got);
        }
    }
    rq_shard_close(&shard);
    rq_model_close(model);
}

static void test_a_quarter_of_the_units_is_a_quarter_of_the_experts(void **state)
{
    (void)state;
    rq_model *model = make_model("flash:q2");
    const rq_network *whole = rq_model_network(model);
    rq_shard shard;
    rq_error err;
    assert_ok(rq_shard_lay_out(&shard, whole, (rq_shard_range){{0, 0}, {2048, 512}}, true, &err),
              err);
    assert_true(4 * rq_network_weigh(&shard.network).bytes[RQ_READ_PICKED] ==
                rq_network_weigh(whole).bytes[RQ_READ_PICKED]);
    assert_ptr_equal(shard.network.weights[RQ_W_HEAD].data, whole->weights[RQ_W_HEAD].data);
    rq_shard_close(&shard);
    rq_model_close(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_whole_slices_follow_the_proportions),
        cmocka_unit_test(test_every_unit_has_one_rank_and_every_rank_some),
        cmocka_unit_test(test_a_shard_has_the_values_of_its_part),
        cmocka_unit_test(test_columns_that_are_not_copied_can_be_gathered),
        cmocka_unit_test(test_a_quarter_of_the_units_is_a_quarter_of_the_experts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
