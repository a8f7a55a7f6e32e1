/* What the operations of the Vulkan back end share. docs/vulkan.md has the design. */
#ifndef RQ_BACKEND_VULKAN_STATE_H
#define RQ_BACKEND_VULKAN_STATE_H

#include "backend/engram/reader.h"
#include "backend/vulkan/runtime/stopwatch.h"
#include "backend/vulkan/shaders/interface.h"
#include "base/pool.h"

extern const rq_vk_shader rq_vk_attend_shader, rq_vk_blend_shader, rq_vk_confidence_shader,
    rq_vk_draw_shader, rq_vk_mix_shader, rq_vk_integer_matvec_shader, rq_vk_keep_shader,
    rq_vk_matmul_shader, rq_vk_matvec_shader, rq_vk_mean_shader, rq_vk_merge_shader,
    rq_vk_normalise_shader, rq_vk_queries_shader, rq_vk_recall_shader, rq_vk_route_shader,
    rq_vk_score_shader, rq_vk_sinkhorn_shader, rq_vk_sort_shader, rq_vk_spread_shader,
    rq_vk_store_shader, rq_vk_stream_shader, rq_vk_sum_shader, rq_vk_top_k_shader,
    rq_vk_write_back_shader;
/* These are empty in a build without RQ_VK_COOPERATIVE, where no GPU has a `matrix_side`. */
extern const rq_vk_shader rq_vk_block_attend_shader, rq_vk_block_matmul_shader,
    rq_vk_block_score_shader, rq_vk_narrow_shader, rq_vk_survey_shader;

/* The tensor in one role. Those that are RQ_USE_FLOATS are F32, and routes are I32. */
typedef struct {
    rq_vk_matrix at;
    int type; /* as the shaders know it */
    int rows, cols;
    size_t bytes; /* of one matrix */
    float factor; /* a power of two that brings its values near 1 */
} rq_vk_weight;

typedef struct {
    rq_vk_weight weights[RQ_W_COUNT]; /* those outside the layers too */
    rq_vk_address rates;
    float row_factor;     /* the same for its window's rows, from the norm that `store` names */
    rq_vk_address ngrams; /* Engram's rows for a recorded step, which are sent before it starts */
} rq_vk_layer_data;

/* Working memory on the device. `rows` is the most in a batch. */
typedef struct {
    rq_vk_address activations[RQ_ACT_COUNT]; /* [rows][rq_activation_width()] */
    rq_vk_address places, page_lists;
    rq_vk_address embedded;                /* [rows][width] */
    rq_vk_address mixer_products;          /* [rows][24], or in decode rq_vk_mix's terms */
    rq_vk_address stirring;                /* [rows][RQ_VK_STIRRING] */
    rq_vk_address fresh_rows;              /* the batch's window rows, until they join the rings */
    rq_vk_address rounded_queries, scores; /* of a wave of the indexer */
    size_t score_count;
    rq_vk_address parts; /* of a decode step's attention */
    rq_vk_address sorted_slots, tiles;
    rq_vk_address narrowed, units; /* one input of the products, as rq_vk_narrow leaves it */
    rq_vk_address features, token_features; /* a drafter's */
    rq_vk_address head_input, logits, markov_terms;
    rq_vk_address candidates; /* of draws: [RQ_MAX_LOGIT_ROWS][rq_vk_candidates_a_row()] */
    rq_vk_address guesses;    /* [RQ_DECODE_ROWS] rq_guess */
    rq_vk_address unheard;    /* in place of the alarm */
} rq_vk_scratch;

/* And on the host. */
typedef struct {
    float *ngrams;               /* [rows][the widest NGRAMS] */
    float *logits;               /* [RQ_MAX_LOGIT_ROWS][vocab] */
    float *draws;                /* [threads][2 vocab] */
    rq_vk_candidate *candidates; /* as on the device */
} rq_vk_host_scratch;

typedef struct {
    const rq_vk_weight *weights;
    rq_vk_product product;
} rq_vk_held_product;

typedef struct {
    rq_backend base;
    const rq_network *network;
    rq_shape shape;
    rq_backend_options options;
    rq_pool *pool;
    rq_engram_reader *engram;
    rq_error read_failure; /* until a call that waits reports it */

    rq_vk_gpu gpu;
    rq_vk_queue queue;
    rq_vk_stopwatch watch;
    rq_vk_arena arena; /* holds all that is on the device */
    rq_vk_address books;
    rq_vk_layer_data *layers;
    rq_layer_cache *layout;
    rq_cache_sizes sizes;
    rq_vk_address *tails, *pages;
    rq_vk_scratch scratch;
    rq_vk_host_scratch host;

    rq_batch batch;
    bool decoding;
    int recording_key; /* 0 if the step is not a recorded one */
    int last_position;
    rq_vk_address narrowed_from; /* within a stage, the input that is in `narrowed` */
    rq_vk_sum held_sum; /* of the experts, for the next `mix`; none if it has no `outputs` */
    rq_vk_held_product held_queries; /* for `select` to run; none if it has no `weights` */
    rq_vk_normalise running_norm;    /* in the stage in hand, whose products must not wait for it */
    bool has_stirring;               /* for the present CONTROLS */
    const rq_layer_plan *routed;     /* the layer that the picks are for */
} rq_vk;

static inline const rq_vk_weight *rq_vk_weight_of(const rq_vk *vk, const rq_layer_plan *plan,
                                                  rq_weight_role role)
{
    return &vk->layers[plan->layer].weights[role];
}

/* Of a vector or a table; 0 for RQ_W_NONE. */
static inline rq_vk_address rq_vk_values(const rq_vk *vk, const rq_layer_plan *plan,
                                         rq_weight_role role)
{
    return rq_vk_weight_of(vk, plan, role)->at.codes;
}

static inline rq_vk_address rq_vk_activation(const rq_vk *vk, rq_activation which)
{
    return vk->scratch.activations[which];
}

/* A drafter's guesses are checked, so its NaN only costs time. */
static inline rq_vk_address rq_vk_alarm_of(const rq_vk *vk, const rq_layer_plan *plan)
{
    return plan->layer < vk->network->layer_count ? rq_vk_alarm(&vk->queue) : vk->scratch.unheard;
}

/* A workgroup in which each thread has about `each` of so many values. */
static inline int rq_vk_threads_for(const rq_vk *vk, int values, int each)
{
    int threads = vk->gpu.lanes;
    while (threads < RQ_VK_THREADS && threads * each < values)
        threads *= 2;
    return threads;
}

/* The threads of a workgroup that uses the matrix units. */
static inline int rq_vk_matrix_threads(const rq_vk *vk)
{
    return RQ_VK_MATRIX_SUBGROUPS * vk->gpu.lanes;
}

/* Adds a shader, with no constants of its own, to the stage in hand. */
#define RQ_VK_RUN(vk, name, threads, grid, args)                                                   \
    rq_vk_dispatch(&(vk)->queue, (rq_vk_kernel){&rq_vk_##name##_shader, threads, {0}}, grid,       \
                   &(args), sizeof(args))

/* A thread for each eight values of the model's width, for each row of the batch. */
static inline rq_vk_grid rq_vk_width_grid(const rq_vk *vk)
{
    return (rq_vk_grid){RQ_CEIL_DIV(vk->shape.width, 8 * RQ_VK_ROW_THREADS), vk->batch.rows, 1};
}

static inline rq_vk_grid rq_vk_row_grid(const rq_vk *vk)
{
    return (rq_vk_grid){vk->batch.rows, 1, 1};
}

/* Drivers reset a GPU if one submission takes seconds, so in prefill each stage is one. */
static inline void rq_vk_end_stage(rq_vk *vk)
{
    rq_vk_barrier(&vk->queue);
    vk->narrowed_from = 0;
    vk->running_norm.to = 0;
    if (!vk->decoding)
        rq_vk_submit(&vk->queue);
}

/* The operations of backend.h. */
void rq_vk_run_embed(rq_vk *vk);
void rq_vk_run_mix(rq_vk *vk, const rq_mix_args *args);
void rq_vk_run_multiply(rq_vk *vk, const rq_multiply_args *args);
void rq_vk_run_store(rq_vk *vk, const rq_store_args *args);
void rq_vk_run_store_index(rq_vk *vk, const rq_store_index_args *args);
void rq_vk_run_select(rq_vk *vk, const rq_select_args *args);
void rq_vk_run_attend(rq_vk *vk, const rq_attend_args *args);
void rq_vk_run_route(rq_vk *vk, const rq_route_args *args);
void rq_vk_run_sum_experts(rq_vk *vk);
/* What decode holds back for a later operation, if something else needs it first. */
void rq_vk_run_held(rq_vk *vk);
void rq_vk_run_look_up(rq_vk *vk, const rq_look_up_args *args);
void rq_vk_run_recall(rq_vk *vk, const rq_recall_args *args);
void rq_vk_run_tap(rq_vk *vk, const rq_tap_args *args);
void rq_vk_run_join(rq_vk *vk, const rq_join_args *args);
void rq_vk_run_remember(rq_vk *vk, const rq_remember_args *args);
void rq_vk_run_head(rq_vk *vk, const int32_t *rows, int count);
/* The results of these two are complete after the next wait. */
void rq_vk_draw(rq_vk *vk, int32_t *tokens, const rq_draw *draws, int count);
void rq_vk_guess(rq_vk *vk, rq_guess *out, const rq_guess_args *args, const rq_draw *draws);
static inline int rq_vk_candidates_a_row(const rq_vk *vk)
{
    return RQ_CEIL_DIV(vk->shape.vocab, RQ_VK_THREADS);
}

/* Pieces of one operation that others use. Each adds to the stage in hand. */

/* to = weights from, for so many rows that each lie `to_width` and weights->cols apart. */
void rq_vk_add_product(rq_vk *vk, rq_vk_address to, int to_width, const rq_vk_weight *weights,
                       rq_vk_address from, int rows);
void rq_vk_add_held_queries(rq_vk *vk);
/* Each row of the batch has so many parts of `width` values, and `from` may have more. */
void rq_vk_add_norm(rq_vk *vk, rq_vk_normalise args, int parts);
/* Into the streams. */
void rq_vk_add_spread(rq_vk *vk, rq_vk_address from, bool adds);
/* The batch's rows at `from` join a ring of the tails. */
void rq_vk_add_keep(rq_vk *vk, rq_vk_address from, size_t ring, int slots, size_t slot_bytes);
void rq_vk_add_tail_updates(rq_vk *vk, const rq_layer_plan *plan);

static inline rq_vk_layer rq_vk_layer_of(const rq_vk *vk, const rq_layer_plan *plan)
{
    return (rq_vk_layer){vk->scratch.places, vk->layers[plan->layer].rates,
                         rq_vk_alarm_of(vk, plan), plan->ratio, plan->top_k};
}

/* What the host sends for a step: where its rows belong and their embeddings; and Engram's rows. */
void rq_vk_send_batch(rq_vk *vk);
void rq_vk_send_ngrams(rq_vk *vk, rq_vk_address to, const rq_layer_plan *plan);

enum { RQ_VK_WAVE_ROWS = 1024 }; /* the most whose index scores are held at once */

/* The tiles that rq_vk_sort lists for so many slots. */
static inline int rq_vk_tile_count(int slots, int experts)
{
    return slots / RQ_VK_TILE_TOKENS + experts;
}

/* Each measures, and after rq_vk_arena_allocate() hands out, its part of the arena. The first then
 * also loads the weights. */
void rq_vk_take_weights(rq_vk *vk);
void rq_vk_take_scratch(rq_vk *vk);
/* Whether cooperative matrices would round some of the loaded weights to zero. It waits. */
bool rq_vk_loses_weights(rq_vk *vk);
/* Fails if the shaders cannot read those weights. */
rq_status rq_vk_check_weights(const rq_network *network, rq_error *err);

void rq_vk_close(rq_vk *vk);

extern const rq_backend_ops rq_vk_operations;

#endif
