#include "text/grammar/schema.h"

#include <limits.h>
#include <stdlib.h>

#include "text/grammar/cases.h"
#include "text/grammar/containers.h"
#include "text/grammar/scalars.h"
#include "text/json_text.h"

enum { MAX_INDENT = 64 }; /* white space is bounded, or a model could write nothing else */

static const unsigned FORM_TYPES[] = {
    [RQ_FORM_JSON] = RQ_SCHEMA_ANY,
    [RQ_FORM_OBJECT] = RQ_SCHEMA_OBJECT,
    [RQ_FORM_ARGUMENTS] = RQ_SCHEMA_OBJECT,
    [RQ_FORM_RAW_STRING] = RQ_SCHEMA_STRING,
    [RQ_FORM_NO_STRING] = RQ_SCHEMA_ANY & ~RQ_SCHEMA_STRING,
};

rq_place rq_schema_space(rq_compiler *c, rq_place next)
{
    rq_grammar *g = c->grammar;
    rq_buffer key = {0};
    rq_key_add(&key, RQ_MEMO_SPACE);
    rq_place rule;
    int32_t slot;
    if (!rq_compiler_recall(&rule, &slot, c, &key)) {
        const rq_place blank = rq_grammar_text(g, " ", RQ_RETURN);
        const rq_place indent =
            rq_grammar_repeat(g, rq_grammar_either(g, blank, rq_grammar_text(g, "\t", RQ_RETURN)),
                              (rq_limits){0, MAX_INDENT}, RQ_RETURN);
        rule = rq_compiler_remember(c, slot,
                                    rq_grammar_either(g, blank, rq_grammar_text(g, "\n", indent)));
    }
    return rq_grammar_either(g, next, rq_grammar_call(g, rule, next));
}

rq_place rq_schema_comma(rq_compiler *c, rq_place next)
{
    return rq_grammar_text(c->grammar, ",", rq_schema_space(c, next));
}

/* One value in the making. The constants of all its cases are gathered, to share their starts. */
typedef struct {
    rq_form form;
    rq_buffer texts; /* end to end */
    rq_buffer sizes; /* rq_string, with no data yet */
} value;

/* If there are any, returns a junction that leads nowhere, since RQ_NEVER would say that the case
 * is impossible. */
static rq_place gather_constants(rq_compiler *c, const rq_case *k, value *v)
{
    const size_t before = v->sizes.size;
    const ptrdiff_t count = rq_schema_constants(k->lister);
    for (ptrdiff_t i = 0; i < count && rq_compiler_spend(c, 1); i++) {
        json_object *constant = rq_schema_constant(k->lister, (size_t)i);
        const size_t start = v->texts.size;
        if (!rq_case_allows(c, k, constant))
            continue;
        if (v->form == RQ_FORM_RAW_STRING)
            rq_buffer_append(&v->texts, rq_json_bytes(constant).data, rq_json_bytes(constant).size);
        else
            rq_json_dump(&v->texts, constant);
        rq_buffer_append(&v->sizes, &(rq_string){.size = v->texts.size - start}, sizeof(rq_string));
        rq_compiler_spend(c, v->texts.size - start);
    }
    return v->sizes.size > before ? rq_grammar_junction(c->grammar) : RQ_NEVER;
}

static rq_place constants(rq_compiler *c, value *v)
{
    rq_string *choices = (rq_string *)v->sizes.data;
    const size_t count = v->texts.failed ? 0 : v->sizes.size / sizeof *choices;
    for (size_t i = 0; i < count; i++)
        choices[i].data =
            i ? choices[i - 1].data + choices[i - 1].size : rq_string_in(&v->texts).data;
    const rq_place rule = rq_grammar_choice(c->grammar, choices, count, RQ_RETURN);
    rq_compiler_release(c, &v->texts);
    rq_compiler_release(c, &v->sizes);
    return rule;
}

static rq_place typed_value(rq_compiler *c, const rq_case *k, rq_form form)
{
    if (k->types & RQ_SCHEMA_NUMBER)
        return rq_schema_number(c, k);
    if (k->types == RQ_SCHEMA_STRING)
        return rq_schema_string(c, k, form != RQ_FORM_RAW_STRING);
    if (k->types == RQ_SCHEMA_ARRAY)
        return rq_schema_array(c, k);
    return k->types == RQ_SCHEMA_OBJECT ? rq_schema_object(c, k, form == RQ_FORM_ARGUMENTS)
                                        : rq_schema_literal(c, k);
}

/* Any value of the case's type. */
static rq_place plain_value(rq_compiler *c, const rq_case *k, rq_form form)
{
    rq_buffer key = {0};
    rq_key_add(&key, RQ_MEMO_TYPE);
    rq_key_add(&key, (int32_t)k->types);
    rq_key_add(&key, form == RQ_FORM_ARGUMENTS || form == RQ_FORM_RAW_STRING);
    rq_place rule;
    int32_t slot;
    if (!rq_compiler_recall(&rule, &slot, c, &key)) {
        rule = rq_compiler_remember(c, slot, rq_grammar_junction(c->grammar));
        rq_grammar_join(c->grammar, rule, typed_value(c, k, form));
    }
    return rule;
}

/* A schema with properties and no type is meant for objects. */
static rq_place build_case(rq_compiler *c, const rq_case *k, void *user)
{
    value *v = user;
    if (k->lister && v->form != RQ_FORM_ARGUMENTS)
        return gather_constants(c, k, v);
    if (k->lister && !rq_compiler_let_pass(c, "enum", "on all of a tool's arguments"))
        return RQ_NEVER;
    if (k->types != RQ_SCHEMA_OBJECT && rq_case_mentions(k, "properties") &&
        !rq_case_mentions(k, "type"))
        return RQ_NEVER;
    return rq_case_is_restricted(k) ? typed_value(c, k, v->form) : plain_value(c, k, v->form);
}

static rq_place new_value(rq_compiler *c, const rq_terms *asked, rq_form form)
{
    static const unsigned TYPES[] = {RQ_SCHEMA_NULL,   RQ_SCHEMA_BOOLEAN, RQ_SCHEMA_NUMBER,
                                     RQ_SCHEMA_STRING, RQ_SCHEMA_ARRAY,   RQ_SCHEMA_OBJECT};
    value v = {.form = form};
    rq_place any = RQ_NEVER;
    c->levels--;
    for (size_t i = 0; i < RQ_COUNT(TYPES); i++)
        if (TYPES[i] & FORM_TYPES[form])
            any = rq_grammar_either(c->grammar, any,
                                    rq_each_case(c, asked, TYPES[i], build_case, &v));
    c->levels++;
    return rq_grammar_either(c->grammar, any, constants(c, &v));
}

static int compare_terms(const void *left, const void *right)
{
    return memcmp(left, right, 2 * sizeof(uintptr_t));
}

/* A rule is noted before it is built, so that a schema may refer to itself. */
rq_place rq_schema_value(rq_compiler *c, const rq_terms *asked, rq_form form)
{
    static const rq_terms NOTHING = {0};
    asked = c->levels > 0 ? asked : &NOTHING;
    rq_buffer key = {0};
    RQ_EACH_TERM (term, asked)
        rq_buffer_append(&key, (uintptr_t[]){term->kind, (uintptr_t)term->schema},
                         2 * sizeof(uintptr_t));
    if (key.size)
        qsort(key.data, key.size / (2 * sizeof(uintptr_t)), 2 * sizeof(uintptr_t), compare_terms);
    rq_key_add_address(&key, asked->size ? c->root : NULL);
    rq_key_add(&key, (int32_t)form);
    rq_key_add(&key, RQ_MEMO_VALUE);
    rq_place rule;
    int32_t slot;
    if (rq_compiler_recall(&rule, &slot, c, &key))
        return rule;
    const rq_place junction = rq_compiler_remember(c, slot, rq_grammar_junction(c->grammar));
    rule = new_value(c, asked, form);
    rq_grammar_join(c->grammar, junction, rule);
    return rq_compiler_remember(c, slot, rule);
}

static rq_place compile(rq_compiler *c, json_object *schema, rq_form form, int levels)
{
    rq_buffer text = {0};
    rq_json_dump(&text, schema);
    if (c->status == RQ_OK && text.size > (size_t)RQ_SCHEMA_MAX_MIB << 20)
        c->status = rq_schema_too_large(c->err);
    rq_compiler_release(c, &text);
    c->root = schema;
    c->levels = levels;
    rq_terms asked = {0};
    rq_terms_ask(&asked, c, RQ_FITS, schema);
    const rq_place rule = rq_schema_value(c, &asked, form);
    rq_compiler_release(c, &asked);
    return rq_compiler_spend(c, 0) ? rule : RQ_NEVER;
}

rq_place rq_schema_compile(rq_compiler *c, json_object *schema, rq_form form)
{
    return compile(c, schema, form, INT_MAX);
}

/* Tries all of it, and then only the value and its members, for which there is a second allowance
 * of work. An attempt that fails is undone. */
rq_place rq_schema_compile_leniently(rq_compiler *c, json_object *schema, rq_form form)
{
    static const int LEVELS[] = {INT_MAX, 2};
    rq_place rule = RQ_NEVER;
    for (size_t i = 0; i < RQ_COUNT(LEVELS) && rule == RQ_NEVER && c->status == RQ_OK; i++) {
        const size_t size = rq_grammar_size(c->grammar), before = c->work;
        c->lenient = true;
        c->overtime = i * RQ_SCHEMA_MAX_WORK;
        rule = compile(c, schema, form, LEVELS[i]);
        c->lenient = false;
        if (rule != RQ_NEVER || c->status == RQ_ERR_MEMORY)
            break;
        c->status = RQ_OK;
        c->work = RQ_MIN(c->work, RQ_MAX(before, RQ_SCHEMA_MAX_WORK + c->overtime));
        rq_grammar_truncate(c->grammar, size);
        rq_memo_free(&c->rules);
    }
    return rule;
}
