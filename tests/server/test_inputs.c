/* Nothing that a client sends is dropped in silence: it reaches the model, or is refused by name.
 */
#include "support/service.h"

#include <limits.h>

#include "server/routes.h"

static void every_input_reaches_the_prompt(void **state)
{
    const api_service *service = *state;
    json_object *cases = parsed_json_file("tests/data/inputs.json");
    assert_true(rq_json_length(cases) > 0);
    for (size_t i = 0; i < rq_json_length(cases); i++) {
        json_object *want = json_object_array_get_idx(cases, i), *has = rq_json_get(want, "has");
        const char *name = rq_json_text(want, "name", "");
        api_order order;
        if (!api_order_read(&order, service,
                            api_find_route(rq_json_text(want, "path", ""))->protocol,
                            json_object_get(rq_json_get(want, "request")), 0))
            fail_msg("%s: %s", name, order.request.problem.message);
        rq_buffer prompt = {0};
        const rq_tokens *tokens = &order.prompts->tokens;
        rq_tokenizer_decode(&prompt, service->tokenizer, tokens->ids, tokens->count, NULL);
        const char *at = prompt.data, *lacks = rq_json_text(want, "lacks", NULL);
        for (size_t n = 0; at && n < rq_json_length(has); n++)
            at = strstr(at, json_object_get_string(json_object_array_get_idx(has, n)));
        if (!at || (lacks && strstr(prompt.data, lacks)))
            fail_msg("%s: the prompt ends\n%s", name,
                     prompt.data + prompt.size - RQ_MIN(prompt.size, 600));
        rq_buffer_free(&prompt);
        api_order_free(&order);
    }
    json_object_put(cases);
}

static const api_protocol *const PROTOCOLS[] = {&API_COMPLETIONS, &API_CHAT, &API_MESSAGES,
                                                &API_RESPONSES};

static void read_with(api_order *order, const api_service *service, const api_protocol *protocol,
                      const char *settings)
{
    rq_buffer body = {0};
    rq_buffer_printf(&body, "{'messages': [{'role': 'user'}], '%s': 'Hi', %s}",
                     protocol == &API_COMPLETIONS ? "prompt" : "input", settings);
    api_order_read(order, service, protocol, requoted_json(body.data), 0);
    rq_buffer_free(&body);
}

static void every_spelling_of_the_limit_counts_on_every_route(void **state)
{
    static const struct {
        const char *settings;
        int limit;
    } CASES[] = {
        {"'n_predict': 3", 3},
        {"'num_predict': 3", 3},
        {"'max_new_tokens': 3", 3},
        {"'max_tokens_to_sample': 3", 3},
        {"'max_tokens': -1", INT_MAX},
        {"'max_output_tokens': -1", INT_MAX},
        {"'n_predict': -2", INT_MAX},
        {"'n_predict': 3, 'max_tokens': -1", 3},
        {"'max_tokens': 5, 'max_completion_tokens': 7", 7},
    };
    for (size_t i = 0; i < RQ_COUNT(CASES) * RQ_COUNT(PROTOCOLS); i++) {
        api_order order;
        read_with(&order, *state, PROTOCOLS[i / RQ_COUNT(CASES)],
                  CASES[i % RQ_COUNT(CASES)].settings);
        assert_int_equal(order.request.problem.status, 0);
        assert_int_equal(order.request.max_tokens, CASES[i % RQ_COUNT(CASES)].limit);
        api_order_free(&order);
    }
}

static void what_would_change_the_answer_is_refused_by_name(void **state)
{
    static const struct {
        const api_protocol *protocol; /* NULL for all */
        const char *settings, *field;
    } CASES[] = {
        {NULL, "'max_tokens': -2", "max_tokens"},
        {NULL, "'seed': 18446744073709551616", "seed"},
        {NULL, "'cache_salt': 5", "cache_salt"},
        {NULL, "'typical_p': 0.9", "typical_p"},
        {NULL, "'mirostat': 2", "mirostat"},
        {NULL, "'dry_multiplier': 0.8", "dry_multiplier"},
        {NULL, "'regex': 'a+', 'guided_choice': ['a']", "regex"},
        {NULL, "'guided_choice': [1]", "guided_choice"},
        {NULL, "'json_schema': 1", "json_schema"},
        {NULL, "'structured_outputs': {'grammar': 'root ::= a'}", "grammar"},
        {NULL, "'structured_outputs': {'choice': []}", "structured_outputs"},
        {NULL, "'bad_words': ['a']", "bad_words"},
        {NULL, "'n_cmpl': 129", "n_cmpl"},
        {NULL, "'best_of': 2", "best_of"},
        {&API_RESPONSES, "'n': 2", "n"},
        {NULL, "'truncate_prompt_tokens': -1", "truncate_prompt_tokens"},
        {NULL, "'include_stop_str_in_output': true", "include_stop_str_in_output"},
        {&API_COMPLETIONS, "'tools': [{}]", "tools"},
        {&API_CHAT, "'add_generation_prompt': false", "add_generation_prompt"},
        {&API_CHAT, "'web_search_options': {}", "web_search_options"},
        {&API_CHAT, "'tool_choice': {'type': 'allowed_tools'}", "tool_choice"},
        {&API_MESSAGES, "'mcp_servers': [{}]", "mcp_servers"},
        {&API_RESPONSES, "'include': ['message.output_text.logprobs']", "include"},
        {&API_RESPONSES, "'tools': [{'name': 'f'}]", "tools"},
        {&API_RESPONSES, "'input': [{'type': 'compaction'}]", "input"},
        {&API_RESPONSES,
         "'tool_choice': {'type': 'allowed_tools', 'tools': [{'type': 'function', 'name': 'f'}]}",
         "tool_choice"},
    };
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        for (size_t p = 0; p < RQ_COUNT(PROTOCOLS); p++) {
            if (CASES[i].protocol && CASES[i].protocol != PROTOCOLS[p])
                continue;
            api_order order;
            read_with(&order, *state, PROTOCOLS[p], CASES[i].settings);
            assert_int_equal(order.request.problem.status, HTTP_BAD_REQUEST);
            assert_string_equal(order.request.problem.field, CASES[i].field);
            api_order_free(&order);
        }
    }
}

static void values_that_change_nothing_are_taken(void **state)
{
    api_order order;
    read_with(&order, *state, &API_CHAT,
              "'seed': 18446744073709551615, 'typical_p': 1.0, 'tfs_z': 1, 'top_n_sigma': -1, "
              "'mirostat': 0, 'dry_multiplier': 0.0,"
              " 'xtc_probability': 0, 'dynatemp_range': 0, 'grammar': '', 'lora': [], 'n_probs': 0,"
              " 'samplers': ['top_k'], 'add_generation_prompt': true, 'cache_salt': null");
    assert_int_equal(order.request.problem.status, 0);
    api_order_free(&order);
}

static void a_namespace_may_be_allowed_as_a_whole(void **state)
{
    api_order order;
    read_with(&order, *state, &API_RESPONSES,
              "'tools': [{'type': 'function', 'name': 'g'},"
              " {'type': 'namespace', 'name': 'g', 'tools': [{'type': 'custom', 'name': 'f'}]}],"
              " 'tool_choice': {'type': 'allowed_tools', 'mode': 'auto',"
              " 'tools': [{'type': 'namespace', 'name': 'g'}, {'type': 'web_search'}]}");
    const rq_chat *chat = &order.request.chat;
    assert_int_equal(chat->tool_count, 2);
    assert_true(chat->tools[0].barred && !chat->tools[1].barred &&
                !order.request.demands.must_call);
    api_order_free(&order);
}

int main(void)
{
    api_service service;
    open_service(&service, demo_tokenizer());
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_input_reaches_the_prompt, &service),
        cmocka_unit_test_prestate(every_spelling_of_the_limit_counts_on_every_route, &service),
        cmocka_unit_test_prestate(what_would_change_the_answer_is_refused_by_name, &service),
        cmocka_unit_test_prestate(values_that_change_nothing_are_taken, &service),
        cmocka_unit_test_prestate(a_namespace_may_be_allowed_as_a_whole, &service),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    close_service(&service);
    return failures;
}
