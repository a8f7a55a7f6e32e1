/* `rorqual serve`: the HTTP server. */
#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/commands.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "server/server.h"

enum {
    DEFAULT_PORT = 8080,
    DEFAULT_STREAMS = 32,
    DEFAULT_QUEUE = 256,
    MOST_QUEUED = SERVER_MAX_CONNECTIONS - 2 * RQ_MAX_STREAMS
};

typedef struct {
    cli_model_options model;
    server_options server;
    api_defaults defaults;
    const char *name, *effort, *revision;
    cli_texts origins;
    int queue, timeout, grace;
    float beat;
} serve_options;

/* A signal handler has no other way to be heard. */
static sem_t stop_signals;

static void note_stop(int signal_number)
{
    (void)signal_number;
    sem_post(&stop_signals);
}

static void log_line(const char *line)
{
    cli_notice("%s", line);
}

static void parse(serve_options *o, int argc, char **argv)
{
    const cli_option table[] = {
        {"host", 0, "HOST", "The address to listen on (default: 127.0.0.1)",
         .text = &o->server.host},
        {"port", 0, "PORT", "Its port; 0 takes a free one (default: 8080)",
         .integer = &o->server.port, .max = UINT16_MAX},
        {"api-key", 0, "KEY", "Clients must send this (default: $RORQUAL_API_KEY, or none)",
         .text = &o->server.api_key},
        {"cors", 0, "ORIGIN",
         "Let web pages of this origin, or * for any, call the server; may be repeated",
         .texts = &o->origins},
        {"name", 0, "NAME", "The name to list the model under (default: its own)",
         .text = &o->name},
        {"parallel", 0, "N", "Requests that run together (default: 32)",
         .integer = &o->model.plan.streams, .min = 1, .max = RQ_MAX_STREAMS},
        {"queue", 0, "N", "Requests that may wait; more get 429 (default: 256)",
         .integer = &o->queue, .max = MOST_QUEUED},
        {"think", 0, NULL, "Reason before answering, unless a request says otherwise (the default)",
         .on = &o->defaults.thinking},
        {"no-think", 0, NULL, "Answer at once, unless a request says otherwise",
         .off = &o->defaults.thinking},
        {"effort", 0, "low|high|max", "How hard to think, unless a request says (default: low)",
         .text = &o->effort},
        {"reasoning-budget", 0, "N",
         "End the reasoning after N tokens, unless a request has a budget (default: never)",
         .integer = &o->defaults.reasoning_budget},
        {"chat-revision", 0, "preview|0731",
         "The chat format (default: what the model's files say)", .text = &o->revision},
        {"keep-alive", 0, "SECONDS", "The longest that a stream stays silent (default: 5)",
         .number = &o->beat, .min = 0.01, .max = 3600},
        {"timeout", 0, "SECONDS",
         "Drop a client that takes this long to send a request, or to read (default: 60)",
         .integer = &o->timeout, .min = 1},
        {"grace", 0, "SECONDS", "On SIGTERM, how long requests have to finish (default: 5)",
         .integer = &o->grace},
    };
    cli_parser parser = {.usage = "[OPTIONS]",
                         .about = "Serves a model over OpenAI's and Anthropic's HTTP protocols."};
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_add_draft_option(&parser, &o->model);
    cli_add_model_options(&parser, &o->model);
    cli_add_cache_options(&parser, &o->model);
    cli_parse(&parser, argc, argv);
    o->server.origins = o->origins.values;
    o->server.origin_count = (size_t)o->origins.count;
    o->server.max_requests = o->model.plan.streams + o->queue;
    o->server.beat_seconds = o->beat;
    o->server.timeout_seconds = o->timeout;
}

/* A connection takes two files, which the usual soft limit has no room for. */
static void allow_many_files(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

/* A second signal ends the grace. */
static void run_until_stopped(server *s, int grace)
{
    enum { PAUSE_MICROSECONDS = 10000 };
    while (sem_wait(&stop_signals) != 0 && errno == EINTR)
        continue;
    cli_notice("stopping, with %d requests open", server_drain(s));
    const double end = rq_seconds() + grace;
    while (server_drain(s) && rq_seconds() < end && sem_trywait(&stop_signals) != 0)
        usleep(PAUSE_MICROSECONDS);
}

static rq_status serve(rq_engine **engine, server *s, serve_options *o, rq_error *err)
{
    cli_notice("listening on %s", server_url(s));
    if (!server_is_local(s) && !o->server.api_key)
        cli_notice("warning: anyone who can reach this address can use the model; set --api-key");
    RQ_TRY(cli_start_engine(engine, &o->model, NULL, err));
    const rq_model *model = rq_engine_model(*engine);
    const char *name = o->name ? o->name : rq_model_name(model);
    const char *revision = o->revision ? o->revision : rq_model_chat_revision(model);
    RQ_TRY(rq_revision_parse(&o->defaults.revision, revision, err));

    sem_init(&stop_signals, 0, 0);
    const struct sigaction action = {.sa_handler = note_stop, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    RQ_TRY(server_serve(s, *engine, name, &o->defaults, err));
    cli_notice("ready: %s, chat revision %s, context %d, %d requests at a time", name, revision,
               rq_engine_context(*engine), o->model.plan.streams);
    run_until_stopped(s, o->grace);
    return RQ_OK;
}

rq_status cli_serve(int argc, char **argv, rq_error *err)
{
    serve_options o = {
        .model.plan = {.streams = DEFAULT_STREAMS, .pool = RQ_POOL_LARGE},
        .server = {.host = "127.0.0.1",
                   .port = DEFAULT_PORT,
                   .api_key = getenv("RORQUAL_API_KEY"),
                   .log = log_line},
        .defaults = {.thinking = true, .reasoning_budget = RQ_NO_BUDGET},
        .effort = "low",
        .queue = DEFAULT_QUEUE,
        .timeout = 60,
        .grace = 5,
        .beat = 5,
    };
    parse(&o, argc, argv);
    RQ_TRY(rq_effort_parse(&o.defaults.effort, o.effort, err));
    if (o.revision)
        RQ_TRY(rq_revision_parse(&o.defaults.revision, o.revision, err));
    if (o.server.api_key && !*o.server.api_key)
        return rq_fail(
            err, RQ_ERR_ARGUMENT,
            "the API key is empty; give one, or drop --api-key and unset RORQUAL_API_KEY");

    allow_many_files();
    signal(SIGPIPE, SIG_IGN); /* a log that nobody reads any more is no reason to stop */
    server *s;
    RQ_TRY(server_open(&s, &o.server, err));
    rq_engine *engine = NULL;
    const rq_status status = serve(&engine, s, &o, err);
    server_close(s);
    rq_engine_close(engine);
    return status;
}
