/* What the log tells of a request: why its cache was lost, and how far its prompt has been read.
 * The tests play the engine's part, so they say what the cache found. */
#include "support/service.h"

#include <stdio.h>

#define PROSE "It is a truth that she said, and he did not know what to think of it. "
#define USER(text) "{'role': 'user', 'content': '" text "'}"
#define REPLY(members) "{'role': 'assistant', " members "}"
#define CHAT(settings, messages) "{" settings "'messages': [" messages "]}"
#define TOOLS(a, b) "'tools': [{'function': {'name': '" a "'}}, {'function': {'name': '" b "'}}], "
#define CALL(city) "'tool_calls': [{'function': {'name': 'f', 'arguments': {'city': '" city "'}}}]"

enum { ALL = -1 }; /* the cache has all that is common with an earlier request */

typedef struct {
    api_service service;
    server_activity activity;
    server_tracker tracker;
    api_order order;
    rq_usage usage;
    rq_buffer told;
} desk;

static int set_up(void **state)
{
    static desk d;
    *state = &d;
    d = (desk){0};
    open_service(&d.service, demo_tokenizer());
    server_activity_init(&d.activity, NULL);
    return 0;
}

static int tear_down(void **state)
{
    desk *d = *state;
    server_activity_free(&d->activity);
    close_service(&d->service);
    rq_buffer_free(&d->told);
    return 0;
}

static void hear(desk *d, rq_event_kind kind, int32_t token)
{
    server_tracker_hear(&d->tracker, 0,
                        &(rq_event){.kind = kind, .usage = &d->usage, .chosen.token = token});
}

static void start(desk *d, const char *body, int cached, int matched)
{
    assert_true(api_order_read(&d->order, &d->service, &API_CHAT, requoted_json(body), 0));
    server_tracker_begin(&d->tracker, &d->activity, "::1", "POST", "/");
    server_tracker_queue(&d->tracker, &(server_first_job){.chat = &d->order.request.chat,
                                                          .prompt = d->order.prompts,
                                                          .tokenizer = d->service.tokenizer,
                                                          .salt = d->order.request.cache_salt,
                                                          .dropped_tools = rq_string_of("")});
    const int common = d->tracker.record.comparison.longest.common;
    d->usage = (rq_usage){.prompt_tokens = (int)d->order.prompts->tokens.count,
                          .cached_tokens = cached == ALL ? common : cached,
                          .matched_tokens = matched == ALL ? common : matched};
    d->usage.read_tokens = d->usage.cached_tokens;
    hear(d, RQ_EVENT_PROGRESS, 0);
}

/* Returns the cause of its miss, or "", with the words in `told`. */
static const char *end(desk *d)
{
    hear(d, RQ_EVENT_DONE, 0);
    server_tracker_end(&d->tracker, HTTP_OK, NULL, NULL);
    api_order_free(&d->order);
    rq_buffer_truncate(&d->told, 0);
    const char *cause = server_explain_miss(&d->told, &d->tracker.record.comparison, &d->usage);
    return cause ? cause : "";
}

static const char *serve(desk *d, const char *body, const char *reply, int cached, int matched)
{
    start(d, body, cached, matched);
    rq_tokens tokens = encoded(d->service.tokenizer, rq_string_of(reply), RQ_TEXT_MARKED);
    for (size_t i = 0; i <= tokens.count; i++) {
        d->usage.generated_tokens++;
        hear(d, RQ_EVENT_TOKEN,
             i < tokens.count ? tokens.ids[i]
                              : rq_tokenizer_marker(d->service.tokenizer, RQ_MARKER_EOS));
    }
    rq_tokens_free(&tokens);
    return end(d);
}

static void assert_told(const desk *d, const char *words)
{
    if (!strstr(rq_string_in(&d->told).data, words))
        fail_msg("\"%s\" lacks \"%s\"", rq_string_in(&d->told).data, words);
}

static void the_part_that_changed_is_named(void **state)
{
    // clang-format off
    static const struct {
        const char *first, *reply, *second, *words;
    } CASES[] = {
        {CHAT(TOOLS("f", "g"), USER(PROSE)), "", CHAT(TOOLS("g", "f"), USER(PROSE)),
         "in the order of the tools, starting with \"g\""},
        {CHAT(TOOLS("f", "g"), USER(PROSE)), "", CHAT(TOOLS("f", "h"), USER(PROSE)),
         "in the tools, starting with \"h\""},
        {CHAT(TOOLS("f", "g"), USER(PROSE)), "",
         CHAT(TOOLS("f", "g") "'tool_choice': 'none', 'reasoning_effort': 'max', ", USER(PROSE)),
         "in thinking (now on) and the tools (0, were 2)"},
        {CHAT("", USER("a") "," REPLY("'content': 'b'") "," USER(PROSE)), "",
         CHAT("", USER("a") "," USER("c") "," REPLY("'content': 'b'") "," USER(PROSE)),
         "in message 2 (user)"},
        {CHAT("", USER("a") "," USER("c") "," REPLY("'content': 'b'") "," USER(PROSE)), "",
         CHAT("", USER("a") "," REPLY("'content': 'b'") "," USER(PROSE)),
         "in what follows message 1 (user)"},
        {CHAT("'think': true, ", USER("a")), PROSE "</think>b",
         CHAT("'think': true, ", USER("a") "," REPLY("'content': 'b'") "," USER(PROSE)),
         "in message 2 (assistant), whose reasoning the chat format"},
        {CHAT("'think': true, " TOOLS("f", "g"), USER("a")), PROSE "</think>b",
         CHAT("'think': true, " TOOLS("f", "g"), USER("a") "," REPLY("'content': 'b'") "," USER(PROSE)),
         "in message 2 (assistant), whose reasoning was not sent back"},
        {CHAT("'think': true, " TOOLS("f", "g"), USER("a")), PROSE "</think>b",
         CHAT("'think': true, " TOOLS("f", "g"), USER("a") "," REPLY("'reasoning': 'Hm'") "," USER(PROSE)),
         "in the reasoning of message 2 (assistant)"},
        {CHAT("", USER("a") "," REPLY(CALL("Paris")) "," USER(PROSE)), "",
         CHAT("", USER("a") "," REPLY(CALL("Rome")) "," USER(PROSE)),
         "in the tool calls of message 2 (assistant)"},
    };
    // clang-format on
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        tear_down(state);
        set_up(state);
        serve(*state, CASES[i].first, CASES[i].reply, 0, 0);
        assert_string_equal(serve(*state, CASES[i].second, "", ALL, ALL), "changed");
        assert_told(*state, CASES[i].words);
    }
}

/* Of random roles, and ending with a user's. Message number `edited` gets another text. */
static rq_buffer random_chat(uint64_t seed, const char *settings, size_t count, size_t edited)
{
    static const char *const ROLES[] = {"user", "assistant", "tool", "system"};
    rq_buffer body = {0};
    rq_buffer_printf(&body, "{%s'messages': [", settings);
    for (size_t i = 1; i <= count; i++) {
        const char *role = ROLES[random_below(&seed, i == 1 ? 1 : RQ_COUNT(ROLES))];
        rq_buffer_printf(&body, "{'role': '%s', 'content': 'Line %zu%s'}, ", role,
                         random_below(&seed, 1000), i == edited ? " and more" : "");
    }
    rq_buffer_puts(&body, USER(PROSE) "]}");
    return body;
}

static void serve_and_free(desk *d, rq_buffer body)
{
    serve(d, body.data, "Yes.", ALL, ALL);
    rq_buffer_free(&body);
}

static void any_edited_message_is_found(void **state)
{
    desk *d = *state;
    for (uint64_t seed = 1000, round = 0; round < 100; round++) {
        const size_t count = 1 + random_below(&seed, 12), edited = 1 + random_below(&seed, count);
        char salt[sizeof "'cache_salt': '100', "];
        snprintf(salt, sizeof salt, "'cache_salt': '%d', ", (int)round);
        serve_and_free(d, random_chat(seed << 8, salt, count, 0));
        assert_told(d, "no recent prompt with its cache_salt");
        serve_and_free(d, random_chat(seed << 8, salt, count, edited));
        assert_int_equal(d->tracker.record.comparison.difference.message, edited);
    }
}

static void a_conversation_is_known_under_a_new_preamble(void **state)
{
    desk *d = *state;
    serve_and_free(d, random_chat(100, "'system': 'Old', ", 9, 0));
    const server_record own = d->tracker.record;
    serve_and_free(d, random_chat(200, "'system': 'New', ", 9, 0));
    serve_and_free(d, random_chat(100, "'system': 'New', ", 9, 0));
    assert_memory_equal(d->tracker.record.comparison.nearest.id, own.id, SERVER_SHORT_ID);
    assert_told(d, "in the system text");
}

static void evicted_is_told_from_never_saved(void **state)
{
    static const char FIRST[] = CHAT("", USER(PROSE PROSE "a")),
                      FORK[] = CHAT("", USER(PROSE PROSE "b"));
    desk *d = *state;
    assert_string_equal(serve(d, FIRST, "", 0, 0), "new");
    assert_string_equal(serve(d, FIRST, "", ALL, ALL), "");
    assert_string_equal(serve(d, FIRST, "", 0, 0), "evicted");
    assert_string_equal(serve(d, FIRST, "", 0, ALL), "evicted"); /* its state, but not its pages */
    serve(d, FORK, "", 0, ALL);
    assert_told(d, "no state is saved between tokens 0 and ");

    start(d, CHAT("'cache_salt': 'left', ", USER(PROSE PROSE)), 0, 0);
    d->usage.read_tokens = 2 * SERVER_LEAST_LOSS;
    end(d);
    serve(d, CHAT("'cache_salt': 'left', ", USER(PROSE PROSE)), "", 0, 0);
    assert_string_equal(d->told.data, "no state is saved between tokens 0 and 32");
}

static void what_only_the_disk_remembers_is_no_miss(void **state)
{
    assert_string_equal(serve(*state, CHAT("", USER("a" PROSE PROSE)), "", 20, 20), "");
    assert_string_equal(serve(*state, CHAT("", USER("b" PROSE PROSE)), "", 20, 20), "");
}

static void add_tokens(server_history *history, int32_t token, size_t count)
{
    const rq_prompt prompt = {.tokens = {.ids = test_calloc(count, sizeof token), .count = count}};
    prompt.tokens.ids[0] = token;
    server_transcript *transcript = server_transcript_open("id", 0, NULL, &prompt);
    server_history_compare(history, transcript, NULL, NULL);
    server_history_add(history, transcript, &(rq_usage){.read_tokens = (int)count});
    test_free(prompt.tokens.ids);
}

static void the_history_is_bounded(void **state)
{
    server_history *history = &((desk *)*state)->activity.history;
    for (size_t length = 1; length < 10; length++)
        add_tokens(history, 0, length);
    assert_int_equal(history->count, 1);
    for (int32_t token = 1; token < 2 * SERVER_HISTORY_ENTRIES; token++)
        add_tokens(history, token, 1);
    assert_int_equal(history->count, SERVER_HISTORY_ENTRIES);
    for (int32_t token = 1; token < 10; token++)
        add_tokens(history, -token, RQ_MAX_CONTEXT);
    assert_in_range(history->bytes, SERVER_HISTORY_BYTES / 2, SERVER_HISTORY_BYTES);
}

static void a_long_prompt_tells_its_progress(void **state)
{
    desk *d = *state;
    rq_error err;
    FILE *file = tmpfile();
    assert_ok(server_log_open(&d->activity.log, fileno(file), SERVER_LOG_TEXT, &err), err);
    rq_buffer body = {0};
    rq_buffer_puts(&body, "{'messages': [{'role': 'user', 'content': '");
    for (int i = 0; i < 9996; i++) /* a token each, beside four markers */
        rq_buffer_puts(&body, "7");
    rq_buffer_puts(&body, "'}]}");
    start(d, body.data, 0, 0);
    for (int second = 1; second < 12; second++) {
        d->usage.prefill_seconds = second;
        d->usage.read_tokens = 800 * second;
        hear(d, RQ_EVENT_PROGRESS, 0);
    }
    end(d);
    server_log_close(d->activity.log);

    static const char *const LINES[] = {
        " starts on a prompt of 10000 tokens (0 cached); cache miss: there is no recent prompt",
        " has read 4000 of 10000 tokens (40%) at 800 t/s, 8 s to go\n",
        " has read 8000 of 10000 tokens (80%) at 800 t/s, 2 s to go\n"};
    char line[256];
    rewind(file);
    for (size_t i = 0; i < RQ_COUNT(LINES); i++)
        if (!fgets(line, sizeof line, file) || !strstr(line, LINES[i]))
            fail_msg("line %zu lacks \"%s\"", i, LINES[i]);
    assert_null(fgets(line, sizeof line, file));
    fclose(file);
    rq_buffer_free(&body);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(the_part_that_changed_is_named),
        TEST(any_edited_message_is_found),
        TEST(a_conversation_is_known_under_a_new_preamble),
        TEST(evicted_is_told_from_never_saved),
        TEST(what_only_the_disk_remembers_is_no_miss),
        TEST(the_history_is_bounded),
        TEST(a_long_prompt_tells_its_progress),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
