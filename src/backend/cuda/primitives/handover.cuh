/* For kernels whose warps have different roles, and hand stages of shared memory to one another.
 *
 * A *team* is four consecutive warps, which is what Hopper's products take: a warpgroup. */
#pragma once

#include "backend/cuda/primitives/memory.cuh"

namespace rq::cuda
{

constexpr int TEAM_WARPS = 4;
constexpr int TEAM = TEAM_WARPS * WARP;

RQ_DEVICE int team_id()
{
    return uniform_warp_id() / TEAM_WARPS;
}

/* A barrier for this thread's team alone. */
RQ_DEVICE void sync_team()
{
    asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / TEAM), "n"(TEAM) : "memory");
}

/* One for the block's first COUNT threads, which are some whole teams. They need not all call it
 * from the same place. */
template <int COUNT>
RQ_DEVICE void sync_first()
{
    static_assert(COUNT % TEAM == 0);
    asm volatile("bar.sync %0, %1;" ::"n"(COUNT / TEAM), "n"(COUNT) : "memory");
}

/* An SM's registers are shared evenly among its BLOCKS blocks of three teams. On Hopper a block's
 * teams can then share them out unevenly. */
template <int REGISTERS, int BLOCKS = 1>
RQ_DEVICE void set_team_registers()
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr int EVEN_REGISTERS = 65536 / (BLOCKS * 3 * TEAM) / 8 * 8;
    if constexpr (REGISTERS > EVEN_REGISTERS)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    else if constexpr (REGISTERS < EVEN_REGISTERS)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
#endif
}

/* True for one lane of the warp. Unlike a test of its number, it tells the compiler so. It
 * needs bulk copies. */
RQ_DEVICE bool is_elected()
{
    uint32_t elected = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile("{\n"
                 ".reg .pred one;\n"
                 "elect.sync _|one, 0xFFFFFFFF;\n"
                 "selp.u32 %0, 1, 0, one;\n"
                 "}"
                 : "=r"(elected));
#endif
    return elected;
}

/* A place in a ring of SLOTS, and whether the ring has been gone round an odd number of times. */
template <int SLOTS>
struct Slot {
    uint32_t index = 0, lap = 0;

    RQ_DEVICE void advance()
    {
        const bool wraps = index == SLOTS - 1;
        index = wraps ? 0 : index + 1;
        lap ^= wraps;
    }
};

/* A barrier in shared memory for each slot of a ring. It opens once a lap, when enough threads have
 * arrived, and those that wait for it then see what the others wrote. */
template <int SLOTS>
class Signals
{
public:
    /* One thread calls it, and a block-wide barrier must follow. */
    RQ_DEVICE void init(int arrivals)
    {
        for (int i = 0; i < SLOTS; i++)
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(i)), "r"(arrivals)
                         : "memory");
    }

    RQ_DEVICE void arrive(Slot<SLOTS> slot)
    {
        asm volatile("{\n"
                     ".reg .b64 state;\n"
                     "mbarrier.arrive.shared.b64 state, [%0];\n"
                     "}" ::"r"(address(slot.index))
                     : "memory");
    }

    /* Has the copy engine bring a run of bytes, without which the barrier stays shut. The thread
     * must not have arrived yet. For Hopper only. */
    RQ_DEVICE void copy(Slot<SLOTS> slot, void *to, const void *from, int bytes)
    {
        asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                     "l"(from), "r"(bytes), "r"(address(slot.index))
                     : "memory");
    }

    /* Arrives, but the barrier also stays shut until copy_once() has brought that many bytes. Both
     * need bulk copies. */
    RQ_DEVICE void arrive_expecting(Slot<SLOTS> slot, int bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(slot.index)),
                     "r"(bytes)
                     : "memory");
    }

    /* For bytes that are read once a step, and so should be the first to leave L2. */
    RQ_DEVICE void copy_once(Slot<SLOTS> slot, uint32_t to, const void *from, int bytes)
    {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
                     "l"(from), "r"(bytes), "r"(address(slot.index)), "l"(policy)
                     : "memory");
    }

    /* The thread goes on, and counts as arriving when the copies that it has started are done. */
    RQ_DEVICE void arrive_after_copies(Slot<SLOTS> slot)
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address(slot.index))
                     : "memory");
    }

    /* A signal that never comes is a fault. The limit is in tries, which take half a second or more
     * in all: under a sanitizer, another team's turn can outlast a limit in time. The warp sleeps
     * for NAP nanoseconds between tries. */
    template <unsigned NAP = 0>
    RQ_DEVICE void await(Slot<SLOTS> slot)
    {
        constexpr uint32_t MOST_TRIES = 1 << 24;
        if (is_open(slot))
            return;
#pragma unroll 1
        for (uint32_t tries = 0; !is_open(slot); tries++) {
            if (tries == MOST_TRIES)
                __trap();
            if constexpr (NAP > 0)
                __nanosleep(NAP);
        }
    }

    /* For the same slot a lap earlier. In the first lap it returns at once. */
    RQ_DEVICE void await_last_lap(Slot<SLOTS> slot)
    {
        await({slot.index, slot.lap ^ 1});
    }

private:
    RQ_DEVICE uint32_t address(uint32_t index) const
    {
        return shared_address(barriers_) + index * sizeof(uint64_t);
    }

    RQ_DEVICE bool is_open(Slot<SLOTS> slot) const
    {
        return has_opened(address(slot.index), slot.lap);
    }

    uint64_t barriers_[SLOTS];
};

} // namespace rq::cuda
