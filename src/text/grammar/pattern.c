#include "text/grammar/pattern.h"

#include <ctype.h>
#include <stdlib.h>

#include "text/utf8.h"

enum { MAX_NESTING = 32, MAX_RANGES = 256, MAX_PATTERN = 4096, SEVERAL = -1 };

typedef struct {
    rq_code_range ranges[MAX_RANGES];
    size_t count;
} character_set;

/* Unlike other grammars this one is built forwards: each part is joined onto the junction `from`,
 * and returns the junction at its end. */
typedef struct {
    rq_grammar *grammar;
    rq_string rest;
    rq_limits length;
    bool quoted, refused;
    rq_place rules[MAX_PATTERN + 1]; /* of sets, by the length of `rest` after them, for repeats */
} parser;

static bool take(parser *p, const char *text)
{
    return rq_string_take(&p->rest, text);
}

static bool is_going(const parser *p)
{
    return p->rest.size && !p->refused && !p->grammar->full;
}

static void add_range(parser *p, character_set *set, int32_t first, int32_t last)
{
    p->refused |= set->count == MAX_RANGES || first < 0 || first > last;
    if (!p->refused)
        set->ranges[set->count++] = (rq_code_range){first, last};
}

/* Adds `ranges`, which are sorted by their starts, or all but them. */
static void add_ranges(parser *p, character_set *set, const rq_code_range *ranges, size_t count,
                       bool negated)
{
    int32_t clear = 0;
    for (size_t i = 0; i < count; i++) {
        if (!negated)
            add_range(p, set, ranges[i].first, ranges[i].last);
        else if (clear < ranges[i].first)
            add_range(p, set, clear, ranges[i].first - 1);
        clear = RQ_MAX(clear, ranges[i].last + 1);
    }
    if (negated && clear <= RQ_LAST_CODE_POINT)
        add_range(p, set, clear, RQ_LAST_CODE_POINT);
}

static int32_t take_code_point(parser *p)
{
    int32_t code = RQ_UTF8_INVALID;
    if (p->rest.size)
        p->rest = rq_string_after(p->rest, rq_utf8_read(&code, p->rest.data, p->rest.size));
    p->refused |= code < 0;
    return RQ_MAX(code, 0);
}

static int32_t take_hexadecimal(parser *p, size_t digits)
{
    char text[8] = "";
    for (size_t i = 0; i < digits; i++) {
        const int32_t code = take_code_point(p);
        p->refused |= code > 'f' || !isxdigit(code);
        text[i] = (char)code;
    }
    return (int32_t)strtol(text, NULL, 16);
}

/* Returns one character; or adds those of an escape such as \d to `set`, and returns SEVERAL. */
static int32_t take_character(parser *p, character_set *set)
{
    static const rq_code_range DIGITS[] = {{'0', '9'}};
    static const rq_code_range WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const rq_code_range SPACE[] = {
        {'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
        {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    static const char LETTERS[] = "tnvfr"; /* from '\t' on */
    const bool escaped = take(p, "\\");
    const int32_t code = take_code_point(p);
    if (!escaped || code > 'z' || !isalnum(code))
        return code;
    if (code == 'x' || code == 'u')
        return take_hexadecimal(p, code == 'x' ? 2 : 4);
    if (strchr(LETTERS, code))
        return '\t' + (int32_t)(strchr(LETTERS, code) - LETTERS);
    if (tolower(code) == 'd')
        add_ranges(p, set, DIGITS, RQ_COUNT(DIGITS), code == 'D');
    else if (tolower(code) == 'w')
        add_ranges(p, set, WORD, RQ_COUNT(WORD), code == 'W');
    else if (tolower(code) == 's')
        add_ranges(p, set, SPACE, RQ_COUNT(SPACE), code == 'S');
    else
        p->refused = true;
    return SEVERAL;
}

static int compare_starts(const void *left, const void *right)
{
    return ((const rq_code_range *)left)->first - ((const rq_code_range *)right)->first;
}

/* What follows a '['. */
static void take_class(parser *p, character_set *set)
{
    const bool negated = take(p, "^");
    character_set listed = {.count = 0};
    while (!p->refused && !take(p, "]")) {
        const int32_t first = take_character(p, &listed);
        if (first == SEVERAL)
            continue;
        const bool spans = !rq_string_starts(p->rest, rq_string_of("-]")) && take(p, "-");
        add_range(p, &listed, first, spans ? take_character(p, &listed) : first);
    }
    qsort(listed.ranges, listed.count, sizeof *listed.ranges, compare_starts);
    add_ranges(p, set, listed.ranges, listed.count, negated);
}

static rq_place join_character(parser *p, rq_place from, rq_place rule)
{
    const rq_place end = rq_grammar_junction(p->grammar);
    rq_grammar_join(
        p->grammar, from,
        rq_grammar_tally(p->grammar, p->length, rq_grammar_call(p->grammar, rule, end)));
    return end;
}

static rq_place take_set(parser *p, rq_place from)
{
    static const rq_code_range LINE_ENDS[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    character_set set = {.count = 0};
    p->refused |= strchr("^$*+?", *p->rest.data) != NULL;
    if (take(p, "[")) {
        take_class(p, &set);
    } else if (take(p, ".")) {
        add_ranges(p, &set, LINE_ENDS, RQ_COUNT(LINE_ENDS), true);
    } else {
        const int32_t code = take_character(p, &set);
        if (code != SEVERAL)
            add_range(p, &set, code, code);
    }
    rq_place *rule = &p->rules[p->rest.size];
    if (*rule == RQ_NEVER)
        *rule = rq_grammar_character(p->grammar, set.ranges, set.count, p->quoted);
    return join_character(p, from, *rule);
}

static rq_place take_alternatives(parser *p, rq_place from, int depth);

static rq_place take_atom(parser *p, rq_place from, int depth)
{
    if (!take(p, "("))
        return take_set(p, from);
    take(p, "?:");
    p->refused |= depth == MAX_NESTING;
    const rq_place end = take_alternatives(p, from, depth + 1);
    p->refused |= !take(p, ")");
    return end;
}

static int32_t take_count(parser *p, int32_t absent)
{
    int64_t count = 0;
    const size_t before = p->rest.size;
    for (; p->rest.size && isdigit((uint8_t)*p->rest.data); p->rest = rq_string_after(p->rest, 1))
        count = RQ_MIN(10 * count + *p->rest.data - '0', RQ_GRAMMAR_MAX_NODES);
    return p->rest.size < before ? (int32_t)count : absent;
}

static rq_limits take_quantifier(parser *p)
{
    rq_limits times = {1, 1};
    if (take(p, "{")) {
        times.min = take_count(p, -1);
        times.max = take(p, ",") ? take_count(p, RQ_UNLIMITED) : times.min;
        p->refused |= !take(p, "}") || times.min < 0 || times.min > times.max;
    } else if (take(p, "*")) {
        times = (rq_limits){0, RQ_UNLIMITED};
    } else if (take(p, "+")) {
        times.max = RQ_UNLIMITED;
    } else if (take(p, "?")) {
        times.min = 0;
    } else {
        return times;
    }
    take(p, "?"); /* a lazy repeat matches the same strings */
    return times;
}

/* The one counter is the string's length, so a repeat is written out, by reading its atom again. */
static rq_place take_repeat(parser *p, rq_place from, int depth)
{
    rq_grammar *grammar = p->grammar;
    const rq_string atom = p->rest;
    rq_place entry = rq_grammar_junction(grammar);
    rq_place exit = take_atom(p, entry, depth);
    const rq_limits times = take_quantifier(p);
    const rq_string after = p->rest;
    const rq_place end = rq_grammar_junction(grammar);
    if (times.max)
        rq_grammar_join(grammar, from, entry);
    if (!times.min)
        rq_grammar_join(grammar, from, end);
    const int32_t copies = times.max == RQ_UNLIMITED ? times.min : times.max;
    for (int32_t made = 1; made < copies && !p->refused && !grammar->full; made++) {
        if (made >= times.min)
            rq_grammar_join(grammar, exit, end);
        entry = rq_grammar_junction(grammar);
        rq_grammar_join(grammar, exit, entry);
        p->rest = atom;
        exit = take_atom(p, entry, depth);
    }
    p->rest = after;
    if (times.max == RQ_UNLIMITED)
        rq_grammar_join(grammar, exit, entry);
    rq_grammar_join(grammar, exit, end);
    return end;
}

/* A pattern may match anywhere in a string, unless it is anchored. */
static rq_place join_any_text(parser *p, rq_place from)
{
    const rq_code_range all = {0, RQ_LAST_CODE_POINT};
    const rq_place loop = rq_grammar_junction(p->grammar);
    rq_grammar_join(p->grammar, from, loop);
    rq_grammar_join(p->grammar,
                    join_character(p, loop, rq_grammar_character(p->grammar, &all, 1, p->quoted)),
                    loop);
    return loop;
}

static rq_place take_alternatives(parser *p, rq_place from, int depth)
{
    const rq_place end = rq_grammar_junction(p->grammar);
    do {
        rq_place at = depth || take(p, "^") ? from : join_any_text(p, from);
        while (is_going(p) && !strchr("|)$", *p->rest.data))
            at = take_repeat(p, at, depth);
        rq_grammar_join(p->grammar, depth || take(p, "$") ? at : join_any_text(p, at), end);
    } while (is_going(p) && take(p, "|"));
    return end;
}

bool rq_grammar_pattern(rq_place *out, rq_grammar *grammar, rq_string pattern, rq_limits length,
                        bool quoted, rq_place next)
{
    if (pattern.size > MAX_PATTERN)
        return false;
    parser p = {.grammar = grammar, .rest = pattern, .length = length, .quoted = quoted};
    *out = rq_grammar_junction(grammar);
    const rq_place end = take_alternatives(&p, *out, 0);
    rq_grammar_join(grammar, end, rq_grammar_tallied(grammar, length, next));
    return grammar->full || (!p.refused && !p.rest.size);
}
