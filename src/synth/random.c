#include "synth/random.h"

#include "format/blocks.h"

enum { SAMPLE_VALUES = 1 << 15, MAX_BLOCK_VALUES = 256, IQ1_M_FACTOR_AT = 49 };

/* The root mean squares of FP8's codes, as we draw them, and of all sixteen of FP4's. */
#define FP8_DEVIATION 96.0F
#define FP4_DEVIATION 2.926F

/* Where a block has its F16 factor. Some types follow it with a second, for an offset; `offset` is
 * the multiple of the first that centres random codes on zero. */
static const struct {
    int at;
    float offset;
} factors[RQ_TYPE_LIMIT] = {
    [RQ_Q4_1] = {0, -7.5F}, [RQ_Q5_1] = {0, -15.5F}, [RQ_Q2_K] = {80, 1.5F}, [RQ_Q3_K] = {108, 0},
    [RQ_Q4_K] = {0, 7.5F},  [RQ_Q5_K] = {0, 15.5F},  [RQ_Q6_K] = {208, 0},
};

/* Bytes first .. first + size - 1 of the noise of `seed`. */
static void fill_noise(uint8_t *out, uint64_t seed, uint64_t first, size_t size)
{
    uint64_t counter = seed + first / 8;
    uint64_t word = rq_mix64(counter++);
    size_t done = RQ_MIN(8 - first % 8, size);
    memcpy(out, (const uint8_t *)&word + first % 8, done);
    for (; done + 8 <= size; done += 8) {
        word = rq_mix64(counter++);
        memcpy(out + done, &word, 8);
    }
    word = rq_mix64(counter);
    memcpy(out + done, &word, size - done);
}

/* The noise where the factor goes chooses its level. */
static void set_factor(uint8_t *block, const rq_random_run *run)
{
    const bool scattered = run->type == RQ_IQ1_M;
    uint8_t *at = block + (scattered ? IQ1_M_FACTOR_AT : factors[run->type].at);
    const uint32_t level = run->levels[*at];
    if (scattered) {
        for (int k = 0; k < 4; k++)
            at[2 * k] = (uint8_t)((at[2 * k] & 15) | rq_field(level, 4 * k, 4) << 4);
    } else if (run->type == RQ_MXFP4) {
        *at = (uint8_t)level;
    } else if (factors[run->type].offset != 0) {
        memcpy(at, &level, 4);
    } else {
        memcpy(at, &level, 2);
    }
}

/* The choices wait at the end of `out`, which the values reach only as they use them up. */
static inline void fill_scalars(uint8_t *out, const rq_random_run *run, uint64_t first,
                                size_t count, size_t width)
{
    uint8_t *choices = out + count * (width - 1);
    fill_noise(choices, run->seed, first, count);
    for (size_t i = 0; i < count; i++)
        memcpy(out + i * width, &run->levels[choices[i]], width);
}

static void fill_routes(uint8_t *out, const rq_random_run *run, uint64_t first, size_t count)
{
    const size_t width = (size_t)rq_type_describe(run->type)->block_bytes;
    for (uint64_t row = first; row < first + count; row++, out += run->unit_bytes) {
        uint64_t state = run->seed + row;
        for (size_t filled = 0; filled < (size_t)run->unit_bytes;) {
            state = rq_mix64(state);
            const uint64_t expert = state % (uint64_t)run->experts;
            bool repeated = false;
            for (size_t at = 0; at < filled; at += width)
                repeated |= rq_load32(out + at) == expert;
            memcpy(out + filled, &expert, width);
            filled += repeated ? 0 : width;
        }
    }
}

void rq_random_units(uint8_t *out, const rq_random_run *run, uint64_t first, size_t count)
{
    const size_t width = (size_t)run->unit_bytes;
    if (run->kind == RQ_RANDOM_ROUTES)
        fill_routes(out, run, first, count);
    else if (run->kind != RQ_RANDOM_SCALARS)
        fill_noise(out, run->seed, first * width, count * width);
    else if (width == 1) /* a constant width makes each copy one store */
        fill_scalars(out, run, first, count, 1);
    else if (width == 2)
        fill_scalars(out, run, first, count, 2);
    else
        fill_scalars(out, run, first, count, 4);
    for (size_t i = 0; run->kind == RQ_RANDOM_BLOCKS && i < count; i++)
        set_factor(out + i * width, run);
}

/* Evenly spaced quantiles of the standard normal distribution, by Tukey's approximation. */
static float normal_level(int level)
{
    const float p = ((float)level + 0.5F) / RQ_RANDOM_LEVELS;
    return 4.91F * (powf(p, 0.14F) - powf(1 - p, 0.14F));
}

/* Spans exactly two octaves, so that rounding to powers of two changes the root mean square by the
 * same small factor wherever the levels lie. That is about 1. */
static float spread_level(int level)
{
    return 0.86F * exp2f(2 * ((float)level + 0.5F) / RQ_RANDOM_LEVELS - 1);
}

static uint32_t nearest_e8m0(float value)
{
    return rq_float_to_e8m0(value * (float)M_SQRT1_2);
}

static uint32_t scalar_level(rq_type type, int level, float mean, float deviation)
{
    const float value = mean + deviation * normal_level(level);
    if (type == RQ_F32)
        return rq_float_bits(value);
    if (type != RQ_FP8)
        return type == RQ_F16 ? rq_float_to_f16(value) : rq_float_to_bf16(value);
    /* The middle levels become subnormal codes and a zero, and the outermost the largest code. */
    static const uint8_t middle[] = {0x87, 0x80, 0x01, 0x04};
    const unsigned place = (unsigned)(level - RQ_RANDOM_LEVELS / 2 + 2);
    const float stretch = level == 0 || level == RQ_RANDOM_LEVELS - 1 ? 2 : 1;
    return place < RQ_COUNT(middle)
               ? middle[place]
               : rq_float_to_e4m3(0.94F * FP8_DEVIATION * stretch * normal_level(level));
}

static void set_block_levels(rq_random_run *run, float factor, bool spread)
{
    const float offset = factors[run->type].offset;
    for (int i = 0; i < RQ_RANDOM_LEVELS; i++) {
        /* Either sign, where no offset does it, centres the types whose codes lean one way. */
        const float size = factor * (spread ? spread_level(i) : 1);
        const uint16_t first = rq_float_to_f16(offset == 0 && i % 2 ? -size : size);
        const uint32_t second = rq_float_to_f16(offset * rq_f16_to_float(first));
        run->levels[i] = run->type == RQ_MXFP4 ? nearest_e8m0(size) : first | second << 16;
    }
}

static float measure_deviation(const rq_random_run *run)
{
    const int values = rq_type_describe(run->type)->block_values;
    uint8_t block[MAX_BLOCK_VALUES];
    float decoded[MAX_BLOCK_VALUES];
    const rq_tensor tensor = {.type = run->type, .rows = 1, .cols = values, .data = block};
    double squares = 0;
    for (int i = 0; i < SAMPLE_VALUES / values; i++) {
        rq_random_units(block, run, (uint64_t)i, 1);
        rq_tensor_row(decoded, &tensor, 0);
        for (int j = 0; j < values; j++)
            squares += decoded[j] * decoded[j];
    }
    return (float)sqrt(squares / SAMPLE_VALUES);
}

void rq_random_runs(rq_random_run *codes, rq_random_run *scales, const rq_tensor *tensor,
                    float mean, float deviation, uint64_t seed)
{
    const rq_type type = tensor->type;
    const rq_type_info *info = rq_type_describe(type);
    *codes = (rq_random_run){.type = type, .unit_bytes = info->block_bytes, .seed = rq_mix64(seed)};
    if (info->block_values == 1) {
        codes->kind = RQ_RANDOM_SCALARS;
        for (int i = 0; i < RQ_RANDOM_LEVELS; i++)
            codes->levels[i] = scalar_level(type, i, mean, deviation);
    } else if (type != RQ_FP4) {
        codes->kind = RQ_RANDOM_BLOCKS;
        set_block_levels(codes, 1, false);
        set_block_levels(codes, deviation / measure_deviation(codes), true);
    }

    *scales = (rq_random_run){.kind = RQ_RANDOM_SCALARS,
                              .unit_bytes = tensor->float_scales ? sizeof(float) : 1,
                              .seed = rq_mix64(~seed)};
    const float scale = deviation / (type == RQ_FP8 ? FP8_DEVIATION : FP4_DEVIATION);
    for (int i = 0; i < RQ_RANDOM_LEVELS; i++) {
        const uint32_t power = nearest_e8m0(scale * spread_level(i));
        scales->levels[i] =
            tensor->float_scales ? rq_float_bits(rq_e8m0_to_float((uint8_t)power)) : power;
    }
}

void rq_random_routes(rq_random_run *out, const rq_tensor *table, int experts, uint64_t seed)
{
    *out = (rq_random_run){.kind = RQ_RANDOM_ROUTES,
                           .type = table->type,
                           .unit_bytes = (int)rq_tensor_row_bytes(table),
                           .experts = experts,
                           .seed = rq_mix64(seed)};
}

void rq_random_fill(rq_tensor *tensor, void *storage, float deviation, uint64_t seed)
{
    rq_random_run codes;
    rq_random_run scales;
    rq_random_runs(&codes, &scales, tensor, 0, deviation, seed);
    const size_t code_bytes = tensor->rows * rq_tensor_row_bytes(tensor);
    const size_t scale_bytes = rq_tensor_scale_bytes(tensor);
    uint8_t *after_codes = (uint8_t *)storage + code_bytes;
    rq_random_units(storage, &codes, 0, code_bytes / (size_t)codes.unit_bytes);
    rq_random_units(after_codes, &scales, 0, scale_bytes / (size_t)scales.unit_bytes);
    tensor->data = storage;
    tensor->scales = scale_bytes ? after_codes : NULL;
}
