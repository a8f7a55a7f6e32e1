/* Drawing tokens on the device, by the rule of backend/draw.h. */
#pragma once

#include "backend/cuda/arena.cuh"
#include "backend/cuda/queue.cuh"

namespace rq::cuda
{

/* Floats from one row of logits to the next. */
inline int logit_pitch(int vocab)
{
    return RQ_ROUND_UP(vocab, 4);
}

struct DrawMemory {
    int vocab;
    float *values;    /* [64][logit_pitch] the logits, adjusted and divided by the temperature */
    uint32_t *floors; /* [64] the order key of each row's least value that is kept */
    uint8_t *lists;   /* masks and adjustments */

    void plan(Arena &arena, int vocabulary);
    /* The pinned host memory that `draw` needs. */
    size_t pinned_bytes() const;
};

/* Waits for the result. */
rq_status draw(Queue &queue, const DrawMemory &memory, uint8_t *pinned, const float *logits,
               int32_t *tokens, const rq_draw *draws, int count, rq_error *err);

} // namespace rq::cuda
