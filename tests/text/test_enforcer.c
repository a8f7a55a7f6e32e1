#include "support/markup.h"
#include "support/text.h"

#include <stdio.h>

#include "text/chat/enforcer.h"
#include "text/json_text.h"

static rq_lexicon *lexicon;
static const rq_chat_format *format = &RQ_CHAT_0731; /* texts are respelled for it */
static const rq_demands NO_DEMANDS = {.reasoning_budget = RQ_NO_BUDGET};

static rq_status open_for(rq_enforcer **out, const rq_chat *chat, rq_demands demands, rq_error *err)
{
    rq_prompt prompt = {.in_reasoning = chat->thinking};
    rq_chat revised = *chat;
    revised.revision = format;
    const rq_status status = rq_enforcer_open(out, lexicon, &revised, demands, &prompt, err);
    rq_tokens_free(&prompt.tokens);
    return status;
}

static bool has_bit(const uint32_t *mask, int32_t token)
{
    return !mask || mask[token / 32] >> token % 32 & 1;
}

/* Whether every token of `text` is allowed in its turn, and then EOS. */
static bool allows(const rq_chat *chat, rq_demands demands, const char *text)
{
    rq_error err;
    rq_enforcer *enforcer;
    assert_ok(open_for(&enforcer, chat, demands, &err), err);
    const rq_guide guide = rq_enforcer_guide(enforcer);
    rq_buffer spelled = respelled(text, format), whole = requoted(spelled.data);
    rq_buffer_free(&spelled);
    rq_buffer_puts(&whole, RQ_EOS);
    rq_tokens tokens = encoded(demo_tokenizer(), rq_string_in(&whole), RQ_TEXT_MARKED);
    size_t at = 0;
    for (; at < tokens.count && has_bit(guide.allowed(guide.state), tokens.ids[at]); at++)
        guide.accept(guide.state, tokens.ids[at]);
    const bool allowed = at == tokens.count && !rq_enforcer_is_stuck(enforcer);
    rq_tokens_free(&tokens);
    rq_buffer_free(&whole);
    rq_enforcer_close(enforcer);
    return allowed;
}

static bool schema_allows(json_object *schema, const char *text)
{
    return allows(&(rq_chat){.format = RQ_FORMAT_JSON_SCHEMA, .schema = schema}, NO_DEMANDS, text);
}

enum { MAX_TEXTS = 7 };
static const struct {
    const char *schema, *good[MAX_TEXTS], *bad[MAX_TEXTS];
} SCHEMAS[] = {
    {"{}",
     {"null", "-1.5e+3", "'a\\n\\u00e9中'", "{\n  'a': [true, {}],'b':''\n}"},
     {"", "01", "[1,]", "'\n'", "'\\ud800'", "{a: 1}"}},
    {"{'type': ['string', 'null'], 'minLength': 2, 'maxLength': 3}",
     {"'ab'", "'中\\n😀'", "null"},
     {"'a'", "'their'", "'\\n'", "1"}},
    {"{'type': 'object', 'properties': {'a': {'type': 'integer'}, 'b': {'const': 'x'}, 'c': "
     "false}, 'required': ['b']}",
     {"{'a': 1, 'b': 'x'}", "{'b':'x'}"},
     {"{}", "{'a': 1}", "{'a': 1.5, 'b': 'x'}", "{'b': 'x', 'c': 1}", "{, 'b': 'x'}"}},
    {"{'type': 'object', 'additionalProperties': {'type': 'boolean'}, 'propertyNames': {'enum': "
     "['a', 'ab']}}",
     {"{}", "{'ab': true, 'a': false}"},
     {"{'a': 1}", "{'b': true}"}},
    {"{'type': 'object', 'additionalProperties': false}", {"{}"}, {"{'a': 1}"}},
    {"{'type': 'array', 'items': {'enum': [1, 12, 'a', null]}, 'minItems': 2, 'maxItems': 3}",
     {"[1, 12]", "['a', null, 1]"},
     {"[]", "[1]", "[1, 2]", "[1, 1, 1, 1]"}},
    {"{'type': 'array', 'prefixItems': [{'type': 'null'}, {'type': 'string'}], 'items': false, "
     "'minItems': 1}",
     {"[null]", "[null, '']"},
     {"[]", "['']", "[null, '', 1]"}},
    {"{'type': 'array', 'items': {'type': 'array', 'maxItems': 1}, 'minItems': 3}",
     {"[[], [1], [], []]"},
     {"[[], []]", "[[], [], [1, 2]]"}},
    {"{'$defs': {'n': {'type': 'object', 'properties': {'next': {'anyOf': [{'$ref': '#/$defs/n'}, "
     "{'type': 'null'}]}},"
     " 'required': ['next']}}, '$ref': '#/$defs/n', 'title': 'List'}",
     {"{'next': {'next': null}}"},
     {"null", "{'next': {}}"}},
    {"{'anyOf': [{'$ref': '#'}, {'type': 'null'}, {'type': 'array', 'items': {'$ref': '#'}}]}",
     {"[[null], []]"},
     {"[1]"}},
    {"{'anyOf': [{'type': 'string'}, {'type': 'null'}], 'maxLength': 1}",
     {"'a'", "null"},
     {"'ab'"}},
    {"{'allOf': [{'$ref': '#/definitions/n'}], 'maximum': 3, 'definitions': {'n': {'type': "
     "'integer'}}}",
     {"3", "-40"},
     {"4"}},
    {"{'oneOf': [{'type': 'object', 'properties': {'k': {'const': 1}}, 'required': ['k']},"
     " {'type': 'object', 'properties': {'k': {'const': 2}}, 'required': ['k']}]}",
     {"{'k': 2}"},
     {"{'k': 3}"}},
    {"{'type': 'number', 'exclusiveMinimum': 0, 'exclusiveMaximum': 1}",
     {"0.5", "0.0001", "0.999"},
     {"0", "0.0", "1", "1.0", "-0.5", "0.99999999999999999"}},
    {"{'type': 'integer', 'minimum': -9223372036854775808, 'maximum': 18446744073709551615}",
     {"18446744073709551615", "-9223372036854775808", "0"},
     {"18446744073709551616", "-9223372036854775809"}},
    {"{'type': 'string', 'pattern': '^(ab|[^a-y\\\\d]){2,3}\\\\.?$', 'maxLength': 5}",
     {"'abz'", "'中\\'\\n.'", "'abab.'"},
     {"'ab'", "'zzzz'", "'z1'", "'ababab'"}},
    {"{'type': 'string', 'pattern': 'x+[\\u0430-\\u044f]|^y*$'}",
     {"'a xxя b'", "''", "'yy'"},
     {"'x'", "'xё'", "'ya'"}},
    {"{'type': 'string', 'format': 'date-time'}",
     {"'2024-02-29T23:59:00.25+01:00'"},
     {"'2023-02-29T00:00:00Z'", "'2024-04-31T00:00:00Z'", "'2024-01-01'"}},
    {"{'type': 'string', 'format': 'date', 'pattern': '^2024-0[23]'}",
     {"'2024-02-29'"},
     {"'2024-02-30'", "'2024-04-01'", "'2024-02'"}},
    {"{'format': 'email', 'pattern': '^(?!\\\\.)(?!.*\\\\.\\\\.)(?<user>[a-z.]+)@(a|b$)'}",
     {"'x.y@a.org'"},
     {"'x@a'", "'X@a.org'", "'x@b.org'"}},
    {"{'type': 'string', 'format': 'path'}", {"'/tmp/a b'", "'\\ud83d\\ude00'"}, {"1"}},
    {"{'format': 'uri'}",
     {"'mailto:a@b.c'", "'s3://B/k?x=%20'", "'file:///a'", "'http://[::1]:80/'"},
     {"'a b'", "'/a'", "'http://a/%'"}},
    {"{'format': 'hostname'}", {"'localhost'", "'My-Host.example'"}, {"'-a'", "'a..b'"}},
    {"{'format': 'duration'}", {"'P3DT4H'", "'PT90S'"}, {"'P'", "'PT'"}},
    {"{'pattern': '^.{1,64}@.{1,255}{x}$'}", {"'a@@b{x}'"}, {"'@b{x}'"}},
    {"{'enum': ['a', 'bc', 3, 4], 'minLength': 2, 'not': {'const': 4.0}}",
     {"'bc'", "3"},
     {"'a'", "4"}},
    {"{'enum': [1, 2], 'const': 2}", {"2"}, {"1"}},
    {"{'type': 'integer', 'maximum': 340282366920938463463374607431768211455, 'exclusiveMinimum': "
     "-100000000000000000000}",
     {"340282366920938463463374607431768211455", "-99999999999999999999"},
     {"340282366920938463463374607431768211456", "-100000000000000000000"}},
    {"{'enum': [18446744073709551617]}", {"18446744073709551617"}, {"18446744073709551615"}},
    {"{'type': 'integer'}", {"18446744073709551616"}, {"1.5"}},
    {"{'type': 'number', 'minimum': 0, 'exclusiveMinimum': true}",
     {"1e-06", "2.5E+100"},
     {"0", "0e1", "1e999"}},
    {"{'type': 'integer', 'multipleOf': 60, 'maximum': 3600}",
     {"0", "-120", "3600"},
     {"30", "100", "3660"}},
    {"{'allOf': [{'properties': {'a': {'minimum': 2}}, 'required': ['a']}, {'properties': {'a': "
     "{'type': 'integer'}, 'b': {}}}]}",
     {"{'a': 2, 'b': []}"},
     {"{}", "{'a': 1}", "{'a': 2.5}"}},
    {"{'properties': {'r': {}, 'w': {}, 'h': {}}, 'oneOf': [{'required': ['r']}, {'required': "
     "['w', 'h']}]}",
     {"{'r': 1}", "{'r': 1, 'h': 1}", "{'w': 1, 'h': 1}"},
     {"{}", "{'r': 1, 'w': 1, 'h': 1}"}},
    {"{'oneOf': [{'type': 'number'}, {'type': 'integer'}]}", {"1.5"}, {"1", "1.0", "1e1"}},
    {"{'properties': {'id': {'type': 'integer'}}, 'patternProperties': {'^x-': {'type': 'string'}, "
     "'d$': {'maxLength': 1}}, 'additionalProperties': false}",
     {"{'id': 1, 'x-a': 'bc', 'x-d': 'e'}"},
     {"{'x-a': 1}", "{'x-d': 'ef'}", "{'y': 1}", "{'x-a': '', 'id': ''}"}},
    {"{'properties': {'a': {'type': 'null'}}, 'additionalProperties': {'type': 'integer'}, "
     "'minProperties': 2, 'maxProperties': 3}",
     {"{'a': null, 'ab': 1}", "{'b': 1, '': 2}"},
     {"{'a': null}", "{'b': 1, 'a': 1}", "{'b': 1, 'b': 2}", "{'b': 1, 'c': 2, 'd': 3, 'e': 4}"}},
    {"{'properties': {'k': {'enum': ['a', 'b']}, 'n': {}}, 'required': ['k'], 'if': {'properties': "
     "{'k': {'const': 'a'}}}, 'then': {'required': ['n']}}",
     {"{'k': 'a', 'n': 1}", "{'k': 'b'}"},
     {"{'k': 'a'}"}},
    {"{'type': 'array', 'uniqueItems': true}",
     {"[1, 12, '1', [1], [1, 1]]", "[{'a': 1}, {'a': 2}]", "['ab', 'a', '']"},
     {"[1,1]", "[10, 1e1]", "[0, -0.0]", "['é/', '\\u00E9\\/']",
      "[{'a': 1, 'b': []}, {'b': [], 'a': 1.0}]", "[[], null, [ ]]"}},
    {"{'type': 'array', 'items': {'enum': ['ab', 'ac', 1, 12]}, 'uniqueItems': true, 'minItems': "
     "3}",
     {"[12, 'ac', 1, 'ab']"},
     {"[1, 12, 1]"}},
    {"{'type': 'array', 'items': {'properties': {'a': {'type': 'boolean'}}, 'required': ['a']}, "
     "'uniqueItems': true}",
     {"[{'a': false}, {'a': true}]"},
     {"[{'a': true}, {'a':true}]"}},
    {"{'type': 'array', 'contains': {'type': 'null'}, 'maxItems': 3}",
     {"[1, 2, null]", "[null]"},
     {"[]", "[1, 2, 3]"}},
    {"{'type': 'string', 'pattern': '^(a|bcd|efghi)x?$', 'minLength': 3, 'maxLength': 3}",
     {"'bcd'"},
     {"'ax'", "'bcdx'"}},
};

static void a_schema_allows_what_fits_and_no_more(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(SCHEMAS); i++) {
        json_object *schema = requoted_json(SCHEMAS[i].schema);
        for (size_t t = 0; t < MAX_TEXTS; t++) {
            if (SCHEMAS[i].good[t] && !schema_allows(schema, SCHEMAS[i].good[t]))
                fail_msg("%s bars %s", SCHEMAS[i].schema, SCHEMAS[i].good[t]);
            if (SCHEMAS[i].bad[t] && schema_allows(schema, SCHEMAS[i].bad[t]))
                fail_msg("%s allows %s", SCHEMAS[i].schema, SCHEMAS[i].bad[t]);
        }
        json_object_put(schema);
    }
}

static void numbers_are_allowed_exactly_within_their_range(void **state)
{
    (void)state;
    uint64_t seed = 0;
    for (int round = 0; round < 150; round++) {
        const bool integer = round % 2;
        const int spread = (int[]){30, 400, 30000}[round % 3];
        const int least = (int)random_below(&seed, 2 * (size_t)spread) - spread; /* hundredths */
        const int most = least + 100 + (int)random_below(&seed, (size_t)spread);
        char text[128];
        snprintf(text, sizeof text, "{'type': '%s', 'minimum': %g, '%s': %g}",
                 integer ? "integer" : "number", least / 100.0, round % 5 ? "maximum" : "title",
                 most / 100.0);
        json_object *schema = requoted_json(text);
        for (int trial = 0; trial < 12; trial++) {
            const int reach = trial < 8 ? 3 : spread;
            int value = (trial % 2 ? least : most) +
                        (integer ? 100 : 1) * ((int)random_below(&seed, 2 * (size_t)reach) - reach);
            value -= integer ? value % 100 : 0;
            snprintf(text, sizeof text, "%.10g", value / 100.0);
            assert_int_equal(schema_allows(schema, text),
                             value >= least && (value <= most || !(round % 5)));
        }
        json_object_put(schema);
    }
}

/* Short tokens and closing marks are favoured, so that a walk ends. In a `hurry` they always win.
 */
static int32_t random_allowed(const uint32_t *mask, uint64_t *seed, bool hurry)
{
    static const char FAVOURED[] = "\"]},x@:.";
    const rq_tokenizer *tokenizer = demo_tokenizer();
    const int32_t size = rq_tokenizer_size(tokenizer);
    for (const char *mark = "\"]}"; hurry && *mark; mark++)
        if (has_bit(mask, byte_token(tokenizer, *mark)))
            return byte_token(tokenizer, *mark);
    const int32_t favoured = byte_token(tokenizer, FAVOURED[random_below(seed, strlen(FAVOURED))]);
    if (has_bit(mask, favoured) && random_below(seed, 2))
        return favoured;
    int32_t token = (int32_t)random_below(seed, (size_t)size);
    for (int32_t tries = 0; !has_bit(mask, token); tries++, token = (token + 1) % size)
        assert_true(tries < size);
    return token;
}

static void any_allowed_tokens_make_json(void **state)
{
    (void)state;
    enum { WALKS = 20, MAX_STEPS = 400 };
    const int32_t eos = rq_tokenizer_marker(demo_tokenizer(), RQ_MARKER_EOS);
    uint64_t seed = 0;
    size_t ended = 0;
    for (size_t walk = 0; walk < WALKS * RQ_COUNT(SCHEMAS); walk++) {
        const rq_chat chat = {.format = RQ_FORMAT_JSON_SCHEMA,
                              .schema = requoted_json(SCHEMAS[walk / WALKS].schema)};
        rq_error err;
        rq_enforcer *enforcer;
        assert_ok(open_for(&enforcer, &chat, NO_DEMANDS, &err), err);
        const rq_guide guide = rq_enforcer_guide(enforcer);
        rq_buffer text = {0};
        int32_t token = -1;
        for (int step = 0;
             step < MAX_STEPS && (token = random_allowed(guide.allowed(guide.state), &seed,
                                                         step > MAX_STEPS / 2)) != eos;
             step++) {
            guide.accept(guide.state, token);
            rq_tokenizer_decode(&text, demo_tokenizer(), &token, 1, NULL);
        }
        if (token == eos) {
            assert_false(rq_enforcer_is_stuck(enforcer));
            assert_true(rq_json_is_strict(rq_string_in(&text), MAX_STEPS));
            ended++;
        }
        rq_buffer_free(&text);
        rq_enforcer_close(enforcer);
        json_object_put(chat.schema);
    }
    assert_true(ended > WALKS * (RQ_COUNT(SCHEMAS) - 2));
}

static void a_long_reply_outlives_the_table_of_states(void **state)
{
    (void)state;
    enum { LENGTH = 6000 };
    json_object *schema =
        requoted_json("{'items': {'items': {'type': 'string', 'maxLength': 6000}}}");
    for (int length = LENGTH; length <= LENGTH + 1; length++) {
        rq_buffer text = {0};
        rq_buffer_printf(&text, "[['%0*d']]", length, 0);
        assert_int_equal(schema_allows(schema, text.data), length == LENGTH);
        rq_buffer_free(&text);
    }
    json_object_put(schema);
}

static void every_one_of_many_choices_can_be_written(void **state)
{
    (void)state;
    enum { CHOICES = 1500 };
    static const struct {
        const char *open, *before, *after, *close, *text_before, *text_after;
    } KINDS[] = {
        {"{'anyOf': [", "{'const': 'c", "'}", "]}", "'c", "'"},
        {"{'oneOf': [", "{'const': 'c", "'}", "]}", "'c", "'"},
        {"{'anyOf': [", "{'properties': {'c", "': {}}}", "]}", "{'c", "': 1}"},
        {"{'anyOf': [", "{'type': 'string', 'pattern': '^c", "$'}", "]}", "'c", "'"},
        {"{'properties': {", "'c", "': {}", "}}", "{'c", "': 1}"},
    };
    for (size_t kind = 0; kind < RQ_COUNT(KINDS); kind++) {
        rq_buffer text = {0};
        rq_buffer_puts(&text, KINDS[kind].open);
        for (int i = 0; i < CHOICES; i++)
            rq_buffer_printf(&text, "%s%d%s%s", KINDS[kind].before, i, KINDS[kind].after,
                             i + 1 < CHOICES ? "," : KINDS[kind].close);
        json_object *schema = requoted_json(text.data);
        for (int i = 0; i < 3; i++) {
            rq_buffer_truncate(&text, 0);
            rq_buffer_printf(&text, "%s%d%s", KINDS[kind].text_before, i ? CHOICES - 2 + i : 0,
                             KINDS[kind].text_after);
            assert_int_equal(schema_allows(schema, text.data), i < 2);
        }
        json_object_put(schema);
        rq_buffer_free(&text);
    }
}

/* Each level doubles the ways to have read the text, and only one of them is right in the end. */
static void a_deep_ambiguous_value_loses_no_reading(void **state)
{
    (void)state;
    enum { DEPTH = 1500 };
    json_object *schema = requoted_json(
        "{'anyOf': [{'type': 'null'},"
        " {'type': 'array', 'prefixItems': [{'$ref': '#'}, {'const': 1}], 'minItems': 2},"
        " {'type': 'array', 'prefixItems': [{'$ref': '#'}, {'const': 2}], 'minItems': 2}]}");
    rq_buffer text = {0};
    for (int i = 0; i < DEPTH; i++)
        rq_buffer_puts(&text, "[");
    rq_buffer_puts(&text, "null");
    for (uint64_t i = 0; i < DEPTH; i++)
        rq_buffer_puts(&text, rq_mix64(i) % 2 ? ",1]" : ",2]");
    assert_true(schema_allows(schema, text.data));
    rq_buffer_free(&text);
    json_object_put(schema);
}

static void what_cannot_be_enforced_is_refused_by_name(void **state)
{
    (void)state;
    static const char *const CASES[][2] = {
        {"{'properties': {'a': {'multipleOf': 0.01}}}", "multipleOf"},
        {"{'unevaluatedProperties': false}", "unevaluatedProperties"},
        {"{'pattern': 'a(?!b)'}", "pattern"},
        {"{'pattern': '^(?=a)b|c'}", "pattern"},
        {"{'pattern': '(a)\\\\1'}", "pattern"},
        {"{'pattern': '[a'}", "pattern"},
        {"{'format': 'uuid', 'pattern': '^urn:'}", "format"},
        {"{'oneOf': [{'format': 'ipv4'}, {'format': 'ipv6'}]}", "format"},
        {"{'required': null}", "required"},
        {"{'type': 'text'}", "type"},
        {"{'minimum': '1'}", "minimum"},
        {"{'$ref': 'other.json'}", "$ref"},
        {"{'$ref': '#'}", "no value fits"},
        {"{'properties': {'a': {'$ref': '#'}}, 'required': ['a']}", "no value fits"},
        {"{'type': 'integer', 'minimum': 0.2, 'maximum': 0.8}", "no value fits"},
        {"{'type': 'array', 'minItems': 5, 'maxItems': 4}", "no value fits"},
        {"{'$ref': '#', 'minimum': 1}", "no value fits"},
        {"{'not': {'$ref': '#'}}", "no value fits"},
        {"{'not': {'pattern': 'a.{40}$'}}", "too large"},
        {"{'pattern': '((a{1000}){1000}){1000}'}", "too large"},
    };
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        const rq_chat chat = {.format = RQ_FORMAT_JSON_SCHEMA,
                              .schema = requoted_json(CASES[i][0])};
        rq_error err = {0};
        rq_enforcer *enforcer;
        if (open_for(&enforcer, &chat, NO_DEMANDS, &err) == RQ_OK ||
            !strstr(err.message, CASES[i][1]))
            fail_msg("%s gave: %s", CASES[i][0], err.message);
        json_object_put(chat.schema);
    }
}

#define GOOD_CALL CALL("put", TEXT_PARAM("key", "<a\n") "\n" JSON_PARAM("n", "[1]"))
#define BAD_CALL CALL("put", JSON_PARAM("key", "5"))
#define FREE_CALL CALL("free", JSON_PARAM("any", "{}"))

static void calls_are_forced_and_strict_ones_checked(void **state)
{
    (void)state;
    json_object *schema =
        requoted_json("{'properties': {'key': {'type': 'string', 'maxLength': 3}, "
                      "'n': {'type': 'array'}}, 'required': ['key']}");
    const rq_tool tools[] = {{rq_string_of("put"), .parameters = schema, .strict = true},
                             {rq_string_of("free"), .parameters = schema}};
    rq_chat chat = {.tools = tools, .tool_count = RQ_COUNT(tools)};
    assert_true(allows(&chat, NO_DEMANDS, "No call <\n"));
    assert_true(allows(&chat, NO_DEMANDS, "So:" CALLS(GOOD_CALL FREE_CALL CALL("free", ""))));
    assert_false(allows(&chat, NO_DEMANDS, CALLS(BAD_CALL)));
    assert_false(allows(&chat, NO_DEMANDS, CALLS(CALL("other", ""))));
    assert_false(allows(&chat, NO_DEMANDS, RQ_CALLS_OPEN GOOD_CALL));

    rq_demands demands = {.must_call = true, .reasoning_budget = RQ_NO_BUDGET};
    assert_true(
        allows(&chat, demands, GOOD_CALL GOOD_CALL RQ_CALLS_CLOSE)); /* the prompt has the rest */
    chat.thinking = true;
    assert_true(allows(&chat, demands, "Hm" RQ_THINK_CLOSE CALLS(GOOD_CALL)));
    assert_false(allows(&chat, demands, "Hm"));
    assert_false(allows(&chat, demands, "Hm" RQ_THINK_CLOSE "No."));
    assert_false(allows(&chat, demands, "Hm" RQ_THINK_CLOSE CALLS(FREE_CALL)));
    demands.only_tool = &tools[1];
    assert_true(allows(&chat, demands, RQ_THINK_CLOSE CALLS(CALL("free", TEXT_PARAM("key", "")))));
    assert_false(allows(&chat, demands, RQ_THINK_CLOSE CALLS(GOOD_CALL)));

    chat.format = RQ_FORMAT_JSON_OBJECT;
    assert_true(allows(&chat, NO_DEMANDS, RQ_THINK_CLOSE CALLS(GOOD_CALL)));
    assert_true(allows(&chat, NO_DEMANDS, RQ_THINK_CLOSE "{'a': []}"));
    assert_false(allows(&chat, NO_DEMANDS, RQ_THINK_CLOSE "[]"));
    json_object_put(schema);
}

static void a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(void **state)
{
    (void)state;
    static const char *const TROUBLES[] = {
        "{'pattern': '\\\\bx'}",
        "{'required': null, 'minimum': '1', 'type': 'text'}",
        "{'$ref': 'other.json'}",
        "{'multipleOf': 0.01, 'unevaluatedItems': false}",
        "{'oneOf': [{'format': 'ipv4'}, {'format': 'ipv6'}]}",
        "{'pattern': '((a{1000}){1000}){1000}'}",
        "{'items': {'minProperties': 9999999}}",
        "7",
    };
    const rq_demands demands = {.must_call = true, .reasoning_budget = RQ_NO_BUDGET};
    for (size_t i = 0; i < RQ_COUNT(TROUBLES); i++) {
        rq_buffer text = {0};
        rq_buffer_printf(&text,
                         "{'properties': {'n': {'type': 'integer'}, 's': %s}, 'required': ['n']}",
                         TROUBLES[i]);
        rq_tool tool = {rq_string_of("f"), .parameters = requoted_json(text.data)};
        const rq_chat chat = {.tools = &tool, .tool_count = 1};
        assert_true(allows(&chat, demands,
                           CALL("f", JSON_PARAM("n", "1") "\n" TEXT_PARAM("s", "::1"))
                               RQ_CALLS_CLOSE));
        assert_false(allows(&chat, demands, CALL("f", TEXT_PARAM("n", "x")) RQ_CALLS_CLOSE));
        tool.strict = true;
        rq_enforcer *enforcer;
        assert_int_not_equal(open_for(&enforcer, &chat, demands, NULL), RQ_OK);
        json_object_put(tool.parameters);
        rq_buffer_free(&text);
    }
}

static void a_barred_tool_is_never_called(void **state)
{
    (void)state;
    rq_tool tools[] = {{rq_string_of("put"), .barred = true},
                       {rq_string_of("free"), .barred = false}};
    const rq_chat chat = {.tools = tools, .tool_count = RQ_COUNT(tools)};
    const rq_demands demands = {.must_call = true, .reasoning_budget = RQ_NO_BUDGET};
    assert_true(allows(&chat, NO_DEMANDS, "So:" CALLS(FREE_CALL)));
    assert_false(allows(&chat, NO_DEMANDS, CALLS(FREE_CALL GOOD_CALL)));
    assert_true(allows(&chat, demands, FREE_CALL RQ_CALLS_CLOSE));
    assert_false(allows(&chat, demands, GOOD_CALL RQ_CALLS_CLOSE));
    tools[1].barred = true;
    assert_true(allows(&chat, NO_DEMANDS, "No call"));
    assert_false(allows(&chat, NO_DEMANDS, CALLS(FREE_CALL)));
    rq_enforcer *enforcer;
    assert_int_equal(open_for(&enforcer, &chat, demands, NULL), RQ_ERR_ARGUMENT);
}

static void a_budget_closes_the_reasoning(void **state)
{
    (void)state;
    const rq_chat chat = {.thinking = true};
    assert_true(allows(&chat, (rq_demands){.reasoning_budget = 3}, "123" RQ_THINK_CLOSE "45678"));
    assert_false(allows(&chat, (rq_demands){.reasoning_budget = 3}, "1234" RQ_THINK_CLOSE));
    assert_false(allows(&chat, (rq_demands){.reasoning_budget = 0}, ""));
}

static void a_prefix_counts_towards_the_format(void **state)
{
    (void)state;
    const rq_message message = {.role = RQ_ROLE_ASSISTANT, .content = rq_string_of("{\"a\": ")};
    const rq_chat chat = {.messages = &message,
                          .message_count = 1,
                          .continues = true,
                          .format = RQ_FORMAT_JSON_OBJECT};
    assert_true(allows(&chat, NO_DEMANDS, "1}"));
    assert_false(allows(&chat, NO_DEMANDS, "{}"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_schema_allows_what_fits_and_no_more),
        cmocka_unit_test(numbers_are_allowed_exactly_within_their_range),
        cmocka_unit_test(any_allowed_tokens_make_json),
        cmocka_unit_test(a_long_reply_outlives_the_table_of_states),
        cmocka_unit_test(what_cannot_be_enforced_is_refused_by_name),
        cmocka_unit_test(calls_are_forced_and_strict_ones_checked),
        cmocka_unit_test(every_one_of_many_choices_can_be_written),
        cmocka_unit_test(a_deep_ambiguous_value_loses_no_reading),
        cmocka_unit_test(a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be),
        cmocka_unit_test(a_barred_tool_is_never_called),
        cmocka_unit_test(a_budget_closes_the_reasoning),
        cmocka_unit_test(a_prefix_counts_towards_the_format),
    };
    const struct CMUnitTest v41_tests[] = {
        cmocka_unit_test(calls_are_forced_and_strict_ones_checked),
        cmocka_unit_test(a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be),
        cmocka_unit_test(a_barred_tool_is_never_called),
    };
    if (rq_lexicon_open(&lexicon, demo_tokenizer(), NULL) != RQ_OK)
        return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    format = &RQ_CHAT_V41;
    failures += cmocka_run_group_tests(v41_tests, NULL, NULL);
    rq_lexicon_close(lexicon);
    return failures;
}
