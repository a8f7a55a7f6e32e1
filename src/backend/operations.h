/* What the operations of backend.h are told. model/forward.c fills these in, and they name all that
 * an operation reads and writes: no back end knows how the model is wired. Weights are named by
 * role, and are those of the plan's layer. RQ_W_NONE leaves a part out. */
#ifndef RQ_BACKEND_OPERATIONS_H
#define RQ_BACKEND_OPERATIONS_H

#include "backend/network.h"

/* What passes between operations, with the shape of one row as `get` and `put` show it: F32, or
 * I32 where marked, whatever the back end keeps. */
typedef enum {
    RQ_ACT_STREAMS,        /* [4][width] */
    RQ_ACT_CONTROLS,       /* [24] scale * z + base of the last mixer: pre, post, comb[from][to] */
    RQ_ACT_INPUT,          /* [width] the blended streams, after the norm */
    RQ_ACT_RAW_LATENT,     /* [q_rank] */
    RQ_ACT_RAW_KV,         /* [512] */
    RQ_ACT_POOL,           /* [2][span] the compressor's values, then its gates without `ape` */
    RQ_ACT_INDEX_POOL,     /* [2][256] the same for the indexer's compressor */
    RQ_ACT_INDEX_WEIGHTS,  /* [index_heads] before the division by sqrt(128 index_heads) */
    RQ_ACT_LATENT,         /* [q_rank] after the norm */
    RQ_ACT_QUERIES,        /* [heads][512] before the norm and the rotation */
    RQ_ACT_INDEX_QUERIES,  /* [index_heads][128] before the rotations and the rounding */
    RQ_ACT_SELECTION,      /* I32 [top_k] ascending; set only for rows that see over top_k */
    RQ_ACT_HEADS,          /* [heads][512] after the inverse rotation */
    RQ_ACT_GROUPS,         /* [groups][group_rank] */
    RQ_ACT_ROUTER,         /* [experts] before the softplus */
    RQ_ACT_SHARED_HIDDEN,  /* [expert_width] after the SwiGLU */
    RQ_ACT_PICKS,          /* I32 [experts_used] best first, or in the hash table's order; no put */
    RQ_ACT_PICK_WEIGHTS,   /* [experts_used]; no put */
    RQ_ACT_HIDDEN,         /* [experts_used][expert_width] after the SwiGLU, not yet weighted */
    RQ_ACT_EXPERT_OUTPUTS, /* [experts_used][width]; no get or put */
    RQ_ACT_OUTPUT,         /* [width] of the last sublayer, not yet written back to the streams */
    RQ_ACT_MEMO, /* [width] what a drafter's window rows are made from; only with a drafter */
    /* Only V4.1 has these. */
    RQ_ACT_POOLED,        /* [512] the group that the row completes, after the norm; else zeros */
    RQ_ACT_RAW_INDEX_ROW, /* [128] */
    RQ_ACT_CANDIDATES,    /* I32 [candidate_blocks] ascending; set only for rows that see more */
    RQ_ACT_NGRAMS,        /* [3 engram_heads][256] rows of the Engram table */
    RQ_ACT_ENGRAM,        /* [5][width] a key for each stream, then one value */
    RQ_ACT_COUNT
} rq_activation;

/* The values in one row of an activation; 0 if that layer has none. */
int rq_activation_width(const rq_shape *shape, const rq_layer_plan *plan, rq_activation which);
/* The most that it has in any layer. */
int rq_widest_activation(const rq_network *network, rq_activation which);
/* The activation that holds a site's values. */
rq_activation rq_site_activation(rq_site site);

/* A hyper-connection, and the norm that follows it. */
typedef struct {
    rq_weight_role fn, base, scale, norm;
} rq_mixer;

/* Which `pre` controls blend the streams. */
typedef enum {
    RQ_BLEND_OWN,      /* the mixer's own */
    RQ_BLEND_PREVIOUS, /* those of the mixer before, which CONTROLS still holds */
    RQ_BLEND_FIRST,    /* none: the first stream is taken as it is */
} rq_blend;

/* If `write_back`: STREAMS, CONTROLS, OUTPUT -> STREAMS. Then, if the mixer has `fn`: STREAMS ->
 * CONTROLS; and if it has a norm, their blend after that -> `to`. */
typedef struct {
    const rq_layer_plan *plan;
    bool write_back;
    rq_mixer mixer;
    rq_activation to;
    rq_blend blend;
} rq_mix_args;

/* to = weights from. If the role is the routed experts', each pick of each row is multiplied by its
 * own expert's matrix. */
typedef struct {
    rq_weight_role weights;
    rq_activation from, to;
    int column; /* of `to`, at which the results start */
    int groups; /* if not 0, so many slices of the matrix's rows each read their slice of `from` */
    rq_weight_role up; /* with it, to = SwiGLU(weights from, up from) */
    float limit;       /* at which the SwiGLU clamps */
} rq_product;

enum { RQ_MAX_PRODUCTS = 7 };

/* Products that do not depend on one another. The first with no weights ends the list. */
typedef struct {
    const rq_layer_plan *plan;
    const char *name; /* in a profile; a string literal */
    rq_product products[RQ_MAX_PRODUCTS];
} rq_multiply_args;

static inline int rq_product_count(const rq_multiply_args *args)
{
    int count = 0;
    while (count < RQ_MAX_PRODUCTS && args->products[count].weights != RQ_W_NONE)
        count++;
    return count;
}

/* What turns a group of tokens into one row: an offset to the gates for each place, and a norm. */
typedef struct {
    rq_weight_role ape, norm;
} rq_compressor;

/* RAW_LATENT -> LATENT; RAW_KV -> window rows; POOL and INDEX_POOL -> the rows of the groups that
 * the batch finishes. If the plan `projects_index_rows`, also POOL -> POOLED. The layer's part of
 * the tails is up to date only after `attend`. */
typedef struct {
    const rq_layer_plan *plan;
    rq_weight_role latent_norm, window_norm;
    rq_compressor compressor, index_compressor;
    bool updates_tails; /* itself, since the pass ends here and no `attend` follows */
} rq_store_args;

/* RAW_INDEX_ROW -> the index rows of the groups that the batch finishes */
typedef struct {
    const rq_layer_plan *plan;
    rq_weight_role norm;
} rq_store_index_args;

/* INDEX_QUERIES, INDEX_WEIGHTS, index rows -> SELECTION. If the plan has `candidate_blocks`, it
 * also writes CANDIDATES, or else reads them. */
typedef struct {
    const rq_layer_plan *plan;
} rq_select_args;

/* QUERIES, SELECTION, window and compressed rows -> HEADS */
typedef struct {
    const rq_layer_plan *plan;
    rq_weight_role
        sinks; /* a logit for each head that has no value, so that it can attend to nothing */
} rq_attend_args;

/* ROUTER -> PICKS, PICK_WEIGHTS. The picks are the best after `bias`, or else the token's row of
 * `table`. */
typedef struct {
    const rq_layer_plan *plan;
    rq_weight_role bias, table;
} rq_route_args;

/* tokens, and those before each span -> NGRAMS: their rows of the layer's table */
typedef struct {
    const rq_layer_plan *plan;
} rq_look_up_args;

/* STREAMS, ENGRAM -> STREAMS. Each gains the value, gated by how well it matches its key once both
 * have been through their norms. */
typedef struct {
    const rq_layer_plan *plan;
    rq_weight_role stream_norm, key_norm;
} rq_recall_args;

/* A drafter reads the residual streams into its *features*, which only `join` reads. */
typedef enum {
    RQ_TAP_MEAN,     /* their mean, as feature number `slot` */
    RQ_TAP_FIRST,    /* the norm of the first, as the token's feature */
    RQ_TAP_PREVIOUS, /* the norm of each, of the token before; then they join the ring of states */
} rq_tap_source;

typedef struct {
    const rq_layer_plan *plan; /* of the first stage */
    rq_tap_source source;
    int slot;
    rq_weight_role norm;
} rq_tap_args;

/* Without `token`: MEMO = norm(state * all the means, side by side). With it: each of the STREAMS =
 * state * its own feature + token * the token's feature. It may overwrite OUTPUT. */
typedef struct {
    const rq_layer_plan *plan; /* of the first stage */
    rq_weight_role state, token, norm;
} rq_join_args;

/* RAW_KV -> window rows, straight into the tails */
typedef struct {
    const rq_layer_plan *plan;
    rq_weight_role window_norm;
} rq_remember_args;

/* With a Markov head, a row's logits gain markov_out * (the row of markov_in for the token before).
 * With `confidence`, that states how sure a guess is; otherwise the guess's probability does. */
typedef struct {
    rq_weight_role markov_in, markov_out, confidence;
} rq_guess_args;

#endif
