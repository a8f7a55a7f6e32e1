#include "text/grammar/schema.h"

#include <stdio.h>
#include <stdlib.h>

#include "text/dsml_tags.h"
#include "text/grammar/keywords.h"
#include "text/grammar/pattern.h"
#include "text/json_text.h"
#include "text/literals.h"

enum {
    MAX_MIB = 1,
    MAX_DEPTH = 200, /* schemas inside or referred to by one another */
    MAX_INDENT = 32, /* white space is bounded, or a model could write nothing else */
    MAX_NAME = 64,   /* of a parameter that the schema does not name */
};

static const unsigned FORM_TYPES[RQ_FORM_COUNT] = {
    [RQ_FORM_JSON] = RQ_SCHEMA_ANY,
    [RQ_FORM_OBJECT] = RQ_SCHEMA_OBJECT,
    [RQ_FORM_ARGUMENTS] = RQ_SCHEMA_OBJECT,
    [RQ_FORM_RAW_STRING] = RQ_SCHEMA_STRING,
    [RQ_FORM_NO_STRING] = RQ_SCHEMA_ANY & ~RQ_SCHEMA_STRING,
    [RQ_FORM_KEY] = RQ_SCHEMA_STRING,
};

typedef rq_schema_compiler compiler;

/* Every function named for a kind of value returns a rule. */
static rq_place value(compiler *c, json_object *schema, rq_form form);

static rq_place refuse(compiler *c, const char *keyword, const char *when)
{
    if (c->status == RQ_OK)
        c->status = rq_schema_refuse(keyword, when, c->err);
    return RQ_NEVER;
}

static rq_place out_of_memory(compiler *c)
{
    c->status = rq_fail_memory(c->err);
    return RQ_NEVER;
}

/* Nothing, one space, or a new line with its indent. */
static rq_place space(compiler *c, rq_place next)
{
    rq_grammar *g = c->grammar;
    if (c->space == RQ_NEVER) {
        const rq_place blank = rq_grammar_text(g, " ", RQ_RETURN);
        const rq_place indent =
            rq_grammar_repeat(g, rq_grammar_either(g, blank, rq_grammar_text(g, "\t", RQ_RETURN)),
                              (rq_limits){0, MAX_INDENT}, RQ_RETURN);
        c->space = rq_grammar_either(g, blank, rq_grammar_text(g, "\n", indent));
    }
    return rq_grammar_either(g, next, rq_grammar_call(g, c->space, next));
}

static rq_place comma(compiler *c, rq_place next)
{
    return rq_grammar_text(c->grammar, ",", space(c, next));
}

static rq_place any_character(compiler *c, bool quoted)
{
    static const rq_code_range ALL = {0, RQ_LAST_CODE_POINT};
    static const char ESCAPE[] = "^\\\\(/|u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})$";
    rq_grammar *g = c->grammar;
    if (c->any_character[quoted] == RQ_NEVER) {
        rq_place escape = RQ_NEVER;
        if (quoted)
            rq_grammar_pattern(&escape, g, rq_string_of(ESCAPE), (rq_limits){0, RQ_UNLIMITED},
                               false, RQ_RETURN);
        c->any_character[quoted] =
            rq_grammar_either(g, rq_grammar_character(g, &ALL, 1, quoted), escape);
    }
    return c->any_character[quoted];
}

static rq_place string(compiler *c, json_object *schema, bool quoted)
{
    rq_grammar *g = c->grammar;
    const char *quote = quoted ? "\"" : "";
    const rq_place end = rq_grammar_text(g, quote, RQ_RETURN);
    const rq_limits length = rq_schema_limits(schema, "minLength", "maxLength");
    const rq_string pattern = rq_schema_pattern(schema);
    rq_place body;
    if (!pattern.data) {
        body = rq_grammar_repeat(g, any_character(c, quoted), length, end);
        rq_grammar_join(g, body,
                        rq_grammar_add(g, (rq_node){RQ_NODE_TEXT, body, .max = length.max}));
    } else if (!rq_grammar_pattern(&body, g, pattern, length, quoted, end)) {
        return refuse(c, "pattern",
                      "with look-around, back references, \\b, \\p or anchors in groups");
    }
    return rq_grammar_text(g, quote, body);
}

/* The leading items are written out, with one of the rest; a counted loop takes any more. */
static rq_place array(compiler *c, json_object *schema)
{
    rq_grammar *g = c->grammar;
    json_object *old_style = rq_json_member(schema, "items", json_type_array);
    json_object *leading = old_style ? old_style : rq_json_get(schema, "prefixItems");
    const rq_place rest =
        value(c, rq_json_get(schema, old_style ? "additionalItems" : "items"), RQ_FORM_JSON);
    const rq_limits count = rq_schema_limits(schema, "minItems", "maxItems");
    const int32_t written = (int32_t)rq_json_length(leading) + 1;
    const rq_limits more = {count.min - written,
                            count.max == RQ_UNLIMITED ? count.max : count.max - written};
    const rq_place close = space(c, rq_grammar_text(g, "]", RQ_RETURN));

    rq_place after = rq_grammar_junction(g);
    rq_grammar_join(g, after, rq_grammar_tallied(g, more, close));
    rq_grammar_join(g, after, rq_grammar_tally(g, more, comma(c, rq_grammar_call(g, rest, after))));
    for (int32_t i = written - 1; i >= 0; i--) {
        const rq_place rule =
            i == written - 1
                ? rest
                : value(c, json_object_array_get_idx(leading, (size_t)i), RQ_FORM_JSON);
        const rq_place item = i < count.max ? rq_grammar_call(g, rule, after) : RQ_NEVER;
        after = rq_grammar_either(g, i >= count.min ? close : RQ_NEVER,
                                  i ? comma(c, item) : space(c, item));
    }
    return rq_grammar_text(g, "[", after);
}

/* What follows a member's name. */
static rq_place member_value(compiler *c, json_object *schema, rq_form form, rq_place next)
{
    rq_grammar *g = c->grammar;
    if (form != RQ_FORM_ARGUMENTS) {
        const rq_place json = rq_grammar_call(g, value(c, schema, RQ_FORM_JSON), next);
        return rq_grammar_text(g, ":", rq_grammar_either(g, json, rq_grammar_text(g, " ", json)));
    }
    const rq_place close = rq_grammar_text(g, "</" RQ_MARK "parameter>\n", next);
    const rq_place raw = rq_grammar_call(g, value(c, schema, RQ_FORM_RAW_STRING), close);
    const rq_place json = rq_grammar_call(g, value(c, schema, RQ_FORM_NO_STRING), close);
    return rq_grammar_either(g, rq_grammar_text(g, RQ_PARAM_STRING, raw),
                             rq_grammar_text(g, RQ_PARAM_JSON, json));
}

#define PARAMETER_OPEN "<" RQ_MARK "parameter name=\""

static rq_place member_name(compiler *c, const char *name, rq_form form, rq_place next)
{
    rq_buffer text = {0};
    if (form == RQ_FORM_ARGUMENTS)
        rq_buffer_printf(&text, PARAMETER_OPEN "%s", name);
    else
        rq_json_quote(&text, rq_string_of(name));
    const rq_place place =
        text.failed ? out_of_memory(c) : rq_grammar_bytes(c->grammar, rq_string_in(&text), next);
    rq_buffer_free(&text);
    return form == RQ_FORM_ARGUMENTS && strpbrk(name, "\"\n") ? RQ_NEVER : place;
}

static rq_place separator(compiler *c, rq_form form, rq_place next)
{
    return form == RQ_FORM_ARGUMENTS ? next : comma(c, next);
}

/* The members of an object whose schema names none. */
static rq_place free_members(compiler *c, json_object *schema, rq_form form, rq_place close)
{
    static const rq_code_range NAME[] = {{' ', '"' - 1}, {'"' + 1, '~'}};
    rq_grammar *g = c->grammar;
    json_object *names = rq_json_get(schema, "propertyNames");
    const rq_place after = rq_grammar_junction(g);
    rq_place member = member_value(c, rq_json_get(schema, "additionalProperties"), form, after);
    if (form != RQ_FORM_ARGUMENTS)
        member = rq_grammar_call(g, value(c, names, RQ_FORM_KEY), member);
    else if (rq_schema_restriction(names, " type "))
        member = refuse(c, "propertyNames", "on the parameters of a tool");
    else
        member = rq_grammar_text(
            g, PARAMETER_OPEN,
            rq_grammar_repeat(g, rq_grammar_character(g, NAME, RQ_COUNT(NAME), false),
                              (rq_limits){1, MAX_NAME}, member));
    rq_grammar_join(g, after, rq_grammar_either(g, close, separator(c, form, member)));
    return member;
}

/* Each name in `properties` or `required`, in that order, with whether it is required. */
static json_object *listed_names(json_object *schema)
{
    json_object *names = json_object_new_object();
    json_object *properties = rq_json_get(schema, "properties"),
                *required = rq_json_get(schema, "required");
    if (names && properties) {
        json_object_object_foreach(properties, name, unused)
        {
            (void)unused;
            json_object_object_add(names, name, NULL);
        }
    }
    for (size_t i = 0; names && i < rq_json_length(required); i++)
        json_object_object_add(names, rq_json_bytes(json_object_array_get_idx(required, i)).data,
                               json_object_new_boolean(true));
    return names;
}

/* From the last to the first. Clears *may_be_empty if one is required. */
static rq_place listed_members(bool *may_be_empty, compiler *c, json_object *schema,
                               json_object *names, rq_form form, rq_place close)
{
    rq_grammar *g = c->grammar;
    if (rq_schema_restriction(rq_json_get(schema, "propertyNames"), " type "))
        return refuse(c, "propertyNames", "beside \"properties\" or \"required\"");
    rq_place later = RQ_NEVER; /* any member that may come next */
    for (struct lh_entry *entry = json_object_get_object(names)->tail; entry && !g->full;
         entry = entry->prev) {
        const char *name = lh_entry_k(entry);
        const bool required = lh_entry_v(entry) != NULL;
        json_object *property = rq_json_get(rq_json_get(schema, "properties"), name);
        const rq_place after =
            rq_grammar_either(g, *may_be_empty ? close : RQ_NEVER, separator(c, form, later));
        const rq_place rest = member_value(
            c, property ? property : rq_json_get(schema, "additionalProperties"), form, after);
        later = rq_grammar_either(g, member_name(c, name, form, rest), required ? RQ_NEVER : later);
        *may_be_empty &= !required;
    }
    return later;
}

static rq_place object(compiler *c, json_object *schema, rq_form form)
{
    rq_grammar *g = c->grammar;
    c->work += rq_json_length(rq_json_get(schema, "required"));
    json_object *names = listed_names(schema);
    if (!names)
        return out_of_memory(c);
    const bool arguments = form == RQ_FORM_ARGUMENTS;
    const rq_place close = arguments ? RQ_RETURN : space(c, rq_grammar_text(g, "}", RQ_RETURN));
    const bool listed =
        json_object_object_length(names) ||
        (rq_json_get(schema, "properties") && !rq_json_get(schema, "additionalProperties"));
    bool may_be_empty = true;
    const rq_place members = listed ? listed_members(&may_be_empty, c, schema, names, form, close)
                                    : free_members(c, schema, form, close);
    json_object_put(names);
    const rq_place empty = may_be_empty ? close : RQ_NEVER;
    if (arguments) /* No parameters may leave a blank line. */
        return rq_grammar_either(g, members,
                                 rq_grammar_either(g, empty, rq_grammar_text(g, "\n", empty)));
    return rq_grammar_text(g, "{", rq_grammar_either(g, empty, space(c, members)));
}

static rq_place typed_value(compiler *c, json_object *schema, rq_form form)
{
    rq_grammar *g = c->grammar;
    unsigned types = rq_schema_types(schema);
    if (types == RQ_SCHEMA_ANY && rq_json_get(schema, "properties"))
        types = RQ_SCHEMA_OBJECT;
    types &= FORM_TYPES[form];
    const bool integer = !(types & RQ_SCHEMA_FRACTION);
    const rq_place rules[] = {
        types & RQ_SCHEMA_NULL ? rq_grammar_text(g, "null", RQ_RETURN) : RQ_NEVER,
        types & RQ_SCHEMA_BOOLEAN ? rq_grammar_text(g, "true", RQ_RETURN) : RQ_NEVER,
        types & RQ_SCHEMA_BOOLEAN ? rq_grammar_text(g, "false", RQ_RETURN) : RQ_NEVER,
        types & RQ_SCHEMA_INTEGER
            ? rq_grammar_number(g, rq_schema_interval(schema, integer), integer, RQ_RETURN)
            : RQ_NEVER,
        types & RQ_SCHEMA_STRING ? string(c, schema, form != RQ_FORM_RAW_STRING) : RQ_NEVER,
        types & RQ_SCHEMA_ARRAY ? array(c, schema) : RQ_NEVER,
        types & RQ_SCHEMA_OBJECT ? object(c, schema, form) : RQ_NEVER,
    };
    rq_place any = RQ_NEVER;
    for (size_t i = 0; i < RQ_COUNT(rules); i++)
        any = rq_grammar_either(g, any, rules[i]);
    return any;
}

static rq_place constant(compiler *c, json_object *schema, rq_form form)
{
    const char *other = rq_schema_restriction(schema, " type enum const ");
    if (other || form == RQ_FORM_ARGUMENTS)
        return refuse(c, other ? other : "enum",
                      other ? "beside \"enum\" or \"const\"" : "on all of a tool's arguments");
    const size_t listed = (size_t)rq_schema_constants(schema);
    const unsigned types = rq_schema_types(schema) & FORM_TYPES[form];
    c->work += listed;
    rq_buffer texts = {0};
    rq_string *choices = calloc(listed + 1, sizeof *choices);
    size_t count = 0;
    for (size_t i = 0; choices && i < listed; i++) {
        json_object *choice = rq_schema_constant(schema, i);
        const size_t start = texts.size;
        if (!(rq_schema_type_of(choice) & types))
            continue;
        if (form == RQ_FORM_RAW_STRING)
            rq_buffer_append(&texts, rq_json_bytes(choice).data, rq_json_bytes(choice).size);
        else
            rq_json_dump(&texts, choice);
        choices[count++].size = texts.size - start;
    }
    for (size_t i = 0; i < count && !texts.failed; i++)
        choices[i].data = i ? choices[i - 1].data + choices[i - 1].size : texts.data;
    const rq_place rule = choices && !texts.failed
                              ? rq_grammar_choice(c->grammar, choices, count, RQ_RETURN)
                              : out_of_memory(c);
    free(choices);
    rq_buffer_free(&texts);
    return rule;
}

/* Values that fit `part`, which `keyword` of `whole` holds, and the other keywords of `whole`. */
static rq_place combined(compiler *c, json_object *whole, const char *keyword, json_object *part,
                         rq_form form)
{
    if (json_object_is_type(part, json_type_boolean) && !json_object_get_boolean(part))
        return RQ_NEVER;
    json_object *merged;
    if (c->status != RQ_OK ||
        (c->status = rq_schema_merge(&merged, whole, keyword, part, c->err)) != RQ_OK)
        return RQ_NEVER;
    const rq_place rule = value(c, merged, form);
    json_object_put(merged);
    return rule;
}

static rq_place alternatives(compiler *c, json_object *schema, const char *keyword, rq_form form)
{
    json_object *parts = rq_json_get(schema, keyword);
    const size_t count = rq_json_length(parts);
    const bool exclusive = !strcmp(keyword, "oneOf");
    rq_place any = RQ_NEVER;
    for (size_t i = 0; i < count && c->status == RQ_OK; i++) {
        json_object *part = json_object_array_get_idx(parts, i);
        for (size_t j = 0; exclusive && j < count && c->work < RQ_SCHEMA_MAX_WORK; j++)
            if (j != i &&
                !rq_schema_disjoint(part, json_object_array_get_idx(parts, j), c->root, &c->work))
                return refuse(c, keyword,
                              "unless its choices differ in type or in a required constant "
                              "(\"anyOf\" can be)");
        any = rq_grammar_either(c->grammar, any, combined(c, schema, keyword, part, form));
    }
    return any;
}

/* A rule is noted before it is built, so that a schema may refer to itself. */
static rq_place referred(compiler *c, json_object *schema, rq_form form)
{
    const char *reference = rq_json_text(schema, "$ref", "");
    json_object *target;
    if ((c->status = rq_schema_resolve(&target, c->root, reference, c->err)) != RQ_OK)
        return RQ_NEVER;
    if (rq_schema_restriction(schema, " $ref "))
        return combined(c, schema, "$ref", target, form);
    char key[2 * sizeof(void *) + 16];
    snprintf(key, sizeof key, "%p %d", (void *)target, form);
    rq_place rule = json_object_get_int(rq_json_get(c->referred, key));
    if (rule == RQ_NEVER) {
        rule = rq_grammar_junction(c->grammar);
        json_object_object_add(c->referred, key, json_object_new_int(rule));
        rq_grammar_join(c->grammar, rule, value(c, target, form));
    }
    return rule;
}

static rq_place any_value(compiler *c, rq_form form)
{
    if (c->any_value[form] == RQ_NEVER && !c->grammar->full) {
        c->any_value[form] = rq_grammar_junction(c->grammar);
        rq_grammar_join(c->grammar, c->any_value[form], typed_value(c, NULL, form));
    }
    return c->any_value[form];
}

static rq_place restricted_value(compiler *c, json_object *schema, rq_form form)
{
    if (rq_json_get(schema, "$ref"))
        return referred(c, schema, form);
    if (rq_json_length(rq_json_get(schema, "allOf")) > 1)
        return refuse(c, "allOf", "with more than one schema");
    static const char *const LISTS[] = {"allOf", "anyOf", "oneOf"};
    for (size_t i = 0; i < RQ_COUNT(LISTS); i++)
        if (rq_json_get(schema, LISTS[i]))
            return alternatives(c, schema, LISTS[i], form);
    return rq_schema_constants(schema) >= 0 ? constant(c, schema, form)
                                            : typed_value(c, schema, form);
}

static rq_place value(compiler *c, json_object *schema, rq_form form)
{
    if (c->status == RQ_OK &&
        (c->grammar->full || ++c->work > RQ_SCHEMA_MAX_WORK || c->depth == MAX_DEPTH))
        c->status = rq_schema_too_large(c->err);
    if (c->status != RQ_OK)
        return RQ_NEVER;
    if (!schema || json_object_is_type(schema, json_type_boolean))
        return !schema || json_object_get_boolean(schema) ? any_value(c, form) : RQ_NEVER;
    if ((c->status = rq_schema_check(schema, c->err)) != RQ_OK)
        return RQ_NEVER;
    c->depth++;
    const rq_place rule =
        rq_schema_restriction(schema, " ") ? restricted_value(c, schema, form) : any_value(c, form);
    c->depth--;
    return rule;
}

rq_status rq_schema_too_large(rq_error *err)
{
    return rq_fail(err, RQ_ERR_UNSUPPORTED,
                   "the schema is too large to enforce: the limits are %d MiB, %d levels, "
                   "references included, and %d "
                   "grammar nodes, about one for each byte of its names and constants; simplify it",
                   MAX_MIB, MAX_DEPTH, RQ_GRAMMAR_MAX_NODES);
}

rq_place rq_schema_compile(rq_schema_compiler *c, json_object *schema, rq_form form)
{
    rq_buffer text = {0};
    rq_json_dump(&text, schema);
    if (c->status == RQ_OK && text.size > (size_t)MAX_MIB << 20)
        c->status = rq_schema_too_large(c->err);
    rq_buffer_free(&text);
    c->root = schema;
    c->referred = json_object_new_object();
    const rq_place rule = c->referred ? value(c, schema, form) : out_of_memory(c);
    json_object_put(c->referred);
    return rule;
}
