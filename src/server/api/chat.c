/* OpenAI's /v1/chat/completions. */
#include "format/chat_literals.h"
#include "server/api/content.h"
#include "server/api/openai.h"
#include "server/api/settings.h"
#include "server/api/tools.h"
#include "server/json_writer.h"
#include "text/json_text.h"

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

/* `holder` has the "function", or the "custom" call of a free-text tool. */
static void read_call(api_request *r, json_object *holder, const char *key)
{
    json_object *custom = api_field(r, holder, "custom", json_type_object);
    json_object *call = custom ? custom : api_field(r, holder, key, json_type_object);
    json_object *parsed = rq_json_member(call, "arguments", json_type_object);
    api_add_call(r, api_text(r, holder, "id"), api_required_text(r, call, "name"),
                 custom   ? api_free_text_arguments(r, rq_json_get(custom, "input"))
                 : parsed ? api_keep_as_text(r, parsed)
                          : api_text(r, call, "arguments"));
}

/* Gateways send the same reasoning back under several names, so only the first that has any counts.
 * The lists are LiteLLM's and OpenRouter's. */
static void read_reasoning(api_request *r, json_object *message)
{
    static const char *const TEXTS[] = {"reasoning_content", "reasoning", "thinking"};
    static const char *const LISTS[][2] = {{"thinking_blocks", "thinking"},
                                           {"reasoning_details", "text"}};
    for (size_t i = 0; i < RQ_COUNT(TEXTS) && !r->has_reasoning; i++)
        api_add_reasoning(r, api_text(r, message, TEXTS[i]));
    for (size_t i = 0; i < RQ_COUNT(LISTS) && !r->has_reasoning; i++) {
        json_object *list = api_field(r, message, LISTS[i][0], json_type_array);
        for (size_t at = 0; at < rq_json_length(list); at++)
            api_add_reasoning(r, api_text(r, api_item_at(r, list, at, LISTS[i][0]), LISTS[i][1]));
    }
}

static void read_assistant(api_request *r, json_object *message)
{
    json_object *content = rq_json_get(message, "content");
    if (json_object_is_type(content, json_type_string)) {
        read_reasoning(r, message);
        if (r->has_reasoning || !read_tagged_reasoning(r, rq_json_bytes(content)))
            api_add_content(r, content);
    } else {
        api_add_content(r, content);
        read_reasoning(r, message);
    }
    if (api_text(r, message, "refusal").size)
        api_add_text(r, api_text(r, message, "refusal"));

    json_object *calls = api_field(r, message, "tool_calls", json_type_array);
    if (rq_json_length(calls) && !api_in_message(r, RQ_ROLE_ASSISTANT))
        api_add_message(r, RQ_ROLE_ASSISTANT, (rq_string){0});
    for (size_t i = 0; i < rq_json_length(calls); i++)
        read_call(r, api_item_at(r, calls, i, "tool_calls"), "function");
    if (!rq_json_length(calls) && rq_json_get(rq_json_get(message, "function_call"), "name"))
        read_call(r, message, "function_call");
    api_read_flag(r, &r->chat.continues, message, "prefix");
}

static void read_tools(api_request *r, json_object *holder)
{
    json_object *tools = api_field(r, holder, "tools", json_type_array);
    for (size_t i = 0; i < rq_json_length(tools); i++) {
        json_object *tool = api_item_at(r, tools, i, "tools");
        json_object *function = api_field(r, tool, "function", json_type_object);
        json_object *custom = api_field(r, tool, "custom", json_type_object);
        bool strict = false;
        api_read_flag(r, &strict, tool, "strict");
        api_read_flag(r, &strict, function, "strict");
        if (function)
            api_add_tool(r, function, strict, (api_tool_origin){0});
        else if (custom)
            api_add_flat_tool(r, custom, NULL, (api_tool_origin){.free_text = true},
                              (rq_string){0});
        else
            api_refuse(r, "tools", "item %zu of \"tools\" must have a \"function\" or a \"custom\"",
                       i);
    }
}

static void read_message(api_request *r, json_object *message)
{
    const rq_role role = api_read_role(r, message);
    json_object *content = rq_json_get(message, "content");
    r->chat.continues = false;
    read_tools(r, message); /* where DeepSeek's own encoder takes them */
    if (role == RQ_ROLE_TOOL) {
        api_add_result(r, api_text(r, message, "tool_call_id"), message, content);
        return;
    }
    api_add_message(r, role, (rq_string){0});
    if (role == RQ_ROLE_ASSISTANT)
        read_assistant(r, message);
    else
        api_add_content(r, content);
}

static void read_request(api_request *r)
{
    api_refuse_fields(
        r, (const char *const[]){"functions", "audio", "web_search_options", "echo", NULL});
    api_read_generation(r);
    api_read_thinking(r, API_OPENAI);
    read_tools(r, r->body);
    api_add_system_text(r);
    json_object *messages = api_field(r, r->body, "messages", json_type_array);
    if (!rq_json_length(messages))
        api_refuse(r, "messages", "the request has no messages");
    for (size_t i = 0; i < rq_json_length(messages); i++)
        read_message(r, api_item_at(r, messages, i, "messages"));
    api_read_flag(r, &r->chat.continues, r->chat.continues ? NULL : r->body,
                  "continue_final_message");
    bool opens_reply = true;
    api_read_flag(r, &opens_reply, r->body, "add_generation_prompt");
    if (!opens_reply && !r->chat.continues)
        api_refuse(r, "add_generation_prompt",
                   "\"add_generation_prompt\" may be false only with \"continue_final_message\"");
    api_read_tool_choice(r);
    api_read_format(r);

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
        api_write(&a->out, "],'refusal':null}");
        a->scores_written = api_score_count(a);
    } else {
        api_write(&a->out, ",'logprobs':null");
    }
    api_write(&a->out, ",'finish_reason':%s}]", openai_finish_reason(a));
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
    openai_write_head(a, ID_PREFIX, "chat.completion");
    api_write(&a->out, "{'index':0,'message':{'role':'assistant','refusal':null");
    for (int i = 0; i < api_item_count(a); i++) {
        const api_item *item = api_item_number(a, i);
        has_content |= item->kind == RQ_PART_CONTENT;
        if (item->kind == RQ_PART_CALL && !item->cut) {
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

/* OpenAI's schema allows a streamed call no type but "function", so a custom one goes without. */
static void open_item(api_answer *a, const api_item *item)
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

static void add_text(api_answer *a, const api_item *item, rq_string text)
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
static void close_item(api_answer *a, const api_item *item)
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
    .close_item = close_item,
    .add_text = add_text,
    .end_choice = end_choice,
    .beat = beat,
    .fail = openai_fail,
};
