/* OpenAI's /v1/chat/completions. */
#include "server/api/chat_input.h"
#include "server/api/openai.h"
#include "server/api/tools.h"
#include "server/json_writer.h"

static const openai_names NAMES = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

/* What follows a message or a delta: the scores not yet written, and the end of the choice. */
static void write_choice_end(api_answer *a)
{
    if (a->scores_written < api_score_count(a)) {
        api_write(&a->out, ",'logprobs':{'content':[");
        api_write_scores(a, false);
        api_write(&a->out, "],'reasoning_content':[");
        api_write_scores(a, true);
        api_write(&a->out, "],'refusal':null}");
        a->scores_written = api_score_count(a);
    } else {
        api_write(&a->out, ",'logprobs':null");
    }
    openai_close_choice(a, &NAMES);
}

static bool is_free_text(const api_answer *a, const api_item *item)
{
    const api_tool_origin *origin = api_find_origin(a->request, rq_string_in(&item->name));
    return item->kind == RQ_PART_CALL && origin && origin->free_text;
}

static void write_call(api_answer *a, const api_item *call)
{
    const rq_string name = rq_string_in(&call->name), arguments = rq_string_in(&call->text);
    api_write(&a->out, "{'id':'call_%r',", call->id);
    if (is_free_text(a, call)) {
        api_write(&a->out, "'type':'custom','custom':{'name':%S,'input':", name);
        api_write_free_text(&a->out, arguments);
    } else {
        api_write(&a->out, "'type':'function','function':{'name':%S,'arguments':%S", name,
                  arguments);
    }
    api_write(&a->out, "}}");
}

static void write_whole(api_answer *a)
{
    bool has_content = false;
    int calls = 0;
    openai_open_choice(a, &NAMES);
    api_write(&a->out, "'message':{'role':'assistant','refusal':null");
    for (const api_item *item = NULL; (item = api_next_item(a, item));) {
        has_content |= item->kind == RQ_PART_CONTENT;
        if (item->kind == RQ_PART_CALL) {
            api_write(&a->out, calls++ ? "," : ",'tool_calls':[");
            write_call(a, item);
        }
    }
    api_write(&a->out, "%r,'content':", calls ? "]" : "");
    if (calls && !has_content)
        api_write(&a->out, "null");
    else
        api_write_joined(a, RQ_PART_CONTENT);
    if (a->starts_reasoning) {
        api_write(&a->out, ",'reasoning_content':");
        api_write_joined(a, RQ_PART_REASONING);
    }
    api_write(&a->out, "}");
    write_choice_end(a);
}

static void write_chunk(api_answer *a, const char *delta, ...)
{
    openai_open_choice(a, &NAMES);
    api_write(&a->out, "'delta':");
    va_list values;
    va_start(values, delta);
    api_write_list(&a->out, delta, values);
    va_end(values);
    write_choice_end(a);
}

static void write_role(api_answer *a)
{
    write_chunk(a, "{'role':'assistant','content':''}");
}

/* OpenAI's schema allows a streamed call no type but "function", so a custom one goes without. */
static void open_call(api_answer *a, const api_item *item)
{
    if (item->kind == RQ_PART_CALL)
        write_chunk(
            a,
            is_free_text(a, item)
                ? "{'tool_calls':[{'index':%d,'id':'call_%r','custom':{'name':%S,'input':''}}]}"
                : "{'tool_calls':[{'index':%d,'id':'call_%r','type':'function','function':{'name':%"
                  "S,'arguments':''}}]}",
            a->call_count - 1, item->id, rq_string_in(&item->name));
}

static void write_delta(api_answer *a, const api_item *item, rq_string text)
{
    if (item->kind != RQ_PART_CALL)
        write_chunk(a,
                    item->kind == RQ_PART_REASONING ? "{'reasoning_content':%S}" : "{'content':%S}",
                    text);
    else if (!is_free_text(a, item))
        write_chunk(a, "{'tool_calls':[{'index':%d,'function':{'arguments':%S}}]}",
                    a->call_count - 1, text);
}

/* A free-text call's input is known once its arguments are whole. */
static void close_call(api_answer *a, const api_item *item)
{
    if (item->cut || !is_free_text(a, item))
        return;
    rq_buffer input = {0};
    api_write_free_text(&input, rq_string_in(&item->text));
    write_chunk(a, "{'tool_calls':[{'index':%d,'custom':{'input':%r}}]}", a->call_count - 1,
                rq_string_in(&input).data);
    a->out.failed |= input.failed;
    rq_buffer_free(&input);
}

static void write_empty_chunk(api_answer *a)
{
    write_chunk(a, "{}");
}

const api_protocol API_CHAT = {
    .read = chat_read_request,
    .has_choices = true,
    .write_whole = write_whole,
    .stream_type = API_EVENT_STREAM,
    .begin_choice = write_role,
    .open_item = open_call,
    .close_item = close_call,
    .add_text = write_delta,
    .end_choice = write_empty_chunk,
    .beat = write_empty_chunk,
    .fail = openai_fail,
};
