#include "backend/cpu/rows.h"

rq_rotation rq_rotation_at(const rq_layer_plan *plan, int position)
{
    rq_rotation rotation;
    for (int i = 0; i < RQ_ROPE_PAIRS; i++) {
        /* The model rounds the angle to float32, which far into a sequence is part of it. */
        const float angle = (float)position * plan->rope_rates[i];
        rotation.cos[i] = cosf(angle);
        rotation.sin[i] = sinf(angle);
    }
    return rotation;
}

void rq_rotate(float *values, int count, const rq_rotation *rotation)
{
    float *pair = values + count - RQ_ROPE_DIM;
    for (int i = 0; i < RQ_ROPE_PAIRS; i++, pair += 2) {
        const float a = pair[0];
        const float b = pair[1];
        pair[0] = a * rotation->cos[i] - b * rotation->sin[i];
        pair[1] = a * rotation->sin[i] + b * rotation->cos[i];
    }
}

/* Magnitudes are ordered as their bits are, and compilers vectorise a maximum of integers. */
float rq_largest_magnitude(const float *values, int count)
{
    int32_t largest = 0;
    for (int i = 0; i < count; i++)
        largest = RQ_MAX(largest, (int32_t)rq_float_bits(fabsf(values[i])));
    return rq_bits_float(largest);
}

static void encode_e4m3(uint8_t *codes, uint8_t *scales, const float *values, int count, int block)
{
    for (int first = 0; first < count; first += block) {
        const uint8_t scale = rq_e4m3_block_scale(rq_largest_magnitude(values + first, block));
        scales[first / block] = scale;
        for (int i = first; i < first + block; i++)
            codes[i] = rq_float_to_e4m3(values[i] / rq_e8m0_to_float(scale));
    }
}

/* A scale is no power of two, so multiplying by its reciprocal would break ties otherwise. It may
 * round down, and the largest value then clips. */
static void encode_fp4(uint8_t *out, const float *values)
{
    const float least = RQ_E2M1_MAX * rq_e4m3_to_float(1);
    for (int first = 0; first < RQ_HEAD_DIM; first += RQ_FP4_ROW_BLOCK) {
        const float largest = rq_largest_magnitude(values + first, RQ_FP4_ROW_BLOCK);
        const uint8_t code = rq_float_to_e4m3(fmaxf(largest, least) / RQ_E2M1_MAX);
        const float scale = rq_e4m3_to_float(code);
        out[RQ_FP4_ROW_SCALES_AT + first / RQ_FP4_ROW_BLOCK] = code;
        for (int i = first; i < first + RQ_FP4_ROW_BLOCK; i += 2)
            out[i / 2] =
                rq_float_to_e2m1(values[i] / scale) | rq_float_to_e2m1(values[i + 1] / scale) << 4;
    }
}

static void encode_rotary_apart(uint8_t *out, const float *values, rq_row_format format)
{
    memset(out + RQ_ROW_SCALES_AT, 0, RQ_ROW_ROPE_AT - RQ_ROW_SCALES_AT);
    encode_e4m3(out, out + RQ_ROW_SCALES_AT, values, RQ_ROW_CODES, RQ_ROW_BLOCK);

    const float *rotary = values + RQ_ROW_CODES;
    if (format == RQ_ROW_FP8_F32) {
        memcpy(out + RQ_ROW_ROPE_AT, rotary, RQ_ROPE_DIM * sizeof(float));
        return;
    }
    uint16_t rounded[RQ_ROPE_DIM];
    for (int i = 0; i < RQ_ROPE_DIM; i++)
        rounded[i] = rq_float_to_bf16(rotary[i]);
    memcpy(out + RQ_ROW_ROPE_AT, rounded, sizeof rounded);
}

void rq_row_encode(uint8_t *out, const float *values, rq_row_format format)
{
    if (format == RQ_ROW_FP8)
        encode_e4m3(out, out + RQ_FP8_ROW_SCALES_AT, values, RQ_HEAD_DIM, RQ_FP8_ROW_BLOCK);
    else if (format == RQ_ROW_FP4)
        encode_fp4(out, values);
    else
        encode_rotary_apart(out, values, format);
}

static void decode_e4m3(float *out, const uint8_t *codes, const uint8_t *scales, int count,
                        int block)
{
    for (int i = 0; i < count; i++)
        out[i] = rq_e4m3_to_float(codes[i]) * rq_e8m0_to_float(scales[i / block]);
}

static void decode_fp4(float *out, const uint8_t *row)
{
    for (int i = 0; i < RQ_HEAD_DIM; i++)
        out[i] = rq_e2m1_to_float(row[i / 2] >> 4 * (i % 2)) *
                 rq_e4m3_to_float(row[RQ_FP4_ROW_SCALES_AT + i / RQ_FP4_ROW_BLOCK]);
}

static void decode_rotary_apart(float *out, const uint8_t *row, rq_row_format format)
{
    decode_e4m3(out, row, row + RQ_ROW_SCALES_AT, RQ_ROW_CODES, RQ_ROW_BLOCK);
    const uint8_t *rotary = row + RQ_ROW_ROPE_AT;
    for (int i = 0; i < RQ_ROPE_DIM; i++)
        out[RQ_ROW_CODES + i] = format == RQ_ROW_FP8_F32
                                    ? rq_bits_float(rq_load32(&rotary[4 * i]))
                                    : rq_bf16_to_float(rq_load16(&rotary[2 * i]));
}

void rq_row_decode(float *out, const uint8_t *row, rq_row_format format)
{
    if (format == RQ_ROW_FP8)
        decode_e4m3(out, row, row + RQ_FP8_ROW_SCALES_AT, RQ_HEAD_DIM, RQ_FP8_ROW_BLOCK);
    else if (format == RQ_ROW_FP4)
        decode_fp4(out, row);
    else
        decode_rotary_apart(out, row, format);
}

/* Each pass combines neighbours and deals the results out to the two halves, so all passes have
 * the same shape. After one for each bit of the index, the values are in natural order again. */
void rq_hadamard(float *values)
{
    enum { HALF = RQ_INDEX_DIM / 2 };
    for (int bit = 1; bit < RQ_INDEX_DIM; bit *= 2) {
        float next[RQ_INDEX_DIM];
        for (size_t i = 0; i < HALF; i++) {
            next[i] = values[2 * i] + values[2 * i + 1];
            next[HALF + i] = values[2 * i] - values[2 * i + 1];
        }
        memcpy(values, next, sizeof next);
    }
    for (int i = 0; i < RQ_INDEX_DIM; i++)
        values[i] *= 1 / sqrtf(RQ_INDEX_DIM);
}

/* Gives a code a byte. */
static void round_index(uint8_t *codes, uint8_t *scales, const float *values)
{
    for (int b = 0; b < RQ_INDEX_BLOCKS; b++) {
        const float *block = &values[b * RQ_INDEX_BLOCK];
        scales[b] = rq_e2m1_block_scale(rq_largest_magnitude(block, RQ_INDEX_BLOCK));
        const float inverse = 1 / rq_e8m0_to_float(scales[b]); /* exact: a power of two */
        for (int i = 0; i < RQ_INDEX_BLOCK; i++)
            codes[b * RQ_INDEX_BLOCK + i] = rq_float_to_e2m1(block[i] * inverse);
    }
}

void rq_index_row_encode(uint8_t *index_rows, int slot, const float *values)
{
    uint8_t codes[RQ_INDEX_DIM];
    round_index(codes, &index_rows[RQ_INDEX_SCALES_AT + slot * RQ_INDEX_SCALE_BYTES], values);
    for (size_t i = 0; i < RQ_INDEX_CODE_BYTES; i++)
        index_rows[slot * RQ_INDEX_CODE_BYTES + i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

void rq_index_query_encode(rq_index_query *out, const float *values, float weight)
{
    uint8_t codes[RQ_INDEX_DIM];
    uint8_t scales[RQ_INDEX_BLOCKS];
    round_index(codes, scales, values);
    for (int b = 0; b < RQ_INDEX_BLOCKS; b++) {
        int32_t sum = 0;
        for (int i = b * RQ_INDEX_BLOCK; i < (b + 1) * RQ_INDEX_BLOCK; i++) {
            out->doubled[i] = rq_doubled_e2m1(codes[i]);
            sum += out->doubled[i];
        }
        out->uncentring[b] = -RQ_INDEX_CENTRE * sum;
        out->scales[b] = rq_e8m0_to_float(scales[b]) / 4;
    }
    out->weight = weight;
}
