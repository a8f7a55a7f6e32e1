#include "text/grammar/containers.h"

#include "text/grammar/schema.h"

typedef struct {
    rq_compiler *c;
    const rq_case *k;
    rq_limits count;
    int32_t leading; /* the items that have rules of their own */
    json_object *contains;
    int32_t needed; /* items that must fit `contains` */
    bool unique;
} array;

/* `counted` says that it is one of those that fit `contains`. */
static rq_place item(const array *a, int32_t index, bool counted)
{
    rq_terms asked = {0};
    RQ_EACH_TERM (term, &a->k->terms) {
        if (term->kind == RQ_FITS)
            rq_terms_ask(&asked, a->c, RQ_FITS, rq_schema_item(term->schema, (size_t)index));
        else if (term->kind == RQ_ITEM_FAILS && term->index == index)
            rq_terms_ask(&asked, a->c, RQ_FAILS, term->schema);
        else if (term->kind == RQ_BREAKS && !strcmp(term->name, "contains"))
            rq_terms_ask(&asked, a->c, RQ_FAILS, rq_json_get(term->schema, "contains"));
    }
    rq_terms_ask(&asked, a->c, RQ_FITS, counted ? a->contains : NULL);
    const rq_place rule = rq_schema_value(a->c, &asked, RQ_FORM_JSON);
    rq_compiler_release(a->c, &asked);
    return rule;
}

static void read_contains(array *a, json_object *schema)
{
    enum { MAX_NEEDED = 64 };
    rq_limits needed = {rq_json_get(schema, "minContains") ? 0 : 1, RQ_UNLIMITED};
    rq_schema_narrow_limits(&needed, schema, "minContains", false);
    if (!rq_json_get(schema, "contains") || !needed.min)
        return;
    if (a->contains || needed.min > MAX_NEEDED) {
        rq_compiler_let_pass(a->c, "contains", "twice on one array, or for over 64 items");
        return;
    }
    a->contains = rq_json_get(schema, "contains");
    a->needed = needed.min;
}

static array read_array(rq_compiler *c, const rq_case *k)
{
    array a = {.c = c, .k = k, .count = rq_case_limits(k, "minItems", "maxItems")};
    RQ_EACH_TERM (term, &k->terms) {
        bool unique = false;
        if (term->kind == RQ_ITEM_FAILS) {
            a.leading = RQ_MAX(a.leading, (int32_t)term->index + 1);
            a.count.min = RQ_MAX(a.count.min, (int32_t)term->index + 1);
        } else if (term->kind == RQ_FITS) {
            a.leading = RQ_MAX(a.leading, (int32_t)rq_schema_leading_items(term->schema));
            a.unique |=
                rq_json_to_bool(&unique, rq_json_get(term->schema, "uniqueItems")) && unique;
            read_contains(&a, term->schema);
        }
    }
    return a;
}

/* Item `index` and what follows. `after[n]` follows it if n items must yet fit `contains`. */
static rq_place item_then(const array *a, int32_t index, const rq_place *after, int32_t needed)
{
    rq_grammar *g = a->c->grammar;
    return needed ? rq_grammar_call(g, item(a, index, true), after[needed - 1]) : RQ_NEVER;
}

/* The leading items are written out, with one of the rest; a counted loop takes any more. */
static rq_place items(const array *a, rq_place *after)
{
    rq_compiler *c = a->c;
    rq_grammar *g = c->grammar;
    const rq_place close = rq_schema_space(c, rq_grammar_text(g, "]", RQ_RETURN));
    const int32_t written = a->leading + 1;
    const bool bounded = a->count.max != RQ_UNLIMITED;
    const rq_limits more = {a->count.min - written, a->count.max - (bounded ? written : 0)};
    for (int32_t n = 0; n <= a->needed; n++) {
        after[n] = rq_grammar_junction(g);
        const rq_place other = rq_grammar_call(g, item(a, written, false), after[n]);
        const rq_limits leaving_room = {more.min, more.max - (bounded ? n : 0)};
        rq_grammar_join(g, after[n], n ? RQ_NEVER : rq_grammar_tallied(g, more, close));
        rq_grammar_join(g, after[n], rq_grammar_tally(g, leaving_room, rq_schema_comma(c, other)));
        rq_grammar_join(
            g, after[n],
            rq_grammar_tally(g, more, rq_schema_comma(c, item_then(a, written, after, n))));
    }
    for (int32_t i = written - 1; i >= 0 && rq_compiler_spend(c, 1); i--) {
        for (int32_t n = a->needed; n >= 0; n--) {
            const rq_place other =
                i + n < a->count.max ? rq_grammar_call(g, item(a, i, false), after[n]) : RQ_NEVER;
            const rq_place one = rq_grammar_either(
                g, other, i + n <= a->count.max ? item_then(a, i, after, n) : RQ_NEVER);
            after[n] = rq_grammar_either(g, i >= a->count.min && !n ? close : RQ_NEVER,
                                         i ? rq_schema_comma(c, one) : rq_schema_space(c, one));
        }
    }
    return after[a->needed];
}

rq_place rq_schema_array(rq_compiler *c, const rq_case *k)
{
    const array a = read_array(c, k);
    rq_buffer after = {0};
    rq_place body = RQ_NEVER;
    if (rq_buffer_extend(&after, (size_t)(a.needed + 1) * sizeof body) &&
        a.count.min <= a.count.max)
        body = items(&a, (rq_place *)after.data);
    rq_compiler_release(c, &after);
    return rq_grammar_text(c->grammar, "[",
                           a.unique ? rq_grammar_distinct(c->grammar, body) : body);
}
