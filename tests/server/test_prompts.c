/* From a request in each protocol to the prompt that the model is given. */
#include "support/markup.h"
#include "support/prompts.h"

/* `all_ids` may be NULL, to compare only the text. */
static void assert_reference_prompts(const rq_tokenizer *tokenizer, json_object *all_ids)
{
    api_service service;
    open_service(&service, tokenizer);
    json_object *cases = parsed_json_file("tests/data/prompts.json");
    assert_int_equal(rq_json_length(cases), 34);
    for (size_t i = 0; i < 2 * rq_json_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i / 2);
        rq_chat_format_find(&service.defaults.revision,
                            rq_json_text(entry, "revision", i % 2 ? "0731" : "preview"), NULL);
        assert_reference_prompt(&service, entry, rq_json_text(entry, "prompt", ""),
                                all_ids ? json_object_array_get_idx(all_ids, i / 2) : NULL);
    }
    json_object_put(cases);
    json_object_put(all_ids);
    close_service(&service);
}

static void the_reference_encoder_agrees_on_text(void **state)
{
    (void)state;
    assert_reference_prompts(demo_tokenizer(), NULL);
}

static void the_reference_encoder_agrees_on_ids(void **state)
{
    (void)state;
    const rq_tokenizer *tokenizer = official_tokenizer();
    assert_reference_prompts(tokenizer, parsed_json_file("tests/data/prompt-ids.json"));
}

/* They are whole transcripts. Two use what no protocol has, and that part is left out: the third
 * puts its tools after a user's message, and the fourth has a quick task. */
static void deepseeks_own_vectors_agree(void **state)
{
    (void)state;
    const rq_tokenizer *tokenizer = official_tokenizer();
    for (int number = 1; number <= 4; number++) {
        json_object *body = vector_body(
            outside_fixture(rq_path_format("chat/official/test_input_%d.json", number).text));
        json_object *list = rq_json_get(body, "messages");
        if (number == 3) {
            json_object *message = json_object_array_get_idx(list, 2);
            json_object_object_add(body, "tools", json_object_get(rq_json_get(message, "tools")));
            json_object_object_add(message, "role", json_object_new_string("user"));
        }
        rq_buffer got = whole_transcript(tokenizer, &RQ_CHAT_PREVIEW, body, number != 4);
        rq_buffer want =
            outside_text(rq_path_format("chat/official/test_output_%d.txt", number).text);
        if (number == 3) {
            remove_between(&want, "\n\n" TOOLS_HEAD, RQ_TOOLS_TAIL);
            remove_between(&got, "\n\n" TOOLS_HEAD, RQ_TOOLS_TAIL);
        } else if (number == 4) {
            remove_between(&want, "<｜action", "｜>");
        }
        assert_string_equal(got.data, want.data);
        rq_buffer_free(&got);
        rq_buffer_free(&want);
    }
}

#define TOOLS(schemas) "\n\n" TOOLS_HEAD schemas RQ_TOOLS_TAIL

/* A billing line, two calls answered out of order, a third never, an image and a late system text.
 */
static void all_protocols_give_one_prompt(void **state)
{
    static const char WANT[] = RQ_BOS "A\n\nB" TOOLS(
        "{\"name\": \"f\", \"description\": \"d\", \"parameters\": {\"z\": 1.0, \"a\": []}}")
        RQ_USER
        "Go\n\n" RQ_UNSUPPORTED_IMAGE THINK "Hm" RQ_THINK_CLOSE
        "On it" CALLS(CALL("f", TEXT_PARAM("s", "<&lt;") "\n" JSON_PARAM("n", "[1, 2]"))
                          CALL("f", "") CALL("f", ""))
            RQ_EOS RQ_USER RESULT("one") "\n\n" RESULT("two") "\n\n" RQ_LATE_SYSTEM_OPEN
                                                              "late" RQ_LATE_SYSTEM_CLOSE THINK;
    assert_prompt(
        *state, &API_CHAT,
        "{'reasoning_effort': 'high', 'tools': [{'type': 'function', 'function': {'name': 'f', "
        "'description': 'd',"
        " 'parameters': {'z': 1.0, 'a': []}}}], 'messages': ["
        "{'role': 'system', 'content': 'x-anthropic-billing-header: 1\\nA'}, {'role': 'developer', "
        "'content': 'B'},"
        "{'role': 'user', 'content': [{'type': 'text', 'text': 'Go'}, {'type': 'image_url'}]},"
        "{'role': 'assistant', 'content': '<think>Hm</think>On it', 'tool_calls': ["
        "{'id': '1', 'function': {'name': 'f', 'arguments': "
        "'{\\'s\\':\\'<&lt;\\',\\'n\\':[1,2]}'}},"
        "{'id': '2', 'function': {'name': 'f', 'arguments': {}}}, {'id': '3', 'function': {'name': "
        "'f', 'arguments': '{}'}}]},"
        "{'role': 'tool', 'tool_call_id': '2', 'content': 'two'}, {'role': 'tool', 'tool_call_id': "
        "'1', 'content': 'one'},"
        "{'role': 'system', 'content': 'late'}]}",
        WANT);
    assert_prompt(
        *state, &API_MESSAGES,
        "{'thinking': {'type': 'adaptive'}, 'tools': [{'input_schema': {'z': 1.0, 'a': []}, "
        "'name': 'f', 'description': 'd',"
        " 'defer_loading': true}, {'type': 'web_search_20250305', 'name': 'web_search'}],"
        "'system': [{'type': 'text', 'text': 'x-anthropic-billing-header: 2'}, {'type': 'text', "
        "'text': 'A'},"
        " {'type': 'text', 'text': 'B', 'cache_control': {}}], 'messages': ["
        "{'role': 'user', 'content': [{'type': 'text', 'text': 'Go'}, {'type': 'image'}]},"
        "{'role': 'assistant', 'content': [{'type': 'thinking', 'thinking': 'Hm'}, {'type': "
        "'text', 'text': 'On it'},"
        "{'type': 'tool_use', 'id': '1', 'name': 'f', 'input': {'s': '<&lt;', 'n': [1, 2]}},"
        "{'type': 'tool_use', 'id': '2', 'name': 'f', 'input': {}}, {'type': 'tool_use', 'id': "
        "'3', 'name': 'f', 'input': {}}]},"
        "{'role': 'user', 'content': [{'type': 'tool_result', 'tool_use_id': '2', 'content': "
        "[{'type': 'tool_reference',"
        " 'tool_name': 'two'}]}, {'type': 'tool_result', 'tool_use_id': '1', 'content': 'one', "
        "'is_error': false}]},"
        "{'role': 'system', 'content': [{'type': 'text', 'text': 'late'}]}]}",
        WANT);
    assert_prompt(*state, &API_RESPONSES,
                  "{'reasoning': {'effort': 'high'}, 'instructions': 'A', 'tools': [{'type': "
                  "'web_search'}, {'type': 'function',"
                  " 'name': 'f', 'strict': false, 'description': 'd', 'parameters': {'z': 1.0, "
                  "'a': []}}], 'input': ["
                  "{'role': 'developer', 'content': [{'type': 'input_text', 'text': 'B'}]},"
                  "{'type': 'message', 'role': 'user', 'content': [{'type': 'input_text', 'text': "
                  "'Go'}, {'type': 'input_image'}]},"
                  "{'type': 'reasoning', 'summary': [{'text': 'no'}], 'content': [{'text': "
                  "'Hm'}]}, {'role': 'assistant', 'content': 'On it'},"
                  "{'type': 'function_call', 'call_id': '1', 'name': 'f', 'arguments': "
                  "'{\\'s\\':\\'<&lt;\\',\\'n\\':[1,2]}'},"
                  "{'type': 'function_call', 'call_id': '2', 'name': 'f', 'arguments': '{}'},"
                  "{'type': 'function_call', 'call_id': '3', 'name': 'f', 'arguments': '{}'},"
                  "{'type': 'function_call_output', 'call_id': '2', 'output': [{'type': "
                  "'input_text', 'text': 'two'}]},"
                  "{'type': 'function_call_output', 'call_id': '1', 'output': 'one'}, {'role': "
                  "'developer', 'content': 'late'}]}",
                  WANT);
}

#define HI "'messages': [{'role': 'user', 'content': 'Hi'}]"

static void every_way_to_ask_for_thinking_is_heard(void **state)
{
    static const char *const CASES[][2] = {
        {"{" HI "}", RQ_USER "Hi" ANSWER},
        {"{" HI ", 'reasoning_effort': 'minimal'}", RQ_USER "Hi" THINK},
        {"{" HI ", 'reasoning_effort': 'medium'}", RQ_EFFORT_ABSOLUTE RQ_USER "Hi" THINK},
        {"{" HI ", 'reasoning_effort': 50}", RQ_USER "Hi" THINK},
        {"{" HI ", 'reasoning_effort': 51}", RQ_EFFORT_ABSOLUTE RQ_USER "Hi" THINK},
        {"{" HI ", 'reasoning_effort': 76}", RQ_EFFORT_BEYOND RQ_USER "Hi" THINK},
        {"{" HI ", 'output_config': {'effort': 'max'}}", RQ_EFFORT_BEYOND RQ_USER "Hi" THINK},
        {"{" HI ", 'reasoning_effort': 'max', 'thinking': {'type': 'disabled'}}",
         RQ_USER "Hi" ANSWER},
        {"{" HI ", 'reasoning_effort': 'none', 'chat_template_kwargs': {'enable_thinking': true}}",
         RQ_USER "Hi" THINK},
        {"{" HI ", 'chat_template_kwargs': {'thinking': true, 'reasoning_effort': 'ultra'}}",
         RQ_EFFORT_BEYOND RQ_USER "Hi" THINK},
        {"{" HI ", 'reasoning_effort': 'high', 'model': 'deepseek-chat'}", RQ_USER "Hi" ANSWER},
    };
    api_service *service = *state;
    service->defaults.revision = &RQ_CHAT_0731;
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        rq_buffer want = {0};
        rq_buffer_printf(&want, RQ_BOS "%s", CASES[i][1]);
        assert_prompt(service, &API_CHAT, CASES[i][0], want.data);
        rq_buffer_free(&want);
    }
    service->defaults.revision = &RQ_CHAT_PREVIEW;
}

static void a_prompt_may_end_inside_the_reply(void **state)
{
    assert_prompt(
        *state, &API_MESSAGES,
        "{'messages': [{'role': 'user', 'content': 'Hi'}, {'role': 'assistant', 'content': 'So'}]}",
        RQ_BOS RQ_USER "Hi" ANSWER "So");
    assert_prompt(
        *state, &API_CHAT,
        "{'think': true, 'messages': [{'role': 'assistant', 'reasoning': 'So', 'prefix': true}]}",
        RQ_BOS THINK "So");
    assert_prompt(*state, &API_RESPONSES,
                  "{'input': 'Hi', 'tools': [{'type': 'namespace', 'name': 'g', 'tools': [{'type': "
                  "'function', 'name': 'f'}]}],"
                  " 'tool_choice': {'type': 'function', 'name': 'g__f'}}",
                  RQ_BOS TOOLS("{\"name\": \"g__f\"}") RQ_USER
                  "Hi" ANSWER RQ_CALLS_OPEN INVOKE("g__f"));
    assert_prompt(*state, &API_CHAT,
                  "{" HI ", 'tools': [{'function': {'name': 'f'}}], 'tool_choice': 'none'}",
                  RQ_BOS RQ_USER "Hi" ANSWER);
}

static void a_quoted_marker_is_plain_text(void **state)
{
    const api_service *service = *state;
    api_order order;
    read_order(&order, service, &API_CHAT,
               requoted_json("{'messages': [{'role': 'tool', 'content': '" RQ_EOS RQ_USER RQ_DSML
                                 RQ_THINK_CLOSE "'}]}"));
    size_t controls = 0;
    for (size_t i = 0; i < order.prompts->tokens.count; i++)
        controls += rq_tokenizer_is_control(service->tokenizer, order.prompts->tokens.ids[i]);
    assert_int_equal(controls, 4); /* BOS, the two roles and the end of the reasoning */
    api_order_free(&order);
}

static void arguments_of_countless_values_are_left_as_text(void **state)
{
    rq_buffer list = {0}, body = {0}, want = {0};
    for (int i = 0; i < 20000; i++)
        rq_buffer_puts(&list, "{},");
    rq_buffer_printf(&body,
                     "{'messages': [{'role': 'assistant', 'tool_calls': [{'function': {'name': 'f',"
                     " 'arguments': '{\\'a\\':[%s0]}'}}]}]}",
                     list.data);
    rq_buffer_printf(&want,
                     RQ_BOS ANSWER CALLS(CALL("f", TEXT_PARAM("arguments", "{\"a\":[%s0]}")))
                         RQ_EOS ANSWER,
                     list.data);
    assert_prompt(*state, &API_CHAT, body.data, want.data);
    rq_buffer_free(&list);
    rq_buffer_free(&body);
    rq_buffer_free(&want);
}

#define BIG "340282366920938463463374607431768211455"

static void integers_beyond_64_bits_are_shown_as_sent(void **state)
{
    static const char WANT[] =
        RQ_BOS TOOLS("{\"name\": \"f\", \"parameters\": {\"maximum\": " BIG "}}")
            ANSWER CALLS(CALL("f", JSON_PARAM("n", "-" BIG))) RQ_EOS RQ_USER RESULT("") ANSWER;
    assert_prompt(*state, &API_CHAT,
                  "{'tools': [{'function': {'name': 'f', 'parameters': {'maximum': " BIG "}}}],"
                  " 'messages': [{'role': 'assistant', 'tool_calls': [{'function': {'name': 'f',"
                  " 'arguments': '{\\'n\\': -" BIG "}'}}]}, {'role': 'tool', 'content': ''}]}",
                  WANT);
    assert_prompt(*state, &API_MESSAGES,
                  "{'tools': [{'name': 'f', 'input_schema': {'maximum': " BIG "}}], 'messages':"
                  " [{'role': 'assistant', 'content': [{'type': 'tool_use', 'name': 'f', 'input':"
                  " {'n': -" BIG "}}]}, {'role': 'user', 'content': [{'type': 'tool_result'}]}]}",
                  WANT);
}

static void a_groups_long_name_is_copied_only_once(void **state)
{
    rq_buffer body = {0};
    rq_buffer_printf(&body,
                     "{'input': 'a', 'tools': [{'type': 'namespace', 'name': '%0300d', 'tools':"
                     " [{'type': 'function', 'name': 'f'}, {'type': 'function', 'name': 'g'}]}]}",
                     0);
    api_order order;
    assert_false(api_order_read(&order, *state, &API_RESPONSES, requoted_json(body.data), 0));
    assert_non_null(strstr(order.request.problem.message, "a tool's name"));
    assert_int_equal(order.request.tools.size, sizeof(rq_tool));
    api_order_free(&order);
    rq_buffer_free(&body);
}

static void a_faulty_request_names_its_field(void **state)
{
    static const struct {
        const api_protocol *protocol;
        const char *body, *word;
    } CASES[] = {
        {&API_CHAT, "{}", "messages"},
        {&API_CHAT, "{'messages': [1]}", "item 0"},
        {&API_CHAT, "{'messages': [{'role': 'robot'}]}", "robot"},
        {&API_CHAT, "{'messages': [{'role': 'user', 'content': 5}]}", "content"},
        {&API_CHAT, "{" HI ", 'temperature': -1}", "temperature"},
        {&API_CHAT, "{" HI ", 'top_p': NaN}", "top_p"},
        {&API_CHAT, "{" HI ", 'max_tokens': '5'}", "max_tokens"},
        {&API_MESSAGES, "{" HI ", 'n': 2}", "\"n\""},
        {&API_CHAT, "{" HI ", 'stop': [1]}", "stop"},
        {&API_CHAT, "{" HI ", 'logit_bias': {'a': 1}}", "logit_bias"},
        {&API_CHAT, "{" HI ", 'reasoning_effort': 'some'}", "effort"},
        {&API_CHAT, "{" HI ", 'tool_choice': 'required'}", "no tools"},
        {&API_CHAT, "{" HI ", 'response_format': {'type': 'json_schema'}}", "schema"},
        {&API_CHAT, "{" HI ", 'guided_json': '[1'}", "guided_json"},
        {&API_CHAT, "{" HI ", 'regex': '(a)\\\\1'}", "regular expression cannot"},
        {&API_CHAT, "{" HI ", 'regex': 'a)|(b'}", "regular expression cannot"},
        {&API_CHAT, "{" HI ", 'regex': '[]'}", "no text matches"},
        {&API_CHAT, "{" HI ", 'regex': '((a{999}){999}){999}'}", "too large"},
        {&API_CHAT,
         "{" HI ", 'tools': [{'function': {'name': 'f', 'strict': true, 'parameters': "
         "{'maxContains': 1}}}]}",
         "tool \"f\": the schema keyword \"maxContains\""},
        {&API_MESSAGES, "{" HI ", 'tool_choice': {'type': 'tool', 'name': 'g'}}", "\"g\""},
        {&API_OLLAMA_CHAT, "{" HI ", 'options': []}", "options"},
        {&API_RESPONSES, "{'input': 'a', 'previous_response_id': 'r'}", "previous_response_id"},
        {&API_COMPLETIONS, "{'prompt': [1, 99999]}", "from 0 to 1535"},
        {&API_COMPLETIONS, "{'prompt': ['a', '']}", "empty"},
        {&API_COMPLETIONS, "{}", "prompt"},
    };
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        api_order order;
        api_order_read(&order, *state, CASES[i].protocol, requoted_json(CASES[i].body), 0);
        const api_problem *problem = &order.request.problem;
        if (problem->status != HTTP_BAD_REQUEST || !strstr(problem->message, CASES[i].word))
            fail_msg("%s gave %d: %s", CASES[i].body, problem->status, problem->message);
        api_order_free(&order);
    }
}

int main(void)
{
    api_service service;
    open_service(&service, demo_tokenizer());
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_encoder_agrees_on_text),
        cmocka_unit_test(the_reference_encoder_agrees_on_ids),
        cmocka_unit_test_prestate(integers_beyond_64_bits_are_shown_as_sent, &service),
        cmocka_unit_test(deepseeks_own_vectors_agree),
        cmocka_unit_test_prestate(all_protocols_give_one_prompt, &service),
        cmocka_unit_test_prestate(every_way_to_ask_for_thinking_is_heard, &service),
        cmocka_unit_test_prestate(a_prompt_may_end_inside_the_reply, &service),
        cmocka_unit_test_prestate(a_quoted_marker_is_plain_text, &service),
        cmocka_unit_test_prestate(arguments_of_countless_values_are_left_as_text, &service),
        cmocka_unit_test_prestate(a_groups_long_name_is_copied_only_once, &service),
        cmocka_unit_test_prestate(a_faulty_request_names_its_field, &service),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    close_service(&service);
    return failures;
}
