#include "text/grammar/pattern.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"

enum { MAX_NESTING = 64, MAX_RANGES = 1024, MAX_WORK = 1 << 22, SEVERAL = -1 };

typedef struct {
    rq_code_range ranges[MAX_RANGES];
    size_t count;
} character_set;

/* It builds a grammar over code points, and forwards: each part is joined onto the junction `from`,
 * and returns the junction at its end. */
typedef struct {
    rq_grammar *grammar;
    rq_string rest;
    size_t work; /* bytes of sets read, which repeats read again */
    bool refused;
    bool has_space; /* the set has a \s or \S */
    bool branched;  /* it has met a | outside all groups */
    character_set set, listed;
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
    p->refused |= first < 0 || first > last;
    p->grammar->full |= set->count == MAX_RANGES;
    if (!p->refused && set->count < MAX_RANGES)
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

/* What follows a \u. A surrogate pair is one character. */
static int32_t take_code_unit(parser *p)
{
    const int32_t high = take_hexadecimal(p, 4);
    if (high < 0xD800 || high >= 0xDC00 || !take(p, "\\u"))
        return high;
    const int32_t low = take_hexadecimal(p, 4);
    p->refused |= low < 0xDC00 || low > 0xDFFF;
    return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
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
        return code == 'x' ? take_hexadecimal(p, 2) : take_code_unit(p);
    if (code == '0' && !(p->rest.size && isdigit((uint8_t)*p->rest.data)))
        return 0;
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
    p->has_space |= tolower(code) == 's';
    return SEVERAL;
}

static int compare_starts(const void *left, const void *right)
{
    return ((const rq_code_range *)left)->first - ((const rq_code_range *)right)->first;
}

/* What follows a '['. A hyphen beside an escape such as \d is itself. */
static void take_class(parser *p, character_set *set)
{
    const bool negated = take(p, "^");
    character_set *listed = &p->listed;
    listed->count = 0;
    while (!p->refused && !take(p, "]")) {
        const int32_t first = take_character(p, listed);
        if (first == SEVERAL)
            continue;
        const bool spans = !rq_string_starts(p->rest, rq_string_of("-]")) && take(p, "-");
        const int32_t last = spans ? take_character(p, listed) : first;
        add_range(p, listed, first, last == SEVERAL ? first : last);
        if (last == SEVERAL)
            add_range(p, listed, '-', '-');
    }
    qsort(listed->ranges, listed->count, sizeof *listed->ranges, compare_starts);
    size_t merged = 0;
    for (size_t i = 0; i < listed->count; i++) {
        const rq_code_range range = listed->ranges[i];
        if (merged && range.first <= listed->ranges[merged - 1].last + 1)
            listed->ranges[merged - 1].last = RQ_MAX(listed->ranges[merged - 1].last, range.last);
        else
            listed->ranges[merged++] = range;
    }
    add_ranges(p, set, listed->ranges, merged, negated);
}

/* JavaScript and Python differ on whether these are white space, so neither \s nor \S has them. */
static void join_range(parser *p, rq_place from, rq_code_range range, rq_place end)
{
    static const int32_t DISPUTED[] = {0x85, 0xFEFF};
    rq_grammar *g = p->grammar;
    for (size_t i = 0; p->has_space && i < RQ_COUNT(DISPUTED); i++) {
        if (range.first <= DISPUTED[i] && DISPUTED[i] <= range.last) {
            rq_grammar_join(g, from, rq_grammar_byte(g, range.first, DISPUTED[i] - 1, end));
            range.first = DISPUTED[i] + 1;
        }
    }
    rq_grammar_join(g, from, rq_grammar_byte(g, range.first, range.last, end));
}

static rq_place take_set(parser *p, rq_place from)
{
    static const rq_code_range LINE_ENDS[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    const size_t before = p->rest.size;
    character_set *set = &p->set;
    set->count = 0;
    p->has_space = false;
    p->refused |= *p->rest.data && strchr("*+?", *p->rest.data);
    if (*p->rest.data == '^' || *p->rest.data == '$') {
        const int32_t anchor = take_code_point(p) == '^' ? RQ_AT_START : RQ_AT_END;
        set->ranges[set->count++] = (rq_code_range){anchor, anchor};
    } else if (take(p, "[")) {
        take_class(p, set);
    } else if (take(p, ".")) {
        add_ranges(p, set, LINE_ENDS, RQ_COUNT(LINE_ENDS), true);
    } else {
        const int32_t code = take_character(p, set);
        if (code != SEVERAL)
            add_range(p, set, code, code);
    }
    p->grammar->full |= (p->work += before - p->rest.size) > MAX_WORK;
    const rq_place end = rq_grammar_junction(p->grammar);
    for (size_t i = 0; i < set->count; i++)
        join_range(p, from, set->ranges[i], end);
    return end;
}

static rq_place take_alternatives(parser *p, rq_place from, int depth);

/* What makes a group one that does not capture, or gives it a name. */
static void take_group_kind(parser *p)
{
    if (take(p, "?:") || !(take(p, "?<") || take(p, "?P<")))
        return;
    while (p->rest.size && (isalnum((uint8_t)*p->rest.data) || *p->rest.data == '_'))
        p->rest = rq_string_after(p->rest, 1);
    p->refused |= !take(p, ">");
}

static rq_place take_atom(parser *p, rq_place from, int depth)
{
    if (!take(p, "("))
        return take_set(p, from);
    take_group_kind(p);
    p->grammar->full |= depth == MAX_NESTING;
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

/* A brace that starts no count is itself, except in {,n}, on which dialects differ. */
static rq_limits take_quantifier(parser *p)
{
    const rq_string start = p->rest;
    rq_limits times = {1, 1};
    if (take(p, "{")) {
        times.min = take_count(p, -1);
        const bool spans = take(p, ",");
        times.max = spans ? take_count(p, RQ_UNLIMITED) : times.min;
        if (!take(p, "}") || (times.min < 0 && !spans)) {
            p->rest = start;
            return (rq_limits){1, 1};
        }
        p->refused |= times.min < 0 || times.min > times.max;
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

/* A repeat is written out, by reading its atom again. */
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

static rq_place take_alternatives(parser *p, rq_place from, int depth)
{
    const rq_place end = rq_grammar_junction(p->grammar);
    do {
        rq_place at = from;
        while (is_going(p) && *p->rest.data != '|' && *p->rest.data != ')')
            at = take_repeat(p, at, depth);
        rq_grammar_join(p->grammar, at, end);
        p->branched |= !depth && rq_string_starts(p->rest, rq_string_of("|"));
    } while (is_going(p) && take(p, "|"));
    return end;
}

static rq_place any_text(rq_grammar *grammar, rq_place next)
{
    const rq_place loop = rq_grammar_junction(grammar);
    rq_grammar_join(grammar, loop, next);
    rq_grammar_join(grammar, loop, rq_grammar_byte(grammar, 0, RQ_LAST_CODE_POINT, loop));
    return loop;
}

/* Where a match must lie in a string. */
typedef enum { ANYWHERE, AT_START, WHOLE } match_extent;

/* The strings that have a match of what comes next. */
static rq_language take_language(parser *p, match_extent extent)
{
    rq_grammar grammar = {0};
    p->grammar = &grammar;
    p->branched = false;
    const rq_place start = rq_grammar_junction(&grammar);
    const rq_place end = take_alternatives(p, start, 0);
    rq_grammar_join(&grammar, end, extent == WHOLE ? RQ_RETURN : any_text(&grammar, RQ_RETURN));
    const rq_place rule = extent == ANYWHERE ? any_text(&grammar, start) : start;
    rq_language language = rq_language_of(&grammar, p->refused ? RQ_NEVER : rule);
    language.work += p->work + rq_grammar_size(&grammar);
    rq_grammar_free(&grammar);
    p->grammar = NULL;
    return language;
}

static bool looks_ahead(rq_string text)
{
    return rq_string_take(&text, "(?=") || rq_string_take(&text, "(?!");
}

static bool read_pattern(rq_language *out, rq_string pattern, bool whole)
{
    parser p = {.rest = pattern};
    const bool anchored = rq_string_take(&pattern, "^") || whole;
    if (!anchored || !looks_ahead(pattern)) {
        *out = take_language(&p, whole ? WHOLE : ANYWHERE);
        return out->full || (!p.refused && !p.rest.size);
    }
    *out = rq_language_any(0);
    p.rest = pattern;
    for (bool last = false; !last && !out->full && !p.refused;) {
        last = !looks_ahead(p.rest);
        const bool inside = !take(&p, "(?!");
        if (inside)
            take(&p, "(?=");
        rq_language part = take_language(&p, last && whole ? WHOLE : AT_START);
        out->work += part.work;
        rq_language_narrow(out, &part, inside);
        rq_language_free(&part);
        p.refused |= last ? p.branched : !take(&p, ")");
    }
    return out->full || (!p.refused && !p.rest.size);
}

bool rq_pattern_read(rq_language *out, rq_string pattern)
{
    return read_pattern(out, pattern, false);
}

bool rq_pattern_read_whole(rq_language *out, rq_string pattern)
{
    return read_pattern(out, pattern, true);
}
