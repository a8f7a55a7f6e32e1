/* A warp's ring of weights in shared memory, for many rows. A slot has a *unit* of each of two
 * tiles, and then a barrier that tells when they have arrived. On Hopper the bulk copy engine fills
 * it. */
#pragma once

#include "backend/cuda/primitives/memory.cuh"

namespace rq::cuda::decode
{

/* Where two tiles start, and the size of each. */
struct TilePair {
    const uint8_t *first, *second;
    uint32_t bytes; /* 0 after a warp's last tiles */
};

class PairRing
{
public:
    static constexpr __host__ __device__ int slot_bytes(int unit_bytes)
    {
        return 2 * unit_bytes + SECTOR;
    }

    RQ_DEVICE PairRing(uint32_t memory, int slots, int unit_bytes)
        : unit_bytes_(unit_bytes), begin_(memory), end_(memory + slots * slot_bytes(unit_bytes)),
          slot_(memory)
    {
    }

    /* The whole warp calls it, once. */
    RQ_DEVICE void open() const
    {
        const uint32_t slot = begin_ + lane_id() * slot_bytes(unit_bytes_);
        if (slot < end_) {
#if __CUDA_ARCH__ >= 900
            asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(arrival(slot)) : "memory");
            fence_bulk_copies();
#else
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(arrival(slot)), "n"(WARP)
                         : "memory");
#endif
        }
        __syncwarp();
    }

    /* Starts filling slots of an empty ring, counted from the next to be taken. `next_tiles()`
     * gives the pair that follows the last one. */
    template <class NextTiles>
    RQ_DEVICE void fill(int first, int end, NextTiles next_tiles)
    {
#pragma unroll 1
        for (int i = first; i < end; i++) {
            const uint32_t slot = slot_ + i * slot_bytes(unit_bytes_);
            fetch(slot < end_ ? slot : slot - (end_ - begin_), next_tiles);
        }
    }

    /* The address of the next slot, once it is full. A copy that never comes is a fault. */
    RQ_DEVICE uint32_t take() const
    {
        if (!has_opened(arrival(slot_), lap_)) {
            Deadline deadline;
            while (!has_opened(arrival(slot_), lap_))
                deadline.check();
        }
        return slot_;
    }

    template <class NextTiles>
    RQ_DEVICE void release(NextTiles next_tiles)
    {
        fence_bulk_copies();
        __syncwarp(); /* every lane has read the slot */
        fetch(slot_, next_tiles);
        slot_ += slot_bytes(unit_bytes_);
        if (slot_ == end_)
            slot_ = begin_, lap_ ^= 1;
    }

private:
    RQ_DEVICE uint32_t arrival(uint32_t slot) const
    {
        return slot + 2 * unit_bytes_;
    }

    template <class NextTiles>
    RQ_DEVICE void fetch(uint32_t slot, NextTiles next_tiles)
    {
        if (copied_ == tiles_.bytes) {
            tiles_ = next_tiles();
            copied_ = 0;
            if (!tiles_.bytes)
                return;
        }
#if __CUDA_ARCH__ >= 900
        /* Weights are read once a step, so they are the first to leave L2. */
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define RQ_BULK_COPY                                                                               \
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        asm volatile("{\n"
                     ".reg .pred chosen;\n"
                     "elect.sync _|chosen, 0xFFFFFFFF;\n"
                     "@chosen mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
                     "@chosen " RQ_BULK_COPY " [%2], [%3], %6, [%0], %7;\n"
                     "@chosen " RQ_BULK_COPY " [%4], [%5], %6, [%0], %7;\n"
                     "}" ::"r"(arrival(slot)),
                     "r"(2 * unit_bytes_), "r"(slot), "l"(tiles_.first + copied_),
                     "r"(slot + unit_bytes_), "l"(tiles_.second + copied_), "r"(unit_bytes_),
                     "l"(policy)
                     : "memory");
#undef RQ_BULK_COPY
#else
        for (int at = lane_id() * 16; at < unit_bytes_; at += WARP * 16) {
            copy_async(slot + at, tiles_.first + copied_ + at);
            copy_async(slot + unit_bytes_ + at, tiles_.second + copied_ + at);
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(arrival(slot))
                     : "memory");
#endif
        copied_ += unit_bytes_;
    }

    const int unit_bytes_;
    const uint32_t begin_, end_;
    uint32_t slot_, lap_ = 0;
    TilePair tiles_ = {};
    uint32_t copied_ = 0; /* of each of them */
};

} // namespace rq::cuda::decode
