/* OpenAI's /v1/responses. */
#include "server/api/answer.h"
#include "server/api/history.h"
#include "server/api/responses_input.h"
#include "server/api/tools.h"
#include "server/json_writer.h"
#include "text/json_text.h"

static const char *const ID_PREFIXES[] = {
    [RQ_PART_REASONING] = "rs_", [RQ_PART_CONTENT] = "msg_", [RQ_PART_CALL] = "fc_"};

static api_tool_origin origin_of(const api_answer *a, const api_item *call)
{
    const api_tool_origin *origin = api_find_origin(a->request, rq_string_in(&call->name));
    return origin ? *origin : (api_tool_origin){.name = rq_string_in(&call->name)};
}

static void write_call(api_answer *a, const api_item *call)
{
    const api_tool_origin origin = origin_of(a, call);
    api_write(&a->out, "'call_id':'call_%r',", call->id);
    if (origin.searches) {
        api_write(&a->out, "'type':'tool_search_call','execution':'client','arguments':%r}",
                  call->cut ? "{}" : call->text.data);
        return;
    }
    api_write(&a->out, "'name':%S,", origin.name);
    if (origin.group.size)
        api_write(&a->out, "'namespace':%S,", origin.group);
    if (!origin.free_text) {
        api_write(&a->out, "'type':'function_call','arguments':%S}", rq_string_in(&call->text));
        return;
    }
    api_write(&a->out, "'type':'custom_tool_call','input':");
    api_write_free_text(&a->out, rq_string_in(&call->text));
    api_write(&a->out, "}");
}

/* Where an item's text stands. A client that asks for a summary of the reasoning shows only that,
 * so it gets a copy there. */
typedef enum { OUTPUT_TEXT, REASONING_TEXT, SUMMARY_TEXT } text_place;

static const struct {
    const char *part;         /* a template that takes the text */
    const char *index;        /* the member of its events that numbers the part */
    const char *events[2][2]; /* of the part and of its text; before it is done, and once it is */
} PLACES[] = {
    [OUTPUT_TEXT] = {"{'type':'output_text','text':%S,'annotations':[],'logprobs':[]}",
                     "content_index",
                     {{"response.content_part.added", "response.content_part.done"},
                      {"response.output_text.delta", "response.output_text.done"}}},
    [REASONING_TEXT] = {"{'type':'reasoning_text','text':%S}",
                        "content_index",
                        {{"response.content_part.added", "response.content_part.done"},
                         {"response.reasoning_text.delta", "response.reasoning_text.done"}}},
    [SUMMARY_TEXT] =
        {"{'type':'summary_text','text':%S}",
         "summary_index",
         {{"response.reasoning_summary_part.added", "response.reasoning_summary_part.done"},
          {"response.reasoning_summary_text.delta", "response.reasoning_summary_text.done"}}},
};

static text_place first_place(const api_item *item)
{
    return item->kind == RQ_PART_CONTENT ? OUTPUT_TEXT : REASONING_TEXT;
}

static text_place last_place(const api_answer *a, const api_item *item)
{
    json_object *reasoning = rq_json_get(a->request->body, "reasoning");
    const char *summary =
        rq_json_text(reasoning, "summary", rq_json_text(reasoning, "generate_summary", "none"));
    return item->kind == RQ_PART_REASONING && strcmp(summary, "none") != 0 ? SUMMARY_TEXT
                                                                           : first_place(item);
}

static void write_item_id(api_answer *a, const char *key, const api_item *item)
{
    api_write(&a->out, "%s:'%r%r" ITEM_ID_SEPARATOR "%d',", key, ID_PREFIXES[item->kind], a->id,
              item->index);
}

static void write_item(api_answer *a, const api_item *item, bool done)
{
    const rq_string text = rq_string_in(&item->text);
    api_write(&a->out, "{");
    write_item_id(a, "id", item);
    api_write(&a->out, "'status':%s,", done ? "completed" : "in_progress");
    if (item->kind == RQ_PART_CALL) {
        write_call(a, item);
        return;
    }
    if (item->kind == RQ_PART_CONTENT) {
        api_write(&a->out, "'type':'message','role':'assistant','content':[");
    } else {
        api_write(&a->out, "'type':'reasoning','summary':[");
        if (done && last_place(a, item) == SUMMARY_TEXT)
            api_write(&a->out, PLACES[SUMMARY_TEXT].part, text);
        api_write(&a->out, "],'content':[");
    }
    if (done)
        api_write(&a->out, PLACES[first_place(item)].part, text);
    api_write(&a->out, "]}");
}

static const char *status_of(const api_answer *a)
{
    return a->ending == API_UNFINISHED ? "in_progress"
           : a->ending >= API_LENGTH   ? "incomplete"
                                       : "completed";
}

/* Settings as the client sent them. They can be megabytes, so a `brief` response has none. */
static void echo_settings(api_answer *a, bool brief)
{
    static const char *const SETTINGS[][2] = {{"instructions", "null"},
                                              {"previous_response_id", "null"},
                                              {"metadata", "{}"},
                                              {"tools", "[]"},
                                              {"tool_choice", "'auto'"}};
    const api_request *r = a->request;
    for (size_t i = 0; i < RQ_COUNT(SETTINGS); i++) {
        json_object *value = brief ? NULL : rq_json_get(r->body, SETTINGS[i][0]);
        api_write(&a->out, ",%s:", SETTINGS[i][0]);
        api_write(&a->out, value ? "%j" : SETTINGS[i][1], value);
    }
    rq_buffer_printf(&a->out, ",\"temperature\":%g,\"top_p\":%g", r->sampling.temperature,
                     r->sampling.top_p);
    api_write(&a->out, ",'store':%b,'parallel_tool_calls':%b", r->to_store != NULL,
              !r->single_call);
}

static void write_response(api_answer *a, const api_problem *problem, bool brief)
{
    const rq_usage *u = &a->usage;
    api_write(&a->out,
              "{'id':'" RESPONSE_ID_PREFIX
              "%r','object':'response','created_at':%u,'model':%S,'status':%s",
              a->id, a->created, a->model, problem ? "failed" : status_of(a));
    echo_settings(a, brief);
    api_write(&a->out, a->ending >= API_LENGTH
                           ? ",'incomplete_details':{'reason':'max_output_tokens'}"
                           : ",'incomplete_details':null");
    if (problem)
        api_write(&a->out, ",'error':{'code':'server_error','message':%s},'output':[",
                  problem->message);
    else
        api_write(&a->out, ",'error':null,'output':[");
    if (a->ending == API_UNFINISHED) {
        api_write(&a->out, "]}");
        return;
    }
    for (const api_item *item = NULL; (item = api_next_item(a, item));) {
        api_write_comma(&a->out);
        write_item(a, item, true);
    }
    api_write(&a->out,
              "],'usage':{'input_tokens':%d,"
              "'input_tokens_details':{'cached_tokens':%d,'cache_write_tokens':0},"
              "'output_tokens':%d,'output_tokens_details':{'reasoning_tokens':%d},"
              "'total_tokens':%d}}",
              u->prompt_tokens, u->cached_tokens, u->generated_tokens, a->reasoning_tokens,
              u->prompt_tokens + u->generated_tokens);
}

/* Before the client hears that the response has ended, since it may go on from it at once. The
 * items are written after what `out` holds, and taken off again. */
static void store_response(api_answer *a)
{
    const api_request *r = a->request;
    if (!r->to_store)
        return;
    const size_t start = a->out.size;
    for (size_t i = 0; i < rq_json_length(r->to_store); i++)
        api_write(&a->out, "%j,", json_object_array_get_idx(r->to_store, i));
    rq_buffer outputs = {0};
    for (int i = 0; i < api_item_count(a); i++) {
        rq_buffer_append(&outputs, &(size_t){a->out.size - start}, sizeof(size_t));
        if (!api_item_number(a, i)->cut) {
            write_item(a, api_item_number(a, i), true);
            api_write(&a->out, ",");
        }
    }
    if (!a->out.failed && !outputs.failed)
        api_store_add(r->store, r->caller,
                      &(api_record){.id = rq_string_of(a->id),
                                    .previous = responses_previous_id(r),
                                    .items = rq_string_after(rq_string_in(&a->out), start),
                                    .outputs = (const size_t *)outputs.data,
                                    .output_count = (size_t)api_item_count(a)});
    rq_buffer_truncate(&a->out, start);
    rq_buffer_free(&outputs);
}

static void write_whole(api_answer *a)
{
    store_response(a);
    write_response(a, NULL, false);
}

/* `item` may be NULL. */
static void open_event(api_answer *a, const char *type, const api_item *item)
{
    api_open_event(a, type);
    api_write(&a->out, ",'sequence_number':%d,", a->events);
    if (!item)
        return;
    api_write(&a->out, "'output_index':%d,", item->index);
    write_item_id(a, "item_id", item);
}

static void response_event(api_answer *a, const char *type, const api_problem *problem, bool brief)
{
    open_event(a, type, NULL);
    api_write(&a->out, "'response':");
    write_response(a, problem, brief);
    api_close_event(a);
}

static void item_event(api_answer *a, const api_item *item, bool done)
{
    open_event(a, done ? "response.output_item.done" : "response.output_item.added", NULL);
    api_write(&a->out, "'output_index':%d,'item':", item->index);
    write_item(a, item, done);
    api_close_event(a);
}

static void part_events(api_answer *a, const api_item *item, bool done)
{
    for (text_place place = first_place(item); place <= last_place(a, item); place++) {
        open_event(a, PLACES[place].events[0][done], item);
        api_write(&a->out, "%s:0,'part':", PLACES[place].index);
        api_write(&a->out, PLACES[place].part, rq_string_in(&item->text));
        api_close_event(a);
    }
}

static void text_events(api_answer *a, const api_item *item, rq_string text, bool done)
{
    for (text_place place = first_place(item); place <= last_place(a, item); place++) {
        open_event(a, PLACES[place].events[1][done], item);
        api_write(&a->out, "%s:0,%s:%S", PLACES[place].index, done ? "text" : "delta", text);
        if (place == OUTPUT_TEXT)
            api_write(&a->out, ",'logprobs':[]");
        api_close_event(a);
    }
}

/* A free-text call's input is known once its arguments are whole, so it comes as one delta. */
static void end_call(api_answer *a, const api_item *call)
{
    const api_tool_origin origin = origin_of(a, call);
    if (origin.searches) /* which has no events of its own */
        return;
    if (!origin.free_text) {
        open_event(a, "response.function_call_arguments.done", call);
        api_write(&a->out, "'name':%S,'arguments':%S", origin.name, rq_string_in(&call->text));
        api_close_event(a);
        return;
    }
    static const char *const EVENTS[][2] = {{"response.custom_tool_call_input.delta", "delta"},
                                            {"response.custom_tool_call_input.done", "input"}};
    for (size_t i = 0; i < RQ_COUNT(EVENTS); i++) {
        open_event(a, EVENTS[i][0], call);
        api_write(&a->out, "%s:", EVENTS[i][1]);
        api_write_free_text(&a->out, rq_string_in(&call->text));
        api_close_event(a);
    }
}

static void report_progress(api_answer *a)
{
    response_event(a, "response.in_progress", NULL, true);
}

static void create_response(api_answer *a)
{
    response_event(a, "response.created", NULL, false);
    response_event(a, "response.in_progress", NULL, false);
}

static void add_item(api_answer *a, const api_item *item)
{
    item_event(a, item, false);
    if (item->kind != RQ_PART_CALL)
        part_events(a, item, false);
}

static void write_delta(api_answer *a, const api_item *item, rq_string text)
{
    if (item->kind != RQ_PART_CALL) {
        text_events(a, item, text, false);
    } else if (!origin_of(a, item).free_text && !origin_of(a, item).searches) {
        open_event(a, "response.function_call_arguments.delta", item);
        api_write(&a->out, "'delta':%S", text);
        api_close_event(a);
    }
}

/* Codex runs whatever call is done, so one that is cut off never is. */
static void finish_item(api_answer *a, const api_item *item)
{
    if (item->cut)
        return;
    if (item->kind == RQ_PART_CALL) {
        end_call(a, item);
    } else {
        text_events(a, item, rq_string_in(&item->text), true);
        part_events(a, item, true);
    }
    item_event(a, item, true);
}

static void finish_response(api_answer *a)
{
    store_response(a);
    response_event(a, a->ending >= API_LENGTH ? "response.incomplete" : "response.completed", NULL,
                   false);
}

static void fail_response(api_answer *a, const api_problem *problem)
{
    response_event(a, "response.failed", problem, false);
}

const api_protocol API_RESPONSES = {
    .read = responses_read_request,
    .write_whole = write_whole,
    .stream_type = API_EVENT_STREAM,
    .begin_choice = create_response,
    .open_item = add_item,
    .close_item = finish_item,
    .add_text = write_delta,
    .end_choice = finish_response,
    .beat = report_progress,
    .fail = fail_response,
};
