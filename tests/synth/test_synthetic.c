#include "support/testing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/arch_v41.h"
#include "model/contents.h"
#include "model/forward.h"
#include "support/scratch.h"
#include "synth/presets.h"
#include "synth/synthetic.h"
#include "text/tokenizer/tokenizer.h"

static rq_error err;

static rq_model *opened(rq_synthetic_spec spec)
{
    rq_model *model = NULL;
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    return model;
}

static bool same_tensor(const rq_tensor *a, const rq_tensor *b)
{
    const size_t scales = rq_tensor_scale_bytes(a);
    return a->type == b->type && memcmp(a->data, b->data, rq_tensor_bytes(a) - scales) == 0 &&
           (!scales || memcmp(a->scales, b->scales, scales) == 0);
}

static void assert_same_model(const rq_model *a, const rq_model *b)
{
    assert_memory_equal(&a->config, &b->config, sizeof a->config);
    for (int w = 0; w < a->weights.count; w++)
        for (int m = 0; m < a->weights.items[w].count; m++)
            assert_true(same_tensor(rq_weight_matrix(&a->weights.items[w], m),
                                    rq_weight_matrix(&b->weights.items[w], m)));
}

static void assert_tokenizes(const rq_model *model)
{
    const char text[] = "<｜User｜>ab cd é</think>";
    rq_vocabulary vocabulary;
    rq_tokenizer *tokenizer = NULL;
    rq_tokens tokens = {0};
    rq_buffer back = {0};
    assert_ok(rq_model_vocabulary(&vocabulary, model, &err), err);
    assert_ok(rq_tokenizer_open(&tokenizer, &vocabulary, &err), err);
    for (int id = 0; id < model->config.shape.vocab; id++)
        assert_true(rq_tokenizer_piece(tokenizer, id).size > 0);
    for (int marker = 0; marker < RQ_MARKER_COUNT; marker++)
        assert_true(rq_tokenizer_marker(tokenizer, marker) >= 0);
    assert_ok(rq_tokenizer_encode(&tokens, tokenizer, text, strlen(text), RQ_TEXT_MARKED, &err),
              err);
    assert_int_equal(tokens.count, 7);
    assert_ok(rq_tokenizer_decode(&back, tokenizer, tokens.ids, tokens.count, &err), err);
    assert_string_equal(back.data, text);
    rq_buffer_free(&back);
    rq_tokens_free(&tokens);
    rq_tokenizer_close(tokenizer);
    rq_vocabulary_free(&vocabulary);
}

static void memory_windows_and_files_hold_one_model(void **state)
{
    (void)state;
    const char *names[] = {"tiny:q2",    "tiny:mxfp4",     "tiny:official",     "tiny:agentic-q2",
                           "Tiny:Mixed", "tiny:mixed-iq2", "tiny-v41:official", "tiny-v41:q2"};
    for (size_t i = 0; i < RQ_COUNT(names); i++) {
        rq_synthetic_spec spec = {.name = names[i],
                                  .layers = strstr(names[i], "v41") ? 9 : 3,
                                  .experts = 64,
                                  .threads = 1};
        rq_model *apart = opened(spec);
        const rq_layer *layers = apart->network.layers;
        assert_false(same_tensor(&layers[0].experts[0].up, &layers[0].experts[1].up));
        assert_false(same_tensor(&layers[0].experts[0].up, &layers[0].experts[0].gate));
        assert_false(same_tensor(&layers[0].weights[RQ_W_KV], &layers[1].weights[RQ_W_KV]));

        spec.threads = 3;
        spec.overlap_experts = true;
        rq_model *overlapping = opened(spec);
        assert_true(overlapping->memory.size < apart->memory.size);
        assert_same_model(apart, overlapping);

        rq_model *loaded = NULL;
        const rq_path path = scratch_path(names[i]);
        assert_ok(rq_synthetic_write(path.text, &spec, (rq_progress){0}, &err), err);
        assert_ok(rq_model_open(&loaded, path.text, &err), err);
        assert_same_model(apart, loaded);
        assert_tokenizes(loaded);
        rq_model_close(loaded);
        rq_model_close(overlapping);
        rq_model_close(apart);
    }
}

enum { TOKENS = 96, EXPERTS = 16, LAYERS = 43, STATE = RQ_STREAMS * 256 };

static void check_layer(void *user, rq_backend *be, int layer, rq_site site)
{
    static float streams[TOKENS * STATE];
    int32_t picks[TOKENS][2];
    if (site == RQ_SITE_LAYER_OUTPUT) {
        assert_ok(be->ops->get(be, streams, layer, RQ_ACT_STREAMS, &err), err);
        double squares = 0;
        for (size_t i = 0; i < RQ_COUNT(streams); i++)
            squares += streams[i] * streams[i] / (TOKENS * STATE);
        assert_true(squares > 0.5 && squares < 25);
        ++*(int *)user;
    } else if (site == RQ_SITE_HIDDEN) {
        assert_ok(be->ops->get(be, picks, layer, RQ_ACT_PICKS, &err), err);
        int uses[EXPERTS] = {0};
        for (int t = 0; t < TOKENS; t++) {
            assert_int_not_equal(picks[t][0], picks[t][1]);
            uses[picks[t][0]]++;
            uses[picks[t][1]]++;
        }
        for (int e = 0; e < EXPERTS; e++)
            assert_true(uses[e] < TOKENS / 2); /* four times an even share */
    }
}

static void assert_stays_in_range(const char *name)
{
    rq_model *model =
        opened((rq_synthetic_spec){.name = name, .layers = LAYERS, .experts = EXPERTS});
    const rq_backend_options options = {
        .threads = 1, .max_rows = TOKENS, .context = TOKENS, .tails = 1, .pages = 1};
    const rq_device *device = NULL;
    rq_device_info info;
    rq_backend *be = NULL;
    assert_ok(rq_device_find(&device, &info, "cpu", &err), err);
    assert_ok(device->open(&be, &model->network, &options, &err), err);
    int32_t tokens[TOKENS];
    for (int t = 0; t < TOKENS; t++)
        tokens[t] = 13 * t;
    const rq_span span = {.rows = TOKENS, .pages = &(int32_t){0}};
    int layers_seen = 0;
    rq_forward(be, &model->network, &(rq_batch){tokens, TOKENS, &span, 1},
               &(rq_forward_options){.observe = check_layer, .user = &layers_seen});
    assert_int_equal(layers_seen, LAYERS);
    be->ops->close(be);
    rq_model_close(model);
}

static void a_deep_model_stays_in_range_and_spreads_its_tokens(void **state)
{
    (void)state;
    assert_stays_in_range("tiny:q2");
    assert_stays_in_range("tiny-v41:q2");
}

/* A letter for each layer: window, pairs or single rows; upper case if it selects. */
static void spell_plan(char *out, const rq_network *network)
{
    for (int i = 0; i < network->layer_count; i++) {
        const rq_layer_plan *plan = rq_plan_of_layer(network, i);
        if (plan->engram.rows)
            *out++ = '+';
        *out++ = (rq_compresses(plan) ? "?SP" : rq_selects(plan) ? "?I?" : "wsp")[plan->ratio];
    }
    *out = 0;
}

static void v41_has_a_valid_plan_at_any_depth(void **state)
{
    (void)state;
    const char *expected[LAYERS] = {
        [4] = "+wPSI", [9] = "w+wPp+PSsIs", [40] = "w+wPpppppPppppp+PpppppSsssIsssIsssIsssIsss"};
    for (int layers = 1; layers < LAYERS; layers++) {
        rq_model *model = calloc(1, sizeof *model);
        const rq_synthetic_spec spec = {"v41:q2", layers, .vocab = 512,
                                        .engram_bytes = 20000000000};
        assert_ok(rq_preset_describe(model, &spec, &err), err);
        rq_problems problems = {0};
        rq_v41_check_plan(&problems, &model->config);
        assert_int_equal(problems.kinds, 0);
        char plan[2 * LAYERS];
        spell_plan(plan, &model->network);
        if (expected[layers])
            assert_string_equal(plan, expected[layers]);
        double table_bytes = 0;
        for (int i = 0; i < layers; i++)
            table_bytes += rq_tensor_bytes(&model->network.layers[i].weights[RQ_W_ENGRAM_TABLE]);
        assert_true(layers < 4 || fabs(table_bytes / 2e10 - 1) < 1e-3);
        rq_model_close(model);
    }
}

static void impossible_requests_are_refused(void **state)
{
    (void)state;
    rq_model *model = NULL;
    const char *unknown[] = {"flash", "flash:", "flash:lossless", "huge:q2", ""};
    for (size_t i = 0; i < RQ_COUNT(unknown); i++)
        assert_refused(rq_synthetic_open(&model, &(rq_synthetic_spec){.name = unknown[i]}, &err),
                       &err, RQ_ERR_ARGUMENT, "agentic-q2");
    rq_synthetic_spec spec = {.name = "pro:mxfp4", .experts = 5};
    assert_refused(rq_synthetic_open(&model, &spec, &err), &err, RQ_ERR_ARGUMENT, "from 6 to");
    spec = (rq_synthetic_spec){.name = "tiny-v41:q2", .drafter = RQ_DRAFTER_MTP};
    assert_refused(rq_synthetic_open(&model, &spec, &err), &err, RQ_ERR_ARGUMENT, "no MTP");
    spec = (rq_synthetic_spec){.name = "tiny-v41:q2", .engram_bytes = (size_t)1 << 40};
    assert_refused(rq_synthetic_open(&model, &spec, &err), &err, RQ_ERR_ARGUMENT, "at most");
    spec.name = "tiny:q2";
    assert_refused(rq_synthetic_open(&model, &spec, &err), &err, RQ_ERR_ARGUMENT, "no Engram");

    scratch_file("config.json", "{}", 2);
    spec = (rq_synthetic_spec){.name = "tiny:official"};
    assert_refused(rq_synthetic_write(scratch_path("").text, &spec, (rq_progress){0}, &err), &err,
                   RQ_ERR_IO, "already holds a model");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(memory_windows_and_files_hold_one_model),
        cmocka_unit_test(a_deep_model_stays_in_range_and_spreads_its_tokens),
        cmocka_unit_test(v41_has_a_valid_plan_at_any_depth),
        cmocka_unit_test(impossible_requests_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
