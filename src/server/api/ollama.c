/* Ollama's /api/chat and /api/generate. A stream is one JSON object on each line. */
#include <stdlib.h>

#include "server/api/answer.h"
#include "server/api/ollama_input.h"
#include "server/json_writer.h"
#include "text/json_text.h"

#define JSON_LINES "application/x-ndjson"

/* The two routes differ in where the text stands: in a message, or in the line itself. */
static bool is_chat(const api_answer *a)
{
    return a->protocol == &API_OLLAMA_CHAT;
}

/* Up to the value of the content. */
static void open_line(api_answer *a)
{
    api_write(&a->out, "{'model':%S,'created_at':%s,", a->model, api_date(time(NULL)).text);
    api_write(&a->out, is_chat(a) ? "'message':{'role':'assistant','content':" : "'response':");
}

/* Times are in nanoseconds. Clients divide by the last, so it is never 0. */
static void write_totals(api_answer *a)
{
    const rq_usage *u = &a->usage;
    const double seconds = u->queue_seconds + u->prefill_seconds + u->decode_seconds;
    api_write(&a->out,
              ",'total_duration':%u,'load_duration':0,'prompt_eval_count':%d,"
              "'prompt_eval_duration':%u,'eval_count':%d,'eval_duration':%u",
              (uint64_t)(1e9 * seconds), u->prompt_tokens, (uint64_t)(1e9 * u->prefill_seconds),
              u->generated_tokens, (uint64_t)RQ_MAX(1e9 * u->decode_seconds, 1));
}

/* The conversation so far, for the client to send back with its next prompt. As in any chat, a past
 * turn loses its reasoning. */
static void write_context(api_answer *a)
{
    rq_buffer content = {0};
    for (const api_item *item = NULL; (item = api_next_item(a, item));)
        if (item->kind == RQ_PART_CONTENT)
            rq_buffer_append(&content, item->text.data, item->text.size);
    rq_tokens reply = {0};
    a->out.failed |= content.failed || rq_tokenizer_encode(&reply, a->tokenizer, content.data,
                                                           content.size, RQ_TEXT_PLAIN, NULL);
    api_write(&a->out, ",'context':[");
    const rq_tokens *prompt = &a->prompt->tokens;
    for (size_t i = 0; i + 1 < prompt->count; i++) /* the last opens or closes the reasoning */
        api_write(&a->out, "%d,", prompt->ids[i]);
    api_write(&a->out, "%d,", rq_tokenizer_marker(a->tokenizer, RQ_MARKER_THINK_CLOSE));
    for (size_t i = 0; i < reply.count; i++)
        api_write(&a->out, "%d,", reply.ids[i]);
    api_write(&a->out, "%d]", rq_tokenizer_marker(a->tokenizer, RQ_MARKER_EOS));
    rq_tokens_free(&reply);
    rq_buffer_free(&content);
}

static void write_ending(api_answer *a)
{
    if (a->request->asks_nothing) {
        json_object *stay = rq_json_get(a->request->body, "keep_alive");
        const bool leaves = stay && strtod(json_object_get_string(stay), NULL) == 0;
        api_write(&a->out, ",'done_reason':%s", leaves ? "unload" : "load");
        return;
    }
    api_write(&a->out, ",'done_reason':%s", a->ending >= API_LENGTH ? "length" : "stop");
    write_totals(a);
    if (!is_chat(a) && !a->request->prompts)
        write_context(a);
}

static void close_line(api_answer *a)
{
    const bool done = a->ending != API_UNFINISHED;
    api_write(&a->out, "%r,'done':%b", is_chat(a) ? "}" : "", done);
    if (a->scores_written < api_score_count(a)) {
        api_write(&a->out, ",'logprobs':[");
        api_write_scores(a, true);
        api_write_scores(a, false);
        api_write(&a->out, "]");
        a->scores_written = api_score_count(a);
    }
    if (done)
        write_ending(a);
    api_write(&a->out, "}\n");
}

/* `index` counts the reply's calls. */
static void write_call(api_answer *a, const api_item *call, int index)
{
    api_write(&a->out, "{'id':'call_%r','function':{'index':%d,'name':%S,'arguments':%r}}",
              call->id, index, rq_string_in(&call->name), call->text.data);
}

static void write_whole(api_answer *a)
{
    open_line(a);
    api_write_joined(a, RQ_PART_CONTENT);
    if (a->starts_reasoning) {
        api_write(&a->out, ",'thinking':");
        api_write_joined(a, RQ_PART_REASONING);
    }
    int calls = 0;
    for (const api_item *item = NULL; is_chat(a) && (item = api_next_item(a, item));) {
        if (item->kind == RQ_PART_CALL) {
            api_write(&a->out, calls ? "," : ",'tool_calls':[");
            write_call(a, item, calls++);
        }
    }
    api_write(&a->out, calls ? "]" : "");
    close_line(a);
}

static void write_text_line(api_answer *a, const api_item *item, rq_string text)
{
    if (item->kind == RQ_PART_CALL)
        return;
    open_line(a);
    api_write(&a->out, item->kind == RQ_PART_REASONING ? "'','thinking':%S" : "%S", text);
    close_line(a);
}

/* Arguments are an object here, so a call is sent once it is whole. */
static void write_call_line(api_answer *a, const api_item *item)
{
    if (item->kind != RQ_PART_CALL || item->cut || !is_chat(a))
        return;
    open_line(a);
    api_write(&a->out, "'','tool_calls':[");
    write_call(a, item, a->call_count - 1);
    api_write(&a->out, "]");
    close_line(a);
}

static void write_empty_line(api_answer *a)
{
    open_line(a);
    api_write(&a->out, "''");
    close_line(a);
}

static void write_error_line(api_answer *a, const api_problem *problem)
{
    api_write_problem(&a->out, problem, API_OLLAMA);
    api_write(&a->out, "\n");
}

#define OLLAMA_REPLIES                                                                             \
    .write_whole = write_whole, .stream_type = JSON_LINES, .close_item = write_call_line,          \
    .add_text = write_text_line, .end_choice = write_empty_line, .beat = write_empty_line,         \
    .fail = write_error_line

const api_protocol API_OLLAMA_CHAT = {.read = ollama_read_chat, OLLAMA_REPLIES};
const api_protocol API_OLLAMA_GENERATE = {.read = ollama_read_generate, OLLAMA_REPLIES};
