#include "synth/v41.h"

#include "model/engram/hash.h"
#include "model/load/settings.h"

enum { FIRST_PAIRED = 2, PAIRED_PERIOD = 6, FIRST_SINGLE = 20, INDEX_PERIOD = 4, PADDING = 2 };

/* Flash's layers in the order in which a model gains them. A source comes before its readers, the
 * first nine are all the kinds, and the rest keep the two ratios in balance. */
static const uint8_t GAINED[] = {20, 2,  24, 1,  25, 0,  3,  21, 14, 22, 4,  23, 15, 26,
                                 8,  27, 9,  28, 5,  29, 16, 30, 10, 31, 6,  32, 17, 33,
                                 11, 34, 7,  35, 18, 36, 12, 37, 19, 38, 13, 39};

static void copy_flash_layer(rq_config *config, int layer, int original)
{
    rq_v41_config *v41 = &config->v41;
    config->ratios[layer] = original < FIRST_PAIRED ? 0 : original < FIRST_SINGLE ? 2 : 1;
    v41->kv_sources[layer] = original <= FIRST_SINGLE && original % PAIRED_PERIOD == FIRST_PAIRED;
    v41->index_sources[layer] =
        v41->kv_sources[layer] || (original > FIRST_SINGLE && original % INDEX_PERIOD == 0);
    v41->engram_rows[layer] = original == 1 || original == 14;
    if (original == FIRST_SINGLE)
        v41->candidate_source = layer;
}

void rq_synthetic_v41_layers(rq_config *config, int candidate_blocks)
{
    bool kept[RQ_MAX_LAYERS] = {false};
    for (int i = 0; i < config->layers; i++)
        kept[i < (int)RQ_COUNT(GAINED) ? GAINED[i] : i] = true;
    for (int original = 0, layer = 0; layer < config->layers; original++)
        if (kept[original])
            copy_flash_layer(config, layer++, original);
    config->architecture = RQ_ARCH_V41;
    config->v41.candidate_blocks = candidate_blocks;
    config->v41.padding_token = PADDING;
}

rq_status rq_synthetic_v41_tables(rq_config *config, rq_type type, uint64_t bytes, rq_error *err)
{
    enum { MOST_ROWS = 1 << 30 }; /* Flash has 768 million */
    rq_v41_config *v41 = &config->v41;
    const rq_tensor row = {type, 1, RQ_ENGRAM_DIM, .scale_tile = RQ_FP4_BLOCK, .row_scales = true};
    const uint64_t rows = bytes / rq_tensor_bytes(&row);
    if (rows > MOST_ROWS)
        return rq_fail(err, RQ_ERR_ARGUMENT, "Engram's tables can take at most %.0f GB in %s",
                       1e-9 * MOST_ROWS * (double)rq_tensor_bytes(&row),
                       rq_type_describe(type)->name);

    const int lookups = rq_engram_lookups(&config->shape);
    int parts = 0;
    for (int layer = 0; layer < config->layers; layer++)
        parts += v41->engram_rows[layer] ? lookups : 0;
    v41->least_part_rows = RQ_MAX((int)rows / RQ_MAX(parts, 1), 2);
    for (int layer = 0, table = 0; layer < config->layers; layer++) {
        if (!v41->engram_rows[layer])
            continue;
        const rq_engram_plan plan = rq_plan_engram(config, layer);
        if (table++ == 0) /* the same primes, as a GGUF gives them back */
            v41->least_part_rows = plan.part_rows[0];
        v41->engram_rows[layer] = 0;
        for (int i = 0; i < lookups; i++)
            v41->engram_rows[layer] += plan.part_rows[i];
    }
    return RQ_OK;
}

static void add_count(json_object *json, const char *key, int value)
{
    json_object_object_add(json, key, json_object_new_int(value));
}

static void append(json_object *json, const char *key, int value)
{
    json_object_array_add(rq_json_get(json, key), json_object_new_int(value));
}

static void add_plan(json_object *text, const rq_config *config)
{
    const rq_v41_config *v41 = &config->v41;
    for (const rq_setting *s = rq_v41_settings; s < rq_v41_settings + rq_v41_setting_count; s++)
        if (s->json)
            add_count(text, s->json, (int)rq_setting_get(config, s, 0));
    for (int layer = 0; layer < config->layers; layer++) {
        if (v41->kv_sources[layer])
            append(text, "kv_source_layer_ids", layer);
        if (v41->index_sources[layer])
            append(text, "index_source_layer_ids", layer);
        if (v41->engram_rows[layer]) {
            append(text, "engram_layer_ids", layer);
            append(text, "engram_num_embeddings", v41->engram_rows[layer]);
        }
    }
}

static void add_dspark(json_object *text, const rq_draft_network *draft)
{
    json_object_object_add(text, "dspark_target_layer_ids", json_object_new_array());
    for (int i = 0; i < draft->tap_count; i++)
        append(text, "dspark_target_layer_ids", draft->taps[i] + 1); /* whose input is tapped */
    add_count(text, "num_nextn_predict_layers", draft->stages);
    add_count(text, "dspark_n_routed_experts", draft->experts);
    add_count(text, "dspark_num_experts_per_tok", draft->experts_used);
}

json_object *rq_synthetic_v41_json(json_object *flat, const rq_model *model)
{
    json_object *json = json_tokener_parse(
        "{\"architectures\": [\"DeepseekV41ForCausalLM\"], \"model_type\": \"deepseek_v41\","
        "\"dtype\": \"bfloat16\", \"bos_token_id\": 0, \"eos_token_id\": 1, \"pad_token_id\": 2,"
        "\"quantization_config\": {\"quant_method\": \"fp8\", \"activation_scheme\": \"dynamic\","
        "\"weight_block_size\": [32, 32], \"scale_fmt\": \"ue8m0\", \"expert_dtype\": \"fp4\"},"
        "\"text_config\": {\"model_type\": \"deepseek_v41_text\", \"kv_source_layer_ids\": [],"
        "\"index_source_layer_ids\": [], \"engram_layer_ids\": [], \"engram_num_embeddings\": "
        "[]}}");
    json_object *text = rq_json_get(json, "text_config");
    if (text) {
        json_object_object_del(flat, "torch_dtype");
        json_object_object_del(flat, "expert_dtype");
        json_object_object_foreach(flat, key, value)
        {
            if (!rq_json_get(json, key))
                json_object_object_add(text, key, json_object_get(value));
        }
        add_plan(text, &model->config);
        add_dspark(text, &rq_model_network(model)->draft);
    }
    json_object_put(flat);
    return json;
}
