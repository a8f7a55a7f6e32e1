#include "server/settings.h"

#include <limits.h>
#include <stdlib.h>
#include <strings.h>

#include "text/json_text.h"

enum { MAX_STOP_BYTES = 256, MAX_BIASES = 1024, MAX_BIAS = 100, MAX_FACTOR = 100 };

void api_refuse_fields(api_request *r, const char *const *keys)
{
    for (; *keys; keys++) {
        json_object *value = rq_json_get(r->body, *keys);
        if (json_object_get_boolean(value) || rq_json_length(value) ||
            json_object_is_type(value, json_type_object))
            api_refuse(r, *keys, "\"%s\" is not supported; leave it out", *keys);
    }
}

static void read_stops(api_request *r, const char *key)
{
    json_object *stops = rq_json_get(r->body, key);
    const bool list = json_object_is_type(stops, json_type_array);
    for (size_t i = 0; i < (list ? rq_json_length(stops) : stops != NULL); i++) {
        json_object *stop = list ? json_object_array_get_idx(stops, i) : stops;
        if (!json_object_is_type(stop, json_type_string) ||
            rq_json_bytes(stop).size > MAX_STOP_BYTES || r->stop_count == API_MAX_STOPS)
            api_refuse(r, key, "\"%s\" takes up to %d strings of up to %d bytes", key,
                       API_MAX_STOPS, MAX_STOP_BYTES);
        else
            r->stops[r->stop_count++] = rq_json_bytes(stop);
    }
}

static void read_biases(api_request *r)
{
    json_object *biases = api_field(r, r->body, "logit_bias", json_type_object);
    if (!biases)
        return;
    json_object_object_foreach(biases, key, value)
    {
        char *end;
        const long token = strtol(key, &end, 10);
        double bias;
        if (end == key || *end || token < 0 || token > INT32_MAX ||
            !rq_json_to_number(&bias, value) || json_object_object_length(biases) > MAX_BIASES) {
            api_refuse(r, "logit_bias", "\"logit_bias\" maps up to %d token ids to numbers",
                       MAX_BIASES);
            return;
        }
        const rq_bias entry = {(int32_t)token, (float)RQ_MAX(-MAX_BIAS, RQ_MIN(bias, MAX_BIAS))};
        rq_buffer_append(&r->biases, &entry, sizeof entry);
    }
}

static void read_sampling(api_request *r)
{
    static const double LEAST_PENALTY = 0.01;
    rq_sampling *s = &r->sampling;
    api_read_number(r, &s->temperature, r->body, "temperature", 0, MAX_FACTOR);
    api_read_number(r, &s->top_p, r->body, "top_p", 0, 1);
    api_read_number(r, &s->min_p, r->body, "min_p", 0, 1);
    api_read_integer(r, &s->top_k, r->body, "top_k", -1, INT_MAX);
    s->top_k = s->top_p == 0 ? 1 : RQ_MAX(s->top_k, 0);
    s->top_p = s->top_p == 0 ? 1 : s->top_p;
    api_read_number(r, &s->presence_penalty, r->body, "presence_penalty", -2, 2);
    api_read_number(r, &s->frequency_penalty, r->body, "frequency_penalty", -2, 2);
    api_read_number(r, &s->repetition_penalty, r->body, "repeat_penalty", LEAST_PENALTY,
                    MAX_FACTOR);
    api_read_number(r, &s->repetition_penalty, r->body, "repetition_penalty", LEAST_PENALTY,
                    MAX_FACTOR);
    read_biases(r);

    json_object *given = rq_json_get(r->body, "seed");
    int64_t seed = -1; /* llama.cpp's clients ask for a random one so */
    if (given && !rq_json_to_integer(&seed, given))
        api_refuse(r, "seed", "\"seed\" must be an integer");
    s->seed = seed == -1 ? rq_random_seed()
              : seed < 0 ? (uint64_t)seed
                         : json_object_get_uint64(given);
}

void api_read_generation(api_request *r)
{
    static const char *const UNSUPPORTED[] = {"grammar",
                                              "json_schema",
                                              "guided_json",
                                              "guided_regex",
                                              "guided_choice",
                                              "guided_grammar",
                                              "structured_outputs",
                                              "stop_token_ids",
                                              "min_tokens",
                                              "use_beam_search",
                                              NULL};
    static const char *const LIMITS[] = {"max_tokens", "max_output_tokens",
                                         "max_completion_tokens"};
    api_refuse_fields(r, UNSUPPORTED);
    r->model = api_text(r, r->body, "model");
    api_read_flag(r, &r->stream, r->body, "stream");
    api_read_flag(r, &r->stream_usage, api_field(r, r->body, "stream_options", json_type_object),
                  "include_usage");
    api_read_flag(r, &r->ignore_eos, r->body, "ignore_eos");
    for (size_t i = 0; i < RQ_COUNT(LIMITS); i++)
        api_read_integer(r, &r->max_tokens, r->body, LIMITS[i], r->prompts ? 0 : 1, INT_MAX);
    int choices = 1;
    api_read_integer(r, &choices, r->body, "n", 1, INT_MAX);
    api_read_integer(r, &choices, choices == 1 ? r->body : NULL, "best_of", 1, INT_MAX);
    if (choices > 1)
        api_refuse(r, "n",
                   "\"n\" and \"best_of\" must be 1; send several requests, which share their "
                   "prompt's cache");
    read_stops(r, "stop");
    read_stops(r, "stop_sequences");
    read_sampling(r);
}

static void read_effort(api_request *r, json_object *object, const char *key)
{
    const char *word = api_text(r, object, key).data;
    rq_error err;
    if (word)
        r->chat.thinking = strcasecmp(word, "none") != 0;
    if (word && r->chat.thinking && rq_effort_parse(&r->chat.effort, word, &err) != RQ_OK)
        api_refuse(r, key, "%s", err.message);
}

/* From the weakest say to the strongest. */
void api_read_thinking(api_request *r)
{
    json_object *template = api_field(r, r->body, "chat_template_kwargs", json_type_object);
    json_object *thinking = api_field(r, r->body, "thinking", json_type_object);
    read_effort(r, template, "reasoning_effort");
    read_effort(r, api_field(r, r->body, "reasoning", json_type_object), "effort");
    read_effort(r, api_field(r, r->body, "output_config", json_type_object), "effort");
    read_effort(r, r->body, "reasoning_effort");

    if (rq_string_is(r->model, "deepseek-chat"))
        r->chat.thinking = false;
    api_read_flag(r, &r->chat.thinking, r->body, "think");
    api_read_flag(r, &r->chat.thinking, template, "enable_thinking");
    api_read_flag(r, &r->chat.thinking, template, "thinking");
    if (api_text(r, thinking, "type").data) {
        r->chat.thinking = api_is_type(thinking, "enabled") || api_is_type(thinking, "adaptive");
        if (!r->chat.thinking && !api_is_type(thinking, "disabled"))
            api_refuse(r, "thinking",
                       "the type of \"thinking\" must be enabled, adaptive or disabled");
    }

    int *budget = &r->demands.reasoning_budget;
    api_read_integer(r, budget, r->body, "thinking_token_budget", RQ_NO_BUDGET, INT_MAX);
    api_read_integer(r, budget, r->body, "thinking_budget_tokens", RQ_NO_BUDGET, INT_MAX);
    api_read_integer(r, budget, thinking, "budget_tokens", RQ_NO_BUDGET, INT_MAX);
}

void api_read_tool_choice(api_request *r)
{
    json_object *choice = rq_json_get(r->body, "tool_choice");
    const char *word = json_object_is_type(choice, json_type_string)
                           ? json_object_get_string(choice)
                           : rq_json_text(choice, "type", choice ? "" : "auto");
    const bool named =
        !strcmp(word, "function") || !strcmp(word, "tool") || !strcmp(word, "custom");
    r->tools_off = !strcmp(word, "none");
    r->demands.must_call = named || !strcmp(word, "required") || !strcmp(word, "any");
    if (named) {
        json_object *holder = rq_json_get(choice, word) ? rq_json_get(choice, word) : choice;
        r->forced_tool = api_flat_name(r, api_text(r, holder, "namespace"),
                                       api_required_text(r, holder, "name"));
    }
    if (!r->tools_off && !r->demands.must_call && strcmp(word, "auto") != 0)
        api_refuse(r, "tool_choice",
                   "\"tool_choice\" must be auto, none, required, or one function");

    bool parallel = true;
    api_read_flag(r, &parallel, r->body, "parallel_tool_calls");
    r->single_call = !parallel;
    api_read_flag(r, &r->single_call, choice, "disable_parallel_tool_use");
}

void api_read_format(api_request *r, json_object *format, json_object *schema_holder)
{
    r->chat.schema = rq_json_get(schema_holder, "schema");
    if (!format || api_is_type(format, "text"))
        return;
    const bool object = api_is_type(format, "json_object");
    r->chat.format = r->chat.schema ? RQ_FORMAT_JSON_SCHEMA : RQ_FORMAT_JSON_OBJECT;
    if (!object && !(r->chat.schema && api_is_type(format, "json_schema")))
        api_refuse(r, "response_format",
                   "the format's type must be text, json_object, or json_schema with a \"schema\"");
}
