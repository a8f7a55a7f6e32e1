/* The forward pass: one call for prefill, decode and any mix of sequences, on any back end. */
#ifndef RQ_MODEL_FORWARD_H
#define RQ_MODEL_FORWARD_H

#include "backend/backend.h"

/* For passes other than the usual one. Zero takes the default for everything. */
typedef struct {
    /* The layers that run: from `first_layer` up to, but not including, `end_layer`. A pass that
     * stops short leaves its output in RQ_ACT_STREAMS, and has nothing for `head`. Several ranks
     * always run them all. */
    int first_layer, end_layer;
    /* [rows][4][width] that enter the first, in place of the embedding. If its blend comes early,
     * it needs the CONTROLS that the layer before left, too. */
    const float *streams, *controls;
    /* Every row stops once it has stored its last compressed row: see model/skipping.h. The pass
     * leaves nothing for `head`. */
    bool skips;

    /* Called once rq_site_activation(site) is ready for the back end's `get` or `put`. The head's
     * input comes with the last layer, and the picks are ready with RQ_SITE_HIDDEN. */
    void (*observe)(void *user, rq_backend *be, int layer, rq_site site);
    /* Called for what V4.1's layers share, once it may be put: POOL before rows are made of it,
     * CANDIDATES before an indexer runs, and SELECTION after. */
    void (*share)(void *user, rq_backend *be, rq_activation which);
    void *user;
} rq_forward_options;

/* Enqueues the layers for `batch`, which leaves its rows ready for the back end's `head`. It keeps
 * the windows of the network's drafter up to date. `options` may be NULL. */
void rq_forward(rq_backend *be, const rq_network *network, const rq_batch *batch,
                const rq_forward_options *options);

/* Says that the `rows` tokens at `position` of a sequence will come in a later batch, so that their
 * rows of Engram's tables can be read meanwhile. The earlier ones lie before `tokens`. */
void rq_announce(rq_backend *be, const int32_t *tokens, int position, int rows);

/* A pass through the drafter's stages, for a batch with no pages, and then the back end's `guess`.
 * Each span starts where the model, or for MTP an earlier draft, has stopped, and writes to its
 * tail's spare slots. With no `out` nothing is guessed, as on a rank that follows another. */
rq_status rq_forward_drafter(rq_guess *out, rq_backend *be, const rq_network *network,
                             const rq_batch *batch, const rq_draw *draws, rq_error *err);

#endif
