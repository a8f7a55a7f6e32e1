/* From a task's sums to its results. */
#pragma once

#include "backend/cuda/chain/notes.cuh"
#include "backend/cuda/chain/picks.cuh"

namespace rq::cuda::chain
{

/* Adds up `count` runs' sums in order, where MOST is the most that there can be. */
template <int MOST>
RQ_DEVICE float2 add_runs(const float2 *runs, int stride, int count)
{
    float2 v[MOST], sum = {0, 0};
#pragma unroll
    for (int i = 0; i < MOST; i++)
        v[i] = i == 0 || i < count ? runs[i * stride] : float2{0, 0};
#pragma unroll
    for (const float2 &run : v)
        sum = {sum.x + run.x, sum.y + run.y};
    return sum;
}

/* A thread for each pair of results, from the last warp down, since those have the fewest runs.
 * All that does not need the sums comes before the barrier. */
RQ_DEVICE void write_lines(const Seat &seat, int lines, Picks &picks)
{
    const Job &job = seat.job;
    constexpr int WARP_LINES = WARP / TILE_PAIRS;
    const int pair = seat.lane % TILE_PAIRS, stride = job.rows * TILE_PAIRS;
    const int split = 1 << job.split_bits;
    const bool wide = job.output.format == Format::F32;
    int first = (WARPS - 1 - seat.warp) * WARP_LINES;
    if (first >= lines)
        sync_crews(); /* the same as below */
#pragma unroll 1
    for (; first < lines; first += WARPS * WARP_LINES) {
        const int index = first + seat.lane / TILE_PAIRS;
        const Line line = seat.at<Line>(seat.stage.lines_at)[min(index, lines - 1)];
        if (job.weighted)
            picks.read.await({});
        const float factor = (job.weighted ? picks.weights[line.pick] : 1) * job.scales.gate_scale;
        const float2 *runs =
            seat.at<float2>(seat.launch.layout.sums_at) + line.sums_row * TILE_PAIRS + pair;
        const uint32_t at =
            line.at + (wide ? pair * sizeof(float2) : chunked_place(pair) * sizeof(uint32_t));
        uint8_t *const out = job.output.row(0) + at;
        uint8_t *const mail = job.mail + at;
        const bool exists = index < lines && pair < line.pairs;
        seat.await_earlier();
        if (first < WARPS * WARP_LINES)
            sync_crews(); /* every run's sums are there, and the inputs are used up */

        constexpr int HALF = MAX_SPLIT / 2;
        const float2 v = job.gate_bits
                             ? job.scales(add_runs<HALF>(runs, stride, split),
                                          add_runs<HALF>(runs + split * stride, stride, split))
                             : scaled(add_runs<MAX_SPLIT>(runs, stride, split), factor);
        const auto write = [&](auto value) {
            __builtin_assume(__isGlobal(out));
            if (exists && job.mail)
                post(mail, value);
            if (exists)
                store_at(out, 0, value);
        };
        wide ? write(v) : write(job.output.narrowed(v));
    }
}

} // namespace rq::cuda::chain
