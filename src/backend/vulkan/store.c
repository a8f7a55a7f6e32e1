/* From a token to what the cache keeps of it. A token of the current batch is read from the
 * activations and an earlier one from the tail, so the tails are written last. */
#include "backend/vulkan/state.h"

static void add_rows(rq_vk *vk, const rq_layer_plan *plan, int format, rq_vk_store store)
{
    store.layer = rq_vk_layer_of(vk, plan);
    store.hadamard = plan->hadamard;
    store.eps = vk->shape.norm_eps;
    const rq_vk_kernel kernel = {&rq_vk_store_shader, RQ_VK_ROW_THREADS, {format}};
    rq_vk_dispatch(&vk->queue, kernel, rq_vk_row_grid(vk), &store, sizeof store);
}

static void add_window_rows(rq_vk *vk, const rq_layer_plan *plan, rq_weight_role norm)
{
    vk->layers[plan->layer].row_factor = rq_vk_weight_of(vk, plan, norm)->factor;
    add_rows(vk, plan, vk->layout[plan->layer].format,
             (rq_vk_store){.from = rq_vk_activation(vk, RQ_ACT_RAW_KV),
                           .norm = rq_vk_values(vk, plan, norm),
                           .fresh = vk->scratch.fresh_rows,
                           .from_width = RQ_HEAD_DIM});
}

static rq_vk_store compression(const rq_vk *vk, const rq_layer_plan *plan, rq_activation pool,
                               rq_compressor weights, size_t open, size_t rows)
{
    return (rq_vk_store){.from = rq_vk_activation(vk, pool),
                         .ape = rq_vk_values(vk, plan, weights.ape),
                         .norm = rq_vk_values(vk, plan, weights.norm),
                         .pooled =
                             plan->projects_index_rows ? rq_vk_activation(vk, RQ_ACT_POOLED) : 0,
                         .from_width = rq_activation_width(&vk->shape, plan, pool),
                         .pooled_tokens = rq_pooled_tokens(plan),
                         .open = (int)open,
                         .open_slots = plan->open_slots,
                         .rows = (int)rows};
}

void rq_vk_add_keep(rq_vk *vk, rq_vk_address from, size_t ring, int slots, size_t slot_bytes)
{
    const rq_vk_keep keep = {vk->scratch.places, from, (int)ring, slots, (int)slot_bytes};
    RQ_VK_RUN(vk, keep, RQ_VK_ROW_THREADS, rq_vk_row_grid(vk), keep);
}

static void add_open_groups(rq_vk *vk, const rq_layer_plan *plan, rq_activation pool, size_t ring)
{
    const int width = rq_activation_width(&vk->shape, plan, pool);
    if (width && plan->open_slots)
        rq_vk_add_keep(vk, rq_vk_activation(vk, pool), ring, plan->open_slots,
                       sizeof(float) * width);
}

void rq_vk_add_tail_updates(rq_vk *vk, const rq_layer_plan *plan)
{
    const rq_layer_cache *at = &vk->layout[plan->layer];
    rq_vk_add_keep(vk, vk->scratch.fresh_rows, at->window, RQ_WINDOW_SLOTS,
                   rq_stored_row_bytes(at->format));
    add_open_groups(vk, plan, RQ_ACT_POOL, at->open);
    add_open_groups(vk, plan, RQ_ACT_INDEX_POOL, at->index_open);
}

void rq_vk_run_store(rq_vk *vk, const rq_store_args *args)
{
    const rq_layer_plan *plan = args->plan;
    const rq_layer_cache *at = &vk->layout[plan->layer];
    const rq_vk_normalise norm = {rq_vk_activation(vk, RQ_ACT_RAW_LATENT),
                                  rq_vk_values(vk, plan, args->latent_norm),
                                  rq_vk_activation(vk, RQ_ACT_LATENT), .width = vk->shape.q_rank,
                                  .from_width = vk->shape.q_rank};
    rq_vk_add_norm(vk, norm, 1);
    add_window_rows(vk, plan, args->window_norm);
    if (args->compressor.norm != RQ_W_NONE)
        add_rows(vk, plan, at->compressed_format,
                 compression(vk, plan, RQ_ACT_POOL, args->compressor, at->open, at->rows));
    if (args->index_compressor.norm != RQ_W_NONE)
        add_rows(vk, plan, RQ_VK_INDEX_ROW,
                 compression(vk, plan, RQ_ACT_INDEX_POOL, args->index_compressor, at->index_open,
                             at->index_rows));
    /* Decode pays for each stage. The products that come next need only LATENT, which they can
     * normalise for themselves, so they join this one. */
    if (vk->decoding && !args->updates_tails && !plan->projects_index_rows) {
        vk->running_norm = norm;
        return;
    }
    rq_vk_end_stage(vk);
    if (!args->updates_tails)
        return;
    rq_vk_add_tail_updates(vk, plan);
    rq_vk_end_stage(vk);
}

void rq_vk_run_store_index(rq_vk *vk, const rq_store_index_args *args)
{
    add_rows(vk, args->plan, RQ_VK_INDEX_ROW,
             (rq_vk_store){.from = rq_vk_activation(vk, RQ_ACT_RAW_INDEX_ROW),
                           .norm = rq_vk_values(vk, args->plan, args->norm),
                           .from_width = RQ_INDEX_DIM,
                           .rows = (int)vk->layout[args->plan->layer].index_rows});
    rq_vk_end_stage(vk);
}

void rq_vk_run_remember(rq_vk *vk, const rq_remember_args *args)
{
    add_window_rows(vk, args->plan, args->window_norm);
    rq_vk_end_stage(vk);
    rq_vk_add_tail_updates(vk, args->plan);
    rq_vk_end_stage(vk);
}
