/* A block's share of a stage of products. */
#pragma once

#include "backend/cuda/chain/launch.cuh"
#include "backend/cuda/chain/ring.cuh"

namespace rq::cuda::chain
{

using decode::Dots, decode::TILE_PAIRS, decode::uniform, decode::UNIT_BYTES, decode::UNIT_STEPS;

/* A block's own copy of the batch's picks. */
struct Picks {
    size_t origins[FEW_ROWS * RQ_MAX_EXPERTS_USED];
    float weights[FEW_ROWS * RQ_MAX_EXPERTS_USED];
    Signals<1> made; /* for the feeders: a warp arrives for each row */
};

/* A barrier for the warps that multiply. */
RQ_DEVICE void sync_crews()
{
    sync_first<THREADS>();
}

template <class T>
RQ_DEVICE const T *from_lane(const T *pointer, int lane)
{
    return reinterpret_cast<const T *>(
        __shfl_sync(ALL_LANES, reinterpret_cast<size_t>(pointer), lane));
}

/* A task's run r is part r % split of its matrix tile r / split; in a gated product, matrix tile 2i
 * is the gate's tile i and 2i + 1 that of `up`. Warp w has runs w, w + 16 and so on, which all
 * cover the same columns of the same matrix. This goes through them, a *round* at a time. */
struct Runs {
    const Job &job;
    int warp;
    int left;          /* the task's runs, from this round on */
    int segment, tile; /* counted from the task's first, and within the segment */
    int first_panel, own_units;

    RQ_DEVICE Runs(const Job &job, int first_tile, int tiles, int warp)
        : job(job), warp(warp), left(tiles << job.tile_bits()), segment(0),
          tile(first_tile + (warp >> job.tile_bits()))
    {
        const int part = warp & ((1 << job.split_bits) - 1);
        first_panel = job.panels * part >> job.split_bits;
        own_units = ((job.panels * (part + 1) >> job.split_bits) - first_panel) * job.panel_units;
        cross_segments();
    }

    /* From this round on. */
    RQ_DEVICE int crew_runs(int crew) const { return (left - crew + CREWS - 1) / CREWS; }
    RQ_DEVICE int units() const { return warp < left ? own_units : 0; }

    RQ_DEVICE void next_round()
    {
        left -= WARPS;
        tile += WARPS >> job.tile_bits();
        cross_segments();
    }

private:
    RQ_DEVICE void cross_segments()
    {
#pragma unroll 1
        for (; tile >= job.segment_tiles; tile -= job.segment_tiles)
            segment++;
    }
};

struct Task {
    int job;
    int first_segment, first_tile; /* the second within the first */
    int tiles;                     /* none, if the block has no part in the stage */

    static RQ_DEVICE Task of_this_block(const Launch &launch, const Stage &stage)
    {
        int which = stage.first_job;
#pragma unroll 1
        while (which + 1 < stage.end_job && blockIdx.x >= launch.jobs[which + 1].first_block)
            which++;
        const Job &job = launch.jobs[which];
        const int index = min(blockIdx.x - job.first_block, unsigned{job.blocks});
        const unsigned first = job.first_tile(index), segment_tiles = job.segment_tiles;
        const int segment = first / segment_tiles, within = first % segment_tiles;
        return {which, segment, within, job.first_tile(index + 1) - static_cast<int>(first)};
    }
};

} // namespace rq::cuda::chain
