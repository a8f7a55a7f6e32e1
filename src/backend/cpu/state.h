/* What the operations of the CPU back end share. */
#ifndef RQ_BACKEND_CPU_STATE_H
#define RQ_BACKEND_CPU_STATE_H

#include <stdatomic.h>

#include "backend/backend.h"
#include "backend/cpu/experts.h"

enum {
    RQ_SCORED_ROWS = 32, /* rows whose index scores are held at once */
    RQ_CPU_STAGES = 24,
};

/* The small tensors as floats, which spares every operation their types. */
typedef struct {
    const float *base, *scale, *norm;
} rq_mixer_floats;

typedef struct {
    const float *ape, *norm;
} rq_compressor_floats;

typedef struct {
    rq_mixer_floats attention_mixer, expert_mixer;
    rq_compressor_floats compressor, index_compressor;
    const float *q_norm, *kv_norm, *sinks, *router_bias;
} rq_layer_floats;

typedef struct {
    rq_mixer_floats head_mixer;
    const float *state_norm, *token_norm, *confidence;
    /* DSpark: [max_rows][taps][width]. MTP: [max_rows][4][width], then [max_rows][width]. */
    float *features;
    float *memo;         /* [max_rows][width] */
    float *markov_terms; /* [the spans of a batch][vocab] */
} rq_cpu_drafter;

/* Where a row of the batch belongs. */
typedef struct {
    const rq_span *span;
    int position;
    rq_window window;
} rq_place;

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
    bool experts_on_disk; /* they do not all fit in memory */

    rq_arena cache;
    rq_cache_sizes sizes;
    uint8_t *tails, *pages;

    rq_arena scratch; /* holds everything below */
    rq_layer_cache *layout;
    rq_layer_floats *floats;
    rq_mixer_floats head_floats;
    rq_worker *workers;
    void *activations[RQ_ACT_COUNT]; /* [max_rows][rq_activation_width()], as `get` shows them */
    rq_place *places;
    uint8_t *fresh_rows;           /* the batch's window rows, until they join the rings */
    rq_index_query *index_queries; /* [RQ_SCORED_ROWS][index_heads] */
    float *scores;                 /* [RQ_SCORED_ROWS][score_stride] */
    size_t score_stride;
    int32_t *group_rows; /* [groups][max_rows] row * groups + group */
    int32_t *zeros;      /* [max_rows] every row's pick among the one shared expert */
    rq_expert_scratch expert_scratch;
    float *expert_outputs; /* [max_rows][experts_used][width] */
    float *head_input, *logits;
    rq_cpu_drafter drafter;

    atomic_bool not_finite; /* see rq_cpu_expect_finite() */
    const int32_t *tokens;
    int rows;
    rq_stage_time stages[RQ_CPU_STAGES];
} rq_cpu;

/* One layer, for the rows of the current batch. */
typedef struct {
    rq_cpu *cpu;
    const rq_layer *weights;
    const rq_layer_floats *floats;
    const rq_layer_cache *cache;
} rq_step;

/* One row of an activation. */
static inline void *rq_step_row(const rq_step *step, rq_activation which, size_t row)
{
    const rq_cpu *cpu = step->cpu;
    return (float *)cpu->activations[which] +
           row * rq_activation_width(&cpu->shape, step->weights->ratio, which);
}

/* The product of `matrix` with every row of the batch, into activation `to` from column `col`. */
static inline rq_product rq_step_product(const rq_step *step, const rq_tensor *matrix,
                                         rq_activation to, int col)
{
    const rq_cpu *cpu = step->cpu;
    return (rq_product){.matrix = *matrix,
                        .out = (float *)cpu->activations[to] + col,
                        .out_width = rq_activation_width(&cpu->shape, step->weights->ratio, to),
                        .count = cpu->rows};
}

static inline void rq_step_multiply(const rq_step *step, rq_activation from,
                                    const rq_product *products, int count)
{
    rq_cpu *cpu = step->cpu;
    rq_multiply(&cpu->team, cpu->activations[from], cpu->rows, products, count);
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

static inline uint8_t *rq_compressed_row(const rq_step *step, const rq_span *span, int row)
{
    const int ratio = step->weights->ratio;
    const size_t slot = row % (RQ_PAGE_TOKENS / ratio);
    return rq_page_at(step->cpu, span, row * ratio) + step->cache->rows +
           slot * rq_row_bytes(step->cpu->options.exact);
}

/* How many compressed rows the token at `position` can see. */
static inline int rq_visible_rows(const rq_step *step, int position)
{
    return step->weights->ratio ? (position + 1) / step->weights->ratio : 0;
}

/* Whether it sees more than it may attend to, so that the indexer must choose. */
static inline bool rq_must_select(const rq_step *step, int position)
{
    return step->weights->ratio == RQ_RATIO_INDEXED &&
           rq_visible_rows(step, position) > step->cpu->shape.top_k;
}

/* One over the root mean square. */
static inline float rq_inverse_rms(const rq_cpu *cpu, const float *values, int count)
{
    const float mean = cpu->team.kernels.sum_squares(values, count) / (float)count;
    return 1 / sqrtf(mean + cpu->shape.norm_eps);
}

/* For values that go into a choice, which would pass over a NaN in silence. If one is not finite,
 * the calls that wait fail from then on. */
static inline void rq_cpu_expect_finite(rq_cpu *cpu, const float *values, int count)
{
    if (!isfinite(rq_largest_magnitude(values, count)))
        cpu->not_finite = true;
}

/* `out` may be `in`. */
void rq_cpu_normalise(const rq_cpu *cpu, float *out, const float *in, const float *weights,
                      int count);

/* The operations of backend.h. */
void rq_cpu_embed(rq_step *step);
void rq_cpu_mix(rq_step *step, rq_mix_site site, bool write_back);
void rq_cpu_project(rq_step *step);
void rq_cpu_store(rq_step *step);
void rq_cpu_query(rq_step *step);
void rq_cpu_select(rq_step *step);
void rq_cpu_attend(rq_step *step);
void rq_cpu_output_a(rq_step *step);
void rq_cpu_output_b(rq_step *step);
void rq_cpu_route(rq_step *step);
void rq_cpu_experts_up(rq_step *step);
void rq_cpu_experts_down(rq_step *step);
void rq_cpu_tap(rq_step *step, int index);
void rq_cpu_join(rq_step *step);
void rq_cpu_remember(rq_step *step);
void rq_cpu_guess(rq_step *step, rq_guess *out, const rq_draw *draws);

/* A row's streams, weighted by its `pre` controls: the next sublayer's input before its norm. */
void rq_cpu_blend(const rq_step *step, float *out, size_t row);
/* The window row of the token at `position`, which is not after the span of row `row`. */
const uint8_t *rq_window_row(const rq_step *step, size_t row, int position);
/* Moves the batch's tokens into the layer's rings, over tokens that only the batch still needed. */
void rq_update_tails(rq_step *step);

/* Measures, then after rq_arena_reserve() hands out, all of `cpu->scratch`. */
void rq_cpu_take_scratch(rq_cpu *cpu);
void rq_cpu_close(rq_cpu *cpu);

extern const rq_backend_ops rq_cpu_operations;

#endif
