#include "support/testing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "convert/calibrate/covariance.h"
#include "convert/quantise/linear.h"

enum { ROWS = 8, COLS = 1280, VALUES = ROWS * COLS, SAMPLES = 1536 };

/* The relative squared error of ggml's encoder, given importance weights, on normal values. */
static const struct {
    rq_type type;
    double error;
} types[] = {
    {RQ_IQ2_XXS, 0.107}, {RQ_IQ2_XS, 0.0815}, {RQ_Q2_K, 0.0665},  {RQ_IQ3_XXS, 0.0293},
    {RQ_Q3_K, 0.0200},   {RQ_MXFP4, 0.0131},  {RQ_Q4_K, 0.00475}, {RQ_Q5_K, 0.00120},
    {RQ_Q6_K, 0.000289}, {RQ_Q8_0, 0.000029}, {RQ_BF16, 2.8e-6},  {RQ_F16, 4.3e-8},
};
#define SAMPLING_ROOM 1.06 /* four standard errors of an error over VALUES values */

static double uniform(uint64_t *seed)
{
    return ((double)(rq_mix64(++*seed) >> 11) + 0.5) * 0x1p-53;
}

static void fill_normal(float *out, size_t count, float deviation, uint64_t seed)
{
    seed = rq_mix64(seed);
    for (size_t i = 0; i < count; i++) {
        const double radius = sqrt(-2 * log(uniform(&seed)));
        out[i] = (float)(deviation * radius * cos(2 * M_PI * uniform(&seed)));
    }
}

static void round_trip(float *out, rq_type type, const float *values, rq_guidance guidance)
{
    static float scratch[VALUES + ROWS * RQ_FEEDBACK_SPAN];
    const rq_tensor shape = {.type = type, .rows = ROWS, .cols = COLS};
    uint8_t *bytes = malloc(rq_tensor_bytes(&shape));
    memcpy(scratch, values, VALUES * sizeof *values);
    rq_encode_rows(bytes, type, scratch, ROWS, COLS, guidance);
    for (int row = 0; row < ROWS; row++)
        rq_tensor_row(out + row * COLS, &(rq_tensor){type, ROWS, COLS, .data = bytes}, row);
    free(bytes);
}

static double relative_error(const float *got, const float *want, int count, const float *weights)
{
    double error = 0;
    double size = 0;
    for (int i = 0; i < count; i++) {
        error += (weights ? weights[i % COLS] : 1) * pow(got[i] - want[i], 2);
        size += (weights ? weights[i % COLS] : 1) * pow(want[i], 2);
    }
    return error / size;
}

static void encoders_are_as_good_as_ggmls(void **state)
{
    (void)state;
    static float values[VALUES];
    static float decoded[VALUES];
    float weights[COLS];
    uint64_t seed = 1;
    for (int i = 0; i < COLS; i++)
        weights[i] = (float)exp(2 * uniform(&seed));
    fill_normal(values, VALUES, 0.02F, 2);
    for (size_t t = 0; t < RQ_COUNT(types); t++) {
        assert_true(rq_can_encode(types[t].type));
        round_trip(decoded, types[t].type, values, (rq_guidance){.weights = weights});
        const double error = relative_error(decoded, values, VALUES, weights);
        if (!(error < SAMPLING_ROOM * types[t].error))
            fail_msg("%s: %g", rq_type_describe(types[t].type)->name, error);
    }
}

static void awkward_rows_stay_finite_and_near(void **state)
{
    (void)state;
    static float rows[ROWS][COLS]; /* the first is all zeros */
    static float decoded[ROWS][COLS];
    for (int i = 0; i < COLS; i++) {
        rows[1][i] = 0.5F;
        rows[2][i] = -3;
        rows[3][i] = i % 97 ? 0 : 60000;
        rows[4][i] = 1e-30F * (float)i;
    }
    fill_normal(rows[5], COLS, 1e-4F, 3);
    fill_normal(rows[6], COLS, 1e4F, 4);
    fill_normal(rows[7], COLS, 1, 5);
    for (int i = 0; i < COLS; i++)
        rows[7][i] = fabsf(rows[7][i]) + 1;
    for (size_t t = 0; t < RQ_COUNT(types); t++) {
        round_trip(decoded[0], types[t].type, rows[0], (rq_guidance){0});
        for (int row = 0; row < ROWS; row++) {
            const double error = relative_error(decoded[row], rows[row], COLS, NULL);
            for (int i = 0; (row == 0 || row == 4) && i < COLS; i++)
                assert_true(fabsf(decoded[row][i]) <= (row ? 1e-6F : 0));
            /* IQ2 has no zero: at best, a lone spike loses 31 * 8^2 / (31 * 8^2 + 43^2) = 0.518. */
            if (row != 0 && row != 4 && !(error < (row == 3 ? 0.53 : 0.2)))
                fail_msg("%s, row %d: %g", rq_type_describe(types[t].type)->name, row, error);
        }
    }
}

static void products_take_any_strides_and_ragged_rows(void **state)
{
    (void)state;
    enum { M = 7, N = 64, K = 300 };
    static float a[K][M];
    static float b[N][K];
    static float c[M + 1][N];
    fill_normal(a[0], M * K, 1, 6);
    fill_normal(b[0], N * K, 1, 7);
    for (int twice = 0; twice < 2; twice++)
        rq_add_product(c[0], N, (rq_strided){a[0], 1, M}, (rq_strided){b[0], 1, K}, M, N, K);
    for (int i = 0; i <= M; i++) {
        for (int j = 0; j < N; j++) {
            double sum = 0;
            for (int k = 0; i < M && k < K; k++)
                sum += 2.0 * a[k][i] * b[j][k];
            assert_true(fabs(c[i][j] - sum) < 1e-3);
        }
    }
}

static void the_factors_give_the_inverse(void **state)
{
    (void)state;
    enum { N = 64, K = 200 };
    static float x[K][N];
    static float h[N][N];
    static float v[N][N];
    float d[N];
    float scratch[N];
    fill_normal(x[0], K * N, 1, 8);
    rq_add_product(h[0], N, (rq_strided){x[0], 1, N}, (rq_strided){x[0], N, 1}, N, N, K);
    memcpy(v, h, sizeof v);
    rq_factor_inverse(v[0], N, N, d, scratch);
    for (int i = 0; i < N; i++) { /* V H V' = D */
        for (int j = 0; j < N; j++) {
            double sum = 0;
            for (int k = 0; k < N * N; k++)
                sum += (double)v[i][k / N] * h[k / N][k % N] * v[j][k % N];
            assert_true(fabs(sum - (i == j ? d[i] : 0)) < 1e-3);
            assert_true(j > i || v[i][j] == (i == j));
        }
    }
}

/* Each input repeats most of the one 300 columns before, so errors can cancel only across blocks.
 */
static void fill_correlated(float (*x)[COLS], uint64_t seed)
{
    fill_normal(x[0], (size_t)SAMPLES * COLS, 1, seed);
    for (int s = 0; s < SAMPLES; s++)
        for (int i = 300; i < COLS; i++)
            x[s][i] = 0.95F * x[s][i - 300] + 0.3F * x[s][i];
}

static double output_error(const float *got, const float *want, const float *x)
{
    static float outputs[2][ROWS * SAMPLES];
    memset(outputs, 0, sizeof outputs);
    for (int i = 0; i < 2; i++)
        rq_add_product(outputs[i], SAMPLES, (rq_strided){i ? want : got, COLS, 1},
                       (rq_strided){x, 1, COLS}, ROWS, SAMPLES, COLS);
    return relative_error(outputs[0], outputs[1], ROWS * SAMPLES, NULL);
}

static void feedback_lowers_the_error_on_fresh_inputs(void **state)
{
    (void)state;
    static float x[SAMPLES][COLS];
    static float values[VALUES];
    static float decoded[VALUES];
    rq_error err;
    rq_covariance covariance;
    assert_ok(rq_covariance_open(&covariance, COLS, &err), err);
    fill_correlated(x, 9);
    for (int first = 0; first < COLS; first += RQ_COVARIANCE_STRIP)
        rq_covariance_add_strip(&covariance, first, x[0], COLS, SAMPLES);
    covariance.rows = SAMPLES;
    const rq_guidance guidance = rq_covariance_guide(&covariance, NULL, NULL);

    fill_correlated(x, 10);
    fill_normal(values, VALUES, 0.02F, 11);
    for (size_t t = 0; t < RQ_COUNT(types); t++) {
        if (!rq_takes_guidance(types[t].type))
            continue;
        round_trip(decoded, types[t].type, values, (rq_guidance){0});
        const double plain = output_error(decoded, values, x[0]);
        round_trip(decoded, types[t].type, values, guidance);
        const double guided = output_error(decoded, values, x[0]);
        if (!(guided < 0.8 * plain))
            fail_msg("%s: %g, then %g", rq_type_describe(types[t].type)->name, plain, guided);
    }
    rq_covariance_free(&covariance);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(encoders_are_as_good_as_ggmls),
        cmocka_unit_test(awkward_rows_stay_finite_and_near),
        cmocka_unit_test(products_take_any_strides_and_ragged_rows),
        cmocka_unit_test(the_factors_give_the_inverse),
        cmocka_unit_test(feedback_lowers_the_error_on_fresh_inputs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
