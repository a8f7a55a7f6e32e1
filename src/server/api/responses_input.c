#include "server/api/responses_input.h"

#include "base/units.h"
#include "server/api/content.h"
#include "server/api/format.h"
#include "server/api/history.h"
#include "server/api/settings.h"
#include "server/api/tools.h"
#include "text/json_text.h"

/* Takes over `value`. */
static void add_if_absent(json_object *object, const char *key, json_object *value)
{
    if (rq_json_get(object, key) || json_object_object_add(object, key, value) != 0)
        json_object_put(value);
}

/* What is left of a namespace's description for its next tool. */
static rq_string carry_on(api_request *r, rq_string description)
{
    enum { MAX_REPEATED_BYTES = 16 << 20 }; /* more than any context holds */
    if (!r->chat.revision->describes_namespace_in_each_tool)
        return (rq_string){0};
    r->repeated_bytes += description.size;
    if (r->repeated_bytes > MAX_REPEATED_BYTES)
        api_refuse(r, "tools",
                   "each tool repeats its namespace's description, and that comes to more than %s",
                   rq_size(MAX_REPEATED_BYTES).text);
    return description;
}

/* How the tools of a list come into the prompt. */
typedef enum {
    DECLARED, /* at the front, unless they say "defer_loading" */
    ADDED,    /* at the front */
    FOUND,    /* after the latest message, which is the result of a search and names them */
} tool_source;

static void read_tool(api_request *r, json_object *tool, api_tool_origin origin, tool_source source,
                      rq_string preface)
{
    origin.free_text = api_is_type(tool, "custom");
    origin.deferred = source == FOUND;
    api_read_flag(r, &origin.deferred, source == DECLARED ? tool : NULL, "defer_loading");
    api_add_flat_tool(r, tool, rq_json_get(tool, "parameters"), origin, preface);
    if (source == FOUND)
        api_add_reference(r, api_flat_name(r, origin.group, api_required_text(r, tool, "name")));
    if (!origin.free_text) {
        add_if_absent(tool, "parameters", NULL);
        add_if_absent(tool, "strict", json_object_new_boolean(false));
    }
}

static void read_tools(api_request *r, json_object *holder, rq_string group, tool_source source)
{
    json_object *tools = api_field(r, holder, "tools", json_type_array);
    rq_string preface = api_text(r, group.data ? holder : NULL, "description");
    /* Each tool copies its group's name, so one that is refused as too long must end the loop. */
    for (size_t i = 0; i < rq_json_length(tools) && !r->problem.status; i++) {
        json_object *tool = api_item_at(r, tools, i, "tools");
        if (api_is_type(tool, "function") || api_is_type(tool, "custom")) {
            read_tool(r, tool, (api_tool_origin){.group = group}, source, preface);
            preface = carry_on(r, preface);
        } else if (api_is_type(tool, "namespace") && !group.data) {
            read_tools(r, tool, api_required_text(r, tool, "name"), source);
            add_if_absent(tool, "description", json_object_new_string(""));
        } else if (api_is_type(tool, "namespace") || !rq_json_get(tool, "type")) {
            api_refuse(r, "tools",
                       "item %zu of \"tools\" must have a \"type\", and namespaces do not nest", i);
        } else if (api_is_type(tool, "tool_search") &&
                   rq_string_is(api_text(r, tool, "execution"), "client")) {
            const api_tool_origin search = {.name = rq_string_of("tool_search"), .searches = true};
            api_add_flat_tool(r, tool, rq_json_get(tool, "parameters"), search, (rq_string){0});
        } else {
            api_drop_tool(r, tool);
        }
    }
}

/* Neighbouring reasoning, messages and calls of the assistant are one turn. */
static void enter_assistant(api_request *r)
{
    if (!api_in_message(r, RQ_ROLE_ASSISTANT))
        api_add_message(r, RQ_ROLE_ASSISTANT, (rq_string){0});
}

/* Returns whether the list `key` had any text. */
static bool read_reasoning(api_request *r, json_object *item, const char *key)
{
    json_object *parts = api_field(r, item, key, json_type_array);
    bool found = false;
    for (size_t i = 0; i < rq_json_length(parts); i++) {
        const rq_string text = api_text(r, api_item_at(r, parts, i, key), "text");
        if (text.size) {
            enter_assistant(r);
            api_add_reasoning(r, text);
            found = true;
        }
    }
    return found;
}

static void read_call(api_request *r, json_object *item, bool free_text)
{
    enter_assistant(r);
    api_add_call(
        r, api_text(r, item, "call_id"),
        api_flat_name(r, api_text(r, item, "namespace"), api_required_text(r, item, "name")),
        free_text ? api_free_text_arguments(r, rq_json_get(item, "input"))
                  : api_text(r, item, "arguments"));
}

/* The first of `keys`, a list that ends with NULL, that `item` has. */
static json_object *first_member(json_object *item, const char *const *keys)
{
    while (keys[1] && !rq_json_get(item, *keys))
        keys++;
    return rq_json_get(item, *keys);
}

static rq_string as_text(api_request *r, json_object *value)
{
    return json_object_is_type(value, json_type_string) ? rq_json_bytes(value)
                                                        : api_keep_as_text(r, value);
}

/* Each of OpenAI's built-in tools has a form of its own, which the model reads as JSON. */
static void read_built_in_output(api_request *r, rq_string call_id, json_object *output)
{
    api_add_message(r, RQ_ROLE_TOOL, call_id);
    if (api_is_type(output, "computer_screenshot"))
        api_add_content(r, output);
    else if (output)
        api_add_text(r, as_text(r, output));
}

/* One that the client ran has a "call_id", and its output follows. One that OpenAI's servers ran
 * holds its own output, or else has nothing to tell the model. */
static void read_built_in_call(api_request *r, json_object *item)
{
    json_object *arguments = first_member(
        item, (const char *const[]){"arguments", "action", "operation", "queries", "code", NULL});
    json_object *output =
        first_member(item, (const char *const[]){"output", "outputs", "results", "error", NULL});
    const rq_string call_id = api_text(r, item, "call_id"), name = api_text(r, item, "name");
    if (!call_id.data && !output)
        return;
    const rq_string type = api_text(r, item, "type");
    enter_assistant(r);
    api_add_call(r, call_id, name.data ? name : (rq_string){type.data, type.size - strlen("_call")},
                 arguments ? as_text(r, arguments) : rq_string_of("{}"));
    if (output)
        read_built_in_output(r, call_id, output);
}

/* A search that OpenAI's servers ran has no "call_id", and leaves only its tools in the prompt. */
static void read_search_output(api_request *r, json_object *item)
{
    const rq_string call_id = api_text(r, item, "call_id");
    if (call_id.data)
        api_add_message(r, RQ_ROLE_TOOL, call_id);
    read_tools(r, item, (rq_string){0}, call_id.data ? FOUND : ADDED);
}

static void read_message(api_request *r, json_object *item, rq_role role)
{
    if (role == RQ_ROLE_ASSISTANT)
        enter_assistant(r);
    else
        api_add_message(r, role, (rq_string){0});
    api_add_content(r, rq_json_get(item, "content"));
}

static void read_item(api_request *r, json_object *item)
{
    if (api_is_type(item, "additional_tools"))
        read_tools(r, item, (rq_string){0}, ADDED);

    if (api_is_type(item, "message") || !rq_json_get(item, "type")) {
        read_message(r, item, api_read_role(r, item));
    } else if (api_is_type(item, "tool_search_output")) {
        read_search_output(r, item);
    } else if (api_is_type(item, "reasoning")) {
        if (!read_reasoning(r, item, "content"))
            read_reasoning(r, item, "summary");
    } else if (api_is_type(item, "function_call") || api_is_type(item, "custom_tool_call")) {
        read_call(r, item, api_is_type(item, "custom_tool_call"));
    } else if (api_is_type(item, "function_call_output") ||
               api_is_type(item, "custom_tool_call_output")) {
        api_add_result(r, api_text(r, item, "call_id"), item, rq_json_get(item, "output"));
    } else if (api_type_ends(item, "_call")) {
        read_built_in_call(r, item);
    } else if (api_type_ends(item, "_output")) {
        const rq_string call_id = api_text(r, item, "call_id");
        if (call_id.data || rq_json_get(item, "output"))
            read_built_in_output(r, call_id, rq_json_get(item, "output"));
    } else if (api_is_type(item, "compaction")) {
        api_refuse(r, "input",
                   "an item of the type compaction stands for history that only OpenAI's servers "
                   "can read; send the items whole");
    } else if (rq_json_get(item, "content")) {
        read_message(r, item, RQ_ROLE_USER);
    } else if (rq_json_get(item, "text")) { /* a part, without its message */
        api_add_message(r, RQ_ROLE_USER, (rq_string){0});
        api_add_content(r, item);
    }
}

static void refuse_unsupported(api_request *r)
{
    api_refuse_fields(
        r, r->body,
        (const char *const[]){"conversation", "background", "prompt", "top_logprobs", NULL});
    json_object *include = api_field(r, r->body, "include", json_type_array);
    for (size_t i = 0; i < rq_json_length(include); i++)
        if (rq_string_is(rq_json_bytes(json_object_array_get_idx(include, i)),
                         "message.output_text.logprobs"))
            api_refuse(r, "include", "log-probabilities are given by /v1/chat/completions");
}

/* Returns the items, with each reference replaced by what it stands for. */
static json_object *read_input(api_request *r, bool may_be_empty)
{
    json_object *input = rq_json_get(r->body, "input");
    json_object *items = api_keep(r, json_object_new_array());
    if (json_object_is_type(input, json_type_string)) {
        json_object *message = api_keep(r, json_tokener_parse("{\"role\": \"user\"}"));
        if (!message || !items)
            return NULL;
        json_object_object_add(message, "content", json_object_get(input));
        json_object_array_add(items, json_object_get(message));
        r->place = 1;
        read_item(r, message);
        return items;
    }
    if (!rq_json_length(input) &&
        !(may_be_empty && (!input || json_object_is_type(input, json_type_array))))
        api_refuse(r, "input", "\"input\" must be a string or a list of items");
    for (size_t i = 0; i < rq_json_length(input) && !r->problem.status; i++) {
        json_object *item = responses_resolve_item(r, api_item_at(r, input, i, "input"));
        json_object_array_add(items, json_object_get(item));
        r->place = i + 1;
        read_item(r, item);
    }
    return items;
}

void responses_read_request(api_request *r)
{
    refuse_unsupported(r);
    api_field(r, r->body, "metadata", json_type_object);
    api_field(r, r->body, "text", json_type_object);
    api_read_generation(r, r->body);
    api_read_thinking(r, API_OPENAI);
    read_tools(r, r->body, (rq_string){0}, DECLARED);
    api_add_system_text(r);
    json_object *earlier = responses_recall_conversation(r);
    for (size_t i = 0; i < rq_json_length(earlier); i++)
        read_item(r, json_object_array_get_idx(earlier, i));
    json_object *input = read_input(r, earlier != NULL);
    bool stored = true;
    api_read_flag(r, &stored, r->body, "store");
    r->to_store = stored && api_store_capacity(r->store) ? input : NULL;
    api_read_tool_choice(r);
    api_read_format(r);
}
