/* What every CUDA file includes: the C headers below the seam, and warp-level arithmetic. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>

extern "C" {
#include "backend/backend.h"
#include "backend/magnitude.h"
#include "base/pool.h"
}

#include "format/blocks.h" /* has templates */

#define RQ_DEVICE __device__ __forceinline__

namespace rq::cuda
{

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFU;
constexpr float LOG2_E = 1.4426950408889634F;

RQ_DEVICE int lane_id()
{
    return threadIdx.x % WARP;
}

RQ_DEVICE int warp_id()
{
    return threadIdx.x / WARP;
}

/* The same, but the compiler knows that all lanes have it, and keeps what follows from it in the
 * warp's uniform registers. */
RQ_DEVICE int uniform_warp_id()
{
    return __shfl_sync(ALL_LANES, warp_id(), 0);
}

/* Has these words or addresses worked out by now, and kept. The compiler would put that off until
 * after a wait, or do it anew for each use. */
template <class... Words>
RQ_DEVICE void work_out(Words &...words)
{
    const auto one = [](auto &word) {
        if constexpr (sizeof word == sizeof(uint64_t))
            asm volatile("" : "+l"(word));
        else
            asm volatile("" : "+r"(word));
    };
    (one(words), ...);
}

/* Bounds a wait, well within the seconds that a display's watchdog allows a kernel. A long gap
 * between two looks is time in which the kernel was not running, because another program had the
 * card or the machine slept, and counts for little. */
class Deadline
{
public:
    static constexpr uint32_t SECOND = 1U << 31; /* in cycles, roughly */

    RQ_DEVICE Deadline() : looked_at_(clock()) {}

    RQ_DEVICE bool has_passed(uint32_t cycles)
    {
        constexpr uint32_t LONGEST_GAP = 1U << 24;
        const uint32_t now = clock();
        waited_ += min(now - looked_at_, LONGEST_GAP);
        looked_at_ = now;
        return waited_ > cycles;
    }

    /* For what only a fault can delay: it ends the kernel with an error. */
    RQ_DEVICE void check()
    {
        if (has_passed(SECOND))
            __trap();
    }

private:
    uint32_t looked_at_, waited_ = 0;
};

/* What kernels tell the host, in pinned memory. They only ever set these. */
struct Faults {
    bool large_weights; /* not finite, or too far above the rest of their matrix for F16 */
    bool tiny_weights;  /* so far below the rest that F16 loses them */
    bool beyond_fp8;    /* too far above the rest for products in FP8 */
    bool not_finite;    /* a value that a choice would have passed over: a score, or a logit */

    RQ_DEVICE void expect_finite(float x)
    {
        if (!isfinite(x))
            not_finite = true;
    }
};

/* For an exponent from -126 to 127. */
__host__ __device__ inline float power_of_two(int exponent)
{
    return rq_bits_float(static_cast<uint32_t>(127 + exponent) << 23);
}

/* Unlike fmaxf and fminf, these pass NaN on. */
RQ_DEVICE float max_or_nan(float a, float b)
{
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

RQ_DEVICE float min_or_nan(float a, float b)
{
    float smaller;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
    return smaller;
}

/* Every lane of an aligned run of LANES gets the run's sum, with the same bits. */
template <int LANES = WARP>
RQ_DEVICE float lanes_sum(float x)
{
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

template <int LANES = WARP>
RQ_DEVICE float lanes_max(float x)
{
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

/* The sum of x over this lane and those before it. */
RQ_DEVICE unsigned lanes_prefix_sum(unsigned x)
{
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const unsigned before = __shfl_up_sync(ALL_LANES, x, distance);
        x += lane_id() >= distance ? before : 0;
    }
    return x;
}

/* Every thread of the block calls it, and gets the sum over all. */
RQ_DEVICE float block_sum(float x)
{
    __shared__ float partial[WARP];
    x = lanes_sum(x);
    __syncthreads(); /* an earlier call is done with the array */
    if (lane_id() == 0)
        partial[warp_id()] = x;
    __syncthreads(); /* every warp's sum is there */
    return lanes_sum(lane_id() * WARP < blockDim.x ? partial[lane_id()] : 0);
}

/* The sum of x over the threads before this one; *total gets the sum over all. Every thread of the
 * block calls it. `partial` is WARP words of shared memory, free again after the next barrier. */
RQ_DEVICE unsigned block_prefix_sum(unsigned x, unsigned *total, unsigned *partial)
{
    const unsigned running = lanes_prefix_sum(x);
    if (lane_id() == WARP - 1)
        partial[warp_id()] = running;
    __syncthreads(); /* every warp's sum is there */
    const unsigned of_warp = lane_id() * WARP < blockDim.x ? partial[lane_id()] : 0;
    *total = __reduce_add_sync(ALL_LANES, of_warp);
    return __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? of_warp : 0) + running - x;
}

/* An unsigned number that sorts as x does. Both zeros are one key, and NaN is minus infinity. */
RQ_DEVICE uint32_t order_key(float x)
{
    const uint32_t bits = __float_as_uint(fmaxf(x, -INFINITY) + 0.0F);
    return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000U);
}

RQ_DEVICE float from_order_key(uint32_t key)
{
    return __uint_as_float(key & 0x80000000U ? key ^ 0x80000000U : ~key);
}

/* Two F16 values travel in a word, the first in its low half. */
RQ_DEVICE __half2 as_halves(uint32_t word)
{
    return *reinterpret_cast<const __half2 *>(&word);
}

RQ_DEVICE uint32_t as_word(__half2 pair)
{
    return *reinterpret_cast<const uint32_t *>(&pair);
}

RQ_DEVICE uint32_t to_halves(float first, float second)
{
    return as_word(__floats2half2_rn(first, second));
}

RQ_DEVICE float2 from_halves(uint32_t word)
{
    return __half22float2(as_halves(word));
}

RQ_DEVICE uint32_t to_bfloats(float first, float second)
{
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return *reinterpret_cast<const uint32_t *>(&pair);
}

RQ_DEVICE float2 from_bfloats(uint32_t word)
{
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000U)};
}

/* Word i of v. With a constant i it costs nothing. */
RQ_DEVICE uint32_t word_of(const uint4 &v, int i)
{
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

/* 2^x in one instruction. Results below the normal range are zero. */
RQ_DEVICE float fast_exp2(float x)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

RQ_DEVICE float sigmoid(float x)
{
    return __fdividef(1, 1 + __expf(-x));
}

RQ_DEVICE float2 scaled(float2 pair, float factor)
{
    return {pair.x * factor, pair.y * factor};
}

/* Turns a pair by the angle whose cosine and sine are `turn`. */
RQ_DEVICE float2 rotated(float2 pair, float2 turn)
{
    return {pair.x * turn.x - pair.y * turn.y, pair.x * turn.y + pair.y * turn.x};
}

RQ_DEVICE float2 rotated_back(float2 pair, float2 turn)
{
    return rotated(pair, {turn.x, -turn.y});
}

} // namespace rq::cuda
