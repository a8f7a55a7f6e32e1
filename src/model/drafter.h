/* The drafter that a checkpoint keeps under `mtp.`: an MTP block, or DSpark's stages. */
#ifndef RQ_MODEL_DRAFTER_H
#define RQ_MODEL_DRAFTER_H

#include "model/contents.h"

typedef enum { RQ_DRAFTER_NONE, RQ_DRAFTER_MTP, RQ_DRAFTER_DSPARK } rq_drafter_kind;

enum { RQ_MAX_STAGES = 8 };

typedef struct {
    rq_drafter_kind kind;
    rq_config config;   /* as its GGUF states it */
    rq_weights weights; /* under the names that llama.cpp gives them */
    rq_layer stages[RQ_MAX_STAGES];
    rq_mixer head_mixer;
    rq_tensor input; /* [width][2 width] for MTP; [width][taps width] for DSpark */

    /* MTP. `input` is its two projections side by side, in `joined`. */
    rq_tensor embedding_norm, state_norm;
    void *joined;

    /* DSpark */
    rq_tensor input_norm, markov_in, markov_out, confidence;
    int block_size, noise_token, taps[RQ_MAX_STAGES], tap_count;
} rq_drafter;

/* Its kind is RQ_DRAFTER_NONE if the model has none. It borrows from `model`, and must not move.
 * Close it even if this fails. */
rq_status rq_drafter_open(rq_drafter *out, const rq_model *model, rq_error *err);
void rq_drafter_close(rq_drafter *drafter);

/* The architecture and the settings of its GGUF. */
void rq_drafter_to_gguf(rq_gguf_header *header, const rq_drafter *drafter);

#endif
