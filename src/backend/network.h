/* What a back end is told about a model: its dimensions, a plan for each layer, and its weights by
 * role. */
#ifndef RQ_BACKEND_NETWORK_H
#define RQ_BACKEND_NETWORK_H

#include "backend/roles.h"

/* The dimensions that the whole V4 family shares. Kernels are shaped for them, and a file that
 * states others is refused. */
enum {
    RQ_HEAD_DIM = 512,
    RQ_ROPE_DIM = 64, /* the last values of a head or an index head, which rotate */
    RQ_ROPE_PAIRS = RQ_ROPE_DIM / 2,
    RQ_INDEX_DIM = 128,
    RQ_WINDOW = 128,
    RQ_STREAMS = 4, /* residual streams, which hyper-connections mix */
    RQ_CONTROLS = 2 * RQ_STREAMS + RQ_STREAMS * RQ_STREAMS, /* pre, post, comb */
};

/* Limits on the dimensions that vary, all at or above Pro's. */
enum {
    RQ_WIDTH_STEP = 256, /* divides the input width of every matrix */
    RQ_MAX_INDEX_HEADS = 64,
    RQ_MAX_TOP_K = 2048,
    RQ_MAX_EXPERTS = 512,
    RQ_MAX_EXPERTS_USED = 8,
    RQ_MAX_CONTEXT = 1 << 20,
    RQ_MAX_POOLED = 128, /* tokens in one compressed row */
    RQ_MAX_STAGES = 8,
    RQ_MAX_TAPS = RQ_STREAMS, /* so that features are no wider than the streams */
};

typedef enum { RQ_ARCH_V4, RQ_ARCH_V41 } rq_architecture;

/* What V4.1 adds to both lists. */
enum {
    RQ_CANDIDATE_ROWS = 8, /* in a block of candidates */
    RQ_NGRAM = 4,          /* tokens in the longest n-gram that Engram looks up */
    RQ_ENGRAM_DIM = 256,
    RQ_MAX_CANDIDATE_BLOCKS = 1 << 13,
    RQ_MAX_ENGRAM_HEADS = 16,
    RQ_MAX_ENGRAM_LOOKUPS = (RQ_NGRAM - 1) * RQ_MAX_ENGRAM_HEADS,
};

/* Added to the sum of a token's expert scores, so that its weights are finite if all underflow. */
#define RQ_LEAST_SCORE_SUM 1e-20F

typedef struct {
    int vocab, width;
    int heads, q_rank;
    int groups, group_rank; /* of the output projection; `group_rank` is a multiple of 128 */
    int index_heads, top_k;
    int experts, experts_used, expert_width;
    int sinkhorn_iterations;
    float norm_eps, mix_eps, route_scale;
    int engram_heads; /* rows that a token looks up for each length of n-gram, from 2 on */
} rq_shape;

/* How an attention row is stored; backend/cache.h gives the bytes. */
typedef enum {
    RQ_ROW_FP8_BF16, /* FP8, and BF16 for the values that rotate */
    RQ_ROW_FP8_F32,  /* the same with those unrounded, as exact mode has it */
    RQ_ROW_FP8,      /* FP8 throughout */
    RQ_ROW_FP4,
} rq_row_format;

/* Which rows of a layer's Engram table a token reads. An n-gram's hash is the XOR of its tokens'
 * classes, each times a multiplier. The table has a part for each length and head, one after
 * another, and the row in it is the hash modulo the part's size. */
typedef struct {
    int rows;                       /* of the whole table; 0 if the layer has none */
    uint64_t multipliers[RQ_NGRAM]; /* for the token itself, the one before, and so on */
    int part_rows[RQ_MAX_ENGRAM_LOOKUPS];
} rq_engram_plan;

enum { RQ_NO_LAYER = -1 };

/* What one layer does. An architecture's file, such as model/arch_v4.c, fills it in. */
typedef struct {
    int layer; /* its own number */

    /* Every layer attends to a window of its own last RQ_WINDOW rows. Beyond that it may attend to
     * compressed rows, and to all of them or only those that an indexer selects. */
    int cache_from;     /* the layer whose compressed rows it reads, or RQ_NO_LAYER */
    int selection_from; /* the layer whose indexer selects among them, or RQ_NO_LAYER */
    int ratio;          /* tokens for each of those rows: a power of two, or 0 if there are none */
    int top_k;          /* how many are selected; 0 if all are attended to */

    bool overlaps;  /* a compressed row pools the group before its own too */
    int open_slots; /* tokens that the compressor keeps until their rows are made */
    rq_row_format rows;
    bool normalises_queries;         /* each head's */
    float rope_rates[RQ_ROPE_PAIRS]; /* radians a token */

    bool hashed;                             /* a table of tokens picks the experts */
    float swiglu_limit, shared_swiglu_limit; /* INFINITY for no clamp */

    rq_row_format compressed_rows; /* `rows` is the window's */
    bool offsets_gates;            /* the compressor has `ape` */
    bool hadamard;                 /* turns index rows and queries before they are rounded */
    bool projects_index_rows;      /* from its compressed rows, not by a second compressor */
    /* One indexer may also pick so many blocks of rows, and later ones then score only those. */
    int candidate_blocks;
    bool picks_candidates;
    bool blends_early; /* a sublayer's input is blended as the mixer before its own said */
    rq_engram_plan engram;
    int experts, experts_used; /* if not 0, in place of the shape's, and no more than those */
} rq_layer_plan;

typedef struct {
    rq_tensor gate, up; /* [expert_width][width] */
    rq_tensor down;     /* [width][expert_width] */
} rq_expert;

typedef struct {
    rq_layer_plan plan;
    rq_tensor weights[RQ_FIRST_MODEL_ROLE]; /* by role, but for the routed experts' */
    rq_expert *experts;                     /* [experts]; a role has one type throughout a layer */
} rq_layer;

typedef enum { RQ_DRAFTER_NONE, RQ_DRAFTER_MTP, RQ_DRAFTER_DSPARK } rq_drafter_kind;

/* What a drafter has beside its *stages*, which are layers with only a window. It shares the
 * model's embedding and head. All zeros if there is none. */
typedef struct {
    rq_drafter_kind kind;
    int stages;
    int taps[RQ_MAX_TAPS], tap_count; /* the layers whose output it reads; -1 is the embedding */
    int block_size;                   /* the tokens that one pass drafts */
    int markov_rank;                  /* no more than the width; 0 if it has no Markov head */
    int noise_token;                  /* fills a block after its first token */
    /* A token is paired with the residual streams of the one before, which a sequence's state then
     * holds. So there is no row at position 0. */
    bool pairs_with_previous;
    bool sees_block; /* a block's rows all attend to the window before it, and to one another */
    rq_tensor weights[RQ_W_COUNT]; /* by role */
    int experts, experts_used;     /* of a stage, as in its plan */
} rq_draft_network;

typedef struct {
    rq_shape shape;
    rq_tensor weights[RQ_FIRST_DRAFT_ROLE]; /* by role, for those outside the layers */
    rq_layer *layers;                       /* the model's, then the drafter's stages */
    int layer_count;                        /* of the model's */
    rq_draft_network draft;
    rq_architecture architecture;
    int32_t *token_classes; /* [vocab] for Engram, or NULL: tokens that look alike share one */
    int32_t padding_class;  /* stands for the tokens before the first */
} rq_network;

RQ_SHARED int rq_layers_and_stages(const rq_network *network)
{
    return network->layer_count + network->draft.stages;
}

RQ_SHARED const rq_layer_plan *rq_plan_of_layer(const rq_network *network, int layer)
{
    return &network->layers[layer].plan;
}

/* The tensor in that role, which may be absent. Only a layer's roles look at `layer`, and only the
 * routed experts' at `expert`. */
const rq_tensor *rq_network_weight(const rq_network *network, int layer, rq_weight_role role,
                                   int expert);

RQ_SHARED const rq_expert *rq_network_experts(const rq_network *network, int layer)
{
    return network->layers[layer].experts;
}

typedef void (*rq_weight_visitor)(void *user, const rq_tensor *tensor, rq_weight_role role);

/* Visits every tensor that is present, the drafter's too, but for those that stay on disk. */
void rq_network_visit(const rq_network *network, rq_weight_visitor visit, void *user);

/* A network of `count` of its layers, which are copied to `layers`, for a back end that cannot hold
 * them all. None may read from a layer outside. It has no drafter. */
rq_network rq_network_slice(rq_layer *layers, const rq_network *network, int first, int count);

/* ---- What follows from a plan ---- */

RQ_SHARED bool rq_compresses(const rq_layer_plan *plan)
{
    return plan->ratio && plan->cache_from == plan->layer;
}

RQ_SHARED bool rq_makes_index_rows(const rq_layer_plan *plan)
{
    return plan->top_k && rq_compresses(plan);
}

RQ_SHARED bool rq_selects(const rq_layer_plan *plan)
{
    return plan->top_k && plan->selection_from == plan->layer;
}

RQ_SHARED bool rq_pools_index_rows(const rq_layer_plan *plan)
{
    return rq_makes_index_rows(plan) && !plan->projects_index_rows;
}

RQ_SHARED int rq_experts_of(const rq_shape *shape, const rq_layer_plan *plan)
{
    return plan->experts ? plan->experts : shape->experts;
}

RQ_SHARED int rq_experts_used_of(const rq_shape *shape, const rq_layer_plan *plan)
{
    return plan->experts_used ? plan->experts_used : shape->experts_used;
}

RQ_SHARED int rq_experts_in_layer(const rq_network *network, int layer)
{
    return rq_experts_of(&network->shape, rq_plan_of_layer(network, layer));
}

/* The routed experts of the first so many layers and stages, and of all. */
int rq_experts_before(const rq_network *network, int layer);
int rq_all_experts(const rq_network *network);

/* The matrices in a role: one, but for the routed experts'. */
int rq_matrices_in_role(const rq_network *network, int layer, rq_weight_role role);

/* The rows of an Engram table that a token reads. */
RQ_SHARED int rq_engram_lookups(const rq_shape *shape)
{
    return (RQ_NGRAM - 1) * shape->engram_heads;
}

/* How many tokens one compressed row pools. */
RQ_SHARED int rq_pooled_tokens(const rq_layer_plan *plan)
{
    return plan->overlaps ? 2 * plan->ratio : plan->ratio;
}

/* How many values a compressor of rows `row_dim` wide projects a token to, and as many gates. Where
 * groups overlap, a token has a half for each of its two rows. */
RQ_SHARED int rq_compressor_span(const rq_layer_plan *plan, int row_dim)
{
    return plan->overlaps ? 2 * row_dim : row_dim;
}

/* The compressed rows that are complete once the token at `position` is in. */
RQ_SHARED int rq_visible_rows(const rq_layer_plan *plan, int position)
{
    return plan->ratio ? (position + 1) / plan->ratio : 0;
}

/* Whether those are more than it may attend to, so that the indexer must choose. */
RQ_SHARED bool rq_must_select(const rq_layer_plan *plan, int position)
{
    return plan->top_k && rq_visible_rows(plan, position) > plan->top_k;
}

RQ_SHARED int rq_attended_rows(const rq_layer_plan *plan, int position)
{
    return rq_must_select(plan, position) ? plan->top_k : rq_visible_rows(plan, position);
}

/* Whether the candidates leave out some of the rows that the token at `position` sees. */
RQ_SHARED bool rq_must_prune(const rq_layer_plan *plan, int position)
{
    return plan->candidate_blocks &&
           rq_visible_rows(plan, position) > plan->candidate_blocks * RQ_CANDIDATE_ROWS;
}

RQ_SHARED bool rq_scores_candidates(const rq_layer_plan *plan, int position)
{
    return !plan->picks_candidates && rq_must_prune(plan, position);
}

/* The rows that the layer's indexer scores. The newest block, which may not be full, is always a
 * candidate. */
RQ_SHARED int rq_scored_rows(const rq_layer_plan *plan, int position)
{
    const int visible = rq_visible_rows(plan, position);
    if (!rq_scores_candidates(plan, position))
        return visible;
    return (plan->candidate_blocks - 1) * RQ_CANDIDATE_ROWS + (visible - 1) % RQ_CANDIDATE_ROWS + 1;
}

/* The most compressed rows that any layer has in a sequence of `context` tokens. */
typedef struct {
    int visible, scored, attended;
} rq_row_counts;

rq_row_counts rq_most_rows(const rq_network *network, int context);

#endif
