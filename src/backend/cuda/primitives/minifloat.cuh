/* FP8 and FP4 codes as F16 pairs, and the model's own rounding of what it caches. */
#pragma once

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda
{

constexpr uint32_t BOTH_HALVES = 0x00010001;
constexpr uint32_t F16_SIGNS = 0x8000 * BOTH_HALVES;

/* An E2M1 code's bits, put where F16 has the same fields, stand for its value over this. */
constexpr float E2M1_AS_F16_FACTOR = 1 << 14;

/* Bytes 2 pair and 2 pair + 1 of a word of E4M3 codes. */
RQ_DEVICE __half2 e4m3_pair(uint32_t word, int pair)
{
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(halves)
        : "h"(static_cast<uint16_t>(word >> 16 * pair)));
    return as_halves(halves);
#else
    const uint32_t high = __byte_perm(word, 0, pair ? 0x3424 : 0x1404);
    const uint32_t moved = (high & F16_SIGNS) | (high >> 1 & 0x3F80 * BOTH_HALVES);
    return __hmul2(as_halves(moved), __float2half2_rn(1 << 8));
#endif
}

/* Nibbles i and i + 4 of a word of E2M1 codes, i below 4. */
RQ_DEVICE __half2 e2m1_pair(uint32_t word, int i)
{
    const uint32_t codes = word << (12 - 4 * i);
    const uint32_t moved = (codes & F16_SIGNS) | (codes >> 3 & 0x0E00 * BOTH_HALVES);
    return __hmul2(as_halves(moved), __float2half2_rn(E2M1_AS_F16_FACTOR));
}

/* 1 / scale, for the E8M0 byte of a scale. */
RQ_DEVICE float inverse_scale(uint8_t scale)
{
    return rq_e8m0_to_float(2 * 127 - scale);
}

/* A lane's four consecutive values of a warp's index vector, as the indexer rounds them. */
struct IndexCodes {
    uint32_t nibbles;
    uint8_t scale;

    RQ_DEVICE float value(int i) const
    {
        return rq_e2m1_to_float(nibbles >> 4 * i) * rq_e8m0_to_float(scale);
    }
};

constexpr int INDEX_LANE_VALUES = RQ_INDEX_DIM / WARP;
constexpr int INDEX_BLOCK_LANES = RQ_INDEX_BLOCK / INDEX_LANE_VALUES;
constexpr int INDEX_FIRST_ROPE_PAIR = (RQ_INDEX_DIM - RQ_ROPE_DIM) / 2;

/* Of a warp's 128 values. */
RQ_DEVICE void hadamard(float (&v)[INDEX_LANE_VALUES])
{
    constexpr float ORTHONORMAL = 0.08838834764831845F; /* 1 / sqrt(128) */
    const float2 a = {v[0] + v[1], v[0] - v[1]}, b = {v[2] + v[3], v[2] - v[3]};
    v[0] = a.x + b.x, v[1] = a.y + b.y, v[2] = a.x - b.x, v[3] = a.y - b.y;
#pragma unroll
    for (float &x : v) {
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, x, distance);
            x = lane_id() & distance ? other - x : other + x;
        }
        x *= ORTHONORMAL;
    }
}

/* The Hadamard rotation if the plan has one, then FP4 in blocks of 32. */
RQ_DEVICE IndexCodes round_for_index(float2 first, float2 second, bool with_hadamard)
{
    float v[INDEX_LANE_VALUES] = {first.x, first.y, second.x, second.y}, largest = 0;
    if (with_hadamard)
        hadamard(v);
#pragma unroll
    for (const float x : v)
        largest = fmaxf(largest, fabsf(x));
    IndexCodes codes = {0, rq_e2m1_block_scale(lanes_max<INDEX_BLOCK_LANES>(largest))};
#pragma unroll
    for (int i = 0; i < INDEX_LANE_VALUES; i++)
        codes.nibbles |= rq_float_to_e2m1(v[i] * inverse_scale(codes.scale)) << 4 * i;
    return codes;
}

} // namespace rq::cuda
