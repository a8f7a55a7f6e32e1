/* From a task's sums to its results. */
#pragma once

#include "backend/cuda/chain/notes.cuh"

namespace rq::cuda::chain
{

/* Adds some runs' sums to `sum`, in order. */
RQ_DEVICE float2 add_runs(float2 sum, const float2 *runs, int stride, int count)
{
    float2 v[MAX_SPLIT / 2];
#pragma unroll
    for (int i = 0; i < MAX_SPLIT / 2; i++)
        v[i] = runs[max(min(i, count - 1), 0) * stride];
#pragma unroll
    for (int i = 0; i < MAX_SPLIT / 2; i++)
        sum = i < count ? float2{sum.x + v[i].x, sum.y + v[i].y} : sum;
    return sum;
}

/* A thread for each pair of results. */
RQ_DEVICE void write_lines(const Job &job, const Notes &notes, int tiles, const Picks &picks,
                           const uint8_t *memory)
{
    const int pair = threadIdx.x % TILE_PAIRS, stride = job.rows * TILE_PAIRS;
    /* A tile's runs are in two halves: those of its gate and its `up`, or the first four and the
     * rest. */
    const int first_half = min(1 << job.split_bits, MAX_SPLIT / 2);
    const int second_half = (1 << job.tile_bits()) - first_half;
#pragma unroll 1
    for (int i = threadIdx.x / TILE_PAIRS; i < tiles * job.rows; i += THREADS / TILE_PAIRS) {
        const Line line = notes.lines()[i];
        const float factor = (job.weighted ? picks.weights[line.pick] : 1) * job.scales.gate_scale;
        const float2 *runs = reinterpret_cast<const float2 *>(memory + job.sums_at) +
                             line.sums_row * TILE_PAIRS + pair;
        const float2 first = add_runs({0, 0}, runs, stride, first_half);
        const float2 second =
            add_runs(job.gate_bits ? float2{0, 0} : first,
                     runs + (second_half ? first_half * stride : 0), stride, second_half);
        const float2 v = job.gate_bits ? job.scales(first, second) : scaled(second, factor);
        if (pair >= line.pairs)
            continue;
        __builtin_assume(__isGlobal(line.first_pair));
        if (job.output.format == Format::F32)
            static_cast<float2 *>(line.first_pair)[pair] = v;
        else
            static_cast<uint32_t *>(line.first_pair)[chunked_place(pair)] = job.output.narrowed(v);
    }
    __syncwarp();
}

} // namespace rq::cuda::chain
