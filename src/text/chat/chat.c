#include "text/chat/chat.h"

#include <json-c/json.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/utf8.h"
#include "format/chat_literals.h"
#include "text/json_text.h"

#define BLANK_LINE "\n\n"

/* Something with its place in a list, to sort by one and recall the other. */
typedef struct {
    rq_string id;
    size_t place, index;
} ranked;

/* After a failure `status` keeps it and writing does nothing, so it is checked once, at the end. */
typedef struct {
    const rq_tokenizer *tokenizer;
    const rq_chat *chat;
    const rq_chat_format *format;
    rq_tokens tokens;
    rq_buffer stretch; /* text since the last marker: encoded in one go, as tokens span its seams */
    ranked *calls;     /* of the latest message that has any, by id */
    size_t call_count;
    ranked *deferred; /* tools by name; `place` counts how often each was referred to */
    size_t deferred_count;
    size_t reasoning_from; /* messages from this one on keep their reasoning */
    rq_status status;
    rq_error *err;
} writer;

static void fail_memory(writer *w)
{
    if (w->status == RQ_OK)
        w->status = rq_fail_memory(w->err);
}

static void end_stretch(writer *w)
{
    if (w->stretch.failed)
        fail_memory(w);
    if (w->status == RQ_OK)
        w->status = rq_tokenizer_encode(&w->tokens, w->tokenizer, w->stretch.data, w->stretch.size,
                                        RQ_TEXT_PLAIN, w->err);
    rq_buffer_truncate(&w->stretch, 0);
}

/* Text from the client: never a marker, whatever it spells. */
static void put_text(writer *w, rq_string text)
{
    if (w->status == RQ_OK)
        w->status = rq_utf8_require(text.data, text.size, "a message", w->err);
    rq_buffer_append(&w->stretch, text.data, text.size);
}

static void put_marker(writer *w, int32_t marker)
{
    end_stretch(w);
    if (w->status == RQ_OK)
        w->status = rq_tokens_append(&w->tokens, &marker, 1, w->err);
}

/* Text of the format's own, in which markers count. */
static void put_literal(writer *w, const char *literal)
{
    for (rq_string rest = rq_string_of(literal); rest.size;) {
        int32_t marker;
        const size_t plain = rq_tokenizer_find_control(&marker, w->tokenizer, rest.data, rest.size);
        rq_buffer_append(&w->stretch, rest.data, plain);
        if (marker < 0)
            return;
        put_marker(w, marker);
        rest = rq_string_after(rest, plain + rq_tokenizer_piece(w->tokenizer, marker).size);
    }
}

static void put_between(writer *w, const char *open, rq_string text, const char *close)
{
    put_literal(w, open);
    put_text(w, text);
    put_literal(w, close);
}

static void put_tag(writer *w, const char *before, const char *tag, const char *after)
{
    put_literal(w, before);
    put_between(w, RQ_DSML, rq_string_of(tag), after);
}

/* Text that the model wrote, in which only the grounding markers count. */
static void put_own_text(writer *w, rq_string text)
{
    while (w->format->grounding && text.size) {
        int32_t marker;
        const size_t plain = rq_tokenizer_find_control(&marker, w->tokenizer, text.data, text.size);
        const rq_string spelling = rq_tokenizer_piece(w->tokenizer, marker);
        put_text(w, (rq_string){text.data, plain});
        if (rq_chat_format_is_grounding(w->format, spelling))
            put_marker(w, marker);
        else
            put_text(w, spelling);
        text = rq_string_after(text, plain + spelling.size);
    }
    put_text(w, text);
}

static int compare_ids(const void *left, const void *right)
{
    return rq_string_compare(((const ranked *)left)->id, ((const ranked *)right)->id);
}

/* If every tool is deferred, none is: the model would have no call with which to find them. */
static void find_deferred_tools(writer *w)
{
    const rq_chat *chat = w->chat;
    if (!w->format->defers_tools || !chat->tool_count)
        return;
    w->deferred = calloc(chat->tool_count, sizeof *w->deferred);
    if (!w->deferred) {
        fail_memory(w);
        return;
    }
    for (size_t i = 0; i < chat->tool_count; i++)
        if (chat->tools[i].deferred)
            w->deferred[w->deferred_count++] = (ranked){.id = chat->tools[i].name, .index = i};
    if (w->deferred_count == chat->tool_count)
        w->deferred_count = 0;
    qsort(w->deferred, w->deferred_count, sizeof *w->deferred, compare_ids);
}

static void put_tools_and_format(writer *w)
{
    const rq_chat *chat = w->chat;
    for (size_t i = 0, shown = 0; i < chat->tool_count; i++) {
        if (w->deferred_count && chat->tools[i].deferred)
            continue;
        put_literal(w, shown ? "\n" : BLANK_LINE);
        put_literal(w, shown++ ? "" : w->format->tools_head);
        rq_json_dump(&w->stretch, chat->tools[i].function);
    }
    if (chat->tool_count)
        put_literal(w, RQ_TOOLS_TAIL);
    if (chat->format == RQ_FORMAT_JSON_OBJECT) {
        put_literal(w, BLANK_LINE);
        put_literal(w, w->format->json_object);
    }
    if (chat->format == RQ_FORMAT_JSON_SCHEMA) {
        put_literal(w, BLANK_LINE RQ_FORMAT_SCHEMA_HEAD);
        rq_json_dump(&w->stretch, chat->schema);
    }
}

/* An empty system message counts as none. */
static bool is_system_text(const rq_message *message)
{
    return message->role == RQ_ROLE_SYSTEM && message->content.size;
}

/* Returns how many messages it took. */
static size_t put_preamble(writer *w)
{
    const rq_chat *chat = w->chat;
    const rq_message *messages = chat->messages;
    const char *marker = w->format->system;
    size_t count = 0, next = 0;
    while (count < chat->message_count && messages[count].role == RQ_ROLE_SYSTEM)
        count++;
    while (next < count && !is_system_text(&messages[next]))
        next++;

    put_literal(w, RQ_BOS);
    if (marker &&
        (chat->thinking || next < count || chat->tool_count || chat->format != RQ_FORMAT_TEXT))
        put_literal(w, marker);
    if (chat->thinking)
        rq_effort_write(&w->stretch, w->format, chat->effort);
    if (next < count)
        put_text(w, messages[next++].content);
    /* The tools follow the first system message; without a marker, all of them are that one. */
    if (marker)
        put_tools_and_format(w);
    for (; next < count; next++)
        if (is_system_text(&messages[next]))
            put_between(w, marker ? marker : BLANK_LINE, messages[next].content, "");
    if (!marker)
        put_tools_and_format(w);
    end_stretch(w);
    return count;
}

static int compare_places(const void *left, const void *right)
{
    const ranked *a = left, *b = right;
    return a->place != b->place ? (a->place > b->place) - (a->place < b->place)
                                : (a->index > b->index) - (a->index < b->index);
}

static void remember_calls(writer *w, const rq_message *message)
{
    free(w->calls);
    w->calls = calloc(message->call_count, sizeof *w->calls);
    w->call_count = w->calls ? message->call_count : 0;
    if (!w->calls) {
        fail_memory(w);
        return;
    }
    for (size_t i = 0; i < w->call_count; i++)
        w->calls[i] = (ranked){.id = message->calls[i].id, .place = i};
    qsort(w->calls, w->call_count, sizeof *w->calls, compare_ids);
}

/* The model sees no ids: it pairs results with calls by their order. Returns the tool messages
 * among `messages` in the order of their calls, for the caller to free. */
static ranked *order_results(const writer *w, const rq_message *messages, size_t count)
{
    ranked *results = calloc(count, sizeof *results);
    size_t found = 0;
    for (size_t i = 0; results && i < count; i++) {
        if (messages[i].role != RQ_ROLE_TOOL)
            continue;
        const ranked key = {.id = messages[i].call_id};
        const ranked *call = w->call_count && key.id.size
                                 ? bsearch(&key, w->calls, w->call_count, sizeof key, compare_ids)
                                 : NULL;
        results[found++] = (ranked){.place = call ? call->place : 0, .index = i};
    }
    if (results)
        qsort(results, found, sizeof *results, compare_places);
    return results;
}

/* Shows the deferred tools that `result` is the first to refer to. `shown` have been shown in this
 * turn; returns how many that makes. */
static size_t put_referred_tools(writer *w, const rq_message *result, size_t shown)
{
    for (size_t i = 0; w->deferred_count && i < result->reference_count; i++) {
        ranked *tool = bsearch(&(ranked){.id = result->references[i]}, w->deferred,
                               w->deferred_count, sizeof *tool, compare_ids);
        if (!tool || tool->place++)
            continue;
        put_literal(w, shown++ ? "\n" : RQ_SYSTEM RQ_TOOLS_UPDATE_HEAD);
        rq_json_dump(&w->stretch, w->chat->tools[tool->index].function);
    }
    return shown;
}

/* A late system message stays in its place: moving it to the top would void the cache. */
static void put_user_turn(writer *w, const rq_message *messages, size_t count)
{
    ranked *results = order_results(w, messages, count);
    if (!results) {
        fail_memory(w);
        return;
    }
    const ranked *result = results;
    const char *separator = RQ_USER;
    for (const rq_message *message = messages; message < messages + count; message++) {
        if (message->role == RQ_ROLE_SYSTEM && !message->content.size)
            continue;
        put_literal(w, separator);
        separator = BLANK_LINE;
        if (message->role == RQ_ROLE_TOOL)
            put_between(w, RQ_RESULT_OPEN, messages[result++->index].content, RQ_RESULT_CLOSE);
        else if (message->role == RQ_ROLE_SYSTEM)
            put_between(w, RQ_LATE_SYSTEM_OPEN, message->content, RQ_LATE_SYSTEM_CLOSE);
        else
            put_text(w, message->content);
    }
    size_t shown = 0;
    for (const ranked *written = results; written < result; written++)
        shown = put_referred_tools(w, &messages[written->index], shown);
    free(results);
}

/* Its value is `text` or, if that is NULL, `json`. */
static void put_parameter(writer *w, const char *key, const rq_string *text, json_object *json)
{
    put_tag(w, "<", w->format->parameter_tag, "");
    put_between(w, RQ_NAME_OPEN, rq_string_of(key), text ? RQ_PARAM_STRING : RQ_PARAM_JSON);
    if (text)
        put_text(w, *text);
    else
        rq_json_dump(&w->stretch, json);
    put_tag(w, "</", w->format->parameter_tag, ">");
}

static void put_parameters(writer *w, json_object *arguments)
{
    const char *separator = "";
    json_object_object_foreach(arguments, key, value)
    {
        put_literal(w, separator);
        separator = "\n";
        const rq_string text = rq_json_bytes(value);
        put_parameter(w, key, json_object_is_type(value, json_type_string) ? &text : NULL, value);
    }
}

/* Arguments are JSON inside a string, which a limit on the request cannot see into. With more
 * values than this holds, they are written as if they were not JSON. */
enum { MAX_ARGUMENT_VALUE_BYTES = 8 << 20 };

static json_object *parse_arguments(rq_string text)
{
    json_object *value = NULL;
    if (rq_json_parsed_size(text.data, text.size) - text.size <= MAX_ARGUMENT_VALUE_BYTES)
        rq_json_parse(&value, text.data, text.size, "arguments", NULL);
    return value;
}

static void put_calls(writer *w, const rq_message *message)
{
    put_tag(w, BLANK_LINE "<", w->format->calls_tag, ">\n");
    for (const rq_call *call = message->calls; call < message->calls + message->call_count;
         call++) {
        put_tag(w, "<", w->format->invoke_tag, "");
        put_between(w, RQ_NAME_OPEN, call->name, RQ_INVOKE_NAME_END);
        json_object *arguments = parse_arguments(call->arguments);
        if (w->format->unwraps_arguments && json_object_is_type(arguments, json_type_string)) {
            json_object *wrapper = arguments;
            arguments = parse_arguments(rq_json_bytes(wrapper));
            json_object_put(wrapper);
        }
        if (json_object_is_type(arguments, json_type_object))
            put_parameters(w, arguments);
        else
            put_parameter(w, "arguments", &call->arguments, NULL);
        json_object_put(arguments);
        put_tag(w, "\n</", w->format->invoke_tag, ">\n");
    }
    put_tag(w, "</", w->format->calls_tag, ">");
    remember_calls(w, message);
}

/* Opens an assistant's turn, and returns `with_reasoning`. */
static bool put_opening(writer *w, bool with_reasoning)
{
    put_literal(w, with_reasoning ? RQ_ASSISTANT RQ_THINK_OPEN : RQ_ASSISTANT RQ_THINK_CLOSE);
    return with_reasoning;
}

static size_t first_with_reasoning(const rq_chat *chat)
{
    if (chat->tool_count)
        return 0;
    size_t first = chat->message_count;
    while (chat->revision->keeps_turns_reasoning && first &&
           chat->messages[first - 1].role != RQ_ROLE_USER &&
           !is_system_text(&chat->messages[first - 1]))
        first--;
    return first;
}

/* Returns whether it stops inside the reasoning. */
static bool put_assistant(writer *w, size_t index)
{
    const rq_chat *chat = w->chat;
    const rq_message *message = &chat->messages[index];
    const bool unfinished = chat->continues && index + 1 == chat->message_count;
    if (put_opening(w, chat->thinking && (index >= w->reasoning_from || unfinished))) {
        put_own_text(w, message->reasoning);
        if (unfinished && !message->content.size && !message->call_count)
            return true;
        put_literal(w, RQ_THINK_CLOSE);
    }
    put_own_text(w, message->content);
    if (message->call_count)
        put_calls(w, message);
    if (!unfinished)
        put_literal(w, RQ_EOS);
    return false;
}

static bool joins_user_turn(const writer *w, const rq_message *message)
{
    return message->role != RQ_ROLE_ASSISTANT && message->role != RQ_ROLE_REMINDER &&
           !(w->format->system && is_system_text(message));
}

/* Returns whether the reply starts inside its reasoning. */
static bool put_turns(writer *w, size_t first)
{
    const rq_chat *chat = w->chat;
    bool in_reasoning = false;
    for (size_t i = first, count; i < chat->message_count; i += count) {
        const rq_message *message = &chat->messages[i];
        count = 1;
        if (message->role == RQ_ROLE_ASSISTANT) {
            in_reasoning = put_assistant(w, i);
        } else if (!joins_user_turn(w, message)) {
            put_between(w,
                        message->role == RQ_ROLE_REMINDER ? RQ_LATEST_REMINDER : w->format->system,
                        message->content, "");
        } else {
            while (i + count < chat->message_count && joins_user_turn(w, message + count))
                count++;
            put_user_turn(w, message, count);
        }
    }
    return chat->continues ? in_reasoning : put_opening(w, chat->thinking);
}

static rq_status check_vocabulary(const rq_tokenizer *tokenizer, const rq_chat_format *format,
                                  rq_error *err)
{
    for (rq_marker marker = 0; marker < RQ_MARKER_COUNT; marker++)
        if (marker != RQ_MARKER_PAD && rq_tokenizer_marker(tokenizer, marker) < 0)
            return rq_fail(err, RQ_ERR_UNSUPPORTED,
                           "the vocabulary lacks markers of the DeepSeek-V4 chat format, so this "
                           "model can only continue raw text");
    int32_t id;
    if (format->system &&
        rq_tokenizer_find_control(&id, tokenizer, format->system, strlen(format->system)))
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "the vocabulary lacks %s, so this model cannot have the chat revision %s",
                       format->system, format->name);
    return RQ_OK;
}

rq_status rq_chat_encode(rq_prompt *out, const rq_tokenizer *tokenizer, const rq_chat *chat,
                         rq_error *err)
{
    *out = (rq_prompt){0};
    RQ_TRY(check_vocabulary(tokenizer, chat->revision, err));
    const size_t count = chat->message_count;
    if (chat->continues && (!count || chat->messages[count - 1].role != RQ_ROLE_ASSISTANT))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "only a last message from the assistant can be continued");

    writer w = {.tokenizer = tokenizer, .chat = chat, .format = chat->revision, .err = err};
    w.reasoning_from = first_with_reasoning(chat);
    find_deferred_tools(&w);
    const size_t first_turn = put_preamble(&w);
    const size_t preamble = w.tokens.count;
    const bool in_reasoning = put_turns(&w, first_turn);
    end_stretch(&w);
    rq_buffer_free(&w.stretch);
    free(w.calls);
    free(w.deferred);
    if (w.status == RQ_OK)
        *out = (rq_prompt){w.tokens, preamble, in_reasoning};
    else
        rq_tokens_free(&w.tokens);
    return w.status;
}
