/* OpenAI's /v1/chat/completions. */
#include "server/openai.h"
#include "server/settings.h"
#include "server/template.h"
#include "text/json_text.h"
#include "text/literals.h"

#define ID_PREFIX "chatcmpl-"
#define CHUNK "chat.completion.chunk"

/* Some clients send past reasoning back as a tagged block that opens the content. */
static bool read_tagged_reasoning(api_request *r, rq_string content)
{
    const char *close =
        rq_string_take(&content, RQ_THINK_OPEN)
            ? memmem(content.data, content.size, RQ_THINK_CLOSE, strlen(RQ_THINK_CLOSE))
            : NULL;
    if (!close)
        return false;
    const rq_string reasoning = {content.data, (size_t)(close - content.data)};
    api_add_reasoning(r, reasoning);
    api_add_text(r, rq_string_after(content, reasoning.size + strlen(RQ_THINK_CLOSE)));
    return true;
}

static void read_assistant(api_request *r, json_object *message)
{
    json_object *content = rq_json_get(message, "content");
    rq_string reasoning = api_text(r, message, "reasoning_content");
    if (!reasoning.data)
        reasoning = api_text(r, message, "reasoning");
    if (reasoning.data)
        api_add_reasoning(r, reasoning);
    if (reasoning.data || !read_tagged_reasoning(r, rq_json_bytes(content)))
        api_add_content(r, content);

    json_object *calls = api_field(r, message, "tool_calls", json_type_array);
    for (size_t i = 0; i < rq_json_length(calls); i++) {
        json_object *call = api_item_at(r, calls, i, "tool_calls");
        json_object *function = api_field(r, call, "function", json_type_object);
        json_object *parsed = rq_json_member(function, "arguments", json_type_object);
        api_add_call(r, api_text(r, call, "id"), api_required_text(r, function, "name"),
                     parsed ? api_keep_as_text(r, parsed) : api_text(r, function, "arguments"));
    }
    api_read_flag(r, &r->chat.continues, message, "prefix");
}

static void read_tools(api_request *r)
{
    json_object *tools = api_field(r, r->body, "tools", json_type_array);
    for (size_t i = 0; i < rq_json_length(tools); i++) {
        json_object *function =
            api_field(r, api_item_at(r, tools, i, "tools"), "function", json_type_object);
        bool strict = false;
        api_read_flag(r, &strict, function, "strict");
        if (function)
            api_add_tool(r, function, strict, (api_tool_origin){0});
        else
            api_refuse(r, "tools", "item %zu of \"tools\" must have a \"function\"", i);
    }
}

static void read_request(api_request *r)
{
    api_refuse_fields(r, (const char *const[]){"functions", "audio", NULL});
    api_read_generation(r);
    api_read_thinking(r);
    json_object *messages = api_field(r, r->body, "messages", json_type_array);
    for (size_t i = 0; i < rq_json_length(messages); i++) {
        json_object *message = api_item_at(r, messages, i, "messages");
        const rq_role role = api_read_role(r, message);
        api_add_message(r, role, api_text(r, message, "tool_call_id"));
        r->chat.continues = false;
        if (role == RQ_ROLE_ASSISTANT)
            read_assistant(r, message);
        else
            api_add_content(r, rq_json_get(message, "content"));
    }
    api_read_flag(r, &r->chat.continues, r->chat.continues ? NULL : r->body,
                  "continue_final_message");
    read_tools(r);
    api_read_tool_choice(r);

    json_object *format = api_field(r, r->body, "response_format", json_type_object);
    json_object *named_schema = api_field(r, format, "json_schema", json_type_object);
    api_read_format(r, format, named_schema ? named_schema : format);

    bool logprobs = false;
    int top = 0;
    api_read_flag(r, &logprobs, r->body, "logprobs");
    api_read_integer(r, &top, r->body, "top_logprobs", 0, API_MAX_TOP_LOGPROBS);
    r->top_logprobs = logprobs || top ? top : API_NO_LOGPROBS;
}

/* Leaves the object open. */
static void write_token(api_answer *a, rq_scored_token scored)
{
    const rq_string piece = rq_tokenizer_piece(a->tokenizer, scored.token);
    api_write_comma(&a->out);
    api_write(&a->out, "{'token':%S,'logprob':%f,'bytes':[", piece, scored.logprob);
    for (size_t i = 0; i < piece.size; i++)
        api_write(&a->out, i ? ",%d" : "%d", (uint8_t)piece.data[i]);
    api_write(&a->out, "]");
}

/* Markers are left out, so that the tokens add up to the text. */
static void write_scores(api_answer *a, bool reasoning)
{
    for (size_t i = a->scores_written; i < api_score_count(a); i++) {
        const api_score *score = api_score_number(a, i);
        if (score->reasoning != reasoning ||
            rq_tokenizer_is_control(a->tokenizer, score->chosen.token))
            continue;
        write_token(a, score->chosen);
        api_write(&a->out, ",'top_logprobs':[");
        for (int rank = 0; rank < score->top_count; rank++) {
            write_token(a, score->top[rank]);
            api_write(&a->out, "}");
        }
        api_write(&a->out, "]}");
    }
}

/* What follows a message or a delta: the scores not yet written, and the end of the choices. */
static void write_choice_end(api_answer *a)
{
    if (a->scores_written < api_score_count(a)) {
        api_write(&a->out, ",'logprobs':{'content':[");
        write_scores(a, false);
        api_write(&a->out, "],'reasoning_content':[");
        write_scores(a, true);
        api_write(&a->out, "]}");
        a->scores_written = api_score_count(a);
    } else {
        api_write(&a->out, ",'logprobs':null");
    }
    api_write(&a->out, ",'finish_reason':%s}]", openai_finish_reason(a));
}

static void write_whole(api_answer *a)
{
    bool has_content = false;
    int calls = 0;
    openai_write_head(a, ID_PREFIX, "chat.completion");
    api_write(&a->out, "{'index':0,'message':{'role':'assistant'");
    for (int i = 0; i < api_item_count(a); i++) {
        const api_item *item = api_item_number(a, i);
        has_content |= item->kind == RQ_PART_CONTENT;
        if (item->kind == RQ_PART_CALL && !item->cut)
            api_write(&a->out,
                      "%r{'id':'call_%r','type':'function','function':{'name':%S,'arguments':%S}}",
                      calls++ ? "," : ",\"tool_calls\":[", item->id, rq_string_in(&item->name),
                      rq_string_in(&item->text));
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
    api_write(&a->out, ",");
    openai_write_usage(a);
    api_write(&a->out, "}");
}

static void write_chunk(api_answer *a, const char *delta, ...)
{
    api_begin_event(a, NULL);
    openai_write_head(a, ID_PREFIX, CHUNK);
    api_write(&a->out, "{'index':0,'delta':");
    va_list values;
    va_start(values, delta);
    api_write_list(&a->out, delta, values);
    va_end(values);
    write_choice_end(a);
    openai_end_chunk(a);
}

static void begin(api_answer *a)
{
    write_chunk(a, "{'role':'assistant','content':''}");
}

static void open_item(api_answer *a, const api_item *item)
{
    if (item->kind == RQ_PART_CALL)
        write_chunk(a,
                    "{'tool_calls':[{'index':%d,'id':'call_%r','type':'function','function':{'name'"
                    ":%S,'arguments':''}}]}",
                    a->call_count - 1, item->id, rq_string_in(&item->name));
}

static void add_text(api_answer *a, const api_item *item, rq_string text)
{
    if (item->kind == RQ_PART_CALL)
        write_chunk(a, "{'tool_calls':[{'index':%d,'function':{'arguments':%S}}]}",
                    a->call_count - 1, text);
    else
        write_chunk(a,
                    item->kind == RQ_PART_REASONING ? "{'reasoning_content':%S}" : "{'content':%S}",
                    text);
}

static void beat(api_answer *a)
{
    write_chunk(a, "{}");
}

static void end_choice(api_answer *a)
{
    write_chunk(a, "{}");
    openai_end_stream(a, ID_PREFIX, CHUNK);
}

const api_protocol API_CHAT = {
    .read = read_request,
    .write_whole = write_whole,
    .begin = begin,
    .open_item = open_item,
    .add_text = add_text,
    .end_choice = end_choice,
    .beat = beat,
    .fail = openai_fail,
};
