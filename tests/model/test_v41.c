/* The parts of DeepSeek-V4.1 that its goldens cannot show: tests/golden/v41/README.md. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "backend/cpu/rows.h"
#include "engine/cache/key.h"
#include "model/contents.h"
#include "model/engram/classes.h"
#include "model/engram/hash.h"
#include "model/memory/costs.h"
#include "model/memory/plan.h"
#include "support/scratch.h"
#include "support/testing.h"

static rq_error err;
static rq_model *demo;

static int open_demo(void **state)
{
    (void)state;
    return rq_model_open(&demo, DEMO_V41, &err) != RQ_OK;
}

static int close_demo(void **state)
{
    (void)state;
    rq_model_close(demo);
    return 0;
}

/* Reads the demo model's config with the members of `changes` put among its text settings. */
static rq_status read_changed(rq_config *out, const char *changes)
{
    json_object *json = NULL;
    assert_ok(rq_json_read(&json, DEMO_V41 "/config.json", &err), err);
    json_object *members = json_tokener_parse(rq_path_format("{%s}", changes).text);
    json_object_object_foreach(members, key, value)
    {
        json_object_object_add(rq_json_get(json, "text_config"), key, json_object_get(value));
    }
    const rq_status status = rq_config_from_json(out, json, "config", &err);
    json_object_put(members);
    json_object_put(json);
    return status;
}

static void forbidden_plans_are_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"'index_source_layer_ids': [0, 3]", "layer 2 is a KV source but not an index source"},
        {"'compress_ratios': [0, 0, 1, 1]", "layer 0 is a source but has the compression ratio 0"},
        {"'compress_ratios': [2, 1, 1, 1]", "layer 1 has no KV source of its compression ratio, 1"},
        {"'kv_source_layer_ids': [2]", "layer 0 has no KV source"},
        {"'compress_ratios': [4, 4, 1, 1]", "the compression ratio 4, not 0, 1 or 2"},
        {"'candidate_source_layer_id': 0", "layer 0, is not the last KV source"},
        {"'candidate_topk_blocks': 4", "may hold only 25 rows, and index_topk is 32"},
        {"'candidate_block_size': 16", "candidate_block_size is 16, not 8"},
        {"'kv_source_layer_ids': [0, 4]", "kv_source_layer_ids does not list the model's layers"},
        {"'index_source_layer_ids': [2, 0]", "in rising order"},
        {"'engram_layer_ids': null", "engram_layer_ids is not a list"},
        {"'engram_num_embeddings': []", "does not give the rows of each Engram table"},
        {"'engram_num_embeddings': [800]", "said to have 800 rows, but its hashes need 803"},
        {"'engram_pad_token_id': 768", "engram_pad_token_id is outside the vocabulary"},
        {"'num_experts_per_tok': 1", "num_experts_per_tok is 1"},
    };
    rq_config config;
    for (size_t i = 0; i < RQ_COUNT(cases); i++)
        assert_refused(read_changed(&config, cases[i][0]), &err, RQ_ERR_UNSUPPORTED, cases[i][1]);
    assert_ok(read_changed(&config, "'candidate_source_layer_id': -1"), err);
}

/* The heights are those of the released config.json, and the multipliers NumPy's. */
static void the_released_models_hashes(void **state)
{
    (void)state;
    const rq_config config = {.shape.engram_heads = 8,
                              .v41 = {.engram_rows = {[1] = 384006168, [14] = 384016682},
                                      .least_part_rows = 16000000,
                                      .token_classes = 99092}};
    const uint64_t multipliers[2][RQ_NGRAM] = {
        {76632096046245, 4839876093313, 35959672319349, 73987337458391},
        {67716810739261, 51510806800915, 30921347202721, 82619226485591}};
    for (int table = 0; table < 2; table++) {
        const rq_engram_plan plan = rq_plan_engram(&config, table ? 14 : 1);
        int rows = 0;
        for (int i = 0; i < rq_engram_lookups(&config.shape); i++)
            rows += plan.part_rows[i];
        assert_int_equal(rows, plan.rows);
        assert_memory_equal(plan.multipliers, multipliers[table], sizeof plan.multipliers);
    }
}

static void tokens_that_look_alike_share_a_class(void **state)
{
    (void)state;
    static const struct {
        const char *spelling;
        bool added;
        int32_t class;
    } cases[] = {
        {"The", false, 0},
        {"\u0120the", false, 0}, /* a space before it */
        {"\u00C9", true, 1},
        {"\uFF25", true, 1},
        {"e", false, 1},
        {"\u0120", false, 2},
        {"\u010A\u010A", false, 2}, /* a space; two line feeds */
        {"\u0301", true, 3},
        {"\u0903", true, 4}, /* marks alone stay as they are */
        {"e\u0903", true, 1},
        {"\u00A1", false, 5}, /* a byte that is no character */
        {"\u00A1", true, 5},
        {"", false, 0},
        {"\u0100", false, 6}, /* no token; NUL */
    };
    rq_vocabulary vocabulary;
    assert_ok(rq_vocabulary_allocate(&vocabulary, RQ_COUNT(cases), 0, &err), err);
    for (size_t i = 0; i < RQ_COUNT(cases); i++) {
        vocabulary.tokens[i] = (rq_string){cases[i].spelling, strlen(cases[i].spelling)};
        vocabulary.added[i] = cases[i].added;
    }
    int32_t classes[RQ_COUNT(cases)];
    int count;
    assert_ok(rq_classify_tokens(classes, &count, &vocabulary, &err), err);
    rq_vocabulary_free(&vocabulary);
    assert_int_equal(count, 7);
    for (size_t i = 0; i < RQ_COUNT(cases); i++)
        assert_int_equal(classes[i], cases[i].class);
}

/* The digest is of the map whose SHA-256, c60a8632..., other implementations give. */
static void the_official_tokenizers_classes(void **state)
{
    (void)state;
    static int32_t classes[129280];
    rq_vocabulary vocabulary;
    int count;
    const char *path = outside_fixture("chat/official/tokenizer.json");
    assert_ok(rq_vocabulary_read_json(&vocabulary, path, &err), err);
    assert_int_equal(vocabulary.token_count, RQ_COUNT(classes));
    assert_ok(rq_classify_tokens(classes, &count, &vocabulary, &err), err);
    rq_vocabulary_free(&vocabulary);
    assert_int_equal(count, 99092);
    assert_int_equal(XXH3_64bits(classes, sizeof classes), 0xCBD0B3B62C33C913U);
}

static void round_row(float *values, rq_row_format format)
{
    uint8_t row[RQ_MAX_ROW_BYTES];
    rq_row_encode(row, values, format);
    rq_row_decode(values, row, format);
}

static void a_window_row_has_a_scale_for_each_32_values(void **state)
{
    (void)state;
    float values[RQ_HEAD_DIM] = {448, [31] = 0x1p-12F, 0x1p-12F, [RQ_HEAD_DIM - 1] = 1.03F};
    round_row(values, RQ_ROW_FP8);
    assert_true(values[0] == 448 && values[31] == 0 && values[32] == 0x1p-12F);
    assert_true(values[RQ_HEAD_DIM - 1] == 1); /* those that rotate are rounded too */
}

static void a_compressed_row_has_an_e4m3_scale_for_each_16_values(void **state)
{
    (void)state;
    float values[RQ_HEAD_DIM] = {1, 0.3F, -0.04F, [16] = 0x1p-10F, [32] = 6.2F};
    round_row(values, RQ_ROW_FP4);
    assert_true(values[0] == 1.03125F && values[1] == 0.2578125F && values[2] == 0);
    assert_true(values[16] == 0x1p-10F && values[32] == 6 && values[48] == 0);
}

static void a_table_takes_no_memory_but_is_part_of_the_caches_key(void **state)
{
    (void)state;
    rq_tensor *table = &demo->network.layers[1].weights[RQ_W_ENGRAM_TABLE];
    const rq_tensor whole = *table;
    const rq_backend_options options = {.threads = 1};
    const double bytes = rq_network_weigh(&demo->network).total_bytes;
    uint64_t keys[2];
    assert_ok(rq_cache_key(&keys[0], &demo->network, &options, &err), err);
    *table = rq_tensor_rows(&whole, 1, whole.rows - 1);
    assert_ok(rq_cache_key(&keys[1], &demo->network, &options, &err), err);
    assert_true(rq_network_weigh(&demo->network).total_bytes == bytes);
    *table = whole;
    assert_true(keys[0] != keys[1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(forbidden_plans_are_named),
        cmocka_unit_test(the_released_models_hashes),
        cmocka_unit_test(tokens_that_look_alike_share_a_class),
        cmocka_unit_test(the_official_tokenizers_classes),
        cmocka_unit_test(a_window_row_has_a_scale_for_each_32_values),
        cmocka_unit_test(a_compressed_row_has_an_e4m3_scale_for_each_16_values),
        cmocka_unit_test(a_table_takes_no_memory_but_is_part_of_the_caches_key),
    };
    return cmocka_run_group_tests(tests, open_demo, close_demo);
}
