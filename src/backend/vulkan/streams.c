/* The four residual streams: the embedding, the hyper-connections, and Engram. */
#include "backend/vulkan/state.h"

void rq_vk_add_spread(rq_vk *vk, rq_vk_address from, bool adds)
{
    const rq_vk_spread spread = {from, rq_vk_activation(vk, RQ_ACT_STREAMS), vk->shape.width, adds};
    RQ_VK_RUN(vk, spread, RQ_VK_ROW_THREADS, rq_vk_width_grid(vk), spread);
}

void rq_vk_add_norm(rq_vk *vk, rq_vk_normalise args, int parts)
{
    args.eps = vk->shape.norm_eps;
    RQ_VK_RUN(vk, normalise, rq_vk_threads_for(vk, args.width, 8),
              ((rq_vk_grid){parts, vk->batch.rows, 1}), args);
}

void rq_vk_run_embed(rq_vk *vk)
{
    rq_vk_add_spread(vk, vk->scratch.embedded, false);
    rq_vk_end_stage(vk);
}

static void add_sinkhorn(rq_vk *vk)
{
    const rq_vk_sinkhorn sinkhorn = {rq_vk_activation(vk, RQ_ACT_CONTROLS), vk->scratch.stirring,
                                     vk->batch.rows, vk->shape.sinkhorn_iterations,
                                     vk->shape.mix_eps};
    const rq_vk_grid grid = {RQ_CEIL_DIV(sinkhorn.rows, RQ_VK_ROW_THREADS), 1, 1};
    RQ_VK_RUN(vk, sinkhorn, RQ_VK_ROW_THREADS, grid, sinkhorn);
    vk->has_stirring = true;
}

/* All that comes before the blend. Decode pays for each stage, so it has one. */
static void prepare_blend_at_once(rq_vk *vk, rq_vk_write_back back, const rq_vk_weight *fn,
                                  int parts)
{
    const rq_vk_mix mix = {vk->held_sum, back, fn->at, vk->books, vk->scratch.mixer_products,
                           fn->rows};
    const rq_vk_kernel kernel = {&rq_vk_mix_shader, RQ_VK_THREADS, {fn->type, RQ_VK_NO_TYPE}};
    rq_vk_dispatch(&vk->queue, kernel, (rq_vk_grid){parts, vk->batch.rows, 1}, &mix, sizeof mix);
    rq_vk_end_stage(vk);
    vk->held_sum.outputs = 0;
}

static void prepare_blend(rq_vk *vk, rq_vk_write_back back, const rq_vk_weight *fn)
{
    rq_vk_run_held(vk);
    if (back.from) {
        RQ_VK_RUN(vk, write_back, RQ_VK_ROW_THREADS, rq_vk_width_grid(vk), back);
        rq_vk_end_stage(vk);
    }
    if (fn->rows) {
        rq_vk_add_product(vk, vk->scratch.mixer_products, RQ_CONTROLS, fn, back.streams,
                          vk->batch.rows);
        rq_vk_end_stage(vk);
    }
}

void rq_vk_run_mix(rq_vk *vk, const rq_mix_args *args)
{
    const rq_shape *shape = &vk->shape;
    if (args->write_back && !vk->has_stirring) {
        add_sinkhorn(vk);
        rq_vk_end_stage(vk);
    }
    const rq_vk_write_back back = {rq_vk_activation(vk, RQ_ACT_STREAMS), vk->scratch.stirring,
                                   args->write_back ? rq_vk_activation(vk, RQ_ACT_OUTPUT) : 0,
                                   shape->width};
    const rq_vk_weight *fn = rq_vk_weight_of(vk, args->plan, args->mixer.fn);
    const int parts = vk->decoding && fn->rows ? shape->width / RQ_VK_MIX_COLUMNS : 0;
    if (parts)
        prepare_blend_at_once(vk, back, fn, parts);
    else
        prepare_blend(vk, back, fn);
    if (args->mixer.norm == RQ_W_NONE)
        return;

    const rq_vk_blend blend = {
        .streams = back.streams,
        .controls = rq_vk_activation(vk, RQ_ACT_CONTROLS),
        .products = fn->rows ? vk->scratch.mixer_products : 0,
        .base = rq_vk_values(vk, args->plan, args->mixer.base),
        .scale = rq_vk_values(vk, args->plan, args->mixer.scale),
        .norm = rq_vk_values(vk, args->plan, args->mixer.norm),
        .to = rq_vk_activation(vk, args->to),
        .parts = parts,
        .width = shape->width,
        .control_count = fn->rows,
        .blend = args->blend,
        .norm_eps = shape->norm_eps,
        .mix_eps = shape->mix_eps,
    };
    const int threads = rq_vk_threads_for(vk, shape->width, 8);
    const rq_vk_kernel kernel = {
        &rq_vk_blend_shader, threads, {RQ_CEIL_DIV(shape->width, 8 * threads)}};
    rq_vk_dispatch(&vk->queue, kernel, rq_vk_row_grid(vk), &blend, sizeof blend);
    rq_vk_end_stage(vk);
    vk->has_stirring = false;
    if (fn->rows == RQ_CONTROLS) /* it runs beside the sublayer's first stage */
        add_sinkhorn(vk);
}

void rq_vk_run_look_up(rq_vk *vk, const rq_look_up_args *args)
{
    const rq_vk_address to = rq_vk_activation(vk, RQ_ACT_NGRAMS);
    const size_t row_bytes =
        sizeof(float) * rq_activation_width(&vk->shape, args->plan, RQ_ACT_NGRAMS);
    if (vk->recording_key)
        rq_vk_copy(&vk->queue, to, vk->layers[args->plan->layer].ngrams,
                   vk->batch.rows * row_bytes);
    else
        rq_vk_send_ngrams(vk, to, args->plan);
}

void rq_vk_run_recall(rq_vk *vk, const rq_recall_args *args)
{
    const rq_vk_recall recall = {rq_vk_activation(vk, RQ_ACT_STREAMS),
                                 rq_vk_activation(vk, RQ_ACT_ENGRAM),
                                 rq_vk_values(vk, args->plan, args->stream_norm),
                                 rq_vk_values(vk, args->plan, args->key_norm),
                                 vk->shape.width,
                                 vk->shape.norm_eps};
    RQ_VK_RUN(vk, recall, rq_vk_threads_for(vk, recall.width, 8),
              ((rq_vk_grid){RQ_STREAMS, vk->batch.rows, 1}), recall);
    rq_vk_end_stage(vk);
}
