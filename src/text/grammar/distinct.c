#include "text/grammar/distinct.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/utf8.h"
#include "text/json_text.h"

enum {
    MAX_LEVELS = 32,      /* of JSON within the outermost bracket that is followed */
    MAX_RECENT = 32,      /* items that a trial can end */
    MAX_WORD = 400,       /* bytes of a number */
    MAX_SEARCH = 1 << 18, /* bytes tried, for one mask, in looking for ways on */
    MAX_SEARCH_DEPTH = 128,
};

/* Values are compared by hashes of what they mean: 1 equals 1.0, and the order of members does not
 * count. Two that collide would be taken as equal, which bars one and breaks nothing. */
typedef struct {
    uint64_t id;       /* tells its items from those of other brackets */
    uint64_t contents; /* of its items or members so far */
    uint64_t name;     /* of the member being written */
    uint64_t spelling; /* the bytes of the item being written, less white space */
    bool object, in_value, distinct;
    bool echoes; /* an earlier item starts with that spelling */
} level;

typedef enum { NOWHERE, IN_WORD, IN_STRING, IN_ESCAPE, IN_CODE } scalar_place;

/* Where the text has come to. It is copied to try a token. */
typedef struct {
    rq_state state;
    scalar_place place;
    uint64_t brackets, string;
    int32_t code, high_half;
    size_t size; /* of `word`, or of `code` in digits */
    size_t depth, recent_count;
    char word[MAX_WORD + 1];
    uint64_t recent[MAX_RECENT]; /* not yet in `seen` */
    level levels[MAX_LEVELS];
} cursor;

struct rq_distinct {
    const rq_lexicon *lexicon;
    rq_automaton *automaton;
    rq_buffer risky; /* int32_t: the tokens that could open a bracket and reach a second item */
    rq_intern seen;  /* hashes of whole items, and of every start of their spellings */
    cursor at;
    size_t searched;
};

static uint64_t combined(uint64_t a, uint64_t b)
{
    return rq_mix64(rq_mix64(a) ^ b);
}

static bool is_seen(const rq_distinct *d, uint64_t hash)
{
    return rq_intern_has(&d->seen, (int32_t[]){(int32_t)hash, (int32_t)(hash >> 32)}, 2);
}

static bool note(rq_distinct *d, uint64_t hash)
{
    return rq_intern_number(&d->seen, (int32_t[]){(int32_t)hash, (int32_t)(hash >> 32)}, 2) >= 0;
}

static void copy(cursor *to, const cursor *from)
{
    memcpy(to, from, offsetof(cursor, levels) + from->depth * sizeof(level));
}

/* Returns false if the value is a repeat. */
static bool end_value(const rq_distinct *d, cursor *at, uint64_t value)
{
    level *in = &at->levels[at->depth - 1];
    at->place = NOWHERE;
    if (in->object && in->in_value) {
        in->contents += combined(in->name, value);
        return true;
    }
    in->name = value;
    in->contents = in->object ? in->contents : combined(in->contents, value);
    if (!in->distinct)
        return true;
    const uint64_t item = combined(~in->id, value);
    for (size_t i = 0; i < at->recent_count; i++)
        if (at->recent[i] == item)
            return false;
    if (at->recent_count == MAX_RECENT || is_seen(d, item))
        return false;
    at->recent[at->recent_count++] = item;
    return true;
}

/* An integer is exact, and a number with a point or an exponent is a double. */
static uint64_t hash_of_word(const char *word)
{
    json_object *number = isalpha((uint8_t)*word) ? NULL : json_tokener_parse(word);
    if (!number)
        return (uint64_t)*word;
    const double value = json_object_get_double(number);
    const bool exact = json_object_is_type(number, json_type_int);
    const bool whole = value == floor(value) && fabs(value) < 0x1p63;
    uint64_t bits =
        exact ? (uint64_t)json_object_get_int64(number) : (uint64_t)(int64_t)(whole ? value : 0);
    json_object_put(number);
    if (!whole) {
        const double large = exact ? strtod(word, NULL) : value;
        memcpy(&bits, &large, sizeof bits);
    }
    return combined(whole, bits);
}

static void add_code(cursor *at)
{
    const bool high = at->code >= 0xD800 && at->code < 0xDC00;
    const int32_t code =
        at->high_half ? 0x10000 + ((at->high_half & 0x3FF) << 10 | (at->code & 0x3FF)) : at->code;
    uint8_t bytes[RQ_UTF8_MAX];
    for (size_t i = 0, size = high ? 0 : rq_utf8_write(bytes, code); i < size; i++)
        at->string = combined(at->string, bytes[i]);
    at->high_half = high ? at->code : 0;
    at->place = IN_STRING;
}

static bool step_in_string(const rq_distinct *d, cursor *at, uint8_t byte)
{
    static const char LETTERS[] = "bfnrt", MEANINGS[] = "\b\f\n\r\t";
    if (at->place == IN_CODE) {
        at->code = 16 * at->code + (isdigit(byte) ? byte - '0' : tolower(byte) - 'a' + 10);
        if (++at->size == 4)
            add_code(at);
    } else if (at->place == IN_ESCAPE) {
        const char *letter = strchr(LETTERS, byte);
        at->code = byte == 'u' ? 0 : letter ? MEANINGS[letter - LETTERS] : byte;
        at->size = 0;
        at->place = IN_CODE;
        if (byte != 'u')
            add_code(at);
    } else if (byte == '"') {
        return end_value(d, at, at->string);
    } else if (byte == '\\') {
        at->place = IN_ESCAPE;
    } else {
        at->string = combined(at->string, byte);
    }
    return true;
}

static void begin_item(level *in, bool first)
{
    in->spelling = in->id;
    in->echoes = in->distinct && !first;
    in->in_value = false;
}

/* A name written twice would make equal objects look different, so names are always distinct. */
static bool open_bracket(const rq_distinct *d, cursor *at, bool object)
{
    const bool marked = rq_automaton_is_distinct(d->automaton, at->state);
    if (at->depth == MAX_LEVELS || (!at->depth && !marked))
        return !at->depth;
    level *in = &at->levels[at->depth++];
    *in = (level){.id = rq_mix64(++at->brackets), .object = object, .distinct = marked || object};
    begin_item(in, true);
    return true;
}

static bool step_outside_string(const rq_distinct *d, cursor *at, uint8_t byte)
{
    if (isalnum(byte) || byte == '-' || byte == '+' || byte == '.') {
        at->size = at->place == IN_WORD ? at->size : 0;
        at->place = IN_WORD;
        at->word[at->size] = (char)byte;
        return ++at->size < MAX_WORD;
    }
    if (at->place == IN_WORD) {
        at->word[at->size] = 0;
        if (!end_value(d, at, hash_of_word(at->word)))
            return false;
    }
    level *in = &at->levels[at->depth - 1];
    if (byte == '[' || byte == '{')
        return open_bracket(d, at, byte == '{');
    if (byte == ']' || byte == '}')
        return !--at->depth || end_value(d, at, combined(in->contents, byte));
    if (byte == '"') {
        at->place = IN_STRING;
        at->string = '"';
    }
    in->in_value |= byte == ':';
    if (byte == ',')
        begin_item(in, false);
    return true;
}

/* Returns false if the grammar bars the byte, or it makes a repeat. */
static bool step(const rq_distinct *d, cursor *at, uint8_t byte)
{
    at->state = rq_automaton_read(d->automaton, at->state, (rq_string){(const char *)&byte, 1});
    if (at->state == RQ_DEAD)
        return false;
    if (!at->depth)
        return (byte != '[' && byte != '{') || open_bracket(d, at, byte == '{');
    const bool in_string = at->place >= IN_STRING;
    for (size_t i = 0; (in_string || !rq_json_is_space((char)byte)) && i < at->depth; i++) {
        level *in = &at->levels[i];
        in->spelling = combined(in->spelling, byte);
        in->echoes = in->echoes && is_seen(d, in->spelling);
    }
    return in_string ? step_in_string(d, at, byte) : step_outside_string(d, at, byte);
}

static bool echoes(const cursor *at)
{
    for (size_t i = 0; i < at->depth; i++)
        if (at->levels[i].echoes)
            return true;
    return false;
}

/* Follows the earlier items until the grammar allows something else. Where the search gives up, a
 * dead end is possible, but no repeat. */
static bool has_way_on(rq_distinct *d, const cursor *from, int depth)
{
    if (!echoes(from) || depth == MAX_SEARCH_DEPTH || d->searched > MAX_SEARCH)
        return true;
    for (int byte = ' '; byte <= UINT8_MAX; byte++, d->searched++) {
        if ((byte == ' ' && from->place < IN_STRING) ||
            rq_automaton_known(d->automaton, from->state, (uint8_t)byte) == RQ_DEAD)
            continue;
        cursor at;
        copy(&at, from);
        if (step(d, &at, (uint8_t)byte) && has_way_on(d, &at, depth + 1))
            return true;
    }
    return false;
}

static void try_token(rq_distinct *d, uint32_t *mask, int32_t token, rq_string piece)
{
    cursor at;
    copy(&at, &d->at);
    bool good = true;
    for (size_t i = 0; good && i < piece.size; i++)
        good = step(d, &at, (uint8_t)piece.data[i]);
    if (!good || !has_way_on(d, &at, 0))
        mask[token / 32] &= ~(1U << token % 32);
}

/* Inside a string, a plain token is safe unless its first byte keeps to an earlier item. */
static void filter_inside(rq_distinct *d, uint32_t *mask)
{
    const rq_tokenizer *tokenizer = rq_lexicon_tokenizer(d->lexicon);
    const uint32_t *plain = rq_lexicon_plain(d->lexicon);
    const bool in_string = d->at.place == IN_STRING, all_safe = in_string && !echoes(&d->at);
    bool safe[UINT8_MAX + 1] = {false};
    for (int byte = 0; in_string && !all_safe && byte <= UINT8_MAX; byte++) {
        cursor at;
        copy(&at, &d->at);
        safe[byte] = step(d, &at, (uint8_t)byte) && !echoes(&at);
    }
    for (size_t word = 0; word < rq_lexicon_mask_words(d->lexicon); word++) {
        for (uint32_t left = mask[word] & ~(all_safe ? plain[word] : 0); left; left &= left - 1) {
            const int bit = __builtin_ctz(left);
            const int32_t token = (int32_t)word * 32 + bit;
            const rq_string piece = rq_tokenizer_piece(tokenizer, token);
            if (!(plain[word] >> bit & 1) || !safe[(uint8_t)*piece.data])
                try_token(d, mask, token, piece);
        }
    }
}

void rq_distinct_filter(rq_distinct *d, uint32_t *mask, rq_state state)
{
    d->at.state = state;
    d->searched = 0;
    if (d->at.depth) {
        filter_inside(d, mask);
        return;
    }
    for (size_t i = 0; i < d->risky.size / sizeof(int32_t); i++) {
        const int32_t token = ((int32_t *)d->risky.data)[i];
        if (mask[token / 32] >> token % 32 & 1)
            try_token(d, mask, token, rq_tokenizer_piece(rq_lexicon_tokenizer(d->lexicon), token));
    }
}

rq_state rq_distinct_read(rq_distinct *d, rq_state from, rq_string bytes)
{
    cursor *at = &d->at;
    at->state = from;
    for (size_t i = 0; i < bytes.size; i++) {
        bool good = step(d, at, (uint8_t)bytes.data[i]);
        for (; good && at->recent_count; at->recent_count--)
            good = note(d, at->recent[at->recent_count - 1]);
        for (size_t in = 0; good && in < at->depth; in++)
            good = !at->levels[in].distinct || note(d, at->levels[in].spelling);
        if (!good)
            return RQ_DEAD;
        if (!at->depth)
            rq_intern_free(&d->seen);
    }
    return at->state;
}

rq_distinct *rq_distinct_open(const rq_lexicon *lexicon, rq_automaton *automaton)
{
    rq_distinct *d = calloc(1, sizeof *d);
    if (!d)
        return NULL;
    d->lexicon = lexicon;
    d->automaton = automaton;
    const rq_tokenizer *tokenizer = rq_lexicon_tokenizer(lexicon);
    for (int32_t token = 0; token < rq_tokenizer_size(tokenizer); token++) {
        const rq_string piece = rq_tokenizer_piece(tokenizer, token);
        if (piece.size && memchr(piece.data, ',', piece.size) &&
            (memchr(piece.data, '[', piece.size) || memchr(piece.data, '{', piece.size)))
            rq_buffer_append(&d->risky, &token, sizeof token);
    }
    if (!d->risky.failed)
        return d;
    rq_distinct_close(d);
    return NULL;
}

void rq_distinct_close(rq_distinct *d)
{
    if (!d)
        return;
    rq_buffer_free(&d->risky);
    rq_intern_free(&d->seen);
    free(d);
}
