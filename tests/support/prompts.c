#include "support/prompts.h"

#include "format/chat_literals.h"

static rq_buffer text_of(const rq_tokenizer *tokenizer, const rq_tokens *tokens)
{
    rq_error err;
    rq_buffer text = {0};
    assert_ok(rq_tokenizer_decode(&text, tokenizer, tokens->ids, tokens->count, &err), err);
    return text;
}

void read_order(api_order *order, const api_service *service, const api_protocol *protocol,
                json_object *body)
{
    if (!api_order_read(order, service, protocol, body, 0))
        fail_msg("%s", order->request.problem.message);
}

static void assert_spells(const rq_tokenizer *tokenizer, const rq_tokens *tokens, const char *want)
{
    rq_buffer got = text_of(tokenizer, tokens);
    assert_string_equal(got.data, want);
    rq_buffer_free(&got);
}

void assert_prompt(const api_service *service, const api_protocol *protocol, const char *body,
                   const char *want)
{
    api_order order;
    read_order(&order, service, protocol, requoted_json(body));
    assert_spells(service->tokenizer, &order.prompts->tokens, want);
    api_order_free(&order);
}

void assert_reference_prompt(const api_service *service, json_object *entry, const char *want,
                             json_object *ids)
{
    json_object *body = json_object_get(rq_json_get(entry, "request"));
    json_object_object_add(body, "think", json_object_get(rq_json_get(entry, "thinking")));
    api_order order;
    read_order(&order, service, &API_CHAT, body);
    const rq_tokens *tokens = &order.prompts->tokens;
    assert_spells(service->tokenizer, tokens, want);
    json_object *list = rq_json_get(ids, "ids");
    assert_true(!ids || tokens->count == rq_json_length(list));
    for (size_t at = 0; at < rq_json_length(list); at++)
        assert_int_equal(tokens->ids[at], json_object_get_int(json_object_array_get_idx(list, at)));
    api_order_free(&order);
}

json_object *vector_body(const char *path)
{
    json_object *body = parsed_json_file(path);
    if (rq_json_length(body)) {
        json_object *list = body;
        json_object_object_add(body = json_object_new_object(), "messages", list);
    }
    return body;
}

rq_buffer whole_transcript(const rq_tokenizer *tokenizer, const rq_chat_format *format,
                           json_object *body, bool thinking)
{
    const api_defaults defaults = {.thinking = thinking, .revision = format};
    api_request r;
    api_request_start(&r, body, &defaults);
    API_CHAT.read(&r);
    api_request_end(&r);
    assert_int_equal(r.problem.status, 0);
    r.chat.continues = true;
    rq_error err;
    rq_prompt prompt;
    assert_ok(rq_chat_encode(&prompt, tokenizer, &r.chat, &err), err);
    rq_buffer text = text_of(tokenizer, &prompt.tokens);
    rq_buffer_puts(&text, RQ_EOS);
    rq_tokens_free(&prompt.tokens);
    api_request_free(&r);
    return text;
}

rq_buffer outside_text(const char *name)
{
    rq_error err;
    rq_buffer text;
    assert_ok(rq_file_read_text(&text, outside_fixture(name), &err), err);
    return text;
}

void remove_between(rq_buffer *text, const char *first, const char *last)
{
    char *start = strstr(text->data, first);
    assert_non_null(start);
    const char *end = strstr(start, last) + strlen(last);
    memmove(start, end, strlen(end) + 1);
    rq_buffer_truncate(text, strlen(text->data));
}
