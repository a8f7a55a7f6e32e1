#include "model/load/layout.h"

#include <stdio.h>
#include <stdlib.h>

#include "model/arch_v4.h"
#include "model/arch_v41.h"

static rq_tensor sized(rq_weight_role role, const rq_network *network, const rq_layer_plan *plan)
{
    const rq_shape *shape = &network->shape;
    const int sizes[RQ_DIM_COUNT] = {
        [RQ_DIM_ONE] = 1,
        [RQ_DIM_THREE] = 3,
        [RQ_DIM_STREAMS] = RQ_STREAMS,
        [RQ_DIM_CONTROLS] = RQ_CONTROLS,
        [RQ_DIM_VOCAB] = shape->vocab,
        [RQ_DIM_WIDTH] = shape->width,
        [RQ_DIM_STATE] = RQ_STREAMS * shape->width,
        [RQ_DIM_Q_RANK] = shape->q_rank,
        [RQ_DIM_HEAD] = RQ_HEAD_DIM,
        [RQ_DIM_HEADS] = shape->heads,
        [RQ_DIM_QUERIES] = RQ_HEAD_DIM * shape->heads,
        [RQ_DIM_GROUP_INPUT] = RQ_HEAD_DIM * shape->heads / shape->groups,
        [RQ_DIM_GROUP_OUTPUTS] = shape->groups * shape->group_rank,
        [RQ_DIM_RATIO] = plan->ratio,
        [RQ_DIM_SPAN] = rq_compressor_span(plan, RQ_HEAD_DIM),
        [RQ_DIM_INDEX] = RQ_INDEX_DIM,
        [RQ_DIM_INDEX_SPAN] = rq_compressor_span(plan, RQ_INDEX_DIM),
        [RQ_DIM_INDEX_HEADS] = shape->index_heads,
        [RQ_DIM_INDEX_QUERIES] = RQ_INDEX_DIM * shape->index_heads,
        [RQ_DIM_EXPERTS] = rq_experts_of(shape, plan),
        [RQ_DIM_EXPERTS_USED] = shape->experts_used,
        [RQ_DIM_EXPERT_WIDTH] = shape->expert_width,
        [RQ_DIM_TAPS] = network->draft.tap_count * shape->width,
        [RQ_DIM_MARKOV] = network->draft.markov_rank,
        [RQ_DIM_WIDTH_AND_MARKOV] = shape->width + network->draft.markov_rank,
        [RQ_DIM_ENGRAM_ROWS] = plan->engram.rows,
        [RQ_DIM_ENGRAM] = RQ_ENGRAM_DIM,
        [RQ_DIM_NGRAMS] = rq_engram_lookups(shape) * RQ_ENGRAM_DIM,
        [RQ_DIM_STATE_AND_WIDTH] = (RQ_STREAMS + 1) * shape->width,
    };
    return (rq_tensor){.rows = sizes[rq_roles[role].rows],
                       .cols = sizes[rq_roles[role].cols],
                       .scale_tile = network->architecture == RQ_ARCH_V41 ? RQ_V41_FP8_TILE : 0,
                       .row_scales = rq_roles[role].use == RQ_USE_ON_DISK};
}

static bool is_present(rq_weight_role role, const rq_network *network, const rq_layer_plan *plan)
{
    switch (rq_roles[role].presence) {
    case RQ_IF_COMPRESSING:
        return rq_compresses(plan);
    case RQ_IF_INDEXING:
        return rq_pools_index_rows(plan);
    case RQ_IF_SELECTING:
        return rq_selects(plan);
    case RQ_IF_HASHED:
        return plan->hashed;
    case RQ_IF_SCORED:
        return !plan->hashed;
    case RQ_IF_POOLING:
        return rq_compresses(plan) && rq_pooled_tokens(plan) > 1;
    case RQ_IF_OFFSET:
        return plan->offsets_gates;
    case RQ_IF_PROJECTED:
        return plan->projects_index_rows;
    case RQ_IF_ENGRAM:
        return plan->engram.rows > 0;
    case RQ_IF_IMAGES:
        return network->architecture == RQ_ARCH_V41 && plan->layer < network->layer_count;
    default:
        return true;
    }
}

rq_status rq_weights_add(rq_weights *weights, rq_weight_role role, rq_tensor *tensor, int count,
                         const rq_name_prefix *prefix, rq_error *err)
{
    enum { GROWTH = 256 };
    if (weights->count % GROWTH == 0) {
        rq_weight *items = realloc(weights->items, (weights->count + GROWTH) * sizeof *items);
        if (!items)
            return rq_fail_memory(err);
        weights->items = items;
    }
    rq_weight *weight = &weights->items[weights->count++];
    *weight = (rq_weight){.role = role, .layer = prefix->layer, .count = count, .tensor = tensor};
    snprintf(weight->name, sizeof weight->name, "%.16s%s", prefix->gguf, rq_roles[role].gguf);
    snprintf(weight->official_prefix, sizeof weight->official_prefix, "%s", prefix->official);
    for (int i = 1; i < count; i++)
        *rq_weight_matrix(weight, i) = *tensor;
    return RQ_OK;
}

rq_status rq_role_lay_out(rq_network *network, rq_weights *weights, int layer, rq_weight_role role,
                          const rq_name_prefix *prefix, rq_error *err)
{
    static const rq_layer_plan no_plan;
    rq_tensor *tensor = (rq_tensor *)rq_network_weight(network, layer, role, 0);
    *tensor = sized(role, network,
                    role < RQ_FIRST_MODEL_ROLE ? rq_plan_of_layer(network, layer) : &no_plan);
    return rq_weights_add(weights, role, tensor, rq_matrices_in_role(network, layer, role), prefix,
                          err);
}

rq_status rq_layer_lay_out(rq_network *network, rq_weights *weights, const rq_config *config,
                           int index, int layer, const rq_name_prefix *prefix, rq_error *err)
{
    rq_layer *l = &network->layers[layer];
    const bool v41 = config->architecture == RQ_ARCH_V41;
    *l = (rq_layer){.plan = (v41 ? rq_v41_plan_layer : rq_v4_plan_layer)(config, index, layer),
                    .experts = calloc((size_t)config->shape.experts, sizeof(rq_expert))};
    if (!l->experts)
        return rq_fail_memory(err);
    for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++)
        if (is_present(role, network, &l->plan) && rq_roles[role].use != RQ_USE_ON_DISK)
            RQ_TRY(rq_role_lay_out(network, weights, layer, role, prefix, err));
    return RQ_OK;
}

static rq_name_prefix layer_prefix(int layer)
{
    rq_name_prefix prefix = {.layer = layer};
    snprintf(prefix.gguf, sizeof prefix.gguf, "blk.%d.", layer);
    snprintf(prefix.official, sizeof prefix.official, "layers.%d.", layer);
    return prefix;
}

rq_status rq_network_lay_out(rq_network *out, rq_weights *weights, const rq_config *config,
                             rq_error *err)
{
    *out = (rq_network){.shape = config->shape,
                        .layers = calloc((size_t)config->layers, sizeof(rq_layer)),
                        .architecture = config->architecture};
    if (!out->layers)
        return rq_fail_memory(err);
    out->layer_count = config->layers;
    const rq_name_prefix outside = {.layer = RQ_NO_LAYER};
    RQ_TRY(rq_role_lay_out(out, weights, RQ_NO_LAYER, RQ_W_EMBEDDING, &outside, err));
    for (int i = 0; i < config->layers; i++) {
        const rq_name_prefix prefix = layer_prefix(i);
        RQ_TRY(rq_layer_lay_out(out, weights, config, i, i, &prefix, err));
    }
    const bool has_mixer = !out->layers[config->layers - 1].plan.blends_early;
    for (rq_weight_role role = has_mixer ? RQ_W_HEAD_MIX_FN : RQ_W_HEAD_NORM;
         role < RQ_FIRST_DRAFT_ROLE; role++)
        RQ_TRY(rq_role_lay_out(out, weights, RQ_NO_LAYER, role, &outside, err));
    for (int i = 0; i < config->layers; i++) {
        const rq_name_prefix prefix = layer_prefix(i);
        if (out->layers[i].plan.engram.rows)
            RQ_TRY(rq_role_lay_out(out, weights, i, RQ_W_ENGRAM_TABLE, &prefix, err));
    }
    return RQ_OK;
}

void rq_network_free(rq_network *network)
{
    for (int i = 0; i < network->layer_count; i++)
        free(network->layers[i].experts);
    free(network->layers);
    free(network->token_classes);
    *network = (rq_network){0};
}

rq_tensor *rq_weight_matrix(const rq_weight *weight, int index)
{
    return (rq_tensor *)((char *)weight->tensor + index * sizeof(rq_expert));
}

void rq_weight_official_name(char out[RQ_MAX_NAME], const rq_weight *weight, int index)
{
    if (rq_is_routed(weight->role))
        snprintf(out, RQ_MAX_NAME, "%sffn.experts.%d.%s", weight->official_prefix, index,
                 rq_roles[weight->role].official);
    else
        snprintf(out, RQ_MAX_NAME, "%s%s", weight->official_prefix,
                 rq_roles[weight->role].official);
}
