#include "server/exchange.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"
#include "base/units.h"
#include "base/utf8.h"
#include "server/api/settings.h"

/* The engine's thread parses tokens, since only that shows when to stop, and leaves the results in
 * a mailbox. The connection's thread does the rest, so a slow client holds up nobody else. */
struct api_exchange {
    api_service *service;
    api_order order;
    api_answer answer;
    double written;   /* when the stream last said anything */
    bool half_closed; /* the client sends no more, and may have left */
    bool over;

    /* The engine's thread has these from submission until it posts the end. */
    rq_job *job;
    rq_reply *reply;
    bool called; /* the one call allowed has ended */
    struct {
        api_ending ending;
        rq_usage usage;
        rq_reply_summary summary;
        api_problem problem;
    } result;

    pthread_mutex_t lock;
    rq_buffer mailbox; /* each note is followed by its bytes */
    bool finished;     /* `result` is filled */
    int wake_fd;
    rq_buffer taken;
};

typedef struct {
    bool is_score;
    rq_part part;
    size_t size;
} note;

static void post(api_exchange *x, note header, const void *bytes)
{
    pthread_mutex_lock(&x->lock);
    const bool first = !x->mailbox.size;
    rq_buffer_append(&x->mailbox, &header, sizeof header);
    rq_buffer_append(&x->mailbox, bytes, header.size);
    pthread_mutex_unlock(&x->lock);
    if (first && x->order.request.stream)
        rq_wakeup_raise(x->wake_fd);
}

static void post_part(void *user, rq_part part, const char *text, size_t size)
{
    api_exchange *x = user;
    if (!x->called)
        post(x, (note){.part = part, .size = size}, text);
    x->called |= part == RQ_PART_CALL_END && x->order.request.single_call;
}

static void post_score(api_exchange *x, const api_score *head, const rq_scored_token *top)
{
    _Alignas(api_score) char bytes[sizeof *head + API_MAX_TOP_LOGPROBS * sizeof *top] = {0};
    memcpy(bytes, head, sizeof *head);
    if (head->top_count)
        memcpy(bytes + sizeof *head, top, (size_t)head->top_count * sizeof *top);
    post(x, (note){.is_score = true, .size = api_score_size(&x->order.request)}, bytes);
}

static api_ending ending_of(const api_exchange *x, rq_finish finish)
{
    static const api_ending ENDINGS[] = {[RQ_REPLY_OPEN] = API_LENGTH,
                                         [RQ_REPLY_ENDED] = API_END_OF_TURN,
                                         [RQ_REPLY_CALLS] = API_CALLS,
                                         [RQ_REPLY_STOP_STRING] = API_STOP_STRING};
    if (x->order.enforcer && rq_enforcer_is_stuck(x->order.enforcer))
        return API_LENGTH;
    const api_ending ending = x->called ? API_CALLS : ENDINGS[x->result.summary.state];
    return ending == API_LENGTH && finish == RQ_FINISH_CONTEXT ? API_CONTEXT_FULL : ending;
}

static void post_end(api_exchange *x, const rq_event *event)
{
    rq_error err;
    if (event->finish == RQ_FINISH_ERROR)
        api_fail(&x->result.problem, HTTP_FAILED, NULL, "%s", event->error->message);
    api_check(&x->result.problem, rq_reply_finish(&x->result.summary, x->reply, &err), &err);
    x->result.ending = ending_of(x, event->finish);
    x->result.usage = *event->usage;
    x->service->jobs--;
    pthread_mutex_lock(&x->lock);
    x->finished = true;
    pthread_mutex_unlock(&x->lock);
    rq_wakeup_raise(x->wake_fd);
}

static bool listen_to_engine(void *user, const rq_event *event)
{
    api_exchange *x = user;
    const api_request *r = &x->order.request;
    if (event->kind == RQ_EVENT_DONE)
        post_end(x, event);
    if (event->kind == RQ_EVENT_DONE || event->kind == RQ_EVENT_PROGRESS)
        return true;
    if (r->top_logprobs != API_NO_LOGPROBS)
        post_score(x,
                   &(api_score){event->chosen, .reasoning = rq_reply_in_reasoning(x->reply),
                                .top_count = event->top_count},
                   event->top);
    const int32_t token = event->chosen.token;
    if (event->kind == RQ_EVENT_PROMPT_TOKEN ||
        (r->ignore_eos && token == rq_tokenizer_marker(x->service->tokenizer, RQ_MARKER_EOS)))
        return true;
    return rq_reply_feed(x->reply, token) && !x->called;
}

static void echo_prompt(api_exchange *x, const rq_tokens *prompt)
{
    rq_buffer bytes = {0}, text = {0};
    rq_tokenizer_decode(&bytes, x->service->tokenizer, prompt->ids, prompt->count, NULL);
    rq_utf8_repair(&text, bytes.data, bytes.size, false);
    post_part(x, RQ_PART_CONTENT, text.data, text.size);
    if (x->order.request.top_logprobs != API_NO_LOGPROBS)
        post_score(x, &(api_score){.chosen.token = prompt->ids[0], .unscored = true}, NULL);
    if (bytes.failed || text.failed)
        api_fail_memory(&x->order.request.problem);
    rq_buffer_free(&bytes);
    rq_buffer_free(&text);
}

/* The caller has counted the job in `jobs`. */
static void submit(api_exchange *x, size_t choice)
{
    api_request *r = &x->order.request;
    const rq_prompt *prompt = &x->order.prompts[choice];
    const rq_reply_options options = {.revision = r->prompts ? NULL : r->chat.revision,
                                      .in_reasoning = prompt->in_reasoning,
                                      .tools = r->chat.tools,
                                      .tool_count = r->chat.tool_count,
                                      .stops = r->stops,
                                      .stop_count = r->stop_count,
                                      .sink = post_part,
                                      .user = x};
    const bool scored = r->top_logprobs != API_NO_LOGPROBS;
    rq_sampling sampling = r->sampling;
    if (choice) /* or equal prompts would get equal samples */
        sampling.seed = rq_mix64(rq_mix64(sampling.seed) ^ choice);
    const rq_request request = {.prompt = prompt->tokens.ids,
                                .prompt_length = prompt->tokens.count,
                                .preamble = prompt->preamble,
                                .cache_salt = r->cache_salt,
                                .max_tokens = r->max_tokens,
                                .ignore_eos = r->ignore_eos,
                                .sampling = sampling,
                                .guide = x->order.enforcer ? rq_enforcer_guide(x->order.enforcer)
                                                           : (rq_guide){0},
                                .logprobs = scored,
                                .prompt_logprobs = scored && r->echo,
                                .top_logprobs = scored ? r->top_logprobs : 0,
                                .listener = listen_to_engine,
                                .user = x};
    rq_error err;
    x->finished = false;
    if (r->echo)
        echo_prompt(x, &prompt->tokens);
    if (api_check(&r->problem, rq_reply_open(&x->reply, x->service->tokenizer, &options, &err),
                  &err)) {
        for (size_t i = prompt->tokens.count - x->order.forced; i < prompt->tokens.count; i++)
            rq_reply_feed(x->reply, prompt->tokens.ids[i]);
        api_check(&r->problem, rq_engine_submit(&x->job, x->service->engine, &request, &err), &err);
    }
    if (r->problem.status)
        x->service->jobs--;
}

void api_exchange_end_job(api_exchange *x)
{
    if (x->job) {
        rq_job_close(x->job);
        rq_usage *total = &x->answer.usage;
        const rq_usage *used = &x->result.usage;
        total->cached_tokens += used->cached_tokens;
        total->generated_tokens += used->generated_tokens;
        total->drafted_tokens += used->drafted_tokens;
        total->accepted_tokens += used->accepted_tokens;
        total->queue_seconds += used->queue_seconds;
        total->prefill_seconds += used->prefill_seconds;
        total->decode_seconds += used->decode_seconds;
        x->answer.reasoning_tokens += x->result.summary.reasoning_tokens;
    }
    rq_reply_close(x->reply);
    x->job = NULL;
    x->reply = NULL;
}

/* A reply needs room for one token. */
static bool check_lengths(api_exchange *x)
{
    api_problem *problem = &x->order.request.problem;
    for (size_t i = 0; i < x->order.prompt_count && !problem->status; i++) {
        const size_t length = x->order.prompts[i].tokens.count;
        if (length + (x->order.request.max_tokens > 0) <= x->service->context) {
            x->answer.usage.prompt_tokens += (int)length;
            continue;
        }
        api_fail(problem, HTTP_BAD_REQUEST, NULL, "the prompt is too long");
        problem->tokens = length;
        problem->context = x->service->context;
    }
    return !problem->status;
}

static void start(api_exchange *x, const api_protocol *protocol, json_object *body)
{
    api_service *service = x->service;
    api_request *r = &x->order.request;
    if (!api_order_read(&x->order, service, protocol, body) || !check_lengths(x))
        return;
    x->wake_fd = rq_wakeup_open();
    if (x->wake_fd < 0) {
        api_fail(&r->problem, HTTP_UNAVAILABLE, NULL,
                 "the server is out of file descriptors (%s); raise its limit with ulimit -n",
                 strerror(errno));
        return;
    }
    if (service->jobs++ >= service->max_jobs) {
        service->jobs--;
        api_fail(&r->problem, HTTP_TOO_MANY, NULL,
                 "the server has %d requests already; try again soon", service->max_jobs);
        return;
    }
    api_answer *a = &x->answer;
    a->protocol = protocol;
    a->request = r;
    a->tokenizer = service->tokenizer;
    a->model = r->model.data ? r->model : rq_string_of(service->name);
    a->starts_reasoning = x->order.prompts[0].in_reasoning;
    a->choice_count = (int)x->order.prompt_count;
    submit(x, 0);
    api_answer_begin(a);
    x->written = rq_seconds();
}

api_exchange *api_exchange_open(api_service *service, const api_protocol *protocol,
                                json_object *body, api_problem *problem)
{
    api_exchange *x = calloc(1, sizeof *x);
    if (!x) {
        json_object_put(body);
        api_fail_memory(problem);
        return NULL;
    }
    x->service = service;
    x->wake_fd = -1;
    pthread_mutex_init(&x->lock, NULL);
    start(x, protocol, body);
    *problem = x->order.request.problem;
    if (!problem->status)
        return x;
    api_exchange_close(x);
    return NULL;
}

void api_exchange_close(api_exchange *x)
{
    if (!x)
        return;
    api_exchange_end_job(x);
    api_answer_free(&x->answer);
    api_order_free(&x->order);
    rq_buffer_free(&x->mailbox);
    rq_buffer_free(&x->taken);
    pthread_mutex_destroy(&x->lock);
    if (x->wake_fd >= 0)
        close(x->wake_fd);
    free(x);
}

api_answer *api_exchange_answer(api_exchange *x)
{
    return &x->answer;
}

const api_problem *api_exchange_problem(const api_exchange *x)
{
    return &x->order.request.problem;
}

/* Returns whether the job has finished. */
static bool read_mailbox(api_exchange *x)
{
    pthread_mutex_lock(&x->lock);
    const rq_buffer taken = x->mailbox;
    x->mailbox = x->taken;
    const bool finished = x->finished;
    pthread_mutex_unlock(&x->lock);
    for (size_t at = 0; at < taken.size && !taken.failed;) {
        note header;
        memcpy(&header, taken.data + at, sizeof header);
        const rq_string bytes = {taken.data + at + sizeof header, header.size};
        if (header.is_score)
            rq_buffer_append(&x->answer.scores, bytes.data, bytes.size);
        else
            api_answer_add(&x->answer, header.part, bytes);
        at += sizeof header + header.size;
    }
    x->answer.out.failed |= taken.failed;
    x->taken = taken;
    rq_buffer_truncate(&x->taken, 0);
    return finished;
}

static void end_choice(api_exchange *x)
{
    api_answer *a = &x->answer;
    api_exchange_end_job(x);
    x->order.request.problem = x->result.problem;
    if (x->result.problem.status)
        return;
    a->stop = x->order.request.stops[x->result.summary.stop];
    api_answer_end_choice(a, x->result.ending);
    x->over = a->choice == a->choice_count;
    if (!x->over && !x->order.request.stream && a->out.size > x->service->max_answer) {
        api_refuse(&x->order.request, "prompt",
                   "the answer is over the limit of %s; stream it, or send fewer prompts",
                   rq_size(x->service->max_answer).text);
    } else if (!x->over) {
        x->service->jobs++;
        submit(x, (size_t)a->choice);
    }
}

/* Returns false if it is time for a beat. */
static bool await_news(api_exchange *x, int socket)
{
    api_request *r = &x->order.request;
    enum { WAKE, CLIENT, ABORT };
    const short peer_done = RQ_POLL_PEER_DONE;
    struct pollfd watched[] = {[WAKE] = {x->wake_fd, POLLIN, 0},
                               [CLIENT] = {socket, (short)(x->half_closed ? 0 : peer_done), 0},
                               [ABORT] = {x->service->abort_fd, POLLIN, 0}};
    const double left = x->written + x->service->beat_seconds - rq_seconds();
    const bool beats = r->stream || x->half_closed;
    if (beats && left <= 0)
        return false;
    poll(watched, RQ_COUNT(watched), beats ? (int)ceil(1e3 * left) : -1);
    rq_wakeup_clear(x->wake_fd);
    if (watched[CLIENT].revents & ~peer_done)
        api_fail(&r->problem, HTTP_CLIENT_LEFT, NULL, "the client closed the connection");
    x->half_closed |= watched[CLIENT].revents != 0;
    if (watched[ABORT].revents)
        api_fail(&r->problem, HTTP_UNAVAILABLE, NULL, "the server is shutting down");
    return !watched[CLIENT].revents;
}

bool api_exchange_wait(api_exchange *x, int socket)
{
    api_answer *a = &x->answer;
    api_request *r = &x->order.request;
    for (bool beat = false; !x->over && !beat && !(r->stream && a->out.size);) {
        beat = !await_news(x, socket);
        if (beat && r->stream)
            a->protocol->beat(a);
        if (!r->problem.status && read_mailbox(x))
            end_choice(x);
        if (a->out.failed)
            api_fail_memory(&r->problem);
        if (r->problem.status) {
            api_exchange_end_job(x);
            x->over = true;
            if (r->stream)
                a->protocol->fail(a, &r->problem);
        }
    }
    x->written = rq_seconds();
    return !x->over;
}
