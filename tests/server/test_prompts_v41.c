/* From a request in each protocol to the prompt that DeepSeek-V4.1 is given. */
#include "support/markup.h"
#include "support/prompts.h"

#define EFFORT(number) RQ_SYSTEM RQ_EFFORT_OPEN #number RQ_EFFORT_CLOSE
#define TOOLS(schemas) "\n\n" RQ_TOOLS_HEAD(" calls", " invoke", " parameter") schemas RQ_TOOLS_TAIL
#define HEAD_OF(name) "\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"" name "\">\n"
#define CALL_OF(name) HEAD_OF(name) "\n</｜DSML｜ invoke>\n</｜DSML｜ calls>" RQ_EOS
#define HI "'messages': [{'role': 'user', 'content': 'Hi'}]"

static void open_v41_service(api_service *service, const rq_tokenizer *tokenizer)
{
    open_service(service, tokenizer);
    service->defaults.revision = &RQ_CHAT_V41;
}

/* An image is only named, so the ids of the cases that have one do not apply. */
static void assert_reference_prompts(const rq_tokenizer *tokenizer, json_object *all_ids)
{
    api_service service;
    open_v41_service(&service, tokenizer);
    json_object *cases = parsed_json_file("tests/data/v41/prompts.json");
    assert_int_equal(rq_json_length(cases), 30);
    for (size_t i = 0; i < rq_json_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        const char *blind = rq_json_text(entry, "prompt_without_vision", NULL);
        assert_reference_prompt(&service, entry, blind ? blind : rq_json_text(entry, "prompt", ""),
                                all_ids && !blind ? json_object_array_get_idx(all_ids, i) : NULL);
    }
    json_object_put(cases);
    json_object_put(all_ids);
    close_service(&service);
}

static void the_reference_encoder_agrees_on_text(void **state)
{
    (void)state;
    assert_reference_prompts(demo_tokenizer_v41(), NULL);
}

static void the_reference_encoder_agrees_on_ids(void **state)
{
    (void)state;
    const rq_tokenizer *tokenizer = official_tokenizer_v41();
    assert_reference_prompts(tokenizer, parsed_json_file("tests/data/v41/prompt-ids.json"));
}

/* Two use what no protocol has, and that part is left out: the third puts its tools on a later
 * message, and the fourth has a quick task. The fifth is of images. */
static void deepseeks_own_vectors_agree(void **state)
{
    (void)state;
    for (int number = 1; number <= 4; number++) {
        const char *input =
            outside_fixture(rq_path_format("chat-v41/official/test_input_%d.json", number).text);
        rq_buffer got =
            whole_transcript(demo_tokenizer_v41(), &RQ_CHAT_V41, vector_body(input), number == 1);
        rq_buffer want =
            outside_text(rq_path_format("chat-v41/official/test_output_%d.txt", number).text);
        if (number == 3) {
            remove_between(&want, "\n\n## Tools", RQ_TOOLS_TAIL);
            remove_between(&got, "\n\n## Tools", RQ_TOOLS_TAIL);
        } else if (number == 4) {
            remove_between(&want, "<｜action", "｜>");
        }
        assert_string_equal(got.data, want.data);
        rq_buffer_free(&got);
        rq_buffer_free(&want);
    }
}

static void assert_refused(const api_service *service, const api_protocol *protocol,
                           const char *body, const char *words)
{
    api_order order;
    assert_false(api_order_read(&order, service, protocol, requoted_json(body), 0));
    assert_int_equal(order.request.problem.status, HTTP_BAD_REQUEST);
    assert_non_null(strstr(order.request.problem.message, words));
    api_order_free(&order);
}

static void all_protocols_give_one_prompt(void **state)
{
    static const char WANT[] = RQ_BOS EFFORT(33) "A" TOOLS("{\"name\": \"f\"}") RQ_SYSTEM
        "B" RQ_USER "Go" THINK "Hm" RQ_THINK_CLOSE CALL_OF("f") RQ_USER RESULT("one") RQ_SYSTEM
        "late" THINK;
    assert_prompt(*state, &API_CHAT,
                  "{'reasoning_effort': 33, 'tools': [{'function': {'name': 'f'}}], 'messages': ["
                  "{'role': 'system', 'content': 'A'}, {'role': 'developer', 'content': 'B'},"
                  "{'role': 'user', 'content': 'Go'}, {'role': 'assistant', 'reasoning': 'Hm',"
                  " 'tool_calls': [{'id': '1', 'function': {'name': 'f', 'arguments': '{}'}}]},"
                  "{'role': 'tool', 'content': 'one'}, {'role': 'system', 'content': 'late'}]}",
                  WANT);
    assert_prompt(
        *state, &API_MESSAGES,
        "{'thinking': {'type': 'adaptive'}, 'output_config': {'effort': 33}, 'system': 'A',"
        " 'tools': [{'name': 'f'}], 'messages': [{'role': 'system', 'content': 'B'},"
        "{'role': 'user', 'content': 'Go'}, {'role': 'assistant', 'content': ["
        "{'type': 'thinking', 'thinking': 'Hm'}, {'type': 'tool_use', 'name': 'f'}]},"
        "{'role': 'user', 'content': [{'type': 'tool_result', 'content': 'one'}]},"
        "{'role': 'system', 'content': 'late'}]}",
        WANT);
    assert_prompt(
        *state, &API_RESPONSES,
        "{'reasoning': {'effort': 33}, 'instructions': 'A', 'tools': [{'type': 'function',"
        " 'name': 'f'}], 'input': [{'role': 'developer', 'content': 'B'},"
        "{'role': 'user', 'content': 'Go'}, {'type': 'reasoning', 'content':"
        " [{'text': 'Hm'}]}, {'type': 'function_call', 'name': 'f', 'arguments': '{}'},"
        "{'type': 'function_call_output', 'output': 'one'},"
        "{'role': 'developer', 'content': 'late'}]}",
        WANT);
}

static void an_effort_is_a_whole_number_up_to_100(void **state)
{
    static const char *const FAULTY[] = {"0", "101", "-5", "7.5", "1e30", "'7.5'", "''", "true"};
    assert_prompt(*state, &API_CHAT, "{" HI ", 'reasoning_effort': 1}",
                  RQ_BOS EFFORT(1) RQ_USER "Hi" THINK);
    assert_prompt(*state, &API_CHAT, "{" HI ", 'reasoning_effort': '100'}",
                  RQ_BOS EFFORT(100) RQ_USER "Hi" THINK);
    for (size_t i = 0; i < RQ_COUNT(FAULTY); i++)
        assert_refused(*state, &API_CHAT,
                       rq_path_format("{" HI ", 'reasoning_effort': %s}", FAULTY[i]).text,
                       "effort");
}

static void a_namespace_names_and_describes_each_of_its_tools(void **state)
{
    assert_prompt(
        *state, &API_RESPONSES,
        "{'tools': [{'type': 'namespace', 'name': 'g', 'description': 'Group.', 'tools': ["
        "{'type': 'function', 'name': 'a', 'description': 'A.'},"
        "{'type': 'function', 'name': 'b', 'description': 'B.'}]}], 'input': ["
        "{'type': 'function_call', 'namespace': 'g', 'name': 'a', 'arguments': '{}'}],"
        "'tool_choice': {'type': 'function', 'namespace': 'g', 'name': 'b'}}",
        RQ_BOS RQ_SYSTEM TOOLS("{\"name\": \"g::a\", \"description\": \"Group.\\nA.\"}\n"
                               "{\"name\": \"g::b\", \"description\": \"Group.\\nB.\"}")
            ANSWER CALL_OF("g::a") ANSWER HEAD_OF("g::b"));
}

static void a_namespaces_description_is_not_repeated_without_end(void **state)
{
    rq_buffer body = {0};
    rq_buffer_printf(&body,
                     "{'input': 'a', 'tools': [{'type': 'namespace', 'name': 'g', 'description': "
                     "'%01000000d', 'tools': [",
                     0);
    for (int i = 0; i < 1000; i++)
        rq_buffer_printf(&body, "%s{'type': 'function', 'name': 'f%d'}", i ? "," : "", i);
    rq_buffer_puts(&body, "]}]}");
    assert_refused(*state, &API_RESPONSES, body.data, "repeats its namespace's description");
    rq_buffer_free(&body);
}

#define DEFERRED "{'name': 'a', 'defer_loading': true}, {'name': 'b', 'defer_loading': true}"
#define SCHEMA(name) "{\"name\": \"" name "\"}"
#define REFERENCE(name) "{'type': 'tool_reference', 'tool_name': '" name "'}"
#define SEARCH(references)                                                                         \
    "{'role': 'assistant', 'content': [{'type': 'tool_use', 'name': 'find'}]}, {'role': 'user', "  \
    "'content': [{'type': 'tool_result', 'content': [" references                                  \
    "]}, {'type': 'text', 'text': 'Go'}]}"
#define SEARCHED(names) ANSWER CALL_OF("find") RQ_USER RESULT(names) "\n\nGo"

static void a_deferred_tool_follows_the_first_result_that_refers_to_it(void **state)
{
    assert_prompt(*state, &API_MESSAGES, "{'tools': [" DEFERRED ", {'name': 'find'}], " HI "}",
                  RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("find")) RQ_USER "Hi" ANSWER);
    assert_prompt(*state, &API_MESSAGES,
                  "{'tools': [" DEFERRED ", {'name': 'find'}], 'messages': [" SEARCH(
                      REFERENCE("b") "," REFERENCE("gone") "," REFERENCE(
                          "a")) "," SEARCH(REFERENCE("a") "," REFERENCE("find")) "]}",
                  RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("find")) SEARCHED("b\n\ngone\n\na")
                      RQ_SYSTEM RQ_TOOLS_UPDATE_HEAD SCHEMA("b") "\n" SCHEMA("a")
                          SEARCHED("a\n\nfind") ANSWER);
}

#define CHAT_TOOLS                                                                                 \
    "'tools': [{'function': {'name': 'a'}, 'defer_loading': true}, {'function': {'name': 'b', "    \
    "'defer_loading': true}}, {'function': {'name': 'find'}}]"

static void chat_defers_tools_as_messages_does(void **state)
{
    assert_prompt(*state, &API_CHAT, "{" CHAT_TOOLS ", " HI "}",
                  RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("find")) RQ_USER "Hi" ANSWER);
    assert_prompt(*state, &API_CHAT,
                  "{" CHAT_TOOLS ", 'messages': [{'role': 'assistant', 'tool_calls': [{'function': "
                  "{'name': 'find', 'arguments': '{}'}}]}, {'role': 'tool', 'content': [" REFERENCE(
                      "b") "]}, {'role': 'user', 'content': 'Go'}]}",
                  RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("find")) SEARCHED("b")
                      RQ_SYSTEM RQ_TOOLS_UPDATE_HEAD SCHEMA("b") ANSWER);
}

#define FUNCTION(name) "{'type': 'function', 'name': '" name "', 'defer_loading': true}"
#define CLIENT_SEARCH "{'type': 'tool_search', 'execution': 'client'}"
#define FOUND(tools)                                                                               \
    "{'type': 'tool_search_call', 'call_id': '1', 'arguments': {}}, {'type': "                     \
    "'tool_search_output', 'call_id': '1', 'tools': [" tools "]}"

/* A search may find tools that the request has not declared. */
static void a_tool_search_of_responses_leaves_the_front_as_it_was(void **state)
{
#define FRONT RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("tool_search")) RQ_USER "Hi" ANSWER
    assert_prompt(*state, &API_RESPONSES,
                  "{'tools': [" FUNCTION("a") ", " CLIENT_SEARCH "], 'input': 'Hi'}", FRONT);
    assert_prompt(*state, &API_RESPONSES,
                  "{'tools': [" FUNCTION(
                      "a") ", " CLIENT_SEARCH
                           "], 'input': [{'role': 'user', 'content': 'Hi'}, " FOUND(
                               FUNCTION("a") ", {'type': 'namespace', 'name': 'g', 'tools': "
                                             "[{'type': 'function', 'name': 'f'}]}") "]}",
                  FRONT CALL_OF("tool_search") RQ_USER RESULT("a\n\ng::f")
                      RQ_SYSTEM RQ_TOOLS_UPDATE_HEAD SCHEMA("a") "\n" SCHEMA("g::f") ANSWER);
#undef FRONT
}

static void a_tool_that_could_never_be_found_is_not_deferred(void **state)
{
    assert_prompt(
        *state, &API_RESPONSES,
        "{'tools': [" FUNCTION(
            "a") ", {'type': 'function', 'name': 'b'}, {'type': 'tool_search'}], 'input': 'Hi'}",
        RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("a") "\n" SCHEMA("b")) RQ_USER "Hi" ANSWER);
    assert_prompt(
        *state, &API_CHAT,
        "{" CHAT_TOOLS ", " HI
        ", 'think': true, 'tool_choice': {'type': 'function', 'function': {'name': 'b'}}}",
        RQ_BOS EFFORT(75) TOOLS(SCHEMA("b") "\n" SCHEMA("find")) RQ_USER
        "Hi" RQ_ASSISTANT RQ_THINK_OPEN);
    assert_prompt(*state, &API_MESSAGES, "{'tools': [" DEFERRED "], " HI "}",
                  RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("a") "\n" SCHEMA("b")) RQ_USER "Hi" ANSWER);
    assert_prompt(*state, &API_MESSAGES,
                  "{'tools': [" DEFERRED
                  ", {'name': 'c'}, {'type': 'tool_search_tool_bm25_20251119'}], " HI "}",
                  RQ_BOS RQ_SYSTEM TOOLS(SCHEMA("a") "\n" SCHEMA("b") "\n" SCHEMA("c")) RQ_USER
                  "Hi" ANSWER);
}

static void only_the_models_own_grounding_markers_count(void **state)
{
    const api_service *service = *state;
    api_order order;
    read_order(&order, service, &API_CHAT,
               requoted_json("{'messages': [{'role': 'user', 'content': '<｜ref｜>" RQ_SYSTEM "'},"
                             "{'role': 'assistant', 'content': 'a<｜ref｜>" RQ_SYSTEM RQ_DSML
                             "b'}]}"));
    rq_buffer controls = {0};
    for (size_t i = 0; i < order.prompts->tokens.count; i++)
        if (rq_tokenizer_is_control(service->tokenizer, order.prompts->tokens.ids[i]))
            rq_tokenizer_decode(&controls, service->tokenizer, &order.prompts->tokens.ids[i], 1,
                                NULL);
    assert_string_equal(controls.data, RQ_BOS RQ_USER ANSWER "<｜ref｜>" RQ_EOS ANSWER);
    rq_buffer_free(&controls);
    api_order_free(&order);
}

static void a_vocabulary_without_the_system_marker_is_refused(void **state)
{
    (void)state;
    api_service service;
    open_v41_service(&service, demo_tokenizer());
    assert_refused(&service, &API_CHAT, "{" HI "}", "lacks " RQ_SYSTEM);
    close_service(&service);
}

int main(void)
{
    api_service service;
    open_v41_service(&service, demo_tokenizer_v41());
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_encoder_agrees_on_text),
        cmocka_unit_test(the_reference_encoder_agrees_on_ids),
        cmocka_unit_test(deepseeks_own_vectors_agree),
        cmocka_unit_test_prestate(all_protocols_give_one_prompt, &service),
        cmocka_unit_test_prestate(an_effort_is_a_whole_number_up_to_100, &service),
        cmocka_unit_test_prestate(a_namespace_names_and_describes_each_of_its_tools, &service),
        cmocka_unit_test_prestate(a_namespaces_description_is_not_repeated_without_end, &service),
        cmocka_unit_test_prestate(a_deferred_tool_follows_the_first_result_that_refers_to_it,
                                  &service),
        cmocka_unit_test_prestate(chat_defers_tools_as_messages_does, &service),
        cmocka_unit_test_prestate(a_tool_search_of_responses_leaves_the_front_as_it_was, &service),
        cmocka_unit_test_prestate(a_tool_that_could_never_be_found_is_not_deferred, &service),
        cmocka_unit_test_prestate(only_the_models_own_grounding_markers_count, &service),
        cmocka_unit_test(a_vocabulary_without_the_system_marker_is_refused),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    close_service(&service);
    return failures;
}
