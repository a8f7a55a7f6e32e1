/* Drawing tokens on the device, by the rule of backend/draw.h. */
#pragma once

#include "backend/cuda/primitives/operand.cuh"
#include "backend/cuda/runtime/arena.cuh"
#include "backend/cuda/runtime/queue.cuh"

namespace rq::cuda
{

/* Floats from one row of logits to the next. */
__host__ __device__ inline int logit_pitch(int vocab)
{
    return RQ_ROUND_UP(vocab, 4);
}

/* Blocks share a row's tokens, and each names a *candidate*: its best value's order key above the
 * token's inverted id, so that the largest is the winner. */
constexpr int DRAW_BLOCKS = 2 * WARP;

__host__ __device__ inline int32_t candidate_token(uint64_t candidate)
{
    return static_cast<int32_t>(~candidate);
}

RQ_DEVICE uint64_t best_of_lanes(uint64_t candidate)
{
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2)
        candidate = max(candidate, __shfl_xor_sync(ALL_LANES, candidate, distance));
    return candidate;
}

/* Of a row's candidates, for a whole warp. */
RQ_DEVICE int32_t winner(const uint64_t *candidates)
{
    return candidate_token(best_of_lanes(max(candidates[lane_id()], candidates[WARP + lane_id()])));
}

/* Of some tokens, how they stand to the one that won without filters. Its mass is 1. */
struct alignas(16) Tally {
    float mass, mass_above, count_above, largest_mass;
};

struct DrawMemory {
    int vocab;
    float *values; /* [64][logit_pitch] the logits, adjusted and divided by the temperature */
    uint64_t *unfiltered; /* [64][DRAW_BLOCKS] candidates */
    Tally *tallies;       /* [64][DRAW_BLOCKS] */
    uint32_t *floors; /* [64] the order key of a row's least kept value, or 0 if its draw stands */
    uint8_t *lists;   /* masks and adjustments */

    void plan(Arena &arena, int vocabulary);
    /* The pinned host memory that `draw` needs. */
    size_t pinned_bytes() const;
};

/* An rq_draw whose lists are on the device. */
struct Draw {
    float temperature, top_p, min_p;
    int top_k;
    uint64_t key;
    const rq_adjustment *adjustments;
    const uint32_t *allowed;
    int adjustment_count;
    bool filtered;
};

/* As many of some draws as the lists have room for, which is at least one. The queue must finish
 * before there is another. */
class Drawing
{
public:
    Drawing(Queue &queue, const DrawMemory &memory, uint8_t *pinned, const rq_draw *draws,
            int count);

    int count() const { return count_; }

    /* Draw i takes row i of `logits`, `ahead` positions on, and leaves row i of `candidates`.
     * `faults` may be null. */
    void launch(Operand logits, int ahead, uint64_t *candidates, Faults *faults) const;

private:
    Queue &queue_;
    const DrawMemory &memory_;
    const rq_draw *draws_;
    Draw rows_[RQ_MAX_LOGIT_ROWS];
    int count_ = 0;
};

/* Waits for the result. */
rq_status draw(Queue &queue, const DrawMemory &memory, uint8_t *pinned, Operand logits,
               int32_t *tokens, const rq_draw *draws, int count, rq_error *err);

} // namespace rq::cuda
