/* A warp's ring of weights in shared memory. On Hopper the bulk copy engine fills it. */
#pragma once

#include "backend/cuda/primitives/memory.cuh"

namespace rq::cuda::decode
{

/* A barrier in shared memory, by which a warp learns that one copy has arrived. */
struct Arrival {
    uint32_t address;

    /* One thread calls it, and a block-wide barrier must follow. */
    RQ_DEVICE void init() const
    {
#if __CUDA_ARCH__ >= 900
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#else
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "n"(WARP) : "memory");
#endif
    }

    /* The whole warp calls these two. */
    RQ_DEVICE void copy(uint32_t to, const uint8_t *from, int bytes) const
    {
#if __CUDA_ARCH__ >= 900
        /* Weights are read once a step, so they are the first to leave L2. */
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile("{\n"
                     ".reg .pred chosen;\n"
                     "elect.sync _|chosen, 0xFFFFFFFF;\n"
                     "@chosen mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;\n"
                     "@chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%1], [%2], %3, [%0], %4;\n"
                     "}" ::"r"(address),
                     "r"(to), "l"(from), "r"(bytes), "l"(policy)
                     : "memory");
#else
        for (int at = lane_id() * 16; at < bytes; at += WARP * 16)
            copy_async(to + at, from + at);
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
#endif
    }

    /* Waits for the barrier's n-th copy, given n % 2. A copy that never comes is a fault. */
    RQ_DEVICE void await(uint32_t parity) const
    {
        if (has_opened(address, parity))
            return;
        Deadline deadline;
        while (!has_opened(address, parity))
            deadline.check();
    }
};

constexpr int MAX_SLOTS = 8;

/* A warp's runs of panels. They cover the same columns of tiles a fixed distance apart, and are
 * copied a *unit* at a time. */
struct Runs {
    const uint8_t *first;
    int stride, count;
    int first_panel, units, unit_bytes;
};

class Ring
{
public:
    /* `arrivals` is MAX_SLOTS barriers. */
    RQ_DEVICE Ring(uint32_t memory, const uint64_t *arrivals)
        : memory_(memory), arrivals_(shared_address(arrivals))
    {
    }

    /* Cuts the ring into that many slots, and starts filling the first `eager` of them. It must be
     * empty. */
    RQ_DEVICE void start(const Runs &runs, int slots, int eager)
    {
        next_ = runs.first;
        bytes_ = runs.unit_bytes;
        gap_ = runs.stride - runs.units * bytes_;
        left_in_run_ = run_units_ = runs.units;
        left_ = runs.count * runs.units;
        slots_ = slots;
        slot_ = 0;
        fill_to(eager);
    }

    /* Fills the other slots, one for each that arrives. The memory system serves requests
     * in order: with all the rings filling at once, whatever the running stage asks for would wait
     * microseconds behind them. */
    RQ_DEVICE void trickle()
    {
#pragma unroll 1
        for (int oldest = 0; slot_ < slots_ && left_ > 0; oldest++, slot_++) {
            arrival(oldest).await(parities_ >> oldest & 1);
            fetch();
        }
    }

    /* Or all at once. */
    RQ_DEVICE void fill()
    {
        fill_to(slots_);
    }

    /* Fills the rest, after which units can be taken. */
    RQ_DEVICE void finish_filling()
    {
        fill();
        slot_ = 0;
    }

    /* The address of the next unit, once it is there. */
    RQ_DEVICE uint32_t take() const
    {
        arrival(slot_).await(parities_ >> slot_ & 1);
        return memory_ + slot_ * bytes_;
    }

    RQ_DEVICE void release()
    {
        __syncwarp(); /* every lane has read the slot */
        if (left_ > 0)
            fetch();
        parities_ ^= 1 << slot_;
        slot_ = slot_ + 1 == slots_ ? 0 : slot_ + 1;
    }

private:
    RQ_DEVICE Arrival arrival(int slot) const
    {
        return {arrivals_ + slot * static_cast<uint32_t>(sizeof(uint64_t))};
    }

    RQ_DEVICE void fill_to(int end)
    {
#pragma unroll 1
        for (; slot_ < min(end, slots_) && left_ > 0; slot_++)
            fetch();
    }

    RQ_DEVICE void fetch()
    {
        arrival(slot_).copy(memory_ + slot_ * bytes_, next_, bytes_);
        left_--;
        const bool ended = --left_in_run_ == 0;
        left_in_run_ = ended ? run_units_ : left_in_run_;
        next_ += static_cast<uint32_t>(bytes_ + (ended ? gap_ : 0));
    }

    const uint32_t memory_, arrivals_;
    uint32_t parities_ = 0; /* a bit for each slot */
    const uint8_t *next_ = nullptr;
    int bytes_ = 0, gap_ = 0, run_units_ = 0, left_in_run_ = 0, left_ = 0, slots_ = 0, slot_ = 0;
};

} // namespace rq::cuda::decode
