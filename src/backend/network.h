/* What a back end is told about a model: its dimensions, and its weights by role. */
#ifndef RQ_BACKEND_NETWORK_H
#define RQ_BACKEND_NETWORK_H

#include "format/tensor.h"

/* The dimensions that the whole V4 family shares. Kernels are shaped for them, and a file that
 * states others is refused. */
enum {
    RQ_HEAD_DIM = 512,
    RQ_ROPE_DIM = 64, /* the last values of a head or an index head, which rotate */
    RQ_ROPE_PAIRS = RQ_ROPE_DIM / 2,
    RQ_INDEX_DIM = 128,
    RQ_WINDOW = 128,
    RQ_STREAMS = 4,
    RQ_CONTROLS = 2 * RQ_STREAMS + RQ_STREAMS * RQ_STREAMS, /* pre, post, comb */
    RQ_RATIO_INDEXED = 4, /* groups overlap, and an indexer selects among the rows */
    RQ_RATIO_DENSE = 128, /* every compressed row is attended to */
};

/* Limits on the dimensions that vary, all at or above Pro's. */
enum {
    RQ_WIDTH_STEP = 256, /* divides the input width of every matrix */
    RQ_MAX_INDEX_HEADS = 64,
    RQ_MAX_TOP_K = 2048,
    RQ_MAX_EXPERTS = 512,
    RQ_MAX_EXPERTS_USED = 8,
    RQ_MAX_CONTEXT = 1 << 20,
    RQ_MAX_STAGES = 8,
    RQ_MAX_TAPS = RQ_STREAMS, /* so that features are no wider than the streams */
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
} rq_shape;

/* A hyper-connection with the norm that follows it. The head's has only the `pre` controls. */
typedef struct {
    rq_tensor fn;    /* [24 or 4][4 width] */
    rq_tensor base;  /* [24 or 4] */
    rq_tensor scale; /* [3 or 1] */
    rq_tensor norm;  /* [width] */
} rq_mixer;

/* Makes rows of w values (512, or 128 in the indexer). Its span is 2w at ratio 4, else w. */
typedef struct {
    rq_tensor value, gate; /* [span][width] */
    rq_tensor ape;         /* [ratio][span] */
    rq_tensor norm;        /* [w] */
} rq_compressor;

typedef struct {
    rq_tensor gate, up; /* [expert_width][width] */
    rq_tensor down;     /* [width][expert_width] */
} rq_expert;

typedef struct {
    int ratio;                               /* 0, RQ_RATIO_INDEXED or RQ_RATIO_DENSE */
    float rope_rates[RQ_ROPE_PAIRS];         /* radians a token */
    float swiglu_limit, shared_swiglu_limit; /* INFINITY for no clamp */

    rq_mixer attention_mixer;
    rq_tensor q_a, q_norm, q_b; /* [q_rank][width], [q_rank], [512 heads][q_rank] */
    rq_tensor kv, kv_norm;      /* [512][width], [512] */
    rq_tensor sinks;            /* [heads] */
    rq_tensor out_a;            /* [groups group_rank][512 heads / groups] */
    rq_tensor out_b;            /* [width][groups group_rank] */
    rq_compressor compressor;   /* absent at ratio 0 */

    /* Only at RQ_RATIO_INDEXED. */
    rq_compressor index_compressor;
    rq_tensor index_q;       /* [128 index_heads][q_rank] */
    rq_tensor index_weights; /* [index_heads][width] */

    rq_mixer expert_mixer;
    rq_tensor router;       /* [experts][width] */
    rq_tensor router_bias;  /* [experts]; absent in a hash layer */
    rq_tensor token_routes; /* [vocab][experts_used] integers below `experts`; hash layers only */
    rq_expert shared;
    rq_expert *experts; /* [experts]; a role has one type throughout a layer */
} rq_layer;

typedef enum { RQ_DRAFTER_NONE, RQ_DRAFTER_MTP, RQ_DRAFTER_DSPARK } rq_drafter_kind;

/* MTP's two taps: the embedding, and the last layer's output at the position before. */
enum { RQ_TAP_TOKEN, RQ_TAP_STATE };

/* What a drafter has beside its *stages*, which are ordinary layers of ratio 0. It shares the
 * model's embedding and head. All zeros if there is none. */
typedef struct {
    rq_drafter_kind kind;
    int stages;
    int taps[RQ_MAX_TAPS], tap_count; /* the layers whose output it reads; -1 is the embedding */
    int block_size;                   /* the tokens that one pass drafts */
    rq_mixer head_mixer;

    /* MTP: [width][width] for each stream, after the norm. DSpark: [width][taps width], before. */
    rq_tensor state, state_norm;
    rq_tensor token, token_norm; /* MTP: the same for the embedding */

    /* DSpark. The rank is no more than the width. */
    rq_tensor markov_in, markov_out; /* [vocab][rank] */
    rq_tensor confidence;            /* [width + rank] */
    int noise_token;
} rq_draft_network;

typedef struct {
    rq_shape shape;
    rq_tensor embedding, head; /* [vocab][width] */
    rq_mixer head_mixer;
    rq_layer *layers; /* the model's, then the drafter's stages */
    int layer_count;  /* of the model's */
    rq_draft_network draft;
} rq_network;

RQ_SHARED int rq_layers_and_stages(const rq_network *network)
{
    return network->layer_count + network->draft.stages;
}

/* How many values a compressor of rows `row_dim` wide projects a token to, and as many gates. */
RQ_SHARED int rq_compressor_span(int ratio, int row_dim)
{
    return ratio == RQ_RATIO_INDEXED ? 2 * row_dim : row_dim;
}

#endif
