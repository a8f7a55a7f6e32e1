/* The compiled grammar against the validator, which shares none of its handling of choices, on
 * random schemas. */
#include "support/text.h"

#include "text/grammar/distinct.h"
#include "text/grammar/schema.h"
#include "text/grammar/validate.h"
#include "text/json_text.h"

enum { ROUNDS = 1500 };

/* '@' is a further schema. */
static const char *const SIMPLE[] = {
    "'type': 'integer'",
    "'type': 'string'",
    "'type': ['number', 'null']",
    "'type': 'object'",
    "'type': 'array'",
    "'enum': [1, 'a', null, true, 2.5]",
    "'const': 'ab'",
    "'minimum': 1",
    "'exclusiveMaximum': 2.5",
    "'multipleOf': 2",
    "'pattern': '^a'",
    "'pattern': 'b$'",
    "'minLength': 2",
    "'maxLength': 1",
    "'required': ['a']",
    "'required': ['b']",
    "'minProperties': 2",
    "'maxProperties': 1",
    "'dependentRequired': {'a': ['b']}",
    "'minItems': 2",
    "'maxItems': 1",
    "'uniqueItems': true",
};
static const char *const NESTING[] = {
    "'oneOf': [@, @]",
    "'oneOf': [@, @, @]",
    "'anyOf': [@, @]",
    "'allOf': [@, @]",
    "'not': @",
    "'if': @, 'then': @, 'else': @",
    "'type': ['object', 'string'], 'properties': {'a': @, 'b': @}",
    "'additionalProperties': @",
    "'patternProperties': {'b': @}",
    "'propertyNames': @",
    "'dependentSchemas': {'b': @}",
    "'items': @",
    "'prefixItems': [@]",
    "'contains': @",
};
static const char VALUES[] =
    "[null, true, false, 0, 1, 2, 3, -4, 2.5, 0.25, '', 'a', 'b', 'ab', 'ba', [], [1], ['a'],"
    " [1, 1], [2, 'ab'], [null, 'b', 2], {}, {'a': 1}, {'a': 'ab'}, {'b': 2}, {'a': 2, 'b': 'a'},"
    " {'a': null, 'b': [1]}, {'ab': 'b'}, {'a': 1, 'c': {}}]";

static void write_schema(rq_buffer *out, uint64_t *seed, int depth)
{
    rq_buffer_puts(out, "{");
    for (size_t left = 1 + random_below(seed, 2); left--;) {
        const char *keyword = depth && random_below(seed, 3)
                                  ? NESTING[random_below(seed, RQ_COUNT(NESTING))]
                                  : SIMPLE[random_below(seed, RQ_COUNT(SIMPLE))];
        for (; *keyword; keyword++) {
            if (*keyword == '@')
                write_schema(out, seed, depth - 1);
            else
                rq_buffer_append(out, keyword, 1);
        }
        rq_buffer_puts(out, left ? ", " : "}");
    }
}

static bool reads_whole(rq_distinct *distinct, rq_automaton *automaton, rq_state start,
                        json_object *value)
{
    rq_buffer text = {0};
    rq_json_dump(&text, value);
    const rq_state end = rq_distinct_read(distinct, start, rq_string_in(&text));
    rq_buffer_free(&text);
    return rq_automaton_is_whole(automaton, end);
}

/* Returns how many of the values it allows. Of arrays and objects it need not allow all that fit.
 */
static size_t assert_agrees(const rq_lexicon *lexicon, const char *text, json_object *values)
{
    json_object *schema = requoted_json(text);
    rq_grammar grammar = {0};
    rq_compiler c = {.grammar = &grammar};
    const rq_place rule = rq_schema_compile(&c, schema, RQ_FORM_JSON);
    rq_grammar_prune(&grammar);
    rq_automaton automaton;
    const rq_state start = rq_automaton_open(&automaton, &grammar, rule);
    size_t allowed = 0;
    for (size_t i = 0; i < rq_json_length(values) && c.status == RQ_OK; i++) {
        json_object *value = json_object_array_get_idx(values, i);
        rq_distinct *distinct = rq_distinct_open(lexicon, &automaton);
        const bool allows = reads_whole(distinct, &automaton, start, value);
        const bool fits = rq_validate(&c, (rq_candidate){.value = value}, schema) == RQ_YES;
        const bool scalar = !(rq_schema_type_of(value) & (RQ_SCHEMA_ARRAY | RQ_SCHEMA_OBJECT));
        if (allows != fits && (allows || scalar))
            fail_msg("%s %s %s", text, allows ? "allows" : "bars", json_object_get_string(value));
        allowed += allows;
        rq_distinct_close(distinct);
    }
    rq_automaton_close(&automaton);
    rq_compiler_free(&c);
    rq_grammar_free(&grammar);
    json_object_put(schema);
    return allowed;
}

static void the_grammar_allows_only_what_is_valid_and_every_valid_scalar(void **state)
{
    (void)state;
    rq_error err;
    rq_lexicon *lexicon;
    assert_ok(rq_lexicon_open(&lexicon, demo_tokenizer(), &err), err);
    json_object *values = requoted_json(VALUES);
    uint64_t seed = 0;
    size_t allowed = 0;
    for (int round = 0; round < ROUNDS; round++) {
        rq_buffer text = {0};
        write_schema(&text, &seed, 1 + round % 3);
        allowed += assert_agrees(lexicon, text.data, values);
        rq_buffer_free(&text);
    }
    assert_true(allowed > ROUNDS * rq_json_length(values) / 3);
    json_object_put(values);
    rq_lexicon_close(lexicon);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_grammar_allows_only_what_is_valid_and_every_valid_scalar)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
