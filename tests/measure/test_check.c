/* `rorqual check` on the CPU, with wrong kernels planted in its table of operations. */
#include "support/testing.h"

#include <math.h>
#include <string.h>

#include "backend/devices.h"
#include "measure/report.h"
#include "synth/synthetic.h"

enum {
    WIDTH = 256,
    TOP_K = 32,
    CANDIDATE_BLOCKS = 16,
    BATCH = 288,
    LARGE_BATCH = 200,
    LAST_LAYER = 1
};

#define WAY(name) (1U << RQ_WAY_##name)
#define PREFILLING (WAY(PREFILL) | WAY(FULL_BATCH))
#define DECODING (WAY(ONE_ROW) | WAY(DRAFT) | WAY(CROWD))

static rq_error err;
static rq_model *model;

/* The back end under test, and what its faulty operations need. */
static rq_backend_ops right, planted;
static void (*plant)(void);
static const rq_batch *batch;
static float values[BATCH * 4 * RQ_HEAD_DIM];

static bool note_batch(rq_backend *be, const rq_batch *next, int replay_key)
{
    assert_int_not_equal(replay_key, 0); /* a GPU would neither record the step nor fuse launches */
    batch = next;
    return right.begin(be, next, replay_key);
}

static rq_status open_planted(rq_backend **out, const rq_network *network,
                              const rq_backend_options *options, rq_error *error)
{
    RQ_TRY(rq_cpu_device.open(out, network, options, error));
    planted = right = *(*out)->ops;
    planted.begin = note_batch;
    if (plant)
        plant();
    (*out)->ops = &planted;
    return RQ_OK;
}

static rq_check_result check_planted(void (*fault)(void), uint64_t seed)
{
    const rq_check_job job = {.model = model, .random = true, .pruning = true, .seed = seed};
    const rq_plan_request request = {.device = "cpu", .threads = 1, .batch_rows = BATCH};
    rq_plan plan;
    assert_ok(rq_check_plan(&plan, &job, &request, &err), err);
    rq_device device = *plan.device;
    device.open = open_planted;
    plan.device = &device;
    plant = fault;
    batch = NULL;
    rq_check_result result;
    assert_ok(rq_check(&result, &job, &plan, &err), err);
    return result;
}

/* Multiplies `count` values of an activation, from `first` and then every `stride`. */
static void scale(rq_backend *be, int layer, rq_activation which, int first, int count, int stride,
                  float factor)
{
    const int size = batch->rows * rq_widest_activation(rq_model_network(model), which);
    right.get(be, values, layer, which, NULL);
    for (; first < size; first += stride)
        for (int i = 0; i < count; i++)
            values[first + i] *= factor;
    right.put(be, values, layer, which, NULL); /* which may object to a NaN */
}

/* Multiplies rightly, and tells whether the list starts with that role. */
static bool multiplied_by(rq_weight_role role, rq_backend *be, const rq_multiply_args *args)
{
    right.multiply(be, args);
    return args->products->weights == role;
}

static void attend_without_a_head(rq_backend *be, const rq_attend_args *args)
{
    const int layer = args->plan->layer;
    right.attend(be, args);
    scale(be, layer, RQ_ACT_HEADS, 0, RQ_HEAD_DIM, 4 * RQ_HEAD_DIM, 0);
}

static void select_the_latest(rq_backend *be, const rq_select_args *args)
{
    const int layer = args->plan->layer;
    int32_t selection[BATCH][TOP_K];
    int row = 0;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        for (int at = span->position; at < span->position + span->rows; at++, row++)
            for (int i = 0; i < TOP_K; i++)
                selection[row][i] = (at + 1) / args->plan->ratio - TOP_K + i;
    assert_ok(right.put(be, selection, layer, RQ_ACT_SELECTION, &err), err);
}

/* The layers after the candidate source are given the latest blocks. */
static void keep_the_latest_blocks(rq_backend *be, const rq_select_args *args)
{
    int32_t blocks[BATCH][CANDIDATE_BLOCKS];
    int row = 0;
    right.select(be, args);
    if (!args->plan->picks_candidates)
        return;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        for (int at = span->position; at < span->position + span->rows; at++, row++)
            for (int i = 0; i < CANDIDATE_BLOCKS; i++)
                blocks[row][i] = at / RQ_CANDIDATE_ROWS + 1 - CANDIDATE_BLOCKS + i;
    assert_ok(right.put(be, blocks, args->plan->layer, RQ_ACT_CANDIDATES, &err), err);
}

static void recall_nothing_in_decode(rq_backend *be, const rq_recall_args *args)
{
    if (batch->rows > RQ_TRIAL_CROWD_ROWS)
        right.recall(be, args);
}

static void up_with_one_expert_negated(rq_backend *be, const rq_multiply_args *args)
{
    const int layer = args->plan->layer;
    int32_t picks[BATCH * 2];
    if (!multiplied_by(RQ_W_EXPERT_GATE, be, args))
        return;
    assert_ok(right.get(be, picks, layer, RQ_ACT_PICKS, &err), err);
    for (int slot = 0; slot < 2 * batch->rows; slot++)
        if (picks[slot] == 5)
            scale(be, layer, RQ_ACT_HIDDEN, slot * WIDTH, WIDTH, RQ_COUNT(values), -1);
}

static void down_wrong_in_large_batches(rq_backend *be)
{
    right.sum_experts(be);
    if (batch->rows > LARGE_BATCH)
        scale(be, 0, RQ_ACT_OUTPUT, 0, WIDTH / 8, WIDTH, 0);
}

/* Far below rounding, and in one row. */
static void output_off_in_a_crowd(rq_backend *be, const rq_multiply_args *args)
{
    const int layer = args->plan->layer;
    if (!multiplied_by(RQ_W_OUT_B, be, args))
        return;
    if (batch->span_count == RQ_TRIAL_CROWD_ROWS)
        scale(be, layer, RQ_ACT_OUTPUT, (batch->rows - 1) * WIDTH, WIDTH, WIDTH, 1.001F);
}

static void output_with_one_nan(rq_backend *be, const rq_multiply_args *args)
{
    const int layer = args->plan->layer;
    if (!multiplied_by(RQ_W_OUT_B, be, args))
        return;
    if (layer == LAST_LAYER && batch->rows > LARGE_BATCH)
        scale(be, layer, RQ_ACT_OUTPUT, 0, 1, RQ_COUNT(values), NAN);
}

static void output_wild_in_the_last_row(rq_backend *be, const rq_multiply_args *args)
{
    const int layer = args->plan->layer;
    if (!multiplied_by(RQ_W_OUT_B, be, args))
        return;
    if (layer == LAST_LAYER && batch->span_count == 1 && batch->rows > RQ_DECODE_ROWS)
        scale(be, layer, RQ_ACT_OUTPUT, (batch->rows - 1) * WIDTH, WIDTH, WIDTH, 100);
}

static void store_nothing_in_drafts(rq_backend *be, const rq_store_args *args)
{
    if (batch->rows != RQ_TRIAL_DRAFT_ROWS || args->plan->layer > 0)
        right.store(be, args);
}

static rq_status draw_the_next(rq_backend *be, int32_t *tokens, const rq_draw *draws, int count,
                               rq_error *error)
{
    RQ_TRY(right.draw(be, tokens, draws, count, error));
    tokens[0] += count == 1 && batch->rows == 1;
    return RQ_OK;
}

static rq_status draw_meeting_a_nan(rq_backend *be, int32_t *tokens, const rq_draw *draws,
                                    int count, rq_error *error)
{
    if (batch->span_count == RQ_TRIAL_CROWD_ROWS)
        return rq_fail_not_finite(error);
    return right.draw(be, tokens, draws, count, error);
}

static rq_status logits_with_one_nan(rq_backend *be, float *out, int first, int count,
                                     rq_error *error)
{
    RQ_TRY(right.logits(be, out, first, count, error));
    if (batch->rows > LARGE_BATCH)
        out[7] = NAN;
    return RQ_OK;
}

static rq_status finish_lost_in_drafts(rq_backend *be, rq_error *error)
{
    if (batch && batch->spans->rows == RQ_TRIAL_DRAFT_ROWS)
        return rq_fail(error, RQ_ERR_DEVICE, "invalid argument");
    return right.finish(be, error);
}

#define PLANTER(slot, fault)                                                                       \
    static void plant_##fault(void)                                                                \
    {                                                                                              \
        planted.slot = fault;                                                                      \
    }
PLANTER(attend, attend_without_a_head)
PLANTER(select, select_the_latest)
PLANTER(multiply, up_with_one_expert_negated)
PLANTER(select, keep_the_latest_blocks)
PLANTER(recall, recall_nothing_in_decode)
PLANTER(sum_experts, down_wrong_in_large_batches)
PLANTER(multiply, output_off_in_a_crowd)
PLANTER(multiply, output_with_one_nan)
PLANTER(multiply, output_wild_in_the_last_row)
PLANTER(store, store_nothing_in_drafts)
PLANTER(draw, draw_the_next)
PLANTER(draw, draw_meeting_a_nan)
PLANTER(logits, logits_with_one_nan)
PLANTER(finish, finish_lost_in_drafts)

static unsigned failed_ways(const rq_check_result *result)
{
    unsigned failed = 0;
    for (int way = 0; way < RQ_WAY_COUNT; way++)
        failed |= (unsigned)!result->ways[way].passed << way;
    return failed;
}

static void right_kernels_pass_in_every_way(void **state)
{
    (void)state;
    const int step_rows[RQ_WAY_COUNT] = {131, 262, 1, 6, 32};
    for (uint64_t seed = 0; seed < 2; seed++) {
        const rq_check_result result = check_planted(NULL, seed);
        assert_true(result.passed);
        for (int way = 0; way < RQ_WAY_COUNT; way++) {
            assert_int_equal(result.ways[way].step_rows, step_rows[way]);
            assert_true(result.ways[way].errors.median > 0);
        }
    }
}

static void wrong_kernels_fail_where_they_run(void **state)
{
    (void)state;
    const struct {
        void (*plant)(void);
        unsigned ways;
        const char *reported;
    } faults[] = {
        {plant_attend_without_a_head, PREFILLING | DECODING, "prefill 131: median error"},
        {plant_select_the_latest, PREFILLING | DECODING, "decode 1: median error"},
        {plant_up_with_one_expert_negated, PREFILLING | DECODING, "decode 6: median error"},
        {plant_down_wrong_in_large_batches, WAY(FULL_BATCH), "prefill 262: median error"},
        {plant_output_off_in_a_crowd, WAY(CROWD), "decode 32: 3 of 96 rows differ"},
        {plant_output_wild_in_the_last_row, WAY(PREFILL), "prefill 131: median error"},
        {plant_store_nothing_in_drafts, WAY(DRAFT), "decode 6: 96 of 96 rows differ"},
        {plant_draw_the_next, WAY(ONE_ROW), "decode 1: 96 greedy tokens"},
        {plant_finish_lost_in_drafts, WAY(DRAFT) | WAY(CROWD), "to finish: invalid argument"},
        {plant_draw_meeting_a_nan, WAY(CROWD), "to finish: the model computed a value"},
    };
    for (size_t i = 0; i < RQ_COUNT(faults); i++) {
        const rq_check_result result = check_planted(faults[i].plant, 0);
        rq_buffer report = {0};
        rq_report_result(&report, &result);
        if (failed_ways(&result) != faults[i].ways || !strstr(report.data, faults[i].reported))
            fail_msg("fault %zu gave:\n%s", i, report.data);
        assert_false(result.passed);
        rq_buffer_free(&report);
    }
}

/* Whether the back end refuses it or passes it on. */
static void one_nan_fails(void **state)
{
    (void)state;
    void (*const faults[])(void) = {plant_output_with_one_nan, plant_logits_with_one_nan};
    for (size_t i = 0; i < RQ_COUNT(faults); i++) {
        const rq_check_result result = check_planted(faults[i], 0);
        rq_buffer report = {0};
        rq_report_result(&report, &result);
        assert_false(result.passed);
        assert_int_equal(failed_ways(&result) & PREFILLING, WAY(FULL_BATCH));
        assert_non_null(strstr(report.data, "is not finite"));
        rq_buffer_free(&report);
    }
}

static void v41s_own_kernels_are_checked(void **state)
{
    (void)state;
    const rq_synthetic_spec spec = {.name = "tiny-v41:q2", .layers = 5, .threads = 1};
    rq_model_close(model);
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    assert_true(check_planted(NULL, 0).passed);
    rq_check_result result = check_planted(plant_keep_the_latest_blocks, 0);
    assert_int_equal(failed_ways(&result), PREFILLING | DECODING);
    result = check_planted(plant_recall_nothing_in_decode, 0);
    assert_int_equal(failed_ways(&result), DECODING);
}

static int open_model(void **state)
{
    (void)state;
    const rq_synthetic_spec spec = {
        .name = "tiny:q2", .layers = LAST_LAYER + 1, .experts = 8, .threads = 1};
    return rq_synthetic_open(&model, &spec, &err);
}

static int close_model(void **state)
{
    (void)state;
    rq_model_close(model);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(right_kernels_pass_in_every_way),
        cmocka_unit_test(wrong_kernels_fail_where_they_run), cmocka_unit_test(one_nan_fails),
        cmocka_unit_test(v41s_own_kernels_are_checked), /* last, as it replaces the model */
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
