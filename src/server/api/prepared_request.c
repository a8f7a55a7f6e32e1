#include "server/api/prepared_request.h"

#include <stdlib.h>

#include "text/json_text.h"

void api_read_tokens(rq_tokens *out, api_problem *problem, const rq_tokenizer *tokenizer,
                     json_object *value, const char *field)
{
    rq_error err;
    const rq_string text = rq_json_bytes(value);
    api_check(problem,
              rq_tokenizer_encode(out, tokenizer, text.data, text.size, RQ_TEXT_MARKED, &err),
              &err);
    bool sound =
        json_object_is_type(value, json_type_string) || json_object_is_type(value, json_type_array);
    for (size_t i = 0; sound && i < rq_json_length(value); i++) {
        int64_t id;
        sound = rq_json_to_integer(&id, json_object_array_get_idx(value, i)) && id >= 0 &&
                id < rq_tokenizer_size(tokenizer) &&
                api_check(problem, rq_tokens_append(out, &(int32_t){(int32_t)id}, 1, &err), &err);
    }
    if (!sound)
        api_fail(problem, HTTP_BAD_REQUEST, field,
                 "\"%s\" must be text, or a list of token ids from 0 to %d", field,
                 rq_tokenizer_size(tokenizer) - 1);
}

static void encode_raw(api_order *order, const api_service *service)
{
    api_request *r = &order->request;
    for (size_t i = 0; i < order->prompt_count && !r->problem.status; i++) {
        rq_tokens *tokens = &order->prompts[i].tokens;
        api_read_tokens(tokens, &r->problem, service->tokenizer,
                        json_object_array_get_idx(r->prompts, i), "prompt");
        if (!tokens->count)
            api_refuse(r, "prompt", "a prompt is empty; give at least one token, such as BOS");
    }
}

/* The earlier tokens bring their own preamble, which gives way to new system text or a format. */
static void put_after_earlier_turns(api_order *order, const api_service *service)
{
    api_request *r = &order->request;
    rq_prompt *prompt = order->prompts;
    rq_tokens earlier = {0}, all = {0};
    api_read_tokens(&earlier, &r->problem, service->tokenizer, r->earlier_ids, "context");
    const int32_t user = rq_tokenizer_marker(service->tokenizer, RQ_MARKER_USER);
    size_t first_turn = 0;
    while (first_turn < earlier.count && earlier.ids[first_turn] != user)
        first_turn++;
    if (first_turn == earlier.count) {
        api_refuse(r, "context", "\"context\" must be the list that an earlier reply gave");
        rq_tokens_free(&earlier);
        return;
    }
    const bool renewed =
        r->chat.messages->role == RQ_ROLE_SYSTEM || r->chat.format != RQ_FORMAT_TEXT;
    const size_t preamble = renewed ? prompt->preamble : first_turn;
    const rq_tokens parts[] = {
        {.ids = renewed ? prompt->tokens.ids : earlier.ids, .count = preamble},
        {.ids = earlier.ids + first_turn, .count = earlier.count - first_turn},
        {.ids = prompt->tokens.ids + prompt->preamble,
         .count = prompt->tokens.count - prompt->preamble}};
    rq_error err;
    for (size_t i = 0; i < RQ_COUNT(parts) && !r->problem.status; i++)
        api_check(&r->problem, rq_tokens_append(&all, parts[i].ids, parts[i].count, &err), &err);
    rq_tokens_free(&earlier);
    rq_tokens_free(&prompt->tokens);
    prompt->tokens = all;
    prompt->preamble = preamble;
}

static void encode_chat(api_order *order, const api_service *service)
{
    api_request *r = &order->request;
    rq_error err;
    if (api_check(&r->problem, rq_chat_encode(order->prompts, service->tokenizer, &r->chat, &err),
                  &err) &&
        rq_json_length(r->earlier_ids))
        put_after_earlier_turns(order, service);
}

static void open_enforcer(api_order *order, const api_service *service)
{
    api_request *r = &order->request;
    rq_prompt *prompt = order->prompts;
    rq_error err;
    if (rq_restricts_content(&r->chat, r->demands))
        r->stop_count = 0; /* one could only break the content, which ends by itself */
    const size_t plain = prompt->tokens.count;
    api_check(
        &r->problem,
        rq_enforcer_open(&order->enforcer, service->lexicon, &r->chat, r->demands, prompt, &err),
        &err);
    order->forced = prompt->tokens.count - plain;
}

bool api_order_read(api_order *out, const api_service *service, const api_protocol *protocol,
                    json_object *body, int caller)
{
    *out = (api_order){0};
    api_request *r = &out->request;
    api_request_start(r, body, &service->defaults);
    r->caller = caller;
    r->store = service->store;
    protocol->read(r);
    if (r->samples > 1 && !protocol->has_choices)
        api_refuse(r, "n",
                   "\"n\" must be 1 here; /v1/chat/completions and /v1/completions give several "
                   "choices");
    api_request_end(r);
    if (r->problem.status || r->asks_nothing)
        return !r->problem.status;
    const size_t count = r->prompts ? rq_json_length(r->prompts) : 1;
    out->prompts = calloc(count, sizeof *out->prompts);
    if (!out->prompts) {
        api_fail_memory(&r->problem);
        return false;
    }
    out->prompt_count = count;
    (r->prompts ? encode_raw : encode_chat)(out, service);
    if (!r->problem.status)
        open_enforcer(out, service);
    return !r->problem.status;
}

void api_order_answer(api_answer *answer, const api_order *order, const api_service *service,
                      const api_protocol *protocol)
{
    const api_request *r = &order->request;
    answer->protocol = protocol;
    answer->request = r;
    answer->tokenizer = service->tokenizer;
    answer->model = r->model.data ? r->model : rq_string_of(service->name);
    answer->prompt = order->prompts;
    answer->starts_reasoning = order->prompts && order->prompts->in_reasoning;
    answer->choice_count = (int)order->prompt_count * r->samples;
}

void api_order_free(api_order *order)
{
    for (size_t i = 0; i < order->prompt_count; i++)
        rq_tokens_free(&order->prompts[i].tokens);
    free(order->prompts);
    rq_enforcer_close(order->enforcer);
    api_request_free(&order->request);
}
