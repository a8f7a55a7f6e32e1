/* A block's share of a stage of products. */
#pragma once

#include "backend/cuda/chain/launch.cuh"
#include "backend/cuda/chain/ring.cuh"

namespace rq::cuda::chain
{

using decode::Dots, decode::TILE_PAIRS, decode::uniform, decode::UNIT_BYTES, decode::UNIT_STEPS;

/* A barrier for the warps that multiply. */
RQ_DEVICE void sync_crews()
{
    sync_first<THREADS>();
}

/* The lane's number. Each codec, and the picking, work out a few numbers from it. Were it not for
 * the shuffle, the compiler would lift them all out of the loop over stages, and spill. */
RQ_DEVICE unsigned fresh_lane()
{
    return __shfl_sync(ALL_LANES, threadIdx.x, lane_id()) % WARP;
}

template <class T>
RQ_DEVICE const T *from_lane(const T *pointer, int lane)
{
    return reinterpret_cast<const T *>(
        __shfl_sync(ALL_LANES, reinterpret_cast<size_t>(pointer), lane));
}

/* Which of a round's runs a warp has. Neighbours are in different crews, and so are those four
 * apart: a tile's runs may differ in length, and a crew shares one scheduler. */
RQ_DEVICE int place_of(unsigned warp)
{
    return warp / CREWS * CREWS + (warp + warp / CREWS) % CREWS;
}

/* For numbers under a million or so, at a fraction of the cost of a true division. */
class Divisor
{
public:
    RQ_DEVICE explicit Divisor(int divisor) { inverse_ = __fdividef(1, divisor); }

    RQ_DEVICE int into(int n) const { return (n + 0.5F) * inverse_; }

private:
    float inverse_;
};

/* The columns of the runs in one place. */
struct Part {
    int first_panel, units;

    RQ_DEVICE Part(const Job &job, int place)
    {
        const int number = place & ((1 << job.split_bits) - 1);
        first_panel = job.panels * number >> job.split_bits;
        units = ((job.panels * (number + 1) >> job.split_bits) - first_panel) * job.panel_units;
    }
};

/* How many of a crew have a run in a round, with `left` runs from that round on. */
RQ_DEVICE int members_at_work(int left, int crew)
{
    const unsigned runs = min(max(left, 0), WARPS), whole = runs / CREWS;
    return whole + (place_of(whole * CREWS + crew) < runs);
}

/* A task's run r is part r % split of its matrix tile r / split; in a gated product, matrix tile 2i
 * is the gate's tile i and 2i + 1 that of `up`. A warp has every sixteenth run, and those all
 * cover the same columns of the same matrix. This goes through them, a *round* at a time. */
struct Runs {
    const Job &job;
    int place;
    int left;          /* the task's runs, from this round on */
    int segment, tile; /* counted from the task's first, and within the segment */
    Part part;

    RQ_DEVICE Runs(const Job &job, int first_tile, int tiles, int warp)
        : job(job), place(place_of(warp)), left(tiles << job.tile_bits()), segment(0),
          tile(first_tile + (place >> job.tile_bits())), part(job, place)
    {
        cross_segments();
    }

    RQ_DEVICE int units() const { return place < left ? part.units : 0; }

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
        if (which == stage.end_job)
            return {};
        const Job &job = launch.jobs[which];
        const int index = min(blockIdx.x - job.first_block, unsigned{job.blocks});
        const int first = job.first_tile(index), segment = Divisor(job.segment_tiles).into(first);
        return {which, segment, first - segment * job.segment_tiles,
                job.first_tile(index + 1) - first};
    }
};

} // namespace rq::cuda::chain
