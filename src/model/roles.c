#include "model/roles.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define TOP(member, r, c) offsetof(rq_network, member), RQ_DIM_##r, RQ_DIM_##c
#define LAYER(member, r, c) offsetof(rq_layer, member), RQ_DIM_##r, RQ_DIM_##c
#define EXPERT(member, r, c) offsetof(rq_expert, member), RQ_DIM_##r, RQ_DIM_##c

static const rq_weight_role input_roles[] = {
    {"token_embd.weight", "embed.weight", TOP(embedding, VOCAB, WIDTH), RQ_BF16, RQ_ALWAYS},
};

// clang-format off
static const rq_weight_role layer_roles[] = {
    {"hc_attn_fn.weight", "hc_attn_fn", LAYER(attention_mixer.fn, CONTROLS, STATE), RQ_F32, RQ_ALWAYS},
    {"hc_attn_base.weight", "hc_attn_base", LAYER(attention_mixer.base, ONE, CONTROLS), RQ_F32, RQ_ALWAYS},
    {"hc_attn_scale.weight", "hc_attn_scale", LAYER(attention_mixer.scale, ONE, THREE), RQ_F32, RQ_ALWAYS},
    {"attn_norm.weight", "attn_norm.weight", LAYER(attention_mixer.norm, ONE, WIDTH), RQ_BF16, RQ_ALWAYS},
    {"attn_q_a.weight", "attn.wq_a.weight", LAYER(q_a, Q_RANK, WIDTH), RQ_FP8, RQ_ALWAYS},
    {"attn_q_a_norm.weight", "attn.q_norm.weight", LAYER(q_norm, ONE, Q_RANK), RQ_BF16, RQ_ALWAYS},
    {"attn_q_b.weight", "attn.wq_b.weight", LAYER(q_b, QUERIES, Q_RANK), RQ_FP8, RQ_ALWAYS},
    {"attn_kv.weight", "attn.wkv.weight", LAYER(kv, HEAD, WIDTH), RQ_FP8, RQ_ALWAYS},
    {"attn_kv_a_norm.weight", "attn.kv_norm.weight", LAYER(kv_norm, ONE, HEAD), RQ_BF16, RQ_ALWAYS},
    {"attn_sinks.weight", "attn.attn_sink", LAYER(sinks, ONE, HEADS), RQ_F32, RQ_ALWAYS},

    {"attn_compressor_kv.weight", "attn.compressor.wkv.weight",
     LAYER(compressor.value, SPAN, WIDTH), RQ_BF16, RQ_IF_COMPRESSED},
    {"attn_compressor_gate.weight", "attn.compressor.wgate.weight",
     LAYER(compressor.gate, SPAN, WIDTH), RQ_BF16, RQ_IF_COMPRESSED},
    {"attn_compressor_ape.weight", "attn.compressor.ape",
     LAYER(compressor.ape, RATIO, SPAN), RQ_F32, RQ_IF_COMPRESSED},
    {"attn_compressor_norm.weight", "attn.compressor.norm.weight",
     LAYER(compressor.norm, ONE, HEAD), RQ_BF16, RQ_IF_COMPRESSED},

    {"indexer_compressor_kv.weight", "attn.indexer.compressor.wkv.weight",
     LAYER(index_compressor.value, INDEX_SPAN, WIDTH), RQ_BF16, RQ_IF_INDEXED},
    {"indexer_compressor_gate.weight", "attn.indexer.compressor.wgate.weight",
     LAYER(index_compressor.gate, INDEX_SPAN, WIDTH), RQ_BF16, RQ_IF_INDEXED},
    {"indexer_compressor_ape.weight", "attn.indexer.compressor.ape",
     LAYER(index_compressor.ape, RATIO, INDEX_SPAN), RQ_F32, RQ_IF_INDEXED},
    {"indexer_compressor_norm.weight", "attn.indexer.compressor.norm.weight",
     LAYER(index_compressor.norm, ONE, INDEX), RQ_BF16, RQ_IF_INDEXED},
    {"indexer.attn_q_b.weight", "attn.indexer.wq_b.weight",
     LAYER(index_q, INDEX_QUERIES, Q_RANK), RQ_FP8, RQ_IF_INDEXED},
    {"indexer.proj.weight", "attn.indexer.weights_proj.weight",
     LAYER(index_weights, INDEX_HEADS, WIDTH), RQ_BF16, RQ_IF_INDEXED},

    {"attn_output_a.weight", "attn.wo_a.weight", LAYER(out_a, GROUP_OUTPUTS, GROUP_INPUT), RQ_FP8, RQ_ALWAYS},
    {"attn_output_b.weight", "attn.wo_b.weight", LAYER(out_b, WIDTH, GROUP_OUTPUTS), RQ_FP8, RQ_ALWAYS},

    {"hc_ffn_fn.weight", "hc_ffn_fn", LAYER(expert_mixer.fn, CONTROLS, STATE), RQ_F32, RQ_ALWAYS},
    {"hc_ffn_base.weight", "hc_ffn_base", LAYER(expert_mixer.base, ONE, CONTROLS), RQ_F32, RQ_ALWAYS},
    {"hc_ffn_scale.weight", "hc_ffn_scale", LAYER(expert_mixer.scale, ONE, THREE), RQ_F32, RQ_ALWAYS},
    {"ffn_norm.weight", "ffn_norm.weight", LAYER(expert_mixer.norm, ONE, WIDTH), RQ_BF16, RQ_ALWAYS},
    {"ffn_gate_inp.weight", "ffn.gate.weight", LAYER(router, EXPERTS, WIDTH), RQ_BF16, RQ_ALWAYS},
    {"exp_probs_b.bias", "ffn.gate.bias", LAYER(router_bias, ONE, EXPERTS), RQ_F32, RQ_IF_SCORED},
    {"ffn_gate_tid2eid.weight", "ffn.gate.tid2eid",
     LAYER(token_routes, VOCAB, EXPERTS_USED), RQ_I64, RQ_IF_HASHED},

    {"ffn_gate_shexp.weight", "ffn.shared_experts.w1.weight",
     LAYER(shared.gate, EXPERT_WIDTH, WIDTH), RQ_FP8, RQ_ALWAYS},
    {"ffn_up_shexp.weight", "ffn.shared_experts.w3.weight",
     LAYER(shared.up, EXPERT_WIDTH, WIDTH), RQ_FP8, RQ_ALWAYS},
    {"ffn_down_shexp.weight", "ffn.shared_experts.w2.weight",
     LAYER(shared.down, WIDTH, EXPERT_WIDTH), RQ_FP8, RQ_ALWAYS},
    {"ffn_gate_exps.weight", "w1.weight", EXPERT(gate, EXPERT_WIDTH, WIDTH), RQ_FP4, RQ_PER_EXPERT},
    {"ffn_up_exps.weight", "w3.weight", EXPERT(up, EXPERT_WIDTH, WIDTH), RQ_FP4, RQ_PER_EXPERT},
    {"ffn_down_exps.weight", "w2.weight", EXPERT(down, WIDTH, EXPERT_WIDTH), RQ_FP4, RQ_PER_EXPERT},
};

static const rq_weight_role output_roles[] = {
    {"output_hc_fn.weight", "hc_head_fn", TOP(head_mixer.fn, STREAMS, STATE), RQ_F32, RQ_ALWAYS},
    {"output_hc_base.weight", "hc_head_base", TOP(head_mixer.base, ONE, STREAMS), RQ_F32, RQ_ALWAYS},
    {"output_hc_scale.weight", "hc_head_scale", TOP(head_mixer.scale, ONE, ONE), RQ_F32, RQ_ALWAYS},
    {"output_norm.weight", "norm.weight", TOP(head_mixer.norm, ONE, WIDTH), RQ_BF16, RQ_ALWAYS},
    {"output.weight", "head.weight", TOP(head, VOCAB, WIDTH), RQ_BF16, RQ_ALWAYS},
};
// clang-format on

static rq_tensor sized(const rq_weight_role *role, const rq_shape *shape, int ratio)
{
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
        [RQ_DIM_RATIO] = ratio,
        [RQ_DIM_SPAN] = rq_compressor_span(ratio, RQ_HEAD_DIM),
        [RQ_DIM_INDEX] = RQ_INDEX_DIM,
        [RQ_DIM_INDEX_SPAN] = rq_compressor_span(ratio, RQ_INDEX_DIM),
        [RQ_DIM_INDEX_HEADS] = shape->index_heads,
        [RQ_DIM_INDEX_QUERIES] = RQ_INDEX_DIM * shape->index_heads,
        [RQ_DIM_EXPERTS] = shape->experts,
        [RQ_DIM_EXPERTS_USED] = shape->experts_used,
        [RQ_DIM_EXPERT_WIDTH] = shape->expert_width,
    };
    return (rq_tensor){.rows = sizes[role->rows], .cols = sizes[role->cols]};
}

static bool is_present(rq_presence presence, int ratio, bool hashed)
{
    switch (presence) {
    case RQ_IF_COMPRESSED:
        return ratio != 0;
    case RQ_IF_INDEXED:
        return ratio == RQ_RATIO_INDEXED;
    case RQ_IF_HASHED:
        return hashed;
    case RQ_IF_SCORED:
        return !hashed;
    default:
        return true;
    }
}

rq_status rq_weights_add(rq_weights *weights, const rq_weight_role *role, rq_tensor *tensor,
                         int count, const rq_prefix *prefix, rq_error *err)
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
    snprintf(weight->name, sizeof weight->name, "%.16s%s", prefix->gguf, role->gguf);
    snprintf(weight->official_prefix, sizeof weight->official_prefix, "%s", prefix->official);
    for (int i = 1; i < count; i++)
        *rq_weight_matrix(weight, i) = *tensor;
    return RQ_OK;
}

static float clamp_limit(float stated)
{
    return stated > 0 ? stated : INFINITY;
}

rq_status rq_layer_lay_out(rq_layer *layer, rq_weights *weights, const rq_config *config, int index,
                           const rq_prefix *prefix, rq_error *err)
{
    *layer = (rq_layer){
        .ratio = config->ratios[index],
        .swiglu_limit = clamp_limit(config->swiglu_limits[index]),
        .shared_swiglu_limit = clamp_limit(config->shared_swiglu_limits[index]),
        .experts = calloc((size_t)config->shape.experts, sizeof(rq_expert)),
    };
    if (!layer->experts)
        return rq_fail_memory(err);
    rq_config_rope_rates(layer->rope_rates, config, layer->ratio);
    for (const rq_weight_role *role = layer_roles; role < layer_roles + RQ_COUNT(layer_roles);
         role++) {
        if (!is_present(role->presence, layer->ratio, index < config->hash_layers))
            continue;
        const bool routed = role->presence == RQ_PER_EXPERT;
        char *holder = routed ? (char *)layer->experts : (char *)layer;
        rq_tensor *tensor = (rq_tensor *)(holder + role->offset);
        *tensor = sized(role, &config->shape, layer->ratio);
        RQ_TRY(
            rq_weights_add(weights, role, tensor, routed ? config->shape.experts : 1, prefix, err));
    }
    return RQ_OK;
}

static rq_status lay_out_ends(rq_network *network, rq_weights *weights, const rq_weight_role *roles,
                              size_t count, rq_error *err)
{
    for (const rq_weight_role *role = roles; role < roles + count; role++) {
        rq_tensor *tensor = (rq_tensor *)((char *)network + role->offset);
        *tensor = sized(role, &network->shape, 0);
        RQ_TRY(rq_weights_add(weights, role, tensor, 1, &(rq_prefix){.layer = -1}, err));
    }
    return RQ_OK;
}

rq_status rq_network_lay_out(rq_network *out, rq_weights *weights, const rq_config *config,
                             rq_error *err)
{
    *out = (rq_network){.shape = config->shape,
                        .layers = calloc((size_t)config->layers, sizeof(rq_layer))};
    if (!out->layers)
        return rq_fail_memory(err);
    out->layer_count = config->layers;
    RQ_TRY(lay_out_ends(out, weights, input_roles, RQ_COUNT(input_roles), err));
    for (int i = 0; i < config->layers; i++) {
        rq_prefix prefix = {.layer = i};
        snprintf(prefix.gguf, sizeof prefix.gguf, "blk.%d.", i);
        snprintf(prefix.official, sizeof prefix.official, "layers.%d.", i);
        RQ_TRY(rq_layer_lay_out(&out->layers[i], weights, config, i, &prefix, err));
    }
    return lay_out_ends(out, weights, output_roles, RQ_COUNT(output_roles), err);
}

void rq_network_free(rq_network *network)
{
    for (int i = 0; i < network->layer_count; i++)
        free(network->layers[i].experts);
    free(network->layers);
    *network = (rq_network){0};
}

rq_tensor *rq_weight_matrix(const rq_weight *weight, int index)
{
    return (rq_tensor *)((char *)weight->tensor + index * sizeof(rq_expert));
}

void rq_weight_official_name(char out[RQ_MAX_NAME], const rq_weight *weight, int index)
{
    if (weight->role->presence == RQ_PER_EXPERT)
        snprintf(out, RQ_MAX_NAME, "%sffn.experts.%d.%s", weight->official_prefix, index,
                 weight->role->official);
    else
        snprintf(out, RQ_MAX_NAME, "%s%s", weight->official_prefix, weight->role->official);
}
