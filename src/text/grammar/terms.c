#include "text/grammar/terms.h"

#include "text/grammar/validate.h"
#include "text/json_text.h"

void rq_terms_push(rq_terms *terms, rq_term term)
{
    rq_buffer_append(terms, &term, sizeof term);
}

void rq_terms_ask(rq_terms *terms, rq_compiler *c, rq_term_kind kind, json_object *schema)
{
    enum { MAX_HOPS = 8 }; /* a longer chain, or a loop, is followed later */
    json_object *target;
    for (int hop = 0; hop < MAX_HOPS && (target = rq_compiler_target(c, schema)) &&
                      rq_schema_restrictions(schema) == 1;
         hop++)
        schema = target;
    if (!rq_compiler_check(c, schema) || (kind == RQ_FITS && !rq_schema_restrictions(schema)))
        return;
    RQ_EACH_TERM (term, terms)
        if (term->kind == kind && term->schema == schema)
            return;
    rq_terms_push(terms, (rq_term){.kind = kind, .schema = schema});
}

bool rq_case_is_restricted(const rq_case *k)
{
    RQ_EACH_TERM (term, &k->terms)
        if (term->kind == RQ_FITS ? rq_schema_is_about(term->schema, k->types)
                                  : term->kind < RQ_ANY_OF)
            return true;
    return false;
}

bool rq_case_mentions(const rq_case *k, const char *keyword)
{
    RQ_EACH_TERM (term, &k->terms)
        if (term->kind == RQ_FITS && rq_json_get(term->schema, keyword))
            return true;
    return false;
}

rq_limits rq_case_limits(const rq_case *k, const char *min_keyword, const char *max_keyword)
{
    const char *const keywords[] = {min_keyword, max_keyword};
    rq_limits limits = {0, RQ_UNLIMITED};
    RQ_EACH_TERM (term, &k->terms)
        for (size_t i = 0; i < RQ_COUNT(keywords); i++)
            if (term->kind == RQ_FITS ||
                (term->kind == RQ_BREAKS && !strcmp(term->name, keywords[i])))
                rq_schema_narrow_limits(&limits, term->schema, keywords[i], term->kind != RQ_FITS);
    return limits;
}

static void add_name(rq_compiler *c, json_object *names, const char *name, bool required)
{
    json_object *mark = required ? json_object_new_boolean(true) : NULL;
    /* The keys stay those of the schema, so that their addresses can be remembered. */
    const bool added =
        rq_compiler_spend(c, 2) && (mark || !required) &&
        json_object_object_add_ex(names, name, mark, JSON_C_OBJECT_ADD_CONSTANT_KEY) == 0;
    if (!added) {
        json_object_put(mark);
        rq_compiler_release(c, &(rq_buffer){.failed = true});
    }
}

json_object *rq_case_names(rq_compiler *c, const rq_case *k)
{
    json_object *names = json_object_new_object();
    rq_compiler_release(c, &(rq_buffer){.failed = !names});
    RQ_EACH_TERM (term, &k->terms)
        RQ_EACH_MEMBER (entry,
                        term->kind == RQ_FITS ? rq_json_get(term->schema, "properties") : NULL)
            add_name(c, names, lh_entry_k(entry), false);
    RQ_EACH_TERM (term, &k->terms) {
        json_object *required =
            term->kind == RQ_FITS ? rq_json_get(term->schema, "required") : NULL;
        for (size_t i = 0; i < rq_json_length(required); i++) {
            json_object *name = json_object_array_get_idx(required, i);
            if (json_object_is_type(name, json_type_string))
                add_name(c, names, json_object_get_string(name), true);
        }
        if (term->kind == RQ_HAS)
            add_name(c, names, term->name, true);
    }
    return names;
}

bool rq_case_is_open(const rq_case *k)
{
    return !rq_case_mentions(k, "properties") || rq_case_mentions(k, "additionalProperties");
}

bool rq_case_may_write(const rq_case *k, json_object *names, const char *name)
{
    if (rq_schema_has(names, name))
        return true;
    RQ_EACH_TERM (term, &k->terms)
        if (term->kind == RQ_FITS && !rq_json_get(term->schema, "patternProperties") &&
            rq_schema_is_false(rq_json_get(term->schema, "additionalProperties")))
            return false;
    return rq_case_is_open(k) || rq_case_mentions(k, "patternProperties");
}

static bool allows_name(rq_compiler *c, json_object *schema, const char *name)
{
    json_object *names = rq_json_get(schema, "propertyNames");
    if (!names)
        return true;
    json_object *key = json_object_new_string(name);
    const rq_verdict verdict = rq_validate(c, (rq_candidate){.value = key}, names);
    json_object_put(key);
    return verdict == RQ_YES || (verdict == RQ_UNSURE && c->lenient);
}

bool rq_case_property(rq_terms *out, rq_compiler *c, const rq_case *k, const char *name)
{
    rq_buffer schemas = {0};
    bool allowed = rq_compiler_spend(c, rq_terms_count(&k->terms));
    RQ_EACH_TERM (term, &k->terms) {
        if (term->kind == RQ_FITS) {
            rq_property_schemas(&schemas, c, term->schema, name);
            allowed &= allows_name(c, term->schema, name);
        } else if (term->kind == RQ_LACKS) {
            allowed &= strcmp(term->name, name) != 0;
        } else if (term->kind == RQ_HAS && term->schema && !rq_schema_is_false(term->schema) &&
                   !strcmp(term->name, name)) {
            rq_terms_ask(out, c, RQ_FAILS, term->schema);
        }
    }
    for (size_t i = 0; i < schemas.size / sizeof(json_object *); i++) {
        json_object *schema = ((json_object **)schemas.data)[i];
        allowed &= !rq_schema_is_false(schema);
        rq_terms_ask(out, c, RQ_FITS, schema);
    }
    rq_compiler_release(c, &schemas);
    return allowed;
}
