#include "server/routes.h"

#include "base/utf8.h"
#include "server/api/ollama_models.h"
#include "server/json_writer.h"
#include "server/status.h"

static void health(rq_buffer *out, api_problem *problem, const api_service *service,
                   json_object *body)
{
    (void)problem, (void)service, (void)body;
    api_write(out, "{'status':'ok'}");
}

static void metrics(rq_buffer *out, api_problem *problem, const api_service *service,
                    json_object *body)
{
    (void)problem, (void)body;
    const rq_statistics statistics = rq_engine_statistics(service->engine);
    api_write_metrics(out, &service->metrics, &statistics);
}

/* It has the members of both SDKs, and the context under each name that some client reads. */
static void write_model(rq_buffer *out, const api_service *service, const char *name)
{
    const api_date_text date = api_date((time_t)service->started);
    const uint64_t context = service->context;
    api_write(
        out,
        "{'id':%s,'object':'model','type':'model','display_name':%s,'created':%u,'created_at':%s,"
        "'lifecycle':'active','owned_by':'rorqual','max_input_tokens':%u,'context_length':%u,'max_"
        "model_len':%u}",
        name, name, service->started, date.text, context, context, context);
}

static void model(rq_buffer *out, api_problem *problem, const api_service *service,
                  json_object *body)
{
    (void)problem, (void)body;
    write_model(out, service, service->name);
}

static void models(rq_buffer *out, api_problem *problem, const api_service *service,
                   json_object *body)
{
    const size_t aliases = service->alias_count;
    api_write(out, "{'object':'list','has_more':false,'first_id':%s,'last_id':%s,'data':[",
              service->name, aliases ? service->aliases[aliases - 1] : service->name);
    model(out, problem, service, body);
    for (size_t i = 0; i < aliases; i++) {
        api_write(out, ",");
        write_model(out, service, service->aliases[i]);
    }
    api_write(out, "]}");
}

static rq_string marker_text(const api_service *service, rq_marker marker)
{
    return rq_tokenizer_piece(service->tokenizer, rq_tokenizer_marker(service->tokenizer, marker));
}

static void tokenizer_info(rq_buffer *out, api_problem *problem, const api_service *service,
                           json_object *body)
{
    (void)problem, (void)body;
    api_write(
        out, "{'bos_token':%S,'eos_token':%S,'pad_token':%S,'vocab_size':%d,'model_max_length':%u}",
        marker_text(service, RQ_MARKER_BOS), marker_text(service, RQ_MARKER_EOS),
        marker_text(service, RQ_MARKER_PAD), rq_tokenizer_size(service->tokenizer),
        (uint64_t)service->context);
}

/* "add_special_tokens" changes nothing, since DeepSeek's tokenizer adds none. */
static void tokenize(rq_buffer *out, api_problem *problem, const api_service *service,
                     json_object *body)
{
    const char *key = rq_json_get(body, "content") ? "content" : "prompt"; /* llama.cpp's, vLLM's */
    bool pieces = false, markers = true;
    rq_json_to_bool(&pieces, rq_json_get(body, "with_pieces"));
    rq_json_to_bool(&markers, rq_json_get(body, "parse_special"));
    if (pieces || !markers)
        api_fail(problem, HTTP_BAD_REQUEST, NULL, "\"%s\" is not supported; leave it out",
                 pieces ? "with_pieces" : "parse_special");
    rq_tokens tokens = {0};
    api_read_tokens(&tokens, problem, service->tokenizer, rq_json_get(body, key), key);
    api_write(out, "{'count':%u,'tokens':[", (uint64_t)tokens.count);
    for (size_t i = 0; i < tokens.count; i++)
        api_write(out, i ? ",%d" : "%d", tokens.ids[i]);
    api_write(out, "]}");
    rq_tokens_free(&tokens);
    json_object_put(body);
}

/* `template` takes the text twice, or once. */
static void write_decoded(rq_buffer *out, api_problem *problem, const api_service *service,
                          const rq_tokens *tokens, const char *template)
{
    rq_buffer text = {0};
    rq_error err;
    api_check(problem,
              rq_tokenizer_decode(&text, service->tokenizer, tokens->ids, tokens->count, &err),
              &err);
    api_write(out, template, rq_string_in(&text), rq_string_in(&text));
    rq_buffer_free(&text);
}

static void detokenize(rq_buffer *out, api_problem *problem, const api_service *service,
                       json_object *body)
{
    json_object *ids = rq_json_member(body, "tokens", json_type_array);
    rq_tokens tokens = {0};
    if (rq_json_length(ids) > RQ_MAX_CONTEXT) /* an id can stand for a hundred bytes */
        api_fail(problem, HTTP_BAD_REQUEST, "tokens", "\"tokens\" takes up to %d ids",
                 RQ_MAX_CONTEXT);
    else
        api_read_tokens(&tokens, problem, service->tokenizer, ids, "tokens");
    write_decoded(out, problem, service, &tokens, "{'prompt':%S,'content':%S}");
    rq_tokens_free(&tokens);
    json_object_put(body);
}

static void apply_template(rq_buffer *out, api_problem *problem, const api_service *service,
                           json_object *body)
{
    api_order order;
    if (api_order_read(&order, service, &API_CHAT, body, 0))
        write_decoded(out, &order.request.problem, service, &order.prompts->tokens,
                      "{'prompt':%S}");
    *problem = order.request.problem;
    api_order_free(&order);
}

static void count_tokens(rq_buffer *out, api_problem *problem, const api_service *service,
                         json_object *body)
{
    api_order order;
    if (api_order_read(&order, service, &API_MESSAGES, body, 0))
        api_write(out, "{'input_tokens':%u}", (uint64_t)order.prompts->tokens.count);
    *problem = order.request.problem;
    api_order_free(&order);
}

/* A path that ends in a slash stands for all below it. */
static const api_route ROUTES[] = {
    {"POST", "/v1/chat/completions", .protocol = &API_CHAT},
    {"POST", "/v1/completions", .protocol = &API_COMPLETIONS},
    {"POST", "/v1/responses", .protocol = &API_RESPONSES},
    {"POST", "/v1/messages", API_ANTHROPIC, .protocol = &API_MESSAGES},
    {"POST", "/v1/messages/count_tokens", API_ANTHROPIC, .answer = count_tokens},
    {"POST", "/api/chat", API_OLLAMA, .protocol = &API_OLLAMA_CHAT},
    {"POST", "/api/generate", API_OLLAMA, .protocol = &API_OLLAMA_GENERATE},
    {"GET", "/api/tags", API_OLLAMA, .answer = ollama_list_models},
    {"GET", "/api/ps", API_OLLAMA, .answer = ollama_list_running},
    {"POST", "/api/show", API_OLLAMA, .answer = ollama_show_model},
    {"GET", "/api/version", API_OLLAMA, .answer = ollama_tell_version},
    {"POST", "/api/pull", API_OLLAMA, .answer = ollama_refuse},
    {"POST", "/api/push", API_OLLAMA, .answer = ollama_refuse},
    {"POST", "/api/create", API_OLLAMA, .answer = ollama_refuse},
    {"POST", "/api/copy", API_OLLAMA, .answer = ollama_refuse},
    {"DELETE", "/api/delete", API_OLLAMA, .answer = ollama_refuse},
    {"POST", "/api/embed", API_OLLAMA, .answer = ollama_refuse},
    {"POST", "/api/embeddings", API_OLLAMA, .answer = ollama_refuse},
    {"GET", "/v1/models", .answer = models},
    {"GET", "/v1/models/", .answer = model},
    {"GET", "/health", .is_open = true, .answer = health},
    {"GET", "/metrics", .takes_metrics_key = true,
     .content_type = "text/plain; version=0.0.4; charset=utf-8", .answer = metrics},
    {"GET", "/props", .answer = server_props},
    {"GET", "/status", .answer = server_status},
    {"GET", "/tokenizer_info", .answer = tokenizer_info},
    {"POST", "/tokenize", .answer = tokenize},
    {"POST", "/detokenize", .answer = detokenize},
    {"POST", "/apply-template", .answer = apply_template},
};

/* Drops what a client's base URL may add: DeepSeek's /anthropic and /beta, /v1, and slashes. */
static rq_string without_base(const char *path)
{
    rq_string rest = rq_string_of(path);
    while (rq_string_take(&rest, "/") || rq_string_take(&rest, "v1/") ||
           rq_string_take(&rest, "anthropic/") || rq_string_take(&rest, "beta/"))
        continue;
    return rest;
}

const api_route *api_find_route(const char *path)
{
    const rq_string asked = without_base(path);
    for (size_t i = 0; i < RQ_COUNT(ROUTES); i++) {
        const char *own = without_base(ROUTES[i].path).data;
        rq_string rest = asked;
        if (rq_string_take(&rest, own) &&
            (!rest.size || rq_string_is(rest, "/") || own[strlen(own) - 1] == '/'))
            return &ROUTES[i];
    }
    return NULL;
}

json_object *api_parse_body(api_problem *problem, rq_string text)
{
    static const char WHAT[] = "the request's body";
    json_object *body = NULL;
    rq_error err;
    rq_string_take(&text, "\xEF\xBB\xBF"); /* a file that is posted as it was saved */
    if (api_check(problem, rq_utf8_require(text.data, text.size, WHAT, &err), &err) &&
        api_check(problem, rq_json_parse(&body, text.data, text.size, WHAT, &err), &err) &&
        json_object_is_type(body, json_type_object))
        return body;
    json_object_put(body);
    api_fail(problem, HTTP_BAD_REQUEST, NULL, "%s must be a JSON object", WHAT);
    return NULL;
}
