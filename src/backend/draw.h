/* Choosing a token from a row of logits: the rule that every back end follows. */
#ifndef RQ_BACKEND_DRAW_H
#define RQ_BACKEND_DRAW_H

#include <math.h>

#include "base/common.h"

/* A change to one token's logit z: (z > 0 ? z / divisor : z * divisor) + bias. */
typedef struct {
    int32_t token;
    float divisor, bias;
} rq_adjustment;

/* In order: apply `adjustments`; drop the tokens not `allowed`; divide by the temperature; keep the
 * `top_k` largest; of those, keep the fewest largest that hold `top_p` of their probability; drop
 * those less than `min_p` times as likely as the first. A token that ties with a kept one is kept.
 * The result is the token with the largest value plus rq_draw_noise(), the lowest id on a tie.
 * At temperature 0 there is neither division nor noise. A NaN logit counts as minus infinity. */
typedef struct {
    float temperature;
    int top_k;   /* 0 keeps all */
    float top_p; /* 1 keeps all */
    float min_p; /* 0 keeps all */
    uint64_t seed;
    int position;                     /* of the token being drawn */
    const rq_adjustment *adjustments; /* at most one a token */
    int adjustment_count;
    const uint32_t *allowed; /* token t is bit t % 32 of word t / 32; NULL allows all */
} rq_draw;

RQ_SHARED uint64_t rq_draw_key(uint64_t seed, int position)
{
    return rq_mix64(rq_mix64(seed) + (uint64_t)position);
}

/* Gumbel noise. Adding it to logits and taking the largest is a draw from their softmax that needs
 * no order among the tokens, and depends on nothing but seed and position. */
RQ_SHARED float rq_draw_noise(uint64_t key, int token)
{
    /* The winning noise comes from the smallest values of `uniform`, where floats are finest. */
    const uint32_t bits = (uint32_t)(rq_mix64(key + (uint64_t)token) >> 32);
    const float uniform = fminf(((float)bits + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
    return -logf(-log1pf(-uniform));
}

RQ_SHARED float rq_adjusted(float logit, rq_adjustment by)
{
    return (logit > 0 ? logit / by.divisor : logit * by.divisor) + by.bias;
}

#endif
