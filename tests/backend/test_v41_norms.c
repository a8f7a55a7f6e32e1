/* Two mistakes that are too small for V4.1's goldens to show: V4's epsilon in a norm, and V4's
 * block size in a window row. Each operation is tested alone, on every usable device, in a decode
 * step and in a prefill. Tests are named as in test_goldens.c. */
#include <math.h>

#include "backend/cpu/rows.h"
#include "model/model.h"
#include "support/driver.h"
#include "support/testing.h"

enum {
    PREFILL_ROWS = RQ_DECODE_ROWS + 1, /* too few for the indexer to choose */
    MOST_VALUES = PREFILL_ROWS * 5 * 256,
    ENGRAM_LAYER = 1,
};

/* The mean square of such inputs is V4's epsilon, which would shrink their norm by a third. */
#define SMALL 0x1p-10F

typedef struct {
    const char *device;
    bool exact;
} setting;

static rq_error err;
static const rq_network *network;
static driver d;
static int rows;

static const rq_layer_plan *first_plan(void)
{
    return rq_plan_of_layer(network, 0);
}

static void put_noise(int layer, rq_activation which, float size)
{
    static float values[MOST_VALUES];
    for (int i = 0; i < MOST_VALUES; i++) {
        const uint64_t bits = rq_mix64((uint64_t)which * MOST_VALUES + i);
        values[i] = (bits & 256 ? -size : size) * (0.5F + (float)(bits & 255) / 256);
    }
    assert_ok(d.be->ops->put(d.be, values, layer, which, &err), err);
}

/* Returns how many values there are. */
static int get(float *out, int layer, rq_activation which)
{
    assert_ok(d.be->ops->get(d.be, out, layer, which, &err), err);
    return rows * rq_activation_width(&network->shape, rq_plan_of_layer(network, layer), which);
}

static void mix(float size)
{
    const rq_mixer mixer = {RQ_W_ATTN_MIX_FN, RQ_W_ATTN_MIX_BASE, RQ_W_ATTN_MIX_SCALE,
                            RQ_W_ATTN_NORM};
    put_noise(0, RQ_ACT_STREAMS, size);
    d.be->ops->mix(d.be, &(rq_mix_args){first_plan(), false, mixer, RQ_ACT_INPUT, RQ_BLEND_FIRST});
}

/* RAW_KV is in place. The tail has the window's rows only after `attend`. */
static void store(float size)
{
    put_noise(0, RQ_ACT_RAW_LATENT, size);
    put_noise(0, RQ_ACT_POOL, size);
    d.be->ops->store(d.be, &(rq_store_args){first_plan(), RQ_W_Q_NORM, RQ_W_KV_NORM,
                                            .compressor.norm = RQ_W_COMPRESSOR_NORM});
}

static int read_window(float *out)
{
    static uint8_t bytes[PREFILL_ROWS][RQ_FP8_ROW_BYTES];
    put_noise(0, RQ_ACT_QUERIES, 1);
    d.be->ops->attend(d.be, &(rq_attend_args){first_plan(), RQ_W_SINKS});
    d.be->ops->cache_read(d.be, bytes, (rq_cache_range){RQ_TAILS, 0, 0, rows * sizeof bytes[0]});
    assert_ok(d.be->ops->finish(d.be, &err), err);
    for (int row = 0; row < rows; row++)
        rq_row_decode(out + row * RQ_HEAD_DIM, bytes[row], RQ_ROW_FP8);
    return rows * RQ_HEAD_DIM;
}

/* Each of these runs an operation on inputs of that size, and gives what should not depend on it.
 */
typedef int (*operation)(float *out, float size);

static int sublayer_input(float *out, float size)
{
    mix(size);
    return get(out, 0, RQ_ACT_INPUT);
}

static int controls(float *out, float size)
{
    mix(size);
    return get(out, 0, RQ_ACT_CONTROLS);
}

static int window_rows(float *out, float size)
{
    put_noise(0, RQ_ACT_RAW_KV, size);
    store(size);
    return read_window(out);
}

static int latent(float *out, float size)
{
    window_rows(out, size);
    return get(out, 0, RQ_ACT_LATENT);
}

static int recalled(float *out, float size)
{
    put_noise(ENGRAM_LAYER, RQ_ACT_STREAMS, size);
    put_noise(ENGRAM_LAYER, RQ_ACT_ENGRAM, size);
    d.be->ops->recall(d.be, &(rq_recall_args){rq_plan_of_layer(network, ENGRAM_LAYER),
                                              RQ_W_ENGRAM_STREAM_NORM, RQ_W_ENGRAM_KEY_NORM});
    const int count = get(out, ENGRAM_LAYER, RQ_ACT_STREAMS);
    for (int i = 0; i < count; i++)
        out[i] /= size;
    return count;
}

/* A large value, and tiny ones on either side of its block's end. */
static int uneven_window_rows(float *out, float size)
{
    static float values[PREFILL_ROWS][RQ_HEAD_DIM];
    for (int row = 0; row < rows; row++) {
        values[row][0] = 512;
        values[row][RQ_FP8_ROW_BLOCK - 1] = values[row][RQ_FP8_ROW_BLOCK] = 0x1p-14F;
    }
    assert_ok(d.be->ops->put(d.be, values, 0, RQ_ACT_RAW_KV, &err), err);
    store(size);
    return read_window(out);
}

static int run(float *out, operation what, float size)
{
    static const int32_t tokens[PREFILL_ROWS];
    const rq_span span = {0, 0, rows, d.pages, tokens};
    const rq_batch batch = {tokens, rows, &span, 1};
    d.be->ops->begin(d.be, &batch, 0);
    const int count = what(out, size);
    d.be->ops->end(d.be);
    assert_ok(d.be->ops->finish(d.be, &err), err);
    return count;
}

static void open_for(const setting *s)
{
    d = driver_open(s->device, network,
                    (rq_backend_options){.exact = s->exact,
                                         .threads = 1,
                                         .max_rows = PREFILL_ROWS,
                                         .context = PREFILL_ROWS,
                                         .tails = 1});
}

/* A power of two changes no rounding, so the tolerance only has to be far below a third. */
static void norms_have_the_tiny_epsilon(void **state)
{
    static float usual[MOST_VALUES], small[MOST_VALUES];
    static const operation operations[] = {sublayer_input, controls, window_rows, latent, recalled};
    open_for(*state);
    for (rows = 1; rows <= PREFILL_ROWS; rows += RQ_DECODE_ROWS) {
        for (size_t o = 0; o < RQ_COUNT(operations); o++) {
            const int count = run(usual, operations[o], 1);
            run(small, operations[o], SMALL);
            double errors = 0, squares = 0;
            for (int i = 0; i < count; i++) {
                errors += pow(small[i] - usual[i], 2);
                squares += pow(usual[i], 2);
            }
            if (!(sqrt(errors / squares) < 1e-3))
                fail_msg("operation %zu of %d rows is off by %g", o, rows, sqrt(errors / squares));
        }
    }
    driver_close(&d);
}

static void a_window_row_has_a_scale_for_each_32_values(void **state)
{
    static float values[PREFILL_ROWS][RQ_HEAD_DIM];
    open_for(*state);
    for (rows = 1; rows <= PREFILL_ROWS; rows += RQ_DECODE_ROWS) {
        run(values[0], uneven_window_rows, 1);
        const float *last = values[rows - 1];
        assert_true(fabsf(last[0]) > 1 && last[RQ_FP8_ROW_BLOCK - 1] == 0);
        assert_true(fabsf(last[RQ_FP8_ROW_BLOCK]) > 0);
    }
    driver_close(&d);
}

int main(void)
{
    static const struct CMUnitTest cases[] = {
        cmocka_unit_test(norms_have_the_tiny_epsilon),
        cmocka_unit_test(a_window_row_has_a_scale_for_each_32_values),
    };
    rq_model *model = NULL;
    if (rq_model_open(&model, DEMO_V41, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return 1;
    }
    network = rq_model_network(model);
    int failed = 0;
    for (int i = 0; i < 4; i++) {
        setting s = {i < 2 ? "cpu" : tested_gpu(), i % 2};
        failed += run_cases_in(s.device, s.exact, &s, cases, RQ_COUNT(cases));
    }
    rq_model_close(model);
    return failed > 0;
}
