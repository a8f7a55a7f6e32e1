#include "support/testing.h"

#include "format/numbers.h"

typedef enum { F16, BF16, E4M3, E2M1 } format;

static const struct {
    int mantissa_bits, bias;
    uint32_t largest, sign;
} formats[] = {
    {10, 15, 0x7BFF, 0x8000}, {7, 127, 0x7F7F, 0x8000}, {3, 7, 0x7E, 0x80}, {1, 1, 7, 8}};

static float widen(format f, uint32_t code)
{
    return f == F16    ? rq_f16_to_float(code)
           : f == BF16 ? rq_bf16_to_float(code)
           : f == E4M3 ? rq_e4m3_to_float(code)
                       : rq_e2m1_to_float(code);
}

static uint32_t narrow(format f, float value)
{
    return f == F16    ? rq_float_to_f16(value)
           : f == BF16 ? rq_float_to_bf16(value)
           : f == E4M3 ? rq_float_to_e4m3(value)
                       : rq_float_to_e2m1(value);
}

static void every_code_has_its_defined_value(void **state)
{
    (void)state;
    for (format f = F16; f <= E2M1; f++) {
        const int bits = formats[f].mantissa_bits;
        for (uint32_t code = 0; code <= formats[f].largest; code++) {
            const int exponent = (int)(code >> bits);
            const uint32_t steps = (code & ((1U << bits) - 1)) + (exponent ? 1U << bits : 0);
            const float value = (float)ldexp(steps, RQ_MAX(exponent, 1) - formats[f].bias - bits);
            assert_int_equal(rq_float_bits(widen(f, code)), rq_float_bits(value));
            assert_int_equal(rq_float_bits(widen(f, code | formats[f].sign)),
                             rq_float_bits(-value));
            assert_int_equal(narrow(f, value), code);
            assert_int_equal(narrow(f, -value), code | formats[f].sign);
        }
    }
}

static void narrowing_goes_to_the_nearest_and_ties_to_even(void **state)
{
    (void)state;
    for (format f = F16; f <= E2M1; f++) {
        for (uint32_t code = 0; code < formats[f].largest; code++) {
            const float middle = (float)(((double)widen(f, code) + widen(f, code + 1)) / 2);
            assert_int_equal(narrow(f, nextafterf(middle, 0)), code);
            assert_int_equal(narrow(f, middle), code + code % 2);
            assert_int_equal(narrow(f, nextafterf(middle, INFINITY)), code + 1);
        }
    }
}

static void values_out_of_range(void **state)
{
    (void)state;
    assert_int_equal(rq_float_to_f16(65519.0F), 0x7BFF);
    assert_int_equal(rq_float_to_f16(-65520.0F), 0xFC00);
    assert_true(isinf(rq_f16_to_float(0x7C00)));
    assert_int_equal(rq_float_to_e4m3(-INFINITY), 0xFE);
    assert_int_equal(rq_float_to_e2m1(1e9F), 7);
    for (format f = F16; f <= E4M3; f++) {
        assert_true(isnan(widen(f, narrow(f, NAN))));
        assert_true(isnan(widen(f, narrow(f, rq_bits_float(0x7F800001)))));
    }
}

static void block_scales_round_up_to_a_power_of_two(void **state)
{
    (void)state;
    for (int code = 0; code < 255; code++)
        assert_true(rq_e8m0_to_float(code) == ldexpf(1, code - 127));
    assert_int_equal(rq_float_to_e8m0(0x1p20F), 147);
    assert_int_equal(rq_float_to_e8m0(nextafterf(0x1p20F, INFINITY)), 148);
    assert_int_equal(rq_e4m3_block_scale(448), 127);
    assert_int_equal(rq_e4m3_block_scale(450), 128);
    assert_int_equal(rq_e4m3_block_scale(0), 127 - 22);
    assert_int_equal(rq_e2m1_block_scale(6), 127);
    assert_int_equal(rq_e2m1_block_scale(6.03125F), 128);
    assert_int_equal(rq_e2m1_block_scale(0), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_has_its_defined_value),
        cmocka_unit_test(narrowing_goes_to_the_nearest_and_ties_to_even),
        cmocka_unit_test(values_out_of_range),
        cmocka_unit_test(block_scales_round_up_to_a_power_of_two),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
