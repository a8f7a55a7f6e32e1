/* How weights reach a chain's warps.
 *
 * The 16 warps that multiply form four *crews*: warp w is member w / 4 of crew w % 4. Each crew has
 * a ring in shared memory, and a further warp, its *feeder*, that fills it. Weights come in
 * *beats*, of a few units for each member that has work. Beats differ in size, and one that would
 * pass the end of the ring goes to its start. Both sides work that out alike, so all that they
 * exchange is two signals a beat.
 */
#pragma once

#include "backend/cuda/primitives/handover.cuh"
#include "backend/cuda/products/decode/dots.cuh"
#include "backend/cuda/runtime/queue.cuh"

namespace rq::cuda::chain
{

using decode::THREADS, decode::WARPS;

constexpr int CREWS = 4, MEMBERS = WARPS / CREWS;
constexpr int ALL_THREADS = THREADS + CREWS * WARP;
constexpr int MOST_BEATS = 16; /* in a ring at once */

#if __CUDA_ARCH__ >= 900
constexpr bool BULK_COPIES = true;
#else
constexpr bool BULK_COPIES = false;
#endif

/* Of a ring's n-th beat. */
RQ_DEVICE Slot<MOST_BEATS> slot(uint32_t beat)
{
    return {beat % MOST_BEATS, beat / MOST_BEATS % 2};
}

struct RingSignals {
    Signals<MOST_BEATS> filled, emptied;

    /* One thread calls it, and a block-wide barrier must follow. */
    RQ_DEVICE void init()
    {
        filled.init(BULK_COPIES ? 1 : WARP);
        emptied.init(MEMBERS);
        fence_bulk_copies();
    }
};

/* The side of a warp that multiplies. */
class Ring
{
public:
    RQ_DEVICE Ring(uint32_t memory, uint32_t bytes, RingSignals &signals)
        : memory_(memory), end_(memory + bytes), signals_(signals), next_(memory)
    {
    }

    /* The address of the next beat, once it is there. */
    RQ_DEVICE uint32_t take(uint32_t bytes)
    {
        const uint32_t beat = next_ + bytes > end_ ? memory_ : next_;
        next_ = beat + bytes;
        signals_.filled.await(slot(taken_));
        return beat;
    }

    /* `result` is one that all the beat's weights went into. */
    RQ_DEVICE void release(int lane, float result)
    {
        __syncwarp(); /* every lane has read its share */
        if (lane == 0 && (!BULK_COPIES || has_arrived(result)))
            signals_.emptied.arrive(slot(taken_));
        taken_++;
    }

private:
    const uint32_t memory_, end_;
    RingSignals &signals_;
    uint32_t next_;
    uint32_t taken_ = 0; /* beats */
};

/* What is left to send of a member's run. */
struct Unsent {
    const uint8_t *next;
    int bytes;
};

/* The feeder's side. All that it does is the same in every lane. */
class Feeder
{
public:
    /* Where a barrier cannot put a warp to sleep, it naps, to leave its crew the scheduler. */
    static constexpr unsigned NAP = BULK_COPIES ? 0 : 32;

    /* With `crew_waits`, the crew takes nothing until the launches before this one have ended. */
    RQ_DEVICE Feeder(uint32_t memory, uint32_t bytes, RingSignals &signals, bool crew_waits)
        : memory_(memory), bytes_(bytes), signals_(signals), crew_waits_(crew_waits)
    {
    }

    /* Sends a beat, with room for `share` bytes of each of the first `members` runs.
     *
     * The memory system serves requests in order. With all the rings filling at once, whatever a
     * stage waits for would queue behind them for microseconds. So few beats are in flight. */
    RQ_DEVICE void send(Unsent (&runs)[MEMBERS], int share, int members, uint32_t in_flight)
    {
        const uint32_t bytes = members * share;
        if (next_ + bytes > bytes_)
            lap_start_ += bytes_, next_ = 0;
        make_room(lap_start_ + next_, bytes);
        if (sent_ - freed_ >= in_flight)
            signals_.filled.await<NAP>(slot(sent_ - in_flight));
        copy(runs, share);
        next_ += bytes;
        sent_++;
    }

    /* Before any wait for the crew, since those launches may take longer than a signal's bound. */
    RQ_DEVICE void await_earlier_launches()
    {
        if (crew_waits_)
            Turn{}.await();
        crew_waits_ = false;
    }

    /* Copies that a lane has started must end before it does. */
    RQ_DEVICE void finish() const
    {
        if constexpr (!BULK_COPIES)
            asm volatile("cp.async.wait_all;" ::: "memory");
    }

private:
    /* Waits for the crew to release the beats that are in the way. */
    RQ_DEVICE void make_room(uint32_t start, uint32_t bytes)
    {
        starts_ = lane_id() == sent_ % WARP ? start : starts_;
#pragma unroll 1
        while (oldest_start_ + bytes_ < start + bytes || sent_ - freed_ == MOST_BEATS) {
            await_earlier_launches();
            oldest_start_ = __shfl_sync(ALL_LANES, starts_, freed_ + 1);
            signals_.emptied.await<NAP>(slot(freed_++));
        }
    }

    RQ_DEVICE void copy(Unsent (&runs)[MEMBERS], int share)
    {
        int bytes[MEMBERS], total = 0;
#pragma unroll
        for (int i = 0; i < MEMBERS; i++)
            total += bytes[i] = min(runs[i].bytes, share);
        if constexpr (BULK_COPIES) {
            if (is_elected()) {
                signals_.filled.arrive_expecting(slot(sent_), total);
#pragma unroll
                for (int i = 0; i < MEMBERS; i++)
                    if (bytes[i])
                        signals_.filled.copy_once(slot(sent_), memory_ + next_ + i * share,
                                                  runs[i].next, bytes[i]);
            }
        } else {
#pragma unroll 1
            for (int at = lane_id() * sizeof(uint4); at < share; at += WARP_CHUNK)
#pragma unroll
                for (int i = 0; i < MEMBERS; i++)
                    if (at < bytes[i])
                        copy_async(memory_ + next_ + i * share + at, runs[i].next + at);
            signals_.filled.arrive_after_copies(slot(sent_));
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < MEMBERS; i++)
            runs[i] = {runs[i].next + bytes[i], runs[i].bytes - bytes[i]};
    }

    const uint32_t memory_, bytes_;
    RingSignals &signals_;
    bool crew_waits_;
    uint32_t sent_ = 0, freed_ = 0; /* beats */
    /* A beat's start counts on from lap to lap. Lane i keeps those of beats i, i + 32 and so on. */
    uint32_t starts_ = 0, oldest_start_ = 0;
    uint32_t lap_start_ = 0, next_ = 0; /* the second counts from the first */
};

} // namespace rq::cuda::chain
