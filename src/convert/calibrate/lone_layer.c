#include "convert/calibrate/lone_layer.h"

static const rq_activation CARRIED[] = {RQ_ACT_STREAMS, RQ_ACT_CONTROLS, RQ_ACT_POOL,
                                        RQ_ACT_SELECTION, RQ_ACT_CANDIDATES};

/* The layer whose weights in that role a lone layer has. */
static int lender(const rq_layer_plan *plan, rq_weight_role role)
{
    const rq_presence presence = rq_roles[role].presence;
    if (plan->top_k && presence == RQ_IF_SELECTING)
        return plan->selection_from;
    const bool compresses =
        presence == RQ_IF_COMPRESSING || presence == RQ_IF_POOLING || presence == RQ_IF_PROJECTED;
    return plan->ratio && compresses ? plan->cache_from : plan->layer;
}

rq_network rq_lone_layer(rq_layer *copy, const rq_network *network, int layer)
{
    const rq_layer_plan *plan = rq_plan_of_layer(network, layer);
    *copy = network->layers[layer];
    for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++)
        copy->weights[role] = network->layers[lender(plan, role)].weights[role];
    copy->plan.layer = 0;
    copy->plan.selection_from = plan->top_k ? 0 : RQ_NO_LAYER;
    if (plan->ratio) {
        copy->plan.cache_from = 0;
        copy->plan.projects_index_rows =
            rq_plan_of_layer(network, plan->cache_from)->projects_index_rows;
    }
    rq_network lone = *network;
    lone.layers = copy;
    lone.layer_count = 1;
    lone.draft = (rq_draft_network){0};
    return lone;
}

bool rq_is_source_of(const rq_layer_plan *plan, rq_activation which)
{
    if (which == RQ_ACT_CANDIDATES)
        return plan->picks_candidates;
    return which == RQ_ACT_POOL ? rq_compresses(plan) : rq_selects(plan);
}

static size_t carried_width(const rq_network *network, rq_activation which)
{
    const bool carried = which == RQ_ACT_STREAMS || network->architecture == RQ_ARCH_V41;
    return carried ? (size_t)rq_widest_activation(network, which) : 0;
}

size_t rq_carried_bytes(const rq_network *network, int tokens)
{
    size_t width = 0;
    for (size_t i = 0; i < RQ_COUNT(CARRIED); i++)
        width += carried_width(network, CARRIED[i]);
    return tokens * width * sizeof(float);
}

float *rq_carried_rows(const rq_carried *carried, const rq_layer_plan *lone, rq_activation which,
                       int token)
{
    float *rows = carried->values;
    for (size_t i = 0; i < RQ_COUNT(CARRIED) && CARRIED[i] != which; i++)
        rows += carried->tokens * carried_width(carried->network, CARRIED[i]);
    const size_t width = (size_t)rq_activation_width(&carried->network->shape, lone, which);
    return carried_width(carried->network, which) ? rows + token * width : NULL;
}
