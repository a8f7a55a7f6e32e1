#include "server/api/tools.h"

#include "server/json_writer.h"
#include "text/json_text.h"

/* The earlier tool that is the same as `tool`, or NULL. */
static rq_tool *find_repeat(api_request *r, const rq_tool *tool)
{
    if (!r->tools_by_name && !(r->tools_by_name = api_keep(r, json_object_new_object())))
        return NULL;
    json_object *index = rq_json_get(r->tools_by_name, tool->name.data);
    if (!index)
        json_object_object_add(r->tools_by_name, tool->name.data,
                               json_object_new_uint64(r->tools.size / sizeof *tool));
    if (!index || r->tools.failed)
        return NULL;
    rq_tool *earlier = (rq_tool *)r->tools.data + json_object_get_uint64(index);
    return json_object_equal(earlier->function, tool->function) ? earlier : NULL;
}

void api_add_tool(api_request *r, json_object *function, bool strict, api_tool_origin origin)
{
    enum { MAX_NAME = 256 };
    const rq_tool tool = {.name = api_required_text(r, function, "name"),
                          .function = function,
                          .parameters = api_field(r, function, "parameters", json_type_object),
                          .strict = strict,
                          .free_text = origin.free_text,
                          .deferred = origin.deferred};
    if (!tool.name.size || tool.name.size > MAX_NAME ||
        strcspn(tool.name.data, "\"\n") < tool.name.size)
        api_refuse(r, "tools", "a tool's name must have 1 to %d bytes, and no quote or line break",
                   MAX_NAME);
    rq_tool *earlier = find_repeat(r, &tool);
    if (earlier) {
        earlier->deferred &= tool.deferred;
        return;
    }
    origin.name = origin.name.data ? origin.name : tool.name;
    rq_buffer_append(&r->tools, &tool, sizeof tool);
    rq_buffer_append(&r->origins, &origin, sizeof origin);
}

void api_drop_tool(api_request *r, json_object *tool)
{
    enum { MOST_LISTED_BYTES = 256 };
    const char *type = rq_json_text(tool, "type", "");
    r->provider_searches |= strstr(type, "tool_search") != NULL;
    if (r->dropped_tools.size < MOST_LISTED_BYTES)
        rq_buffer_printf(&r->dropped_tools, "%s%.64s", r->dropped_tools.size ? ", " : "", type);
}

rq_string api_flat_name(api_request *r, rq_string group, rq_string name)
{
    if (!group.size)
        return name;
    rq_buffer flat = {0};
    rq_buffer_printf(&flat, "%s%s%s", group.data, r->chat.revision->namespace_separator, name.data);
    return rq_json_bytes(api_keep_text(r, &flat));
}

static void add_paragraph(rq_buffer *out, const char *opening, rq_string text)
{
    if (!text.size)
        return;
    rq_buffer_puts(out, out->size ? "\n\n" : "");
    rq_buffer_puts(out, opening);
    rq_buffer_append(out, text.data, text.size);
}

/* The chat format has only the description to say what else a tool's declaration does. */
static json_object *describe(api_request *r, json_object *tool, rq_string preface)
{
    json_object *format = api_field(r, tool, "format", json_type_object);
    json_object *grammar = rq_json_get(format, "grammar") ? rq_json_get(format, "grammar") : format;
    json_object *examples = api_field(r, tool, "input_examples", json_type_array);
    rq_buffer text = {0};
    const rq_string own = api_text(r, tool, "description");
    if (preface.size && r->chat.revision->describes_namespace_in_each_tool) {
        rq_buffer_append(&text, preface.data, preface.size);
        rq_buffer_puts(&text, "\n");
        rq_buffer_append(&text, own.data, own.size);
    } else {
        add_paragraph(&text, "About this tool's group: ", preface);
        add_paragraph(&text, "", own);
    }
    add_paragraph(&text,
                  rq_string_is(api_text(r, grammar, "syntax"), "regex")
                      ? "The input must match this regular expression:\n"
                      : "The input must follow this Lark grammar:\n",
                  api_text(r, grammar, "definition"));
    if (rq_json_length(examples))
        add_paragraph(&text, "Examples of arguments: ", api_keep_as_text(r, examples));
    return text.size || text.failed ? api_keep_text(r, &text) : rq_json_get(tool, "description");
}

void api_add_flat_tool(api_request *r, json_object *tool, json_object *parameters,
                       api_tool_origin origin, rq_string preface)
{
    static const char FREE_TEXT_SCHEMA[] =
        "{\"type\": \"object\", \"properties\": {\"" RQ_FREE_TEXT "\": {\"type\": \"string\"}},"
        " \"required\": [\"" RQ_FREE_TEXT "\"]}";
    json_object *function = api_keep(r, json_object_new_object());
    if (!function)
        return;
    origin.name = origin.name.data ? origin.name : api_required_text(r, tool, "name");
    const rq_string name = api_flat_name(r, origin.group, origin.name);
    json_object_object_add(function, "name", json_object_new_string_len(name.data, (int)name.size));
    json_object *description = describe(r, tool, preface);
    if (description)
        json_object_object_add(function, "description", json_object_get(description));
    if (origin.free_text)
        parameters = r->free_text_schema = r->free_text_schema
                                               ? r->free_text_schema
                                               : api_keep(r, json_tokener_parse(FREE_TEXT_SCHEMA));
    if (parameters)
        json_object_object_add(function, "parameters", json_object_get(parameters));
    bool strict = false;
    api_read_flag(r, &strict, tool, "strict");
    api_add_tool(r, function, strict, origin);
}

/* Chat wraps the details of a choice in a member that has its type's name; Responses does not. */
static json_object *details_of(json_object *choice)
{
    json_object *wrapped = rq_json_get(choice, rq_json_text(choice, "type", ""));
    return wrapped ? wrapped : choice;
}

static bool names_a_tool(json_object *choice)
{
    return api_is_type(choice, "function") || api_is_type(choice, "custom") ||
           api_is_type(choice, "tool");
}

static rq_string chosen_name(api_request *r, json_object *choice)
{
    return api_flat_name(r, api_text(r, details_of(choice), "namespace"),
                         api_required_text(r, details_of(choice), "name"));
}

/* The others stay in the prompt, so that it keeps its cache from one choice to the next. */
static void read_allowed_tools(api_request *r, json_object *allowed)
{
    const rq_string mode = api_text(r, allowed, "mode");
    json_object *list = api_field(r, allowed, "tools", json_type_array);
    json_object *names = api_keep(r, json_object_new_object());
    json_object *groups = api_keep(r, json_object_new_object());
    r->demands.must_call = rq_string_is(mode, "required");
    if (!list || (mode.data && !r->demands.must_call && !rq_string_is(mode, "auto")))
        api_refuse(
            r, "tool_choice",
            "\"allowed_tools\" takes a list of \"tools\", and the \"mode\" auto or required");
    for (size_t i = 0; i < rq_json_length(list) && !r->problem.status; i++) {
        json_object *choice = api_item_at(r, list, i, "tools");
        if (api_is_type(choice, "namespace"))
            json_object_object_add(groups, api_required_text(r, choice, "name").data, NULL);
        if (!names_a_tool(choice) && rq_json_get(choice, "type"))
            continue;
        const char *name = chosen_name(r, choice).data;
        json_object_object_add(names, name, NULL);
        if (!rq_json_get(r->tools_by_name, name))
            api_refuse(r, "tool_choice",
                       "\"tool_choice\" allows \"%.100s\", which is not among the tools", name);
    }
    rq_tool *tools = (rq_tool *)r->tools.data;
    const api_tool_origin *origins = (const api_tool_origin *)r->origins.data;
    for (size_t i = 0; i < r->tools.size / sizeof *tools && !r->origins.failed; i++)
        tools[i].barred = !json_object_object_get_ex(names, tools[i].name.data, NULL) &&
                          !(origins[i].group.size &&
                            json_object_object_get_ex(groups, origins[i].group.data, NULL));
}

void api_read_tool_choice(api_request *r)
{
    json_object *choice = rq_json_get(r->body, "tool_choice");
    const char *word = json_object_is_type(choice, json_type_string)
                           ? json_object_get_string(choice)
                           : rq_json_text(choice, "type", choice ? "" : "auto");
    r->tools_off = !strcmp(word, "none");
    r->demands.must_call =
        names_a_tool(choice) || !strcmp(word, "required") || !strcmp(word, "any");
    if (names_a_tool(choice))
        r->forced_tool = chosen_name(r, choice);
    else if (!strcmp(word, "allowed_tools"))
        read_allowed_tools(r, details_of(choice));
    else if (!r->tools_off && !r->demands.must_call && strcmp(word, "auto") != 0)
        api_refuse(r, "tool_choice",
                   "\"tool_choice\" must be auto, none, required, allowed_tools, or one function");

    bool parallel = true;
    api_read_flag(r, &parallel, r->body, "parallel_tool_calls");
    r->single_call = !parallel;
    api_read_flag(r, &r->single_call, choice, "disable_parallel_tool_use");
}

rq_string api_free_text_arguments(api_request *r, json_object *input)
{
    rq_buffer text = {0};
    api_write(&text, "{'" RQ_FREE_TEXT "':%j}", input);
    return rq_json_bytes(api_keep_text(r, &text));
}

void api_write_free_text(rq_buffer *out, rq_string arguments)
{
    json_object *parsed;
    rq_json_parse(&parsed, arguments.data, arguments.size, "", NULL);
    api_write(out, "%S", rq_json_bytes(rq_json_get(parsed, RQ_FREE_TEXT)));
    json_object_put(parsed);
}
