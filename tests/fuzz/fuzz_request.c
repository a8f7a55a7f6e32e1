/* Reading requests and compiling their schemas. The first byte picks the protocol, or makes the
 * rest a bare schema, or a path with its body on the next line. What is accepted then guides a
 * walk, which must never be left without a token, and is answered. */
#include "support/service.h"

#include <stdlib.h>

#include "server/http/page.h"
#include "server/routes.h"
#include "text/json_text.h"

static void walk(const api_order *order, rq_enforcer *enforcer, const rq_tokenizer *tokenizer,
                 uint64_t seed)
{
    enum { STEPS = 24 };
    const rq_guide guide = rq_enforcer_guide(enforcer);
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
        const bool is_json = chat->format != RQ_FORMAT_TEXT && !order->prompts->in_reasoning &&
                             !chat->tool_count && !chat->continues;
        if (is_json && !rq_enforcer_is_stuck(enforcer) &&
            !rq_json_is_strict(rq_string_in(&text), RQ_JSON_MAX_DEPTH))
            abort();
        break;
    }
    rq_buffer_free(&text);
}

static void require_json(rq_string text)
{
    json_object *value = NULL;
    if (rq_json_parse(&value, text.data, text.size, "", NULL) != RQ_OK)
        abort();
    json_object_put(value);
}

/* Each line is JSON, bare or as an event's data, or else is part of the framing of events. */
static void require_json_lines(rq_string rest)
{
    for (const char *end; rest.size && (end = memchr(rest.data, '\n', rest.size));) {
        rq_string line = {rest.data, (size_t)(end - rest.data)};
        rest = rq_string_after(rest, line.size + 1);
        if (!line.size || rq_string_is(line, "data: [DONE]") || rq_string_take(&line, "event: "))
            continue;
        rq_string_take(&line, "data: ");
        require_json(line);
    }
    if (rest.size)
        abort();
}

/* A refusal quotes the request, cut short at any byte. */
static void require_json_refusal(const api_problem *problem)
{
    static const api_family FAMILIES[] = {API_OPENAI, API_ANTHROPIC, API_OLLAMA};
    for (size_t i = 0; i < RQ_COUNT(FAMILIES); i++) {
        rq_buffer out = {0};
        api_write_problem(&out, problem, FAMILIES[i]);
        require_json(rq_string_in(&out));
        rq_buffer_free(&out);
    }
}

/* With a part of each kind. A reply echoes some of its request, and must be JSON all the same. */
static void answer(const api_order *order, const api_service *service, const api_protocol *protocol)
{
    const api_request *r = &order->request;
    api_answer a = {0};
    api_order_answer(&a, order, service, protocol);
    api_answer_begin(&a);
    strcpy(a.id, "1"); /* so that a later input can name a stored response */
    api_answer_add(&a, RQ_PART_REASONING, rq_string_of("a"));
    api_answer_add(&a, RQ_PART_CONTENT, rq_string_of("b"));
    if (r->chat.tool_count) {
        api_answer_add(&a, RQ_PART_CALL, r->chat.tools->name);
        api_answer_add(&a, RQ_PART_ARGUMENTS, rq_string_of("{\"" RQ_FREE_TEXT "\": \"c\"}"));
        api_answer_add(&a, RQ_PART_CALL_END, rq_string_of(""));
    }
    do
        api_answer_end_choice(&a, API_END_OF_TURN);
    while (a.choice < a.choice_count);
    (r->stream ? require_json_lines : require_json)(rq_string_in(&a.out));
    api_answer_free(&a);
}

/* It is compared with the inputs before it, and its record must be JSON whatever it holds. */
static void track(const api_order *order, const rq_tokenizer *tokenizer)
{
    const api_request *r = &order->request;
    const int length = (int)order->prompts->tokens.count;
    const rq_usage usage = {.prompt_tokens = length, .read_tokens = length};
    server_tracker *tracker = next_tracker();
    server_tracker_queue(tracker,
                         &(server_first_job){.chat = r->prompts ? NULL : &r->chat,
                                             .prompt = order->prompts,
                                             .tokenizer = tokenizer,
                                             .dropped_tools = rq_string_in(&r->dropped_tools)});
    server_tracker_hear(tracker, 0, &(rq_event){.kind = RQ_EVENT_PROGRESS, .usage = &usage});
    rq_buffer record = {0};
    rq_buffer_puts(&record, "{");
    server_record_write(&record, &tracker->record, true);
    rq_buffer_puts(&record, "}");
    if (!rq_json_is_strict(rq_string_in(&record), RQ_JSON_MAX_DEPTH))
        abort();
    rq_buffer_free(&record);
}

static void call_route(const api_service *service, rq_string text)
{
    char *path = strndup(text.data, text.size);
    const size_t length = strcspn(path, "\n");
    path[length] = 0;
    const api_route *route = api_find_route(path);
    if (server_page_find(path))
        server_page_type(server_page_find(path));
    free(path);
    api_problem problem = {0};
    json_object *body = route && route->answer && !strcmp(route->method, "POST")
                            ? api_parse_body(&problem, rq_string_after(text, length))
                            : NULL;
    rq_buffer out = {0};
    if (body)
        route->answer(&out, &problem, service, body);
    if (problem.status)
        require_json_refusal(&problem);
    else if (body)
        require_json(rq_string_in(&out));
    rq_buffer_free(&out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    enum { SCHEMA = 4, ROUTE, OLLAMA, KINDS = OLLAMA + 2 };
    static const api_protocol *const PROTOCOLS[] = {
        &API_CHAT,           &API_COMPLETIONS,     &API_MESSAGES,
        &API_RESPONSES,      [SCHEMA] = &API_CHAT, [OLLAMA] = &API_OLLAMA_CHAT,
        &API_OLLAMA_GENERATE};
    static api_service service;
    if (!service.tokenizer)
        open_service(&service, demo_tokenizer());
    if (!size)
        return 0;
    const size_t kind = (data[0] - (size_t)'0') % KINDS;
    const rq_string text = {(const char *)data + 1, size - 1};
    if (kind == ROUTE) {
        call_route(&service, text);
        return 0;
    }
    json_object *body = api_parse_body(&(api_problem){0}, text);
    if (!body)
        return 0;
    if (kind == SCHEMA) {
        json_object *schema = body;
        body = requoted_json(
            "{'messages': [{'role': 'user'}], 'response_format': {'type': 'json_schema'}}");
        json_object_object_add(rq_json_get(body, "response_format"), "schema", schema);
    }
    api_order order;
    if (api_order_read(&order, &service, PROTOCOLS[kind], body, 0)) {
        rq_enforcer *another = NULL;
        if (order.enforcer)
            walk(&order, order.enforcer, service.tokenizer, size << 32);
        if (order.request.samples > 1 &&
            rq_enforcer_open_another(&another, order.enforcer, NULL) == RQ_OK)
            walk(&order, another, service.tokenizer, size);
        rq_enforcer_close(another);
        answer(&order, &service, PROTOCOLS[kind]);
        if (order.prompt_count)
            track(&order, service.tokenizer);
    } else {
        require_json_refusal(&order.request.problem);
    }
    api_order_free(&order);
    return 0;
}
