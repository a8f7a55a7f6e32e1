/* The IQ types: a code book of magnitudes, an even number of signs in each eight, odd scales.
 *
 * The search is exhaustive. An entry's error is a quadratic in the scale, so its two coefficients
 * are worked out once for all entries, and each scale that is tried then costs one cheap pass.
 */
#include "convert/quantise/linear.h"
#include "convert/quantise/search.h"

enum {
    GROUP = 8,
    LEAST_ENTRIES = 256, /* divides every book's size */
    ENTRY_STEP = 64,     /* entries whose sums fit in registers */
    INDEX_MASK = 511,
    MAX_PIECES = 8,    /* entries in a run */
    MAX_SCORES = 2048, /* entries of the book, for all pieces of a run */
    HIGHEST_SCALE = 31,
    PATIENCE = 2, /* worse scales in a row, after which the search turns back */
};

#define HEADROOM                                                                                   \
    1.12F /* a run's best scale may be this far above the ideal, which is an estimate */

/* For each piece of `entry_size` values and each entry, the error at scale t is
 * constant + t (t square - cross). */
typedef struct {
    _Alignas(64) float square[MAX_SCORES], cross[MAX_SCORES];
    float constant[MAX_PIECES];
    float signs[MAX_PIECES * GROUP];
    int pieces;
} scores;

/* Each value's own sign, but for an odd number of minus signs the cheapest value gets the wrong
 * one. */
static inline void choose_signs(float signs[GROUP], const float *x, const float *weights)
{
    int cheapest = 0;
    bool odd = false;
    for (int j = 0; j < GROUP; j++) {
        signs[j] = x[j] < 0 ? -1 : 1;
        odd ^= x[j] < 0;
        if (weights[j] * fabsf(x[j]) < weights[cheapest] * fabsf(x[cheapest]))
            cheapest = j;
    }
    if (odd)
        signs[cheapest] = -signs[cheapest];
}

/* out[e] = the sum over j of factors[j] table[j][e]. */
static inline void combine(float *restrict out, const float *restrict table, const float *factors,
                           int size, int entries)
{
    for (int first = 0; first < entries; first += ENTRY_STEP) {
        float sums[ENTRY_STEP] = {0};
        for (int j = 0; j < size; j++) {
#pragma GCC unroll 64
            for (int e = 0; e < ENTRY_STEP; e++)
                sums[e] += factors[j] * table[j * entries + first + e];
        }
        for (int e = 0; e < ENTRY_STEP; e++)
            out[first + e] = sums[e];
    }
}

static inline void score_entries(scores *out, const rq_search *s, const float *x,
                                 const float *weights, int count)
{
    for (int at = 0; at < count; at += GROUP)
        choose_signs(out->signs + at, x + at, weights + at);
    out->pieces = count / s->entry_size;
    for (int piece = 0; piece < out->pieces; piece++) {
        const int at = piece * s->entry_size;
        float pulls[GROUP];
        out->constant[piece] = 0;
        for (int j = 0; j < s->entry_size; j++) {
            pulls[j] = 2 * weights[at + j] * x[at + j] * out->signs[at + j];
            out->constant[piece] += weights[at + j] * x[at + j] * x[at + j];
        }
        const int first = piece * s->entry_count;
        combine(out->square + first, s->squares, weights + at, s->entry_size, s->entry_count);
        combine(out->cross + first, s->book, pulls, s->entry_size, s->entry_count);
    }
}

/* Returns the total error. Errors are not negative, so their bits sort as integers; with an entry's
 * index in the last bits, one integer minimum finds both. */
static inline float pick_entries(uint16_t *entries, const scores *in, const rq_search *s,
                                 float scale)
{
    const int count = s->entry_count;
    float total = 0;
    for (int piece = 0; piece < in->pieces; piece++) {
        const float *square = in->square + piece * count;
        const float *cross = in->cross + piece * count;
        const float constant = in->constant[piece];
        int32_t best = INT32_MAX;
        for (int first = 0; first < count; first += LEAST_ENTRIES) {
            for (int e = 0; e < LEAST_ENTRIES; e++) {
                const float error =
                    constant + scale * (scale * square[first + e] - cross[first + e]);
                const int32_t ranked = ((int32_t)rq_float_bits(error) & ~INDEX_MASK) | (first + e);
                best = RQ_MIN(best, ranked);
            }
        }
        entries[piece] = best & INDEX_MASK;
        total += rq_bits_float((uint32_t)best);
    }
    return total;
}

static inline void take_entries(rq_unpacked_block *draft, const scores *in, const rq_search *s,
                                const uint16_t *entries, int at)
{
    for (int piece = 0; piece < in->pieces; piece++) {
        const int first = piece * s->entry_size;
        draft->entries[(at + first) / s->entry_size] = entries[piece];
        for (int j = 0; j < s->entry_size; j++)
            draft->levels[at + first + j] =
                in->signs[first + j] * s->book[j * s->entry_count + entries[piece]];
    }
}

static void survey(rq_unpacked_block *draft, const rq_search *s, const float *x,
                   const float *weights, int run)
{
    float squares = 0;
    float total = 0;
    for (int i = run * s->run; i < (run + 1) * s->run; i++) {
        squares += weights[i] * x[i] * x[i];
        total += weights[i];
    }
    draft->ideal_scales[run] = sqrtf(squares / total) / s->book_size;
}

static void choose_factors(rq_unpacked_block *draft, const rq_search *s)
{
    float largest = 0;
    for (int run = 0; run < RQ_BLOCK / s->run; run++)
        largest = RQ_MAX(largest, draft->ideal_scales[run]);
    draft->factor = rq_storable_factor(largest * HEADROOM / (s->step * HIGHEST_SCALE));
}

/* Walks up and then down from the ideal scale, for as long as that helps. */
RQ_VECTORISED static void choose_run(rq_unpacked_block *draft, const rq_search *s, const float *x,
                                     const float *weights, int run)
{
    const int at = run * s->run;
    const float step = draft->factor * s->step;
    const float ideal = step > 0 ? draft->ideal_scales[run] / step : 0;
    const int start = (int)fminf(ideal, HIGHEST_SCALE) | 1;
    scores all;
    uint16_t best[MAX_PIECES];
    score_entries(&all, s, x + at, weights + at, s->run);
    float lowest_error = pick_entries(best, &all, s, step * start);
    draft->scales[run] = start;
    for (int way = 2; way >= -2; way -= 4) {
        int worse = 0;
        for (int scale = start + way; scale > 0 && scale <= HIGHEST_SCALE && worse++ < PATIENCE;
             scale += way) {
            uint16_t entries[MAX_PIECES] = {0};
            const float error = pick_entries(entries, &all, s, step * scale);
            if (error < lowest_error) {
                lowest_error = error;
                draft->scales[run] = scale;
                memcpy(best, entries, sizeof best);
                worse = 0;
            }
        }
    }
    take_entries(draft, &all, s, best, at);
}

RQ_VECTORISED static void round_unit(rq_unpacked_block *draft, const rq_search *s, const float *x,
                                     const float *weights, int at)
{
    scores all;
    uint16_t entries[MAX_PIECES];
    score_entries(&all, s, x + at, weights + at, GROUP);
    const int run = at / s->run;
    pick_entries(entries, &all, s, draft->factor * s->step * draft->scales[run]);
    take_entries(draft, &all, s, entries, at);
}

/* The eighth follows from the other seven. */
static uint32_t seven_signs(const rq_unpacked_block *draft, int group)
{
    uint32_t bits = 0;
    for (int j = 0; j < GROUP - 1; j++)
        bits |= (uint32_t)(draft->levels[GROUP * group + j] < 0) << j;
    return bits;
}

static void put_signs_and_scale(uint8_t *at, const rq_unpacked_block *draft, int run)
{
    uint32_t word = (uint32_t)(draft->scales[run] / 2) << 28;
    for (int g = 0; g < 4; g++)
        word |= seven_signs(draft, 4 * run + g) << 7 * g;
    memcpy(at, &word, sizeof word);
}

static void pack_iq2_xxs(uint8_t *block, const rq_unpacked_block *draft)
{
    rq_store_f16(block, draft->factor);
    for (int run = 0; run < 8; run++) {
        for (int g = 0; g < 4; g++)
            block[2 + 8 * run + g] = (uint8_t)draft->entries[4 * run + g];
        put_signs_and_scale(&block[6 + 8 * run], draft, run);
    }
}

static void pack_iq2_xs(uint8_t *block, const rq_unpacked_block *draft)
{
    rq_store_f16(block, draft->factor);
    for (int group = 0; group < 32; group++) {
        const uint16_t word = draft->entries[group] | seven_signs(draft, group) << 9;
        memcpy(&block[2 + 2 * group], &word, sizeof word);
    }
    for (int run = 0; run < 16; run++)
        block[66 + run / 2] |= draft->scales[run] / 2 << 4 * (run % 2);
}

static void pack_iq3_xxs(uint8_t *block, const rq_unpacked_block *draft)
{
    rq_store_f16(block, draft->factor);
    for (int piece = 0; piece < 64; piece++)
        block[2 + piece] = (uint8_t)draft->entries[piece];
    for (int run = 0; run < 8; run++)
        put_signs_and_scale(&block[66 + 4 * run], draft, run);
}

bool rq_search_codebook(rq_search *out, rq_type type)
{
    static const struct {
        void (*pack)(uint8_t *block, const rq_unpacked_block *draft);
        const void *book;
        int run, entry_count, entry_size;
        float step, book_size, gain;
    } books[RQ_TYPE_LIMIT] = {
        [RQ_IQ2_XXS] = {pack_iq2_xxs, rq_codebook_tables.iq2_xxs, 32, 256, 8, 0.125F, 21, 1.04F},
        [RQ_IQ2_XS] = {pack_iq2_xs, rq_codebook_tables.iq2_xs, 16, 512, 8, 0.125F, 23, 1.03F},
        [RQ_IQ3_XXS] = {pack_iq3_xxs, rq_codebook_tables.iq3_xxs, 32, 256, 4, 0.25F, 26, 1.01F},
    };
    if (!books[type].pack)
        return false;
    *out = (rq_search){.type = type,
                       .run = books[type].run,
                       .unit = GROUP,
                       .step = books[type].step,
                       .gain = books[type].gain,
                       .survey = survey,
                       .choose_factors = choose_factors,
                       .choose_run = choose_run,
                       .round_unit = round_unit,
                       .pack = books[type].pack,
                       .entry_count = books[type].entry_count,
                       .entry_size = books[type].entry_size,
                       .book_size = books[type].book_size};
    const uint8_t *magnitudes = books[type].book;
    for (int e = 0; e < out->entry_count; e++) {
        for (int j = 0; j < out->entry_size; j++) {
            const float magnitude = magnitudes[e * out->entry_size + j];
            out->book[j * out->entry_count + e] = magnitude;
            out->squares[j * out->entry_count + e] = magnitude * magnitude;
        }
    }
    return true;
}
