/* Anthropic's /v1/messages. */
#include "server/api/answer.h"
#include "server/api/content.h"
#include "server/api/format.h"
#include "server/api/settings.h"
#include "server/api/tools.h"
#include "server/json_writer.h"

/* Clients hand a signature back unread, and want one to be there. */
#define SIGNATURE "rorqual"

/* A tool with a type of its own is one that Anthropic's servers would run or describe. */
static void read_tools(api_request *r)
{
    json_object *tools = api_field(r, r->body, "tools", json_type_array);
    for (size_t i = 0; i < rq_json_length(tools); i++) {
        json_object *tool = api_item_at(r, tools, i, "tools");
        api_tool_origin origin = {0};
        api_read_flag(r, &origin.deferred, tool, "defer_loading");
        if (!rq_json_get(tool, "type") || api_is_type(tool, "custom"))
            api_add_flat_tool(r, tool, api_field(r, tool, "input_schema", json_type_object), origin,
                              (rq_string){0});
        else
            api_drop_tool(r, tool);
    }
}

static void read_request(api_request *r)
{
    api_refuse_fields(r, r->body, (const char *const[]){"mcp_servers", "container", NULL});
    api_read_generation(r, r->body);
    api_read_thinking(r, API_ANTHROPIC);
    api_add_system_text(r);
    json_object *messages = api_read_messages(r);
    for (size_t i = 0; i < rq_json_length(messages); i++) {
        json_object *message = api_item_at(r, messages, i, "messages");
        r->place = i + 1;
        api_add_message(r, api_read_role(r, message), (rq_string){0});
        api_add_content(r, rq_json_get(message, "content"));
    }
    r->chat.continues = api_in_message(r, RQ_ROLE_ASSISTANT);
    read_tools(r);
    api_read_tool_choice(r);
    api_read_format(r);
}

static void write_ending(api_answer *a)
{
    static const char *const REASONS[] = {[API_END_OF_TURN] = "end_turn",
                                          [API_STOP_STRING] = "stop_sequence",
                                          [API_CALLS] = "tool_use",
                                          [API_LENGTH] = "max_tokens",
                                          [API_CONTEXT_FULL] = "model_context_window_exceeded"};
    api_write(&a->out, "'stop_reason':%s,'stop_sequence':", REASONS[a->ending]);
    api_write(&a->out, a->ending == API_STOP_STRING ? "%S" : "null", a->stop);
}

/* Here the input's count leaves out what was cached. */
static void write_usage(api_answer *a)
{
    api_write(&a->out,
              ",'usage':{'input_tokens':%d,'cache_read_input_tokens':%d,'cache_creation_input_"
              "tokens':0,'output_tokens':%d}",
              a->usage.prompt_tokens - a->usage.cached_tokens, a->usage.cached_tokens,
              a->usage.generated_tokens);
}

static void write_block(api_answer *a, const api_item *item, bool whole)
{
    const rq_string text = rq_string_in(&item->text);
    if (item->kind == RQ_PART_REASONING)
        api_write(&a->out, "{'type':'thinking','thinking':%S,'signature':%s}", text,
                  whole ? SIGNATURE : "");
    else if (item->kind == RQ_PART_CONTENT)
        api_write(&a->out, "{'type':'text','text':%S}", text);
    else
        api_write(&a->out, "{'type':'tool_use','id':'toolu_%r','name':%S,'input':%r}", item->id,
                  rq_string_in(&item->name), whole ? text.data : "{}");
}

static void write_message(api_answer *a)
{
    api_write(&a->out, "{'id':'msg_%r','type':'message','role':'assistant','model':%S,'content':[",
              a->id, a->model);
    for (const api_item *item = NULL; (item = api_next_item(a, item));) {
        api_write_comma(&a->out);
        write_block(a, item, true);
    }
    api_write(&a->out, "],");
    write_ending(a);
    write_usage(a);
    api_write(&a->out, "}");
}

static void start_message(api_answer *a)
{
    api_open_event(a, "message_start");
    api_write(&a->out, ",'message':");
    write_message(a);
    api_close_event(a);
}

static void start_block(api_answer *a, const api_item *item)
{
    api_open_event(a, "content_block_start");
    api_write(&a->out, ",'index':%d,'content_block':", item->index);
    write_block(a, item, false);
    api_close_event(a);
}

static void write_delta(api_answer *a, const api_item *item, const char *type, const char *key,
                        rq_string text)
{
    api_open_event(a, "content_block_delta");
    api_write(&a->out, ",'index':%d,'delta':{'type':%s,%s:%S}", item->index, type, key, text);
    api_close_event(a);
}

static void extend_block(api_answer *a, const api_item *item, rq_string text)
{
    static const char *const DELTAS[][2] = {[RQ_PART_REASONING] = {"thinking_delta", "thinking"},
                                            [RQ_PART_CONTENT] = {"text_delta", "text"},
                                            [RQ_PART_CALL] = {"input_json_delta", "partial_json"}};
    write_delta(a, item, DELTAS[item->kind][0], DELTAS[item->kind][1], text);
}

static void stop_block(api_answer *a, const api_item *item)
{
    if (item->kind == RQ_PART_REASONING)
        write_delta(a, item, "signature_delta", "signature", rq_string_of(SIGNATURE));
    api_open_event(a, "content_block_stop");
    api_write(&a->out, ",'index':%d", item->index);
    api_close_event(a);
}

/* Claude Code gives up on a stream of nothing but pings; an empty delta in an open block holds it.
 */
static void write_empty_delta(api_answer *a)
{
    if (api_item_count(a))
        extend_block(a, api_item_number(a, api_item_count(a) - 1), rq_string_of(""));
    else
        api_answer_add(a, a->starts_reasoning ? RQ_PART_REASONING : RQ_PART_CONTENT,
                       rq_string_of(""));
}

static void stop_message(api_answer *a)
{
    api_open_event(a, "message_delta");
    api_write(&a->out, ",'delta':{");
    write_ending(a);
    api_write(&a->out, "}");
    write_usage(a);
    api_close_event(a);
    api_open_event(a, "message_stop");
    api_close_event(a);
}

static void write_error(api_answer *a, const api_problem *problem)
{
    api_begin_event(a, "error");
    api_write_problem(&a->out, problem, API_ANTHROPIC);
    api_end_event(a);
}

const api_protocol API_MESSAGES = {
    .read = read_request,
    .write_whole = write_message,
    .stream_type = API_EVENT_STREAM,
    .begin_choice = start_message,
    .open_item = start_block,
    .close_item = stop_block,
    .add_text = extend_block,
    .end_choice = stop_message,
    .beat = write_empty_delta,
    .fail = write_error,
};
