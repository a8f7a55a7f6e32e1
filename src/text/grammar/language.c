#include "text/grammar/language.h"

#include <stdlib.h>

#include "base/utf8.h"

enum { MAX_WORK = 1 << 22, MAX_EDGES = RQ_GRAMMAR_MAX_NODES, MAX_UNROLLED = 1 << 13 };

typedef struct {
    int32_t first, last, to;
} edge;

typedef struct {
    int32_t start, end; /* its edges, which are sorted by where they lead */
    int32_t distance;   /* the fewest characters to the text's end; RQ_UNLIMITED for no way */
} state;

#define COUNT(buffer, type) ((int32_t)((buffer).size / sizeof(type)))

static state *state_at(const rq_language *l, int32_t number)
{
    return (state *)l->states.data + number;
}

static edge *edge_at(const rq_language *l, int32_t number)
{
    return (edge *)l->edges.data + number;
}

static bool spend(rq_language *l, size_t steps)
{
    l->work += steps;
    l->full |= l->work > MAX_WORK || COUNT(l->edges, edge) > MAX_EDGES || l->states.failed ||
               l->edges.failed;
    return !l->full;
}

/* A language is built by exploring: a state is numbered, by a key, when an edge first leads to it,
 * and states are filled in in that order. */

static void add_edge(rq_language *l, rq_intern *keys, rq_code_range range, const int32_t *key,
                     size_t length)
{
    const edge e = {range.first, range.last, rq_intern_number(keys, key, length)};
    l->full |= e.to < 0;
    rq_buffer_append(&l->edges, &e, sizeof e);
}

static int compare_edges(const void *left, const void *right)
{
    const edge *a = left, *b = right;
    return a->to != b->to ? a->to - b->to : a->first - b->first;
}

/* It has the edges added since the state before it. */
static void add_state(rq_language *l, bool accepts)
{
    const int32_t count = COUNT(l->states, state);
    const state s = {count ? state_at(l, count - 1)->end : 0, COUNT(l->edges, edge),
                     accepts ? 0 : RQ_UNLIMITED};
    if (s.end > s.start)
        qsort(edge_at(l, s.start), (size_t)(s.end - s.start), sizeof(edge), compare_edges);
    rq_buffer_append(&l->states, &s, sizeof s);
}

/* Works out the distances, and drops the edges that lead to no end. */
static rq_language finished(rq_language l, rq_intern *keys)
{
    rq_intern_free(keys);
    for (bool changed = true; changed && spend(&l, (size_t)COUNT(l.edges, edge));) {
        changed = false;
        for (int32_t number = COUNT(l.states, state); number--;) {
            state *s = state_at(&l, number);
            for (int32_t i = s->start; i < s->end; i++) {
                const int32_t onward = state_at(&l, edge_at(&l, i)->to)->distance;
                changed |= onward < s->distance - 1;
                s->distance = onward < s->distance - 1 ? onward + 1 : s->distance;
            }
        }
    }
    for (int32_t number = 0; !l.full && number < COUNT(l.states, state); number++) {
        state *s = state_at(&l, number);
        const int32_t end = s->end;
        s->end = s->start;
        for (int32_t i = s->start; i < end; i++)
            if (state_at(&l, edge_at(&l, i)->to)->distance != RQ_UNLIMITED)
                *edge_at(&l, s->end++) = *edge_at(&l, i);
    }
    return l;
}

typedef struct {
    rq_language language;
    rq_intern keys;
    const rq_grammar *grammar;
    int32_t *met; /* by place: the `search` that last met it */
    int32_t search;
    rq_buffer pending;
} converter;

/* Follows all that reads nothing. Before the end, adds the edges that it comes to; at the end,
 * returns whether the text is whole. */
static bool search(converter *c, rq_place from, bool at_start, bool at_end)
{
    bool whole = false;
    c->search++;
    rq_buffer_append(&c->pending, &from, sizeof from);
    while (c->pending.size && spend(&c->language, 1)) {
        const rq_place place = ((rq_place *)(c->pending.data + c->pending.size))[-1];
        rq_buffer_truncate(&c->pending, c->pending.size - sizeof place);
        whole |= place == RQ_RETURN;
        if (place <= RQ_RETURN || c->met[place] == c->search)
            continue;
        c->met[place] = c->search;
        const rq_node *node = rq_grammar_node(c->grammar, place);
        if (node->kind == RQ_NODE_EITHER || (node->min == RQ_AT_START && at_start) ||
            (node->min == RQ_AT_END && at_end))
            rq_buffer_append(&c->pending, (rq_place[]){node->next, node->other}, 2 * sizeof place);
        else if (node->min >= 0 && !at_end)
            add_edge(&c->language, &c->keys, (rq_code_range){node->min, node->max},
                     (int32_t[]){node->next, false}, 2);
    }
    c->language.full |= c->pending.failed;
    return whole;
}

rq_language rq_language_of(const rq_grammar *grammar, rq_place rule)
{
    converter c = {.grammar = grammar, .met = calloc(rq_grammar_size(grammar) + 1, sizeof *c.met)};
    c.language.full =
        grammar->full || !c.met || rq_intern_number(&c.keys, (int32_t[]){rule, true}, 2) < 0;
    for (int32_t number = 0; number < c.keys.count && spend(&c.language, 1); number++) {
        const int32_t *key = rq_intern_list(NULL, &c.keys, number);
        const rq_place place = key[0];
        search(&c, place, !number, false);
        add_state(&c.language, search(&c, place, !number, true));
    }
    free(c.met);
    rq_buffer_free(&c.pending);
    return finished(c.language, &c.keys);
}

static int32_t take_code_point(rq_string *rest)
{
    int32_t code;
    *rest = rq_string_after(*rest, rq_utf8_read(&code, rest->data, rest->size));
    return RQ_MAX(code, 0);
}

rq_language rq_language_of_words(const rq_string *words, size_t count)
{
    rq_grammar grammar = {0};
    const rq_place rule = rq_grammar_junction(&grammar);
    for (size_t i = 0; i < count && !grammar.full; i++) {
        rq_place at = rule;
        for (rq_string rest = words[i]; rest.size && !grammar.full;) {
            const int32_t code = take_code_point(&rest);
            const rq_place end = rq_grammar_junction(&grammar);
            rq_grammar_join(&grammar, at, rq_grammar_byte(&grammar, code, code, end));
            at = end;
        }
        rq_grammar_join(&grammar, at, RQ_RETURN);
    }
    const rq_language language = rq_language_of(&grammar, rule);
    rq_grammar_free(&grammar);
    return language;
}

rq_language rq_language_any(int32_t least)
{
    rq_language l = {0};
    for (int32_t number = 0; number <= least && spend(&l, 1); number++) {
        rq_buffer_append(&l.edges, &(edge){0, RQ_LAST_CODE_POINT, RQ_MIN(number + 1, least)},
                         sizeof(edge));
        add_state(&l, number == least);
    }
    return finished(l, &(rq_intern){0});
}

void rq_language_free(rq_language *language)
{
    rq_buffer_free(&language->states);
    rq_buffer_free(&language->edges);
}

static rq_language intersection(const rq_language *a, const rq_language *b)
{
    rq_intern keys = {0};
    rq_language l = {.full = a->full || b->full || rq_intern_number(&keys, (int32_t[]){0, 0}, 2)};
    for (int32_t number = 0; number < keys.count && spend(&l, 1); number++) {
        const int32_t *key = rq_intern_list(NULL, &keys, number);
        const state *x = state_at(a, key[0]), *y = state_at(b, key[1]);
        for (int32_t i = x->start; i < x->end && spend(&l, (size_t)(y->end - y->start)); i++) {
            for (int32_t j = y->start; j < y->end; j++) {
                const edge *e = edge_at(a, i), *f = edge_at(b, j);
                const rq_code_range both = {RQ_MAX(e->first, f->first), RQ_MIN(e->last, f->last)};
                if (both.first <= both.last)
                    add_edge(&l, &keys, both, (int32_t[]){e->to, f->to}, 2);
            }
        }
        add_state(&l, !x->distance && !y->distance);
    }
    return finished(l, &keys);
}

/* Where a state that accepts leads on any character at all, if that accepts too; else -1. */
static int32_t after_anything(const rq_language *l, int32_t number)
{
    const state *s = state_at(l, number);
    for (int32_t i = s->start; !s->distance && i < s->end; i++) {
        const edge *e = edge_at(l, i);
        if (!e->first && e->last == RQ_LAST_CODE_POINT && !state_at(l, e->to)->distance)
            return e->to;
    }
    return -1;
}

/* Whether it is plain that any text may follow. */
static bool takes_anything(const rq_language *l, int32_t number)
{
    const int32_t next = after_anything(l, number);
    return next >= 0 && after_anything(l, next) == next;
}

/* Leaves in `targets`, sorted, where `edges` lead on `code`. Returns the last code point that leads
 * to the same. `edges` are sorted by where they lead. */
static int32_t find_targets(rq_buffer *targets, const rq_buffer *edges, int32_t code)
{
    int32_t last = RQ_LAST_CODE_POINT, latest = -1;
    rq_buffer_truncate(targets, 0);
    for (int32_t i = 0; i < COUNT(*edges, edge); i++) {
        const edge *e = (const edge *)edges->data + i;
        if (e->last >= code)
            last = RQ_MIN(last, e->first > code ? e->first - 1 : e->last);
        if (e->first <= code && code <= e->last && e->to != latest) {
            latest = e->to;
            rq_buffer_append(targets, &latest, sizeof latest);
        }
    }
    return last;
}

/* Gathers the edges of a set of states, and returns whether one of them accepts. */
static bool gather_edges(rq_buffer *edges, const rq_language *l, const int32_t *set, size_t count)
{
    bool accepts = false;
    rq_buffer_truncate(edges, 0);
    for (size_t i = 0; i < count; i++) {
        const state *s = state_at(l, set[i]);
        accepts |= !s->distance;
        if (s->end > s->start)
            rq_buffer_append(edges, edge_at(l, s->start),
                             (size_t)(s->end - s->start) * sizeof(edge));
    }
    if (edges->size)
        qsort(edges->data, edges->size / sizeof(edge), sizeof(edge), compare_edges);
    return accepts;
}

/* The subset construction. */
static rq_language complement(const rq_language *of)
{
    rq_intern keys = {0};
    rq_buffer edges = {0}, targets = {0};
    rq_buffer_extend(&targets, sizeof(int32_t));
    rq_language l = {.full =
                         of->full || targets.failed || rq_intern_number(&keys, &(int32_t){0}, 1)};
    for (int32_t number = 0; number < keys.count && spend(&l, 1); number++) {
        size_t count;
        const int32_t *set = rq_intern_list(&count, &keys, number);
        bool hopeless = false;
        for (size_t i = 0; i < count; i++)
            hopeless |= takes_anything(of, set[i]);
        const bool accepts = gather_edges(&edges, of, set, count);
        for (int32_t code = 0, last;
             !hopeless && code <= RQ_LAST_CODE_POINT && spend(&l, (size_t)COUNT(edges, edge));
             code = last + 1) {
            last = find_targets(&targets, &edges, code);
            add_edge(&l, &keys, (rq_code_range){code, last}, (int32_t *)targets.data,
                     targets.size / sizeof code);
        }
        add_state(&l, !accepts);
        l.full |= edges.failed || targets.failed;
    }
    rq_buffer_free(&edges);
    rq_buffer_free(&targets);
    return finished(l, &keys);
}

rq_language rq_language_part(const rq_language *a, const rq_language *b, bool inside)
{
    if (a->full)
        return (rq_language){.full = true};
    rq_language outside = inside ? (rq_language){0} : complement(b);
    rq_language part = intersection(a, inside ? b : &outside);
    part.work += outside.work;
    rq_language_free(&outside);
    return part;
}

void rq_language_narrow(rq_language *a, const rq_language *b, bool inside)
{
    rq_language part = rq_language_part(a, b, inside);
    spend(&part, a->work);
    rq_language_free(a);
    *a = part;
}

bool rq_language_is_empty(const rq_language *language)
{
    return language->full || state_at(language, 0)->distance == RQ_UNLIMITED;
}

bool rq_language_has(const rq_language *language, rq_string text)
{
    rq_buffer set = {0}, edges = {0};
    rq_buffer_append(&set, &(int32_t){0}, sizeof(int32_t));
    bool accepts = gather_edges(&edges, language, (int32_t *)set.data, set.size / sizeof(int32_t));
    while (text.size && set.size) {
        find_targets(&set, &edges, take_code_point(&text));
        accepts = gather_edges(&edges, language, (int32_t *)set.data, set.size / sizeof(int32_t));
    }
    rq_buffer_free(&set);
    rq_buffer_free(&edges);
    return accepts;
}

/* Joins a state's edges onto its junction. A character is barred if it would leave too few for the
 * rest. */
static void join_edges(rq_grammar *g, const rq_language *l, int32_t number, rq_place junctions,
                       rq_limits length, bool quoted)
{
    const state *s = state_at(l, number);
    rq_buffer ranges = {0};
    for (int32_t i = s->start; i < s->end; i++) {
        const edge *e = edge_at(l, i);
        rq_buffer_append(&ranges, &(rq_code_range){e->first, e->last}, sizeof(rq_code_range));
        if (i + 1 < s->end && e[1].to == e->to)
            continue;
        const rq_place character = rq_grammar_character(
            g, (rq_code_range *)ranges.data, ranges.size / sizeof(rq_code_range), quoted);
        rq_place step = rq_grammar_call(g, character, junctions + e->to);
        if (length.max != RQ_UNLIMITED)
            step = rq_grammar_tally(
                g, (rq_limits){length.min, length.max - state_at(l, e->to)->distance}, step);
        else if (length.min)
            step = rq_grammar_tally(g, length, step);
        rq_grammar_join(g, junctions + number, step);
        rq_buffer_truncate(&ranges, 0);
    }
    g->full |= ranges.failed;
    rq_buffer_free(&ranges);
}

static rq_place write_out(rq_grammar *g, const rq_language *l, rq_limits length, bool quoted,
                          rq_place next)
{
    g->full |= l->full;
    if (rq_language_is_empty(l) || state_at(l, 0)->distance > length.max)
        return RQ_NEVER;
    const rq_place junctions = rq_grammar_junction(g);
    for (int32_t number = 1; number < COUNT(l->states, state); number++)
        rq_grammar_junction(g);
    const rq_place end = rq_grammar_tallied(g, length, next);
    for (int32_t number = 0; number < COUNT(l->states, state) && !g->full; number++) {
        const rq_place here = junctions + number;
        join_edges(g, l, number, junctions, length, quoted);
        if (!state_at(l, number)->distance)
            rq_grammar_join(g, here, end);
        if (takes_anything(l, number))
            rq_grammar_join(g, here,
                            rq_grammar_add(g, (rq_node){RQ_NODE_TEXT, here, .max = length.max}));
    }
    return junctions;
}

/* The counter alone cannot see that a short way to the end is too short, so a least length is built
 * into the states, if they are few enough. */
rq_place rq_grammar_language(rq_grammar *grammar, const rq_language *language, rq_limits length,
                             bool quoted, rq_place next)
{
    if (length.min > length.max)
        return RQ_NEVER;
    if (rq_language_is_empty(language) || length.min <= state_at(language, 0)->distance ||
        (int64_t)length.min * COUNT(language->states, state) > MAX_UNROLLED)
        return write_out(grammar, language, length, quoted, next);
    rq_language enough = rq_language_any(length.min);
    rq_language_narrow(&enough, language, true);
    const rq_place place = write_out(grammar, &enough, (rq_limits){0, length.max}, quoted, next);
    rq_language_free(&enough);
    return place;
}
