#include "text/grammar/cases.h"

#include "text/grammar/negation.h"
#include "text/grammar/schema.h"
#include "text/grammar/validate.h"
#include "text/json_text.h"

/* A search with backtracking: `k` grows as choices are made, and shrinks again. */
typedef struct {
    rq_compiler *c;
    rq_case k;
    rq_case_builder build;
    void *user;
} splitter;

static size_t term_count(const splitter *s)
{
    return rq_terms_count(&s->k.terms);
}

static rq_term *term_at(const splitter *s, size_t number)
{
    return rq_terms_at(&s->k.terms, number);
}

static bool assume(splitter *s, rq_term term);

/* Adds what `schema` asks beyond its own keywords. */
static bool assume_applied(splitter *s, json_object *schema, size_t cause)
{
    json_object *all = rq_json_get(schema, "allOf");
    bool possible = assume(s, (rq_term){RQ_FITS, rq_compiler_target(s->c, schema), .cause = cause});
    for (size_t i = 0; possible && i < rq_json_length(all); i++)
        possible = assume(s, (rq_term){RQ_FITS, json_object_array_get_idx(all, i), .cause = cause});
    const rq_term choices[] = {
        {RQ_ANY_OF, rq_json_member(schema, "anyOf", json_type_array), .cause = cause},
        {RQ_ONE_OF, rq_json_member(schema, "oneOf", json_type_array), .cause = cause},
        {RQ_IF, rq_json_get(schema, "if") ? schema : NULL, .cause = cause},
        {RQ_FAILS, rq_json_get(schema, "not"), .cause = cause}};
    for (size_t i = 0; i < RQ_COUNT(choices); i++)
        if (choices[i].schema)
            rq_terms_push(&s->k.terms, choices[i]);
    for (size_t i = 0; s->k.types == RQ_SCHEMA_OBJECT && i < RQ_COUNT(RQ_SCHEMA_DEPENDENCIES); i++)
        RQ_EACH_MEMBER (entry, rq_json_get(schema, RQ_SCHEMA_DEPENDENCIES[i]))
            rq_terms_push(&s->k.terms, (rq_term){RQ_DEPENDS, lh_entry_v(entry), lh_entry_k(entry),
                                                 .cause = cause});
    return possible;
}

/* Returns false if the case is plainly impossible with it. A schema that is met again on the way
 * down from itself adds no value that its other choices do not. */
static bool assume(splitter *s, rq_term term)
{
    if (term.kind != RQ_FITS) {
        rq_terms_push(&s->k.terms, term);
        return true;
    }
    if (!term.schema)
        return true;
    if (!(s->k.types &= rq_schema_types(term.schema)) || !rq_compiler_check(s->c, term.schema) ||
        !rq_compiler_spend(s->c, term_count(s) / 8))
        return false;
    for (size_t at = term.cause; at; at = term_at(s, at - 1)->cause)
        if (term_at(s, at - 1)->kind == RQ_FITS && term_at(s, at - 1)->schema == term.schema)
            return false;
    RQ_EACH_TERM (known, &s->k.terms)
        if (known->kind == RQ_FITS && known->schema == term.schema)
            return true;
    rq_terms_push(&s->k.terms, term);
    if (!s->k.lister && rq_schema_constants(term.schema) >= 0)
        s->k.lister = term.schema;
    s->c->depth++;
    const bool possible = !s->k.terms.failed && assume_applied(s, term.schema, term_count(s));
    s->c->depth--;
    return possible;
}

static bool can_have(splitter *s, const char *name, bool look_at_value)
{
    rq_terms asked = {0};
    const bool can = rq_case_property(&asked, s->c, &s->k, name) &&
                     (!look_at_value || rq_schema_value(s->c, &asked, RQ_FORM_JSON) != RQ_NEVER);
    rq_compiler_release(s->c, &asked);
    return can;
}

/* Whether the terms from `first` on rule out a required property. The builder would find that too,
 * but only after all the later choices had been multiplied out. */
static bool is_hopeless(splitter *s, size_t first)
{
    json_object *names = rq_case_names(s->c, &s->k);
    bool hopeless = false;
    RQ_EACH_MEMBER (entry, names) {
        const char *name = lh_entry_k(entry);
        bool narrowed = false;
        for (size_t i = first; lh_entry_v(entry) && i < term_count(s); i++) {
            const rq_term *term = term_at(s, i);
            json_object *property = rq_json_get(rq_json_get(term->schema, "properties"), name);
            narrowed |= term->kind == RQ_FITS
                            ? rq_schema_constants(property) >= 0
                            : term->kind == RQ_HAS && term->schema && !strcmp(term->name, name);
        }
        if ((hopeless = lh_entry_v(entry) && !can_have(s, name, narrowed)))
            break;
    }
    json_object_put(names);
    return hopeless;
}

static rq_place settle(splitter *s);

/* The cases that are left once these terms are added. */
static rq_place given(splitter *s, const rq_term *terms, size_t count, size_t cause)
{
    const rq_case before = s->k;
    bool possible = true;
    for (size_t i = 0; possible && i < count; i++) {
        rq_term term = terms[i];
        term.cause = cause;
        possible = assume(s, term);
    }
    if (possible && cause && s->k.types == RQ_SCHEMA_OBJECT && !s->k.lister)
        possible = !is_hopeless(s, rq_terms_count(&before.terms));
    s->c->depth++;
    const rq_place rule =
        possible && !s->k.terms.failed && rq_compiler_spend(s->c, 4) ? settle(s) : RQ_NEVER;
    s->c->depth--;
    rq_buffer_truncate(&s->k.terms, before.terms.size);
    s->k.types = before.types;
    s->k.lister = before.lister;
    return rule;
}

static rq_place or_given(splitter *s, rq_place others, const rq_term *terms, size_t count,
                         size_t cause)
{
    return rq_grammar_either(s->c->grammar, others, given(s, terms, count, cause));
}

static rq_place settle_list(splitter *s, rq_term choice, size_t cause)
{
    rq_place any = RQ_NEVER;
    for (size_t i = 0; i < rq_json_length(choice.schema) && rq_compiler_spend(s->c, 1); i++) {
        const rq_term terms[] = {{RQ_FITS, .schema = json_object_array_get_idx(choice.schema, i)},
                                 {RQ_ALL_FAIL, choice.schema, .index = (ptrdiff_t)i}};
        any = or_given(s, any, terms, choice.kind == RQ_ONE_OF ? 2 : 1, cause);
    }
    return any;
}

static rq_place settle_pair(splitter *s, json_object *list, size_t cause)
{
    rq_place any = RQ_NEVER;
    for (size_t i = 0; i < rq_json_length(list); i++) {
        for (size_t j = 0; j < i && rq_compiler_spend(s->c, 1); j++) {
            const rq_term terms[] = {{RQ_FITS, .schema = json_object_array_get_idx(list, j)},
                                     {RQ_FITS, .schema = json_object_array_get_idx(list, i)}};
            any = or_given(s, any, terms, RQ_COUNT(terms), cause);
        }
    }
    return any;
}

static rq_place settle_condition(splitter *s, json_object *schema, rq_term_kind branch,
                                 size_t cause)
{
    json_object *condition = rq_json_get(schema, "if");
    const rq_term met[] = {{RQ_FITS, .schema = condition},
                           {branch, .schema = rq_json_get(schema, "then")}};
    const rq_term unmet[] = {{RQ_FAILS, .schema = condition},
                             {branch, .schema = rq_json_get(schema, "else")}};
    return or_given(s, given(s, met, RQ_COUNT(met), cause), unmet, RQ_COUNT(unmet), cause);
}

static rq_place settle_dependency(splitter *s, rq_term choice, size_t cause)
{
    const bool listed = json_object_is_type(choice.schema, json_type_array);
    json_object *names = rq_case_names(s->c, &s->k);
    const bool written = rq_case_may_write(&s->k, names, choice.name);
    json_object_put(names);
    rq_terms with = {0};
    rq_terms_push(&with, (rq_term){RQ_HAS, .name = choice.name});
    rq_terms_push(&with, (rq_term){RQ_FITS, .schema = listed ? NULL : choice.schema});
    for (size_t i = 0; i < rq_json_length(choice.schema); i++)
        rq_terms_push(
            &with,
            (rq_term){RQ_HAS,
                      .name = rq_json_bytes(json_object_array_get_idx(choice.schema, i)).data});
    rq_place any = given(s, &(rq_term){RQ_LACKS, .name = choice.name}, 1, cause);
    if (written && !with.failed)
        any = or_given(s, any, rq_terms_at(&with, 0), rq_terms_count(&with), cause);
    rq_compiler_release(s->c, &with);
    return any;
}

static json_object *names_if_object(const splitter *s)
{
    return s->k.types == RQ_SCHEMA_OBJECT ? rq_case_names(s->c, &s->k) : NULL;
}

/* In a union with a discriminator all the others fail already, and nothing is added. */
static rq_place settle_all_failing(splitter *s, rq_term choice, size_t cause)
{
    json_object *names = names_if_object(s);
    rq_terms left = {0};
    for (size_t i = 0; i < rq_json_length(choice.schema) && s->c->status == RQ_OK; i++) {
        if ((ptrdiff_t)i == choice.index)
            continue;
        json_object *other = json_object_array_get_idx(choice.schema, i);
        rq_failures failures = rq_find_failures(s->c, &s->k, names, other);
        if (failures.certain)
            rq_buffer_append(&left, failures.ways.data, failures.ways.size);
        else
            rq_terms_push(&left, (rq_term){RQ_FAILS, .schema = other});
        rq_failures_release(s->c, &failures);
    }
    json_object_put(names);
    const rq_place rule = given(s, (rq_term *)left.data, rq_terms_count(&left), cause);
    rq_compiler_release(s->c, &left);
    return rule;
}

static rq_place settle_failure(splitter *s, json_object *schema, size_t cause)
{
    json_object *names = names_if_object(s);
    rq_failures failures = rq_find_failures(s->c, &s->k, names, schema);
    json_object_put(names);
    rq_place any = RQ_NEVER;
    if (failures.certain) {
        any = given(s, (rq_term *)failures.ways.data, rq_terms_count(&failures.ways), cause);
    } else {
        RQ_EACH_TERM (way, &failures.ways)
            any = or_given(s, any, way, 1, cause);
        RQ_EACH_TERM (way, &failures.last_resorts)
            any = any == RQ_NEVER && !s->c->lenient ? given(s, way, 1, cause) : any;
        if (any == RQ_NEVER &&
            (failures.untried || (s->c->lenient && failures.last_resorts.size)) &&
            rq_compiler_let_pass(s->c, failures.untried,
                                 "where it alone decides \"oneOf\", \"not\" or \"if\""))
            any = given(s, NULL, 0, cause);
    }
    rq_failures_release(s->c, &failures);
    return any;
}

static rq_place settle_choice(splitter *s, rq_term choice, size_t cause)
{
    switch (choice.kind) {
    case RQ_ANY_OF:
    case RQ_ONE_OF:
        return settle_list(s, choice, cause);
    case RQ_TWO_OF:
        return settle_pair(s, choice.schema, cause);
    case RQ_IF:
    case RQ_IF_BROKEN:
        return settle_condition(s, choice.schema, choice.kind == RQ_IF ? RQ_FITS : RQ_FAILS, cause);
    case RQ_DEPENDS:
        return settle_dependency(s, choice, cause);
    case RQ_ALL_FAIL:
        return settle_all_failing(s, choice, cause);
    default:
        return settle_failure(s, choice.schema, cause);
    }
}

/* Constants are validated one by one, so no choice need be made for them. */
static rq_place settle(splitter *s)
{
    size_t cause = 0;
    for (size_t i = 0; i < term_count(s) && !s->k.lister; i++) {
        const rq_term *term = term_at(s, i);
        if (term->kind >= RQ_ANY_OF && !term->settled &&
            (!cause || term->kind < term_at(s, cause - 1)->kind))
            cause = i + 1;
    }
    if (!cause)
        return s->build(s->c, &s->k, s->user);
    const rq_term choice = *term_at(s, cause - 1);
    term_at(s, cause - 1)->settled = true;
    const rq_place rule = settle_choice(s, choice, cause);
    term_at(s, cause - 1)->settled = false;
    return rule;
}

rq_place rq_each_case(rq_compiler *c, const rq_terms *asked, unsigned type, rq_case_builder build,
                      void *user)
{
    splitter s = {c, {.asked = asked, .types = type}, build, user};
    const rq_place rule = given(&s, (const rq_term *)asked->data, rq_terms_count(asked), 0);
    rq_compiler_release(c, &s.k.terms);
    return rule;
}

/* If the only choices were of `anyOf`, and are made, the other choices need not be gone through
 * again, which would take quadratic time. */
bool rq_case_allows(rq_compiler *c, const rq_case *k, json_object *constant)
{
    if (!(rq_schema_type_of(constant) & k->types))
        return false;
    const rq_candidate candidate = {constant, k->lister};
    bool plain = true;
    RQ_EACH_TERM (term, &k->terms)
        plain &= term->kind == RQ_FITS || (term->kind == RQ_ANY_OF && term->settled);
    RQ_EACH_TERM (term, plain ? &k->terms : k->asked) {
        const rq_verdict verdict = term->kind == RQ_ANY_OF ? RQ_YES
                                   : plain ? rq_validate_own(c, candidate, term->schema)
                                           : rq_validate(c, candidate, term->schema);
        if (verdict == RQ_UNSURE ? !c->lenient : (verdict == RQ_YES) == (term->kind == RQ_FAILS))
            return false;
    }
    return true;
}
