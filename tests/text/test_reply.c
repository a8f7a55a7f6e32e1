#include "support/markup.h"
#include "support/text.h"

#include "text/json_text.h"

#define LS CALL("shell", TEXT_PARAM("cmd", "ls"))
#define LS_PARSED "call[shell] arguments[{\"cmd\": \"ls\"}] end[] "
#define LS_UNCLOSED INVOKE("shell") TEXT_PARAM("cmd", "ls")
#define LS_CUT "call[shell] arguments[{\"cmd\": \"ls\"] OPEN"
#define EMPTY(name) RQ_INVOKE_OPEN name "\"/>"
#define PUT_PARSED "call[put] arguments[{}] end[] "
#define OLD_WRAPPER(slash) "<" slash RQ_DSML "function_calls>"
#define REPLACEMENT "\uFFFD"

static const rq_tool TOOLS[] = {{.name = {"shell", 5}}, {.name = {"put", 3}}};
static const rq_reply_options WITH_TOOLS = {
    .revision = &RQ_CHAT_0731, .tools = TOOLS, .tool_count = RQ_COUNT(TOOLS)};
static const rq_reply_options THINKING = {
    .revision = &RQ_CHAT_0731, .tools = TOOLS, .tool_count = RQ_COUNT(TOOLS), .in_reasoning = true};

/* Most tests run in each format, and their cases are respelled for it. */
static const rq_chat_format *format;

typedef struct {
    const char *completion, *parsed;
} reply_case;

/* The result must be the same wherever the tokens break. */
static void assert_tokens_parse(const rq_tokenizer *tokenizer, rq_tokens tokens,
                                rq_reply_options options, const char *want)
{
    options.revision = options.revision ? format : NULL;
    rq_tokens forms[] = {tokens, in_single_bytes(tokenizer, &tokens)};
    for (size_t i = 0; i < RQ_COUNT(forms); i++) {
        rq_buffer got = transcribe(tokenizer, &forms[i], options);
        assert_string_equal(got.data, want);
        rq_buffer_free(&got);
        rq_tokens_free(&forms[i]);
    }
}

static void assert_parses(const char *completion, rq_reply_options options, const char *want)
{
    const rq_tokenizer *tokenizer = demo_tokenizer();
    rq_buffer text = respelled(completion, format), parsed = respelled(want, format);
    assert_tokens_parse(tokenizer, encoded(tokenizer, rq_string_in(&text), RQ_TEXT_MARKED), options,
                        parsed.data);
    rq_buffer_free(&text);
    rq_buffer_free(&parsed);
}

#define assert_all_parse(cases, options)                                                           \
    for (size_t i_ = 0; i_ < RQ_COUNT(cases); i_++)                                                \
    assert_parses((cases)[i_].completion, options, (cases)[i_].parsed)

static void reasoning_ends_only_at_its_marker_or_with_calls(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        {"\na \n" RQ_THINK_CLOSE "\nb\n" RQ_EOS, "reasoning[\na \n] content[\nb\n] ENDED"},
        {"Let me thi", "reasoning[Let me thi] OPEN"},
        {"Hm.\n\n" RQ_EOS, "reasoning[Hm.\n\n] ENDED"},
        {"List." CALLS(LS) RQ_EOS, "reasoning[List.] " LS_PARSED "CALLS"},
        {"List.\n" LS RQ_EOS, "reasoning[List.] " LS_PARSED "CALLS"},
        {"So" CALLS(LS), "reasoning[So" CALLS(LS) "] OPEN"},
        {"So" CALLS(LS) RQ_THINK_CLOSE "No." RQ_EOS,
         "reasoning[So" CALLS(LS) "] content[No.] ENDED"},
        {"So" CALLS(LS) " no." CALLS(LS) RQ_EOS,
         "reasoning[So" CALLS(LS) " no.] " LS_PARSED "CALLS"},
        {"So" RQ_CALLS_OPEN INVOKE("shell") RQ_THINK_CLOSE CALLS(LS),
         "reasoning[So" RQ_CALLS_OPEN INVOKE("shell") "] " LS_PARSED "CALLS"},
    };
    assert_all_parse(CASES, THINKING);
}

static void calls_survive_a_faulty_wrapper(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        {"On it.\n" CALLS(LS LS) "ignored", "content[On it.\n] " LS_PARSED LS_PARSED "CALLS"},
        {"\n\n" LS RQ_CALLS_CLOSE, LS_PARSED "CALLS"},
        {RQ_CALLS_OPEN LS RQ_EOS, LS_PARSED "CALLS"},
        {"Ok.\n" OLD_WRAPPER("") " \t" LS "\n " OLD_WRAPPER("/"),
         "content[Ok.] " LS_PARSED "CALLS"},
        {LS "Done." RQ_EOS, LS_PARSED "content[\nDone.] CALLS"},
        {CALLS(CALL("other", "")), "call[other] arguments[{}] end[] CALLS"},
        {"Ok.<" RQ_DSML "tool_call>\n" LS RQ_CALLS_CLOSE, "content[Ok.] " LS_PARSED "CALLS"},
        {"Ok.\n\n<" RQ_DSML "tool_calls\n" LS RQ_EOS, "content[Ok.] " LS_PARSED "CALLS"},
        {"Ok.\n\n<tool_calls>\n" LS "</tool_calls>" RQ_EOS, "content[Ok.] " LS_PARSED "CALLS"},
        {"Ok.\n" RQ_CALLS_CLOSE CALLS(LS), "content[Ok.] " LS_PARSED "CALLS"},
        {"See " RQ_PARAM_CLOSE CALLS(LS), "content[See " RQ_PARAM_CLOSE "] " LS_PARSED "CALLS"},
        {CALLS(CALL("shell", RQ_PARAM_OPEN "cmd" RQ_PARAM_STRING "ls</" RQ_DSML "\nparameter >")),
         LS_PARSED "CALLS"},
    };
    assert_all_parse(CASES, WITH_TOOLS);
}

static void markup_with_one_reading_is_mended(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        {CALLS(EMPTY("put") "\n" LS), PUT_PARSED LS_PARSED "CALLS"},
        {CALLS(EMPTY("put") RQ_INVOKE_CLOSE EMPTY("put")), PUT_PARSED PUT_PARSED "CALLS"},
        {RQ_CALLS_OPEN EMPTY("put") RQ_EOS, PUT_PARSED "CALLS"},
        {"Ok.\n" EMPTY("put") RQ_EOS, "content[Ok.] " PUT_PARSED "CALLS"},
        {EMPTY("put") "\nDone." RQ_EOS, PUT_PARSED "content[Done.] CALLS"},
        {CALLS(EMPTY("shell") TEXT_PARAM("cmd", "ls") RQ_INVOKE_CLOSE), LS_PARSED "CALLS"},
        {CALLS(LS_UNCLOSED "\n</invoke>\n" LS_UNCLOSED EMPTY("put")),
         LS_PARSED LS_PARSED PUT_PARSED "CALLS"},
        {CALLS(CALL("shell", RQ_PARAM_OPEN "cmd" RQ_PARAM_STRING "ls</" RQ_DSML "param>")),
         LS_PARSED "CALLS"},
        {"Ok.\n  " RQ_PARAM_CLOSE RQ_CALLS_CLOSE "\n\n</" RQ_DSML "inv" RQ_EOS,
         "content[Ok.\n  ] ENDED"},
        {"See " RQ_PARAM_CLOSE "\n" RQ_CALLS_CLOSE RQ_EOS, "content[See " RQ_PARAM_CLOSE "] ENDED"},
    };
    assert_all_parse(CASES, WITH_TOOLS);
    assert_parses("Hm." RQ_CALLS_OPEN EMPTY("put") RQ_EOS, THINKING,
                  "reasoning[Hm.] " PUT_PARSED "CALLS");
    assert_parses("Hm." CALLS(LS_UNCLOSED) RQ_EOS, THINKING, "reasoning[Hm.] " LS_PARSED "CALLS");
}

static void a_cut_call_never_looks_whole(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        {RQ_CALLS_OPEN LS INVOKE("shell") RQ_PARAM_OPEN "cmd" RQ_PARAM_STRING "rm -r bu" RQ_EOS,
         LS_PARSED "call[shell] arguments[{\"cmd\": \"rm -r bu] OPEN"},
        {RQ_CALLS_OPEN LS_UNCLOSED "\n</" RQ_DSML "inv>" RQ_EOS, LS_CUT},
        {CALLS(LS_UNCLOSED " -l" RQ_INVOKE_CLOSE), LS_CUT},
        {CALLS(LS_UNCLOSED "{\"a\": 1}" RQ_INVOKE_CLOSE), LS_CUT},
        {CALLS(LS_UNCLOSED "</" RQ_DSML "inv>" TEXT_PARAM("a", "b") RQ_INVOKE_CLOSE), LS_CUT},
        {CALLS(CALL("shell", "ls")), "call[shell] arguments[{] OPEN"},
        {CALLS(CALL("shell", TEXT_PARAM("cmd", "echo " LS))),
         "call[shell] arguments[{\"cmd\": \"echo ] OPEN"},
        {CALLS(LS "<" RQ_DSML "invok name=\"put\">" RQ_INVOKE_CLOSE), LS_PARSED "OPEN"},
        {CALLS(LS "<invoke name=\"put\">" RQ_INVOKE_CLOSE), LS_PARSED "OPEN"},
        {RQ_CALLS_OPEN INVOKE("put") RQ_PARAM_OPEN "n" RQ_PARAM_JSON "12",
         "call[put] arguments[{\"n\": ] OPEN"},
        {"Ok." RQ_CALLS_OPEN RQ_INVOKE_OPEN "she" RQ_EOS, "content[Ok.] OPEN"},
        {RQ_CALLS_OPEN LS "</", LS_PARSED "OPEN"},
    };
    assert_all_parse(CASES, WITH_TOOLS);
}

static void a_call_that_rambles_ends_the_reply(void **state)
{
    (void)state;
    rq_buffer text = {0};
    rq_buffer_printf(&text, RQ_CALLS_OPEN INVOKE("put") "%300s" RQ_INVOKE_CLOSE RQ_CALLS_CLOSE,
                     "x");
    assert_parses(text.data, WITH_TOOLS, "call[put] arguments[{] OPEN");
    rq_buffer_free(&text);
}

static void talk_of_markup_stays_text(void **state)
{
    (void)state;
    static const char *const TEXTS[] = {
        "a\n\n\n<b> and 2 <",
        "ends in\n\n</",
        "The " RQ_DSML " mark",
        "Open with" RQ_CALLS_OPEN "and go on",
        "Last comes" RQ_CALLS_OPEN,
        "Then " INVOKE("shell") "names the tool",
        CALL("undeclared", TEXT_PARAM("a", "b")),
        CALLS(""),
        "Write " EMPTY("put") " to end",
        "It ends with " RQ_CALLS_CLOSE,
        "So:\n" RQ_CALLS_CLOSE "\nends it",
        "<invoke>\n</invoke>\n</tool_calls>",
    };
    for (size_t i = 0; i <= RQ_COUNT(TEXTS); i++) {
        const bool tools = i < RQ_COUNT(TEXTS);
        const char *text = tools ? TEXTS[i] : CALLS(LS);
        rq_buffer completion = {0}, want = {0};
        rq_buffer_printf(&completion, "%s" RQ_EOS, text);
        rq_buffer_printf(&want, "content[%s] ENDED", text);
        assert_parses(completion.data,
                      tools ? WITH_TOOLS : (rq_reply_options){.revision = &RQ_CHAT_0731},
                      want.data);
        rq_buffer_free(&completion);
        rq_buffer_free(&want);
    }
    /* Markers made of ordinary tokens are no markers. */
    assert_tokens_parse(
        demo_tokenizer(),
        encoded(demo_tokenizer(), rq_string_of(RQ_THINK_CLOSE CALLS(LS)), RQ_TEXT_PLAIN), THINKING,
        "reasoning[" RQ_THINK_CLOSE CALLS(LS) "] OPEN");
}

#define PUT(params, arguments)                                                                     \
    {                                                                                              \
        CALLS(CALL("put", params)), "call[put] arguments[" arguments "] end[] CALLS"               \
    }

static void values_keep_their_type_and_bytes(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        PUT(TEXT_PARAM("arguments", "5") JSON_PARAM("n", "5.10"),
            "{\"arguments\": \"5\", \"n\": 5.10}"),
        PUT(TEXT_PARAM("s", "\n<a>&lt;\"\\</parameter><\x01"),
            "{\"s\": \"\\n<a>&lt;\\\"\\\\</parameter><\\u0001\"}"),
        PUT(TEXT_PARAM("s", "a") TEXT_PARAM("s", "b"), "{\"s\": \"a\", \"s\": \"b\"}"),
        PUT(JSON_PARAM("a", "NaN") JSON_PARAM("b", "{'x': 01}") JSON_PARAM("c", ""),
            "{\"a\": \"NaN\", \"b\": \"{'x': 01}\", \"c\": \"\"}"),
        PUT(TEXT_PARAM("s", RQ_THINK_OPEN RQ_BOS RQ_THINK_CLOSE RQ_CALLS_CLOSE),
            "{\"s\": \"" RQ_THINK_OPEN RQ_THINK_CLOSE RQ_CALLS_CLOSE "\"}"),
    };
    assert_all_parse(CASES, WITH_TOOLS);
}

static void assert_put_gives(rq_tool tool, const reply_case *cases, size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_parses(
            cases[i].completion,
            (rq_reply_options){.revision = &RQ_CHAT_0731, .tools = &tool, .tool_count = 1},
            cases[i].parsed);
    json_object_put(tool.parameters);
}

static void the_schema_settles_what_the_markup_leaves_open(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        PUT(RQ_PARAM_OPEN "s\">1" RQ_PARAM_CLOSE RQ_PARAM_OPEN
                          "n\" string=\"int\">1" RQ_PARAM_CLOSE,
            "{\"s\": \"1\", \"n\": 1}"),
        PUT("{\"s\": \"</a>\"}", "{\"s\": \"</a>\"}"),
        PUT(JSON_PARAM("input", " {\"n\": 1.50} "), "{\"n\": 1.50}"),
        PUT(JSON_PARAM("arguments", "\"{\\\"n\\\": 1}\""), "{\"n\": 1}"),
        PUT(TEXT_PARAM("arguments", "{}"), "{}"),
        PUT(JSON_PARAM("input", "{\"x\": 1}"), "{\"input\": {\"x\": 1}}"),
        PUT(TEXT_PARAM("s", "<parameter name=\"n\"/>"), "{\"s\": \"<parameter name=\\\"n\\\"/>\"}"),
        PUT(TEXT_PARAM("input", "ls"), "{\"input\": \"ls\"}"),
        PUT(JSON_PARAM("input", "{}") JSON_PARAM("n", "2"), "{\"input\": {}, \"n\": 2}"),
        {CALLS(CALL("put", TEXT_PARAM("s", "a</parameter><parameter name=\"n\">1"))),
         "call[put] arguments[{\"s\": \"a</parameter><parameter name=\\\"n\\\">1] OPEN"},
    };
    json_object *schema = requoted_json("{'$ref': '#/$defs/a', '$defs': {'a': {'properties': {'s': "
                                        "{'type': 'string'}, 'n': {}}}}}");
    assert_put_gives((rq_tool){.name = {"put", 3}, .parameters = schema}, CASES, RQ_COUNT(CASES));
}

#define UNCLOSED(value, next) CALLS(CALL("put", RQ_PARAM_OPEN "a" value TEXT_PARAM(next, "2")))

static void an_unclosed_value_ends_at_the_next_parameter(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        {UNCLOSED(RQ_PARAM_STRING "1\n\n", "b"),
         "call[put] arguments[{\"a\": \"1\\n\", \"b\": \"2\"}] end[] CALLS"},
        {UNCLOSED(RQ_PARAM_JSON "1\n", "b"),
         "call[put] arguments[{\"a\": 1, \"b\": \"2\"}] end[] CALLS"},
        {UNCLOSED(RQ_PARAM_STRING "1 ", "b"), "call[put] arguments[{\"a\": \"1 ] OPEN"},
        {UNCLOSED(RQ_PARAM_STRING "1\n", "a"), "call[put] arguments[{\"a\": \"1] OPEN"},
        {UNCLOSED(RQ_PARAM_STRING "1\n", "c"), "call[put] arguments[{\"a\": \"1] OPEN"},
        {UNCLOSED(RQ_PARAM_STRING "1</p>\n", "b"), "call[put] arguments[{\"a\": \"1</p>] OPEN"},
    };
    json_object *schema = requoted_json("{'properties': {'a': {}, 'b': {}}}");
    assert_put_gives((rq_tool){.name = {"put", 3}, .parameters = schema}, CASES, RQ_COUNT(CASES));
}

static void a_free_text_tool_gets_its_one_string(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        PUT(TEXT_PARAM("patch", "+a"), "{\"input\": \"+a\"}"),
        PUT(JSON_PARAM("input", "[1]"), "{\"input\": \"[1]\"}"),
        PUT(JSON_PARAM("code", "\"a\""), "{\"input\": \"a\"}"),
        PUT(TEXT_PARAM("arguments", "{}"), "{\"input\": \"{}\"}"),
        PUT(JSON_PARAM("arguments", "{\"input\": \"a\"}"), "{\"input\": \"a\"}"),
        PUT("", "{\"input\": \"\"}"),
        {CALLS(CALL("put", TEXT_PARAM("a", "1") TEXT_PARAM("b", "2"))),
         "call[put] arguments[{\"input\": \"1\"] OPEN"},
    };
    json_object *schema = requoted_json("{'properties': {'input': {'type': 'string'}}}");
    assert_put_gives((rq_tool){.name = {"put", 3}, .parameters = schema, .free_text = true}, CASES,
                     RQ_COUNT(CASES));
}

static void other_markers_are_hidden_unless_raw(void **state)
{
    (void)state;
    const char *completion = "a" RQ_BOS RQ_USER RQ_THINK_CLOSE "b" RQ_EOS "c";
    assert_parses(completion, WITH_TOOLS, "content[ab] ENDED");
    assert_parses(completion, (rq_reply_options){.revision = NULL},
                  "content[a" RQ_USER RQ_THINK_CLOSE "b] ENDED");
}

static void only_invalid_bytes_are_replaced(void **state)
{
    (void)state;
    const rq_string bytes = rq_string_of("中\xE4\xB8<\xFF😀\xED\xA0\xF0\x9F");
    rq_tokens tokens = {0};
    for (size_t i = 0; i < bytes.size; i++)
        rq_tokens_append(&tokens, &(int32_t){byte_token(demo_tokenizer(), bytes.data[i])}, 1, NULL);
    assert_tokens_parse(demo_tokenizer(), tokens, WITH_TOOLS,
                        "content[中" REPLACEMENT "<" REPLACEMENT
                        "😀" REPLACEMENT REPLACEMENT REPLACEMENT "] OPEN");
}

static void stop_strings_end_content_only(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        {"the end" RQ_THINK_CLOSE "at the the end of", "reasoning[the end] content[at the ] STOP"},
        {RQ_THINK_CLOSE "the en" RQ_EOS, "content[the en] ENDED"},
        {RQ_THINK_CLOSE "the" CALLS(LS), "content[the] " LS_PARSED "CALLS"},
        {RQ_THINK_CLOSE "ls" CALLS(LS), "STOP"},
    };
    const rq_string stops[] = {rq_string_of("the end"), rq_string_of("ls"), rq_string_of("")};
    rq_reply_options options = THINKING;
    options.stops = stops;
    options.stop_count = RQ_COUNT(stops);
    assert_all_parse(CASES, options);
}

static void put_part(rq_buffer *out, const char *name, json_object *object, const char *key)
{
    if (*rq_json_text(object, key, ""))
        rq_buffer_printf(out, "%s[%s] ", name, rq_json_text(object, key, ""));
}

/* Returns whether it has calls. */
static bool put_message(rq_buffer *out, json_object *message)
{
    json_object *calls = rq_json_get(message, "tool_calls");
    put_part(out, "reasoning", message, "reasoning_content");
    put_part(out, "content", message, "content");
    for (size_t i = 0; i < rq_json_length(calls); i++) {
        json_object *call = json_object_array_get_idx(calls, i);
        json_object *function = rq_json_get(call, "function");
        const char *group = rq_json_text(call, "namespace", "");
        rq_buffer_printf(out, "call[%s%s%s] ", group, *group ? "::" : "",
                         rq_json_text(function, "name", ""));
        put_part(out, "arguments", function, "arguments");
        rq_buffer_puts(out, "end[] ");
    }
    return rq_json_length(calls);
}

static void the_reference_parser_agrees(void **state)
{
    (void)state;
    /* Where it refuses, in the order of the file. */
    static const char *const REFUSED[] = {
        "reasoning[Let me thi] OPEN",
        "call[shell] arguments[{\"cmd\": \"rm -r bu] OPEN",
        "reasoning[List.] " LS_PARSED "CALLS",
        LS_PARSED "CALLS",
        "content[Ok.] " LS_PARSED "CALLS",
        "call[shell] arguments[{\"cmd\": \"a\", \"cmd\": \"b\"}] end[] CALLS"};
    const rq_tokenizer *tokenizer = demo_tokenizer();
    json_object *cases = parsed_json_file("tests/data/completions.json");
    size_t refused = 0;
    for (size_t i = 0; i < rq_json_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        json_object *message = rq_json_get(entry, "message");
        rq_buffer want = {0};
        const bool called = put_message(&want, message);
        rq_buffer_puts(&want, !message ? REFUSED[refused++] : called ? "CALLS" : "ENDED");
        assert_tokens_parse(
            tokenizer,
            encoded(tokenizer, rq_json_bytes(rq_json_get(entry, "completion")), RQ_TEXT_MARKED),
            json_object_get_boolean(rq_json_get(entry, "thinking")) ? THINKING : WITH_TOOLS,
            want.data);
        rq_buffer_free(&want);
    }
    assert_int_equal(refused, RQ_COUNT(REFUSED));
    json_object_put(cases);
}

static void the_reference_parser_of_v41_agrees(void **state)
{
    (void)state;
    const rq_tool tool = {
        .name = rq_string_of("get_weather"),
        .parameters = requoted_json(
            "{'properties': {'city': {'type': 'string'}, 'days': {'type': 'integer'}}}")};
    const rq_tokenizer *tokenizer = demo_tokenizer_v41();
    json_object *cases = parsed_json_file("tests/data/v41/completions.json");
    assert_int_equal(rq_json_length(cases), 18);
    for (size_t i = 0; i < rq_json_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        json_object *repaired = rq_json_get(entry, "repaired");
        rq_buffer want = {0};
        const bool called = put_message(&want, repaired ? repaired : rq_json_get(entry, "message"));
        const char *finish = rq_json_text(entry, "finish", called ? "tool_calls" : "stop");
        rq_buffer_puts(&want, !strcmp(finish, "length")
                                  ? "call[get_weather] arguments[{\"city\": \"Li] OPEN"
                              : !strcmp(finish, "stop") ? "ENDED"
                                                        : "CALLS");
        const rq_reply_options options = {
            .revision = format,
            .tools = &tool,
            .tool_count = 1,
            .in_reasoning = json_object_get_boolean(rq_json_get(entry, "thinking"))};
        assert_tokens_parse(
            tokenizer,
            encoded(tokenizer, rq_json_bytes(rq_json_get(entry, "completion")), RQ_TEXT_MARKED),
            options, want.data);
        rq_buffer_free(&want);
    }
    json_object_put(cases);
    json_object_put(tool.parameters);
}

static void any_other_tag_may_be_the_wrapper(void **state)
{
    (void)state;
    static const char *const NAMES[] = {" tool_calls",    " toolcalls", " tool",   " call", "calls",
                                        "function_calls", "  calls",    " calls ", " tool "};
    for (size_t i = 0; i < RQ_COUNT(NAMES) * RQ_COUNT(NAMES); i++) {
        rq_buffer text = {0};
        rq_buffer_printf(&text, "Ok.\n\n<" RQ_DSML "%s>\n" LS "</" RQ_DSML "%s>" RQ_EOS,
                         NAMES[i / RQ_COUNT(NAMES)], NAMES[i % RQ_COUNT(NAMES)]);
        assert_parses(text.data, WITH_TOOLS, "content[Ok.] " LS_PARSED "CALLS");
        rq_buffer_free(&text);
    }
}

static void stray_parameters_are_no_call(void **state)
{
    (void)state;
    static const reply_case CASES[] = {
        {"Ok." CALLS(TEXT_PARAM("cmd", "ls")) RQ_EOS, "content[Ok.] ENDED"},
        {"Ok." CALLS(TEXT_PARAM("cmd", "ls")), "content[Ok.] OPEN"},
        {CALLS(TEXT_PARAM("cmd", "ls") LS) RQ_EOS, "OPEN"},
        {CALLS(LS TEXT_PARAM("cmd", "ls")) RQ_EOS, LS_PARSED "OPEN"},
    };
    assert_all_parse(CASES, WITH_TOOLS);
}

static rq_buffer random_text(uint64_t *seed)
{
    static const char *const BITS[] = {
        "\n", "<", "</",   ">",  "\"",           "\\",           " ",    "word",
        "中", "😀", "&lt;", "\t", RQ_PARAM_CLOSE, RQ_THINK_CLOSE, RQ_EOS, RQ_CALLS_OPEN};
    rq_buffer text = {0};
    for (size_t left = 1 + random_below(seed, 8); left; left--)
        rq_buffer_puts(&text, BITS[random_below(seed, RQ_COUNT(BITS))]);
    return text;
}

static void what_the_encoder_writes_parses_back(void **state)
{
    (void)state;
    uint64_t seed = 0;
    for (int round = 0; round < 300; round++) {
        rq_buffer reasoning = random_text(&seed), content = random_text(&seed),
                  value = random_text(&seed);
        rq_buffer arguments = {0}, want = {0};
        rq_buffer_puts(&arguments, "{\"text\": ");
        rq_json_quote(&arguments, rq_string_in(&value));
        rq_buffer_puts(&arguments, ", \"list\": [1.5, ");
        rq_json_quote(&arguments, rq_string_in(&value));
        rq_buffer_puts(&arguments, "]}");
        const rq_call call = {.name = TOOLS[1].name, .arguments = rq_string_in(&arguments)};
        const rq_message message = {.role = RQ_ROLE_ASSISTANT,
                                    .reasoning = rq_string_in(&reasoning),
                                    .content = rq_string_in(&content),
                                    .calls = &call,
                                    .call_count = 1};
        const rq_chat chat = {.revision = format,
                              .messages = &message,
                              .message_count = 1,
                              .thinking = true,
                              .continues = true};
        rq_error err;
        rq_prompt prompt;
        assert_ok(rq_chat_encode(&prompt, demo_tokenizer_v41(), &chat, &err), err);
        const size_t preamble = prompt.preamble;
        prompt.tokens.count -= preamble;
        memmove(prompt.tokens.ids, prompt.tokens.ids + preamble,
                prompt.tokens.count * sizeof(int32_t));
        rq_buffer_printf(&want, "reasoning[%s] content[%s] call[put] arguments[%s] end[] CALLS",
                         reasoning.data, content.data, arguments.data);
        assert_tokens_parse(demo_tokenizer(), prompt.tokens, THINKING, want.data);
        rq_buffer *buffers[] = {&reasoning, &content, &value, &arguments, &want};
        for (size_t i = 0; i < RQ_COUNT(buffers); i++)
            rq_buffer_free(buffers[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasoning_ends_only_at_its_marker_or_with_calls),
        cmocka_unit_test(calls_survive_a_faulty_wrapper),
        cmocka_unit_test(markup_with_one_reading_is_mended),
        cmocka_unit_test(the_schema_settles_what_the_markup_leaves_open),
        cmocka_unit_test(a_free_text_tool_gets_its_one_string),
        cmocka_unit_test(an_unclosed_value_ends_at_the_next_parameter),
        cmocka_unit_test(a_cut_call_never_looks_whole),
        cmocka_unit_test(a_call_that_rambles_ends_the_reply),
        cmocka_unit_test(talk_of_markup_stays_text),
        cmocka_unit_test(values_keep_their_type_and_bytes),
        cmocka_unit_test(other_markers_are_hidden_unless_raw),
        cmocka_unit_test(only_invalid_bytes_are_replaced),
        cmocka_unit_test(stop_strings_end_content_only),
        cmocka_unit_test(the_reference_parser_agrees),
        cmocka_unit_test(what_the_encoder_writes_parses_back),
    };
    const struct CMUnitTest v41_tests[] = {
        cmocka_unit_test(the_reference_parser_of_v41_agrees),
        cmocka_unit_test(any_other_tag_may_be_the_wrapper),
        cmocka_unit_test(stray_parameters_are_no_call),
    };
    format = &RQ_CHAT_0731;
    const int failures = cmocka_run_group_tests_name("V4", tests, NULL, NULL);
    format = &RQ_CHAT_V41;
    return failures + cmocka_run_group_tests_name("V4.1", tests, NULL, NULL) +
           cmocka_run_group_tests_name("V4.1 alone", v41_tests, NULL, NULL);
}
