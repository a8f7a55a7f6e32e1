#include "server/api/history.h"

#include <stdlib.h>

#include "base/units.h"
#include "text/json_text.h"

#define GONE "it was not stored, is another API key's, or has been dropped from memory"

rq_string responses_previous_id(const api_request *r)
{
    json_object *given = rq_json_get(r->body, "previous_response_id");
    rq_string id = rq_json_bytes(given);
    if (!id.size)
        return (rq_string){0};
    rq_string_take(&id, RESPONSE_ID_PREFIX);
    return id;
}

/* `text` is a bracket and some items. Frees it, and returns them as an array. */
static json_object *parse_items(api_request *r, rq_buffer *text)
{
    json_object *items = NULL;
    rq_error err;
    rq_buffer_truncate(text, text->size - (text->size > 1)); /* the last comma */
    rq_buffer_puts(text, "]");
    r->recalled_bytes += rq_json_parsed_size(text->data, text->size);
    if (text->failed)
        api_fail_memory(&r->problem);
    if (r->recalled_bytes > API_MAX_RECALLED_BYTES)
        api_fail(&r->problem, HTTP_TOO_LARGE, "input",
                 "the stored items that the request refers to would take over %s",
                 rq_size(API_MAX_RECALLED_BYTES).text);
    if (!r->problem.status)
        api_check(&r->problem, rq_json_parse(&items, text->data, text->size, "a stored item", &err),
                  &err);
    rq_buffer_free(text);
    return items ? api_keep(r, items) : NULL;
}

json_object *responses_recall_conversation(api_request *r)
{
    if (!api_text(r, r->body, "previous_response_id").size || r->problem.status)
        return NULL;
    rq_buffer text = {0};
    rq_buffer_puts(&text, "[");
    if (!api_store_recall(&text, r->store, r->caller, responses_previous_id(r))) {
        api_refuse(r, "previous_response_id",
                   "the response that \"previous_response_id\" names was not found: " GONE
                   "; send the whole history as \"input\"");
        r->problem.code = "previous_response_not_found";
    }
    return parse_items(r, &text);
}

static bool is_reference(json_object *item)
{
    return rq_json_get(item, "type") ? api_is_type(item, "item_reference")
                                     : rq_json_get(item, "id") && !rq_json_get(item, "role");
}

json_object *responses_resolve_item(api_request *r, json_object *item)
{
    if (!is_reference(item))
        return item;
    const char *id = strchr(api_required_text(r, item, "id").data, '_');
    const char *separator = id ? strstr(id, ITEM_ID_SEPARATOR) : NULL;
    rq_buffer text = {0};
    rq_buffer_puts(&text, "[");
    if (!separator || r->problem.status ||
        !api_store_recall_item(&text, r->store, r->caller,
                               (rq_string){id + 1, (size_t)(separator - id - 1)},
                               strtoul(separator + 1, NULL, 10)))
        api_refuse(r, "input",
                   "the item that an \"item_reference\" names was not found: " GONE
                   "; set \"store\" to false and send the items whole");
    json_object *items = parse_items(r, &text);
    return rq_json_length(items) ? json_object_array_get_idx(items, 0) : NULL;
}
