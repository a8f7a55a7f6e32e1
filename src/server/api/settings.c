#include "server/api/settings.h"

#include <limits.h>
#include <stdlib.h>
#include <strings.h>

#include "base/os.h"
#include "text/json_text.h"

enum {
    MAX_STOP_BYTES = 256,
    MAX_BIASES = 1024,
    MAX_BIAS = 100,
    MAX_FACTOR = 100,
    MAX_MODEL_BYTES = 256
};

static void refuse_field(api_request *r, const char *key)
{
    api_refuse(r, key, "\"%s\" is not supported; leave it out", key);
}

void api_refuse_fields(api_request *r, json_object *holder, const char *const *keys)
{
    for (; *keys; keys++) {
        json_object *value = rq_json_get(holder, *keys);
        if (json_object_get_boolean(value) || rq_json_length(value) ||
            json_object_is_type(value, json_type_object))
            refuse_field(r, *keys);
    }
}

static void read_stops(api_request *r, json_object *options, const char *key)
{
    json_object *stops = rq_json_get(options, key);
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

static void read_biases(api_request *r, json_object *options)
{
    json_object *biases = api_field(r, options, "logit_bias", json_type_object);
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

static void read_sampling(api_request *r, json_object *options)
{
    static const double LEAST_PENALTY = 0.01;
    rq_sampling *s = &r->sampling;
    api_read_number(r, &s->temperature, options, "temperature", 0, MAX_FACTOR);
    api_read_number(r, &s->top_p, options, "top_p", 0, 1);
    r->top_p_given |= rq_json_get(options, "top_p") != NULL;
    api_read_number(r, &s->min_p, options, "min_p", 0, 1);
    api_read_integer(r, &s->top_k, options, "top_k", -1, INT_MAX);
    s->top_k = s->top_p == 0 ? 1 : RQ_MAX(s->top_k, 0);
    s->top_p = s->top_p == 0 ? 1 : s->top_p;
    api_read_number(r, &s->presence_penalty, options, "presence_penalty", -2, 2);
    api_read_number(r, &s->frequency_penalty, options, "frequency_penalty", -2, 2);
    api_read_number(r, &s->repetition_penalty, options, "repeat_penalty", LEAST_PENALTY,
                    MAX_FACTOR);
    api_read_number(r, &s->repetition_penalty, options, "repetition_penalty", LEAST_PENALTY,
                    MAX_FACTOR);
    read_biases(r, options);

    json_object *given = rq_json_get(options, "seed");
    int64_t seed = -1; /* llama.cpp's clients ask for a random one so */
    if (given && (!rq_json_to_integer(&seed, given) || rq_json_big_integer(&(size_t){0}, given)))
        api_refuse(r, "seed", "\"seed\" must be an integer that fits in 64 bits");
    s->seed = seed == -1 ? rq_random_seed()
              : seed < 0 ? (uint64_t)seed
                         : json_object_get_uint64(given);
}

/* Other servers' fields that would change the answer. Front ends send many of them with every
 * request, at the value that changes nothing. */
static void refuse_unsupported(api_request *r, json_object *options)
{
    // clang-format off
    static const char *const OFF_WHEN_EMPTY[] = {
        /* constraints */
        "grammar", "ebnf", "structural_tag", "guided_grammar", "allowed_token_ids", "bad_words",
        /* stopping */
        "min_tokens", "min_new_tokens", "stop_token_ids", "stop_regex", "no_stop_trim",
        "include_stop_str_in_output",
        /* samplers */
        "use_beam_search", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range",
        "top_a", "no_repeat_ngram_size", "logits_processors", "custom_logit_processor",
        /* another prompt, model or reply */
        "chat_template", "documents", "prompt_embeds", "lora", "lora_path", "n_probs",
        "prompt_logprobs", NULL};
    // clang-format on
    static const struct {
        const char *key;
        double least, most;
    } OFF_WITHIN[] = {{"typical_p", 1, 1},
                      {"tfs_z", 1, 1},
                      {"length_penalty", 1, 1},
                      {"top_n_sigma", -1, 0},
                      {"truncate_prompt_tokens", 0, 0}};
    api_refuse_fields(r, options, OFF_WHEN_EMPTY);
    for (size_t i = 0; i < RQ_COUNT(OFF_WITHIN); i++) {
        double value;
        if (rq_json_to_number(&value, rq_json_get(options, OFF_WITHIN[i].key)) &&
            (value < OFF_WITHIN[i].least || value > OFF_WITHIN[i].most))
            refuse_field(r, OFF_WITHIN[i].key);
    }
}

/* From the weakest say to the strongest. -1 is no limit, as is -2 in llama.cpp's and Ollama's. */
static void read_limit(api_request *r, json_object *options)
{
    static const char *const KEYS[] = {"num_predict",          "n_predict",  "max_tokens_to_sample",
                                       "max_new_tokens",       "max_tokens", "max_output_tokens",
                                       "max_completion_tokens"};
    int limit = -1;
    for (size_t i = 0; i < RQ_COUNT(KEYS); i++) {
        int64_t value;
        if (rq_json_to_integer(&value, rq_json_get(options, KEYS[i])) &&
            (value == -1 || (value == -2 && strstr(KEYS[i], "predict"))))
            r->max_tokens = INT_MAX;
        else
            api_read_integer(r, &limit, options, KEYS[i], r->prompts ? 0 : 1, INT_MAX);
    }
    r->max_tokens = limit < 0 ? r->max_tokens : limit;
}

/* "n_cmpl" is llama.cpp's. */
static void read_samples(api_request *r)
{
    api_read_integer(r, &r->samples, r->body, "n_cmpl", 1, API_MAX_SAMPLES);
    api_read_integer(r, &r->samples, r->body, "n", 1, API_MAX_SAMPLES);
    int drawn = 1;
    api_read_integer(r, &drawn, r->body, "best_of", 1, INT_MAX);
    if (drawn > r->samples)
        api_refuse(r, "best_of",
                   "\"best_of\" may not exceed \"n\"; ask for all the choices, and their logprobs");
}

void api_read_generation(api_request *r, json_object *options)
{
    refuse_unsupported(r, options);
    r->model = api_text(r, r->body, "model");
    if (r->model.size > MAX_MODEL_BYTES) /* every event of a stream repeats it */
        r->model = (rq_string){0};
    api_read_flag(r, &r->stream, r->body, "stream");
    api_read_flag(r, &r->stream_usage, api_field(r, r->body, "stream_options", json_type_object),
                  "include_usage");
    api_read_flag(r, &r->ignore_eos, r->body, "ignore_eos");
    read_limit(r, options);
    const rq_string salt = api_text(r, r->body, "cache_salt");
    r->cache_salt = salt.size ? rq_cache_salt(salt.data, salt.size) : 0;
    read_samples(r);
    read_stops(r, options, "stop");
    read_stops(r, options, "stop_sequences");
    read_sampling(r, options);
}

static void read_effort(api_request *r, json_object *object, const char *key)
{
    if (rq_json_to_number(&(double){0}, rq_json_get(object, key))) {
        api_read_integer(r, &r->chat.effort, object, key, 1, RQ_EFFORT_MAX);
        r->chat.thinking = true;
        return;
    }
    const char *word = api_text(r, object, key).data;
    rq_error err;
    if (word)
        r->chat.thinking = strcasecmp(word, "none") != 0;
    if (word && r->chat.thinking && rq_effort_parse(&r->chat.effort, word, &err) != RQ_OK)
        api_refuse(r, key, "%s", err.message);
}

static void read_switch(api_request *r, json_object *thinking)
{
    if (rq_json_to_bool(&r->chat.thinking, thinking) || !thinking)
        return;
    if (json_object_is_type(thinking, json_type_object) && !rq_json_get(thinking, "type"))
        return;
    r->chat.thinking = api_is_type(thinking, "enabled") || api_is_type(thinking, "adaptive") ||
                       api_is_type(thinking, "between_tools");
    if (!r->chat.thinking && !api_is_type(thinking, "disabled"))
        api_refuse(r, "thinking", "the type of \"thinking\" must be enabled, adaptive or disabled");
}

/* From the weakest say to the strongest. */
void api_read_thinking(api_request *r, api_family family)
{
    json_object *template = api_field(r, r->body, "chat_template_kwargs", json_type_object);
    json_object *reasoning = api_field(r, r->body, "reasoning", json_type_object);
    json_object *thinking = rq_json_get(r->body, "thinking");
    read_effort(r, api_field(r, r->body, "output_config", json_type_object), "effort");
    if (family == API_ANTHROPIC) /* whose effort is no switch */
        r->chat.thinking &= r->defaults->messages_thinking;
    read_effort(r, template, "reasoning_effort");
    read_effort(r, reasoning, "effort");
    read_effort(r, r->body, "reasoning_effort");

    if (rq_string_is(r->model, "deepseek-chat"))
        r->chat.thinking = false;
    const rq_string mode = api_text(r, template, "thinking_mode");
    if (mode.data)
        r->chat.thinking = rq_string_is(mode, "thinking");
    api_read_flag(r, &r->chat.thinking, reasoning, "enabled");
    api_read_flag(r, &r->chat.thinking, r->body, "enable_thinking");
    if (rq_json_member(r->body, "think", json_type_string))
        read_effort(r, r->body, "think");
    else
        api_read_flag(r, &r->chat.thinking, r->body, "think");
    api_read_flag(r, &r->chat.thinking, template, "enable_thinking");
    api_read_flag(r, &r->chat.thinking, template, "thinking");
    read_switch(r, thinking);

    int *budget = &r->demands.reasoning_budget;
    api_read_integer(r, budget, reasoning, "max_tokens", RQ_NO_BUDGET, INT_MAX);
    api_read_integer(r, budget, template, "thinking_budget", RQ_NO_BUDGET, INT_MAX);
    api_read_integer(r, budget, r->body, "thinking_budget", RQ_NO_BUDGET, INT_MAX);
    api_read_integer(r, budget, r->body, "thinking_token_budget", RQ_NO_BUDGET, INT_MAX);
    api_read_integer(r, budget, r->body, "thinking_budget_tokens", RQ_NO_BUDGET, INT_MAX);
    api_read_integer(r, budget, thinking, "budget_tokens", RQ_NO_BUDGET, INT_MAX);
}

void api_read_logprobs(api_request *r)
{
    bool logprobs = false;
    int top = 0;
    api_read_flag(r, &logprobs, r->body, "logprobs");
    api_read_integer(r, &top, r->body, "top_logprobs", 0, API_MAX_TOP_LOGPROBS);
    r->top_logprobs = logprobs || top ? top : API_NO_LOGPROBS;
}
