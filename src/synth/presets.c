#include "synth/presets.h"
#include "model/load/tables.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "convert/recipe.h"
#include "model/arch_v4.h"
#include "model/drafter/drafter.h"
#include "model/engram/classes.h"
#include "synth/stand_in.h"
#include "synth/v41.h"

typedef struct {
    const char *name;
    int layers, hash_layers;
    int first_ratios[2]; /* the layers after these alternate, from `third_ratio` */
    int third_ratio;
    rq_shape shape;
    int candidate_blocks; /* only V4.1 has these two, and it has a plan of its own */
    uint64_t engram_bytes;
} preset;

// clang-format off
static const preset presets[] = {
    /* vocab, width, heads, q_rank, groups, group_rank, index_heads, top_k, experts, experts_used,
     * expert_width, sinkhorn_iterations, norm_eps, mix_eps, route_scale, engram_heads */
    {"flash", 43, 3, {0, 0}, 4,
     {129280, 4096, 64, 1024, 8, 1024, 64, 512, 256, 6, 2048, 20, 1e-6F, 1e-6F, 1.5F, 0}, 0, 0},
    {"pro", 61, 3, {128, 128}, 4,
     {129280, 7168, 128, 1536, 16, 1024, 64, 1024, 384, 6, 3072, 20, 1e-6F, 1e-6F, 2.5F, 0}, 0, 0},
    {"tiny", 4, 1, {0, 4}, 128,
     {1536, 256, 4, 256, 2, 128, 4, 32, 6, 2, 256, 20, 1e-6F, 1e-6F, 1.5F, 0}, 0, 0},
    {"v41", 40, 0, {0, 0}, 0,
     {129280, 5120, 64, 1280, 8, 1024, 32, 512, 384, 6, 2304, 20, 1e-20F, 1e-6F, 1.5F, 8},
     2048, 1 << 30},
    {"tiny-v41", 9, 0, {0, 0}, 0,
     {1536, 256, 4, 256, 2, 128, 4, 32, 6, 2, 256, 20, 1e-20F, 1e-6F, 1.5F, 2}, 16, 1 << 20},
};

/* unsloth's files change types from layer to layer. In these likenesses the first four layers hold
 * every type of every role. */
#define UNSLOTH_COMMON_RULES \
    {"*.ffn_gate_inp.*", RQ_BF16}, \
    {"*_ape.*", RQ_F32}, {"*_fn.*", RQ_F32}, {"*.indexer.proj.*", RQ_F32}, \
    {"*", RQ_Q8_0},

/* Like UD-IQ3_XXS. */
static const rq_type_rule mixed_rules[] = {
    {"blk.2.ffn_down_exps.*", RQ_MXFP4}, {"blk.42.ffn_down_exps.*", RQ_MXFP4},
    {"*_down_exps.*", RQ_IQ3_XXS},
    {"blk.3.*_exps.*", RQ_IQ3_S}, {"*[1468].ffn_*_exps.*", RQ_IQ3_XXS}, {"*_exps.*", RQ_IQ2_XS},
    {"*[02468].attn_q_a.*", RQ_Q6_K}, {"*[02468].ffn_*_shexp.*", RQ_Q6_K},
    {"token_embd.*", RQ_Q6_K}, {"output.*", RQ_Q6_K},
    UNSLOTH_COMMON_RULES
};

/* Like UD-IQ2_XXS, where a shared expert's gate and up can differ in type. */
static const rq_type_rule mixed_iq2_rules[] = {
    {"blk.2.ffn_down_exps.*", RQ_MXFP4}, {"blk.42.ffn_down_exps.*", RQ_MXFP4},
    {"*_down_exps.*", RQ_IQ3_XXS},
    {"blk.3.*_exps.*", RQ_IQ2_S}, {"blk.42.*_exps.*", RQ_IQ2_S}, {"*_exps.*", RQ_IQ2_XXS},
    {"*[13579].ffn_up_shexp.*", RQ_Q6_K}, {"*[0347].ffn_down_shexp.*", RQ_Q6_K},
    {"*_shexp.*", RQ_Q5_K}, {"*.attn_q_a.*", RQ_Q5_K},
    {"token_embd.*", RQ_Q4_K}, {"output.*", RQ_Q4_K},
    UNSLOTH_COMMON_RULES
};

/* Like V4.1's UD-IQ1_M. */
static const rq_type_rule mixed_v41_rules[] = {
    {"*[38].ffn_down_exps.*", RQ_IQ2_XS}, {"*_down_exps.*", RQ_IQ2_XXS},
    {"blk.1.*_exps.*", RQ_IQ1_S}, {"*[02468].ffn_*_exps.*", RQ_IQ2_XXS}, {"*_exps.*", RQ_IQ1_M},
    {"*compressor*", RQ_BF16}, {"*.indexer.*", RQ_BF16}, {"*.attn_*", RQ_Q6_K},
    {"*_down_shexp.*", RQ_Q6_K}, {"*_shexp.*", RQ_Q5_K},
    {"token_embd.*", RQ_Q5_K}, {"output.*", RQ_Q5_K},
    UNSLOTH_COMMON_RULES
};
// clang-format on

static void configure(rq_config *config, const preset *p, const rq_synthetic_spec *spec)
{
    *config = (rq_config){.shape = p->shape,
                          .layers = spec->layers ? spec->layers : p->layers,
                          .context = RQ_MAX_CONTEXT,
                          .rope_base = 10000,
                          .compress_rope_base = 160000,
                          .yarn_factor = 16,
                          .yarn_fast = 32,
                          .yarn_slow = 1,
                          .yarn_context = 65536};
    config->hash_layers = RQ_MIN(p->hash_layers, config->layers);
    if (spec->experts)
        config->shape.experts = spec->experts;
    if (spec->vocab)
        config->shape.vocab = spec->vocab;
    const int fourth_ratio = RQ_V4_SPARSE_RATIO + RQ_V4_DENSE_RATIO - p->third_ratio;
    for (int i = 0; i < config->layers; i++) {
        config->ratios[i] = i < 2 ? p->first_ratios[i] : i % 2 ? fourth_ratio : p->third_ratio;
        config->swiglu_limits[i] = config->shared_swiglu_limits[i] = 10;
    }
    if (p->candidate_blocks)
        rq_synthetic_v41_layers(config, p->candidate_blocks);
}

/* The model's path is that of its tokenizer, if it has one. */
static rq_status read_vocabulary(rq_vocabulary *out, const rq_model *model, rq_error *err)
{
    if (model->path.text[0])
        return rq_vocabulary_read_json(out, model->path.text, err);
    return rq_stand_in_vocabulary(out, model->config.shape.vocab, model->revision, err);
}

static rq_status adopt_tokenizer(rq_model *model, const char *path, rq_error *err)
{
    rq_vocabulary vocabulary;
    RQ_TRY(rq_vocabulary_read_json(&vocabulary, path, err));
    model->path = rq_path_format("%s", path);
    model->config.shape.vocab = RQ_MAX(model->config.shape.vocab, vocabulary.token_count);
    rq_vocabulary_free(&vocabulary);
    return RQ_OK;
}

static const preset *find_preset(const char *name, size_t size)
{
    for (size_t i = 0; i < RQ_COUNT(presets); i++)
        if (strlen(presets[i].name) == size && strncasecmp(presets[i].name, name, size) == 0)
            return &presets[i];
    return NULL;
}

static const rq_type_rule *find_rules(const char *quant, rq_architecture architecture)
{
    const rq_recipe *recipe = rq_recipe_find(quant);
    if (recipe && recipe->rules->type != RQ_EXACT)
        return recipe->rules;
    if (strcasecmp(quant, "mixed-iq2") == 0)
        return mixed_iq2_rules;
    if (strcasecmp(quant, "mixed") != 0)
        return NULL;
    return architecture == RQ_ARCH_V41 ? mixed_v41_rules : mixed_rules;
}

/* What most published GGUF files have. */
#define GGUF_TABLE_TYPE RQ_IQ4_NL

/* No rules means the checkpoint's types. */
static rq_type choose_type(const rq_weight *weight, const rq_type_rule *rules,
                           rq_architecture architecture)
{
    const rq_role_info *role = &rq_roles[weight->role];
    if (!rules)
        return role->official_type;
    if (role->use == RQ_USE_ON_DISK)
        return GGUF_TABLE_TYPE;
    const rq_type type = rq_rules_type(rules, weight);
    /* In V4.1's files ds4 has these in F32, and no longer in F16. */
    const bool widened =
        role->use == RQ_USE_FLOATS || (weight->role == RQ_W_ROUTER && type == RQ_F16);
    return architecture == RQ_ARCH_V41 && widened ? RQ_F32 : type;
}

static void set_types(const rq_weights *weights, const rq_type_rule *rules,
                      rq_architecture architecture)
{
    for (int w = 0; w < weights->count; w++) {
        const rq_weight *weight = &weights->items[w];
        const rq_type type = choose_type(weight, rules, architecture);
        for (int i = 0; i < weight->count; i++)
            rq_weight_matrix(weight, i)->type = type;
    }
}

/* DSpark as in Flash-0731 or in V4.1. In a GGUF the types are those that `convert` gives a drafter.
 * Its weights also end the model's list, so that they are made with the rest. */
static rq_status add_drafter(rq_model *model, rq_drafter_kind kind, rq_error *err)
{
    enum { STAGES = 3, TAPS = 3, BLOCK_SIZE = 5, MARKOV_RANK = 256, NOISE_TOKEN = 2 };
    enum { V41_EXPERTS = 128, V41_EXPERTS_USED = 3 };
    const int layers = model->config.layers;
    const rq_architecture architecture = model->config.architecture;
    rq_draft_network settings = {kind, STAGES, .tap_count = TAPS, .block_size = BLOCK_SIZE,
                                 .noise_token = NOISE_TOKEN};
    for (int i = 0; i < TAPS; i++)
        settings.taps[i] = RQ_MAX(layers - TAPS + i, 0);
    if (architecture == RQ_ARCH_V41) {
        if (kind == RQ_DRAFTER_MTP)
            return rq_fail(err, RQ_ERR_ARGUMENT, "V4.1 has no MTP block; say --draft dspark");
        settings.experts = RQ_MIN(V41_EXPERTS, model->config.shape.experts);
        settings.experts_used = RQ_MIN(V41_EXPERTS_USED, model->config.shape.experts_used);
    }
    rq_drafter *drafter = model->drafter = calloc(1, sizeof *drafter);
    if (!drafter)
        return rq_fail_memory(err);
    RQ_TRY(rq_drafter_lay_out(drafter, model, &settings, MARKOV_RANK, RQ_DIALECT_DS4, err));
    set_types(&drafter->weights,
              model->naming == RQ_NAMING_GGUF ? find_rules("mxfp4", architecture) : NULL,
              architecture);
    for (int i = 0; i < drafter->weights.count; i++) {
        const rq_weight *w = &drafter->weights.items[i];
        RQ_TRY(rq_weights_add(&model->weights, w->role, w->tensor, w->count, &(rq_name_prefix){0},
                              err));
        model->weights.items[model->weights.count - 1] = *w;
    }
    return RQ_OK;
}

/* The hashes depend on how many classes there are, so the classes come before the layout. */
static rq_status lay_out_v41(rq_model *model, uint64_t engram_bytes, rq_error *err)
{
    rq_config *config = &model->config;
    rq_vocabulary vocabulary;
    RQ_TRY(rq_model_vocabulary(&vocabulary, model, err));
    int32_t *classes = calloc(config->shape.vocab, sizeof *classes);
    rq_status status =
        classes ? rq_classify_tokens(classes, &config->v41.token_classes, &vocabulary, err)
                : rq_fail_memory(err);
    rq_vocabulary_free(&vocabulary);
    const rq_type type = model->naming == RQ_NAMING_GGUF ? GGUF_TABLE_TYPE : RQ_FP8;
    if (status == RQ_OK)
        status = rq_synthetic_v41_tables(config, type, engram_bytes, err);
    if (status == RQ_OK)
        status = rq_network_lay_out(&model->network, &model->weights, config, err);
    if (model->naming == RQ_NAMING_GGUF)
        rq_list_as_llama_cpp(&model->weights);
    model->network.token_classes = classes;
    model->network.padding_class = classes ? classes[config->v41.padding_token] : 0;
    return status;
}

rq_status rq_preset_describe(rq_model *model, const rq_synthetic_spec *spec, rq_error *err)
{
    const size_t colon = strcspn(spec->name, ":");
    const char *quant = spec->name[colon] ? spec->name + colon + 1 : "";
    const preset *p = find_preset(spec->name, colon);
    const bool v41 = p && p->candidate_blocks;
    const rq_type_rule *rules = find_rules(quant, v41 ? RQ_ARCH_V41 : RQ_ARCH_V4);
    if (!p || (!rules && strcasecmp(quant, "official") != 0))
        return rq_fail(
            err, RQ_ERR_ARGUMENT,
            "'%s' is not PRESET:QUANT; the presets are flash, pro, tiny, v41 and "
            "tiny-v41, and the quants q2, mxfp4, official, agentic-q2, mixed and mixed-iq2",
            spec->name);
    if (spec->layers < 0 || spec->layers > RQ_MAX_LAYERS)
        return rq_fail(err, RQ_ERR_ARGUMENT, "a model has from 1 to %d layers", RQ_MAX_LAYERS);
    if (spec->experts && (spec->experts < p->shape.experts_used || spec->experts > RQ_MAX_EXPERTS))
        return rq_fail(err, RQ_ERR_ARGUMENT, "%s needs from %d to %d experts", p->name,
                       p->shape.experts_used, RQ_MAX_EXPERTS);
    if (spec->engram_bytes && !v41)
        return rq_fail(err, RQ_ERR_ARGUMENT, "%s has no Engram tables; only V4.1 has", p->name);

    configure(&model->config, p, spec);
    snprintf(model->name, sizeof model->name, "synthetic %s%s", spec->name,
             spec->skewed ? ", skewed routing" : "");
    model->revision = v41 ? &RQ_CHAT_V41 : &RQ_CHAT_PREVIEW;
    model->naming = rules ? RQ_NAMING_GGUF : RQ_NAMING_OFFICIAL;
    model->read_vocabulary = read_vocabulary;
    if (spec->tokenizer)
        RQ_TRY(adopt_tokenizer(model, spec->tokenizer, err));
    if (v41)
        RQ_TRY(lay_out_v41(model, spec->engram_bytes ? spec->engram_bytes : p->engram_bytes, err));
    else
        RQ_TRY(rq_network_lay_out(&model->network, &model->weights, &model->config, err));
    set_types(&model->weights, rules, model->config.architecture);
    return spec->drafter ? add_drafter(model, spec->drafter, err) : RQ_OK;
}

/* A random model should be a sensitive test, so each of these is as large as it safely can be. */
#define KEY_SIZE 1.8F     /* the deviation of attention logits: a few rows get most of the weight */
#define SWIGLU_GAIN 4.0F  /* one input in a hundred reaches the clamp at 10 */
#define HIDDEN_SIZE 10.7F /* the root mean square of a SwiGLU of such inputs */
#define ROUTED_SIZE 0.4F  /* what the routed experts add to streams that start at size 1 */
#define SHARED_SIZE 0.25F

/* The deviation of the routers' biases. The second sends about 96% of the picks to 19% of the
 * experts, which is what vLLM-Moet reports of Flash. */
#define EVEN_BIAS 0.03F
#define SKEWED_BIAS 0.65F

/* Only the first layers can have that full gain. Random layers magnify whatever differs in their
 * inputs, so after dozens of them a changed last bit would give unrelated predictions. And
 * attention passes on what all tokens have in common, so they would end up choosing the same
 * experts. V4.1 needs one layer more, for one that takes over another's selection. */
#define LOUD_LAYERS 4
#define QUIET_GAIN 0.15F

rq_spread rq_preset_spread(const rq_weight *weight, const rq_shape *shape, bool skewed)
{
    const float unit = 1 / sqrtf((float)weight->tensor->cols); /* keeps an input's size */
    const float route_weights = shape->route_scale / sqrtf((float)shape->experts_used);
    const int loud_layers = LOUD_LAYERS + (shape->engram_heads > 0);
    const float output_unit = weight->layer < loud_layers ? unit : QUIET_GAIN * unit;
    if (weight->role == RQ_W_ENGRAM_TABLE)
        return (rq_spread){0, 1};
    if (weight->role == RQ_W_ENGRAM_STREAM_NORM || weight->role == RQ_W_ENGRAM_KEY_NORM)
        return (rq_spread){1, 0.5F};
    const struct {
        const char *pattern;
        rq_spread spread;
    } spreads[] = {
        {"token_embd.*", {0, 1}},
        {"*.attn_kv_a_norm.*", {KEY_SIZE, 0.15F * KEY_SIZE}},
        {"*.attn_compressor_norm.*", {KEY_SIZE, 0.15F * KEY_SIZE}},
        {"*norm.*", {1, 0.15F}},
        {"*_base.*", {0, 1}},
        {"*_scale.*", {0.6F, 0.1F}},
        {"*_sinks.*", {4.5F, 1.5F}},
        {"*_ape.*", {0, 1}},
        {"*_compressor_gate.*", {0, 2 * unit}},
        {"*.attn_output_b.*", {0, output_unit / KEY_SIZE}},
        {"*.ffn_gate_inp.*", {0, 1.5F * unit}},
        {"*.exp_probs_b.*", {0, skewed ? SKEWED_BIAS : EVEN_BIAS}},
        {"*_down_exps.*", {0, ROUTED_SIZE / HIDDEN_SIZE / route_weights * output_unit}},
        {"*_down_shexp.*", {0, SHARED_SIZE / HIDDEN_SIZE * output_unit}},
        {"*.ffn_*", {0, SWIGLU_GAIN * unit}},
        {"output.*", {0, 1.5F * unit}},
    };
    for (size_t i = 0; i < RQ_COUNT(spreads); i++)
        if (fnmatch(spreads[i].pattern, weight->name, 0) == 0)
            return spreads[i].spread;
    return (rq_spread){0, unit};
}
