/* The kernels of a layer other than its products, as the host launches them. */
#pragma once

#include "backend/cuda/attention/state.cuh"
#include "backend/cuda/runtime/queue.cuh"
#include "backend/cuda/weights/matrix.cuh"

namespace rq::cuda
{

/* The rows of a prefill batch that belong to one sequence. */
struct Span {
    int first_row, rows, position;
};

/* ---- embed.cu ---- */

struct EmbedArgs {
    float *streams;       /* [rows][4][width] */
    float2 *turns;        /* [tables][table_rows][32] */
    const void *embedded; /* [rows][width], in pinned host memory */
    rq_type type;         /* of those: F32, F16 or BF16 */
    const float *rates;   /* [tables][32] */
    Rows rows;
    int width, tables, table_rows;
    int first_row;
};
void embed(Queue &queue, const EmbedArgs &args, int rows);

/* to[i] = from[rows[i]], for up to RQ_MAX_LOGIT_ROWS rows. */
void gather_rows(Queue &queue, Operand to, Operand from, const int32_t *rows, int count, int width);

/* ---- mix/ ---- */

/* F32 copies. The head's `fn` and `base` are padded to 24 with zeros, and its `scale` to 3. */
struct Mixer {
    const float *fn, *base, *scale, *norm;
};

constexpr int MIX_SUMS = 36; /* 24 of z, 10 products of two streams, and padding */
constexpr int MIX_COLS = 128;

struct MixArgs {
    float *streams;  /* [rows][4][width] */
    float *controls; /* [rows][24] */
    float *last_pre; /* [rows][4] the mixer's before, kept while `controls` are replaced */
    float *sums;     /* [rows][width / MIX_COLS at most][MIX_SUMS] */
    Operand input;   /* what the next sublayer reads */
    /* The last sublayer's output is a row of `dense` plus `routed_parts` rows of `routed`. */
    Operand dense, routed;
    int routed_parts;
    bool write_back;
    Mixer mixer; /* all null if there is only the write-back, and all but `norm` for only a blend */
    rq_blend blend;
    int rows, width, sinkhorn_iterations;
    float norm_eps, mix_eps;
    /* Unless these are null, the output, `sums` and `last_pre` come by post, and there are posted
     * copies of the new streams and of `input`. Only for F32 outputs. */
    float *posted_streams;
    void *posted_input;
};
void mix(Queue &queue, const MixArgs &args);

/* ---- attention/store.cu ---- */

struct Compressor {
    const float *pool;       /* [rows][2][span] of the batch */
    const float *ape, *norm; /* null if the layer does not run it */
};

struct StoreArgs {
    LayerState state;
    Operand latent;
    const float *raw_latent, *q_norm; /* [rows][q_rank], [q_rank] */
    const float *raw_kv, *kv_norm;    /* [rows][512], [512] */
    Compressor compressor, index_compressor;
    Operand pooled; /* [rows][512] the compressed rows before their rotation; or with no stride */
    int q_rank;
    float norm_eps;
    bool selects; /* the layer will post a selection to decode's attention */
};
/* In a decode step this also updates the rings. After a prefill batch's attention, commit does. */
void store(Queue &queue, const StoreArgs &args, int rows);
void commit(Queue &queue, const StoreArgs &args, int rows);

struct StoreIndexArgs {
    LayerState state;
    const float *raw_rows, *norm; /* [rows][128], [128] */
    float norm_eps;
};
void store_index(Queue &queue, const StoreIndexArgs &args, int rows);

/* ---- attention/indexer.cu and top_k.cu ---- */

/* The memory of an indexer's choices. */
struct IndexScratch {
    void *queries;  /* [rows][64][128] rounded, padded with zeros: F16, or F32 in exact mode */
    float *weights; /* [rows][64] likewise */
    float *scores;  /* `score_capacity` of them */
    size_t score_capacity;
    float *block_scores; /* an eighth as many, if candidates are picked */
    /* [64][winner_capacity]: what top_k keeps between its two rounds */
    float *winner_scores;
    int32_t *winner_rows;
    int winner_capacity;
};

struct IndexArgs : IndexScratch {
    LayerState state;
    Operand raw_queries; /* unscaled, since a common factor changes no choice */
    Operand raw_weights;
    int32_t *selection, *candidates;
    int heads;

    /* The compressed row that has this place among the scores of a row that sees `visible`. */
    RQ_DEVICE int scored_row(size_t row, int visible, int place) const
    {
        if (!state.plan.confined || !state.plan.prunes(visible))
            return place;
        return candidates[row * state.plan.candidate_blocks + place / RQ_CANDIDATE_ROWS] *
                   RQ_CANDIDATE_ROWS +
               place % RQ_CANDIDATE_ROWS;
    }
};
size_t index_score_capacity(int max_rows, int most_scored);
/* For choosing `wanted` among `count`. */
int top_k_winner_capacity(int count, int wanted);
void round_index_queries(Queue &queue, const IndexArgs &args, int rows);

/* Scores and selects for rows of any sequences, none of which is past position `reach`. */
void select_decode(Queue &queue, const IndexArgs &args, int rows, int reach, double mean_position);
void select_prefill(Queue &queue, const IndexArgs &args, Span span);

/* `scores` is [rows][pitch] for the rows from `first_row` on; the pitch is a multiple of 32. The
 * first chooses the selection, and the second the candidates. */
void top_k(Queue &queue, const IndexArgs &args, int first_row, int rows, int pitch);
void top_blocks(Queue &queue, const IndexArgs &args, int first_row, int rows, int pitch);
/* The most rows that they take at once. */
int top_k_rows(int pitch);

/* ---- attention/decode.cu, prefill.cu and exact.cu ---- */

constexpr int MAX_ATTENTION_PARTS = 48;

/* The kernels work on stored numbers. The queries' scale drops out in their norm, and the result
 * keeps the keys'. */
struct AttendArgs {
    LayerState state;
    Operand queries; /* [rows][heads 512], unscaled; the result replaces them */
    const float *sinks;
    int heads;
    bool normalises;   /* each head's query */
    bool selects;      /* the selection is this layer's own, and so newer than the queries */
    float norm_eps;    /* on the scale of the stored queries */
    float logit_scale; /* log2(e) / sqrt(512), times the scales that remain */
    void *scratch;     /* attend_decode_scratch() or attend_prefill_scratch() bytes */

    /* What multiplies a head's dot products to give logits in base 2, given its sum of squares. */
    RQ_DEVICE float logit_factor(float squares) const
    {
        return (normalises ? rsqrtf(squares / RQ_HEAD_DIM + norm_eps) : 1) * logit_scale;
    }
};

size_t attend_decode_scratch(int heads);
void attend_decode(Queue &queue, const AttendArgs &args, int rows, int most_keys);
size_t attend_prefill_scratch(int max_rows, int most_visible);
/* `gives_way` is as in MatmulOptions. */
void attend_prefill(Queue &queue, const AttendArgs &args, Span span, bool gives_way);
void attend_exact(Queue &queue, const AttendArgs &args, int rows);

/* ---- experts/route.cu ---- */

struct RouteArgs {
    Routing routing;
    Operand logits;
    const float *bias;           /* [experts]; null in a hash layer */
    const int32_t *token_routes; /* [vocab][used]; null in the others */
    const size_t *origins;       /* [experts] each one's address */
    Rows rows;
    int experts, used, bundle_size;
    float scale;
    Faults *faults;
    unsigned *counts; /* [experts]; each pick adds `count_weight`, unless it is null */
    unsigned count_weight;
    bool by_post; /* the logits come by post, in a chain */
};
void route(Queue &queue, const RouteArgs &args, int rows);

} // namespace rq::cuda
