#include "text/grammar/negation.h"

#include "text/grammar/formats.h"
#include "text/grammar/validate.h"
#include "text/json_text.h"

typedef struct {
    rq_compiler *c;
    const rq_case *k;
    json_object *names;
    rq_failures found;
} finder;

static void add_way(finder *f, rq_term way)
{
    if (!f->found.certain)
        rq_terms_push(&f->found.ways, way);
}

static void be_certain(finder *f)
{
    if (!f->found.certain)
        rq_buffer_truncate(&f->found.ways, 0);
    f->found.certain = true;
}

static void may_break(finder *f, json_object *schema, const char *keyword)
{
    if (rq_schema_has(schema, keyword))
        add_way(f, (rq_term){RQ_BREAKS, schema, .name = keyword});
}

static void leave_untried(finder *f, json_object *schema, const char *keyword)
{
    if (rq_json_get(schema, keyword) && !rq_schema_is_false(rq_json_get(schema, keyword)))
        f->found.untried = keyword;
}

static void find_in_constants(finder *f, json_object *schema)
{
    const ptrdiff_t count = rq_schema_constants(schema);
    bool relevant = count < 0;
    for (ptrdiff_t i = 0; i < count && !relevant && rq_compiler_spend(f->c, 1); i++)
        relevant = rq_schema_type_of(rq_schema_constant(schema, (size_t)i)) & f->k->types;
    if (!relevant)
        be_certain(f);
    else if (count >= 0 && f->k->types & (RQ_SCHEMA_ARRAY | RQ_SCHEMA_OBJECT))
        f->found.untried = "enum";
    else if (count >= 0)
        add_way(f, (rq_term){RQ_BREAKS, schema, .name = "enum"});
}

static void find_in_number(finder *f, json_object *schema)
{
    for (size_t i = 0; i < RQ_COUNT(RQ_SCHEMA_BOUNDS); i++)
        if (rq_json_to_number(&(double){0}, rq_json_get(schema, RQ_SCHEMA_BOUNDS[i])))
            may_break(f, schema, RQ_SCHEMA_BOUNDS[i]);
    if (!(rq_schema_types(schema) & RQ_SCHEMA_FRACTION))
        may_break(f, schema, "type");
    may_break(f, schema, "multipleOf");
}

/* Validators differ on whether a format can fail at all. */
static void find_in_string(finder *f, json_object *schema)
{
    may_break(f, schema, "minLength");
    may_break(f, schema, "maxLength");
    may_break(f, schema, "pattern");
    if (rq_string_format_find(rq_json_text(schema, "format", "")))
        leave_untried(f, schema, "format");
}

/* Of the items that share a schema, the first is the one to fail. */
static void find_in_array(finder *f, json_object *schema)
{
    may_break(f, schema, "minItems");
    may_break(f, schema, "maxItems");
    if (!rq_schema_has(schema, "minContains"))
        may_break(f, schema, "contains");
    for (size_t i = 0; i <= rq_schema_leading_items(schema) && rq_compiler_spend(f->c, 1); i++)
        if (rq_schema_restrictions(rq_schema_item(schema, i)))
            add_way(f, (rq_term){RQ_ITEM_FAILS, rq_schema_item(schema, i), .index = (ptrdiff_t)i});
    leave_untried(f, schema, "minContains");
    leave_untried(f, schema, "uniqueItems");
}

/* Whether it is plain, from types or constants, that what meets `terms` fails `schema`. */
static bool plainly_fails(rq_compiler *c, const rq_terms *terms, json_object *schema)
{
    json_object *target = rq_compiler_target(c, schema);
    const unsigned types =
        rq_schema_types(target) &
        (rq_compiler_is_bare_reference(c, schema) ? RQ_SCHEMA_ANY : rq_schema_types(schema));
    RQ_EACH_TERM (term, terms) {
        if (term->kind == RQ_FAILS && term->schema == schema)
            return true;
        if (term->kind == RQ_FAILS)
            continue;
        ptrdiff_t left = rq_schema_constants(term->schema);
        while (left > 0 &&
               rq_validate(
                   c, (rq_candidate){.value = rq_schema_constant(term->schema, (size_t)left - 1)},
                   schema) == RQ_NO)
            left--;
        if (!left || !(rq_schema_types(term->schema) & types))
            return true;
    }
    return !types;
}

static void find_in_property(finder *f, json_object *schema, const char *name)
{
    rq_buffer schemas = {0};
    rq_terms asked = {0};
    rq_property_schemas(&schemas, f->c, schema, name);
    const bool allowed = schemas.size && rq_case_property(&asked, f->c, f->k, name);
    const bool written = rq_case_may_write(f->k, f->names, name);
    for (size_t i = 0; allowed && i < schemas.size / sizeof(json_object *); i++) {
        const rq_term way = {RQ_HAS, ((json_object **)schemas.data)[i], .name = name};
        if (rq_json_get(f->names, name) && plainly_fails(f->c, &asked, way.schema))
            be_certain(f);
        else if (rq_schema_restrictions(way.schema))
            rq_terms_push(written ? &f->found.ways : &f->found.last_resorts, way);
        if (f->found.certain)
            break;
    }
    rq_compiler_release(f->c, &schemas);
    rq_compiler_release(f->c, &asked);
}

static void find_in_required(finder *f, const char *name)
{
    rq_terms asked = {0};
    const bool allowed = rq_case_property(&asked, f->c, f->k, name);
    const bool written = rq_case_may_write(f->k, f->names, name);
    rq_compiler_release(f->c, &asked);
    if (!allowed || !written)
        be_certain(f);
    if (allowed && !rq_json_get(f->names, name))
        rq_terms_push(&f->found.ways, (rq_term){RQ_LACKS, .name = name});
}

static void find_in_object(finder *f, json_object *schema)
{
    json_object *required = rq_json_get(schema, "required");
    for (size_t i = 0; i < rq_json_length(required) && !f->found.certain; i++)
        find_in_required(f, rq_json_bytes(json_object_array_get_idx(required, i)).data);
    RQ_EACH_MEMBER (entry, f->names)
        if (!f->found.certain)
            find_in_property(f, schema, lh_entry_k(entry));
    RQ_EACH_MEMBER (entry, rq_json_get(schema, "properties"))
        if (!f->found.certain && !rq_schema_has(f->names, lh_entry_k(entry)))
            find_in_property(f, schema, lh_entry_k(entry));
    may_break(f, schema, "minProperties");
    may_break(f, schema, "maxProperties");
    if (rq_case_may_write(f->k, NULL, "")) {
        leave_untried(f, schema, "patternProperties");
        if (rq_schema_restrictions(rq_json_get(schema, "additionalProperties")))
            f->found.untried = "additionalProperties";
    }
    leave_untried(f, schema, "propertyNames");
    for (size_t i = 0; i < RQ_COUNT(RQ_SCHEMA_DEPENDENCIES); i++)
        leave_untried(f, schema, RQ_SCHEMA_DEPENDENCIES[i]);
}

static void find(finder *f, json_object *schema);

static void find_in_own(finder *f, json_object *schema)
{
    const unsigned types = f->k->types;
    if (!(rq_schema_types(schema) & types))
        be_certain(f);
    find_in_constants(f, schema);
    if (f->found.certain)
        return;
    if (types & RQ_SCHEMA_NUMBER)
        find_in_number(f, schema);
    else if (types == RQ_SCHEMA_STRING)
        find_in_string(f, schema);
    else if (types == RQ_SCHEMA_ARRAY)
        find_in_array(f, schema);
    else if (types == RQ_SCHEMA_OBJECT)
        find_in_object(f, schema);
    json_object *parts = rq_json_get(schema, "allOf");
    for (size_t i = 0; i < rq_json_length(parts); i++)
        find(f, json_object_array_get_idx(parts, i));
    for (int i = 0; i < 2; i++)
        if ((parts = rq_json_member(schema, i ? "oneOf" : "anyOf", json_type_array)))
            add_way(f, (rq_term){RQ_ALL_FAIL, parts, .index = -1});
    if (rq_json_get(schema, "not"))
        add_way(f, (rq_term){RQ_FITS, .schema = rq_json_get(schema, "not")});
    if (rq_json_get(schema, "if"))
        add_way(f, (rq_term){RQ_IF_BROKEN, .schema = schema});
    const bool scalar = !(types & (RQ_SCHEMA_ARRAY | RQ_SCHEMA_OBJECT));
    if (rq_json_length(rq_json_get(schema, "oneOf")) && !f->found.certain)
        rq_terms_push(scalar ? &f->found.ways : &f->found.last_resorts,
                      (rq_term){RQ_TWO_OF, .schema = rq_json_get(schema, "oneOf")});
}

/* Whether the case fits this very schema, or a copy. */
static bool is_fitted(const finder *f, json_object *schema)
{
    RQ_EACH_TERM (term, &f->k->terms)
        if (term->kind == RQ_FITS && rq_compiler_spend(f->c, 1) &&
            json_object_equal(term->schema, schema))
            return true;
    return false;
}

static void find(finder *f, json_object *schema)
{
    if (!schema || f->found.certain || !rq_compiler_check(f->c, schema) || is_fitted(f, schema))
        return;
    f->c->depth++;
    if (!rq_compiler_is_bare_reference(f->c, schema))
        find_in_own(f, schema);
    find(f, rq_compiler_target(f->c, schema));
    f->c->depth--;
}

rq_failures rq_find_failures(rq_compiler *c, const rq_case *k, json_object *names,
                             json_object *schema)
{
    finder f = {.c = c, .k = k, .names = names};
    find(&f, schema);
    return f.found;
}

void rq_failures_release(rq_compiler *c, rq_failures *failures)
{
    rq_compiler_release(c, &failures->ways);
    rq_compiler_release(c, &failures->last_resorts);
}
