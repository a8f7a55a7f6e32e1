/* Models of real shape with random weights, for timing and for testing. */
#ifndef RQ_SYNTH_SYNTHETIC_H
#define RQ_SYNTH_SYNTHETIC_H

#include "model/model.h"

typedef struct {
    /* PRESET:QUANT. Presets: flash, pro, and tiny, which has the demo model's shape. Quants: q2,
     * mxfp4, official, agentic-q2, mixed, mixed-iq2. */
    const char *name;
    int layers, experts;   /* 0 takes the preset's */
    int vocab;             /* the same; it must have room for the bytes and the markers */
    bool skewed;           /* scored routing favours a fifth of the experts; otherwise it is even */
    const char *tokenizer; /* a tokenizer.json; NULL takes a stand-in with the chat markers */
    /* Experts, and each role's matrices in all layers, become overlapping windows into one pool,
     * with the same bytes as without. They would sit in the CPU's caches, so this is for a back end
     * that copies them. */
    bool overlap_experts;
    rq_drafter_kind drafter; /* to add; a GGUF's goes in a file beside it */
    int threads;             /* 0 takes what the process may use */
} rq_synthetic_spec;

/* Makes the model in memory; rq_model_close frees it. A name or a count that is not known or not
 * possible is RQ_ERR_ARGUMENT. */
rq_status rq_synthetic_open(rq_model **out, const rq_synthetic_spec *spec, rq_error *err);

/* Writes the same model as a checkpoint folder (the quant `official`) or else as a GGUF. */
rq_status rq_synthetic_write(const char *path, const rq_synthetic_spec *spec, rq_progress progress,
                             rq_error *err);

#endif
