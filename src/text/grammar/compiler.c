#include "text/grammar/compiler.h"

#include <stdlib.h>

#include "text/grammar/pattern.h"

static rq_language **language_slot(const rq_compiler *c, size_t number)
{
    return (rq_language **)c->languages.data + number;
}

void rq_compiler_free(rq_compiler *c)
{
    for (size_t i = 0; i < c->languages.size / sizeof(rq_language *); i++) {
        rq_language_free(*language_slot(c, i));
        free(*language_slot(c, i));
    }
    rq_buffer_free(&c->languages);
    rq_memo_free(&c->patterns);
    rq_memo_free(&c->rules);
}

rq_status rq_schema_too_large(rq_error *err)
{
    return rq_fail(
        err, RQ_ERR_UNSUPPORTED,
        "the schema is too large to enforce: the limits are %d MiB, %d levels of values, "
        "references and choices, %d grammar nodes (about one for each byte of its names "
        "and constants) and %d steps to combine its choices and patterns; simplify it",
        RQ_SCHEMA_MAX_MIB, RQ_SCHEMA_MAX_DEPTH, RQ_GRAMMAR_MAX_NODES, RQ_SCHEMA_MAX_WORK);
}

bool rq_compiler_spend(rq_compiler *c, size_t steps)
{
    c->work += steps;
    if (c->status == RQ_OK && (c->grammar->full || c->work > RQ_SCHEMA_MAX_WORK + c->overtime ||
                               c->depth > RQ_SCHEMA_MAX_DEPTH))
        c->status = rq_schema_too_large(c->err);
    return c->status == RQ_OK;
}

bool rq_compiler_check(rq_compiler *c, json_object *schema)
{
    const bool object = json_object_is_type(schema, json_type_object);
    const size_t size = (object ? (size_t)json_object_object_length(schema) : 0) +
                        rq_json_length(rq_json_get(schema, "required")) +
                        rq_json_length(rq_json_get(schema, "type"));
    if (rq_compiler_spend(c, 4 + size) && !c->lenient)
        c->status = rq_schema_check(schema, c->err);
    return c->status == RQ_OK;
}

bool rq_compiler_let_pass(rq_compiler *c, const char *keyword, const char *when)
{
    if (c->status == RQ_OK && !c->lenient)
        c->status = rq_schema_refuse(keyword, when, c->err);
    return c->status == RQ_OK;
}

static void fail_memory(rq_compiler *c)
{
    if (c->status == RQ_OK)
        c->status = rq_fail_memory(c->err);
}

void rq_compiler_release(rq_compiler *c, rq_buffer *buffer)
{
    if (buffer->failed)
        fail_memory(c);
    rq_buffer_free(buffer);
}

json_object *rq_compiler_target(rq_compiler *c, json_object *schema)
{
    const char *reference = rq_json_text(schema, "$ref", NULL);
    json_object *target = NULL;
    if (reference && rq_compiler_spend(c, 4 + strlen(reference) / 4)) {
        const rq_status status = rq_schema_resolve(&target, c->root, reference, c->err);
        c->status = c->lenient ? RQ_OK : status;
    }
    return target;
}

bool rq_compiler_is_bare_reference(const rq_compiler *c, json_object *schema)
{
    return rq_schema_has(schema, "$ref") && strstr(rq_json_text(c->root, "$schema", ""), "draft-0");
}

/* Returns its entry in `patterns`. */
static int32_t read_pattern(rq_compiler *c, rq_string pattern)
{
    rq_language *language = malloc(sizeof *language);
    if (language)
        rq_buffer_append(&c->languages, &language, sizeof(rq_language *));
    if (!language || c->languages.failed) {
        free(language);
        fail_memory(c);
        return -1;
    }
    const bool read = rq_pattern_read(language, pattern);
    rq_compiler_spend(c, language->work + language->edges.size / 2);
    if (!read || language->full)
        rq_language_free(language);
    if (read && language->full && c->status == RQ_OK && !c->lenient)
        c->status = rq_schema_too_large(c->err);
    return read && !language->full ? (int32_t)(c->languages.size / sizeof(rq_language *)) : -1;
}

const rq_language *rq_compiler_pattern(rq_compiler *c, rq_string pattern)
{
    rq_buffer key = {0};
    rq_key_add(&key, (int32_t)pattern.size);
    rq_buffer_append(&key, pattern.data, pattern.size);
    rq_buffer_append(&key, "\0\0", -pattern.size % sizeof(int32_t));
    const int32_t slot =
        key.failed ? -1 : rq_memo_slot(&c->patterns, (int32_t *)key.data, key.size / sizeof slot);
    rq_buffer_free(&key);
    if (slot < 0)
        fail_memory(c);
    if (!rq_compiler_spend(c, 1 + pattern.size / 32))
        return NULL;
    int32_t *entry = rq_memo_value(&c->patterns, slot);
    if (!*entry)
        *entry = read_pattern(c, pattern);
    if (*entry > 0)
        return *language_slot(c, (size_t)*entry - 1);
    rq_compiler_let_pass(c, "pattern",
                         "with bad syntax, back references, \\b, \\p, look-behind, or look-ahead "
                         "that does not follow a leading ^");
    return NULL;
}

void rq_key_add(rq_buffer *key, int32_t number)
{
    rq_buffer_append(key, &number, sizeof number);
}

void rq_key_add_address(rq_buffer *key, const void *address)
{
    rq_buffer_append(key, &address, sizeof address);
}

/* A slot holds its rule plus one, so that RQ_NEVER can be remembered. */
bool rq_compiler_recall(rq_place *rule, int32_t *slot, rq_compiler *c, rq_buffer *key)
{
    *slot =
        key->failed ? -1 : rq_memo_slot(&c->rules, (int32_t *)key->data, key->size / sizeof *slot);
    rq_buffer_free(key);
    if (*slot < 0)
        fail_memory(c);
    *rule = rq_compiler_spend(c, 4) ? *rq_memo_value(&c->rules, *slot) - 1 : RQ_NEVER;
    return *rule >= 0;
}

rq_place rq_compiler_remember(rq_compiler *c, int32_t slot, rq_place rule)
{
    *rq_memo_value(&c->rules, slot) = rule + 1;
    return rule;
}
