/* Packing and unpacking attention's rows. backend/cache.h gives the bytes of each format. */
#pragma once

#include "backend/cuda/primitives/minifloat.cuh"

namespace rq::cuda
{

constexpr int HEAD_PAIRS = RQ_HEAD_DIM / 2;
constexpr int FIRST_ROPE_PAIR = RQ_ROW_CODES / 2;

/* V4 keeps the values that rotate apart from the codes. V4.1 has codes throughout. */
__host__ __device__ constexpr bool has_rotary_apart(rq_row_format format)
{
    return format == RQ_ROW_FP8_BF16 || format == RQ_ROW_FP8_F32;
}

/* ---- Packing: thread i of a block has pair i, which is normed and rotated ---- */

template <int BLOCK>
RQ_DEVICE float largest_in_block(float2 v)
{
    return lanes_max<BLOCK / 2>(fmaxf(fabsf(v.x), fabsf(v.y)));
}

template <int BLOCK>
RQ_DEVICE void pack_e4m3(uint8_t *codes, uint8_t *scales, float2 v)
{
    const uint8_t scale = rq_e4m3_block_scale(largest_in_block<BLOCK>(v));
    reinterpret_cast<uchar2 *>(codes)[threadIdx.x] = {rq_float_to_e4m3(v.x * inverse_scale(scale)),
                                                      rq_float_to_e4m3(v.y * inverse_scale(scale))};
    if (threadIdx.x % (BLOCK / 2) == 0)
        scales[threadIdx.x / (BLOCK / 2)] = scale;
}

/* A scale is no power of two, so multiplying by its reciprocal would break ties otherwise. */
RQ_DEVICE void pack_fp4(uint8_t *row, float2 v)
{
    constexpr int LANES = RQ_FP4_ROW_BLOCK / 2;
    const float least = RQ_E2M1_MAX * rq_e4m3_to_float(1);
    const uint8_t code = rq_float_to_e4m3(
        __fdiv_rn(fmaxf(largest_in_block<RQ_FP4_ROW_BLOCK>(v), least), RQ_E2M1_MAX));
    const float scale = rq_e4m3_to_float(code);
    row[threadIdx.x] =
        rq_float_to_e2m1(__fdiv_rn(v.x, scale)) | rq_float_to_e2m1(__fdiv_rn(v.y, scale)) << 4;
    if (threadIdx.x % LANES == 0)
        row[RQ_FP4_ROW_SCALES_AT + threadIdx.x / LANES] = code;
}

/* The last warp's part, which also pads the scales. */
RQ_DEVICE void pack_rotary(uint8_t *row, float2 v, rq_row_format format)
{
    static_assert(RQ_ROW_BLOCK == 2 * WARP && RQ_ROPE_DIM == 2 * WARP);
    if (lane_id() >= warp_id() && RQ_ROW_SCALES_AT + lane_id() < RQ_ROW_ROPE_AT)
        row[RQ_ROW_SCALES_AT + lane_id()] = 0;
    if (format == RQ_ROW_FP8_F32)
        reinterpret_cast<float2 *>(row + RQ_ROW_ROPE_AT)[lane_id()] = v;
    else
        reinterpret_cast<uint32_t *>(row + RQ_ROW_ROPE_AT)[lane_id()] = to_bfloats(v.x, v.y);
}

RQ_DEVICE void pack_row(uint8_t *row, float2 v, rq_row_format format)
{
    if (format == RQ_ROW_FP8)
        pack_e4m3<RQ_FP8_ROW_BLOCK>(row, row + RQ_FP8_ROW_SCALES_AT, v);
    else if (format == RQ_ROW_FP4)
        pack_fp4(row, v);
    else if (threadIdx.x < FIRST_ROPE_PAIR)
        pack_e4m3<RQ_ROW_BLOCK>(row, row + RQ_ROW_SCALES_AT, v);
    else
        pack_rotary(row, v, format);
}

/* ---- Unpacking: each gives a *chunk* of eight values times `key_factor`, which F16 holds exactly
 * ---- */

RQ_DEVICE uint4 unpack_e4m3(uint2 codes, uint8_t scale, float key_factor)
{
    const __half2 factor = __float2half2_rn(rq_e8m0_to_float(scale) * key_factor);
    const auto pair = [&](uint32_t word, int i) {
        return as_word(__hmul2(e4m3_pair(word, i), factor));
    };
    return {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)};
}

RQ_DEVICE uint4 unpack_fp4(uint32_t codes, uint8_t scale, float key_factor)
{
    const __half2 factor = __float2half2_rn(__low2float(e4m3_pair(scale, 0)) * key_factor);
    __half2 apart[4]; /* values i and i + 4 */
#pragma unroll
    for (int i = 0; i < 4; i++)
        apart[i] = __hmul2(e2m1_pair(codes, i), factor);
    return {as_word(__lows2half2(apart[0], apart[1])), as_word(__lows2half2(apart[2], apart[3])),
            as_word(__highs2half2(apart[0], apart[1])), as_word(__highs2half2(apart[2], apart[3]))};
}

RQ_DEVICE uint4 unpack_rotary(uint4 bfloats, float key_factor)
{
    const auto pair = [&](uint32_t word) {
        return as_word(__float22half2_rn(scaled(from_bfloats(word), key_factor)));
    };
    return {pair(bfloats.x), pair(bfloats.y), pair(bfloats.z), pair(bfloats.w)};
}

struct PackedRow {
    const uint8_t *bytes;
    rq_row_format format;

    template <class T>
    RQ_DEVICE T at(int offset, int index) const
    {
        return reinterpret_cast<const T *>(bytes + offset)[index];
    }

    /* The scale of the block of codes that has value `col`. */
    RQ_DEVICE uint8_t scale(int col) const
    {
        return format == RQ_ROW_FP4   ? bytes[RQ_FP4_ROW_SCALES_AT + col / RQ_FP4_ROW_BLOCK]
               : format == RQ_ROW_FP8 ? bytes[RQ_FP8_ROW_SCALES_AT + col / RQ_FP8_ROW_BLOCK]
                                      : bytes[RQ_ROW_SCALES_AT + col / RQ_ROW_BLOCK];
    }

    /* Not in exact mode. */
    RQ_DEVICE uint4 chunk(int index, float key_factor) const
    {
        const int col = 8 * index;
        if (format == RQ_ROW_FP4)
            return unpack_fp4(at<uint32_t>(0, index), scale(col), key_factor);
        if (format == RQ_ROW_FP8 || col < RQ_ROW_CODES)
            return unpack_e4m3(at<uint2>(0, index), scale(col), key_factor);
        return unpack_rotary(at<uint4>(RQ_ROW_ROPE_AT, index - RQ_ROW_CODES / 8), key_factor);
    }

    /* Only in exact mode. */
    RQ_DEVICE float2 pair(int index) const
    {
        if (format == RQ_ROW_FP4)
            return scaled({rq_e2m1_to_float(bytes[index]), rq_e2m1_to_float(bytes[index] >> 4)},
                          rq_e4m3_to_float(scale(2 * index)));
        if (format == RQ_ROW_FP8 || index < FIRST_ROPE_PAIR)
            return scaled(__half22float2(e4m3_pair(at<uint16_t>(0, index), 0)),
                          rq_e8m0_to_float(scale(2 * index)));
        return at<float2>(RQ_ROW_ROPE_AT, index - FIRST_ROPE_PAIR);
    }
};

} // namespace rq::cuda
