#include "server/api/request.h"

#include <limits.h>

#include "text/json_text.h"

void api_request_start(api_request *r, json_object *body, const api_defaults *defaults)
{
    *r = (api_request){
        .body = body,
        .defaults = defaults,
        .made = json_object_new_array(),
        .samples = 1,
        .max_tokens = INT_MAX,
        .sampling = defaults->sampling,
        .top_p_given = defaults->top_p_given,
        .top_logprobs = API_NO_LOGPROBS,
        .chat = {.thinking = defaults->thinking,
                 .effort = defaults->effort,
                 .revision = defaults->revision},
        .demands = {.reasoning_budget = defaults->reasoning_budget},
    };
}

/* All of a request's buffers, as the items of an array. */
#define BUFFERS_OF(r)                                                                              \
    &(r)->messages, &(r)->calls, &(r)->references, &(r)->tools, &(r)->origins, &(r)->biases,       \
        &(r)->answers, &(r)->contents, &(r)->reasonings, &(r)->dropped_tools

void api_request_free(api_request *r)
{
    json_object_put(r->body);
    json_object_put(r->made);
    rq_buffer *buffers[] = {BUFFERS_OF(r)};
    for (size_t i = 0; i < RQ_COUNT(buffers); i++)
        rq_buffer_free(buffers[i]);
}

json_object *api_field(api_request *r, json_object *object, const char *key, json_type type)
{
    json_object *value = rq_json_member(object, key, type);
    if (!value && rq_json_get(object, key))
        api_refuse(r, key, "\"%s\" must be of type %s", key, json_type_to_name(type));
    return value;
}

rq_string api_text(api_request *r, json_object *object, const char *key)
{
    json_object *value = api_field(r, object, key, json_type_string);
    return value ? rq_json_bytes(value) : (rq_string){0};
}

rq_string api_required_text(api_request *r, json_object *object, const char *key)
{
    const rq_string text = api_text(r, object, key);
    if (text.data)
        return text;
    api_refuse(r, key, "a \"%s\" is missing", key);
    return rq_string_of("");
}

void api_read_flag(api_request *r, bool *out, json_object *object, const char *key)
{
    rq_json_to_bool(out, api_field(r, object, key, json_type_boolean));
}

/* With no upper limit, what an int cannot hold is as good as INT_MAX. */
void api_read_integer(api_request *r, int *out, json_object *object, const char *key, int min,
                      int max)
{
    json_object *value = rq_json_get(object, key);
    int64_t integer;
    if (rq_json_to_integer(&integer, value) && integer >= min && (integer <= max || max == INT_MAX))
        *out = (int)RQ_MIN(integer, INT_MAX);
    else if (value && max == INT_MAX)
        api_refuse(r, key, "\"%s\" must be an integer of %d or more", key, min);
    else if (value)
        api_refuse(r, key, "\"%s\" must be an integer from %d to %d", key, min, max);
}

void api_read_number(api_request *r, float *out, json_object *object, const char *key, double min,
                     double max)
{
    json_object *value = rq_json_get(object, key);
    double number;
    if (rq_json_to_number(&number, value) && number >= min && number <= max)
        *out = (float)number;
    else if (value)
        api_refuse(r, key, "\"%s\" must be a number from %g to %g", key, min, max);
}

bool api_is_type(json_object *object, const char *type)
{
    return !strcmp(rq_json_text(object, "type", ""), type);
}

bool api_type_ends(json_object *object, const char *ending)
{
    const char *type = rq_json_text(object, "type", "");
    return strlen(type) >= strlen(ending) && !strcmp(type + strlen(type) - strlen(ending), ending);
}

json_object *api_item_at(api_request *r, json_object *array, size_t index, const char *key)
{
    json_object *item = json_object_array_get_idx(array, index);
    if (!json_object_is_type(item, json_type_object))
        api_refuse(r, key, "item %zu of \"%s\" must be an object", index, key);
    return item;
}

json_object *api_keep(api_request *r, json_object *value)
{
    if (value && r->made && json_object_array_add(r->made, value) == 0)
        return value;
    json_object_put(value);
    api_fail_memory(&r->problem);
    return NULL;
}

json_object *api_keep_text(api_request *r, rq_buffer *text)
{
    json_object *kept =
        text->failed ? NULL : json_object_new_string_len(rq_string_in(text).data, (int)text->size);
    rq_buffer_free(text);
    return api_keep(r, kept);
}

rq_string api_keep_as_text(api_request *r, json_object *value)
{
    rq_buffer text = {0};
    rq_json_dump(&text, value);
    return rq_json_bytes(api_keep_text(r, &text));
}

static rq_message *latest_message(const api_request *r)
{
    return r->messages.size ? (rq_message *)(r->messages.data + r->messages.size) - 1 : NULL;
}

void api_add_message(api_request *r, rq_role role, rq_string call_id)
{
    rq_buffer_append(&r->messages,
                     &(rq_message){.role = role, .call_id = call_id, .place = r->place},
                     sizeof(rq_message));
    r->has_content = r->has_reasoning = false;
}

void api_drop_empty_message(api_request *r)
{
    if (latest_message(r) && !r->has_content && !r->has_reasoning && !latest_message(r)->call_count)
        rq_buffer_truncate(&r->messages, r->messages.size - sizeof(rq_message));
}

bool api_in_message(const api_request *r, rq_role role)
{
    return latest_message(r) && latest_message(r)->role == role;
}

static void join(rq_buffer *texts, rq_string *joined, bool *begun, rq_string text)
{
    const size_t before = texts->size;
    rq_buffer_puts(texts, *begun ? "\n\n" : "");
    rq_buffer_append(texts, text.data, text.size);
    joined->size += texts->size - before;
    *begun = true;
}

/* Claude Code opens its system text with a line that changes on every request, and would void the
 * cache. DeepSeek's own API drops it too. */
void api_add_text(api_request *r, rq_string text)
{
    const bool first = r->messages.size == sizeof(rq_message) && !r->has_content;
    if (first && api_in_message(r, RQ_ROLE_SYSTEM) &&
        rq_string_starts(text, rq_string_of("x-anthropic-billing-header"))) {
        const char *line_end = memchr(text.data, '\n', text.size);
        text = rq_string_after(text, line_end ? (size_t)(line_end - text.data) + 1 : text.size);
        if (!text.size)
            return;
    }
    if (latest_message(r))
        join(&r->contents, &latest_message(r)->content, &r->has_content, text);
}

void api_add_reasoning(api_request *r, rq_string text)
{
    if (latest_message(r) && text.size)
        join(&r->reasonings, &latest_message(r)->reasoning, &r->has_reasoning, text);
}

void api_add_call(api_request *r, rq_string id, rq_string name, rq_string arguments)
{
    rq_buffer_append(&r->calls, &(rq_call){id, name, arguments}, sizeof(rq_call));
    if (latest_message(r))
        latest_message(r)->call_count++;
}

void api_add_reference(api_request *r, rq_string name)
{
    api_add_text(r, name);
    if (!latest_message(r) || !name.size)
        return;
    rq_buffer_append(&r->references, &name, sizeof name);
    latest_message(r)->reference_count++;
}

json_object *api_read_messages(api_request *r)
{
    json_object *messages = api_field(r, r->body, "messages", json_type_array);
    if (!rq_json_length(messages))
        api_refuse(r, "messages", "the request has no messages");
    return messages;
}

rq_role api_read_role(api_request *r, json_object *message)
{
    static const struct {
        const char *name;
        rq_role role;
    } ROLES[] = {{"user", RQ_ROLE_USER},     {"assistant", RQ_ROLE_ASSISTANT},
                 {"system", RQ_ROLE_SYSTEM}, {"developer", RQ_ROLE_SYSTEM},
                 {"tool", RQ_ROLE_TOOL},     {"latest_reminder", RQ_ROLE_REMINDER}};
    const rq_string name = api_required_text(r, message, "role");
    for (size_t i = 0; i < RQ_COUNT(ROLES); i++)
        if (rq_string_is(name, ROLES[i].name))
            return ROLES[i].role;
    api_refuse(r, "role", "unknown role \"%.40s\": use system, developer, user, assistant or tool",
               name.data);
    return RQ_ROLE_USER;
}

static const rq_tool *find_tool(const api_request *r, rq_string name)
{
    for (size_t i = 0; i < r->chat.tool_count; i++)
        if (!rq_string_compare(r->chat.tools[i].name, name))
            return &r->chat.tools[i];
    return NULL;
}

const api_tool_origin *api_find_origin(const api_request *r, rq_string flat_name)
{
    const rq_tool *tool = find_tool(r, flat_name);
    return tool ? (const api_tool_origin *)r->origins.data + (tool - r->chat.tools) : NULL;
}

/* The buffers have stopped moving, so messages can point into them. */
static void link_messages(api_request *r)
{
    rq_message *messages = (rq_message *)r->messages.data;
    r->chat.messages = messages;
    r->chat.message_count = r->messages.size / sizeof *messages;
    const char *content = rq_string_in(&r->contents).data,
               *reasoning = rq_string_in(&r->reasonings).data;
    for (size_t i = 0, calls = 0, references = 0; i < r->chat.message_count; i++) {
        messages[i].content.data = content;
        messages[i].reasoning.data = reasoning;
        messages[i].calls = messages[i].call_count ? (const rq_call *)r->calls.data + calls : NULL;
        if (messages[i].reference_count)
            messages[i].references = (const rq_string *)r->references.data + references;
        references += messages[i].reference_count;
        content += messages[i].content.size;
        reasoning += messages[i].reasoning.size;
        calls += messages[i].call_count;
    }
}

static bool is_referred_to(const api_request *r, rq_string name)
{
    const rq_string *references = (const rq_string *)r->references.data;
    for (size_t i = 0; i < r->references.size / sizeof *references; i++)
        if (!rq_string_compare(references[i], name))
            return true;
    return false;
}

/* A tool is not deferred if the model could never find it, or must call it before it has. */
static void show_unfindable_tools(api_request *r)
{
    rq_tool *tools = (rq_tool *)r->tools.data;
    for (size_t i = 0; i < r->chat.tool_count; i++)
        if (r->provider_searches ||
            (&tools[i] == r->demands.only_tool && !is_referred_to(r, tools[i].name)))
            tools[i].deferred = false;
}

void api_request_end(api_request *r)
{
    static const float TOP_P_WITH_TOOLS = 0.95F; /* DeepSeek's advice for agents */
    const rq_buffer *buffers[] = {BUFFERS_OF(r)};
    for (size_t i = 0; i < RQ_COUNT(buffers); i++)
        if (buffers[i]->failed)
            api_fail_memory(&r->problem);
    if (r->problem.status)
        return;
    link_messages(r);
    r->sampling.biases = (const rq_bias *)r->biases.data;
    r->sampling.bias_count = r->biases.size / sizeof(rq_bias);
    r->chat.tools = (const rq_tool *)r->tools.data;
    r->chat.tool_count = r->tools_off ? 0 : r->tools.size / sizeof(rq_tool);
    if (r->chat.tool_count && r->sampling.top_p == 1 && !r->top_p_given)
        r->sampling.top_p = TOP_P_WITH_TOOLS;
    if (r->defaults->max_tokens)
        r->max_tokens = RQ_MIN(r->max_tokens, r->defaults->max_tokens);
    r->demands.answers = (const rq_string *)r->answers.data;
    r->demands.answer_count = r->answers.size / sizeof(rq_string);
    if (r->forced_tool.data && !(r->demands.only_tool = find_tool(r, r->forced_tool)))
        api_refuse(r, "tool_choice",
                   "\"tool_choice\" names \"%.100s\", which is not among the tools",
                   r->forced_tool.data);
    if (r->demands.must_call && !r->chat.tool_count)
        api_refuse(r, "tool_choice", "\"tool_choice\" demands a call, but there are no tools");
    if (!r->prompts && !r->chat.message_count && !r->asks_nothing)
        api_refuse(r, "messages", "the request has no messages");
    show_unfindable_tools(r);
}
