#include "text/dsml.h"

#include "text/json_text.h"
#include "text/literals.h"

enum {
    STRAY_LIMIT = 256, /* bytes in a row, in a call but in no parameter, before it is given up */
    VALUE_DEPTH = 64,  /* of JSON in a parameter */
    LEADING_FEEDS = 2, /* line feeds that belong to the calls after them */
};

typedef enum { CALLS, CALLS_END, INVOKE, INVOKE_END, STRING, JSON, VALUE_END } tag_kind;

/* '~' is any white space, and '*' a name. DeepSeek-V3.2 called the wrapper function_calls. */
static const struct {
    tag_kind kind;
    const char *pattern;
} TAGS[] = {
    {CALLS, "<" RQ_MARK "~tool_calls~>"},
    {CALLS, "<" RQ_MARK "~function_calls~>"},
    {CALLS_END, "</" RQ_MARK "~tool_calls~>"},
    {CALLS_END, "</" RQ_MARK "~function_calls~>"},
    {INVOKE, "<" RQ_MARK "~invoke~name=\"*\"~>"},
    {INVOKE_END, "</" RQ_MARK "~invoke~>"},
    {STRING, "<" RQ_MARK "~parameter~name=\"*\"~string=\"true\"~>"},
    {JSON, "<" RQ_MARK "~parameter~name=\"*\"~string=\"false\"~>"},
    {JSON, "<" RQ_MARK "~parameter~name=\"*\"~>"},
    {VALUE_END, "</" RQ_MARK "~parameter~>"},
};

typedef enum { MISMATCH, MAY_MATCH, MATCHES } match;

static bool is_space(char byte)
{
    return byte && strchr(RQ_JSON_SPACE, byte);
}

static match match_tag(rq_string *name, const char *pattern, rq_string text)
{
    size_t at = 0;
    for (; *pattern && at < text.size; pattern++) {
        const size_t start = at;
        if (*pattern == '~') {
            while (at < text.size && is_space(text.data[at]))
                at++;
        } else if (*pattern == '*') {
            while (at < text.size && !strchr("\"\n" RQ_MARK, text.data[at]))
                at++;
            *name = (rq_string){text.data + start, at - start};
        } else if (text.data[at++] != *pattern) {
            return MISMATCH;
        }
    }
    return *pattern ? MAY_MATCH : MATCHES;
}

static bool in_call(const rq_dsml *dsml)
{
    return dsml->place == RQ_DSML_INVOKE || dsml->place == RQ_DSML_VALUE;
}

static bool expects(const rq_dsml *dsml, tag_kind kind)
{
    switch (dsml->place) {
    case RQ_DSML_VALUE:
        return kind == VALUE_END;
    case RQ_DSML_INVOKE:
        return kind != VALUE_END;
    case RQ_DSML_HEAD:
        return kind == STRING || kind == JSON || kind == INVOKE_END;
    default:
        return kind == CALLS || kind == INVOKE || (kind == CALLS_END && dsml->calls);
    }
}

static bool is_declared(const rq_dsml *dsml, rq_string name)
{
    for (size_t i = 0; i < dsml->tool_count; i++)
        if (!rq_string_compare(dsml->tools[i].name, name))
            return true;
    return false;
}

static rq_string spelled(const char *byte)
{
    return *byte == *RQ_MARK ? rq_string_of(RQ_DSML) : (rq_string){byte, 1};
}

static void emit_prose(const rq_dsml *dsml, rq_string text)
{
    for (size_t i = 0; i < text.size; i++) {
        const rq_string shown = spelled(text.data + i);
        dsml->sink(dsml->user, dsml->in_reasoning ? RQ_PART_REASONING : RQ_PART_CONTENT, shown.data,
                   shown.size);
    }
}

static void emit_call(const rq_dsml *dsml, rq_part part, rq_string text)
{
    if (!dsml->in_reasoning)
        dsml->sink(dsml->user, part, text.data, text.size);
}

static void emit_arguments(const rq_dsml *dsml, const char *text)
{
    emit_call(dsml, RQ_PART_ARGUMENTS, rq_string_of(text));
}

/* Passes `value` on as it stands, and empties it. */
static void emit_value(rq_dsml *dsml)
{
    emit_call(dsml, RQ_PART_ARGUMENTS, rq_string_in(&dsml->value));
    rq_buffer_truncate(&dsml->value, 0);
}

/* What was held is prose after all. */
static void release(rq_dsml *dsml)
{
    emit_prose(dsml, rq_string_in(&dsml->held));
    rq_buffer_truncate(&dsml->held, 0);
    rq_buffer_truncate(&dsml->value, 0);
    dsml->place = RQ_DSML_PROSE;
    if (dsml->in_reasoning)
        dsml->calls = 0;
}

static void hold(rq_dsml *dsml, rq_string text)
{
    if (dsml->in_reasoning || !in_call(dsml))
        rq_buffer_append(&dsml->held, text.data, text.size);
}

static void give_up_call(rq_dsml *dsml)
{
    if (dsml->in_reasoning)
        release(dsml);
    else
        dsml->place = RQ_DSML_BROKEN;
}

/* The tool's name is in `value`. */
static void begin_call(rq_dsml *dsml)
{
    emit_call(dsml, RQ_PART_CALL, rq_string_in(&dsml->value));
    emit_arguments(dsml, "{");
    rq_buffer_truncate(&dsml->value, 0);
    if (!dsml->in_reasoning)
        rq_buffer_truncate(&dsml->held, 0);
    dsml->place = RQ_DSML_INVOKE;
    dsml->parameters = 0;
}

static void open_invoke(rq_dsml *dsml, rq_string name)
{
    const bool wrapped = dsml->place == RQ_DSML_BETWEEN;
    rq_buffer_append(&dsml->value, name.data, name.size);
    if (wrapped && name.size)
        begin_call(dsml);
    else if (is_declared(dsml, name))
        dsml->place = RQ_DSML_HEAD;
    else
        release(dsml);
}

static void open_value(rq_dsml *dsml, rq_string key, bool string)
{
    rq_buffer_puts(&dsml->value, dsml->parameters++ ? ", " : "");
    rq_json_quote(&dsml->value, key);
    rq_buffer_puts(&dsml->value, string ? ": \"" : ": ");
    emit_value(dsml);
    dsml->string_value = string;
    dsml->place = RQ_DSML_VALUE;
}

/* A value that claims to be JSON and is not goes out as a string, so that arguments always parse.
 */
static void close_value(rq_dsml *dsml)
{
    if (dsml->string_value) {
        rq_buffer_puts(&dsml->value, "\"");
    } else if (!rq_json_is_strict(rq_string_in(&dsml->value), VALUE_DEPTH)) {
        rq_buffer quoted = {.failed = dsml->value.failed};
        rq_json_quote(&quoted, rq_string_in(&dsml->value));
        rq_buffer_free(&dsml->value);
        dsml->value = quoted;
    }
    emit_value(dsml);
    dsml->place = RQ_DSML_INVOKE;
}

static void take_tag(rq_dsml *dsml, tag_kind kind, rq_string name)
{
    dsml->stray_bytes = 0;
    if (dsml->place == RQ_DSML_HEAD)
        begin_call(dsml);
    if (kind == STRING || kind == JSON) {
        open_value(dsml, name, kind == STRING);
    } else if (kind == VALUE_END) {
        close_value(dsml);
    } else if (kind == INVOKE_END) {
        emit_arguments(dsml, "}");
        emit_call(dsml, RQ_PART_CALL_END, rq_string_of(""));
        dsml->calls++;
        dsml->place = RQ_DSML_BETWEEN;
    } else if (dsml->place == RQ_DSML_INVOKE) {
        give_up_call(dsml);
    } else if (kind == INVOKE) {
        open_invoke(dsml, name);
    } else {
        dsml->place = kind == CALLS_END && !dsml->in_reasoning ? RQ_DSML_CLOSED : RQ_DSML_BETWEEN;
    }
}

/* A byte that is part of no tag. */
static void take_text(rq_dsml *dsml, char byte)
{
    const rq_string text = {&byte, 1};
    if (dsml->place == RQ_DSML_PROSE && byte == '\n' && dsml->held.size == LEADING_FEEDS) {
        emit_prose(dsml, text);
        return;
    }
    hold(dsml, text);
    if (dsml->place == RQ_DSML_VALUE && dsml->string_value) {
        rq_json_escape(&dsml->value, spelled(&byte));
        emit_value(dsml);
    } else if (dsml->place == RQ_DSML_VALUE) {
        rq_buffer_append(&dsml->value, spelled(&byte).data, spelled(&byte).size);
    } else if (dsml->place == RQ_DSML_INVOKE) {
        if (++dsml->stray_bytes > STRAY_LIMIT)
            give_up_call(dsml);
    } else if (dsml->place == RQ_DSML_PROSE ? byte != '\n' : !is_space(byte)) {
        release(dsml);
    }
}

static void take_byte(rq_dsml *dsml, char byte)
{
    if (dsml->place >= RQ_DSML_CLOSED)
        return;
    if (!dsml->tag_size && byte != '<') {
        take_text(dsml, byte);
        return;
    }
    dsml->tag[dsml->tag_size++] = byte;
    const rq_string tag = {dsml->tag, dsml->tag_size};
    for (size_t i = 0; i < RQ_COUNT(TAGS); i++) {
        rq_string name = {"", 0};
        const match found =
            expects(dsml, TAGS[i].kind) ? match_tag(&name, TAGS[i].pattern, tag) : MISMATCH;
        if (found == MATCHES) {
            dsml->tag_size = 0;
            hold(dsml, tag);
            take_tag(dsml, TAGS[i].kind, name);
            return;
        }
        if (found == MAY_MATCH && tag.size < sizeof dsml->tag)
            return;
    }
    /* No tag starts at the '<'. One may start later, or here now that the place has changed. */
    char bytes[sizeof dsml->tag];
    memcpy(bytes, tag.data, tag.size);
    dsml->tag_size = 0;
    const bool retry = dsml->place == RQ_DSML_HEAD;
    if (retry)
        release(dsml);
    else
        take_text(dsml, '<');
    rq_dsml_feed(dsml, rq_string_after((rq_string){bytes, tag.size}, !retry));
}

void rq_dsml_feed(rq_dsml *dsml, rq_string text)
{
    if (!dsml->tool_count)
        emit_prose(dsml, text);
    for (size_t i = 0; dsml->tool_count && i < text.size; i++)
        take_byte(dsml, text.data[i]);
}

static void hold_tag(rq_dsml *dsml)
{
    rq_buffer_append(&dsml->held, dsml->tag, dsml->tag_size);
    dsml->tag_size = 0;
}

void rq_dsml_end_reasoning(rq_dsml *dsml)
{
    hold_tag(dsml);
    release(dsml);
    dsml->in_reasoning = false;
}

/* The calls that ended the reasoning were meant: reads them again, as calls. */
static void replay_as_calls(rq_dsml *dsml)
{
    hold_tag(dsml);
    rq_buffer markup = dsml->held;
    dsml->held = (rq_buffer){.failed = markup.failed};
    rq_dsml_end_reasoning(dsml);
    rq_dsml_feed(dsml, rq_string_in(&markup));
    rq_buffer_free(&markup);
}

rq_reply_state rq_dsml_finish(rq_dsml *dsml, bool by_eos)
{
    if (dsml->in_reasoning && by_eos && dsml->calls)
        replay_as_calls(dsml);
    else if (dsml->in_reasoning)
        rq_dsml_end_reasoning(dsml);
    if (dsml->place == RQ_DSML_CLOSED)
        return RQ_REPLY_CALLS;

    const bool between = dsml->place == RQ_DSML_BETWEEN;
    const bool opening =
        rq_string_starts((rq_string){dsml->tag, dsml->tag_size}, rq_string_of("<" RQ_MARK));
    if (dsml->place >= RQ_DSML_HEAD || (opening && (between || !by_eos)))
        return RQ_REPLY_OPEN;
    if (!between || (by_eos && !dsml->calls)) {
        hold_tag(dsml);
        release(dsml);
    }
    return !by_eos ? RQ_REPLY_OPEN : dsml->calls ? RQ_REPLY_CALLS : RQ_REPLY_ENDED;
}

void rq_dsml_free(rq_dsml *dsml)
{
    rq_buffer_free(&dsml->held);
    rq_buffer_free(&dsml->value);
}
