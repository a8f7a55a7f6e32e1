/* Finding where the largest keys reach a given total weight, by histograms and with no sort. */
#pragma once

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda
{

constexpr int SELECT_THREADS = 1024;
constexpr int DIGIT_BITS = 11;

struct SelectMemory {
    static constexpr int BINS = 1 << DIGIT_BITS;
    static_assert(BINS == 2 * SELECT_THREADS);

    unsigned bins[BINS];
    unsigned partial[WARP];
    unsigned digit, still_needed;
    bool whole_bin;
};

/* Returns a threshold such that the keys at or above it are the fewest largest ones whose weights
 * add up to `needed`, which is at least 1. Only the upper `key_bits` bits tell keys apart.
 *
 * `visit(f)` calls f(key, weight) for this thread's share of the keys, the same each time. Each
 * pass settles one digit of the threshold. Weights are integers, so the order of the atomics is
 * moot. */
template <class Visit>
RQ_DEVICE uint64_t radix_select(SelectMemory &m, unsigned needed, int key_bits, Visit visit)
{
    uint64_t prefix = 0, settled = 0;
    for (int shift = 64 - DIGIT_BITS; shift + DIGIT_BITS > 64 - key_bits; shift -= DIGIT_BITS) {
        const int high =
            SelectMemory::BINS - 1 - 2 * threadIdx.x; /* this thread's bins, downward */
        m.bins[high] = m.bins[high - 1] = 0;
        __syncthreads(); /* the bins are clear */
        visit([&](uint64_t key, unsigned weight) {
            if ((key & settled) == prefix)
                atomicAdd(&m.bins[key >> shift & (SelectMemory::BINS - 1)], weight);
        });
        __syncthreads(); /* the bins are full */
        const unsigned upper = m.bins[high], lower = m.bins[high - 1];
        unsigned total;
        const unsigned above = block_prefix_sum(upper + lower, &total, m.partial);
        if (total < needed) /* even all of them fall short */
            return prefix;
        if (above < needed && needed <= above + upper + lower) {
            const bool in_upper = needed <= above + upper;
            m.digit = in_upper ? high : high - 1;
            m.still_needed = needed - above - (in_upper ? 0 : upper);
            m.whole_bin = m.still_needed == (in_upper ? upper : lower);
        }
        __syncthreads(); /* the one thread that holds the crossing has told the others */
        prefix |= static_cast<uint64_t>(m.digit) << shift;
        settled |= static_cast<uint64_t>(SelectMemory::BINS - 1) << shift;
        needed = m.still_needed;
        if (m.whole_bin)
            break;
    }
    return prefix;
}

/* A thread's share of a block's load out of `count` floats, which start on 16 bytes and may be read
 * to the next multiple of four. Those past the end are NaN. */
struct Floats {
    static constexpr int LOADS = 4, STRIDE = 4 * SELECT_THREADS, BLOCK_COUNT = LOADS * STRIDE;

    int first;
    float4 loaded[LOADS];

    RQ_DEVICE Floats(const float *values, int count, int block_first)
        : first(block_first + 4 * threadIdx.x)
    {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int at = first + i * STRIDE;
            loaded[i] = at < count ? *reinterpret_cast<const float4 *>(values + at)
                                   : float4{NAN, NAN, NAN, NAN};
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (const int left = count - first - i * STRIDE; left < 4)
                loaded[i] = {loaded[i].x, left > 1 ? loaded[i].y : NAN,
                             left > 2 ? loaded[i].z : NAN, NAN};
    }

    template <class F>
    RQ_DEVICE void visit(F f) const
    {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int at = first + i * STRIDE;
            f(loaded[i].x, at), f(loaded[i].y, at + 1), f(loaded[i].z, at + 2),
                f(loaded[i].w, at + 3);
        }
    }
};

/* Calls f(value, index) for this thread's share of all of them. */
template <class F>
RQ_DEVICE void visit_floats(const float *values, int count, F f)
{
    for (int first = 0; first < count; first += Floats::BLOCK_COUNT)
        Floats(values, count, first).visit([&](float value, int at) {
            if (at < count)
                f(value, at);
        });
}

} // namespace rq::cuda
