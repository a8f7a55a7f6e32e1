#include "server/api/chat_input.h"

#include "format/chat_literals.h"
#include "server/api/content.h"
#include "server/api/format.h"
#include "server/api/settings.h"
#include "server/api/tools.h"
#include "text/json_text.h"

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

void chat_read_tools(api_request *r, json_object *holder)
{
    json_object *tools = api_field(r, holder, "tools", json_type_array);
    for (size_t i = 0; i < rq_json_length(tools); i++) {
        json_object *tool = api_item_at(r, tools, i, "tools");
        json_object *function = api_field(r, tool, "function", json_type_object);
        json_object *custom = api_field(r, tool, "custom", json_type_object);
        bool strict = false;
        api_read_flag(r, &strict, tool, "strict");
        api_read_flag(r, &strict, function, "strict");
        api_tool_origin origin = {.free_text = !function};
        api_read_flag(r, &origin.deferred, tool, "defer_loading");
        api_read_flag(r, &origin.deferred, function ? function : custom, "defer_loading");
        if (function) {
            json_object_object_del(function, "defer_loading"); /* the model is shown the rest */
            api_add_tool(r, function, strict, origin);
        } else if (custom) {
            api_add_flat_tool(r, custom, NULL, origin, (rq_string){0});
        } else {
            api_refuse(r, "tools", "item %zu of \"tools\" must have a \"function\" or a \"custom\"",
                       i);
        }
    }
}

void chat_read_message(api_request *r, json_object *message)
{
    const rq_role role = api_read_role(r, message);
    json_object *content = rq_json_get(message, "content");
    r->chat.continues = false;
    chat_read_tools(r, message); /* where DeepSeek's own encoder takes them */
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

void chat_read_request(api_request *r)
{
    api_refuse_fields(
        r, r->body,
        (const char *const[]){"functions", "audio", "web_search_options", "echo", NULL});
    api_read_generation(r, r->body);
    api_read_thinking(r, API_OPENAI);
    chat_read_tools(r, r->body);
    api_add_system_text(r);
    json_object *messages = api_read_messages(r);
    for (size_t i = 0; i < rq_json_length(messages); i++) {
        r->place = i + 1;
        chat_read_message(r, api_item_at(r, messages, i, "messages"));
    }
    api_read_flag(r, &r->chat.continues, r->chat.continues ? NULL : r->body,
                  "continue_final_message");
    bool opens_reply = true;
    api_read_flag(r, &opens_reply, r->body, "add_generation_prompt");
    if (!opens_reply && !r->chat.continues)
        api_refuse(r, "add_generation_prompt",
                   "\"add_generation_prompt\" may be false only with \"continue_final_message\"");
    api_read_tool_choice(r);
    api_read_format(r);
    api_read_logprobs(r);
}
