/* The way into a drafter from the model. */
#include "backend/vulkan/state.h"

static void tap_mean(rq_vk *vk, int slot)
{
    const int width = vk->shape.width;
    const rq_vk_mean mean = {rq_vk_activation(vk, RQ_ACT_STREAMS),
                             vk->scratch.features + sizeof(float) * slot * width, width,
                             vk->network->draft.tap_count * width};
    RQ_VK_RUN(vk, mean, RQ_VK_ROW_THREADS, rq_vk_width_grid(vk), mean);
}

void rq_vk_run_tap(rq_vk *vk, const rq_tap_args *args)
{
    rq_vk_normalise norm = {rq_vk_activation(vk, RQ_ACT_STREAMS),
                            rq_vk_values(vk, args->plan, args->norm), vk->scratch.token_features,
                            .width = vk->shape.width, .from_width = RQ_STREAMS * vk->shape.width};
    if (args->source == RQ_TAP_MEAN) {
        tap_mean(vk, args->slot);
    } else if (args->source == RQ_TAP_FIRST) {
        rq_vk_add_norm(vk, norm, 1);
    } else {
        norm.to = vk->scratch.features;
        norm.places = vk->scratch.places;
        norm.states = (int)vk->layout[args->plan->layer].states;
        rq_vk_add_norm(vk, norm, RQ_STREAMS);
        rq_vk_end_stage(vk);
        rq_vk_add_keep(vk, norm.from, norm.states, RQ_STATE_SLOTS, sizeof(float) * norm.from_width);
    }
    rq_vk_end_stage(vk);
}

void rq_vk_run_join(rq_vk *vk, const rq_join_args *args)
{
    const int width = vk->shape.width, rows = vk->batch.rows;
    const rq_vk_address output = rq_vk_activation(vk, RQ_ACT_OUTPUT);
    const rq_vk_weight *state = rq_vk_weight_of(vk, args->plan, args->state);
    if (args->token == RQ_W_NONE) {
        rq_vk_add_product(vk, output, width, state, vk->scratch.features, rows);
        rq_vk_end_stage(vk);
        rq_vk_add_norm(vk,
                       (rq_vk_normalise){output, rq_vk_values(vk, args->plan, args->norm),
                                         rq_vk_activation(vk, RQ_ACT_MEMO), .width = width,
                                         .from_width = width},
                       1);
    } else {
        rq_vk_add_product(vk, output, width, rq_vk_weight_of(vk, args->plan, args->token),
                          vk->scratch.token_features, rows);
        rq_vk_add_product(vk, rq_vk_activation(vk, RQ_ACT_STREAMS), width, state,
                          vk->scratch.features, RQ_STREAMS * rows);
        rq_vk_end_stage(vk);
        rq_vk_add_spread(vk, output, true);
    }
    rq_vk_end_stage(vk);
}
