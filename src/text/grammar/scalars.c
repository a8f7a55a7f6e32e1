#include "text/grammar/scalars.h"

#include <math.h>

#include "text/grammar/cases.h"
#include "text/grammar/formats.h"
#include "text/json_text.h"

static bool breaks(const rq_term *term, const char *keyword)
{
    return term->kind == RQ_BREAKS && !strcmp(term->name, keyword);
}

/* The constants that a term rules out. */
static size_t excluded_count(const rq_term *term)
{
    return breaks(term, "enum") ? (size_t)rq_schema_constants(term->schema) : 0;
}

static bool is_excluded(rq_compiler *c, const rq_case *k, const char *literal)
{
    RQ_EACH_TERM (term, &k->terms) {
        for (size_t i = 0; i < excluded_count(term) && rq_compiler_spend(c, 1); i++) {
            json_object *constant = rq_schema_constant(term->schema, i);
            if (rq_schema_type_of(constant) == k->types &&
                (!constant || json_object_get_boolean(constant) == (*literal == 't')))
                return true;
        }
    }
    return false;
}

static rq_place literal(rq_compiler *c, const rq_case *k, const char *text)
{
    return is_excluded(c, k, text) ? RQ_NEVER : rq_grammar_text(c->grammar, text, RQ_RETURN);
}

rq_place rq_schema_literal(rq_compiler *c, const rq_case *k)
{
    return k->types == RQ_SCHEMA_NULL
               ? literal(c, k, "null")
               : rq_grammar_either(c->grammar, literal(c, k, "true"), literal(c, k, "false"));
}

static void narrow_by_pattern(rq_language *language, rq_compiler *c, rq_string pattern, bool inside)
{
    const rq_language *other = rq_compiler_pattern(c, pattern);
    if (other)
        rq_language_narrow(language, other, inside);
}

/* Takes over the grammar. */
static void narrow_by_rule(rq_language *language, rq_grammar *grammar, rq_place rule, bool inside)
{
    rq_language other = rq_language_of(grammar, rule);
    language->work += other.work + rq_grammar_size(grammar);
    rq_language_narrow(language, &other, inside);
    rq_language_free(&other);
    rq_grammar_free(grammar);
}

/* Frees the language. */
static rq_place written(rq_compiler *c, rq_language *language, rq_limits length, bool quoted,
                        rq_place next)
{
    const rq_place rule = rq_compiler_spend(c, language->work)
                              ? rq_grammar_language(c->grammar, language, length, quoted, next)
                              : RQ_NEVER;
    rq_language_free(language);
    return rule;
}

/* Each of these numbers has one spelling, and reads as a double that no other does. */
#define PLAIN_NUMBER "^(?!-0$)(?!.{17})-?(0|[1-9]\\d{0,14})(\\.\\d*[1-9])?$"

/* Validators divide in binary, so that most of them would reject 0.07 as a multiple of 0.01. */
static void narrow_by_step(rq_language *numbers, rq_compiler *c, double step, bool inside)
{
    static const struct {
        double step;
        const char *pattern;
    } FRACTIONS[] = {{0.5, "^-?\\d+(\\.[05]0?)?$"},
                     {0.25, "^-?\\d+(\\.([05]0?|[27]5))?$"},
                     {0.125, "^-?\\d+(\\.([05]0?|[27]5|[16]25|[38]75))?$"}};
    for (size_t i = 0; i < RQ_COUNT(FRACTIONS); i++) {
        if (step == FRACTIONS[i].step) {
            narrow_by_pattern(numbers, c, rq_string_of(FRACTIONS[i].pattern), inside);
            return;
        }
    }
    if (step == floor(step) && step >= 1 && step <= 0x1p53) {
        rq_grammar grammar = {0};
        narrow_by_rule(numbers, &grammar, rq_grammar_multiples(&grammar, (int64_t)step), inside);
    } else {
        rq_compiler_let_pass(c, "multipleOf", "unless it is an integer, 0.5, 0.25 or 0.125");
    }
}

static void narrow_numbers(rq_language *numbers, rq_compiler *c, const rq_term *term)
{
    double step;
    if (breaks(term, "enum") || breaks(term, "type") || breaks(term, "multipleOf"))
        narrow_by_pattern(numbers, c, rq_string_of(PLAIN_NUMBER), true);
    if (breaks(term, "type"))
        narrow_by_pattern(numbers, c, rq_string_of("\\."), true);
    if ((term->kind == RQ_FITS || breaks(term, "multipleOf")) &&
        rq_json_to_number(&step, rq_json_get(term->schema, "multipleOf")))
        narrow_by_step(numbers, c, step, term->kind == RQ_FITS);
    if (!excluded_count(term))
        return;
    rq_grammar grammar = {0};
    rq_place any = RQ_NEVER;
    for (size_t i = 0; i < excluded_count(term) && !grammar.full; i++) {
        json_object *constant = rq_schema_constant(term->schema, i);
        if (rq_json_to_number(&step, constant)) {
            const rq_bound only = rq_schema_bound(constant);
            any = rq_grammar_either(&grammar, any,
                                    rq_grammar_number(&grammar, (rq_interval){only, only}, false));
        }
    }
    narrow_by_rule(numbers, &grammar, any, false);
}

rq_place rq_schema_number(rq_compiler *c, const rq_case *k)
{
    const bool integer = k->types == RQ_SCHEMA_INTEGER;
    rq_interval interval = RQ_ALL_NUMBERS;
    bool only_range = true;
    RQ_EACH_TERM (term, &k->terms) {
        for (size_t i = 0; i < RQ_COUNT(RQ_SCHEMA_BOUNDS); i++)
            if (term->kind == RQ_FITS || breaks(term, RQ_SCHEMA_BOUNDS[i]))
                rq_schema_narrow_interval(&interval, term->schema, RQ_SCHEMA_BOUNDS[i],
                                          term->kind != RQ_FITS);
        only_range &= term->kind == RQ_FITS ? !rq_json_get(term->schema, "multipleOf")
                                            : !breaks(term, "enum") && !breaks(term, "type") &&
                                                  !breaks(term, "multipleOf");
    }
    if (only_range)
        return rq_grammar_number(c->grammar, interval, integer);
    rq_grammar grammar = {0};
    rq_language numbers = rq_language_any(0);
    narrow_by_rule(&numbers, &grammar, rq_grammar_number(&grammar, interval, integer), true);
    RQ_EACH_TERM (term, &k->terms)
        if (!numbers.full)
            narrow_numbers(&numbers, c, term);
    return written(c, &numbers, (rq_limits){0, RQ_UNLIMITED}, false, RQ_RETURN);
}

/* Keeps the strings among a schema's constants that `k` allows, or with no `k`, drops them all. */
static void narrow_by_constants(rq_language *strings, rq_compiler *c, json_object *schema,
                                const rq_case *k)
{
    rq_buffer words = {0};
    for (ptrdiff_t i = 0; i < rq_schema_constants(schema) && rq_compiler_spend(c, 1); i++) {
        json_object *constant = rq_schema_constant(schema, (size_t)i);
        const rq_string word = rq_json_bytes(constant);
        if (json_object_is_type(constant, json_type_string) &&
            (!k || rq_case_allows(c, k, constant)))
            rq_buffer_append(&words, &word, sizeof word);
    }
    rq_language listed =
        rq_language_of_words((rq_string *)words.data, words.size / sizeof(rq_string));
    rq_language_narrow(strings, &listed, k != NULL);
    rq_language_free(&listed);
    rq_compiler_release(c, &words);
}

static json_object *pattern_of(const rq_term *term)
{
    return term->kind == RQ_FITS || breaks(term, "pattern")
               ? rq_json_member(term->schema, "pattern", json_type_string)
               : NULL;
}

static const rq_string_format *format_of(const rq_term *term)
{
    return term->kind == RQ_FITS ? rq_string_format_find(rq_json_text(term->schema, "format", ""))
                                 : NULL;
}

/* A format's pattern has only its usual spellings. If another keyword wants none of those, it may
 * want one that cannot be written. */
static void narrow_by_format(rq_language *strings, rq_limits *length, rq_compiler *c,
                             const rq_string_format *format)
{
    const rq_language *spellings = rq_compiler_pattern(c, rq_string_of(format->pattern));
    if (!spellings || rq_language_is_empty(strings))
        return;
    rq_language both = rq_language_part(strings, spellings, true);
    rq_compiler_spend(c, both.work);
    if (rq_language_is_empty(&both) && !both.full) {
        rq_compiler_let_pass(c, "format", "beside a pattern that matches none of its usual forms");
        rq_language_free(&both);
        return;
    }
    both.work = strings->work;
    rq_language_free(strings);
    *strings = both;
    length->max = RQ_MIN(length->max, format->max_length);
}

rq_language rq_schema_strings(rq_limits *length, rq_compiler *c, const rq_case *k)
{
    rq_language strings = rq_language_any(0);
    *length = (rq_limits){0, RQ_UNLIMITED};
    if (k->lister) {
        narrow_by_constants(&strings, c, k->lister, k);
        return strings;
    }
    *length = rq_case_limits(k, "minLength", "maxLength");
    RQ_EACH_TERM (term, &k->terms)
        if (term->kind == RQ_FITS && pattern_of(term))
            narrow_by_pattern(&strings, c, rq_json_bytes(pattern_of(term)), true);
    RQ_EACH_TERM (term, &k->terms)
        if (format_of(term))
            narrow_by_format(&strings, length, c, format_of(term));
    RQ_EACH_TERM (term, &k->terms) {
        if (term->kind != RQ_FITS && pattern_of(term))
            narrow_by_pattern(&strings, c, rq_json_bytes(pattern_of(term)), false);
        if (excluded_count(term))
            narrow_by_constants(&strings, c, term->schema, NULL);
    }
    return strings;
}

/* Here alone a character may be written with any of its escapes. */
static rq_place any_character(rq_compiler *c, bool quoted)
{
    static const rq_code_range ALL = {0, RQ_LAST_CODE_POINT};
    static const char ESCAPE[] = "^\\\\(/|u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}|"
                                 "u[dD][89abAB][0-9a-fA-F]{2}\\\\u[dD][c-fC-F][0-9a-fA-F]{2})$";
    rq_grammar *g = c->grammar;
    const rq_place plain = rq_grammar_character(g, &ALL, 1, quoted);
    rq_buffer key = {0};
    rq_key_add(&key, RQ_MEMO_CHARACTER);
    rq_place escape;
    int32_t slot;
    if (!rq_compiler_recall(&escape, &slot, c, &key)) {
        const rq_language *escapes = rq_compiler_pattern(c, rq_string_of(ESCAPE));
        escape = rq_compiler_remember(
            c, slot,
            escapes
                ? rq_grammar_language(g, escapes, (rq_limits){0, RQ_UNLIMITED}, false, RQ_RETURN)
                : RQ_NEVER);
    }
    return rq_grammar_either(g, plain, quoted ? escape : RQ_NEVER);
}

/* Returns whether more than the length is restricted. */
static bool add_to_key(rq_buffer *key, rq_compiler *c, const rq_case *k)
{
    const size_t before = key->size;
    RQ_EACH_TERM (term, &k->terms) {
        const void *const parts[] = {
            pattern_of(term) ? rq_compiler_pattern(c, rq_json_bytes(pattern_of(term))) : NULL,
            format_of(term), excluded_count(term) ? term->schema : NULL};
        if (parts[0] || parts[1] || parts[2]) {
            rq_key_add(key, term->kind);
            rq_buffer_append(key, parts, sizeof parts);
        }
    }
    return key->size > before;
}

rq_place rq_schema_string(rq_compiler *c, const rq_case *k, bool quoted)
{
    rq_grammar *g = c->grammar;
    rq_limits length = rq_case_limits(k, "minLength", "maxLength");
    rq_buffer key = {0};
    rq_buffer_append(&key, (int32_t[]){length.min, length.max, quoted}, 3 * sizeof(int32_t));
    const bool patterned = add_to_key(&key, c, k);
    rq_key_add(&key, RQ_MEMO_STRING);
    rq_place body;
    int32_t slot;
    if (rq_compiler_recall(&body, &slot, c, &key))
        return body;
    const char *quote = quoted ? "\"" : "";
    const rq_place end = rq_grammar_text(g, quote, RQ_RETURN);
    if (patterned) {
        rq_language strings = rq_schema_strings(&length, c, k);
        body = written(c, &strings, length, quoted, end);
    } else if (length.min <= length.max) {
        body = rq_grammar_repeat(g, any_character(c, quoted), length, end);
        rq_grammar_join(g, body,
                        rq_grammar_add(g, (rq_node){RQ_NODE_TEXT, body, .max = length.max}));
    } else {
        body = RQ_NEVER;
    }
    return rq_compiler_remember(c, slot, rq_grammar_text(g, quote, body));
}
