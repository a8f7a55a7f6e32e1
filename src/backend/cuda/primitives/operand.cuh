/* Activations in device memory.
 *
 * A code book decodes eight neighbouring weights at once, so in every product a lane of a quad
 * takes 32 consecutive columns out of 128, not the scattered pairs that tensor cores expect. A sum
 * does not care about its order as long as both sides agree, so the activations are stored permuted
 * within each 128 columns, in the way that suits the kernel that will read them.
 *
 * F16 spans only 2^-14 to 2^16, and nothing ties a model's activations to that range. So an operand
 * in F16 is stored divided by a power of two, chosen from the size that the weights give it.
 */
#pragma once

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda
{

constexpr int STEP_COLS = 128; /* what a quad multiplies in one step */
constexpr int LANE_COLS = 32;  /* a lane's share of a step */
constexpr int GROUP_COLS = 8;  /* a 16-byte chunk of F16 */
constexpr int LANE_GROUPS = LANE_COLS / GROUP_COLS;

enum class Format : uint8_t {
    F32,
    BF16,
    /* For matvec: chunk q of lane t is the step's chunk 4q + t, so a quad loads 64 bytes. */
    F16_CHUNKS,
    /* For slabs: pair i of lane t is the step's pair 4i + t, where the tensor cores look for it. */
    F16_PAIRS,
};

/* Where each of the two keeps a pair. Its lane is bits 4 and 5 of its number. */
__host__ __device__ constexpr int chunked_place(int pair)
{
    return (pair & ~60) | (pair & 12) << 2 | (pair & 48) >> 2;
}

__host__ __device__ constexpr int paired_place(int pair)
{
    return (pair & ~63) | (pair & 15) << 2 | (pair & 48) >> 4;
}

/* The usual size of a stored F16 value. It leaves 2^20 above for outliers, and 2^10 below before
 * any digit is lost. */
constexpr float STORED_MAGNITUDE = 0x1p-4F;

struct Operand {
    void *data;
    int stride; /* values from one row to the next; even */
    Format format;
    int8_t exponent; /* a value is what is stored, times 2^exponent */

    /* The same, scaled for values of that root mean square. */
    Operand for_magnitude(float magnitude) const
    {
        const bool halves = format == Format::F16_CHUNKS || format == Format::F16_PAIRS;
        const int wanted = halves ? rq_scale_exponent(magnitude, STORED_MAGNITUDE) : 0;
        return {data, stride, format, static_cast<int8_t>(wanted)};
    }

    /* The stored numbers themselves. */
    Operand unscaled() const { return {data, stride, format}; }

    __host__ __device__ int value_bytes() const { return format == Format::F32 ? 4 : 2; }

    template <class T = uint8_t>
    __host__ __device__ T *row(size_t index) const
    {
        return reinterpret_cast<T *>(static_cast<uint8_t *>(data) + index * stride * value_bytes());
    }

    /* The same rows from column `col` on, which in the permuted formats starts a step. */
    __host__ __device__ Operand from_col(int col) const
    {
        return {row(0) + static_cast<size_t>(col) * value_bytes(), stride, format, exponent};
    }

    __host__ __device__ Operand from_row(int index) const
    {
        return {row(index), stride, format, exponent};
    }

    /* Where columns 2 pair and 2 pair + 1 are kept, counted in pairs. */
    __host__ __device__ int place(int pair) const
    {
        return format == Format::F16_CHUNKS  ? chunked_place(pair)
               : format == Format::F16_PAIRS ? paired_place(pair)
                                             : pair;
    }

    RQ_DEVICE float2 load(size_t index, int pair) const
    {
        if (format == Format::F32)
            return row<float2>(index)[pair];
        const uint32_t word = row<uint32_t>(index)[place(pair)];
        return format == Format::BF16 ? from_bfloats(word)
                                      : scaled(from_halves(word), power_of_two(exponent));
    }

    RQ_DEVICE uint32_t narrowed(float2 v) const
    {
        v = scaled(v, power_of_two(-exponent));
        return format == Format::BF16 ? to_bfloats(v.x, v.y) : to_halves(v.x, v.y);
    }

    RQ_DEVICE void store(size_t index, int pair, float2 v) const
    {
        if (format == Format::F32)
            row<float2>(index)[pair] = v;
        else
            row<uint32_t>(index)[place(pair)] = narrowed(v);
    }
};

} // namespace rq::cuda
