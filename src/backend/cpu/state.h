/* What the operations of the CPU back end share. */
#ifndef RQ_BACKEND_CPU_STATE_H
#define RQ_BACKEND_CPU_STATE_H

#include <stdatomic.h>

#include "backend/backend.h"
#include "backend/cpu/experts.h"
#include "backend/cpu/tiers.h"
#include "backend/engram/reader.h"

enum {
    RQ_SCORED_ROWS = 32, /* rows whose index scores are held at once */
    RQ_CPU_STAGES = 32,
};

/* By role, the weights that are RQ_USE_FLOATS, which spares every operation their types. */
typedef struct {
    const float *of[RQ_W_COUNT];
} rq_role_floats;

typedef struct {
    /* The means, [max_rows][taps][width]; or the streams', [max_rows][4][width], and then the
     * token's, [max_rows][width]. */
    float *features;
    float *markov_terms; /* [the spans of a batch][vocab] */
} rq_cpu_drafter;

/* Where a row of the batch belongs. */
typedef struct {
    const rq_span *span;
    int position;
    rq_window window;
} rq_cpu_place;

/* One thread's own. */
typedef struct {
    float *values;        /* max(4 width, 2 vocab, RQ_ATTENTION_HEADS heads) */
    const uint8_t **rows; /* those that a token attends to */
} rq_worker;

typedef struct {
    rq_backend base;
    const rq_network *network;
    rq_shape shape;
    rq_backend_options options;
    rq_team team;
    rq_cpu_tiers *tiers; /* NULL unless some experts are on disk */
    rq_engram_reader *engram;

    rq_arena cache;
    rq_cache_sizes sizes;
    uint8_t *tails, *pages;

    rq_arena scratch; /* holds everything below */
    rq_layer_cache *layout;
    rq_role_floats *floats; /* for each layer; each has those outside the layers too */
    rq_worker *workers;
    void *activations[RQ_ACT_COUNT]; /* [max_rows][rq_activation_width()], as `get` shows them */
    rq_cpu_place *places;
    uint8_t *fresh_rows;           /* the batch's window rows, until they join the rings */
    rq_index_query *index_queries; /* [RQ_SCORED_ROWS][index_heads] */
    float *scores;                 /* [RQ_SCORED_ROWS][score_stride] */
    size_t score_stride;
    int32_t *group_rows; /* [groups][max_rows] row * groups + group */
    int32_t *zeros;      /* [max_rows] every row's pick among the one shared expert */
    rq_expert_scratch expert_scratch;
    float *head_input, *logits;
    rq_cpu_drafter drafter;

    rq_error failure;            /* of a read, until a call that waits reports it */
    atomic_bool not_finite;      /* see rq_cpu_expect_finite() */
    const rq_layer_plan *routed; /* the layer that the picks are for */
    rq_batch batch;
    int rows;
    rq_stage_time stages[RQ_CPU_STAGES];
} rq_cpu;

/* An operation in one layer, on the rows of the current batch. */
typedef struct {
    rq_cpu *cpu;
    const rq_layer_plan *plan;
    const rq_layer_cache *cache;
} rq_cpu_op;

static inline const rq_tensor *rq_op_weight(const rq_cpu_op *op, rq_weight_role role)
{
    return rq_network_weight(op->cpu->network, op->plan->layer, role, 0);
}

static inline const float *rq_op_floats(const rq_cpu_op *op, rq_weight_role role)
{
    return op->cpu->floats[op->plan->layer].of[role];
}

/* One row of an activation. */
static inline void *rq_op_row(const rq_cpu_op *op, rq_activation which, size_t row)
{
    const rq_cpu *cpu = op->cpu;
    return (float *)cpu->activations[which] +
           row * rq_activation_width(&cpu->shape, op->plan, which);
}

/* The product of a matrix with every row of the batch, into activation `to`. */
static inline rq_cpu_product rq_op_product(const rq_cpu_op *op, rq_weight_role role,
                                           rq_activation to)
{
    const rq_cpu *cpu = op->cpu;
    return (rq_cpu_product){.matrix = *rq_op_weight(op, role),
                            .out = cpu->activations[to],
                            .out_width = rq_activation_width(&cpu->shape, op->plan, to),
                            .count = cpu->rows};
}

/* The slot for `position` in a ring of the span's tail, which starts `ring` bytes into it. */
static inline uint8_t *rq_ring_slot(const rq_cpu *cpu, const rq_span *span, size_t ring, int slots,
                                    size_t slot_bytes, int position)
{
    return cpu->tails + span->tail * cpu->sizes.tail_bytes + ring + position % slots * slot_bytes;
}

/* The page that holds `position` of the span's sequence. */
static inline uint8_t *rq_page_at(const rq_cpu *cpu, const rq_span *span, int position)
{
    return cpu->pages + span->pages[position / RQ_PAGE_TOKENS] * cpu->sizes.page_bytes;
}

static inline uint8_t *rq_compressed_row(const rq_cpu_op *op, const rq_span *span, int row)
{
    const int ratio = op->plan->ratio;
    return rq_page_at(op->cpu, span, row * ratio) + rq_compressed_row_at(op->cache, ratio, row);
}

/* The sheet that has the index row of that compressed row. */
static inline uint8_t *rq_index_sheet(const rq_cpu_op *op, const rq_span *span, int row)
{
    const int ratio = op->plan->ratio;
    return rq_page_at(op->cpu, span, row * ratio) + rq_index_sheet_at(op->cache, ratio, row);
}

/* One over the root mean square. */
static inline float rq_inverse_rms(const rq_cpu *cpu, const float *values, int count)
{
    const float mean = cpu->team.kernels.sum_squares(values, count) / (float)count;
    return 1 / sqrtf(mean + cpu->shape.norm_eps);
}

static inline float rq_sigmoid(float z)
{
    return 1 / (1 + expf(-z));
}

/* For values that go into a choice, which would pass over a NaN in silence. If one is not finite,
 * the next call that waits fails. A drafter's guesses are checked, so its NaN only costs time. */
static inline void rq_cpu_expect_finite(const rq_cpu_op *op, const float *values, int count)
{
    const bool drafts = op->plan->layer >= op->cpu->network->layer_count;
    if (!drafts && !isfinite(rq_largest_magnitude(values, count)))
        op->cpu->not_finite = true;
}

/* `out` may be `in`. */
void rq_cpu_normalise(const rq_cpu *cpu, float *out, const float *in, const float *weights,
                      int count);

/* The operations of backend.h. */
void rq_cpu_embed(rq_cpu_op *op);
void rq_cpu_mix(rq_cpu_op *op, const rq_mix_args *args);
void rq_cpu_multiply(rq_cpu_op *op, const rq_multiply_args *args);
void rq_cpu_store(rq_cpu_op *op, const rq_store_args *args);
void rq_cpu_store_index(rq_cpu_op *op, const rq_store_index_args *args);
void rq_cpu_select(rq_cpu_op *op, const rq_select_args *args);
void rq_cpu_attend(rq_cpu_op *op, const rq_attend_args *args);
void rq_cpu_route(rq_cpu_op *op, const rq_route_args *args);
void rq_cpu_sum_experts(rq_cpu_op *op);
void rq_cpu_look_up(rq_cpu_op *op, const rq_look_up_args *args);
void rq_cpu_recall(rq_cpu_op *op, const rq_recall_args *args);
void rq_cpu_tap(rq_cpu_op *op, const rq_tap_args *args);
void rq_cpu_join(rq_cpu_op *op, const rq_join_args *args);
void rq_cpu_remember(rq_cpu_op *op, const rq_remember_args *args);
void rq_cpu_guess(rq_cpu_op *op, rq_guess *out, const rq_guess_args *args, const rq_draw *draws);

/* A row's streams, weighted by its `pre` controls: the next sublayer's input before its norm. */
void rq_cpu_blend(const rq_cpu_op *op, float *out, size_t row);
/* The window row of the token at `position`, which is not after the span of row `row`. */
const uint8_t *rq_window_row(const rq_cpu_op *op, size_t row, int position);
/* Moves the batch's tokens into the layer's rings, over tokens that only the batch still needed. */
void rq_update_tails(rq_cpu_op *op);

/* Measures, then after rq_arena_reserve() hands out, all of `cpu->scratch`. */
void rq_cpu_take_scratch(rq_cpu *cpu);
void rq_cpu_close(rq_cpu *cpu);

extern const rq_backend_ops rq_cpu_operations;

#endif
