/* Reading requests and compiling their schemas. The first byte picks the protocol, or makes the
 * rest a bare schema. What is accepted then guides a walk, which must never be left without a
 * token. */
#include "support/service.h"

#include <stdlib.h>

#include "server/routes.h"
#include "text/json_text.h"

static void walk(const api_order *order, const rq_tokenizer *tokenizer, uint64_t seed)
{
    enum { STEPS = 24 };
    const rq_guide guide = rq_enforcer_guide(order->enforcer);
    const int32_t size = rq_tokenizer_size(tokenizer);
    const rq_chat *chat = &order->request.chat;
    rq_buffer text = {0};
    for (int step = 0; guide.allowed && step < STEPS; step++) {
        const uint32_t *mask = guide.allowed(guide.state);
        int32_t token = (int32_t)random_below(&seed, (size_t)size);
        for (int32_t tries = 0; mask && !(mask[token / 32] >> token % 32 & 1);
             token = (token + 1) % size)
            if (++tries == size)
                abort();
        guide.accept(guide.state, token);
        if (token != rq_tokenizer_marker(tokenizer, RQ_MARKER_EOS)) {
            rq_tokenizer_decode(&text, tokenizer, &token, 1, NULL);
            continue;
        }
        const bool is_json = chat->format != RQ_FORMAT_TEXT && !chat->thinking &&
                             !chat->tool_count && !chat->continues;
        if (is_json && !rq_enforcer_is_stuck(order->enforcer) &&
            !rq_json_is_strict(rq_string_in(&text), RQ_JSON_MAX_DEPTH))
            abort();
        break;
    }
    rq_buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const api_protocol *const PROTOCOLS[] = {&API_CHAT, &API_COMPLETIONS, &API_MESSAGES,
                                                    &API_RESPONSES, &API_CHAT};
    static api_service service;
    if (!service.tokenizer)
        open_service(&service, demo_tokenizer());
    if (!size)
        return 0;
    const size_t kind = (data[0] - (size_t)'0') % RQ_COUNT(PROTOCOLS);
    json_object *body =
        api_parse_body(&(api_problem){0}, (rq_string){(const char *)data + 1, size - 1});
    if (!body)
        return 0;
    if (kind == RQ_COUNT(PROTOCOLS) - 1) {
        json_object *schema = body;
        body = requoted_json(
            "{'messages': [{'role': 'user'}], 'response_format': {'type': 'json_schema'}}");
        json_object_object_add(rq_json_get(body, "response_format"), "schema", schema);
    }
    api_order order;
    if (api_order_read(&order, &service, PROTOCOLS[kind], body) && order.enforcer)
        walk(&order, service.tokenizer, size << 32);
    api_order_free(&order);
    return 0;
}
