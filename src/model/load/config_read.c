/* Reading and checking a config, from config.json or from GGUF. */
#include "model/load/config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/arch_v4.h"
#include "model/arch_v41.h"
#include "model/load/problems.h"
#include "model/load/settings.h"
#include "model/load/v41_keys.h"

/* Reads from `json`, or else from `gguf` and `catalog`. */
typedef struct {
    const json_object *json;
    const rq_gguf *gguf;
    const rq_catalog *catalog;
    rq_config *config;
    rq_architecture architecture;
    rq_problems problems;
} reader;

static rq_path gguf_name(const reader *in, const char *key)
{
    return rq_path_format(
        "%s.%s", in->architecture == RQ_ARCH_V41 ? RQ_GGUF_V41 : RQ_GGUF_ARCHITECTURE, key);
}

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

static bool fetch_gguf(double *out, const reader *in, const rq_setting *setting, int layer)
{
    if (!setting->gguf)
        return false;
    const rq_gguf_key *key = rq_gguf_find(in->gguf, gguf_name(in, setting->gguf).text);
    if (key && setting->offset == offsetof(rq_config, v41.token_classes))
        *out = rq_gguf_class_count(in->gguf);
    else if (key && !rq_gguf_number(out, key, key->array ? (uint64_t)layer : 0))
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

static bool has_engram(const reader *in)
{
    for (int layer = 0; layer < in->config->layers; layer++)
        if (rq_catalog_find(in->catalog, "blk.%d.%s", layer, rq_roles[RQ_W_ENGRAM_KV].gguf))
            return true;
    return false;
}

/* llama.cpp leaves out the keys of a part that a V4.1 model lacks. */
static bool is_of_absent_part(const reader *in, const rq_setting *setting)
{
    if (setting->offset == offsetof(rq_config, v41.candidate_source))
        return !rq_v41_key(in->gguf, setting[1].gguf); /* the number of blocks */
    if (setting->offset == offsetof(rq_config, v41.candidate_blocks))
        return in->config->v41.candidate_source == RQ_NO_LAYER;
    return setting->json && strstr(setting->json, "engram_") && !has_engram(in);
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
    if (in->json ? fetch_json(out, in->json, setting, layer) : fetch_gguf(out, in, setting, layer))
        return true;
    if (setting->min == setting->max || (in->gguf && is_of_absent_part(in, setting)))
        *out = setting->min;
    else if (setting->offset == offsetof(rq_config, shape.norm_eps) &&
             in->architecture == RQ_ARCH_V41)
        *out = 1e-20;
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
        snprintf(key, sizeof key, "%.100s", gguf_name(in, s->gguf ? s->gguf : "").text);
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

/* A list of numbers in either kind of file. Both are NULL if it is absent. */
typedef struct {
    const json_object *json;
    const rq_gguf_key *gguf;
    size_t count;
    rq_path name;
} number_list;

static number_list find_list(const reader *in, const char *json_key, const char *gguf_key)
{
    if (in->json) {
        const json_object *list = rq_json_member(in->json, json_key, json_type_array);
        return (number_list){list, NULL, rq_json_length(list), rq_path_format("%s", json_key)};
    }
    const rq_gguf_key *key = rq_v41_key(in->gguf, gguf_key);
    return (number_list){NULL, key, key ? key->count : 0, gguf_name(in, gguf_key)};
}

/* -1 for anything but a whole number from 0 to INT32_MAX. */
static int list_item(const number_list *list, size_t index)
{
    double value = -1;
    if (list->json)
        rq_json_to_number(&value, json_object_array_get_idx(list->json, index));
    else
        rq_gguf_number(&value, list->gguf, index);
    return value >= 0 && value <= INT32_MAX && value == floor(value) ? (int)value : -1;
}

/* Marks the layers that a list names, and returns how many. */
static size_t read_layer_list(bool *listed, reader *in, number_list list, size_t most)
{
    const char *key = list.name.text;
    if ((!list.json && !list.gguf) || list.count > most) {
        rq_problems_add(&in->problems, key, "%s is not a list of at most %zu layers", key, most);
        return 0;
    }
    int before = RQ_NO_LAYER;
    for (size_t i = 0; i < list.count; i++) {
        const int layer = list_item(&list, i);
        if (layer <= before || layer >= in->config->layers) {
            rq_problems_add(&in->problems, key,
                            "%s does not list the model's layers in rising order", key);
            break;
        }
        listed[before = layer] = true;
    }
    return list.count;
}

/* config.json has each table's rows, and a GGUF those of each of its parts. */
static void read_engram_tables(reader *in)
{
    bool listed[RQ_MAX_LAYERS] = {false};
    const size_t tables = read_layer_list(
        listed, in, find_list(in, "engram_layer_ids", RQ_KEY_ENGRAM_LAYERS), RQ_MAX_TABLES);
    const number_list heights = find_list(in, "engram_num_embeddings", RQ_KEY_PART_ROWS);
    const size_t parts = in->json ? 1 : (size_t)rq_engram_lookups(&in->config->shape);
    bool sound = heights.count == tables * parts;
    int64_t total = 0;
    for (int layer = 0, at = 0; sound && layer < in->config->layers; layer++) {
        for (size_t part = 0; listed[layer] && sound && part < parts; part++) {
            const int rows = list_item(&heights, (size_t)at++);
            total += rows;
            sound = rows > 0 && total <= INT32_MAX;
            in->config->v41.engram_rows[layer] += sound ? rows : 0;
        }
    }
    if (!sound)
        rq_problems_add(&in->problems, heights.name.text,
                        "%s does not give the rows of each Engram table", heights.name.text);
}

static void read_v41_settings(reader *in)
{
    rq_v41_config *v41 = &in->config->v41;
    for (size_t i = 0; i < rq_v41_setting_count; i++)
        read_setting(in, &rq_v41_settings[i], 0);
    read_layer_list(v41->kv_sources, in, find_list(in, "kv_source_layer_ids", RQ_KEY_KV_SOURCES),
                    RQ_MAX_LAYERS);
    read_layer_list(v41->index_sources, in,
                    find_list(in, "index_source_layer_ids", RQ_KEY_INDEX_SOURCES), RQ_MAX_LAYERS);
    if (in->json || has_engram(in))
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
    if (strstr(name, "dflash") || strstr(name, "mtp") || strstr(name, "dspark"))
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s holds only a drafter ('%s'); pass the main model's file", path, name);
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
    return text;
}

/* NVIDIA's gives its method as fp8, and its exporters name the format under several keys. */
static bool is_nvfp4(const json_object *json)
{
    json_object *quantisation = rq_json_get(json, "quantization_config");
    const char *text = json_object_to_json_string(quantisation);
    return text && strcasestr(text, "nvfp4");
}

static rq_status read_json_settings(reader *in, const char *path, rq_error *err)
{
    const json_object *json = in->json, *scaling = rq_json_get(json, "rope_scaling");
    expect_text(in, "rope_scaling.type",
                rq_json_text(scaling, "type", rq_json_text(scaling, "rope_type", NULL)), "yarn");
    expect_text(in, "scoring_func", rq_json_text(json, "scoring_func", NULL), "sqrtsoftplus");
    expect_text(in, "topk_method", rq_json_text(json, "topk_method", NULL), "noaux_tc");
    expect_text(in, "hidden_act", rq_json_text(json, "hidden_act", NULL), "silu");
    return read_settings(in, path, err);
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
    expect_text(&in, "the quantisation method",
                rq_json_text(rq_json_get(json, "quantization_config"), "quant_method",
                             rq_json_get(json, "quantization") ? "mlx" : NULL),
                "fp8");
    return read_json_settings(&in, path, err);
}

static rq_status read_ds4_settings(rq_config *out, const rq_gguf *gguf, const char *path,
                                   rq_error *err)
{
    json_object *json = NULL;
    rq_status status = rq_ds4_settings(&json, gguf, path, err);
    if (status == RQ_OK) {
        reader in = {.json = text_settings(json), .config = out, .architecture = RQ_ARCH_V41};
        status = read_json_settings(&in, path, err);
    }
    json_object_put(json);
    return status;
}

static rq_status refuse_early_dialect(const char *path, rq_error *err)
{
    return rq_fail(
        err, RQ_ERR_UNSUPPORTED,
        "%s is DeepSeek-V4.1 in the early GGUF dialect, of forks from before llama.cpp "
        "ran it; use a file that today's llama.cpp or ds4 runs, or DeepSeek's checkpoint",
        path);
}

rq_status rq_config_from_gguf(rq_config *out, const rq_gguf *gguf, const rq_catalog *catalog,
                              const char *path, rq_error *err)
{
    char text[64];
    rq_gguf_text(text, sizeof text, gguf, "general.architecture");
    const bool v41 = strcmp(text, RQ_GGUF_V41) == 0;
    if (!v41 && strcmp(text, RQ_GGUF_ARCHITECTURE) != 0)
        return refuse_architecture(text, RQ_GGUF_ARCHITECTURE, path, err);
    if (v41 && rq_gguf_find(gguf, RQ_GGUF_DS4_V41_KEY))
        return read_ds4_settings(out, gguf, path, err);
    if (v41 && !rq_v41_key(gguf, RQ_KEY_KV_SOURCES))
        return refuse_early_dialect(path, err);
    reader in = {.gguf = gguf,
                 .catalog = catalog,
                 .config = out,
                 .architecture = v41 ? RQ_ARCH_V41 : RQ_ARCH_V4};
    const rq_path scaling_key = gguf_name(&in, "rope.scaling.type");
    if (rq_gguf_text(text, sizeof text, gguf, scaling_key.text))
        expect_text(&in, scaling_key.text, text, "yarn");
    RQ_TRY(read_settings(&in, path, err));
    if (rq_catalog_find(catalog, "blk.%d.nextn.eh_proj.weight", out->layers) &&
        !rq_catalog_find(catalog, "blk.0.attn_norm.weight"))
        return refuse_architecture("mtp", RQ_GGUF_ARCHITECTURE, path, err);
    return RQ_OK;
}
