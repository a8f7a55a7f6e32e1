/* The K types: a uniform grid for each run. */
#include "convert/quantise/linear.h"
#include "convert/quantise/search.h"

enum { LANES = 8, SURVEY_STEPS = 12, POLISH_STEPS = 2 };

/* Level q stands for scale q - offset. */
typedef struct {
    float scale, offset;
} grid;

/* Weighted sums over a run: of the values x, and of their levels q on some grid. */
typedef struct {
    float one, x, xx;
    float q, qq, qx;
} moments;

static float inverse_or_zero(float value)
{
    return fabsf(value) > 1e-30F ? 1 / value : 0;
}

static inline float nearest_in(float value, float lowest, float highest)
{
    const float rounder = 0x1.8p23F; /* a sum with it has no bits left for a fraction */
    const float rounded = value + rounder - rounder;
    const float raised = rounded > lowest ? rounded : lowest;
    return raised < highest ? raised : highest;
}

static inline float total(const float lanes[LANES])
{
    return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
           ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

static inline moments sum_values(const rq_search *s, const float *x, const float *weights)
{
    moments m = {0};
    for (int i = 0; i < s->run; i++) {
        m.one += weights[i];
        m.x += weights[i] * x[i];
        m.xx += weights[i] * x[i] * x[i];
    }
    return m;
}

static inline void sum_levels(moments *m, const rq_search *s, const float *x, const float *weights,
                              grid g)
{
    const float inverse = inverse_or_zero(g.scale);
    const float lowest = s->lowest;
    const float highest = s->highest;
    float q[LANES] = {0};
    float qq[LANES] = {0};
    float qx[LANES] = {0};
    for (int i = 0; i < s->run; i += LANES) {
        for (int j = 0; j < LANES; j++) {
            const float level = nearest_in((x[i + j] + g.offset) * inverse, lowest, highest);
            const float weighted = weights[i + j] * level;
            q[j] += weighted;
            qq[j] += weighted * level;
            qx[j] += weighted * x[i + j];
        }
    }
    m->q = total(q);
    m->qq = total(qq);
    m->qx = total(qx);
}

static inline float error_of(const moments *m, grid g)
{
    return m->xx + g.scale * (g.scale * m->qq - 2 * (m->qx + g.offset * m->q)) +
           g.offset * (g.offset * m->one + 2 * m->x);
}

/* The least-squares grid for the levels that were summed. An offset cannot be negative. */
static inline grid best_grid(const moments *m, bool has_offset)
{
    const float determinant = m->one * m->qq - m->q * m->q;
    if (has_offset && determinant > 1e-4F * m->one * m->qq) {
        const grid both = {(m->one * m->qx - m->q * m->x) / determinant,
                           (m->q * m->qx - m->qq * m->x) / determinant};
        if (both.offset >= 0)
            return both;
    }
    return (grid){m->qx * inverse_or_zero(m->qq), 0};
}

/* Grids that span the run's range, from a little wider than it to clipping its ends. */
static inline grid trial_grid(const rq_search *s, float least, float most, int step)
{
    const float steps = s->highest - s->lowest;
    const float excess = (step * (2.2F / SURVEY_STEPS) - 0.8F) * (1 + steps / 48);
    if (!s->has_offset) /* the longer side of the grid is the negative one */
        return (grid){(most > -least ? most : least) / (s->lowest - excess * 0.7F), 0};
    const float scale = (most - least) / (steps + excess);
    return (grid){scale, -least - scale * excess * (step % 3) / 2};
}

RQ_VECTORISED static void survey(rq_unpacked_block *draft, const rq_search *s, const float *x,
                                 const float *weights, int run)
{
    x += run * s->run;
    weights += run * s->run;
    float least = 0;
    float most = x[0];
    for (int i = 0; i < s->run; i++) {
        least = RQ_MIN(least, x[i]);
        most = RQ_MAX(most, x[i]);
    }
    moments m = sum_values(s, x, weights);
    grid best = trial_grid(s, least, most, SURVEY_STEPS / 2);
    float lowest_error = INFINITY;
    for (int step = 0; step <= SURVEY_STEPS + POLISH_STEPS; step++) {
        const grid tried = step <= SURVEY_STEPS ? trial_grid(s, least, most, step) : best;
        sum_levels(&m, s, x, weights, tried);
        const grid fitted = m.qq > 0 ? best_grid(&m, s->has_offset) : tried;
        const float error = error_of(&m, fitted);
        if (error < lowest_error) {
            lowest_error = error;
            best = fitted;
        }
    }
    draft->ideal_scales[run] = best.scale;
    draft->ideal_offsets[run] = best.offset;
}

static void choose_factors(rq_unpacked_block *draft, const rq_search *s)
{
    float extreme = 0;
    float offset = 0;
    for (int run = 0; run < RQ_BLOCK / s->run; run++) {
        if (fabsf(draft->ideal_scales[run]) > fabsf(extreme))
            extreme = draft->ideal_scales[run];
        offset = RQ_MAX(offset, draft->ideal_offsets[run]);
    }
    draft->factor =
        rq_storable_factor(extreme / (s->has_offset ? s->highest_scale : s->lowest_scale));
    draft->offset_factor = rq_storable_factor(offset / s->highest_scale);
}

static inline grid grid_of(const rq_unpacked_block *draft, int scale, int offset)
{
    return (grid){draft->factor * scale, draft->offset_factor * offset};
}

static inline void round_values(rq_unpacked_block *draft, const rq_search *s, const float *x,
                                int at, int count)
{
    const grid g = grid_of(draft, draft->scales[at / s->run], draft->offsets[at / s->run]);
    const float inverse = inverse_or_zero(g.scale);
    for (int i = at; i < at + count; i++)
        draft->levels[i] = nearest_in((x[i] + g.offset) * inverse, s->lowest, s->highest);
}

static void round_unit(rq_unpacked_block *draft, const rq_search *s, const float *x,
                       const float *weights, int at)
{
    (void)weights;
    round_values(draft, s, x, at, 1);
}

/* Tries the integers around the ideal scale and offset. */
RQ_VECTORISED static void choose_run(rq_unpacked_block *draft, const rq_search *s, const float *x,
                                     const float *weights, int run)
{
    const int at = run * s->run;
    const int top = s->highest_scale;
    const int scale = (int)nearest_in(draft->ideal_scales[run] * inverse_or_zero(draft->factor),
                                      s->lowest_scale, top);
    const int offset =
        (int)nearest_in(draft->ideal_offsets[run] * inverse_or_zero(draft->offset_factor), 0, top);
    moments m = sum_values(s, x + at, weights + at);
    float lowest_error = INFINITY;
    draft->scales[run] = scale;
    draft->offsets[run] = offset;
    for (int c = RQ_MAX(scale - 1, s->lowest_scale); c <= RQ_MIN(scale + 1, top); c++) {
        for (int o = RQ_MAX(offset - 1, 0); o <= RQ_MIN(offset + s->has_offset, top); o++) {
            sum_levels(&m, s, x + at, weights + at, grid_of(draft, c, o));
            const float error = error_of(&m, grid_of(draft, c, o));
            if (error < lowest_error) {
                lowest_error = error;
                draft->scales[run] = c;
                draft->offsets[run] = o;
            }
        }
    }
    round_values(draft, s, x, at, s->run);
}

/* The inverses of blocks.h's readers. Each stores bits `first` and up of every level + `bias`, in
 * bytes that start as zeros. */
static void put_nibbles(uint8_t *bytes, const rq_unpacked_block *draft, int bias, int together)
{
    const int half = together / 2;
    for (int i = 0; i < RQ_BLOCK; i++)
        bytes[i / together * half + i % half] |= (((int)draft->levels[i] + bias) & 15)
                                                 << (i & half ? 4 : 0);
}

static void put_bit_pairs(uint8_t *bytes, const rq_unpacked_block *draft, int bias, int first)
{
    for (int i = 0; i < RQ_BLOCK; i++)
        bytes[i / 128 * 32 + i % 32] |= rq_field((int)draft->levels[i] + bias, first, 2)
                                        << 2 * (i / 32 % 4);
}

static void put_single_bits(uint8_t *bytes, const rq_unpacked_block *draft, int bias, int first)
{
    for (int i = 0; i < RQ_BLOCK; i++)
        bytes[i % 32] |= rq_field((int)draft->levels[i] + bias, first, 1) << i / 32;
}

static void pack_q2_k(uint8_t *block, const rq_unpacked_block *draft)
{
    for (int run = 0; run < 16; run++)
        block[run] = draft->scales[run] | draft->offsets[run] << 4;
    put_bit_pairs(block + 16, draft, 0, 0);
    rq_store_f16(block + 80, draft->factor);
    rq_store_f16(block + 82, draft->offset_factor);
}

static void pack_q3_k(uint8_t *block, const rq_unpacked_block *draft)
{
    put_single_bits(block, draft, 4, 2);
    put_bit_pairs(block + 32, draft, 4, 0);
    for (int run = 0; run < 16; run++) {
        const int scale = draft->scales[run] + 32;
        block[96 + run % 8] |= (scale & 15) << 4 * (run / 8);
        block[104 + run % 4] |= scale >> 4 << 2 * (run / 4);
    }
    rq_store_f16(block + 108, draft->factor);
}

static void put_k_scales(uint8_t *block, const rq_unpacked_block *draft)
{
    rq_store_f16(block, draft->factor);
    rq_store_f16(block + 2, draft->offset_factor);
    for (int run = 0; run < 4; run++) {
        const int later_scale = draft->scales[run + 4];
        const int later_offset = draft->offsets[run + 4];
        block[4 + run] = draft->scales[run] | later_scale >> 4 << 6;
        block[8 + run] = draft->offsets[run] | later_offset >> 4 << 6;
        block[12 + run] = (later_scale & 15) | (later_offset & 15) << 4;
    }
}

static void pack_q4_k(uint8_t *block, const rq_unpacked_block *draft)
{
    put_k_scales(block, draft);
    put_nibbles(block + 16, draft, 0, 64);
}

static void pack_q5_k(uint8_t *block, const rq_unpacked_block *draft)
{
    put_k_scales(block, draft);
    put_single_bits(block + 16, draft, 0, 4);
    put_nibbles(block + 48, draft, 0, 64);
}

static void pack_q6_k(uint8_t *block, const rq_unpacked_block *draft)
{
    put_nibbles(block, draft, 32, 128);
    put_bit_pairs(block + 128, draft, 32, 4);
    for (int run = 0; run < 16; run++)
        block[192 + run] = (uint8_t)draft->scales[run];
    rq_store_f16(block + 208, draft->factor);
}

bool rq_search_grid(rq_search *out, rq_type type)
{
    static const struct {
        void (*pack)(uint8_t *block, const rq_unpacked_block *draft);
        int run, lowest, highest, lowest_scale, highest_scale;
    } grids[RQ_TYPE_LIMIT] = {
        [RQ_Q2_K] = {pack_q2_k, 16, 0, 3, 0, 15},
        [RQ_Q3_K] = {pack_q3_k, 16, -4, 3, -32, 31},
        [RQ_Q4_K] = {pack_q4_k, 32, 0, 15, 0, 63},
        [RQ_Q5_K] = {pack_q5_k, 32, 0, 31, 0, 63},
        [RQ_Q6_K] = {pack_q6_k, 16, -32, 31, -128, 127},
    };
    if (!grids[type].pack)
        return false;
    *out = (rq_search){.type = type,
                       .run = grids[type].run,
                       .unit = 1,
                       .step = 1,
                       .gain = 1,
                       .survey = survey,
                       .choose_factors = choose_factors,
                       .choose_run = choose_run,
                       .round_unit = round_unit,
                       .pack = grids[type].pack,
                       .lowest = grids[type].lowest,
                       .highest = grids[type].highest,
                       .lowest_scale = grids[type].lowest_scale,
                       .highest_scale = grids[type].highest_scale,
                       .has_offset = grids[type].lowest == 0};
    return true;
}
