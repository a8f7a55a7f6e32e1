/* Which synthetic model to make. */
#ifndef RQ_SYNTH_SPEC_H
#define RQ_SYNTH_SPEC_H

#include "backend/network.h"

typedef struct {
    /* PRESET:QUANT. Presets: flash, pro and v41, and tiny and tiny-v41, which are as narrow as the
     * demo models. Quants: q2, mxfp4, official, agentic-q2, mixed, mixed-iq2. */
    const char *name;
    int layers, experts;   /* 0 takes the preset's */
    int vocab;             /* the same; it must have room for the bytes and the markers */
    size_t engram_bytes;   /* the same, for all of V4.1's tables together */
    bool skewed;           /* scored routing favours a fifth of the experts; otherwise it is even */
    const char *tokenizer; /* a tokenizer.json; NULL takes a stand-in with the chat markers */
    /* Experts, and each role's matrices in all layers, become overlapping windows into one pool,
     * with the same bytes as without. They would sit in the CPU's caches, so this is for a back end
     * that copies them. */
    bool overlap_experts;
    rq_drafter_kind drafter; /* to add; a GGUF's goes in a file beside it */
    int threads;             /* 0 takes what the process may use */
} rq_synthetic_spec;

#endif
