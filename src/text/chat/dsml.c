#include "text/chat/dsml.h"

#include "base/os.h"
#include "format/chat_literals.h"
#include "text/json_text.h"

enum {
    BLANK_LIMIT = 256, /* bytes in a row, in a call but in no parameter, before it is given up */
    LEADING_FEEDS = 2, /* line feeds that belong to the calls after them */
    INVOKES = RQ_TAG_INVOKE | RQ_TAG_EMPTY_INVOKE,
    BROKEN = RQ_TAG_BROKEN | RQ_TAG_BROKEN_END,
    UNMARKED = RQ_TAG_UNMARKED | RQ_TAG_UNMARKED_END,
    ENDS = RQ_TAG_INVOKE_END | RQ_TAG_PARAMETER_END | RQ_TAG_BROKEN_END | RQ_TAG_UNMARKED_END,
};

static bool in_call(const rq_dsml *dsml)
{
    return dsml->place >= RQ_DSML_INVOKE && dsml->place <= RQ_DSML_OBJECT;
}

static bool between_calls(const rq_dsml *dsml)
{
    return dsml->place == RQ_DSML_BETWEEN || dsml->place == RQ_DSML_DAMAGED;
}

/* Only where no call has been made or tried, and so none would seem to be all there was. */
static bool may_drop_parameters(const rq_dsml *dsml)
{
    return dsml->format->drops_stray_parameters && dsml->place == RQ_DSML_BETWEEN && !dsml->calls &&
           !dsml->in_reasoning;
}

/* The tags that mean something here. Another that has the mark reads as a broken one. */
static unsigned expected(const rq_dsml *dsml)
{
    switch (dsml->place) {
    case RQ_DSML_PROSE:
    case RQ_DSML_DEBRIS:
        return RQ_TAG_CALLS | INVOKES | BROKEN | RQ_TAG_UNMARKED |
               (dsml->calls ? RQ_TAG_CALLS_END : 0);
    case RQ_DSML_BETWEEN:
    case RQ_DSML_DAMAGED:
        return RQ_TAG_CALLS | INVOKES | BROKEN | UNMARKED | (dsml->calls ? RQ_TAG_CALLS_END : 0) |
               (may_drop_parameters(dsml) ? RQ_TAG_PARAMETER : 0);
    case RQ_DSML_HEAD:
        return ~(unsigned)RQ_TAG_UNMARKED_END;
    case RQ_DSML_VALUE:
        return RQ_TAG_PARAMETER | RQ_TAG_PARAMETER_END | RQ_TAG_CALLS_END | BROKEN;
    case RQ_DSML_OBJECT:
        return ~(unsigned)UNMARKED;
    default:
        return ~0U;
    }
}

static const rq_tool *find_tool(const rq_dsml *dsml, rq_string name)
{
    for (size_t i = 0; i < dsml->tool_count; i++)
        if (!rq_string_compare(dsml->tools[i].name, name))
            return &dsml->tools[i];
    return NULL;
}

static rq_string spelled(const char *byte)
{
    return *byte == *RQ_MARK ? rq_string_of(RQ_DSML) : (rq_string){byte, 1};
}

static void emit_prose(rq_dsml *dsml, rq_string text)
{
    for (size_t i = 0; i < text.size; i++) {
        const rq_string shown = spelled(text.data + i);
        dsml->sink(dsml->user, dsml->in_reasoning ? RQ_PART_REASONING : RQ_PART_CONTENT, shown.data,
                   shown.size);
        dsml->in_sentence =
            text.data[i] != '\n' && (dsml->in_sentence || !rq_json_is_space(text.data[i]));
    }
}

static void emit_call(const rq_dsml *dsml, rq_part part, rq_string text)
{
    if (!dsml->in_reasoning)
        dsml->sink(dsml->user, part, text.data, text.size);
}

static void emit_arguments(rq_dsml *dsml)
{
    if (dsml->arguments.json.size)
        emit_call(dsml, RQ_PART_ARGUMENTS, rq_string_in(&dsml->arguments.json));
    rq_buffer_truncate(&dsml->arguments.json, 0);
}

static void hold(rq_dsml *dsml, rq_string text)
{
    if (dsml->in_reasoning || !in_call(dsml))
        rq_buffer_append(&dsml->held, text.data, text.size);
}

/* What was held is prose after all. */
static void release(rq_dsml *dsml)
{
    emit_prose(dsml, rq_string_in(&dsml->held));
    rq_buffer_truncate(&dsml->held, 0);
    dsml->place = RQ_DSML_PROSE;
    if (dsml->in_reasoning)
        dsml->calls = 0;
}

/* Debris that shares a line with prose is part of the sentence. */
static void release_sentence(rq_dsml *dsml)
{
    rq_buffer *held = &dsml->held;
    if (dsml->place != RQ_DSML_DEBRIS || !dsml->in_sentence || !held->size)
        return;
    const size_t size = strcspn(held->data, "\n");
    if (!size)
        return;
    emit_prose(dsml, (rq_string){held->data, size});
    memmove(held->data, held->data + size, held->size - size);
    rq_buffer_truncate(held, held->size - size);
}

static void give_up(rq_dsml *dsml)
{
    if (dsml->in_reasoning)
        release(dsml);
    else
        dsml->place = RQ_DSML_BROKEN;
}

static void go_on_if(rq_dsml *dsml, bool sound, rq_dsml_place place)
{
    emit_arguments(dsml);
    dsml->place = place;
    if (!sound)
        give_up(dsml);
}

static void begin_call(rq_dsml *dsml, rq_string name, const rq_tool *tool)
{
    emit_call(dsml, RQ_PART_CALL, name);
    rq_arguments_begin(&dsml->arguments, tool);
    if (!dsml->in_reasoning)
        rq_buffer_truncate(&dsml->held, 0);
    go_on_if(dsml, true, RQ_DSML_INVOKE);
}

static void confirm_head(rq_dsml *dsml)
{
    if (dsml->place == RQ_DSML_HEAD)
        begin_call(dsml, dsml->tool->name, dsml->tool);
}

static void end_call(rq_dsml *dsml)
{
    rq_arguments_end(&dsml->arguments);
    go_on_if(dsml, true, RQ_DSML_BETWEEN);
    emit_call(dsml, RQ_PART_CALL_END, rq_string_of(""));
    dsml->calls++;
}

static void add_to_value(rq_dsml *dsml, rq_string text)
{
    for (size_t i = 0; i < text.size; i++)
        rq_arguments_add(&dsml->arguments, spelled(text.data + i));
    emit_arguments(dsml);
}

static bool names_a_parameter(const rq_tag *tag)
{
    return tag->kind == RQ_TAG_PARAMETER_END ||
           (tag->word.size && (*tag->word.data == 'p' || *tag->word.data == 'P'));
}

static void open_value(rq_dsml *dsml, const rq_tag *tag)
{
    dsml->self_closed = false;
    go_on_if(dsml, rq_arguments_open_value(&dsml->arguments, tag->name, tag->word), RQ_DSML_VALUE);
}

/* A value ends at a closing tag that has the mark, or at the tool's next parameter. Without either,
 * nothing tells its end from a misspelt tag, nor the next call from a quoted one. A nameless
 * closing tag that starts a line may be the call's. */
static void take_tag_in_value(rq_dsml *dsml, const rq_tag *tag)
{
    const rq_buffer *value = &dsml->arguments.value;
    const bool starts_line = value->size && value->data[value->size - 1] == '\n';
    if (tag->kind == RQ_TAG_CALLS_END || rq_string_is(tag->text, RQ_MARK))
        add_to_value(dsml, tag->text);
    else if (tag->kind & ENDS && (names_a_parameter(tag) || (!tag->word.size && !starts_line)))
        go_on_if(dsml, rq_arguments_close_value(&dsml->arguments), RQ_DSML_INVOKE);
    else if (tag->kind == RQ_TAG_PARAMETER &&
             rq_arguments_close_before(&dsml->arguments, tag->name))
        open_value(dsml, tag);
    else
        give_up(dsml);
}

static void open_invoke(rq_dsml *dsml, const rq_tag *tag)
{
    dsml->tool = find_tool(dsml, tag->name);
    dsml->shows_call |= !dsml->tool && !between_calls(dsml) && !dsml->in_sentence;
    dsml->self_closed = tag->kind == RQ_TAG_EMPTY_INVOKE;
    if (between_calls(dsml) && tag->name.size)
        begin_call(dsml, tag->name, dsml->tool);
    else if (between_calls(dsml))
        give_up(dsml);
    else if (dsml->tool)
        dsml->place = RQ_DSML_HEAD;
    else
        release(dsml);
}

static void take_tag_outside(rq_dsml *dsml, const rq_tag *tag)
{
    if (tag->kind & INVOKES)
        open_invoke(dsml, tag);
    else if (tag->kind == RQ_TAG_PARAMETER && may_drop_parameters(dsml))
        dsml->place = RQ_DSML_STRAY;
    else if (tag->kind == RQ_TAG_CALLS_END && dsml->place == RQ_DSML_DAMAGED)
        give_up(dsml);
    else if (tag->kind == RQ_TAG_CALLS_END && !dsml->in_reasoning)
        dsml->place = RQ_DSML_CLOSED;
    else if (tag->kind & (RQ_TAG_CALLS | RQ_TAG_CALLS_END))
        dsml->place = RQ_DSML_BETWEEN;
    else if (!between_calls(dsml))
        dsml->place = RQ_DSML_DEBRIS;
    else if (!(tag->kind & ENDS))
        dsml->place = RQ_DSML_DAMAGED;
}

static void take_tag_in_call(rq_dsml *dsml, const rq_tag *tag)
{
    if (tag->kind == RQ_TAG_PARAMETER && dsml->place == RQ_DSML_INVOKE) {
        open_value(dsml, tag);
    } else if (tag->kind == RQ_TAG_INVOKE_END) {
        end_call(dsml);
    } else if (tag->kind & (INVOKES | RQ_TAG_CALLS_END) ||
               (tag->kind == RQ_TAG_CALLS && dsml->self_closed)) {
        end_call(dsml);
        take_tag_outside(dsml, tag);
    } else if (!(tag->kind & ENDS)) {
        give_up(dsml);
    } else if (!names_a_parameter(tag)) {
        dsml->place = RQ_DSML_CLOSING;
    }
}

static void take_tag(rq_dsml *dsml, const rq_tag *tag)
{
    if (dsml->place == RQ_DSML_STRAY) {
        if (tag->kind & INVOKES) /* a call was meant, and is not passed on */
            give_up(dsml);
        return;
    }
    if (!(tag->kind & INVOKES))
        release_sentence(dsml);
    hold(dsml, tag->text);
    dsml->blanks = 0;
    confirm_head(dsml);
    if (dsml->place == RQ_DSML_OBJECT) {
        go_on_if(dsml, rq_arguments_close_object(&dsml->arguments), RQ_DSML_INVOKE);
        if (!in_call(dsml))
            return;
    }
    if (dsml->place == RQ_DSML_VALUE)
        take_tag_in_value(dsml, tag);
    else if (in_call(dsml))
        take_tag_in_call(dsml, tag);
    else
        take_tag_outside(dsml, tag);
}

/* Text among the parameters may be an argument, so it is never skipped. */
static void take_text_in_call(rq_dsml *dsml, char byte)
{
    if (dsml->place == RQ_DSML_INVOKE && byte == '{') {
        dsml->self_closed = false;
        go_on_if(dsml, rq_arguments_open_object(&dsml->arguments), RQ_DSML_OBJECT);
    }
    if (dsml->place == RQ_DSML_VALUE || dsml->place == RQ_DSML_OBJECT)
        add_to_value(dsml, (rq_string){&byte, 1});
    else if (in_call(dsml) && (!rq_json_is_space(byte) || ++dsml->blanks > BLANK_LIMIT))
        give_up(dsml);
}

/* A byte that is part of no tag. */
static void take_text(rq_dsml *dsml, char byte)
{
    const rq_string text = {&byte, 1};
    const bool blank = rq_json_is_space(byte);
    if (dsml->place == RQ_DSML_STRAY)
        return;
    if (dsml->place == RQ_DSML_PROSE && byte == '\n' && dsml->held.size == LEADING_FEEDS) {
        emit_prose(dsml, text);
        return;
    }
    if (dsml->self_closed && byte == '\n')
        confirm_head(dsml);
    if (dsml->self_closed && in_call(dsml) && !blank && byte != '<' && byte != '{')
        end_call(dsml);
    hold(dsml, text);
    if (in_call(dsml))
        take_text_in_call(dsml, byte);
    else if (dsml->place == RQ_DSML_DAMAGED && !blank)
        give_up(dsml);
    else if (dsml->place == RQ_DSML_PROSE ? byte != '\n' : !blank)
        release(dsml);
}

static void take_byte(rq_dsml *dsml, char byte)
{
    if (dsml->place >= RQ_DSML_CLOSED)
        return;
    if (!dsml->tag_size && byte != '<' && byte != *RQ_MARK) {
        take_text(dsml, byte);
        return;
    }
    dsml->tag[dsml->tag_size++] = byte;
    char bytes[sizeof dsml->tag];
    const rq_string text = {memcpy(bytes, dsml->tag, dsml->tag_size), dsml->tag_size};
    rq_tag tag;
    const rq_tag_match found = rq_tag_read(&tag, text, expected(dsml), dsml->format);
    if (found == RQ_MAYBE_TAG && text.size < sizeof dsml->tag)
        return;
    dsml->tag_size = 0;
    if (found == RQ_WHOLE_TAG)
        take_tag(dsml, &tag);
    else if (*bytes == *RQ_MARK) /* with a word of no end */
        take_tag(dsml, &(rq_tag){.kind = RQ_TAG_BROKEN, .text = {bytes, 1}});
    else
        take_text(dsml, *bytes);
    rq_dsml_feed(dsml, rq_string_after(text, found == RQ_WHOLE_TAG ? tag.text.size : 1));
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
    dsml->in_reasoning = dsml->in_sentence = dsml->shows_call = false;
}

/* A call that closed itself is whole once it is plain that no parameter follows. */
static void settle(rq_dsml *dsml, bool by_eos)
{
    const bool opening = dsml->tag_size && (dsml->tag_size == 1 || dsml->tag[1] != '/');
    if (!dsml->self_closed || opening)
        return;
    if (by_eos)
        confirm_head(dsml);
    if (in_call(dsml))
        end_call(dsml);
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
    settle(dsml, true);
}

/* Drops the last lines held, if they have closing tags and nothing else. */
static void drop_closing_lines(rq_dsml *dsml)
{
    for (size_t end = dsml->held.size; end;) {
        const char *feed = rq_find_last(dsml->held.data, '\n', end);
        const size_t start = feed ? (size_t)(feed - dsml->held.data) : 0;
        const rq_string line = rq_json_trimmed((rq_string){dsml->held.data + start, end - start});
        const bool closing = rq_string_starts(line, rq_string_of("</" RQ_MARK));
        if (line.size && (!closing || (!feed && dsml->in_sentence)))
            return;
        if (closing)
            rq_buffer_truncate(&dsml->held, start);
        end = start;
    }
}

rq_reply_state rq_dsml_finish(rq_dsml *dsml, bool by_eos)
{
    settle(dsml, by_eos);
    if (dsml->in_reasoning && by_eos && dsml->calls)
        replay_as_calls(dsml);
    else if (dsml->in_reasoning)
        rq_dsml_end_reasoning(dsml);
    if (dsml->place == RQ_DSML_CLOSED)
        return RQ_REPLY_CALLS;
    if (dsml->place == RQ_DSML_STRAY && by_eos)
        return RQ_REPLY_ENDED;

    const bool between = dsml->place == RQ_DSML_BETWEEN;
    const bool opening =
        rq_string_starts((rq_string){dsml->tag, dsml->tag_size}, rq_string_of("<" RQ_MARK));
    if (dsml->place >= RQ_DSML_DAMAGED || (opening && (between || !by_eos)))
        return RQ_REPLY_OPEN;
    if (!between || (by_eos && !dsml->calls)) {
        hold_tag(dsml);
        if (!between && !dsml->shows_call)
            drop_closing_lines(dsml);
        release(dsml);
    }
    return !by_eos ? RQ_REPLY_OPEN : dsml->calls ? RQ_REPLY_CALLS : RQ_REPLY_ENDED;
}

void rq_dsml_free(rq_dsml *dsml)
{
    rq_buffer_free(&dsml->held);
    rq_arguments_free(&dsml->arguments);
}
