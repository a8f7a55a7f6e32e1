#include "convert/quantise/encode.h"

#include <float.h>

#include "convert/quantise/linear.h"
#include "convert/quantise/search.h"

#define F16_MAX 65504.0F
enum { SMALL_BLOCK = 32, Q8_0_BYTES = 34, MXFP4_BYTES = 17 };

bool rq_takes_guidance(rq_type type)
{
    return (type >= RQ_Q2_K && type <= RQ_Q6_K) || (type >= RQ_IQ2_XXS && type <= RQ_IQ3_XXS);
}

bool rq_can_encode(rq_type type)
{
    return rq_takes_guidance(type) || type == RQ_F32 || type == RQ_F16 || type == RQ_BF16 ||
           type == RQ_Q8_0 || type == RQ_MXFP4;
}

float rq_encodable_limit(rq_type type)
{
    return type == RQ_F32 ? FLT_MAX : type == RQ_BF16 ? rq_bf16_to_float(0x7F7F) : F16_MAX;
}

static inline float largest_magnitude(const float *x)
{
    uint32_t largest = 0; /* magnitudes sort as their bits do */
    for (int i = 0; i < SMALL_BLOCK; i++)
        largest = RQ_MAX(largest, rq_float_bits(fabsf(x[i])));
    return rq_bits_float(largest);
}

static inline void encode_q8_0(uint8_t *restrict block, const float *restrict x)
{
    const float scale = rq_storable_factor(largest_magnitude(x) / INT8_MAX);
    const float inverse = scale > 0 ? 1 / scale : 0;
    rq_store_f16(block, scale);
    for (int i = 0; i < SMALL_BLOCK; i++)
        block[2 + i] = (uint8_t)(int)(x[i] * inverse + copysignf(0.5F, x[i]));
}

/* Takes the scale that clips nothing, or the one below it if that loses less. */
static inline void encode_mxfp4(uint8_t *block, const float *x)
{
    const int widest = RQ_MAX(rq_e2m1_block_scale(largest_magnitude(x)), 2);
    float lowest_error = INFINITY;
    for (int power = widest; power >= widest - 1; power--) {
        const float scale = rq_e8m0_to_float((uint8_t)power);
        uint8_t codes[SMALL_BLOCK];
        float error = 0;
        for (int i = 0; i < SMALL_BLOCK; i++) {
            codes[i] = rq_float_to_e2m1(x[i] / scale);
            const float miss = x[i] - scale * rq_e2m1_to_float(codes[i]);
            error += miss * miss;
        }
        if (error >= lowest_error)
            continue;
        lowest_error = error;
        block[0] = (uint8_t)power;
        for (int i = 0; i < SMALL_BLOCK / 2; i++)
            block[1 + i] = codes[i] | codes[i + SMALL_BLOCK / 2] << 4;
    }
}

RQ_VECTORISED static void encode_plain(uint8_t *restrict out, rq_type type,
                                       const float *restrict values, size_t count)
{
    if (type == RQ_F32) {
        memcpy(out, values, count * sizeof *values);
        return;
    }
    for (size_t block = 0; block < count / SMALL_BLOCK; block++) {
        const float *x = values + block * SMALL_BLOCK;
        uint16_t codes[SMALL_BLOCK];
        if (type == RQ_Q8_0) {
            encode_q8_0(out + block * Q8_0_BYTES, x);
        } else if (type == RQ_MXFP4) {
            encode_mxfp4(out + block * MXFP4_BYTES, x);
        } else {
            for (int i = 0; type == RQ_BF16 && i < SMALL_BLOCK; i++)
                codes[i] = rq_float_to_bf16(x[i]);
            for (int i = 0; type == RQ_F16 && i < SMALL_BLOCK; i++)
                codes[i] = rq_float_to_f16(x[i]);
            memcpy(out + block * sizeof codes, codes, sizeof codes);
        }
    }
}

static void begin_block(rq_unpacked_block *draft, const rq_search *s, const float *x,
                        const float *weights)
{
    *draft = (rq_unpacked_block){0};
    for (int run = 0; run < RQ_BLOCK / s->run; run++)
        s->survey(draft, s, x, weights, run);
    s->choose_factors(draft, s);
}

/* The least-squares factor for the scales, offsets and levels that were chosen. */
static void refit_factor(rq_unpacked_block *draft, const rq_search *s, const float *x,
                         const float *weights)
{
    float cross = 0;
    float square = 0;
    for (int run = 0; run < RQ_BLOCK / s->run; run++) {
        const float scale = s->step * draft->scales[run];
        const float offset = draft->offset_factor * draft->offsets[run];
        for (int i = run * s->run; i < (run + 1) * s->run; i++) {
            const float level = scale * draft->levels[i];
            cross += weights[i] * level * (x[i] + offset);
            square += weights[i] * level * level;
        }
    }
    if (square > 0)
        draft->factor = rq_f16_to_float(rq_float_to_f16(cross / square * s->gain));
}

static void search_block(rq_unpacked_block *draft, const rq_search *s, const float *x,
                         const float *weights)
{
    begin_block(draft, s, x, weights);
    for (int run = 0; run < RQ_BLOCK / s->run; run++)
        s->choose_run(draft, s, x, weights, run);
    refit_factor(draft, s, x, weights);
}

/* Rounds from left to right, moving the values still to come so that they make up for each error
 * (Frantar et al., GPTQ). Each of `x` ends as the amount by which it was rounded up. */
RQ_VECTORISED static void search_with_feedback(rq_unpacked_block *draft, const rq_search *s,
                                               float *x, const float *weights,
                                               const float *feedback)
{
    float raised[RQ_BLOCK];
    begin_block(draft, s, x, weights);
    for (int i = 0; i < RQ_BLOCK; i++) {
        const int run = i / s->run;
        if (i % s->run == 0) {
            s->survey(draft, s, x, weights, run);
            s->choose_run(draft, s, x, weights, run);
        } else if (i % s->unit == 0) {
            s->round_unit(draft, s, x, weights, i);
        }
        raised[i] = draft->factor * s->step * draft->scales[run] * draft->levels[i] -
                    draft->offset_factor * draft->offsets[run] - x[i];
        const int from = i / RQ_LANES * RQ_LANES;
        rq_add_scaled(x + from, raised[i], feedback + i * RQ_FEEDBACK_SPAN + from, RQ_BLOCK - from);
    }
    memcpy(x, raised, sizeof raised);
}

/* Scales a block's weights to a mean of 1, which keeps the search's sums in range. */
static void block_weights(float out[RQ_BLOCK], const float *weights, int col)
{
    double total = 0;
    for (int i = 0; weights && i < RQ_BLOCK; i++)
        total += weights[col + i];
    for (int i = 0; i < RQ_BLOCK; i++)
        out[i] = weights ? (float)(weights[col + i] / total * RQ_BLOCK) : 1;
}

static void correct(float *values, int rows, int cols, const float *correction)
{
    float *before = values + (size_t)rows * cols;
    for (int col = 0; col < cols; col += RQ_FEEDBACK_SPAN) {
        const int span = RQ_MIN(RQ_FEEDBACK_SPAN, cols - col);
        for (size_t row = 0; row < (size_t)rows; row++)
            memcpy(before + row * span, values + row * cols + col, span * sizeof *before);
        const rq_strided part = {correction + (size_t)col * RQ_FEEDBACK_SPAN, RQ_FEEDBACK_SPAN, 1};
        rq_add_product(values + col, cols, (rq_strided){before, span, 1}, part, rows, span, span);
    }
}

void rq_encode_rows(uint8_t *out, rq_type type, float *values, int rows, int cols,
                    rq_guidance guidance)
{
    rq_search s;
    if (guidance.correction)
        correct(values, rows, cols, guidance.correction);
    if (!rq_search_grid(&s, type) && !rq_search_codebook(&s, type)) {
        encode_plain(out, type, values, (size_t)rows * cols);
        return;
    }
    const size_t block_bytes = (size_t)rq_type_describe(type)->block_bytes;
    memset(out, 0, (size_t)rows * cols / RQ_BLOCK * block_bytes);
    for (int col = 0; col < cols; col += RQ_BLOCK) {
        const int within = col % RQ_FEEDBACK_SPAN;
        const float *feedback =
            guidance.feedback ? guidance.feedback + (size_t)col * RQ_FEEDBACK_SPAN + within : NULL;
        float weights[RQ_BLOCK];
        block_weights(weights, guidance.weights, col);
        for (size_t at = (size_t)col; at < (size_t)rows * cols; at += (size_t)cols) {
            rq_unpacked_block draft;
            if (feedback)
                search_with_feedback(&draft, &s, values + at, weights, feedback);
            else
                search_block(&draft, &s, values + at, weights);
            s.pack(out + at / RQ_BLOCK * block_bytes, &draft);
        }
        /* The rest of the span takes this block's errors in one product. */
        const int rest = RQ_MIN(RQ_FEEDBACK_SPAN - within, cols - col) - RQ_BLOCK;
        if (feedback && rest > 0)
            rq_add_product(values + col + RQ_BLOCK, cols, (rq_strided){values + col, cols, 1},
                           (rq_strided){feedback + RQ_BLOCK, RQ_FEEDBACK_SPAN, 1}, rows, rest,
                           RQ_BLOCK);
    }
}
