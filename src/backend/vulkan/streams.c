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

void rq_vk_run_mix(rq_vk *vk, const rq_mix_args *args)
{
    const rq_shape *shape = &vk->shape;
    const rq_vk_address streams = rq_vk_activation(vk, RQ_ACT_STREAMS);
    const rq_vk_address controls = rq_vk_activation(vk, RQ_ACT_CONTROLS);
    if (args->write_back) {
        const rq_vk_write_back back = {streams,
                                       controls,
                                       rq_vk_activation(vk, RQ_ACT_OUTPUT),
                                       shape->width,
                                       shape->sinkhorn_iterations,
                                       shape->mix_eps};
        RQ_VK_RUN(vk, write_back, RQ_VK_ROW_THREADS, rq_vk_width_grid(vk), back);
        rq_vk_end_stage(vk);
    }
    if (args->mixer.norm == RQ_W_NONE)
        return;

    const rq_vk_weight *fn = rq_vk_weight_of(vk, args->plan, args->mixer.fn);
    if (fn->rows) {
        rq_vk_add_product(vk, vk->scratch.mixer_products, RQ_CONTROLS, fn, streams, vk->batch.rows);
        rq_vk_end_stage(vk);
    }
    const rq_vk_blend blend = {
        .streams = streams,
        .controls = controls,
        .products = fn->rows ? vk->scratch.mixer_products : 0,
        .base = rq_vk_values(vk, args->plan, args->mixer.base),
        .scale = rq_vk_values(vk, args->plan, args->mixer.scale),
        .norm = rq_vk_values(vk, args->plan, args->mixer.norm),
        .to = rq_vk_activation(vk, args->to),
        .width = shape->width,
        .control_count = fn->rows,
        .blend = args->blend,
        .norm_eps = shape->norm_eps,
        .mix_eps = shape->mix_eps,
    };
    RQ_VK_RUN(vk, blend, rq_vk_threads_for(vk, shape->width, 8), rq_vk_row_grid(vk), blend);
    rq_vk_end_stage(vk);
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
