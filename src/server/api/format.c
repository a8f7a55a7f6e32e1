#include "server/api/format.h"

#include "base/units.h"
#include "server/api/settings.h"
#include "text/grammar/compiler.h"
#include "text/json_text.h"

static const size_t MAX_TEXT_BYTES = RQ_SCHEMA_MAX_MIB << 20;

/* Returns whether the request has no other format. */
static bool claim(api_request *r, const char *key)
{
    if (r->format_key)
        api_refuse(r, key, "\"%s\" and \"%s\" each set the reply's format; give only one",
                   r->format_key, key);
    r->format_key = key;
    return !r->problem.status;
}

void api_demand_json(api_request *r, json_object *schema, const char *key)
{
    claim(r, key);
    r->chat.schema = schema;
    r->chat.format = schema ? RQ_FORMAT_JSON_SCHEMA : RQ_FORMAT_JSON_OBJECT;
}

/* The model is shown the schema alone, so what the client says of it goes inside. */
static void describe_schema(api_request *r, json_object *schema, rq_string description)
{
    const rq_string own = rq_json_bytes(rq_json_get(schema, "description"));
    if (!description.size || !json_object_is_type(schema, json_type_object) ||
        !rq_string_compare(description, own))
        return;
    rq_buffer text = {0};
    rq_buffer_append(&text, description.data, description.size);
    rq_buffer_puts(&text, own.size ? "\n\n" : "");
    rq_buffer_append(&text, own.data, own.size);
    json_object_object_add(schema, "description", json_object_get(api_keep_text(r, &text)));
}

/* The providers' own: an object with a "type". */
static void read_typed_format(api_request *r)
{
    json_object *const places[] = {
        api_field(r, r->body, "response_format", json_type_object),
        api_field(r, rq_json_get(r->body, "text"), "format", json_type_object),
        api_field(r, rq_json_get(r->body, "output_config"), "format", json_type_object),
        api_field(r, r->body, "output_format", json_type_object)};
    json_object *format = NULL;
    for (size_t i = 0; i < RQ_COUNT(places) && !format; i++)
        format = api_is_type(places[i], "text") ? NULL : places[i];
    if (!format)
        return;
    json_object *named = api_field(r, format, "json_schema", json_type_object);
    json_object *holder = named ? named : format;
    api_demand_json(r, rq_json_get(holder, "schema"), "response_format");
    describe_schema(r, r->chat.schema, api_text(r, holder, "description"));
    if (!api_is_type(format, "json_object") &&
        !(r->chat.schema && api_is_type(format, "json_schema")))
        api_refuse(r, "response_format",
                   "the format's type must be text, json_object, or json_schema with a \"schema\"");
}

/* Empty if the field is absent or empty, as front ends send it for none, or is refused. */
static rq_string read_source(api_request *r, json_object *holder, const char *key)
{
    const rq_string text = api_text(r, holder, key);
    if (text.size <= MAX_TEXT_BYTES)
        return text;
    api_refuse(r, key, "\"%s\" is over the limit of %s", key, rq_size(MAX_TEXT_BYTES).text);
    return (rq_string){0};
}

/* A schema, or its text. */
static void read_schema(api_request *r, json_object *holder, const char *key)
{
    json_object *schema = rq_json_get(holder, key);
    if (json_object_is_type(schema, json_type_string)) {
        const rq_string text = read_source(r, holder, key);
        if (!text.size)
            return;
        r->recalled_bytes += rq_json_parsed_size(text.data, text.size);
        rq_json_parse(&schema, text.data, text.size, key, NULL);
        schema = schema ? api_keep(r, schema) : NULL;
    } else if (!schema) {
        return;
    }
    if (json_object_is_type(schema, json_type_object))
        api_demand_json(r, schema, key);
    else
        api_refuse(r, key, "\"%s\" must be a JSON Schema: an object, or its text", key);
}

static void read_answers(api_request *r, json_object *holder, const char *key)
{
    json_object *list = api_field(r, holder, key, json_type_array);
    if (!rq_json_length(list) || !claim(r, key))
        return;
    for (size_t i = 0; i < rq_json_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        const rq_string answer = rq_json_bytes(item);
        if (!json_object_is_type(item, json_type_string))
            api_refuse(r, key, "item %zu of \"%s\" must be a string", i, key);
        rq_buffer_append(&r->answers, &answer, sizeof answer);
    }
}

static void read_pattern(api_request *r, json_object *holder, const char *key)
{
    const rq_string pattern = read_source(r, holder, key);
    if (pattern.size && claim(r, key))
        r->demands.pattern = pattern;
}

/* vLLM's. Its settings of white space and of its back end are ignored. */
static void read_structured_outputs(api_request *r)
{
    json_object *holder = api_field(r, r->body, "structured_outputs", json_type_object);
    api_refuse_fields(r, holder, (const char *const[]){"grammar", "structural_tag", NULL});
    read_schema(r, holder, "json");
    read_answers(r, holder, "choice");
    read_pattern(r, holder, "regex");
    bool any_object = false;
    api_read_flag(r, &any_object, holder, "json_object");
    if (any_object)
        api_demand_json(r, NULL, "json_object");
    if (holder && json_object_object_length(holder) && !r->format_key)
        api_refuse(r, "structured_outputs",
                   "\"structured_outputs\" must have one of json, json_object, choice and regex");
}

void api_read_format(api_request *r)
{
    read_typed_format(r);
    read_structured_outputs(r);
    read_schema(r, r->body, "json_schema");
    read_schema(r, r->body, "guided_json");
    read_answers(r, r->body, "guided_choice");
    read_pattern(r, r->body, "guided_regex");
    read_pattern(r, r->body, "regex");
}
