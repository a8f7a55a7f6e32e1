#include "server/log/outline.h"

#include <stdarg.h>
#include <stdio.h>
#include <xxhash.h>

#include "text/json_text.h"

typedef struct {
    server_digest content;
    rq_role role;
    bool has_reasoning;
    size_t place;
} outlined_turn;

static void add_to_digest(server_digest *digest, rq_string text)
{
    if (!text.size)
        return;
    digest->hash = XXH3_64bits_withSeed(text.data, text.size, digest->hash);
    digest->size += text.size;
}

/* Empties `text`. */
static server_digest take_digest(rq_buffer *text)
{
    server_digest digest = {0};
    add_to_digest(&digest, rq_string_in(text));
    rq_buffer_truncate(text, 0);
    return digest;
}

static bool is_in_preamble(const rq_chat *chat, const rq_tool *tool)
{
    return !tool->deferred || !chat->revision->defers_tools;
}

static void outline_messages(server_outline *out, const rq_chat *chat)
{
    for (size_t i = 0; i < chat->message_count; i++) {
        const rq_message *m = &chat->messages[i];
        if (m->role == RQ_ROLE_SYSTEM && (!out->turns.size || !m->content.size)) {
            add_to_digest(&out->system, m->content);
            continue;
        }
        outlined_turn turn = {
            .role = m->role, .has_reasoning = m->reasoning.size, .place = m->place};
        add_to_digest(&turn.content, m->content);
        rq_buffer_append(&out->turns, &turn, sizeof turn);
    }
}

void server_outline_make(server_outline *out, const rq_chat *chat, const rq_prompt *prompt)
{
    *out =
        (server_outline){.is_chat = true, .thinking = chat->thinking, .preamble = prompt->preamble};
    rq_buffer text = {0};
    if (chat->thinking)
        rq_effort_write(&text, chat->revision, chat->effort);
    out->effort = take_digest(&text);
    if (chat->format != RQ_FORMAT_TEXT)
        rq_json_dump(&text, chat->schema);
    out->format = take_digest(&text);
    for (size_t i = 0; i < chat->tool_count; i++) {
        if (!is_in_preamble(chat, &chat->tools[i]))
            continue;
        rq_json_dump(&text, chat->tools[i].function);
        const server_digest digest = take_digest(&text);
        rq_buffer_append(&out->tools, &digest, sizeof digest);
    }
    rq_buffer_free(&text);
    outline_messages(out, chat);
}

void server_outline_free(server_outline *outline)
{
    rq_buffer_free(&outline->tools);
    rq_buffer_free(&outline->turns);
}

/* These two return NULL past the last. */

static const server_digest *tool_at(const server_outline *outline, size_t index)
{
    const server_digest *tools = (const server_digest *)outline->tools.data;
    return index < outline->tools.size / sizeof *tools ? tools + index : NULL;
}

static const outlined_turn *turn_at(const server_outline *outline, size_t index)
{
    const outlined_turn *turns = (const outlined_turn *)outline->turns.data;
    return index < outline->turns.size / sizeof *turns ? turns + index : NULL;
}

static size_t size_if_equal(server_digest a, server_digest b)
{
    return a.hash == b.hash ? a.size : 0;
}

size_t server_outline_shared(const server_outline *a, const server_outline *b)
{
    size_t bytes = size_if_equal(a->system, b->system) + size_if_equal(a->format, b->format);
    for (size_t i = 0; tool_at(a, i) && tool_at(b, i); i++)
        bytes += size_if_equal(*tool_at(a, i), *tool_at(b, i));
    for (size_t i = 0; turn_at(a, i) && turn_at(b, i); i++)
        bytes += size_if_equal(turn_at(a, i)->content, turn_at(b, i)->content);
    return bytes;
}

/* The first part that is named stays the `part`. */
__attribute__((format(printf, 3, 4))) static void name(server_difference *out, const char *part,
                                                       const char *format, ...)
{
    size_t used = strlen(out->words);
    snprintf(out->words + used, sizeof out->words - used, "%s", used ? " and " : "");
    used = strlen(out->words);
    va_list values;
    va_start(values, format);
    vsnprintf(out->words + used, sizeof out->words - used, format, values);
    va_end(values);
    out->part = out->part ? out->part : part;
}

static void name_thinking(server_difference *out, const server_outline *now)
{
    name(out, "thinking", "thinking (now %s)", now->thinking ? "on" : "off");
}

/* Whatever their order. */
static server_digest sum_of_tools(const server_outline *outline)
{
    server_digest sum = {0};
    for (; tool_at(outline, sum.size); sum.size++)
        sum.hash += tool_at(outline, sum.size)->hash;
    return sum;
}

static void compare_tools(server_difference *out, const server_outline *now,
                          const server_outline *then, const rq_chat *chat)
{
    if (!rq_string_compare(rq_string_in(&now->tools), rq_string_in(&then->tools)))
        return;
    const server_digest sum = sum_of_tools(now), old_sum = sum_of_tools(then);
    if (sum.hash == old_sum.hash)
        name(out, "tools", "the order of the tools");
    else if (sum.size != old_sum.size)
        name(out, "tools", "the tools (%zu, were %zu)", sum.size, old_sum.size);
    else
        name(out, "tools", "the tools");
    for (size_t i = 0, shown = 0; i < chat->tool_count && tool_at(now, shown); i++) {
        if (!is_in_preamble(chat, &chat->tools[i]))
            continue;
        const server_digest *old = tool_at(then, shown);
        if (old && old->hash == tool_at(now, shown++)->hash)
            continue;
        const rq_string tool = chat->tools[i].name;
        snprintf(out->tool, sizeof out->tool, "%.*s", (int)tool.size, tool.data);
        return;
    }
}

/* All that differ are named, since mending one would not bring the cache back. */
static void compare_preambles(server_difference *out, const server_outline *now,
                              const server_outline *then, const rq_chat *chat)
{
    if (now->thinking != then->thinking)
        name_thinking(out, now);
    else if (now->effort.hash != then->effort.hash)
        name(out, "effort", "the effort");
    if (now->system.hash != then->system.hash)
        name(out, "system", "the system text");
    compare_tools(out, now, then, chat);
    if (now->format.hash != then->format.hash)
        name(out, "format", "the response format");
}

static void name_turn(server_difference *out, const char *before, const outlined_turn *turn,
                      const char *after)
{
    static const char *const ROLES[] = {[RQ_ROLE_SYSTEM] = "system",
                                        [RQ_ROLE_USER] = "user",
                                        [RQ_ROLE_ASSISTANT] = "assistant",
                                        [RQ_ROLE_TOOL] = "tool result",
                                        [RQ_ROLE_REMINDER] = "reminder"};
    out->message = turn->place;
    if (turn->place)
        name(out, "message", "%smessage %zu (%s)%s", before, turn->place, ROLES[turn->role], after);
    else
        name(out, "message", "%sa message (%s)%s", before, ROLES[turn->role], after);
}

/* Where a position lies, by the markers before it. No client's text can become a marker. */
typedef struct {
    size_t replies; /* the assistant's turns that have begun */
    enum { BETWEEN_REPLIES, AT_OPENING, IN_REASONING, IN_CONTENT, IN_CALLS } zone;
} whereabouts;

static whereabouts locate(const int32_t *tokens, size_t position, const rq_tokenizer *tokenizer)
{
    int32_t markers[RQ_MARKER_COUNT];
    for (rq_marker marker = 0; marker < RQ_MARKER_COUNT; marker++)
        markers[marker] = rq_tokenizer_marker(tokenizer, marker);
    whereabouts at = {0};
    for (const int32_t *token = tokens; token < tokens + position; token++) {
        at.replies += *token == markers[RQ_MARKER_ASSISTANT];
        if (*token == markers[RQ_MARKER_ASSISTANT])
            at.zone = AT_OPENING;
        else if (at.zone == BETWEEN_REPLIES || *token == markers[RQ_MARKER_EOS])
            at.zone = BETWEEN_REPLIES;
        else if (*token == markers[RQ_MARKER_THINK_OPEN])
            at.zone = IN_REASONING;
        else if (*token == markers[RQ_MARKER_THINK_CLOSE])
            at.zone = IN_CONTENT;
        else if (*token == markers[RQ_MARKER_DSML])
            at.zone = IN_CALLS;
    }
    return at;
}

/* The index that follows so many of the assistant's turns; past the last if it has fewer. */
static size_t after_replies(const server_outline *outline, size_t replies)
{
    size_t index = 0;
    for (; replies && turn_at(outline, index); index++)
        replies -= turn_at(outline, index)->role == RQ_ROLE_ASSISTANT;
    return index + replies;
}

/* Neighbouring messages share tokens at their seams, so the hashes tell which of them differs. */
static void compare_between_replies(server_difference *out, const server_outline *now,
                                    const server_outline *then, size_t replies)
{
    const size_t first = after_replies(now, replies), old_first = after_replies(then, replies);
    for (size_t i = 0;; i++) {
        const outlined_turn *turn = turn_at(now, first + i), *old = turn_at(then, old_first + i);
        if (!turn || turn->role == RQ_ROLE_ASSISTANT) {
            if (first + i && turn_at(now, first + i - 1))
                name_turn(out, "what follows ", turn_at(now, first + i - 1), "");
            return;
        }
        if (!old || old->role != turn->role || old->content.hash != turn->content.hash) {
            name_turn(out, "", turn, "");
            return;
        }
    }
}

static void compare_in_reply(server_difference *out, const server_outline *now,
                             const server_outline *then, whereabouts at)
{
    const outlined_turn *turn = turn_at(now, after_replies(now, at.replies) - 1);
    if (at.zone == AT_OPENING && now->thinking != then->thinking)
        name_thinking(out, now);
    else if (!turn)
        name(out, "message", "the start of the reply");
    else if (at.zone == AT_OPENING)
        name_turn(out, "", turn, ", whose reasoning the chat format leaves out");
    else if (at.zone == IN_REASONING && !turn->has_reasoning)
        name_turn(out, "", turn, ", whose reasoning was not sent back");
    else if (at.zone == IN_REASONING)
        name_turn(out, "the reasoning of ", turn, "");
    else
        name_turn(out, at.zone == IN_CALLS ? "the tool calls of " : "", turn, "");
}

server_difference server_outline_compare(const server_outline *now, const server_outline *then,
                                         const rq_chat *chat, const int32_t *tokens, size_t common,
                                         const rq_tokenizer *tokenizer)
{
    server_difference difference = {0};
    if (!now->is_chat || !then->is_chat)
        return difference;
    const whereabouts at = locate(tokens, common, tokenizer);
    if (common < RQ_MAX(now->preamble, then->preamble))
        compare_preambles(&difference, now, then, chat);
    else if (at.zone == BETWEEN_REPLIES)
        compare_between_replies(&difference, now, then, at.replies);
    else
        compare_in_reply(&difference, now, then, at);
    return difference;
}
