#include "text/grammar/containers.h"

#include "format/chat_literals.h"
#include "text/chat/dsml_tags.h"
#include "text/grammar/cases.h"
#include "text/grammar/scalars.h"
#include "text/grammar/schema.h"
#include "text/json_text.h"

typedef struct {
    rq_compiler *c;
    const rq_case *k;
    bool arguments;
    json_object *names;
    rq_limits count;
    bool open;          /* a name that is not listed, and matches no pattern, may be written */
    rq_buffer patterns; /* const char *: those of all `patternProperties` */
    rq_buffer matched;  /* bool, by pattern: whether the names being built match it */
    rq_limits name_length;
} object;

/* What follows a member's name, to the member's end. */
static rq_place member_value(const object *o, const rq_terms *asked)
{
    rq_compiler *c = o->c;
    rq_grammar *g = c->grammar;
    if (!o->arguments) {
        const rq_place json = rq_schema_value(c, asked, RQ_FORM_JSON);
        return rq_grammar_text(g, ":", rq_grammar_either(g, json, rq_grammar_text(g, " ", json)));
    }
    const rq_place close = rq_grammar_tag(g, "</", c->parameter_tag, ">\n", RQ_RETURN);
    const rq_place raw = rq_grammar_call(g, rq_schema_value(c, asked, RQ_FORM_RAW_STRING), close);
    const rq_place json = rq_grammar_call(g, rq_schema_value(c, asked, RQ_FORM_NO_STRING), close);
    return rq_grammar_either(g, rq_grammar_text(g, RQ_PARAM_STRING, raw),
                             rq_grammar_text(g, RQ_PARAM_JSON, json));
}

static rq_place new_listed_member(const object *o, const char *name, const rq_terms *asked)
{
    if (o->arguments && strpbrk(name, "\"\n")) {
        rq_compiler_let_pass(o->c, "properties",
                             "on a parameter with a quote or line break in its name");
        return RQ_NEVER;
    }
    rq_buffer text = {0};
    if (o->arguments)
        rq_buffer_printf(&text, "<" RQ_MARK "%s" RQ_NAME_OPEN "%s", o->c->parameter_tag, name);
    else
        rq_json_quote(&text, rq_string_of(name));
    const rq_place rule =
        rq_grammar_bytes(o->c->grammar, rq_string_in(&text), member_value(o, asked));
    rq_compiler_release(o->c, &text);
    return rule;
}

/* The cases of one schema have most members in common. */
static rq_place listed_member(const object *o, const char *name)
{
    rq_terms asked = {0};
    rq_place rule = RQ_NEVER;
    if (rq_case_property(&asked, o->c, o->k, name)) {
        rq_buffer key = {0};
        RQ_EACH_TERM (term, &asked) {
            rq_key_add(&key, term->kind);
            rq_key_add_address(&key, term->schema);
        }
        rq_key_add_address(&key, name);
        rq_key_add(&key, o->arguments);
        rq_key_add(&key, RQ_MEMO_MEMBER);
        int32_t slot;
        if (!rq_compiler_recall(&rule, &slot, o->c, &key))
            rule = rq_compiler_remember(o->c, slot, new_listed_member(o, name, &asked));
    }
    rq_compiler_release(o->c, &asked);
    return rule;
}

/* A member with one of `names`, all of which match the patterns that `matched` says. */
static rq_place member_of_class(const object *o, const rq_language *names)
{
    rq_compiler *c = o->c;
    rq_terms asked = {0};
    const bool *matched = (const bool *)o->matched.data;
    bool written = o->open;
    RQ_EACH_TERM (term, &o->k->terms) {
        if (term->kind != RQ_FITS)
            continue;
        bool covered = false;
        RQ_EACH_MEMBER (entry, rq_json_get(term->schema, "patternProperties")) {
            const bool unread = !rq_compiler_pattern(c, rq_string_of(lh_entry_k(entry)));
            rq_terms_ask(&asked, c, RQ_FITS, *matched ? lh_entry_v(entry) : NULL);
            covered |= *matched++ || unread;
        }
        rq_terms_ask(&asked, c, RQ_FITS,
                     covered ? NULL : rq_json_get(term->schema, "additionalProperties"));
        written |= covered;
    }
    const rq_place value = written ? member_value(o, &asked) : RQ_NEVER;
    rq_compiler_release(c, &asked);
    if (value == RQ_NEVER)
        return RQ_NEVER;
    rq_grammar *g = c->grammar;
    const rq_place end = o->arguments ? value : rq_grammar_text(g, "\"", value);
    const rq_place name = rq_grammar_language(g, names, o->name_length, !o->arguments, end);
    return o->arguments ? rq_grammar_tag(g, "<", c->parameter_tag, RQ_NAME_OPEN, name)
                        : rq_grammar_text(g, "\"", name);
}

/* Splits `names` by each pattern from `first` on. */
static rq_place members_by_pattern(const object *o, const rq_language *names, size_t first)
{
    rq_compiler *c = o->c;
    c->grammar->full |= names->full;
    if (!rq_compiler_spend(c, names->work) || rq_language_is_empty(names))
        return RQ_NEVER;
    if (first == o->matched.size)
        return member_of_class(o, names);
    const rq_language *pattern =
        rq_compiler_pattern(c, rq_string_of(((const char **)o->patterns.data)[first]));
    rq_place any = RQ_NEVER;
    c->depth++;
    for (int inside = pattern != NULL; inside >= 0; inside--) {
        rq_language part = pattern ? rq_language_part(names, pattern, inside) : (rq_language){0};
        ((bool *)o->matched.data)[first] = inside;
        any = rq_grammar_either(c->grammar, any,
                                members_by_pattern(o, pattern ? &part : names, first + 1));
        rq_language_free(&part);
    }
    c->depth--;
    return any;
}

/* The members whose names meet one case of `propertyNames`, and are not listed or barred. */
static rq_place members_named(rq_compiler *c, const rq_case *of_names, void *user)
{
    object *o = user;
    rq_buffer taken = {0};
    RQ_EACH_MEMBER (entry, o->names)
        rq_buffer_append(&taken, (rq_string[]){rq_string_of(lh_entry_k(entry))}, sizeof(rq_string));
    RQ_EACH_TERM (term, &o->k->terms)
        if (term->kind == RQ_LACKS)
            rq_buffer_append(&taken, (rq_string[]){rq_string_of(term->name)}, sizeof(rq_string));
    rq_language names = rq_schema_strings(&o->name_length, c, of_names);
    rq_language words =
        rq_language_of_words((rq_string *)taken.data, taken.size / sizeof(rq_string));
    rq_language_narrow(&names, &words, false);
    const rq_language *spellable =
        o->arguments ? rq_compiler_pattern(c, rq_string_of("^[^\\x00-\\x1f\"]+$")) : NULL;
    if (spellable) {
        rq_language_narrow(&names, spellable, true);
        o->name_length.max = RQ_MIN(o->name_length.max, RQ_TAG_MAX_NAME);
    }
    const rq_place rule = members_by_pattern(o, &names, 0);
    rq_language_free(&names);
    rq_language_free(&words);
    rq_compiler_release(c, &taken);
    return rule;
}

/* A rule for any one member whose name is not listed. */
static rq_place other_member(object *o)
{
    rq_terms asked = {0};
    RQ_EACH_TERM (term, &o->k->terms) {
        if (term->kind != RQ_FITS)
            continue;
        json_object *patterns = rq_json_get(term->schema, "patternProperties");
        rq_terms_ask(&asked, o->c, RQ_FITS, rq_json_get(term->schema, "propertyNames"));
        RQ_EACH_MEMBER (entry, patterns) {
            rq_key_add_address(&o->patterns, lh_entry_k(entry));
            rq_buffer_append(&o->matched, &(bool){false}, sizeof(bool));
        }
    }
    const bool any =
        (rq_case_may_write(o->k, NULL, "") || o->count.min > json_object_object_length(o->names)) &&
        !o->patterns.failed && !o->matched.failed;
    const rq_place rule =
        any ? rq_each_case(o->c, &asked, RQ_SCHEMA_STRING, members_named, o) : RQ_NEVER;
    rq_compiler_release(o->c, &asked);
    rq_compiler_release(o->c, &o->patterns);
    rq_compiler_release(o->c, &o->matched);
    return rule;
}

/* What may come at some point among the members, by how many have been written. Counts past `top`
 * are not told from it. */
typedef struct {
    int32_t top;
    rq_place *next; /* the next member, whichever it is, and all that follows */
    rq_place close; /* the end, or RQ_NEVER if a required member is still to come */
} outlook;

static rq_place end_if_enough(const object *o, const outlook *ahead, int32_t count)
{
    return count >= o->count.min ? ahead->close : RQ_NEVER;
}

/* What follows one more member than `count`. */
static rq_place after_member(const object *o, const outlook *ahead, int32_t count)
{
    if (count == o->count.max)
        return RQ_NEVER;
    count = RQ_MIN(count + 1, ahead->top);
    return rq_grammar_either(o->c->grammar, end_if_enough(o, ahead, count),
                             o->arguments ? ahead->next[count]
                                          : rq_schema_comma(o->c, ahead->next[count]));
}

/* From the last member to the first: the others, and before them the listed ones in their order. */
static void add_members(const object *o, outlook *ahead, rq_place other)
{
    rq_grammar *g = o->c->grammar;
    for (int32_t count = ahead->top; count >= 0; count--) {
        ahead->next[count] = other == RQ_NEVER ? RQ_NEVER : rq_grammar_junction(g);
        if (other != RQ_NEVER)
            rq_grammar_join(g, ahead->next[count],
                            rq_grammar_call(g, other, after_member(o, ahead, count)));
    }
    int32_t earlier = json_object_object_length(o->names);
    for (const struct lh_entry *entry = json_object_get_object(o->names)->tail;
         entry && rq_compiler_spend(o->c, 1); entry = entry->prev) {
        const bool required = lh_entry_v(entry) != NULL;
        const rq_place member = listed_member(o, lh_entry_k(entry));
        earlier--;
        for (int32_t count = 0; count <= RQ_MIN(ahead->top, earlier); count++)
            ahead->next[count] =
                rq_grammar_either(g, rq_grammar_call(g, member, after_member(o, ahead, count)),
                                  required ? RQ_NEVER : ahead->next[count]);
        ahead->close = required ? RQ_NEVER : ahead->close;
    }
}

static rq_place members(object *o)
{
    rq_compiler *c = o->c;
    rq_grammar *g = c->grammar;
    const int32_t listed = json_object_object_length(o->names);
    o->open = rq_case_is_open(o->k) || o->count.min > listed;
    const rq_place other = other_member(o);
    /* One name written twice would count once. */
    const bool distinct = other != RQ_NEVER && o->count.min > 1;
    if (distinct && o->arguments &&
        !rq_compiler_let_pass(c, "minProperties", "on a tool's arguments"))
        return RQ_NEVER;
    if (other == RQ_NEVER && o->count.max >= listed)
        o->count.max = RQ_UNLIMITED;
    outlook ahead = {
        .top = o->count.max == RQ_UNLIMITED ? o->count.min : o->count.max,
        .close = o->arguments ? RQ_RETURN : rq_schema_space(c, rq_grammar_text(g, "}", RQ_RETURN))};
    rq_buffer places = {0};
    if (!rq_compiler_spend(c, (size_t)ahead.top * 16))
        return RQ_NEVER;
    rq_place first = RQ_NEVER;
    if ((ahead.next = rq_buffer_extend(&places, ((size_t)ahead.top + 1) * sizeof first))) {
        add_members(o, &ahead, other);
        first = *ahead.next;
    }
    rq_compiler_release(c, &places);
    const rq_place empty = end_if_enough(o, &ahead, 0);
    if (o->arguments) /* No parameters may leave a blank line. */
        return rq_grammar_either(g, first,
                                 rq_grammar_either(g, empty, rq_grammar_text(g, "\n", empty)));
    const rq_place body = rq_grammar_either(g, empty, rq_schema_space(c, first));
    return rq_grammar_text(g, "{", distinct ? rq_grammar_distinct(g, body) : body);
}

rq_place rq_schema_object(rq_compiler *c, const rq_case *k, bool arguments)
{
    object o = {.c = c,
                .k = k,
                .arguments = arguments,
                .names = rq_case_names(c, k),
                .count = rq_case_limits(k, "minProperties", "maxProperties")};
    const rq_place rule = c->status == RQ_OK && o.count.min <= o.count.max ? members(&o) : RQ_NEVER;
    json_object_put(o.names);
    return rule;
}
