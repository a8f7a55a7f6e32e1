#include "model/load/settings.h"

#include "model/arch_v4.h"
#include "model/load/v41_keys.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define INTEGER(member, least, most)                                                               \
    .offset = offsetof(rq_config, member), .min = (least), .max = (most)
#define REAL(member, least, most) INTEGER(member, least, most), .kind = RQ_SETTING_REAL
#define WIDTH(member) INTEGER(member, RQ_WIDTH_STEP, MAX_WIDTH), .step = RQ_WIDTH_STEP
#define FIXED(value) .min = (value), .max = (value)

enum { MAX_WIDTH = 1 << 15, MAX_HEADS = 256, GROUP_RANK_STEP = 128, SQRT_SOFTPLUS = 4 };

const rq_setting rq_settings[] = {
    {"num_hidden_layers", "block_count", INTEGER(layers, 1, RQ_MAX_LAYERS)},
    {"num_hash_layers", "hash_layer_count", INTEGER(hash_layers, 0, RQ_MAX_LAYERS)},
    {"max_position_embeddings", "context_length", INTEGER(context, 1, INT32_MAX),
     .fallback = RQ_MAX_CONTEXT},
    {"vocab_size", "vocab_size", INTEGER(shape.vocab, 1, RQ_MAX_VOCABULARY)},
    {"hidden_size", "embedding_length", WIDTH(shape.width)},
    {"rms_norm_eps", "attention.layer_norm_rms_epsilon", REAL(shape.norm_eps, 1e-30, 1),
     .fallback = 1e-6},

    {"num_attention_heads", "attention.head_count", INTEGER(shape.heads, 1, MAX_HEADS)},
    {"num_key_value_heads", "attention.head_count_kv", FIXED(1)},
    {"head_dim", "attention.key_length", FIXED(RQ_HEAD_DIM)},
    {NULL, "attention.value_length", FIXED(RQ_HEAD_DIM)},
    {"q_lora_rank", "attention.q_lora_rank", WIDTH(shape.q_rank)},
    {"o_groups", "attention.output_group_count", INTEGER(shape.groups, 1, MAX_HEADS)},
    {"o_lora_rank", "attention.output_lora_rank",
     INTEGER(shape.group_rank, GROUP_RANK_STEP, MAX_WIDTH), .step = GROUP_RANK_STEP},
    {"sliding_window", "attention.sliding_window", FIXED(RQ_WINDOW)},
    {"compress_ratios", "attention.compress_ratios", INTEGER(ratios, 0, RQ_V4_DENSE_RATIO),
     .per_layer = true},
    {"index_n_heads", "attention.indexer.head_count",
     INTEGER(shape.index_heads, 1, RQ_MAX_INDEX_HEADS)},
    {"index_head_dim", "attention.indexer.key_length", FIXED(RQ_INDEX_DIM)},
    {"index_topk", "attention.indexer.top_k", INTEGER(shape.top_k, 1, RQ_MAX_TOP_K)},
    {"attention_bias", NULL, FIXED(false), .kind = RQ_SETTING_FLAG},
    {"tie_word_embeddings", NULL, FIXED(false), .kind = RQ_SETTING_FLAG},

    {"qk_rope_head_dim", "rope.dimension_count", FIXED(RQ_ROPE_DIM)},
    {"rope_theta", "rope.freq_base", REAL(rope_base, 2, 1e12)},
    {"compress_rope_theta", "attention.compress_rope_freq_base", REAL(compress_rope_base, 2, 1e12)},
    {"factor", "rope.scaling.factor", REAL(yarn_factor, 1, 1e6), .yarn = true},
    {"original_max_position_embeddings", "rope.scaling.original_context_length",
     INTEGER(yarn_context, 1, INT32_MAX), .yarn = true},
    {"beta_fast", "rope.scaling.yarn_beta_fast", REAL(yarn_fast, 1e-6, 1e6), .fallback = 32,
     .yarn = true},
    {"beta_slow", "rope.scaling.yarn_beta_slow", REAL(yarn_slow, 1e-6, 1e6), .fallback = 1,
     .yarn = true},

    {"n_routed_experts", "expert_count", INTEGER(shape.experts, 1, RQ_MAX_EXPERTS)},
    {"num_experts_per_tok", "expert_used_count",
     INTEGER(shape.experts_used, 1, RQ_MAX_EXPERTS_USED)},
    {"n_shared_experts", "expert_shared_count", FIXED(1)},
    {"moe_intermediate_size", "expert_feed_forward_length", WIDTH(shape.expert_width)},
    {NULL, "expert_gating_func", FIXED(SQRT_SOFTPLUS)},
    {"routed_scaling_factor", "expert_weights_scale", REAL(shape.route_scale, 1e-6, 1e6)},
    {"norm_topk_prob", "expert_weights_norm", FIXED(true), .kind = RQ_SETTING_FLAG},
    {"swiglu_limit", "swiglu_clamp_exp", REAL(swiglu_limits, 0, 1e30), .fallback = 10,
     .per_layer = true},
    {NULL, "swiglu_clamp_shexp", REAL(shared_swiglu_limits, 0, 1e30), .per_layer = true},

    {"hc_mult", "hyper_connection.count", FIXED(RQ_STREAMS)},
    {"hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations",
     INTEGER(shape.sinkhorn_iterations, 1, 1000), .fallback = 20},
    {"hc_eps", "hyper_connection.epsilon", REAL(shape.mix_eps, 0, 1), .fallback = 1e-6},
};
const size_t rq_setting_count = RQ_COUNT(rq_settings);

const rq_setting rq_v41_settings[] = {
    {"candidate_source_layer_id", "attention.indexer.candidate_source_layer",
     INTEGER(v41.candidate_source, RQ_NO_LAYER, RQ_MAX_LAYERS)},
    {"candidate_topk_blocks", "attention.indexer.candidate_top_k_blocks",
     INTEGER(v41.candidate_blocks, 0, RQ_MAX_CANDIDATE_BLOCKS)},
    {"candidate_block_size", "attention.indexer.candidate_block_size", FIXED(RQ_CANDIDATE_ROWS)},
    {"engram_max_ngram_size", "ple.ngram_size", FIXED(RQ_NGRAM)},
    {"engram_head_dim", "embedding_length_per_layer_input", FIXED(RQ_ENGRAM_DIM)},
    {"engram_n_heads", "ple.heads_per_ngram", INTEGER(shape.engram_heads, 1, RQ_MAX_ENGRAM_HEADS)},
    {"engram_vocab_size", RQ_KEY_PART_ROWS, INTEGER(v41.least_part_rows, 2, 1 << 29),
     .implied = true},
    {"engram_compressed_vocab_size", RQ_KEY_TOKEN_MAP,
     INTEGER(v41.token_classes, 1, RQ_MAX_VOCABULARY), .implied = true},
    {"engram_pad_token_id", "engram.pad_token_id",
     INTEGER(v41.padding_token, 0, RQ_MAX_VOCABULARY)},
};
const size_t rq_v41_setting_count = RQ_COUNT(rq_v41_settings);

double rq_setting_get(const rq_config *config, const rq_setting *setting, int layer)
{
    const void *place = (const char *)config + setting->offset;
    if (setting->min == setting->max)
        return setting->min;
    if (setting->kind == RQ_SETTING_REAL)
        return ((const float *)place)[layer];
    return ((const int *)place)[layer];
}

void rq_setting_set(rq_config *config, const rq_setting *setting, int layer, double value)
{
    void *place = (char *)config + setting->offset;
    if (setting->min == setting->max)
        return;
    if (setting->kind == RQ_SETTING_REAL)
        ((float *)place)[layer] = (float)value;
    else
        ((int *)place)[layer] = (int)value;
}

static json_object *json_value(const rq_config *config, const rq_setting *setting, int layer)
{
    const double value = rq_setting_get(config, setting, layer);
    if (setting->kind == RQ_SETTING_FLAG)
        return json_object_new_boolean(value != 0);
    if (setting->kind == RQ_SETTING_INTEGER)
        return json_object_new_int((int)value);
    char shortest[32];
    snprintf(shortest, sizeof shortest, "%.7g", value);
    return json_object_new_double_s(value, shortest);
}

json_object *rq_config_to_json(const rq_config *config)
{
    json_object *json = json_tokener_parse(
        "{\"architectures\": [\"DeepseekV4ForCausalLM\"], \"model_type\": \"deepseek_v4\","
        "\"bos_token_id\": 0, \"eos_token_id\": 1, \"num_nextn_predict_layers\": 0,"
        "\"hidden_act\": \"silu\", \"scoring_func\": \"sqrtsoftplus\","
        "\"topk_method\": \"noaux_tc\", \"rope_scaling\": {\"type\": \"yarn\"},"
        "\"torch_dtype\": \"bfloat16\", \"expert_dtype\": \"fp4\", \"quantization_config\": {"
        "\"activation_scheme\": \"dynamic\", \"fmt\": \"e4m3\", \"quant_method\": \"fp8\","
        "\"scale_fmt\": \"ue8m0\", \"weight_block_size\": [128, 128]}}");
    for (const rq_setting *s = rq_settings; json && s < rq_settings + rq_setting_count; s++) {
        if (!s->json)
            continue;
        /* Of what is per layer, config.json lists only the ratios. */
        const bool listed = s->per_layer && s->kind == RQ_SETTING_INTEGER;
        json_object *value = listed ? json_object_new_array() : json_value(config, s, 0);
        for (int layer = 0; value && listed && layer < config->layers; layer++)
            json_object_array_add(value, json_value(config, s, layer));
        json_object_object_add(s->yarn ? rq_json_get(json, "rope_scaling") : json, s->json, value);
    }
    return json;
}

static void put_settings(rq_gguf_header *header, const rq_config *config, const char *architecture,
                         const rq_setting *settings, size_t count)
{
    static const rq_gguf_type types[] = {[RQ_SETTING_INTEGER] = RQ_GGUF_U32,
                                         [RQ_SETTING_REAL] = RQ_GGUF_F32,
                                         [RQ_SETTING_FLAG] = RQ_GGUF_BOOL};
    for (const rq_setting *s = settings; s < settings + count; s++) {
        if (!s->gguf || s->implied)
            continue;
        const rq_path name = rq_path_format("%s.%s", architecture, s->gguf);
        const rq_gguf_type type = s->min < 0 ? RQ_GGUF_I32 : types[s->kind];
        if (s->per_layer)
            rq_gguf_put_array(header, name.text, type, (const char *)config + s->offset,
                              (size_t)config->layers);
        else
            rq_gguf_put_number(header, name.text, type, rq_setting_get(config, s, 0));
    }
}

void rq_config_to_gguf(rq_gguf_header *header, const rq_config *config, const char *architecture)
{
    rq_gguf_put_text(header, "general.architecture", architecture);
    put_settings(header, config, architecture, rq_settings, rq_setting_count);
    if (strcmp(architecture, RQ_GGUF_V41) == 0)
        put_settings(header, config, architecture, rq_v41_settings, rq_v41_setting_count);
    rq_gguf_put_text(header, rq_path_format("%s.rope.scaling.type", architecture).text, "yarn");
    /* llama.cpp reads this many values a token from a network: the model hands on its streams, but
     * DSpark only one. */
    if (strcmp(architecture, RQ_GGUF_ARCHITECTURE) == 0)
        rq_gguf_put_number(header, RQ_GGUF_ARCHITECTURE ".embedding_length_out", RQ_GGUF_U32,
                           RQ_STREAMS * config->shape.width);
}
