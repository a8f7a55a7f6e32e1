#include "support/testing.h"

#include <math.h>

#include "model/contents.h"
#include "support/scratch.h"

static rq_error err;

/* Reads the demo model's config with the members of `changes` put in. */
static rq_status read_changed(rq_config *out, const char *changes)
{
    json_object *json = NULL;
    assert_ok(rq_json_read(&json, DEMO_MODEL "/config.json", &err), err);
    json_object *members = json_tokener_parse(changes);
    json_object_object_foreach(members, key, value)
    {
        json_object_object_add(json, key, json_object_get(value));
    }
    const rq_status status = rq_config_from_json(out, json, "config", &err);
    json_object_put(members);
    json_object_put(json);
    return status;
}

static void only_compressed_layers_use_yarn(void **state)
{
    (void)state;
    const int pairs[] = {1, 15, 20, 25, 31};
    const double expected[2][5] = {
        {7.4989421e-1, 1.3335214e-2, 3.1622777e-3, 7.4989421e-4, 1.3335214e-4},
        {6.8765602e-1, 3.6355386e-3, 2.9697778e-4, 5.3723127e-6, 5.6805290e-7}};
    rq_model *model = NULL;
    assert_ok(rq_model_open(&model, DEMO_MODEL, &err), err);
    for (int layer = 0; layer < 4; layer++) {
        for (size_t i = 0; i < RQ_COUNT(pairs); i++) {
            const float rate = model->network.layers[layer].plan.rope_rates[pairs[i]];
            assert_true(fabs(rate / expected[layer > 0][i] - 1) < 0x1p-22); /* four roundings */
        }
    }
    rq_model_close(model);
}

static void settings_survive_both_spellings(void **state)
{
    (void)state;
    rq_config config;
    rq_config again;
    assert_ok(read_changed(&config, "{\"swiglu_limit\": 7.5, \"hc_eps\": 3e-5}"), err);
    json_object *json = rq_config_to_json(&config);
    assert_ok(rq_config_from_json(&again, json, "json", &err), err);
    assert_memory_equal(&again, &config, sizeof config);
    json_object_put(json);

    config.shared_swiglu_limits[2] = 3;
    rq_gguf_header header = {0};
    rq_buffer file = {0};
    rq_gguf gguf;
    rq_catalog catalog = {0};
    rq_config_to_gguf(&header, &config, RQ_GGUF_ARCHITECTURE);
    assert_ok(rq_gguf_header_finish(&file, &header, &err), err);
    assert_ok(
        rq_gguf_parse(&gguf, &catalog, (rq_mapping){(uint8_t *)file.data, file.size}, "g", &err),
        err);
    assert_ok(rq_config_from_gguf(&again, &gguf, &catalog, "g", &err), err);
    assert_memory_equal(&again, &config, sizeof config);
    rq_gguf_free(&gguf);
    rq_buffer_free(&file);
    rq_gguf_header_free(&header);
}

static void sglangs_config_gets_its_own_models_scale(void **state)
{
    (void)state;
    rq_config config;
    const char *const bare = "{\"model_type\": \"deepseek_ref\", \"routed_scaling_factor\": null,";
    assert_ok(read_changed(&config, rq_path_format("%s \"hidden_size\": 4096}", bare).text), err);
    assert_true(config.shape.route_scale == 1.5F);
    assert_ok(read_changed(&config, rq_path_format("%s \"hidden_size\": 7168}", bare).text), err);
    assert_true(config.shape.route_scale == 2.5F);
}

static void unsupported_settings_are_named(void **state)
{
    (void)state;
    const char *cases[][2] = {
        {"{\"model_type\": \"deepseek_v41\"}", "candidate_source_layer_id is missing"},
        {"{\"model_type\": \"llama\"}", "'llama'"},
        {"{\"head_dim\": 256}", "head_dim is 256, not 512"},
        {"{\"hidden_size\": 300}", "not a multiple of 256"},
        {"{\"hidden_size\": \"256\"}", "hidden_size is not a number"},
        {"{\"num_hidden_layers\": 1e9}", "outside 1 to 256"},
        {"{\"num_hidden_layers\": 6}", "compress_ratios is missing or too short"},
        {"{\"compress_ratios\": [0, 4, 8, 4]}", "layer 2 has the compression ratio 8"},
        {"{\"o_groups\": 3}", "4 heads do not divide into 3"},
        {"{\"num_experts_per_tok\": 7}", "7 experts of only 6"},
        {"{\"rope_scaling\": null}", "rope_scaling.factor is missing"},
        {"{\"scoring_func\": \"sigmoid\"}", "'sigmoid'"},
        {"{\"quantization_config\": {\"quant_method\": \"awq\"}}", "'awq'"},
        {"{\"quantization_config\": {\"quant_method\": \"fp8\", \"moe_quant_algo\": \"NVFP4\"}}",
         "NVIDIA's NVFP4"},
        {"{\"routed_scaling_factor\": null}", "routed_scaling_factor is missing"},
        {"{\"hc_mult\": 2, \"index_topk\": null}", "index_topk is missing; hc_mult is 2, not 4"},
    };
    rq_config config;
    for (size_t i = 0; i < RQ_COUNT(cases); i++)
        assert_refused(read_changed(&config, cases[i][0]), &err, RQ_ERR_UNSUPPORTED, cases[i][1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_compressed_layers_use_yarn),
        cmocka_unit_test(settings_survive_both_spellings),
        cmocka_unit_test(sglangs_config_gets_its_own_models_scale),
        cmocka_unit_test(unsupported_settings_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
