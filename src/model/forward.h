/* The forward pass: one call for prefill, decode and any mix of sequences, on any back end. */
#ifndef RQ_MODEL_FORWARD_H
#define RQ_MODEL_FORWARD_H

#include "backend/backend.h"

/* Called once `which` of `layer` is ready for the back end's `get`: RQ_ACT_INPUT twice a layer,
 * before attention and before the experts, and once more with layer_count for the head's;
 * RQ_ACT_STREAMS for the layer's output. */
typedef struct {
    void (*ready)(void *user, rq_backend *be, int layer, rq_activation which);
    void *user;
} rq_observer;

/* Enqueues every layer for `batch`, which leaves its rows ready for the back end's `head`.
 * It keeps the windows of the network's drafter up to date. `observer` may be NULL. */
void rq_forward(rq_backend *be, const rq_network *network, const rq_batch *batch,
                const rq_observer *observer);

/* The same through the drafter's stages, for a batch with no pages. Each span starts where
 * the model, or for MTP an earlier draft, has stopped, and writes to its tail's spare slots. The
 * back end's `guess` follows. */
void rq_forward_drafter(rq_backend *be, const rq_network *network, const rq_batch *batch);

#endif
