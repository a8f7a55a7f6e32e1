/* OpenAI's /v1/responses, without stored state. */
#include "server/answer.h"
#include "server/settings.h"
#include "server/template.h"
#include "text/json_text.h"

/* The one argument of a tool that takes free text. */
#define FREE_TEXT "input"

/* Neighbouring reasoning, messages and calls of the assistant are one turn. */
static void enter_assistant(api_request *r)
{
    if (!api_in_message(r, RQ_ROLE_ASSISTANT))
        api_add_message(r, RQ_ROLE_ASSISTANT, (rq_string){0});
}

static void read_reasoning(api_request *r, json_object *item)
{
    const char *key = rq_json_length(rq_json_get(item, "content")) ? "content" : "summary";
    json_object *parts = api_field(r, item, key, json_type_array);
    enter_assistant(r);
    for (size_t i = 0; i < rq_json_length(parts); i++)
        api_add_reasoning(r, api_text(r, api_item_at(r, parts, i, key), "text"));
}

static void read_call(api_request *r, json_object *item, bool free_text)
{
    json_object *wrapped = free_text ? api_keep(r, json_object_new_object()) : NULL;
    if (wrapped)
        json_object_object_add(wrapped, FREE_TEXT, json_object_get(rq_json_get(item, "input")));
    enter_assistant(r);
    api_add_call(
        r, api_text(r, item, "call_id"),
        api_flat_name(r, api_text(r, item, "namespace"), api_required_text(r, item, "name")),
        free_text ? api_keep_as_text(r, wrapped) : api_text(r, item, "arguments"));
}

/* Items of tools that OpenAI's servers run are dropped, as those tools are. */
static void read_item(api_request *r, json_object *item)
{
    if (api_is_type(item, "reasoning")) {
        read_reasoning(r, item);
    } else if (api_is_type(item, "function_call") || api_is_type(item, "custom_tool_call")) {
        read_call(r, item, api_is_type(item, "custom_tool_call"));
    } else if (api_is_type(item, "function_call_output") ||
               api_is_type(item, "custom_tool_call_output")) {
        api_add_message(r, RQ_ROLE_TOOL, api_text(r, item, "call_id"));
        api_add_content(r, rq_json_get(item, "output"));
    } else if (api_is_type(item, "message") || !rq_json_get(item, "type")) {
        const rq_role role = api_read_role(r, item);
        if (role == RQ_ROLE_ASSISTANT)
            enter_assistant(r);
        else
            api_add_message(r, role, (rq_string){0});
        api_add_content(r, rq_json_get(item, "content"));
    } else if (api_is_type(item, "item_reference")) {
        api_refuse(
            r, "input",
            "this server stores no items to refer to; set \"store\" to false and send them whole");
    }
}

static json_object *free_text_schema(api_request *r)
{
    return api_keep(r, json_tokener_parse("{\"type\": \"object\", \"properties\": {\"" FREE_TEXT
                                          "\": {\"type\": \"string\"}},"
                                          " \"required\": [\"" FREE_TEXT "\"]}"));
}

static void read_tools(api_request *r, json_object *holder, rq_string group)
{
    json_object *tools = api_field(r, holder, "tools", json_type_array);
    /* Each tool copies its group's name, so one that is refused as too long must end the loop. */
    for (size_t i = 0; i < rq_json_length(tools) && !r->problem.status; i++) {
        json_object *tool = api_item_at(r, tools, i, "tools");
        const api_tool_origin origin = {.group = group, .free_text = api_is_type(tool, "custom")};
        if (api_is_type(tool, "function") || origin.free_text)
            api_add_flat_tool(
                r, tool, origin.free_text ? free_text_schema(r) : rq_json_get(tool, "parameters"),
                origin);
        else if (api_is_type(tool, "namespace") && !group.data)
            read_tools(r, tool, api_required_text(r, tool, "name"));
    }
}

static void read_request(api_request *r)
{
    if (rq_json_get(r->body, "previous_response_id"))
        api_refuse(r, "previous_response_id",
                   "\"previous_response_id\" is not supported: this server stores no responses, so "
                   "send the whole history as \"input\"");
    api_refuse_fields(
        r, (const char *const[]){"conversation", "background", "prompt", "top_logprobs", NULL});
    api_read_generation(r);
    api_read_thinking(r);
    api_add_message(r, RQ_ROLE_SYSTEM, (rq_string){0});
    api_add_text(r, api_text(r, r->body, "instructions"));
    json_object *input = rq_json_get(r->body, "input");
    if (json_object_is_type(input, json_type_string)) {
        api_add_message(r, RQ_ROLE_USER, (rq_string){0});
        api_add_content(r, input);
    } else if (!rq_json_length(input)) {
        api_refuse(r, "input", "\"input\" must be a string or a list of items");
    }
    for (size_t i = 0; i < rq_json_length(input); i++)
        read_item(r, api_item_at(r, input, i, "input"));
    read_tools(r, r->body, (rq_string){0});
    api_read_tool_choice(r);
    json_object *format =
        api_field(r, api_field(r, r->body, "text", json_type_object), "format", json_type_object);
    api_read_format(r, format, format);
}

static const char *const ID_PREFIXES[] = {
    [RQ_PART_REASONING] = "rs_", [RQ_PART_CONTENT] = "msg_", [RQ_PART_CALL] = "fc_"};

static api_tool_origin origin_of(const api_answer *a, const api_item *call)
{
    const api_tool_origin *origin = api_find_origin(a->request, rq_string_in(&call->name));
    return origin ? *origin : (api_tool_origin){.name = rq_string_in(&call->name)};
}

static void write_call(api_answer *a, const api_item *call)
{
    const api_tool_origin origin = origin_of(a, call);
    api_write(&a->out, "'call_id':'call_%r','name':%S,", call->id, origin.name);
    if (origin.group.size)
        api_write(&a->out, "'namespace':%S,", origin.group);
    if (!origin.free_text) {
        api_write(&a->out, "'type':'function_call','arguments':%S}", rq_string_in(&call->text));
        return;
    }
    json_object *arguments;
    rq_json_parse(&arguments, call->text.data, call->text.size, "", NULL);
    api_write(&a->out, "'type':'custom_tool_call','input':%S}",
              rq_json_bytes(rq_json_get(arguments, FREE_TEXT)));
    json_object_put(arguments);
}

static void write_text_part(api_answer *a, const api_item *item)
{
    api_write(&a->out, "{'type':'output_text','text':%S,'annotations':[],'logprobs':[]}",
              rq_string_in(&item->text));
}

/* A client that asks for a summary of the reasoning shows only that, so it gets a copy there. */
static void write_item(api_answer *a, const api_item *item, bool done)
{
    const rq_string text = rq_string_in(&item->text);
    api_write(&a->out, "{'id':'%r%r','status':%s,", ID_PREFIXES[item->kind], item->id,
              done ? "completed" : "in_progress");
    if (item->kind == RQ_PART_CALL) {
        write_call(a, item);
        return;
    }
    if (item->kind == RQ_PART_CONTENT) {
        api_write(&a->out, "'type':'message','role':'assistant','content':[");
        if (done)
            write_text_part(a, item);
    } else {
        api_write(&a->out, "'type':'reasoning','summary':[");
        if (done && rq_json_get(rq_json_get(a->request->body, "reasoning"), "summary"))
            api_write(&a->out, "{'type':'summary_text','text':%S}", text);
        api_write(&a->out,
                  done ? "],'content':[{'type':'reasoning_text','text':%S}" : "],'content':[",
                  text);
    }
    api_write(&a->out, "]}");
}

static const char *status_of(const api_answer *a)
{
    return a->ending == API_UNFINISHED ? "in_progress"
           : a->ending >= API_LENGTH   ? "incomplete"
                                       : "completed";
}

/* A setting as the client sent it, or else `absent`, which is a template. */
static void echo_setting(api_answer *a, const char *key, const char *absent)
{
    json_object *value = rq_json_get(a->request->body, key);
    api_write(&a->out, ",%s:", key);
    api_write(&a->out, value ? "%j" : absent, value);
}

static void write_response(api_answer *a, const api_problem *problem)
{
    const rq_usage *u = &a->usage;
    api_write(&a->out,
              "{'id':'resp_%r','object':'response','created_at':%u,'model':%S,'status':%s,'store':"
              "false,'parallel_tool_calls':%b",
              a->id, a->created, a->model, problem ? "failed" : status_of(a),
              !a->request->single_call);
    echo_setting(a, "tool_choice", "'auto'");
    echo_setting(a, "tools", "[]");
    api_write(&a->out, a->ending >= API_LENGTH
                           ? ",'incomplete_details':{'reason':'max_output_tokens'}"
                           : ",'incomplete_details':null");
    if (problem)
        api_write(&a->out, ",'error':{'code':'server_error','message':%s},'output':[",
                  problem->message);
    else
        api_write(&a->out, ",'error':null,'output':[");
    if (a->ending == API_UNFINISHED) {
        api_write(&a->out, "],'usage':null}");
        return;
    }
    for (int i = 0; i < api_item_count(a); i++) {
        if (!api_item_number(a, i)->cut) {
            api_write_comma(&a->out);
            write_item(a, api_item_number(a, i), true);
        }
    }
    api_write(
        &a->out,
        "],'usage':{'input_tokens':%d,'input_tokens_details':{'cached_tokens':%d},"
        "'output_tokens':%d,'output_tokens_details':{'reasoning_tokens':%d},'total_tokens':%d}}",
        u->prompt_tokens, u->cached_tokens, u->generated_tokens, a->reasoning_tokens,
        u->prompt_tokens + u->generated_tokens);
}

static void write_whole(api_answer *a)
{
    write_response(a, NULL);
}

/* `item` may be NULL. */
static void open_event(api_answer *a, const char *type, const api_item *item)
{
    api_begin_event(a, type);
    api_write(&a->out, "{'type':%s,'sequence_number':%d,", type, a->events);
    if (item)
        api_write(&a->out, "'output_index':%d,'item_id':'%r%r',", item->index,
                  ID_PREFIXES[item->kind], item->id);
    if (item && item->kind != RQ_PART_CALL)
        api_write(&a->out, "'content_index':0,");
}

static void close_event(api_answer *a)
{
    api_write(&a->out, "}");
    api_end_event(a);
}

static void response_event(api_answer *a, const char *type, const api_problem *problem)
{
    open_event(a, type, NULL);
    api_write(&a->out, "'response':");
    write_response(a, problem);
    close_event(a);
}

static void item_event(api_answer *a, const api_item *item, bool done)
{
    open_event(a, done ? "response.output_item.done" : "response.output_item.added", NULL);
    api_write(&a->out, "'output_index':%d,'item':", item->index);
    write_item(a, item, done);
    close_event(a);
}

static void part_event(api_answer *a, const api_item *item, bool done)
{
    if (item->kind != RQ_PART_CONTENT)
        return;
    open_event(a, done ? "response.content_part.done" : "response.content_part.added", item);
    api_write(&a->out, "'part':");
    write_text_part(a, item);
    close_event(a);
}

/* A free-text call has none: its input is known once its arguments are whole. */
static void text_event(api_answer *a, const api_item *item, rq_string text, bool done)
{
    static const char *const TYPES[][2] = {
        [RQ_PART_REASONING] = {"response.reasoning_text.delta", "response.reasoning_text.done"},
        [RQ_PART_CONTENT] = {"response.output_text.delta", "response.output_text.done"},
        [RQ_PART_CALL] = {"response.function_call_arguments.delta",
                          "response.function_call_arguments.done"},
    };
    const bool call = item->kind == RQ_PART_CALL;
    if (call && origin_of(a, item).free_text)
        return;
    open_event(a, TYPES[item->kind][done], item);
    if (item->kind == RQ_PART_CONTENT)
        api_write(&a->out, "'logprobs':[],");
    if (call && done)
        api_write(&a->out, "'name':%S,", origin_of(a, item).name);
    api_write(&a->out, "%s:%S", !done ? "delta" : call ? "arguments" : "text", text);
    close_event(a);
}

static void beat(api_answer *a)
{
    response_event(a, "response.in_progress", NULL);
}

static void begin(api_answer *a)
{
    response_event(a, "response.created", NULL);
    beat(a);
}

static void open_item(api_answer *a, const api_item *item)
{
    item_event(a, item, false);
    part_event(a, item, false);
}

static void add_text(api_answer *a, const api_item *item, rq_string text)
{
    text_event(a, item, text, false);
}

/* Codex runs whatever call is done, so one that is cut off never is. */
static void close_item(api_answer *a, const api_item *item)
{
    if (item->cut)
        return;
    text_event(a, item, rq_string_in(&item->text), true);
    part_event(a, item, true);
    item_event(a, item, true);
}

static void end_choice(api_answer *a)
{
    response_event(a, a->ending >= API_LENGTH ? "response.incomplete" : "response.completed", NULL);
}

static void fail(api_answer *a, const api_problem *problem)
{
    response_event(a, "response.failed", problem);
}

const api_protocol API_RESPONSES = {
    .read = read_request,
    .write_whole = write_whole,
    .begin = begin,
    .open_item = open_item,
    .close_item = close_item,
    .add_text = add_text,
    .end_choice = end_choice,
    .beat = beat,
    .fail = fail,
};
