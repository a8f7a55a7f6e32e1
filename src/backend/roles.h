/* The one table of the model's weights. A *role* says what a tensor is for, such as "the router".
 * Loading, conversion, synthesis and every back end loop over this table, and the forward pass
 * names weights by role. */
#ifndef RQ_BACKEND_ROLES_H
#define RQ_BACKEND_ROLES_H

#include "format/tensor.h"

/* In the order of the forward pass, which is also that of the tensors in a GGUF that we write. */
typedef enum {
    RQ_W_NONE,

    /* Each layer has its own. */
    RQ_W_ATTN_MIX_FN,
    RQ_W_ATTN_MIX_BASE,
    RQ_W_ATTN_MIX_SCALE,
    RQ_W_ATTN_NORM,
    RQ_W_Q_A,
    RQ_W_Q_NORM,
    RQ_W_Q_B,
    RQ_W_KV,
    RQ_W_KV_NORM,
    RQ_W_SINKS,
    RQ_W_COMPRESSOR_KV,
    RQ_W_COMPRESSOR_GATE,
    RQ_W_COMPRESSOR_APE,
    RQ_W_COMPRESSOR_NORM,
    RQ_W_INDEX_KV,
    RQ_W_INDEX_GATE,
    RQ_W_INDEX_APE,
    RQ_W_INDEX_NORM,
    RQ_W_INDEX_Q,
    RQ_W_INDEX_HEADS,
    RQ_W_OUT_A,
    RQ_W_OUT_B,
    RQ_W_FFN_MIX_FN,
    RQ_W_FFN_MIX_BASE,
    RQ_W_FFN_MIX_SCALE,
    RQ_W_FFN_NORM,
    RQ_W_ROUTER,
    RQ_W_ROUTER_BIAS,
    RQ_W_HASH_ROUTES,
    RQ_W_SHARED_GATE,
    RQ_W_SHARED_UP,
    RQ_W_SHARED_DOWN,
    RQ_W_EXPERT_GATE,
    RQ_W_EXPERT_UP,
    RQ_W_EXPERT_DOWN,
    /* Only V4.1's layers have these. */
    RQ_W_INDEX_KEY,
    RQ_W_INDEX_KEY_NORM,
    RQ_W_ENGRAM_TABLE,
    RQ_W_ENGRAM_KV,
    RQ_W_ENGRAM_STREAM_NORM,
    RQ_W_ENGRAM_KEY_NORM,
    RQ_W_ROUTER_IMAGE_BIAS, /* text has no use for it, and a file may lack it */

    /* The model has one. */
    RQ_W_EMBEDDING,
    RQ_W_HEAD_MIX_FN,
    RQ_W_HEAD_MIX_BASE,
    RQ_W_HEAD_MIX_SCALE,
    RQ_W_HEAD_NORM,
    RQ_W_HEAD,

    /* A drafter has one, beside its stages, which are layers. */
    RQ_W_DRAFT_MIX_FN,
    RQ_W_DRAFT_MIX_BASE,
    RQ_W_DRAFT_MIX_SCALE,
    RQ_W_MTP_TOKEN_NORM,
    RQ_W_MTP_STATE_NORM,
    RQ_W_MTP_HEAD_NORM,
    RQ_W_MTP_TOKEN,
    RQ_W_MTP_STATE,
    RQ_W_DSPARK_MAIN,
    RQ_W_DSPARK_MAIN_NORM,
    RQ_W_DSPARK_HEAD_NORM,
    RQ_W_MARKOV_IN,
    RQ_W_MARKOV_OUT,
    RQ_W_CONFIDENCE,

    RQ_W_COUNT,
    RQ_FIRST_LAYER_ROLE = RQ_W_ATTN_MIX_FN,
    RQ_FIRST_MODEL_ROLE = RQ_W_EMBEDDING,
    RQ_FIRST_DRAFT_ROLE = RQ_W_DRAFT_MIX_FN,
} rq_weight_role;

typedef enum {
    RQ_DIM_ONE,
    RQ_DIM_THREE,
    RQ_DIM_STREAMS,
    RQ_DIM_CONTROLS,
    RQ_DIM_VOCAB,
    RQ_DIM_WIDTH,
    RQ_DIM_STATE, /* the four residual streams together */
    RQ_DIM_Q_RANK,
    RQ_DIM_HEAD,
    RQ_DIM_HEADS,
    RQ_DIM_QUERIES,
    RQ_DIM_GROUP_INPUT,
    RQ_DIM_GROUP_OUTPUTS,
    RQ_DIM_RATIO,
    RQ_DIM_SPAN,
    RQ_DIM_INDEX,
    RQ_DIM_INDEX_SPAN,
    RQ_DIM_INDEX_HEADS,
    RQ_DIM_INDEX_QUERIES,
    RQ_DIM_EXPERTS,
    RQ_DIM_EXPERTS_USED,
    RQ_DIM_EXPERT_WIDTH,
    RQ_DIM_TAPS, /* all of DSpark's taps, side by side */
    RQ_DIM_MARKOV,
    RQ_DIM_WIDTH_AND_MARKOV,
    RQ_DIM_ENGRAM_ROWS,
    RQ_DIM_ENGRAM,
    RQ_DIM_NGRAMS, /* all the rows that a token looks up, side by side */
    RQ_DIM_STATE_AND_WIDTH,
    RQ_DIM_COUNT
} rq_dim;

/* Which layers have a role. */
typedef enum {
    RQ_ALWAYS,
    RQ_IF_COMPRESSING,
    RQ_IF_INDEXING, /* it makes index rows, with a compressor of their own */
    RQ_IF_SELECTING,
    RQ_IF_HASHED,
    RQ_IF_SCORED,
    RQ_IF_POOLING,   /* it compresses several tokens into a row */
    RQ_IF_OFFSET,    /* and its gates have an offset for each place in a group */
    RQ_IF_PROJECTED, /* it makes index rows from its compressed rows */
    RQ_IF_ENGRAM,
    RQ_IF_IMAGES, /* images can pass it, as they do all of V4.1 but its drafter */
} rq_presence;

/* How a back end uses a weight, and so how it keeps it. */
typedef enum {
    RQ_USE_MATRIX,    /* every token is multiplied by it */
    RQ_USE_EXPERT,    /* the same, in each routed expert; a GGUF stacks them */
    RQ_USE_HEAD,      /* the same, where logits are wanted */
    RQ_USE_MIXER,     /* a hyper-connection's matrix, of a few rows */
    RQ_USE_FLOATS,    /* a few values that are read one by one, such as a norm's */
    RQ_USE_EMBEDDING, /* a token reads one row, which the host can look up before a step */
    RQ_USE_TABLE,     /* a token reads one row, in the middle of a step */
    RQ_USE_ROUTES,    /* the same, and the row holds experts' numbers */
    RQ_USE_ON_DISK,   /* a token reads a few rows, of far more than memory holds */
} rq_use;

/* The inputs that matrices read, in the order of the forward pass, and then a layer's output. */
typedef enum {
    RQ_SITE_NONE,
    RQ_SITE_NGRAMS,
    RQ_SITE_ATTENTION_STATE, /* the residual streams, which a mixer normalises together */
    RQ_SITE_ATTENTION_INPUT,
    RQ_SITE_POOLED,
    RQ_SITE_LATENT,
    RQ_SITE_HEADS, /* one input for each output group, side by side */
    RQ_SITE_GROUPS,
    RQ_SITE_EXPERT_STATE,
    RQ_SITE_EXPERT_INPUT,
    RQ_SITE_SHARED_HIDDEN,
    RQ_SITE_HIDDEN, /* one input for each pick, side by side */
    RQ_SITE_HEAD_INPUT,
    RQ_SITE_LAYER_OUTPUT,
    RQ_SITE_COUNT
} rq_site;

typedef struct {
    const char *gguf;     /* after the layer's prefix */
    const char *official; /* the same; for a routed expert, after "ffn.experts.N." */
    rq_dim rows, cols;
    rq_type official_type;
    rq_use use;
    rq_site input; /* where calibration finds what it multiplies */
    /* The KL divergence, in units of 1e-4, that the role causes when it is Q3_K in all layers; 0 if
     * that is too little to tell. Measured on the demo model by bench/sensitivity.sh. */
    double sensitivity;
    rq_presence presence;
    rq_weight_role partner; /* of a SwiGLU's gate, its `up`; and the other way round */
} rq_role_info;

extern const rq_role_info rq_roles[RQ_W_COUNT];

static inline bool rq_is_routed(rq_weight_role role)
{
    return rq_roles[role].use == RQ_USE_EXPERT;
}

/* Whether a token reads only some of it. */
static inline bool rq_is_sparse(rq_use use)
{
    return use == RQ_USE_EXPERT || use >= RQ_USE_EMBEDDING;
}

#endif
