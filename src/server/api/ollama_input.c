#include "server/api/ollama_input.h"

#include <ctype.h>

#include "format/chat_literals.h"
#include "server/api/chat_input.h"
#include "server/api/content.h"
#include "server/api/format.h"
#include "server/api/settings.h"
#include "server/api/tools.h"
#include "text/json_text.h"

static void read_format(api_request *r)
{
    json_object *format = rq_json_get(r->body, "format");
    const bool word = json_object_is_type(format, json_type_string);
    if (json_object_is_type(format, json_type_object))
        api_demand_json(r, format, "format");
    else if (rq_string_is(rq_json_bytes(format), "json"))
        api_demand_json(r, NULL, "format");
    else if (word ? rq_json_bytes(format).size > 0 : format != NULL)
        api_refuse(r, "format", "\"format\" must be \"json\" or a JSON Schema");
    api_read_format(r);
}

/* Options that say how to load the model, such as "num_ctx", are ignored: the server has done that.
 */
static void read_settings(api_request *r)
{
    json_object *options = api_field(r, r->body, "options", json_type_object);
    int64_t limit;
    if (rq_json_to_integer(&limit, rq_json_get(options, "num_predict")) && limit <= 0)
        json_object_object_del(options, "num_predict"); /* Ollama takes any of these for no limit */
    r->stream = true;
    api_read_generation(r, options);
    api_read_thinking(r, API_OLLAMA);
    api_read_logprobs(r);
    read_format(r);
}

static void name_images(api_request *r, json_object *holder)
{
    json_object *images = api_field(r, holder, "images", json_type_array);
    for (size_t i = 0; i < rq_json_length(images) && !api_in_message(r, RQ_ROLE_ASSISTANT); i++)
        api_add_text(r, rq_string_of(RQ_UNSUPPORTED_IMAGE));
}

/* Ollama takes a role in any letter case. */
static void lower_role(json_object *message)
{
    char role[16] = "";
    const rq_string given = rq_json_bytes(rq_json_get(message, "role"));
    if (!given.size || given.size >= sizeof role)
        return;
    for (size_t i = 0; i < given.size; i++)
        role[i] = (char)tolower((uint8_t)given.data[i]);
    json_object_set_string_len(rq_json_get(message, "role"), role, (int)given.size);
}

void ollama_read_chat(api_request *r)
{
    read_settings(r);
    chat_read_tools(r, r->body);
    json_object *messages = api_field(r, r->body, "messages", json_type_array);
    r->asks_nothing = !rq_json_length(messages);
    for (size_t i = 0; i < rq_json_length(messages); i++) {
        json_object *message = api_item_at(r, messages, i, "messages");
        lower_role(message);
        r->place = i + 1;
        chat_read_message(r, message);
        name_images(r, message);
    }
    r->chat.continues = api_in_message(r, RQ_ROLE_ASSISTANT);
    api_read_tool_choice(r);
}

void ollama_read_generate(api_request *r)
{
    api_refuse_fields(r, r->body, (const char *const[]){"suffix", "template", "tools", NULL});
    read_settings(r);
    const rq_string prompt = api_text(r, r->body, "prompt");
    bool raw = false;
    api_read_flag(r, &raw, r->body, "raw");
    r->asks_nothing = !prompt.size;
    if (r->asks_nothing)
        return;
    if (raw) {
        if (api_text(r, r->body, "system").size ||
            rq_json_length(rq_json_get(r->body, "context")) ||
            rq_json_length(rq_json_get(r->body, "images")))
            api_refuse(r, "raw", "a \"raw\" prompt takes no \"system\", \"context\" or \"images\"");
        r->prompts = api_keep(r, json_object_new_array());
        if (r->prompts)
            json_object_array_add(r->prompts, json_object_get(rq_json_get(r->body, "prompt")));
        return;
    }
    r->earlier_ids = api_field(r, r->body, "context", json_type_array);
    if (api_text(r, r->body, "system").size)
        api_add_system_text(r);
    api_add_message(r, RQ_ROLE_USER, (rq_string){0});
    api_add_text(r, prompt);
    name_images(r, r->body);
}
