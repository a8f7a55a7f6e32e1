/* The device memory that a step works in. */
#pragma once

#include "backend/cuda/experts/on_host.cuh"
#include "backend/cuda/products/products.cuh"
#include "backend/cuda/runtime/arena.cuh"
#include "backend/cuda/sampling/draw.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{

/* Which kernels a batch goes through, and so in which formats its activations are. */
enum class Path { DECODE, PREFILL, EXACT };

/* All null without a drafter. */
struct DraftScratch {
    void *features;       /* DSpark: [rows][taps width]. MTP: [rows][4][width], of its state */
    int *exponents;       /* DSpark: [rows][RQ_MAX_TAPS], of the features' scales */
    void *token_features; /* [rows][width] */
    float *markov_terms;  /* [the spans of a batch][logit_pitch] */
    uint64_t *candidates; /* [the spans of a batch][DRAW_BLOCKS] */

    void plan(Arena &arena, const rq_network &network, const rq_backend_options &options);
};

struct Scratch {
    void *activations[RQ_ACT_COUNT]; /* HEADS is QUERIES; EXPERT_OUTPUTS are already weighted */
    int *row_words;                  /* see Rows */
    float2 *turns;                   /* [rope tables][max_rows][32] */
    float *mix_sums, *last_pre;
    uint8_t *fresh_rows;
    IndexScratch index;
    void *work; /* matvec's scratch, the indexer's scores and attention's scratch, in turn */
    Routing routing;
    Fp8Inputs fp8;      /* null unless the options ask for it */
    uint8_t *mailboxes; /* between a chain's stages */
    void *head_input;   /* [64][width] */
    float *logits;      /* [64][logit_pitch] */
    DrawMemory draw;
    DraftScratch draft;
    HostScratch host;

    void plan(Arena &arena, const rq_network &network, const rq_backend_options &options,
              int rope_tables);

    /* An activation of that layer. If it is the routed experts', a row is one pick. */
    Operand operand(const rq_shape &shape, const rq_layer_plan &plan, rq_activation which,
                    Path path) const;
};

inline bool is_by_pick(rq_activation which)
{
    return which == RQ_ACT_HIDDEN || which == RQ_ACT_EXPERT_OUTPUTS;
}

/* The most words that Rows can have. */
size_t max_row_words(const rq_backend_options &options);

/* The format of a product's input. */
Format input_format(Path path);

} // namespace rq::cuda
