#include "server/exchange.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"
#include "base/units.h"
#include "server/choice.h"

/* Prompts are answered one after another. The choices of a prompt run together, and the scheduler
 * has the first read the prompt and the others share its pages. They are written in order. */
struct api_exchange {
    api_service *service;
    server_tracker *tracker;
    api_order order;
    api_answer answer;
    int wake_fd;
    double written;   /* when the stream last said anything */
    bool half_closed; /* the client sends no more, and may have left */
    bool over;

    api_choice *choices[API_MAX_SAMPLES]; /* of the current prompt; NULL once closed */
    double longest_decode;                /* of those that are closed */
};

/* The caller has counted them in `jobs`. */
static void open_choices(api_exchange *x)
{
    const api_request *r = &x->order.request;
    x->longest_decode = 0;
    for (int i = 0; i < r->samples; i++) {
        if (r->problem.status)
            x->service->jobs--;
        else
            x->choices[i] = api_choice_open(x->service, &x->order, (size_t)x->answer.choice + i,
                                            x->wake_fd, x->tracker);
    }
}

/* Adds what it used to the answer's totals, where a prompt counts once, and so does time that its
 * choices spent together. */
static api_outcome close_choice(api_exchange *x, int sample)
{
    const api_outcome outcome = api_choice_close(x->choices[sample]);
    x->choices[sample] = NULL;
    server_tracker_remember(x->tracker);
    rq_usage *total = &x->answer.usage;
    const rq_usage *used = &outcome.usage;
    if (!sample) {
        total->cached_tokens += used->cached_tokens;
        total->queue_seconds += used->queue_seconds;
        total->prefill_seconds += used->prefill_seconds;
    }
    total->generated_tokens += used->generated_tokens;
    total->drafted_tokens += used->drafted_tokens;
    total->accepted_tokens += used->accepted_tokens;
    total->decode_seconds += RQ_MAX(used->decode_seconds - x->longest_decode, 0);
    x->longest_decode = RQ_MAX(x->longest_decode, used->decode_seconds);
    x->answer.reasoning_tokens += outcome.summary.reasoning_tokens;
    return outcome;
}

void api_exchange_end_job(api_exchange *x)
{
    for (int i = 0; i < x->order.request.samples; i++) /* so that one step ends them all */
        if (x->choices[i])
            api_choice_cancel(x->choices[i]);
    for (int i = 0; i < x->order.request.samples; i++)
        if (x->choices[i])
            close_choice(x, i);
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
        api_fail(problem, HTTP_BAD_REQUEST, NULL,
                 "the prompt is too long: %zu tokens, for a context of %zu", length,
                 x->service->context);
        problem->tokens = length;
        problem->context = x->service->context;
    }
    return !problem->status;
}

/* Each choice counts as a request. */
static bool take_places(api_exchange *x)
{
    api_service *service = x->service;
    api_request *r = &x->order.request;
    if (r->samples > service->max_jobs) {
        api_refuse(r, "n", "\"n\" is more than the %d requests that the server takes at a time",
                   service->max_jobs);
    } else if (atomic_fetch_add(&service->jobs, r->samples) + r->samples > service->max_jobs) {
        service->jobs -= r->samples;
        api_fail(&r->problem, HTTP_TOO_MANY, NULL,
                 "the server has no room past its %d requests; try again soon", service->max_jobs);
    }
    return !r->problem.status;
}

static void track(api_exchange *x)
{
    const api_request *r = &x->order.request;
    const bool only_messages = !r->prompts && !rq_json_length(r->earlier_ids);
    const server_first_job job = {.chat = only_messages ? &r->chat : NULL,
                                  .prompt = x->order.prompts,
                                  .tokenizer = x->service->tokenizer,
                                  .salt = r->cache_salt,
                                  .scored = r->echo && r->top_logprobs != API_NO_LOGPROBS,
                                  .dropped_tools = rq_string_in(&r->dropped_tools)};
    server_tracker_queue(x->tracker, &job);
}

static void start(api_exchange *x, const api_protocol *protocol, json_object *body, int caller)
{
    api_service *service = x->service;
    api_request *r = &x->order.request;
    if (!api_order_read(&x->order, service, protocol, body, caller) || !check_lengths(x))
        return;
    api_answer *a = &x->answer;
    api_order_answer(a, &x->order, service, protocol);
    memcpy(a->id, x->tracker->record.id, sizeof x->tracker->record.id);
    if (!x->order.prompt_count) {
        api_answer_end_choice(a, API_END_OF_TURN);
        x->over = true;
        return;
    }
    x->wake_fd = rq_wakeup_open();
    if (x->wake_fd < 0) {
        api_fail(&r->problem, HTTP_UNAVAILABLE, NULL,
                 "the server is out of file descriptors (%s); raise its limit with ulimit -n",
                 strerror(errno));
        return;
    }
    if (!take_places(x))
        return;
    track(x);
    open_choices(x);
    api_answer_begin(a);
    x->written = rq_seconds();
}

api_exchange *api_exchange_open(api_service *service, const api_protocol *protocol,
                                json_object *body, int caller, server_tracker *tracker,
                                api_problem *problem)
{
    api_exchange *x = calloc(1, sizeof *x);
    if (!x) {
        json_object_put(body);
        api_fail_memory(problem);
        return NULL;
    }
    x->service = service;
    x->tracker = tracker;
    x->wake_fd = -1;
    start(x, protocol, body, caller);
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

/* Returns false if the choice that is being written has more to come. */
static bool read_choice(api_exchange *x)
{
    api_answer *a = &x->answer;
    api_request *r = &x->order.request;
    const int sample = a->choice % r->samples;
    if (!api_choice_read(x->choices[sample], a))
        return false;
    const api_outcome outcome = close_choice(x, sample);
    r->problem = outcome.problem;
    if (r->problem.status)
        return true;
    a->stop = r->stops[outcome.summary.stop];
    api_answer_end_choice(a, outcome.ending);
    x->over = a->choice == a->choice_count;
    if (!x->over && !r->stream && a->out.size > x->service->max_answer) {
        api_refuse(r, x->order.prompt_count > 1 ? "prompt" : "n",
                   "the answer is over the limit of %s; stream it, or ask for fewer prompts or "
                   "choices",
                   rq_size(x->service->max_answer).text);
    } else if (!x->over && sample + 1 == r->samples) {
        x->service->jobs += r->samples;
        open_choices(x);
    }
    return true;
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
        while (!x->over && !r->problem.status && read_choice(x))
            continue;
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
