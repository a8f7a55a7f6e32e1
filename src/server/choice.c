#include "server/choice.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/os.h"
#include "base/utf8.h"
#include "server/api/settings.h"

struct api_choice {
    api_service *service;
    const api_request *request;
    bool owns_enforcer;
    int wake_fd;
    server_tracker *tracker;
    size_t index;

    /* The engine's thread has these from submission until it posts the end. */
    rq_job *job;
    rq_enforcer *enforcer;
    rq_reply *reply;
    bool called; /* the one call allowed has ended */
    api_outcome outcome;

    pthread_mutex_t lock;
    rq_buffer mailbox; /* each note is followed by its bytes */
    bool finished;     /* `outcome` is filled */
    rq_buffer taken;
};

typedef struct {
    bool is_score;
    rq_part part;
    size_t size;
} note;

static void post(api_choice *c, note header, const void *bytes)
{
    pthread_mutex_lock(&c->lock);
    const bool first = !c->mailbox.size;
    rq_buffer_append(&c->mailbox, &header, sizeof header);
    rq_buffer_append(&c->mailbox, bytes, header.size);
    pthread_mutex_unlock(&c->lock);
    if (first && c->request->stream)
        rq_wakeup_raise(c->wake_fd);
}

static void post_part(void *user, rq_part part, const char *text, size_t size)
{
    api_choice *c = user;
    if (!c->called)
        post(c, (note){.part = part, .size = size}, text);
    c->called |= part == RQ_PART_CALL_END && c->request->single_call;
}

static void post_score(api_choice *c, const api_score *head, const rq_scored_token *top)
{
    _Alignas(api_score) char bytes[sizeof *head + API_MAX_TOP_LOGPROBS * sizeof *top] = {0};
    memcpy(bytes, head, sizeof *head);
    if (head->top_count)
        memcpy(bytes + sizeof *head, top, (size_t)head->top_count * sizeof *top);
    post(c, (note){.is_score = true, .size = api_score_size(c->request)}, bytes);
}

static api_ending ending_of(const api_choice *c, rq_finish finish)
{
    static const api_ending ENDINGS[] = {[RQ_REPLY_OPEN] = API_LENGTH,
                                         [RQ_REPLY_ENDED] = API_END_OF_TURN,
                                         [RQ_REPLY_CALLS] = API_CALLS,
                                         [RQ_REPLY_STOP_STRING] = API_STOP_STRING};
    if (rq_enforcer_is_stuck(c->enforcer))
        return API_LENGTH;
    const api_ending ending = c->called ? API_CALLS : ENDINGS[c->outcome.summary.state];
    return ending == API_LENGTH && finish == RQ_FINISH_CONTEXT ? API_CONTEXT_FULL : ending;
}

static void post_end(api_choice *c, const rq_event *event)
{
    api_outcome *outcome = &c->outcome;
    rq_error err;
    if (event->finish == RQ_FINISH_ERROR)
        api_fail(&outcome->problem, HTTP_FAILED, NULL, "%s", event->error->message);
    api_check(&outcome->problem, rq_reply_finish(&outcome->summary, c->reply, &err), &err);
    outcome->ending = ending_of(c, event->finish);
    outcome->usage = *event->usage;
    c->service->jobs--;
    pthread_mutex_lock(&c->lock);
    c->finished = true;
    pthread_mutex_unlock(&c->lock);
    rq_wakeup_raise(c->wake_fd);
}

static bool listen_to_engine(void *user, const rq_event *event)
{
    api_choice *c = user;
    const api_request *r = c->request;
    server_tracker_hear(c->tracker, c->index, event);
    if (event->kind == RQ_EVENT_DONE)
        post_end(c, event);
    if (event->kind == RQ_EVENT_DONE || event->kind == RQ_EVENT_PROGRESS)
        return true;
    if (r->top_logprobs != API_NO_LOGPROBS)
        post_score(c,
                   &(api_score){event->chosen, .reasoning = rq_reply_in_reasoning(c->reply),
                                .top_count = event->top_count},
                   event->top);
    const int32_t token = event->chosen.token;
    if (event->kind == RQ_EVENT_PROMPT_TOKEN ||
        (r->ignore_eos && token == rq_tokenizer_marker(c->service->tokenizer, RQ_MARKER_EOS)))
        return true;
    return rq_reply_feed(c->reply, token) && !c->called;
}

static void echo_prompt(api_choice *c, const rq_tokens *prompt)
{
    rq_buffer bytes = {0}, text = {0};
    rq_tokenizer_decode(&bytes, c->service->tokenizer, prompt->ids, prompt->count, NULL);
    rq_utf8_repair(&text, bytes.data, bytes.size, false);
    post_part(c, RQ_PART_CONTENT, text.data, text.size);
    if (c->request->top_logprobs != API_NO_LOGPROBS)
        post_score(c, &(api_score){.chosen.token = prompt->ids[0], .unscored = true}, NULL);
    c->mailbox.failed |= bytes.failed || text.failed;
    rq_buffer_free(&bytes);
    rq_buffer_free(&text);
}

/* The last `forced` tokens of the prompt are the start of the reply. */
static rq_status open_reply(api_choice *c, const rq_prompt *prompt, size_t forced, rq_error *err)
{
    const api_request *r = c->request;
    const rq_reply_options options = {.revision = r->prompts ? NULL : r->chat.revision,
                                      .in_reasoning = prompt->in_reasoning,
                                      .tools = r->chat.tools,
                                      .tool_count = r->chat.tool_count,
                                      .stops = r->stops,
                                      .stop_count = r->stop_count,
                                      .sink = post_part,
                                      .user = c};
    RQ_TRY(rq_reply_open(&c->reply, c->service->tokenizer, &options, err));
    if (r->echo)
        echo_prompt(c, &prompt->tokens);
    for (size_t i = prompt->tokens.count - forced; i < prompt->tokens.count; i++)
        rq_reply_feed(c->reply, prompt->tokens.ids[i]);
    return RQ_OK;
}

static rq_status submit(api_choice *c, const api_order *order, size_t index, rq_error *err)
{
    const api_request *r = c->request;
    const rq_prompt *prompt = &order->prompts[index / (size_t)r->samples];
    c->owns_enforcer = index > 0;
    if (c->owns_enforcer)
        RQ_TRY(rq_enforcer_open_another(&c->enforcer, order->enforcer, err));
    else
        c->enforcer = order->enforcer;
    RQ_TRY(open_reply(c, prompt, order->forced, err));

    const bool scored = r->top_logprobs != API_NO_LOGPROBS;
    rq_sampling sampling = r->sampling;
    if (index) /* or equal prompts would get equal samples */
        sampling.seed = rq_mix64(rq_mix64(sampling.seed) ^ index);
    const rq_request request = {.prompt = prompt->tokens.ids,
                                .prompt_length = prompt->tokens.count,
                                .preamble = prompt->preamble,
                                .cache_salt = r->cache_salt,
                                .max_tokens = r->max_tokens,
                                .ignore_eos = r->ignore_eos,
                                .sampling = sampling,
                                .guide = rq_enforcer_guide(c->enforcer),
                                .logprobs = scored,
                                .prompt_logprobs = scored && r->echo,
                                .top_logprobs = scored ? r->top_logprobs : 0,
                                .listener = listen_to_engine,
                                .user = c};
    return rq_engine_submit(&c->job, c->service->engine, &request, err);
}

api_choice *api_choice_open(api_service *service, api_order *order, size_t index, int wake_fd,
                            server_tracker *tracker)
{
    api_problem *problem = &order->request.problem;
    api_choice *c = calloc(1, sizeof *c);
    if (c) {
        *c = (api_choice){.service = service,
                          .request = &order->request,
                          .wake_fd = wake_fd,
                          .tracker = tracker,
                          .index = index};
        pthread_mutex_init(&c->lock, NULL);
        rq_error err;
        if (api_check(problem, submit(c, order, index, &err), &err))
            return c;
        api_choice_close(c);
    }
    api_fail_memory(problem); /* unless it has a cause already */
    service->jobs--;
    return NULL;
}

bool api_choice_read(api_choice *choice, api_answer *answer)
{
    pthread_mutex_lock(&choice->lock);
    const rq_buffer taken = choice->mailbox;
    choice->mailbox = choice->taken;
    const bool finished = choice->finished;
    pthread_mutex_unlock(&choice->lock);
    for (size_t at = 0; at < taken.size && !taken.failed;) {
        note header;
        memcpy(&header, taken.data + at, sizeof header);
        const rq_string bytes = {taken.data + at + sizeof header, header.size};
        if (header.is_score)
            rq_buffer_append(&answer->scores, bytes.data, bytes.size);
        else
            api_answer_add(answer, header.part, bytes);
        at += sizeof header + header.size;
    }
    answer->out.failed |= taken.failed;
    choice->taken = taken;
    rq_buffer_truncate(&choice->taken, 0);
    return finished;
}

void api_choice_cancel(api_choice *choice)
{
    rq_job_cancel(choice->job);
}

api_outcome api_choice_close(api_choice *choice)
{
    rq_job_close(choice->job);
    const api_outcome outcome = choice->outcome;
    rq_reply_close(choice->reply);
    if (choice->owns_enforcer)
        rq_enforcer_close(choice->enforcer);
    rq_buffer_free(&choice->mailbox);
    rq_buffer_free(&choice->taken);
    pthread_mutex_destroy(&choice->lock);
    free(choice);
    return outcome;
}
