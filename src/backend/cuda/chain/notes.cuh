/* What a block works out about its tasks when it starts, while it has to wait anyway.
 *
 * Between two stages the whole card waits for a few warps, and a lone warp takes several
 * nanoseconds over each instruction. So no division or search is left for then. */
#pragma once

#include "backend/cuda/chain/task.cuh"

namespace rq::cuda::chain
{

/* One row's results for one tile. */
struct alignas(16) Line {
    void *first_pair;
    uint16_t pick;
    uint16_t pairs;    /* that exist */
    uint16_t sums_row; /* of its first run, counted in TILE_PAIRS */
};

/* In shared memory, they are followed by the task's Lines, as [tile][row]. */
struct alignas(16) Notes {
    static constexpr int MOST_INPUTS = WARP;

    int job, first_tile, tiles, inputs;
    const uint4 *sources[MOST_INPUTS]; /* of the inputs */

    RQ_DEVICE const Line *lines() const { return reinterpret_cast<const Line *>(this + 1); }

    /* One warp calls it, and a barrier must follow. */
    RQ_DEVICE void take(const Launch &launch, const Task &task)
    {
        const Job &of = launch.jobs[task.job];
        const unsigned rows = of.rows, segment_tiles = of.segment_tiles;
        if (lane_id() == 0) {
            job = task.job;
            first_tile = task.first_tile;
            tiles = task.tiles;
            inputs = RQ_CEIL_DIV(task.first_tile + task.tiles, segment_tiles) * rows;
        }
        const unsigned segment = task.first_segment + lane_id() / rows;
        sources[lane_id()] =
            of.routed()
                ? of.input.row<uint4>(segment / of.picks_per_input)
                : of.input.from_col(segment * of.panels * PANEL_COLS).row<uint4>(lane_id() % rows);
#pragma unroll 1
        for (unsigned i = lane_id(); i < task.tiles * rows; i += WARP) {
            const unsigned local = i / rows, row = i % rows;
            const unsigned tile = task.first_segment * segment_tiles + task.first_tile + local;
            const unsigned pick = of.routed() ? tile / segment_tiles : 0;
            const int pair = (tile - pick * segment_tiles) * TILE_PAIRS;
            reinterpret_cast<Line *>(this + 1)[i] = {
                of.output.row(pick + row) + of.output.place(pair) * 2 * of.output.value_bytes(),
                static_cast<uint16_t>(pick),
                static_cast<uint16_t>(min((of.weight_rows + 1) / 2 - pair, TILE_PAIRS)),
                static_cast<uint16_t>((local << of.tile_bits()) * rows + row)};
        }
        __syncwarp();
    }
};

} // namespace rq::cuda::chain
