#include "server/api/content.h"

#include "base/utf8.h"
#include "format/chat_literals.h"
#include "text/json_text.h"

static void add_part(api_request *r, json_object *part);

/* Content that opens no message: that of a result, or of a document. */
static void add_inner_content(api_request *r, json_object *content)
{
    if (json_object_is_type(content, json_type_string))
        api_add_text(r, rq_json_bytes(content));
    else if (rq_json_get(content, "type"))
        add_part(r, content);
    else if (content && !json_object_is_type(content, json_type_array))
        api_refuse(r, "content", "content must be a string or a list of parts");
    for (size_t i = 0; i < rq_json_length(content); i++)
        add_part(r, api_item_at(r, content, i, "content"));
}

static void add_heading(api_request *r, const char *label, json_object *holder, const char *key)
{
    const rq_string text = api_text(r, holder, key);
    if (!text.size)
        return;
    rq_buffer line = {0};
    rq_buffer_printf(&line, "%s: ", label);
    rq_buffer_append(&line, text.data, text.size);
    api_add_text(r, rq_json_bytes(api_keep_text(r, &line)));
}

/* What the model cannot see is named, not refused: a 400 would come back on every later turn. In
 * the assistant's own turn, the name would be an example for the model to copy. */
static void add_placeholder(api_request *r, bool image)
{
    if (!api_in_message(r, RQ_ROLE_ASSISTANT))
        api_add_text(r, rq_string_of(image ? RQ_UNSUPPORTED_IMAGE : "[Unsupported Attachment]"));
}

static bool decode_base64(rq_buffer *out, rq_string text)
{
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint32_t bits = 0, count = 0;
    for (size_t i = 0; i < text.size && text.data[i] != '='; i++) {
        if (text.data[i] == '\r' || text.data[i] == '\n')
            continue;
        const char *digit = strchr(DIGITS, text.data[i]);
        if (!digit || !*digit)
            return false;
        bits = bits << 6 | (uint32_t)(digit - DIGITS);
        count += 6;
        if (count >= 8) {
            count -= 8;
            rq_buffer_append(out, &(uint8_t){(uint8_t)(bits >> count)}, 1);
        }
    }
    return true;
}

/* `data` is base64, bare or in a data URL. The model can read the file if it is text. */
static void add_file(api_request *r, rq_string data)
{
    const char *comma = data.size ? memchr(data.data, ',', data.size) : NULL;
    rq_buffer file = {0};
    const bool decoded =
        decode_base64(&file, rq_string_after(data, comma ? (size_t)(comma + 1 - data.data) : 0));
    rq_string text = rq_string_in(&file);
    rq_string_take(&text, "\xEF\xBB\xBF");
    if (file.failed)
        api_fail_memory(&r->problem);
    else if (decoded && text.size && rq_utf8_valid(text.data, text.size) == text.size &&
             strlen(text.data) == text.size && !rq_string_starts(text, rq_string_of("%PDF")))
        api_add_text(r, text);
    else
        add_placeholder(r, false);
    rq_buffer_free(&file);
}

static void add_file_part(api_request *r, json_object *part)
{
    json_object *file = rq_json_get(part, "file") ? rq_json_get(part, "file") : part;
    add_heading(r, "File", file, "filename");
    add_file(r, api_text(r, file, "file_data"));
}

static void add_document(api_request *r, json_object *part)
{
    json_object *source = rq_json_get(part, "source");
    add_heading(r, "Title", part, "title");
    add_heading(r, "Context", part, "context");
    if (api_is_type(source, "text"))
        api_add_text(r, api_text(r, source, "data"));
    else if (api_is_type(source, "content"))
        add_inner_content(r, rq_json_get(source, "content"));
    else
        add_file(r, api_text(r, source, "data"));
}

static void add_search_result(api_request *r, json_object *part)
{
    add_heading(r, "Title", part, "title");
    add_heading(r, "Source", part, "source");
    add_heading(r, "Source", part, "url");
    add_inner_content(r, rq_json_get(part, "content"));
}

/* Mistral's form holds a list of text parts. */
static void add_thinking(api_request *r, json_object *part)
{
    json_object *thought = rq_json_get(part, rq_json_text(part, "type", ""));
    thought = thought ? thought : rq_json_get(part, "text");
    if (!api_in_message(r, RQ_ROLE_ASSISTANT)) {
        add_inner_content(r, thought);
        return;
    }
    api_add_reasoning(r, rq_json_bytes(thought));
    for (size_t i = 0; i < rq_json_length(thought); i++)
        api_add_reasoning(r, api_text(r, api_item_at(r, thought, i, "thinking"), "text"));
}

static void add_tool_use(api_request *r, json_object *part)
{
    json_object *input = rq_json_get(part, "input");
    if (!api_in_message(r, RQ_ROLE_ASSISTANT))
        api_refuse(r, "content", "only the assistant's messages may have a \"tool_use\" block");
    api_add_call(r, api_text(r, part, "id"), api_required_text(r, part, "name"),
                 input ? api_keep_as_text(r, input) : rq_string_of("{}"));
}

/* A type that is new or rare still gives whatever text it has. */
static void add_other_part(api_request *r, json_object *part, const char *type)
{
    json_object *text = rq_json_member(part, "text", json_type_string);
    text = text ? text : rq_json_member(part, "content", json_type_string);
    text = text ? text : rq_json_member(rq_json_get(part, "resource"), "text", json_type_string);
    if (text)
        api_add_text(r, rq_json_bytes(text));
    else if (api_type_ends(part, "_result") || api_type_ends(part, "_error") ||
             !strcmp(type, "browser_state"))
        api_add_text(r, api_keep_as_text(r, part));
    else
        add_placeholder(r, strstr(type, "image") || strstr(type, "screenshot"));
}

static void add_part(api_request *r, json_object *part)
{
    const char *type = rq_json_text(part, "type", "text");
    if (!strcmp(type, "text") || !strcmp(type, "input_text") || !strcmp(type, "output_text"))
        api_add_text(r, api_required_text(r, part, "text"));
    else if (!strcmp(type, "refusal"))
        api_add_text(r, api_text(r, part, "refusal"));
    else if (!strcmp(type, "tool_reference"))
        api_add_reference(r, api_text(r, part, "tool_name"));
    else if (!strcmp(type, "thinking") || !strcmp(type, "reasoning"))
        add_thinking(r, part);
    else if (api_type_ends(part, "tool_use"))
        add_tool_use(r, part);
    else if (!strcmp(type, "document"))
        add_document(r, part);
    else if (!strcmp(type, "file") || !strcmp(type, "input_file"))
        add_file_part(r, part);
    else if (!strcmp(type, "search_result") || !strcmp(type, "web_search_result") ||
             !strcmp(type, "web_fetch_result"))
        add_search_result(r, part);
    else
        add_other_part(r, part, type);
}

void api_add_result(api_request *r, rq_string call_id, json_object *holder, json_object *content)
{
    bool failed = false;
    api_read_flag(r, &failed, holder, "is_error");
    api_add_message(r, RQ_ROLE_TOOL, call_id);
    if (failed)
        api_add_text(r, rq_string_of(API_TOOL_ERROR));
    add_inner_content(r, content);
}

/* The result of a tool that Anthropic's servers ran stands inside the assistant's message. */
void api_add_content(api_request *r, json_object *content)
{
    if (!rq_json_length(content) || !r->messages.size) {
        add_inner_content(r, content);
        return;
    }
    const rq_role role = ((const rq_message *)(r->messages.data + r->messages.size))[-1].role;
    for (size_t i = 0; i < rq_json_length(content); i++) {
        json_object *part = api_item_at(r, content, i, "content");
        if (api_type_ends(part, "tool_result")) {
            if (!i)
                api_drop_empty_message(r);
            api_add_result(r, api_text(r, part, "tool_use_id"), part, rq_json_get(part, "content"));
            continue;
        }
        if (!api_in_message(r, role))
            api_add_message(r, role, (rq_string){0});
        add_part(r, part);
    }
}

void api_add_system_text(api_request *r)
{
    static const char *const KEYS[] = {"system", "instructions"};
    for (size_t i = 0; i < RQ_COUNT(KEYS); i++) {
        if (rq_json_get(r->body, KEYS[i])) {
            api_add_message(r, RQ_ROLE_SYSTEM, (rq_string){0});
            add_inner_content(r, rq_json_get(r->body, KEYS[i]));
        }
    }
}
