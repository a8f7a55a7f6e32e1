#include "backend/operations.h"

int rq_activation_width(const rq_shape *shape, const rq_layer_plan *plan, rq_activation which)
{
    const int used = rq_experts_used_of(shape, plan);
    const int pool_parts = rq_pooled_tokens(plan) > 1 ? 2 : 1; /* a token alone needs no gates */
    const int widths[RQ_ACT_COUNT] = {
        [RQ_ACT_STREAMS] = RQ_STREAMS * shape->width,
        [RQ_ACT_CONTROLS] = RQ_CONTROLS,
        [RQ_ACT_INPUT] = shape->width,
        [RQ_ACT_RAW_LATENT] = shape->q_rank,
        [RQ_ACT_RAW_KV] = RQ_HEAD_DIM,
        [RQ_ACT_POOL] =
            rq_compresses(plan) ? pool_parts * rq_compressor_span(plan, RQ_HEAD_DIM) : 0,
        [RQ_ACT_INDEX_POOL] =
            rq_pools_index_rows(plan) ? 2 * rq_compressor_span(plan, RQ_INDEX_DIM) : 0,
        [RQ_ACT_INDEX_WEIGHTS] = rq_selects(plan) ? shape->index_heads : 0,
        [RQ_ACT_LATENT] = shape->q_rank,
        [RQ_ACT_QUERIES] = shape->heads * RQ_HEAD_DIM,
        [RQ_ACT_INDEX_QUERIES] = rq_selects(plan) ? shape->index_heads * RQ_INDEX_DIM : 0,
        [RQ_ACT_SELECTION] = plan->top_k,
        [RQ_ACT_HEADS] = shape->heads * RQ_HEAD_DIM,
        [RQ_ACT_GROUPS] = shape->groups * shape->group_rank,
        [RQ_ACT_ROUTER] = rq_experts_of(shape, plan),
        [RQ_ACT_SHARED_HIDDEN] = shape->expert_width,
        [RQ_ACT_PICKS] = used,
        [RQ_ACT_PICK_WEIGHTS] = used,
        [RQ_ACT_HIDDEN] = used * shape->expert_width,
        [RQ_ACT_EXPERT_OUTPUTS] = used * shape->width,
        [RQ_ACT_OUTPUT] = shape->width,
        [RQ_ACT_MEMO] = shape->width,
        [RQ_ACT_POOLED] = plan->projects_index_rows ? RQ_HEAD_DIM : 0,
        [RQ_ACT_RAW_INDEX_ROW] = plan->projects_index_rows ? RQ_INDEX_DIM : 0,
        [RQ_ACT_CANDIDATES] = plan->candidate_blocks,
        [RQ_ACT_NGRAMS] = plan->engram.rows ? rq_engram_lookups(shape) * RQ_ENGRAM_DIM : 0,
        [RQ_ACT_ENGRAM] = plan->engram.rows ? (RQ_STREAMS + 1) * shape->width : 0,
    };
    return widths[which];
}

int rq_widest_activation(const rq_network *network, rq_activation which)
{
    if (which == RQ_ACT_MEMO && !network->draft.stages)
        return 0;
    int widest = 0;
    for (int i = 0; i < rq_layers_and_stages(network); i++)
        widest = RQ_MAX(widest,
                        rq_activation_width(&network->shape, rq_plan_of_layer(network, i), which));
    return widest;
}

rq_activation rq_site_activation(rq_site site)
{
    static const rq_activation activations[RQ_SITE_COUNT] = {
        [RQ_SITE_ATTENTION_STATE] = RQ_ACT_STREAMS, [RQ_SITE_ATTENTION_INPUT] = RQ_ACT_INPUT,
        [RQ_SITE_LATENT] = RQ_ACT_LATENT,           [RQ_SITE_HEADS] = RQ_ACT_HEADS,
        [RQ_SITE_GROUPS] = RQ_ACT_GROUPS,           [RQ_SITE_EXPERT_STATE] = RQ_ACT_STREAMS,
        [RQ_SITE_EXPERT_INPUT] = RQ_ACT_INPUT,      [RQ_SITE_SHARED_HIDDEN] = RQ_ACT_SHARED_HIDDEN,
        [RQ_SITE_HIDDEN] = RQ_ACT_HIDDEN,           [RQ_SITE_HEAD_INPUT] = RQ_ACT_INPUT,
        [RQ_SITE_LAYER_OUTPUT] = RQ_ACT_STREAMS,    [RQ_SITE_NGRAMS] = RQ_ACT_NGRAMS,
        [RQ_SITE_POOLED] = RQ_ACT_POOLED,
    };
    return activations[site];
}
