/* rorqual.h, as a program would use it. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { THREADS = 6 };

typedef struct {
    rq_engine *engine;
    char question[40];
    rq_buffer answer, reasoning;
    size_t enough; /* bytes of answer after which the callback stops it, or 0 */
    rq_result result;
    rq_status status;
} exchange;

static bool keep_answer(void *user, const char *text, size_t size)
{
    exchange *e = user;
    rq_buffer_append(&e->answer, text, size);
    return !e->enough || e->answer.size < e->enough;
}

static bool keep_reasoning(void *user, const char *text, size_t size)
{
    rq_buffer_append(&((exchange *)user)->reasoning, text, size);
    return true;
}

static rq_generate_options greedy(exchange *e)
{
    rq_generate_options options = RQ_GENERATE_OPTIONS_INIT;
    options.temperature = 0;
    options.on_answer = keep_answer;
    options.on_reasoning = keep_reasoning;
    options.user = e;
    e->result = (rq_result)RQ_RESULT_INIT;
    rq_buffer_truncate(&e->answer, 0);
    return options;
}

static void release(exchange *e)
{
    rq_buffer_free(&e->answer);
    rq_buffer_free(&e->reasoning);
}

static int open_engine(void **state)
{
    rq_engine_options options = RQ_ENGINE_OPTIONS_INIT;
    options.context = 200;
    options.streams = 4;
    options.threads = 1;
    return rq_engine_open((rq_engine **)state, DEMO_MODEL, &options, NULL);
}

static int close_engine(void **state)
{
    rq_engine_close(*state);
    return 0;
}

static void test_a_conversation_reuses_its_history(void **state)
{
    exchange e = {0};
    rq_turn turns[] = {
        {"user", "What is 47 + 38?"}, {"assistant", "47 + 38 = 85."}, {"user", "What is 12 + 13?"}};
    rq_generate_options options = greedy(&e);
    rq_error err;
    assert_ok(rq_generate_chat(&e.result, *state, turns, 1, &options, &err), err);
    assert_string_equal(e.answer.data, turns[1].content);
    const rq_result first = e.result;
    assert_true(first.end == RQ_END_COMPLETE && first.prompt_tokens == 14 &&
                first.generated_tokens == 12);

    options = greedy(&e);
    options.thinking = true;
    assert_ok(rq_generate_chat(&e.result, *state, turns, 3, &options, &err), err);
    assert_string_equal(e.answer.data, "12 + 13 = 25.");
    assert_non_null(strstr(e.reasoning.data, "So it is 25."));
    assert_int_equal(e.result.cached_tokens, first.prompt_tokens + first.generated_tokens - 1);
    release(&e);
}

static void test_a_reply_ends_at_its_limit_or_when_told(void **state)
{
    static const char TEXT[] = "It is a truth";
    exchange e = {0};
    rq_generate_options options = greedy(&e);
    options.max_tokens = 4;
    rq_error err;
    assert_ok(rq_generate_text(&e.result, *state, TEXT, strlen(TEXT), &options, &err), err);
    assert_true(e.result.end == RQ_END_LENGTH && e.result.generated_tokens == 4);
    const size_t four_tokens = e.answer.size;

    options = greedy(&e);
    e.enough = 1;
    assert_ok(rq_generate_text(&e.result, *state, TEXT, strlen(TEXT), &options, &err), err);
    assert_int_equal(e.result.end, RQ_END_STOPPED);
    assert_in_range(e.answer.size, 1, four_tokens - 1);
    release(&e);
}

static void *ask(void *user)
{
    exchange *e = user;
    const rq_generate_options options = greedy(e);
    e->status =
        rq_generate_chat(NULL, e->engine, &(rq_turn){"user", e->question}, 1, &options, NULL);
    return NULL;
}

static void test_threads_generate_at_once(void **state)
{
    exchange exchanges[THREADS] = {0};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        exchanges[i].engine = *state;
        snprintf(exchanges[i].question, sizeof exchanges[i].question, "What is 2%d + 31?", i);
        assert_int_equal(pthread_create(&threads[i], NULL, ask, &exchanges[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        char expected[40];
        snprintf(expected, sizeof expected, "2%d + 31 = %d.", i, 51 + i);
        pthread_join(threads[i], NULL);
        assert_int_equal(exchanges[i].status, RQ_OK);
        assert_string_equal(exchanges[i].answer.data, expected);
        release(&exchanges[i]);
    }
}

static void test_structs_of_a_later_release(void **state)
{
    struct {
        rq_generate_options known;
        uint64_t later;
    } options = {RQ_GENERATE_OPTIONS_INIT, 0};
    options.known.size = sizeof options;
    options.known.max_tokens = 1;
    rq_error err;
    assert_ok(rq_generate_text(NULL, *state, "It", 2, &options.known, &err), err);
    options.later = 1;
    assert_refused(rq_generate_text(NULL, *state, "It", 2, &options.known, &err), &err,
                   RQ_ERR_UNSUPPORTED, "later release");
    options.known.size = 0;
    assert_refused(rq_generate_text(NULL, *state, "It", 2, &options.known, &err), &err,
                   RQ_ERR_ARGUMENT, "_INIT");
}

/* The options of 0.1.0 ended with `placement`. */
static void test_a_program_from_the_first_release(void **state)
{
    (void)state;
    rq_engine *engine;
    rq_error err;
    rq_engine_options options = {.size = offsetof(rq_engine_options, placement),
                                 .context = 100,
                                 .cache_ram = (uint64_t)1 << 60};
    assert_refused(rq_engine_open(&engine, DEMO_MODEL, &options, &err), &err, RQ_ERR_ARGUMENT,
                   "_INIT");
    options.size = sizeof options;
    assert_refused(rq_engine_open(&engine, DEMO_MODEL, &options, &err), &err, RQ_ERR_MEMORY, "RAM");
    options.size = offsetof(rq_engine_options, cache_ram);
    assert_ok(rq_engine_open(&engine, DEMO_MODEL, &options, &err), err);
    assert_int_equal(rq_engine_context(engine), 100);
    rq_engine_close(engine);
}

static void test_success_leaves_the_error_alone(void **state)
{
    (void)state;
    static const rq_error UNTOUCHED = {RQ_OK, "untouched"};
    rq_error err = UNTOUCHED;
    rq_engine *engine;
    rq_engine_options opening = RQ_ENGINE_OPTIONS_INIT;
    rq_generate_options options = RQ_GENERATE_OPTIONS_INIT;
    opening.context = 100;
    options.max_tokens = 1;
    assert_ok(rq_engine_open(&engine, DEMO_DSPARK, &opening, &err), err);
    assert_ok(rq_generate_text(NULL, engine, "It", 2, &options, &err), err);
    assert_ok(rq_generate_chat(NULL, engine, &(rq_turn){"user", "Hi"}, 1, &options, &err), err);
    rq_engine_close(engine);
    assert_memory_equal(&err, &UNTOUCHED, sizeof err);
}

/* Returns how much of a text is still cached after more than the device holds. */
static int cached_after_others(uint64_t cache_ram)
{
    enum { OTHERS = 24 };
    rq_engine_options opening = RQ_ENGINE_OPTIONS_INIT;
    rq_generate_options options = RQ_GENERATE_OPTIONS_INIT;
    rq_result result = RQ_RESULT_INIT;
    opening.context = 100;
    opening.threads = 1;
    opening.cache_ram = cache_ram;
    options.max_tokens = 1;
    rq_engine *engine;
    rq_error err;
    assert_ok(rq_engine_open(&engine, DEMO_MODEL, &opening, &err), err);
    for (int i = 0; i <= OTHERS; i++) {
        const char text[] = {(char)('A' + i % OTHERS), '1', '-', '2', '-', '3'};
        assert_ok(rq_generate_text(&result, engine, text, sizeof text, &options, &err), err);
    }
    rq_engine_close(engine);
    return result.cached_tokens;
}

static void test_prefixes_come_back_from_ram(void **state)
{
    (void)state;
    assert_int_equal(cached_after_others(RQ_NO_CACHE_RAM), 0);
    assert_int_equal(cached_after_others(1 << 28), 5);
}

static void test_sampling_follows_the_model_unless_it_is_set(void **state)
{
    static const char *const FILES[] = {
        "config.json", "tokenizer.json", "model.safetensors.index.json",
        "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"};
    static const char NARROW[] = "{\"top_k\": 1}", TEXT[] = "It is a truth";
    const rq_path folder = scratch_path("narrow");
    rq_error err;
    assert_ok(rq_make_folder(folder.text, &err), err);
    scratch_file("narrow/generation_config.json", NARROW, strlen(NARROW));
    for (size_t i = 0; i < RQ_COUNT(FILES); i++) {
        rq_path from;
        assert_non_null(realpath(rq_path_format(DEMO_MODEL "/%s", FILES[i]).text, from.text));
        assert_int_equal(symlink(from.text, rq_path_format("%s/%s", folder.text, FILES[i]).text),
                         0);
    }
    rq_engine *engine;
    const rq_engine_options opening = {.size = sizeof opening, .threads = 1, .context = 200};
    assert_ok(rq_engine_open(&engine, folder.text, &opening, &err), err);

    enum { GREEDY, UNSET, WIDENED, KINDS };
    exchange e[KINDS] = {0};
    for (int i = 0; i < KINDS; i++) {
        rq_generate_options options = greedy(&e[i]);
        options.max_tokens = 16;
        options.seed = 1;
        options.temperature = i == GREEDY ? 0 : RQ_MODEL_DEFAULT;
        options.top_k = i == WIDENED ? 0 : options.top_k;
        assert_ok(rq_generate_text(NULL, i == GREEDY ? *state : engine, TEXT, strlen(TEXT),
                                   &options, &err),
                  err);
    }
    rq_engine_close(engine);
    assert_string_equal(e[UNSET].answer.data, e[GREEDY].answer.data);
    assert_string_not_equal(e[WIDENED].answer.data, e[GREEDY].answer.data);
    for (int i = 0; i < KINDS; i++)
        release(&e[i]);
}

static void test_bad_input(void **state)
{
    rq_error err;
    char digits[1000];
    memset(digits, '1', sizeof digits);
    assert_int_equal(rq_engine_context(*state), 200);
    assert_refused(rq_generate_text(NULL, *state, digits, sizeof digits, NULL, &err), &err,
                   RQ_ERR_CONTEXT, "200");
    assert_refused(rq_generate_text(NULL, *state, "", 0, NULL, &err), &err, RQ_ERR_ARGUMENT,
                   "empty");
    assert_refused(rq_generate_text(NULL, *state, "\xFF", 1, NULL, &err), &err, RQ_ERR_ARGUMENT,
                   "UTF-8");
    assert_refused(rq_generate_chat(NULL, *state, &(rq_turn){"robot", ""}, 1, NULL, &err), &err,
                   RQ_ERR_ARGUMENT, "role");

    rq_engine *engine;
    rq_engine_options options = RQ_ENGINE_OPTIONS_INIT;
    assert_int_equal(rq_engine_open(&engine, "no such model", NULL, NULL), RQ_ERR_IO);
    options.device = "abacus";
    assert_refused(rq_engine_open(&engine, DEMO_MODEL, &options, &err), &err, RQ_ERR_ARGUMENT,
                   "abacus");
    options.device = NULL;
    options.host_memory = 1 << 20;
    assert_refused(rq_engine_open(&engine, DEMO_MODEL, &options, &err), &err, RQ_ERR_MEMORY,
                   "allows only 1.0 MiB");
    assert_null(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_conversation_reuses_its_history),
        cmocka_unit_test(test_a_reply_ends_at_its_limit_or_when_told),
        cmocka_unit_test(test_threads_generate_at_once),
        cmocka_unit_test(test_structs_of_a_later_release),
        cmocka_unit_test(test_a_program_from_the_first_release),
        cmocka_unit_test(test_success_leaves_the_error_alone),
        cmocka_unit_test(test_prefixes_come_back_from_ram),
        cmocka_unit_test(test_sampling_follows_the_model_unless_it_is_set),
        cmocka_unit_test(test_bad_input),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
