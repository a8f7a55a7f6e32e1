/* The barrier between a chain's stages. Its blocks must all be on the card together. */
#pragma once

#include "backend/cuda/chain/task.cuh"

namespace rq::cuda::chain
{

/* One thread of each block adds to a word, and the additions come to exactly 2^31: the top bit
 * flips with the last of them, and the word is ready for the next time. This is a block's side, in
 * shared memory. */
class GridBarrier
{
public:
    /* Any chain before this one is past its last barrier, or this one could not have started. */
    RQ_DEVICE void init(const unsigned *word)
    {
        if (threadIdx.x == KEEPER)
            shut_ = __ldcv(word) >> 31;
    }

    /* After a barrier for the crews. A block that has written nothing saves the fence. */
    static RQ_DEVICE void signal(unsigned *word, bool has_written)
    {
        const unsigned mine = blockIdx.x == 0 ? (1U << 31) - (gridDim.x - 1) : 1;
        if (threadIdx.x == KEEPER) {
            if (has_written)
                asm volatile("fence.acq_rel.gpu;" ::: "memory");
            asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(mine)
                         : "memory");
        }
        __syncwarp();
    }

    RQ_DEVICE void await(const unsigned *word)
    {
        if (threadIdx.x == KEEPER) {
            const unsigned shut = shut_;
            shut_ = !shut;
            unsigned now;
            Deadline deadline;
            do {
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                             : "=r"(now)
                             : "l"(word)
                             : "memory");
                deadline.check();
            } while (now >> 31 == shut);
        }
        __syncwarp();
        sync_crews(); /* every block's results can be seen */
    }

private:
    static constexpr int KEEPER = THREADS - WARP; /* its warp has the least else to do */

    unsigned shut_; /* the top bit while the next barrier is shut */
};

} // namespace rq::cuda::chain
