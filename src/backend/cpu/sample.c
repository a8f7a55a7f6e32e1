#include "backend/cpu/sample.h"

#include <string.h>

#include "backend/cpu/rank.h"

static void adjust(float *values, const float *logits, int vocab, const rq_draw *draw)
{
    memcpy(values, logits, vocab * sizeof(float));
    for (int i = 0; i < draw->adjustment_count; i++) {
        const rq_adjustment by = draw->adjustments[i];
        values[by.token] = rq_adjusted(values[by.token], by);
    }
    for (int t = 0; draw->allowed && t < vocab; t++)
        if (!(draw->allowed[t / 32] >> t % 32 & 1))
            values[t] = -INFINITY;
}

/* The lowest id on a tie. It passes over NaN. */
static int32_t likeliest(const float *values, int vocab)
{
    int32_t best = 0;
    float largest = -INFINITY;
    for (int t = 0; t < vocab; t++) {
        if (values[t] > largest) {
            largest = values[t];
            best = t;
        }
    }
    return best;
}

/* The least value that top-k, top-p and min-p all keep. */
static float least_kept(const float *values, float largest, int vocab, const rq_draw *draw,
                        float *masses)
{
    float least = -INFINITY;
    if (draw->top_k > 0 && draw->top_k < vocab)
        least = rq_threshold(values, NULL, vocab, draw->top_k);
    if (draw->top_p < 1) {
        double total = 0;
        for (int t = 0; t < vocab; t++) {
            masses[t] = values[t] >= least ? expf(values[t] - largest) : 0;
            total += masses[t];
        }
        least = fmaxf(least, rq_threshold(values, masses, vocab, draw->top_p * total));
    }
    return draw->min_p > 0 ? fmaxf(least, largest + logf(draw->min_p)) : least;
}

/* No less than rq_draw_noise(), without its logarithms: the noise is below -log(uniform). */
static float noise_bound(uint64_t key, int token)
{
    const int leading_zeros = __builtin_clzll(rq_mix64(key + (uint64_t)token) | 1ULL << 31);
    return 0.7F * (float)(leading_zeros + 1);
}

int32_t rq_sample(const float *logits, int vocab, const rq_draw *draw, float *scratch)
{
    float *values = scratch;
    adjust(values, logits, vocab, draw);
    int32_t best = likeliest(values, vocab);
    if (draw->temperature == 0)
        return best;
    for (int t = 0; t < vocab; t++)
        values[t] = isnan(values[t]) ? -INFINITY : values[t] / draw->temperature;
    if (isinf(values[best]))
        return best;

    const float least = least_kept(values, values[best], vocab, draw, scratch + vocab);
    const uint64_t key = rq_draw_key(draw->seed, draw->position);
    float winning = values[best] + rq_draw_noise(key, best);
    for (int t = 0; t < vocab; t++) {
        if (values[t] < least || values[t] + noise_bound(key, t) < winning)
            continue;
        const float noisy = values[t] + rq_draw_noise(key, t);
        if (noisy > winning || (noisy == winning && t < best)) {
            winning = noisy;
            best = t;
        }
    }
    return best;
}
