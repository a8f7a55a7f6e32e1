/* The sizes from which a GPU chooses the scales of its F16 values. */
#include <math.h>
#include <stdlib.h>

#include "backend/magnitude.h"
#include "support/testing.h"
#include "synth/random.h"

enum { ROWS = 128, COLS = 512 };

static void test_a_sample_gives_the_size_of_the_whole(void **state)
{
    (void)state;
    const rq_type types[] = {RQ_F32, RQ_BF16, RQ_FP8, RQ_FP4, RQ_MXFP4};
    for (size_t i = 0; i < RQ_COUNT(types); i++)
        for (int power = -40; power <= 40; power += 20) {
            rq_expert experts[3];
            void *storage[RQ_COUNT(experts)];
            for (size_t e = 0; e < RQ_COUNT(experts); e++) {
                experts[e].up = (rq_tensor){.type = types[i], .rows = ROWS, .cols = COLS};
                storage[e] = test_malloc(sizeof(float) * ROWS * COLS);
                /* Only the last is of any size. */
                rq_random_fill(&experts[e].up, storage[e], ldexpf(e == 2 ? 1 : 1e-3F, power), e);
            }
            rq_layer layer = {.weights[RQ_W_KV] = experts[2].up, .experts = experts};
            const rq_network network = {.shape.experts = RQ_COUNT(experts), .layers = &layer};
            const float one = rq_magnitude(&network, 0, RQ_W_KV);
            assert_true(fabsf(log2f(one) - (float)power) < 0.5F);
            assert_int_equal(rq_scale_exponent(one, 0x1p-4F), power + 4);
            const float all = rq_magnitude(&network, 0, RQ_W_EXPERT_UP);
            assert_true(all > 0.4F * one && all < 0.8F * one);
            for (size_t e = 0; e < RQ_COUNT(experts); e++)
                test_free(storage[e]);
        }
}

static void test_what_has_no_size_is_left_unscaled(void **state)
{
    (void)state;
    float values[8] = {0};
    const rq_tensor vector = {.type = RQ_F32, .rows = 1, .cols = 8, .data = (uint8_t *)values};
    const rq_network network = {.weights[RQ_W_HEAD_NORM] = vector};
    assert_true(rq_magnitude(&network, RQ_NO_LAYER, RQ_W_HEAD) == 1);
    assert_true(rq_magnitude(&network, RQ_NO_LAYER, RQ_W_HEAD_NORM) == 1);
    values[3] = NAN;
    assert_true(rq_magnitude(&network, RQ_NO_LAYER, RQ_W_HEAD_NORM) == 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_sample_gives_the_size_of_the_whole),
        cmocka_unit_test(test_what_has_no_size_is_left_unscaled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
