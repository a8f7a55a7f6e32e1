#include "support/testing.h"

#include <stdlib.h>

#include "format/blocks.h"
#include "synth/random.h"

/* From llama.cpp's `gguf` package, for a block of bytes (73 k + 41) mod 251 with factors of 1. */
static const struct {
    rq_type type;
    int factor_at, factors;
    double first, last, weighted_sum;
} answers[] = {
    {RQ_Q8_0, 0, 1, -69, -65, -321},
    {RQ_Q4_0, 0, 1, 3, -7, -287},
    {RQ_Q4_1, 0, 2, 3, 11, 4609},
    {RQ_Q5_0, 0, 1, 4, 4, -333},
    {RQ_Q5_1, 0, 2, 12, 14, 8828},
    {RQ_IQ4_NL, 0, 1, 38, -104, -3976},
    {RQ_MXFP4, 0, 0, 1, -2, 53.5},
    {RQ_Q2_K, 80, 2, 7, -8, 90691},
    {RQ_Q3_K, 108, 1, 42, 15, -142396},
    {RQ_Q4_K, 0, 2, 175, 20, 6806420},
    {RQ_Q5_K, 0, 2, 499, 40, 17156861},
    {RQ_Q6_K, 208, 1, 9, 92, -3399897},
    {RQ_IQ4_XS, 0, 1, 684, 638, 8145306},
    {RQ_IQ2_XXS, 0, 1, 134.375, -16.125, -96442.25},
    {RQ_IQ2_XS, 0, 1, 65.625, -69.875, -23832.5},
    {RQ_IQ2_S, 0, 1, -78.125, 23, 285734.625},
    {RQ_IQ3_XXS, 0, 1, 77, -11, 106885},
    {RQ_IQ3_S, 0, 1, 57, -27, -414024},
    {RQ_IQ1_S, 0, 1, -9.625, 1.625, -2052},
    {RQ_IQ1_M, 0, 0, -13.125, -1.125, 11549},
};

static void blocks_give_the_known_answers(void **state)
{
    (void)state;
    for (size_t t = 0; t < RQ_COUNT(answers); t++) {
        const rq_type type = answers[t].type;
        uint8_t block[256];
        for (int k = 0; k < 256; k++)
            block[k] = (73 * k + 41) % 251;
        for (int i = 0; i < answers[t].factors; i++)
            memcpy(&block[answers[t].factor_at + 2 * i], &(uint16_t){0x3C00}, 2);
        if (type == RQ_MXFP4)
            block[0] = 127;
        for (int k = 0; type == RQ_IQ1_M && k < 4; k++)
            block[49 + 2 * k] = (block[49 + 2 * k] & 15) | rq_field(0x3C00, 4 * k, 4) << 4;

        const int count = rq_type_describe(type)->block_values;
        float values[256];
        rq_tensor_row(values, &(rq_tensor){type, 1, count, .data = block}, 0);
        double sum = 0;
        for (int i = 0; i < count; i++)
            sum += (i + 1.0) * values[i];
        if (values[0] != answers[t].first || values[count - 1] != answers[t].last ||
            sum != answers[t].weighted_sum)
            fail_msg("%s: %g, %g, %g", rq_type_describe(type)->name, values[0], values[count - 1],
                     sum);
    }
}

static void checkpoint_types_find_their_scales(void **state)
{
    (void)state;
    static uint8_t codes[130][256];
    memset(codes, 0x3A, sizeof codes); /* 1.25 as E4M3; -1 then 1.5 as E2M1 */
    const uint8_t scales[] = {127, 128, 129, 130};
    float row[256];
    rq_tensor_row(row, &(rq_tensor){RQ_FP8, 130, 256, codes[0], .scales = scales}, 129);
    assert_true(row[127] == 5 && row[128] == 10);
    const float floats[] = {1, 2, 3, 5};
    rq_tensor_row(
        row, &(rq_tensor){RQ_FP4, 2, 64, codes[0], (const uint8_t *)floats, .float_scales = true},
        1);
    assert_true(row[30] == -3 && row[31] == 4.5F && row[32] == -5);
}

enum { ROWS = 1100, COLS = 1024 };

static void check_random_tensor(rq_tensor tensor)
{
    const float deviation = 0.02F;
    uint8_t *storage = malloc(rq_tensor_bytes(&tensor) + 1);
    rq_random_fill(&tensor, storage + 1, deviation, 7); /* at an odd address */
    const rq_tensor lower = rq_tensor_rows(&tensor, RQ_FP8_TILE, ROWS - RQ_FP8_TILE);
    double sum = 0;
    double squares = 0;
    for (int row = 0; row < lower.rows; row++) {
        float whole[COLS];
        float in_eights[COLS];
        rq_tensor_row(whole, &lower, row);
        for (int col = 0; col < COLS; col += 8)
            rq_tensor_decode8(in_eights + col, &tensor, RQ_FP8_TILE + row, col,
                              &rq_codebook_tables);
        assert_memory_equal(whole, in_eights, sizeof whole);
        for (int col = 0; col < COLS; col++) {
            sum += whole[col] / deviation;
            squares += whole[col] / deviation * (whole[col] / deviation);
        }
    }
    const double mean = sum / lower.rows / COLS;
    const double size = sqrt(squares / lower.rows / COLS);
    /* FP8 has only 64 scales here, which leaves its size uncertain by 6%. */
    if (!(fabs(mean) < 0.02 && fabs(size - 1) < (tensor.type == RQ_FP8 ? 0.2 : 0.08)))
        fail_msg("%s: mean %g, deviation %g", rq_type_describe(tensor.type)->name, mean, size);
    free(storage);
}

static void random_tensors_decode_alike_both_ways_and_have_their_deviation(void **state)
{
    (void)state;
    for (int type = 0; type < RQ_TYPE_LIMIT; type++) {
        if (!rq_type_describe(type) || type == RQ_I32 || type == RQ_I64 || rq_is_table_type(type))
            continue;
        assert_int_equal(rq_type_find(rq_type_describe(type)->name), type);
        for (int floats = 0; floats <= (type >= RQ_FP8); floats++)
            check_random_tensor((rq_tensor){type, ROWS, COLS, .float_scales = floats});
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocks_give_the_known_answers),
        cmocka_unit_test(checkpoint_types_find_their_scales),
        cmocka_unit_test(random_tensors_decode_alike_both_ways_and_have_their_deviation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
