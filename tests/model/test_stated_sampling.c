#include "support/testing.h"

#include <string.h>

#include "model/contents.h"
#include "support/scratch.h"

static rq_error err;

static rq_status read_text(rq_stated_sampling *out, const char *text)
{
    const rq_path file = scratch_file(RQ_GENERATION_CONFIG, text, strlen(text));
    return rq_sampling_from_checkpoint(out, rq_path_parent(file.text).text, &err);
}

static void assert_gives(const rq_model *model, rq_sampling_defaults expected)
{
    const rq_sampling_defaults found = rq_model_sampling(model);
    assert_memory_equal(&found, &expected, sizeof found);
}

static void settings_survive_both_spellings(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        rq_sampling_defaults expected;
    } cases[] = {
        {"{\"top_k\": null}", {1, 0, 1, 0, 1, 0, 0}},
        {"\xEF\xBB\xBF{\"top_k\": -1,\r\n\"top_p\": 0.5}", {1, 0, 0.5F, 0, 1, 0, 0}},
        {"{\"do_sample\": false, \"temperature\": 0.7}", {0, 0, 1, 0, 1, 0, 0}},
        {"{\"temperature\": 0.6, \"top_k\": 20, \"top_p\": 0.95, \"min_p\": 0.05,"
         "\"repetition_penalty\": 1.1, \"presence_penalty\": 1.5, \"frequency_penalty\": -1}",
         {0.6F, 20, 0.95F, 0.05F, 1.1F, 1.5F, -1}},
    };
    static rq_model model;
    for (size_t i = 0; i < RQ_COUNT(cases); i++) {
        assert_ok(read_text(&model.sampling, cases[i].text), err);
        assert_gives(&model, cases[i].expected);

        rq_gguf_header header = {0};
        rq_buffer file = {0};
        rq_sampling_to_gguf(&header, &model.sampling);
        assert_ok(rq_gguf_header_finish(&file, &header, &err), err);
        const rq_mapping bytes = {(uint8_t *)file.data, file.size};
        assert_ok(rq_gguf_parse(&model.gguf, &model.catalog, bytes, "g", &err), err);
        assert_ok(rq_sampling_from_gguf(&model.sampling, &model.gguf, "g", &err), err);
        assert_gives(&model, cases[i].expected);
        rq_gguf_free(&model.gguf);
        rq_buffer_free(&file);
        rq_gguf_header_free(&header);
    }
}

static void bad_settings_are_named(void **state)
{
    (void)state;
    const char *cases[][2] = {
        {"{\"temperature\": \"hot\"}", "temperature must be a number"},
        {"{\"top_p\": 95}", "top_p must be a number from 0 to 1"},
        {"{\"top_k\": 2.5}", "top_k must be a whole number"},
        {"{\"repetition_penalty\": 0}", "repetition_penalty must be"},
        {"{\"do_sample\": \"no\"}", "do_sample must be true or false"},
        {"{\"top_k\": ", RQ_GENERATION_CONFIG},
    };
    rq_stated_sampling sampling;
    for (size_t i = 0; i < RQ_COUNT(cases); i++)
        assert_refused(read_text(&sampling, cases[i][0]), &err, RQ_ERR_FORMAT, cases[i][1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(settings_survive_both_spellings),
        cmocka_unit_test(bad_settings_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
