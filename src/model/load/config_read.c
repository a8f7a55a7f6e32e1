/* Reading and checking a config, from config.json or from GGUF. */
#include "model/load/config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/arch_v4.h"
#include "model/arch_v41.h"
#include "model/load/problems.h"
#include "model/load/settings.h"

/* Reads from `json`, or else from `gguf` and `catalog`. */
typedef struct {
    const json_object *json;
    const rq_gguf *gguf;
    const rq_catalog *catalog;
    rq_config *config;
    rq_architecture architecture;
    rq_problems problems;
} reader;

/* The next two give false for an absent key, and NaN for a value that is no number. */
static bool fetch_json(double *out, const json_object *json, const rq_setting *setting, int layer)
{
    const json_object *holder = setting->yarn ? rq_json_get(json, "rope_scaling") : json;
    const json_object *value = setting->json ? rq_json_get(holder, setting->json) : NULL;
    if (setting->per_layer && json_object_is_type(value, json_type_array))
        value = json_object_array_get_idx(value, (size_t)layer);
    bool flag = false;
    if (!rq_json_to_number(out, value))
        *out = rq_json_to_bool(&flag, value) ? (double)flag : NAN;
    return value != NULL;
}

static bool fetch_gguf(double *out, const rq_gguf *gguf, const rq_setting *setting, int layer)
{
    if (!setting->gguf)
        return false;
    char name[RQ_MAX_NAME];
    snprintf(name, sizeof name, RQ_GGUF_ARCHITECTURE ".%s", setting->gguf);
    const rq_gguf_key *key = rq_gguf_find(gguf, name);
    if (key && !rq_gguf_number(out, key, key->array ? (uint64_t)layer : 0))
        *out = NAN;
    return key != NULL;
}

static int count_hash_layers(const rq_catalog *catalog)
{
    int count = 0;
    while (count < RQ_MAX_LAYERS &&
           (rq_catalog_find(catalog, "blk.%d.ffn_gate_tid2eid.weight", count) ||
            rq_catalog_find(catalog, "blk.%d.ffn_gate_tid2eid", count)))
        count++;
    return count;
}

/* What a GGUF's tensors tell of a setting. */
static bool derive(double *out, const reader *in, size_t offset)
{
    const rq_shape *shape = &in->config->shape;
    const rq_record *embedding = rq_catalog_find(in->catalog, "token_embd.weight");
    const rq_record *out_a = rq_catalog_find(in->catalog, "blk.0.attn_output_a.weight");
    if (offset == offsetof(rq_config, hash_layers))
        *out = count_hash_layers(in->catalog);
    else if (offset == offsetof(rq_config, shape.vocab) && embedding)
        *out = (double)embedding->dims[1];
    else if (offset == offsetof(rq_config, shape.groups) && out_a && out_a->dims[0])
        *out = (double)RQ_HEAD_DIM * shape->heads / (double)out_a->dims[0];
    else if (offset == offsetof(rq_config, shape.group_rank) && out_a && shape->groups)
        *out = (double)out_a->dims[1] * (double)out_a->dims[2] / shape->groups;
    else
        return false;
    return true;
}

static bool fetch(double *out, const reader *in, const rq_setting *setting, int layer)
{
    if (in->json ? fetch_json(out, in->json, setting, layer)
                 : fetch_gguf(out, in->gguf, setting, layer))
        return true;
    if (setting->min == setting->max)
        *out = setting->min;
    else if (setting->fallback != 0)
        *out = setting->fallback;
    else if (setting->offset == offsetof(rq_config, shared_swiglu_limits))
        *out = in->config->swiglu_limits[layer];
    else
        return in->gguf && derive(out, in, setting->offset);
    return true;
}

static void read_setting(reader *in, const rq_setting *s, int layer)
{
    char key[RQ_MAX_NAME];
    if (in->json)
        snprintf(key, sizeof key, "%s%s", s->yarn ? "rope_scaling." : "", s->json ? s->json : "");
    else
        snprintf(key, sizeof key, RQ_GGUF_ARCHITECTURE ".%s", s->gguf ? s->gguf : "");
    double value = 0;
    if (!fetch(&value, in, s, layer))
        rq_problems_add(&in->problems, key, "the key %s is missing%s", key,
                        s->per_layer ? " or too short" : "");
    else if (isnan(value))
        rq_problems_add(&in->problems, key, "%s is not a number%s", key,
                        s->per_layer ? " for every layer" : "");
    else if (s->min == s->max && value != s->min)
        rq_problems_add(&in->problems, key, "%s is %.10g, not %g", key, value, s->min);
    else if (value < s->min || value > s->max)
        rq_problems_add(&in->problems, key, "%s is %.10g, outside %.10g to %.10g", key, value,
                        s->min, s->max);
    else if (s->kind == RQ_SETTING_INTEGER && fmod(value, RQ_MAX(s->step, 1)) != 0)
        rq_problems_add(&in->problems, key, "%s is %.10g, not a multiple of %d", key, value,
                        RQ_MAX(s->step, 1));
    else
        rq_setting_set(in->config, s, layer, value);
}

/* A setting that was refused is 0, and passes these. */
static void check_together(const rq_config *config, rq_problems *problems)
{
    const rq_shape *shape = &config->shape;
    if (shape->groups && shape->heads % shape->groups)
        rq_problems_add(problems, "groups", "%d heads do not divide into %d output groups",
                        shape->heads, shape->groups);
    if (shape->groups * shape->group_rank % RQ_WIDTH_STEP)
        rq_problems_add(problems, "rank", "the output groups total %d values, not a multiple of %d",
                        shape->groups * shape->group_rank, RQ_WIDTH_STEP);
    if (shape->experts && shape->experts_used > shape->experts)
        rq_problems_add(problems, "experts", "a token uses %d experts of only %d",
                        shape->experts_used, shape->experts);
    for (int layer = 0; config->architecture == RQ_ARCH_V4 && layer < config->layers; layer++) {
        const int ratio = config->ratios[layer];
        if (!rq_v4_has_ratio(ratio))
            rq_problems_add(problems, "ratio",
                            "layer %d has the compression ratio %d, not 0, 4 or 128", layer, ratio);
    }
}

/* Marks the layers that a list names, and returns how many. */
static size_t read_layer_list(bool *listed, reader *in, const char *key, size_t most)
{
    const json_object *list = rq_json_member(in->json, key, json_type_array);
    const size_t count = rq_json_length(list);
    if (!list || count > most) {
        rq_problems_add(&in->problems, key, "%s is not a list of at most %zu layers", key, most);
        return 0;
    }
    int64_t before = RQ_NO_LAYER, layer;
    for (size_t i = 0; i < count; i++, before = layer) {
        if (!rq_json_to_integer(&layer, json_object_array_get_idx(list, i)) || layer <= before ||
            layer >= in->config->layers) {
            rq_problems_add(&in->problems, key,
                            "%s does not list the model's layers in rising order", key);
            break;
        }
        listed[layer] = true;
    }
    return count;
}

static void read_engram_tables(reader *in)
{
    enum { MOST_TABLES = 8 };
    static const char key[] = "engram_num_embeddings";
    bool listed[RQ_MAX_LAYERS] = {false};
    const size_t count = read_layer_list(listed, in, "engram_layer_ids", MOST_TABLES);
    const json_object *heights = rq_json_get(in->json, key);
    bool sound = rq_json_length(heights) == count;
    for (int layer = 0, table = 0; sound && layer < in->config->layers; layer++) {
        int64_t rows = 0;
        if (listed[layer])
            sound = rq_json_to_integer(&rows, json_object_array_get_idx(heights, table++)) &&
                    rows > 0 && rows <= INT32_MAX;
        in->config->v41.engram_rows[layer] = (int)rows;
    }
    if (!sound)
        rq_problems_add(&in->problems, key, "%s does not give the rows of each Engram table", key);
}

static void read_v41_settings(reader *in)
{
    rq_v41_config *v41 = &in->config->v41;
    for (size_t i = 0; i < rq_v41_setting_count; i++)
        read_setting(in, &rq_v41_settings[i], 0);
    read_layer_list(v41->kv_sources, in, "kv_source_layer_ids", RQ_MAX_LAYERS);
    read_layer_list(v41->index_sources, in, "index_source_layer_ids", RQ_MAX_LAYERS);
    read_engram_tables(in);
    if (!in->problems.kinds)
        rq_v41_check_plan(&in->problems, in->config);
}

static rq_status read_settings(reader *in, const char *path, rq_error *err)
{
    rq_config *config = in->config;
    *config = (rq_config){.architecture = in->architecture};
    for (const rq_setting *s = rq_settings; s < rq_settings + rq_setting_count; s++) {
        for (int layer = 0; layer < (s->per_layer ? config->layers : 1); layer++)
            read_setting(in, s, layer);
        /* A GGUF may count an MTP block among its layers. */
        if (in->gguf && s->offset == offsetof(rq_config, layers) && config->layers > 1 &&
            rq_catalog_find(in->catalog, "blk.%d.nextn.eh_proj.weight", config->layers - 1))
            config->layers--;
    }
    config->context = RQ_MIN(config->context, RQ_MAX_CONTEXT);
    check_together(config, &in->problems);
    if (config->architecture == RQ_ARCH_V41)
        read_v41_settings(in);
    return rq_problems_report(&in->problems, path, err);
}

/* `found` is NULL if the key is absent, which is fine. */
static void expect_text(reader *in, const char *key, const char *found, const char *expected)
{
    if (!found || strcmp(found, expected) == 0)
        return;
    char printable[64];
    rq_copy_printable(printable, sizeof printable, found, strlen(found));
    rq_problems_add(&in->problems, key, "%s is '%s', not '%s'", key, printable, expected);
}

static rq_status refuse_architecture(const char *found, const char *expected, const char *path,
                                     rq_error *err)
{
    char name[64];
    rq_copy_printable(name, sizeof name, found, strlen(found));
    if (strcmp(name, "dflash") == 0 || strstr(name, "mtp") || strstr(name, "dspark"))
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s holds only a drafter ('%s'); pass the main model's file", path, name);
    if (strstr(name, "deepseek") && strstr(name, "41"))
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s has the architecture '%s' (DeepSeek-V4.1), which Rorqual reads only "
                       "from DeepSeek's own checkpoint, not yet from GGUF; use that folder",
                       path, name);
    return rq_fail(
        err, RQ_ERR_UNSUPPORTED,
        "%s has the architecture '%s'; Rorqual runs only DeepSeek-V4 ('%s') and V4.1, so "
        "use a Flash or Pro model, or another engine",
        path, name[0] ? name : "unstated", expected);
}

static bool item_is(const json_object *array, size_t index, const char *text)
{
    const char *item = json_object_get_string(json_object_array_get_idx(array, index));
    return item && strcmp(item, text) == 0;
}

static json_object *ratio_of_layer_type(const json_object *json, size_t layer)
{
    static const struct {
        const char *name;
        int ratio;
    } types[] = {{"sliding_attention", 0},
                 {"compressed_sparse_attention", RQ_V4_SPARSE_RATIO},
                 {"heavily_compressed_attention", RQ_V4_DENSE_RATIO}};
    for (size_t i = 0; i < RQ_COUNT(types); i++) {
        json_object *stated = rq_json_get(rq_json_get(json, "compress_rates"), types[i].name);
        if (item_is(rq_json_get(json, "layer_types"), layer, types[i].name))
            return stated ? json_object_get(stated) : json_object_new_int(types[i].ratio);
    }
    return NULL;
}

/* Takes `value`. */
static void add_if_absent(json_object *json, const char *key, json_object *value)
{
    if (rq_json_get(json, key) || json_object_object_add(json, key, value) != 0)
        json_object_put(value);
}

static void restore_official_keys(json_object *json)
{
    const json_object *rope = rq_json_get(json, "rope_parameters");
    json_object *compress = rq_json_get(rope, "compress");
    add_if_absent(json, "rope_scaling", json_object_get(compress));
    add_if_absent(json, "compress_rope_theta",
                  json_object_get(rq_json_get(compress, "rope_theta")));
    add_if_absent(json, "rope_theta",
                  json_object_get(rq_json_get(rq_json_get(rope, "main"), "rope_theta")));

    json_object *ratios = json_object_new_array();
    for (size_t i = 0; ratios && i < rq_json_length(rq_json_get(json, "layer_types")); i++)
        json_object_array_add(ratios, ratio_of_layer_type(json, i));
    add_if_absent(json, "compress_ratios", ratios);

    const json_object *routing = rq_json_member(json, "mlp_layer_types", json_type_array);
    size_t hashed = 0;
    while (hashed < rq_json_length(routing) && item_is(routing, hashed, "hash_moe"))
        hashed++;
    add_if_absent(json, "num_hash_layers", routing ? json_object_new_int((int)hashed) : NULL);
}

/* SGLang's exports leave out two keys that it has defaults for. These are the released values. */
static void restore_sglang_keys(json_object *json)
{
    enum { PRO_WIDTH = 7168 };
    const bool pro = json_object_get_int(rq_json_get(json, "hidden_size")) == PRO_WIDTH;
    add_if_absent(json, "rope_theta", json_object_new_int(10000));
    add_if_absent(json, "routed_scaling_factor", json_object_new_double(pro ? 2.5 : 1.5));
}

/* V4.1's settings are nested, beside those of its vision tower, unless a tool has flattened them.
 */
static json_object *text_settings(json_object *json)
{
    json_object *nested = rq_json_member(json, "text_config", json_type_object);
    json_object *text = nested ? nested : json;
    add_if_absent(text, "num_hash_layers", json_object_new_int(0));
    add_if_absent(text, "rms_norm_eps", json_object_new_double(1e-20));
    return text;
}

/* NVIDIA's gives its method as fp8, and its exporters name the format under several keys. */
static bool is_nvfp4(const json_object *json)
{
    json_object *quantisation = rq_json_get(json, "quantization_config");
    const char *text = json_object_to_json_string(quantisation);
    return text && strcasestr(text, "nvfp4");
}

rq_status rq_config_from_json(rq_config *out, json_object *json, const char *path, rq_error *err)
{
    const char *architecture = rq_json_text(json, "model_type", "");
    const bool sglang = strcmp(architecture, "deepseek_ref") == 0;
    const bool v41 = strcmp(architecture, "deepseek_v41") == 0;
    if (!sglang && !v41 && strcmp(architecture, "deepseek_v4") != 0)
        return refuse_architecture(architecture, "deepseek_v4", path, err);
    if (is_nvfp4(json))
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s describes a model in NVIDIA's NVFP4, which Rorqual does not run; use "
                       "DeepSeek's own checkpoint, whose experts have 4 bits too, or a GGUF",
                       path);
    json_object *text = v41 ? text_settings(json) : json;
    restore_official_keys(text);
    if (sglang)
        restore_sglang_keys(json);
    reader in = {.json = text, .config = out, .architecture = v41 ? RQ_ARCH_V41 : RQ_ARCH_V4};
    const json_object *scaling = rq_json_get(text, "rope_scaling");
    expect_text(&in, "rope_scaling.type",
                rq_json_text(scaling, "type", rq_json_text(scaling, "rope_type", NULL)), "yarn");
    expect_text(&in, "scoring_func", rq_json_text(text, "scoring_func", NULL), "sqrtsoftplus");
    expect_text(&in, "topk_method", rq_json_text(text, "topk_method", NULL), "noaux_tc");
    expect_text(&in, "hidden_act", rq_json_text(text, "hidden_act", NULL), "silu");
    expect_text(&in, "the quantisation method",
                rq_json_text(rq_json_get(json, "quantization_config"), "quant_method",
                             rq_json_get(json, "quantization") ? "mlx" : NULL),
                "fp8");
    return read_settings(&in, path, err);
}

rq_status rq_config_from_gguf(rq_config *out, const rq_gguf *gguf, const rq_catalog *catalog,
                              const char *path, rq_error *err)
{
    static const char scaling_key[] = RQ_GGUF_ARCHITECTURE ".rope.scaling.type";
    char text[64];
    rq_gguf_text(text, sizeof text, gguf, "general.architecture");
    if (strcmp(text, RQ_GGUF_ARCHITECTURE) != 0)
        return refuse_architecture(text, RQ_GGUF_ARCHITECTURE, path, err);
    reader in = {.gguf = gguf, .catalog = catalog, .config = out};
    if (rq_gguf_text(text, sizeof text, gguf, scaling_key))
        expect_text(&in, scaling_key, text, "yarn");
    RQ_TRY(read_settings(&in, path, err));
    if (rq_catalog_find(catalog, "blk.%d.nextn.eh_proj.weight", out->layers) &&
        !rq_catalog_find(catalog, "blk.0.attn_norm.weight"))
        return refuse_architecture("mtp", RQ_GGUF_ARCHITECTURE, path, err);
    return RQ_OK;
}
