/* A ring of stages in shared memory, which a whole block fills ahead of its products. */
#pragma once

#include "backend/cuda/primitives/tensor_core.cuh"

namespace rq::cuda
{

/* `fill(i)` starts this thread's copies into stage(i), and does nothing for an i past the end.
 *
 * Products that run in the background may still be reading stage i - 1 when the block turns to
 * stage i, though no older one. So Hopper has four stages, of which two are being filled; other
 * cards, with less shared memory, have two. */
template <int STAGE_BYTES>
struct SlabRing {
    static constexpr int AHEAD = ASYNC_PRODUCTS ? 2 : 1;

    uint32_t base;

    static constexpr __host__ __device__ int stages(bool hopper) { return hopper ? 4 : 2; }
    static constexpr __host__ __device__ int bytes(bool hopper)
    {
        return stages(hopper) * STAGE_BYTES;
    }

    RQ_DEVICE uint32_t stage(unsigned i) const
    {
        return base + i % stages(ASYNC_PRODUCTS) * STAGE_BYTES;
    }

    template <class Fill>
    RQ_DEVICE void start(Fill fill) const
    {
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            fill(i);
            commit_copies();
        }
    }

    /* Makes the next stage ready. */
    RQ_DEVICE void await() const
    {
        await_copies<AHEAD - 1>();
        release_slabs();
        __syncthreads(); /* it is whole, and every warp is done with the one to be refilled */
    }

    /* Once stage i is ready, starts a later one. */
    template <class Fill>
    RQ_DEVICE void refill(int i, Fill fill) const
    {
        fill(i + AHEAD);
        commit_copies();
    }
};

} // namespace rq::cuda
