/* What each protocol sends for replies that the demo model cannot be made to write. This program
 * defines the engine's three calls itself, and plays the model from a script. */
#include "support/markup.h"
#include "support/service.h"

#include "server/exchange.h"
#include "text/json_text.h"

static rq_request submitted;
static bool running;
static rq_usage usage;

static void finish(rq_finish how)
{
    const rq_error error = {RQ_ERR_DEVICE, "the GPU fell off"};
    if (running)
        submitted.listener(submitted.user,
                           &(rq_event){RQ_EVENT_DONE, &usage, .finish = how, .error = &error});
    running = false;
}

rq_status rq_engine_submit(rq_job **out, rq_engine *engine, const rq_request *request,
                           rq_error *err)
{
    (void)engine, (void)err;
    submitted = *request;
    running = true;
    usage = (rq_usage){.cached_tokens = 2};
    *out = (rq_job *)&submitted;
    return RQ_OK;
}

void rq_job_cancel(rq_job *job)
{
    (void)job;
}

void rq_job_close(rq_job *job)
{
    (void)job;
    finish(RQ_FINISH_CANCELLED);
}

static void play(const char *script, rq_finish how)
{
    rq_tokens tokens = encoded(demo_tokenizer(), rq_string_of(script), RQ_TEXT_MARKED);
    for (size_t i = 0; i < tokens.count && running; i++) {
        usage.generated_tokens++;
        if (!submitted.listener(submitted.user,
                                &(rq_event){RQ_EVENT_TOKEN, &usage, .chosen.token = tokens.ids[i]}))
            finish(RQ_FINISH_STOP);
    }
    rq_tokens_free(&tokens);
    finish(how);
}

static const struct {
    const api_protocol *protocol;
    const char *request;
} PROTOCOLS[] = {
    {&API_CHAT,
     "'messages': [{'role': 'user', 'content': 'Hi'}], 'tools': [{'function': {'name': 'g__f'}}]"},
    {&API_MESSAGES, "'messages': [{'role': 'user', 'content': 'Hi'}], 'tools': [{'name': 'g__f'}]"},
    {&API_RESPONSES,
     "'input': 'Hi', 'tools': [{'type': 'custom', 'name': 'patch'},"
     " {'type': 'namespace', 'name': 'g', 'tools': [{'type': 'function', 'name': 'f'}]}]"},
    {&API_OLLAMA_CHAT, "'stream': false, 'messages': [{'role': 'user', 'content': 'Hi'}], 'tools': "
                       "[{'function': {'name': 'g__f'}}]"},
};
enum { CHAT, MESSAGES, RESPONSES, OLLAMA };

static api_exchange *open_with_body(api_service *service, int protocol, json_object *body)
{
    api_problem problem;
    api_exchange *x =
        api_exchange_open(service, PROTOCOLS[protocol].protocol, body, 0, next_tracker(), &problem);
    if (!x)
        fail_msg("%s", problem.message);
    return x;
}

static api_exchange *open_exchange(api_service *service, int protocol, const char *settings)
{
    rq_buffer body = {0};
    rq_buffer_printf(&body, "{%s, %s}", PROTOCOLS[protocol].request, settings);
    api_exchange *x = open_with_body(service, protocol, requoted_json(body.data));
    rq_buffer_free(&body);
    return x;
}

/* Takes what has been written, with ' for ", having checked that it is JSON. */
static void take_output(rq_buffer *all, api_exchange *x)
{
    api_answer *answer = api_exchange_answer(x);
    char *rest = answer->out.data;
    for (char *line; answer->out.size && (line = strtok_r(rest, "\n", &rest));) {
        rq_string json = rq_string_of(line);
        if (!answer->request->stream || answer->protocol == &API_OLLAMA_CHAT ||
            (rq_string_take(&json, "data: ") && !rq_string_is(json, "[DONE]")))
            assert_true(rq_json_is_strict(json, RQ_JSON_MAX_DEPTH));
        for (char *quote = line; (quote = strchr(quote, '"'));)
            *quote = '\'';
        rq_buffer_printf(all, "%s\n", line);
    }
    rq_buffer_truncate(&answer->out, 0);
}

typedef struct {
    int protocol;
    const char *settings;
    const char *in_order[5], *never;
} expectation;

static void assert_output(const char *output, const expectation *want)
{
    const char *at = output;
    for (size_t i = 0; i < RQ_COUNT(want->in_order) && want->in_order[i]; i++) {
        if (!(at = strstr(at, want->in_order[i])))
            fail_msg("no %s in its place in\n%s", want->in_order[i], output);
        at += strlen(want->in_order[i]);
    }
    if (want->never && strstr(output, want->never))
        fail_msg("%s is in\n%s", want->never, output);
}

static void assert_answers(api_service *service, const char *script, rq_finish how,
                           const expectation *cases, size_t count)
{
    for (const expectation *want = cases; want < cases + count; want++) {
        api_exchange *x = open_exchange(service, want->protocol, want->settings);
        play(script, how);
        rq_buffer output = {0};
        for (bool more = true; more; take_output(&output, x))
            more = api_exchange_wait(x, -1);
        assert_output(output.data, want);
        api_exchange_close(x);
        rq_buffer_free(&output);
        assert_int_equal(service->jobs, 0);
    }
}

#define WHOLE "'think': true"
#define STREAM "'think': true, 'stream': true"
#define FIRST_CALL CALL("g__f", TEXT_PARAM("a", "1"))

static void calls_that_end_the_reasoning_arrive_as_calls(void **state)
{
    static const expectation CASES[] = {
        {CHAT,
         WHOLE,
         {"'name':'g__f','arguments':'{\\'a\\': \\'1\\'}'",
          "'content':null,'reasoning_content':'Hm'", "'tool_calls'"},
         "DSML"},
        {CHAT,
         STREAM,
         {"'reasoning_content':'H", "'index':0,'id':'call_", "'index':1,'id':'call_",
          "'finish_reason':'tool_calls'", "[DONE]"},
         "DSML"},
        {MESSAGES,
         WHOLE,
         {"'thinking':'Hm'", "'input':{'a': '1'}", "'input':{'input': 'x'}", "'tool_use'",
          "'cache_read_input_tokens':2"},
         "DSML"},
        {MESSAGES,
         STREAM,
         {"signature_delta", "'index':1,'content_block':{'type':'tool_use'", "'index':2}",
          "'stop_reason':'tool_use'", "message_stop"},
         "DSML"},
        {RESPONSES,
         WHOLE,
         {"'completed'", "'name':'f','namespace':'g','type':'function_call'",
          "'name':'patch','type':'custom_tool_call','input':'x'"},
         "DSML"},
        {OLLAMA,
         STREAM,
         {"'thinking':'H", "'index':0,'name':'g__f','arguments':{'a': '1'}",
          "'index':1,'name':'patch'", "'done':true,'done_reason':'stop'"},
         "DSML"},
        {CHAT,
         WHOLE ", 'parallel_tool_calls': false",
         {"'g__f'", "'finish_reason':'tool_calls'"},
         "patch"},
    };
    assert_answers(*state, "Hm" CALLS(FIRST_CALL CALL("patch", TEXT_PARAM("input", "x"))) RQ_EOS,
                   RQ_FINISH_STOP, CASES, RQ_COUNT(CASES));
}

static void a_cut_call_cannot_be_taken_for_a_whole_one(void **state)
{
    static const expectation CASES[] = {
        {CHAT, WHOLE, {"'g__f'", "'finish_reason':'length'"}, "cut"},
        {CHAT,
         STREAM,
         {"'name':'cut'", "'arguments':'2'", "'finish_reason':'length'"},
         "'arguments':'2\\'"},
        {MESSAGES, WHOLE, {"'g__f'", "'stop_reason':'max_tokens'"}, "cut"},
        {OLLAMA, WHOLE, {"'g__f'", "'done_reason':'length'"}, "cut"},
        {OLLAMA, STREAM, {"'g__f'", "'done_reason':'length'"}, "cut"},
        {RESPONSES, WHOLE, {"'status':'incomplete'", "'name':'f'"}, "cut"},
        {RESPONSES, STREAM, {"'name':'cut'", "response.incomplete"}, "\\'2'}"},
    };
    assert_answers(*state,
                   RQ_THINK_CLOSE RQ_CALLS_OPEN FIRST_CALL INVOKE("cut") RQ_PARAM_OPEN
                   "b" RQ_PARAM_STRING "2" RQ_EOS,
                   RQ_FINISH_STOP, CASES, RQ_COUNT(CASES));
}

static void a_stop_string_does_not_cut_enforced_json(void **state)
{
    static const expectation CASES[] = {
        {CHAT,
         "'think': false, 'stop': ['b', '}'], 'response_format': {'type': 'json_object'}",
         {"'content':'{\\'abc\\': 1}'", "'finish_reason':'stop'"},
         NULL},
        {MESSAGES,
         "'think': false, 'stop_sequences': ['b'], 'output_config': {'format': {'type': "
         "'json_schema', 'schema': {}}}",
         {"'text':'{\\'abc\\': 1}'", "'end_turn'"},
         NULL},
    };
    assert_answers(*state, "{\"abc\": 1}" RQ_EOS, RQ_FINISH_STOP, CASES, RQ_COUNT(CASES));
}

/* What a client makes of a reply in any protocol. */
typedef struct {
    rq_buffer content;
    rq_buffer calls; /* each is a name, a line feed, its arguments and a NUL */
    bool cut;
} heard;

static json_object *at(json_object *value, const char *pointer)
{
    json_object *found = NULL;
    json_pointer_get(value, pointer, &found);
    return found;
}

static void hear_text(rq_buffer *out, json_object *text)
{
    rq_buffer_append(out, rq_json_bytes(text).data, rq_json_bytes(text).size);
}

static void hear_call(heard *h, json_object *name, json_object *arguments)
{
    if (name) {
        rq_buffer_append(&h->calls, "", h->calls.size > 0);
        rq_buffer_printf(&h->calls, "%s\n", json_object_get_string(name));
    }
    if (json_object_is_type(arguments, json_type_object))
        rq_json_dump(&h->calls, arguments);
    hear_text(&h->calls, arguments);
}

/* Takes a whole reply or one event. */
static void hear(heard *h, json_object *value)
{
    const char *type = rq_json_text(value, "type", "");
    json_object *message = at(value, "/choices/0/message");
    message = message ? message : at(value, "/choices/0/delta");
    message = message ? message : at(value, "/message");
    hear_text(&h->content, rq_json_get(message, "content"));
    json_object *const lists[] = {rq_json_get(message, "tool_calls"), at(value, "/content"),
                                  at(value, "/output")};
    for (size_t list = 0; list < RQ_COUNT(lists); list++) {
        for (size_t i = 0; i < rq_json_length(lists[list]); i++) {
            json_object *item = json_object_array_get_idx(lists[list], i);
            item = list ? item : at(item, "/function");
            hear_call(h, at(item, "/name"), at(item, list == MESSAGES ? "/input" : "/arguments"));
            hear_text(&h->content, at(item, list == MESSAGES ? "/text" : "/content/0/text"));
        }
    }
    hear_text(&h->content, at(value, "/delta/text"));
    hear_call(h, at(value, "/content_block/name"), at(value, "/delta/partial_json"));
    if (!strcmp(type, "response.output_item.added"))
        hear_call(h, at(value, "/item/name"), NULL);
    if (!strcmp(type, "response.function_call_arguments.delta"))
        hear_call(h, NULL, at(value, "/delta"));
    if (!strcmp(type, "response.output_text.delta"))
        hear_text(&h->content, at(value, "/delta"));
    h->cut |= rq_string_is(rq_json_bytes(at(value, "/choices/0/finish_reason")), "length") ||
              rq_string_is(rq_json_bytes(at(value, "/stop_reason")), "max_tokens") ||
              rq_string_is(rq_json_bytes(at(value, "/delta/stop_reason")), "max_tokens") ||
              rq_string_is(rq_json_bytes(at(value, "/status")), "incomplete") ||
              rq_string_is(rq_json_bytes(at(value, "/done_reason")), "length") ||
              !strcmp(type, "response.incomplete");
}

/* `tools` are in the form of chat. */
static json_object *body_with_tools(int protocol, json_object *tools, bool stream)
{
    rq_buffer text = {0};
    rq_buffer_printf(&text, "{%s, 'think': false, 'stream': %s, 'tools': []}",
                     PROTOCOLS[protocol].request, stream ? "true" : "false");
    json_object *body = requoted_json(text.data);
    rq_buffer_free(&text);
    for (size_t i = 0; i < rq_json_length(tools); i++) {
        json_object *given = json_object_array_get_idx(tools, i);
        const bool as_given = protocol == CHAT || protocol == OLLAMA;
        json_object *tool = as_given               ? json_object_get(given)
                            : protocol == MESSAGES ? json_object_new_object()
                                                   : requoted_json("{'type': 'function'}");
        if (!as_given) {
            json_object_object_add(tool, "name", json_object_get(at(given, "/function/name")));
            json_object_object_add(tool, protocol == MESSAGES ? "input_schema" : "parameters",
                                   json_object_get(at(given, "/function/parameters")));
        }
        json_object_array_add(rq_json_get(body, "tools"), tool);
    }
    return body;
}

static heard hear_reply(api_exchange *x)
{
    heard h = {0};
    api_answer *answer = api_exchange_answer(x);
    for (bool more = true; more; rq_buffer_truncate(&answer->out, 0)) {
        more = api_exchange_wait(x, -1);
        char *rest = answer->out.data;
        for (char *line; answer->out.size && (line = strtok_r(rest, "\n", &rest));) {
            json_object *value = strchr(line, '{') ? parsed_json(strchr(line, '{')) : NULL;
            hear(&h, value);
            json_object_put(value);
        }
    }
    return h;
}

static bool is_as_wanted(const heard *h, json_object *want)
{
    json_object *calls = rq_json_get(want, "calls");
    size_t whole = 0;
    bool right = !rq_string_compare(rq_json_trimmed(rq_string_in(&h->content)),
                                    rq_json_bytes(rq_json_get(want, "content")));
    for (size_t start = 0; start < h->calls.size; start += strlen(h->calls.data + start) + 1) {
        const char *name = h->calls.data + start, *text = strchr(name, '\n') + 1;
        json_object *arguments, *call = json_object_array_get_idx(calls, whole);
        if (rq_json_parse(&arguments, text, strlen(text), "", NULL) != RQ_OK)
            return right && h->cut && (rq_json_get(want, "cut") || rq_json_get(want, "or_cut"));
        right &= call && json_object_equal(arguments, rq_json_get(call, "arguments")) &&
                 rq_string_is((rq_string){name, (size_t)(text - 1 - name)},
                              rq_json_text(call, "name", ""));
        json_object_put(arguments);
        whole++;
    }
    return right && ((h->cut && rq_json_get(want, "or_cut")) ||
                     (h->cut == !!rq_json_get(want, "cut") && whole == rq_json_length(calls)));
}

static void broken_markup_never_gives_a_wrong_call(void **state)
{
    json_object *file = parsed_json_file("tests/data/replies.json");
    json_object *cases = rq_json_get(file, "cases");
    assert_int_equal(rq_json_length(cases), 19);
    for (size_t i = 0; i < rq_json_length(cases); i++) {
        json_object *want = json_object_array_get_idx(cases, i);
        const rq_chat_format *format = ((api_service *)*state)->defaults.revision;
        rq_buffer script = respelled(rq_json_text(want, "output", ""), format);
        rq_buffer_puts(&script, RQ_EOS);
        rq_buffer content = respelled(rq_json_text(want, "content", ""), format);
        json_object_object_add(want, "content", json_object_new_string(content.data));
        rq_buffer_free(&content);
        for (int way = 0; way < 2 * (int)RQ_COUNT(PROTOCOLS); way++) {
            api_exchange *x = open_with_body(
                *state, way / 2, body_with_tools(way / 2, rq_json_get(file, "tools"), way % 2));
            play(script.data, RQ_FINISH_STOP);
            heard h = hear_reply(x);
            api_exchange_close(x);
            if (!is_as_wanted(&h, want))
                fail_msg("%s, protocol %d, streamed %d: content \"%s\", cut %d, first call %s",
                         rq_json_text(want, "name", ""), way / 2, way % 2,
                         rq_string_in(&h.content).data, h.cut, rq_string_in(&h.calls).data);
            rq_buffer_free(&h.content);
            rq_buffer_free(&h.calls);
        }
        rq_buffer_free(&script);
    }
    json_object_put(file);
}

static void a_free_text_tools_argument_may_have_any_name(void **state)
{
    static const expectation CASES[] = {
        {RESPONSES, WHOLE, {"'status':'completed'", "'custom_tool_call'", "'input':'x'"}, "diff"},
        {RESPONSES, STREAM, {"'input':'x'", "response.completed"}, "diff"},
    };
    assert_answers(*state, RQ_THINK_CLOSE CALLS(CALL("patch", TEXT_PARAM("diff", "x"))),
                   RQ_FINISH_STOP, CASES, RQ_COUNT(CASES));
}

static void a_namespaced_call_comes_back_in_two_parts(void **state)
{
    static const expectation CASES[] = {
        {RESPONSES, WHOLE, {"'name':'f','namespace':'g'"}, "g::f"},
        {RESPONSES, STREAM, {"'name':'f','namespace':'g'", "response.completed"}, "g::f"},
        {CHAT, WHOLE, {"'name':'g::f'"}, NULL},
    };
    rq_buffer script = respelled(RQ_THINK_CLOSE CALLS(CALL("g::f", "")), &RQ_CHAT_V41);
    assert_answers(*state, script.data, RQ_FINISH_STOP, CASES, RQ_COUNT(CASES));
    rq_buffer_free(&script);
}

static void a_search_for_tools_comes_back_as_an_item_of_its_own(void **state)
{
#define SEARCH ", 'tools': [{'type': 'tool_search', 'execution': 'client'}]"
#define FOUND "'type':'tool_search_call','execution':'client','arguments':{'query': 'x'}"
    static const expectation CASES[] = {
        {RESPONSES, WHOLE SEARCH, {"'call_id':'call_", FOUND}, "function_call"},
        {RESPONSES, STREAM SEARCH, {"'arguments':{}", "output_item.done", FOUND}, "function_call"},
    };
    assert_answers(*state, RQ_THINK_CLOSE CALLS(CALL("tool_search", TEXT_PARAM("query", "x"))),
                   RQ_FINISH_STOP, CASES, RQ_COUNT(CASES));
}

static void endless_reasoning_is_not_passed_off_as_the_answer(void **state)
{
    static const expectation CASES[] = {
        {CHAT, WHOLE, {"'content':'','reasoning_content':'Hm, hm'", "'length'"}, NULL},
        {MESSAGES, WHOLE, {"'thinking':'Hm, hm'", "model_context_window_exceeded"}, "'text'"},
    };
    assert_answers(*state, "Hm, hm", RQ_FINISH_CONTEXT, CASES, RQ_COUNT(CASES));
}

static void a_failure_in_mid_stream_is_an_event(void **state)
{
    static const expectation CASES[] = {
        {OLLAMA, STREAM, {"{'error':'the GPU fell off'}"}, "'done':true"},
        {CHAT, STREAM, {"data: {'error':{'message':'the GPU fell off'"}, "[DONE]"},
        {MESSAGES,
         STREAM,
         {"event: error", "'api_error','message':'the GPU fell off'"},
         "message_stop"},
        {RESPONSES,
         STREAM,
         {"response.failed", "'code':'server_error','message':'the GPU fell off'"},
         "response.completed"},
    };
    assert_answers(*state, "Hm", RQ_FINISH_ERROR, CASES, RQ_COUNT(CASES));
}

static void an_unstreamed_answer_cannot_grow_without_end(void **state)
{
    api_service *service = *state;
    service->max_answer = 1;
    api_problem problem;
    api_exchange *x =
        api_exchange_open(service, &API_COMPLETIONS, requoted_json("{'prompt': ['a', 'b']}"), 0,
                          next_tracker(), &problem);
    play("c", RQ_FINISH_LENGTH);
    assert_false(api_exchange_wait(x, -1));
    assert_int_equal(api_exchange_problem(x)->status, HTTP_BAD_REQUEST);
    assert_non_null(strstr(api_exchange_problem(x)->message, "fewer prompts"));
    api_exchange_close(x);
    assert_int_equal(service->jobs, 0);
    service->max_answer = SIZE_MAX;
}

static void a_stalled_stream_gets_real_events(void **state)
{
    static const expectation CASES[] = {
        {CHAT, STREAM, {"'role':'assistant'", "'delta':{}", "'delta':{}"}, NULL},
        {MESSAGES,
         STREAM,
         {"message_start", "content_block_start", "'thinking_delta','thinking':''",
          "'thinking_delta','thinking':''"},
         "ping"},
        {OLLAMA, STREAM, {"'content':''},'done':false", "'content':''},'done':false"}, NULL},
        {MESSAGES, "'stream': true", {"content_block_start", "'text_delta','text':''"}, "thinking"},
        {RESPONSES,
         STREAM,
         {"response.created", "'response.in_progress','sequence_number':3"},
         NULL},
    };
    api_service *service = *state;
    service->beat_seconds = 0.001;
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        api_exchange *x = open_exchange(service, CASES[i].protocol, CASES[i].settings);
        rq_buffer output = {0};
        for (int beats = 0; beats < 3; beats++) {
            assert_true(api_exchange_wait(x, -1));
            take_output(&output, x);
        }
        assert_output(output.data, &CASES[i]);
        api_exchange_close(x);
        assert_false(running);
        rq_buffer_free(&output);
    }
}

int main(void)
{
    api_service service, v41;
    open_service(&service, demo_tokenizer());
    open_service(&v41, demo_tokenizer_v41());
    v41.defaults.revision = &RQ_CHAT_V41;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(calls_that_end_the_reasoning_arrive_as_calls, &service),
        cmocka_unit_test_prestate(a_cut_call_cannot_be_taken_for_a_whole_one, &service),
        cmocka_unit_test_prestate(a_stop_string_does_not_cut_enforced_json, &service),
        cmocka_unit_test_prestate(broken_markup_never_gives_a_wrong_call, &service),
        cmocka_unit_test_prestate(broken_markup_never_gives_a_wrong_call, &v41),
        cmocka_unit_test_prestate(a_namespaced_call_comes_back_in_two_parts, &v41),
        cmocka_unit_test_prestate(a_free_text_tools_argument_may_have_any_name, &service),
        cmocka_unit_test_prestate(a_search_for_tools_comes_back_as_an_item_of_its_own, &service),
        cmocka_unit_test_prestate(endless_reasoning_is_not_passed_off_as_the_answer, &service),
        cmocka_unit_test_prestate(a_failure_in_mid_stream_is_an_event, &service),
        cmocka_unit_test_prestate(an_unstreamed_answer_cannot_grow_without_end, &service),
        cmocka_unit_test_prestate(a_stalled_stream_gets_real_events, &service),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    close_service(&service);
    close_service(&v41);
    return failures;
}
