#include "backend/cpu/rank.h"

#include "format/numbers.h"

enum { DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS };

#define SIGN 0x80000000U

/* Keys are ordered as their values are. Adding zero gives both zeros one key. */
static uint32_t key_of(float value)
{
    const uint32_t bits = rq_float_bits(value + 0.0F);
    return bits ^ (-(bits >> 31) | SIGN);
}

static float value_of(uint32_t key)
{
    return rq_bits_float(key & SIGN ? key ^ SIGN : ~key);
}

/* Finds the threshold's key a digit at a time, each from a histogram of the values that share the
 * digits found so far. */
float rq_threshold(const float *values, const float *weights, int count, double wanted)
{
    uint64_t found = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double bins[BINS] = {0};
        uint32_t lowest = BINS - 1;
        uint32_t digit = 0;
        for (int i = 0; i < count; i++) {
            const uint64_t key = key_of(values[i]) >> shift;
            if (key >> DIGIT_BITS != found)
                continue;
            const uint32_t bin = key % BINS;
            bins[bin] += weights ? weights[i] : 1;
            lowest = RQ_MIN(lowest, bin);
            digit = RQ_MAX(digit, bin);
        }
        while (digit > lowest && bins[digit] < wanted)
            wanted -= bins[digit--];
        found = found << DIGIT_BITS | digit;
    }
    return value_of((uint32_t)found);
}

void rq_top_indices(int32_t *out, float *values, int count, int wanted)
{
    for (int i = 0; i < count; i++)
        values[i] = isnan(values[i]) ? -INFINITY : values[i];
    const float least = rq_threshold(values, NULL, count, wanted);
    int ties = wanted;
    for (int i = 0; i < count; i++)
        ties -= values[i] > least;
    for (int i = 0; i < count; i++)
        if (values[i] > least || (values[i] == least && ties-- > 0))
            *out++ = i;
}
