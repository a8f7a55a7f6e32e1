/* From a request's settings to draws, and from logits to log-probabilities. */
#include <math.h>

#include "engine/logprobs.h"
#include "engine/sampler.h"
#include "support/testing.h"

enum { VOCAB = 10 };

static float adjusted(const rq_sampler *sampler, int32_t token, float logit)
{
    const rq_draw draw = rq_sampler_draw(sampler, 0);
    for (int i = 0; i < draw.adjustment_count; i++)
        if (draw.adjustments[i].token == token)
            logit = rq_adjusted(logit, draw.adjustments[i]);
    return logit;
}

static void test_penalties_and_biases_add_up(void **state)
{
    (void)state;
    static const int32_t PROMPT[] = {2, 3, 2};
    static const rq_bias BIASES[] = {{3, 1}, {5, -4}};
    rq_request request = {.prompt = PROMPT, .prompt_length = 3, .sampling = RQ_SAMPLING_DEFAULTS};
    request.sampling.repetition_penalty = 2;
    request.sampling.presence_penalty = 0.5F;
    request.sampling.frequency_penalty = 0.25F;
    request.sampling.biases = BIASES;
    request.sampling.bias_count = 2;
    rq_sampler sampler;
    assert_int_equal(rq_sampler_init(&sampler, &request, VOCAB, NULL), RQ_OK);
    rq_sampler_accept(&sampler, 3);
    rq_sampler_accept(&sampler, 4);
    rq_sampler_accept(&sampler, 3);

    assert_true(adjusted(&sampler, 0, 8) == 8);
    assert_true(adjusted(&sampler, 2, 8) == 4 && adjusted(&sampler, 2, -8) == -16);
    assert_true(adjusted(&sampler, 3, 8) == 4 + 1 - 0.5F - 2 * 0.25F);
    assert_true(adjusted(&sampler, 4, 8) == 4 - 0.5F - 0.25F);
    assert_true(adjusted(&sampler, 5, 8) == 8 - 4);
    rq_sampler_free(&sampler);
}

static void test_extreme_settings_stay_usable(void **state)
{
    (void)state;
    const rq_request request = {.sampling = {.temperature = 1e-40F, .repetition_penalty = 1}};
    rq_sampler sampler;
    assert_int_equal(rq_sampler_init(&sampler, &request, VOCAB, NULL), RQ_OK);
    const rq_draw draw = rq_sampler_draw(&sampler, 7);
    assert_true(draw.temperature == 0 && draw.top_p > 0 && draw.position == 7);
    assert_int_equal(draw.adjustment_count, 0);
    rq_sampler_free(&sampler);
}

static void test_log_probabilities(void **state)
{
    (void)state;
    float row[] = {1000, 1000 + logf(2), 1000, -1000}, even[] = {0, 0, 0, 0};
    assert_int_equal(rq_log_softmax(row, 4, NULL), RQ_OK);
    assert_int_equal(rq_log_softmax(even, 4, NULL), RQ_OK);
    rq_scored_token top[3];
    rq_top_tokens(top, 3, row, 4);
    assert_true(top[0].token == 1 && top[1].token == 0 && top[2].token == 2);
    assert_true(fabsf(top[0].logprob - logf(0.5F)) < 1e-4F && isfinite(row[3]));
    assert_true(fabs(rq_divergence(row, even, 4) - 0.5 * log(2)) < 1e-4);

    row[2] = NAN;
    assert_int_equal(rq_log_softmax(row, 4, NULL), RQ_ERR_FORMAT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_penalties_and_biases_add_up),
        cmocka_unit_test(test_extreme_settings_stay_usable),
        cmocka_unit_test(test_log_probabilities),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
