#include "text/grammar/grammar.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "text/chat/dsml_tags.h"
#include "text/json_text.h"

void rq_grammar_free(rq_grammar *grammar)
{
    rq_buffer_free(&grammar->nodes);
    rq_memo_free(&grammar->characters);
}

void rq_grammar_truncate(rq_grammar *grammar, size_t size)
{
    rq_buffer_truncate(&grammar->nodes, size * sizeof(rq_node));
    rq_memo_free(&grammar->characters);
    grammar->full = grammar->nodes.failed;
}

rq_place rq_grammar_add(rq_grammar *grammar, rq_node node)
{
    static const rq_node FIXED[] = {
        [RQ_NEVER] = {.kind = RQ_NODE_NEVER}, [RQ_RETURN] = {.kind = RQ_NODE_RETURN}};
    if (!grammar->nodes.size)
        rq_buffer_append(&grammar->nodes, FIXED, sizeof FIXED);
    const size_t place = rq_grammar_size(grammar);
    if (place < RQ_GRAMMAR_MAX_NODES)
        rq_buffer_append(&grammar->nodes, &node, sizeof node);
    grammar->full |= rq_grammar_size(grammar) == place;
    return grammar->full ? RQ_NEVER : (rq_place)place;
}

rq_place rq_grammar_byte(rq_grammar *grammar, int first, int last, rq_place next)
{
    if (first > last || next == RQ_NEVER)
        return RQ_NEVER;
    return rq_grammar_add(grammar, (rq_node){RQ_NODE_BYTE, next, .min = first, .max = last});
}

rq_place rq_grammar_bytes(rq_grammar *grammar, rq_string bytes, rq_place next)
{
    for (size_t i = bytes.size; i-- && next != RQ_NEVER;)
        next = rq_grammar_byte(grammar, (uint8_t)bytes.data[i], (uint8_t)bytes.data[i], next);
    return next;
}

rq_place rq_grammar_text(rq_grammar *grammar, const char *text, rq_place next)
{
    return rq_grammar_bytes(grammar, rq_string_of(text), next);
}

rq_place rq_grammar_tag(rq_grammar *grammar, const char *before, const char *tag, const char *after,
                        rq_place next)
{
    next = rq_grammar_text(grammar, tag, rq_grammar_text(grammar, after, next));
    return rq_grammar_text(grammar, before, rq_grammar_text(grammar, RQ_MARK, next));
}

/* The choices are sorted, and their first `depth` bytes, which they share, have been read. */
static rq_place choose(rq_grammar *grammar, const rq_string *choices, size_t count, size_t depth,
                       rq_place next)
{
    enum { SHARED_DEPTH = 256 }; /* bounds the recursion; past it choices merely share nothing */
    rq_place any = RQ_NEVER;
    for (size_t first = 0, end; first < count; first = end) {
        const rq_string rest = rq_string_after(choices[first], depth);
        for (end = first + 1; end < count && rest.size && depth < SHARED_DEPTH &&
                              choices[end].data[depth] == *rest.data;)
            end++;
        const rq_place branch =
            end == first + 1
                ? rq_grammar_bytes(grammar, rest, next)
                : rq_grammar_bytes(grammar, (rq_string){rest.data, 1},
                                   choose(grammar, choices + first, end - first, depth + 1, next));
        any = rq_grammar_either(grammar, any, branch);
    }
    return any;
}

static int compare_strings(const void *left, const void *right)
{
    return rq_string_compare(*(const rq_string *)left, *(const rq_string *)right);
}

rq_place rq_grammar_choice(rq_grammar *grammar, rq_string *choices, size_t count, rq_place next)
{
    if (count)
        qsort(choices, count, sizeof *choices, compare_strings);
    return choose(grammar, choices, count, 0, next);
}

rq_place rq_grammar_either(rq_grammar *grammar, rq_place a, rq_place b)
{
    if (a == RQ_NEVER || b == RQ_NEVER)
        return a == RQ_NEVER ? b : a;
    return rq_grammar_add(grammar, (rq_node){RQ_NODE_EITHER, a, .other = b});
}

/* A call in last place is a jump. So a schema that is an alternative of itself makes a harmless
 * cycle, and not an endless stack. */
rq_place rq_grammar_call(rq_grammar *grammar, rq_place rule, rq_place next)
{
    if (rule == RQ_NEVER || next == RQ_NEVER)
        return RQ_NEVER;
    const rq_node first =
        grammar->full || rule == RQ_RETURN ? (rq_node){0} : *rq_grammar_node(grammar, rule);
    if (first.kind == RQ_NODE_BYTE && first.next == RQ_RETURN && next != RQ_RETURN)
        return rq_grammar_byte(grammar, first.min, first.max, next);
    return next == RQ_RETURN
               ? rule
               : rq_grammar_add(grammar, (rq_node){RQ_NODE_CALL, next, .other = rule});
}

rq_place rq_grammar_distinct(rq_grammar *grammar, rq_place next)
{
    grammar->has_distinct = true;
    return next == RQ_NEVER ? next
                            : rq_grammar_add(grammar, (rq_node){RQ_NODE_DISTINCT, .next = next});
}

rq_place rq_grammar_junction(rq_grammar *grammar)
{
    return rq_grammar_add(grammar, (rq_node){.kind = RQ_NODE_EITHER});
}

void rq_grammar_join(rq_grammar *grammar, rq_place junction, rq_place target)
{
    if (grammar->full || junction == RQ_NEVER)
        return;
    const rq_place targets =
        rq_grammar_either(grammar, rq_grammar_node(grammar, junction)->next, target);
    rq_grammar_node(grammar, junction)->next = targets;
}

rq_place rq_grammar_tally(rq_grammar *grammar, rq_limits limits, rq_place next)
{
    if (next == RQ_NEVER)
        return RQ_NEVER;
    return rq_grammar_add(grammar,
                          (rq_node){RQ_NODE_TALLY, next, .min = limits.min, .max = limits.max});
}

rq_place rq_grammar_tallied(rq_grammar *grammar, rq_limits limits, rq_place next)
{
    if (limits.min > limits.max)
        return RQ_NEVER;
    return rq_grammar_add(grammar, (rq_node){RQ_NODE_TALLIED, next, .min = limits.min});
}

rq_place rq_grammar_repeat(rq_grammar *grammar, rq_place rule, rq_limits limits, rq_place next)
{
    const rq_place loop = rq_grammar_junction(grammar);
    rq_grammar_join(grammar, loop, rq_grammar_tallied(grammar, limits, next));
    rq_grammar_join(grammar, loop,
                    rq_grammar_tally(grammar, limits, rq_grammar_call(grammar, rule, loop)));
    return loop;
}

/* Where to cut a range so that each byte of a part's characters has a range of its own: the last
 * code point of the lower part, or `last` if no cut is needed. */
static int32_t cut_point(int32_t first, int32_t last)
{
    static const int32_t EDGES[] = {0x7F, 0x7FF, 0xD7FF, 0xDFFF, 0xFFFF};
    for (size_t i = 0; i < RQ_COUNT(EDGES); i++)
        if (first <= EDGES[i] && last > EDGES[i])
            return EDGES[i];
    for (int32_t low = 0x3F; last > EDGES[0] && (first | low) != (last | low);
         low = low << 6 | low) {
        if (first & low)
            return first | low;
        if ((last & low) != low)
            return (last & ~low) - 1;
    }
    return last;
}

static rq_place code_range(rq_grammar *grammar, int32_t first, int32_t last)
{
    if (first > last || (first >= 0xD800 && last <= 0xDFFF))
        return RQ_NEVER;
    const int32_t cut = cut_point(first, last);
    if (cut < last)
        return rq_grammar_either(grammar, code_range(grammar, first, cut),
                                 code_range(grammar, cut + 1, last));
    uint8_t low[RQ_UTF8_MAX], high[RQ_UTF8_MAX];
    rq_utf8_write(low, first);
    rq_place place = RQ_RETURN;
    for (size_t i = rq_utf8_write(high, last); i--;)
        place = rq_grammar_byte(grammar, low[i], high[i], place);
    return place;
}

/* Of the control characters, only those with an escape of one letter. */
static rq_place quoted_range(rq_grammar *grammar, rq_code_range range)
{
    static const rq_code_range BARE[] = {
        {' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, RQ_LAST_CODE_POINT}};
    rq_place any = RQ_NEVER, escaped = RQ_NEVER;
    for (size_t i = 0; i < RQ_COUNT(BARE); i++)
        any = rq_grammar_either(grammar, any,
                                code_range(grammar, RQ_MAX(range.first, BARE[i].first),
                                           RQ_MIN(range.last, BARE[i].last)));
    for (int32_t code = range.first; code <= RQ_MIN(range.last, '\\'); code++) {
        const char letter = rq_json_escape_letter((uint8_t)code);
        if (letter)
            escaped = rq_grammar_either(grammar, escaped,
                                        rq_grammar_byte(grammar, letter, letter, RQ_RETURN));
    }
    return rq_grammar_either(grammar, any, rq_grammar_text(grammar, "\\", escaped));
}

rq_place rq_grammar_character(rq_grammar *grammar, const rq_code_range *ranges, size_t count,
                              bool quoted)
{
    rq_buffer key = {0};
    rq_buffer_append(&key, ranges, count * sizeof *ranges);
    rq_buffer_append(&key, &(int32_t){quoted}, sizeof(int32_t));
    const int32_t slot =
        key.failed ? -1 : rq_memo_slot(&grammar->characters, (int32_t *)key.data, 2 * count + 1);
    rq_buffer_free(&key);
    if ((grammar->full |= slot < 0))
        return RQ_NEVER;
    rq_place any = *rq_memo_value(&grammar->characters, slot);
    if (any != RQ_NEVER)
        return any;
    for (size_t i = 0; i < count && !grammar->full; i++)
        any = rq_grammar_either(grammar, any,
                                quoted ? quoted_range(grammar, ranges[i])
                                       : code_range(grammar, ranges[i].first, ranges[i].last));
    return *rq_memo_value(&grammar->characters, slot) = any;
}

/* A node that leads to another, in that one's list. */
typedef struct {
    rq_place from;
    int32_t next_link;
} back_link;

/* Walks back from RQ_RETURN. A call can end once both its rule and what follows can. */
static void mark_ending(bool *ends, const rq_grammar *grammar, int32_t *first_link,
                        back_link *links, rq_place *queue)
{
    const rq_place size = (rq_place)rq_grammar_size(grammar);
    int32_t link_count = 1;
    for (rq_place from = RQ_RETURN + 1; from < size; from++) {
        const rq_node *node = rq_grammar_node(grammar, from);
        const rq_place targets[] = {node->next, node->other};
        for (size_t i = 0; i < RQ_COUNT(targets); i++) {
            links[link_count] = (back_link){from, first_link[targets[i]]};
            first_link[targets[i]] = link_count++;
        }
    }
    size_t waiting = 0;
    ends[queue[waiting++] = RQ_RETURN] = true;
    while (waiting) {
        for (int32_t at = first_link[queue[--waiting]]; at; at = links[at].next_link) {
            const rq_place from = links[at].from;
            const rq_node *node = rq_grammar_node(grammar, from);
            if (!ends[from] &&
                (node->kind != RQ_NODE_CALL || (ends[node->next] && ends[node->other])))
                ends[queue[waiting++] = from] = true;
        }
    }
}

void rq_grammar_prune(rq_grammar *grammar)
{
    const size_t size = rq_grammar_size(grammar);
    const size_t slots = RQ_MAX(size, RQ_RETURN + 1);
    bool *ends = calloc(slots, sizeof *ends);
    int32_t *first_link = calloc(slots, sizeof *first_link);
    back_link *links = calloc(2 * slots, sizeof *links);
    rq_place *queue = calloc(slots, sizeof *queue);
    grammar->full |= !ends || !first_link || !links || !queue;
    if (!grammar->full)
        mark_ending(ends, grammar, first_link, links, queue);
    for (size_t place = 0; !grammar->full && place < size; place++)
        if (!ends[place])
            rq_grammar_node(grammar, (rq_place)place)->kind = RQ_NODE_NEVER;
    free(ends);
    free(first_link);
    free(links);
    free(queue);
}
