#include "engine/sampler.h"

#include <float.h>
#include <stdlib.h>

/* A lower temperature would overflow logits, and is as good as none. */
static const float LEAST_TEMPERATURE = 1e-5F;
static const float LEAST_DIVISOR = 1e-3F, LARGEST_SETTING = 1e9F;

static rq_status check_range(const char *name, double value, double least, double most,
                             rq_error *err)
{
    if (value >= least && value <= most)
        return RQ_OK;
    return rq_fail(err, RQ_ERR_ARGUMENT, "%s must be from %g to %g, not %g", name, least, most,
                   value);
}

static rq_status check(const rq_sampling *s, int vocab, rq_error *err)
{
    const float most = LARGEST_SETTING;
    RQ_TRY(check_range("temperature", s->temperature, 0, most, err));
    RQ_TRY(check_range("top_k", s->top_k, 0, INT32_MAX, err));
    RQ_TRY(check_range("top_p", s->top_p, 0, 1, err));
    RQ_TRY(check_range("min_p", s->min_p, 0, 1, err));
    RQ_TRY(check_range("repetition_penalty", s->repetition_penalty, LEAST_DIVISOR, most, err));
    RQ_TRY(check_range("presence_penalty", s->presence_penalty, -most, most, err));
    RQ_TRY(check_range("frequency_penalty", s->frequency_penalty, -most, most, err));
    for (size_t i = 0; i < s->bias_count; i++) {
        RQ_TRY(check_range("a logit_bias token", s->biases[i].token, 0, vocab - 1, err));
        RQ_TRY(check_range("a logit_bias", s->biases[i].bias, -most, most, err));
    }
    return RQ_OK;
}

static rq_adjustment *adjustment_of(rq_sampler *sampler, int32_t token)
{
    if (!sampler->places[token]) {
        sampler->adjustments[sampler->adjustment_count] = (rq_adjustment){token, 1, 0};
        sampler->places[token] = ++sampler->adjustment_count;
    }
    return &sampler->adjustments[sampler->places[token] - 1];
}

rq_status rq_sampler_init(rq_sampler *out, const rq_request *request, int vocab, rq_error *err)
{
    const rq_sampling *s = &request->sampling;
    *out = (rq_sampler){.settings = *s};
    out->settings.biases = NULL;
    RQ_TRY(check(s, vocab, err));
    if (s->temperature < LEAST_TEMPERATURE)
        out->settings.temperature = 0;
    out->settings.top_p = RQ_MAX(s->top_p, FLT_MIN); /* 0 keeps the likeliest alone */
    if (!s->bias_count && !rq_sampler_has_penalties(out))
        return RQ_OK;

    out->adjustments = calloc(vocab, sizeof *out->adjustments);
    out->places = calloc(vocab, sizeof *out->places);
    out->in_reply = calloc(vocab, sizeof *out->in_reply);
    if (!out->adjustments || !out->places || !out->in_reply)
        return rq_fail_memory(err);
    for (size_t i = 0; i < s->bias_count; i++)
        adjustment_of(out, s->biases[i].token)->bias += s->biases[i].bias;
    for (size_t i = 0; s->repetition_penalty != 1 && i < request->prompt_length; i++)
        adjustment_of(out, request->prompt[i])->divisor = s->repetition_penalty;
    return RQ_OK;
}

void rq_sampler_free(rq_sampler *sampler)
{
    free(sampler->in_reply);
    free(sampler->places);
    free(sampler->adjustments);
}

bool rq_sampler_has_penalties(const rq_sampler *sampler)
{
    const rq_sampling *s = &sampler->settings;
    return s->repetition_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0;
}

rq_draw rq_sampler_draw(const rq_sampler *sampler, int position)
{
    const rq_sampling *s = &sampler->settings;
    return (rq_draw){
        .temperature = s->temperature,
        .top_k = s->top_k,
        .top_p = s->top_p,
        .min_p = s->min_p,
        .seed = s->seed,
        .position = position,
        .adjustments = sampler->adjustments,
        .adjustment_count = sampler->adjustment_count,
    };
}

void rq_sampler_accept(rq_sampler *sampler, int32_t token)
{
    const rq_sampling *s = &sampler->settings;
    if (!rq_sampler_has_penalties(sampler))
        return;
    rq_adjustment *adjustment = adjustment_of(sampler, token);
    adjustment->divisor = s->repetition_penalty;
    adjustment->bias -= s->frequency_penalty + (sampler->in_reply[token] ? 0 : s->presence_penalty);
    sampler->in_reply[token] = true;
}
