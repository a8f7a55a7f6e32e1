/* `rorqual serve`: the HTTP server. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"
#include "cli/commands.h"
#include "cli/revision.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "server/server.h"

enum {
    DEFAULT_PORT = 8080,
    DEFAULT_SEQUENCES = 32,
    DEFAULT_QUEUE = 256,
    DEFAULT_STORE_BYTES = 256 << 20,
    MOST_QUEUED = SERVER_MAX_CONNECTIONS - 2 * RQ_MAX_SEQUENCES
};

/* The ways to give keys of one kind. */
typedef struct {
    const char *option, *variable;
    cli_texts given, files;
} key_sources;

typedef struct {
    cli_model_options model;
    server_options server;
    api_defaults defaults;
    const char *name, *effort, *revision, *certificate_path, *tls_key_path;
    key_sources keys, metrics_keys;
    cli_texts aliases, host_names, origins;
    int log_format, queue, timeout, grace;
    float beat;
    const char *names[1 + CLI_MAX_ITEMS]; /* from --name and --alias, once the model is loaded */
    size_t name_count;
} serve_options;

/* A signal handler has no other way to be heard. */
static rq_semaphore stop_signals;

static void note_stop(int signal_number)
{
    (void)signal_number;
    rq_semaphore_post(&stop_signals);
}

static void log_notice(void *log, const char *message)
{
    server_log_line(log, "%s", message);
}

static void add_access_options(cli_parser *parser, serve_options *o)
{
    const cli_option table[] = {
        {"host", 0, "HOST", "The address to listen on (default: 127.0.0.1)",
         .text = &o->server.host},
        {"port", 0, "PORT", "Its port; 0 takes a free one (default: 8080)",
         .integer = &o->server.port, .max = UINT16_MAX},
        {"api-key", 0, "KEY",
         "A key that clients may send; may be repeated (default: $RORQUAL_API_KEY, or none)",
         .texts = &o->keys.given},
        {"api-key-file", 0, "FILE", "A file with such a key on each line; may be repeated",
         .texts = &o->keys.files},
        {"metrics-key", 0, "KEY",
         "A key that opens only /metrics; may be repeated (default: $RORQUAL_METRICS_KEY, or none)",
         .texts = &o->metrics_keys.given},
        {"metrics-key-file", 0, "FILE", "A file with such a key on each line; may be repeated",
         .texts = &o->metrics_keys.files},
        {"ssl-cert-file", 0, "FILE", "Speak HTTPS, with this PEM certificate and its chain",
         .text = &o->certificate_path},
        {"ssl-key-file", 0, "FILE", "The certificate's private key, as PEM",
         .text = &o->tls_key_path},
        {"allow-no-key", 0, NULL,
         "Listen on another address than loopback with no key, open to all who can reach it",
         .on = &o->server.allow_no_key},
        {"allow-host", 0, "NAME",
         "With no key, answer to this Host name too, or * for any; may be repeated",
         .texts = &o->host_names},
        {"cors", 0, "ORIGIN",
         "Let web pages of this origin, or * for any, call the server; may be repeated",
         .texts = &o->origins},
        {"no-page", 0, NULL, "Do not serve the page at /", .on = &o->server.no_page},
        {"show-misses", 0, NULL,
         "Explain cache misses on the page too; users could then probe one another's prompts",
         .on = &o->server.show_misses},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

static void add_running_options(cli_parser *parser, serve_options *o)
{
    const cli_option table[] = {
        {"name", 0, "NAME", "The name to list the model under (default: its own)",
         .text = &o->name},
        {"alias", 'a', "NAME",
         "List it under this name, in place of its own or beside --name; may be repeated",
         .texts = &o->aliases},
        {"parallel", 0, "N", "Requests that run together (default: 32)",
         .integer = &o->model.plan.sequences, .min = 1, .max = RQ_MAX_SEQUENCES},
        {"queue", 0, "N", "Requests that may wait; more get 429 (default: 256)",
         .integer = &o->queue, .max = MOST_QUEUED},
        {"store-ram", 0, "SIZE",
         "Memory for responses that previous_response_id may name; 0 keeps none (default: 256M)",
         .bytes = &o->server.store_bytes},
        {"keep-alive", 0, "SECONDS", "The longest that a stream stays silent (default: 5)",
         .number = &o->beat, .min = 0.01, .max = 3600},
        {"timeout", 0, "SECONDS",
         "Drop a client that takes this long to send a request, or to read (default: 60)",
         .integer = &o->timeout, .min = 1},
        {"grace", 0, "SECONDS", "On SIGTERM, how long requests have to finish (default: 5)",
         .integer = &o->grace},
        {"log-format", 0, "text|json", "Log plain lines, or a JSON object on each (default: text)",
         .choice = &o->log_format},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
}

static void add_reply_options(cli_parser *parser, serve_options *o)
{
    const cli_option table[] = {
        {"think", 0, NULL,
         "Reason before answering, unless a request says otherwise (the default, except on "
         "/v1/messages)",
         .on = &o->defaults.thinking},
        {"no-think", 0, NULL, "Answer at once, unless a request says otherwise",
         .off = &o->defaults.thinking},
        {"effort", 0, "low|high|max|N",
         "How hard to think, unless a request says; N is 1 to 100 (default: low, or high for V4.1)",
         .text = &o->effort},
        {"reasoning-budget", 0, "N",
         "End the reasoning after N tokens, unless a request has a budget (default: never)",
         .integer = &o->defaults.reasoning_budget},
        {"chat-revision", 0, RQ_CHAT_FORMAT_NAMES,
         "The chat format (default: what the model's files say)", .text = &o->revision},
        {"max-tokens", 'n', "N",
         "End every reply by N tokens, reasoning included, whatever a request asks for",
         .integer = &o->defaults.max_tokens, .min = 1},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
    cli_add_sampling_options(parser, &o->defaults.sampling);
}

static void parse(serve_options *o, int argc, char **argv)
{
    cli_parser parser = {
        .usage = "[OPTIONS]",
        .about = "Serves a model over OpenAI's, Anthropic's and Ollama's HTTP protocols."};
    add_access_options(&parser, o);
    add_running_options(&parser, o);
    add_reply_options(&parser, o);
    cli_add_draft_option(&parser, &o->model);
    cli_add_model_options(&parser, &o->model);
    cli_add_cache_options(&parser, &o->model);
    cli_parse(&parser, argc, argv);
    o->defaults.messages_thinking = cli_was_given(&parser, "think");
    o->defaults.top_p_given = cli_was_given(&parser, "top-p");
    o->server.host_names = o->host_names.values;
    o->server.host_name_count = (size_t)o->host_names.count;
    o->server.origins = o->origins.values;
    o->server.origin_count = (size_t)o->origins.count;
    o->server.max_requests = o->model.plan.sequences + o->queue;
    o->server.beat_seconds = o->beat;
    o->server.timeout_seconds = o->timeout;
}

/* Each that is given is then wiped from argv, which is what `ps` shows to every user. */
static rq_status take_keys(server_keys *keys, const key_sources *from, rq_error *err)
{
    for (int i = 0; i < from->given.count; i++) {
        const rq_string key = rq_string_of(from->given.values[i]);
        RQ_TRY(server_keys_add(keys, key, from->option, err));
        memset((char *)key.data, 0, key.size);
    }
    for (int i = 0; i < from->files.count; i++)
        RQ_TRY(server_keys_read(keys, from->files.values[i], err));
    const char *inherited = getenv(from->variable);
    if (inherited && !keys->count)
        RQ_TRY(server_keys_add(keys, rq_string_of(inherited), from->variable, err));
    return RQ_OK;
}

/* The usual soft limit has no room for all the connections. */
static void allow_many_files(void)
{
    enum {
        OWN_FILES = 128,
        NEEDED = SERVER_FILES_PER_CONNECTION * SERVER_MAX_CONNECTIONS + OWN_FILES
    };
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0)
        return;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    if (files.rlim_max < NEEDED)
        cli_notice("warning: only %d files may be open, and each request takes %d; raise the limit "
                   "to %d with ulimit -n",
                   (int)files.rlim_max, SERVER_FILES_PER_CONNECTION, NEEDED);
}

/* Until a signal, or the engine's failure, which only a new process can mend. Open requests then
 * have the grace to end, which a further signal cuts short. */
static rq_status run_until_stopped(server *s, rq_engine *engine, const serve_options *o,
                                   rq_error *err)
{
    static const double WATCH_SECONDS = 0.5, DRAIN_SECONDS = 0.01;
    while (!rq_semaphore_wait_for(&stop_signals, WATCH_SECONDS) &&
           rq_engine_failure(engine, NULL) == RQ_OK)
        continue;
    server_log_line(o->server.log, "stopping, with %d requests open", server_drain(s));
    const double end = rq_seconds() + o->grace;
    while (server_drain(s) && rq_seconds() < end &&
           !rq_semaphore_wait_for(&stop_signals, DRAIN_SECONDS))
        continue;
    /* Whatever its own status, it is no wrong usage. */
    return rq_engine_failure(engine, err) == RQ_OK ? RQ_OK : RQ_ERR_DEVICE;
}

static void gather_names(serve_options *o, const rq_model *model)
{
    if (o->name || !o->aliases.count)
        o->names[o->name_count++] = o->name ? o->name : rq_model_name(model);
    for (int i = 0; i < o->aliases.count; i++)
        o->names[o->name_count++] = o->aliases.values[i];
}

static rq_status serve(rq_engine **engine, server *s, serve_options *o, rq_error *err)
{
    cli_notice("listening on %s", server_url(s));
    o->model.notices = (rq_notices){log_notice, o->server.log};
    RQ_TRY(cli_start_engine(engine, &o->model, NULL, err));
    const rq_model *model = rq_engine_model(*engine);
    o->defaults.sampling = rq_sampling_settle(o->defaults.sampling, *engine);
    gather_names(o, model);
    if (!o->revision)
        o->defaults.revision =
            o->model.path ? cli_chat_format(NULL, model) : rq_model_chat_format(model);

    rq_semaphore_init(&stop_signals);
    const struct sigaction action = {.sa_handler = note_stop, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    RQ_TRY(server_serve(s, *engine, o->names, o->name_count, &o->defaults, err));
    server_log_line(o->server.log, "ready: %s, chat revision %s, context %d, %d requests at a time",
                    o->names[0], o->defaults.revision->name, rq_engine_context(*engine),
                    o->model.plan.sequences);
    return run_until_stopped(s, *engine, o, err);
}

/* The message of a failure comes last, and must not keep the process from ending. */
static void give_up_unread_errors(void)
{
    if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, 0) == 0)
        close(STDERR_FILENO);
}

static rq_status open_and_serve(serve_options *o, rq_error *err)
{
    if (o->log_format == SERVER_LOG_JSON)
        cli_style_notices(server_log_compose_notice);
    RQ_TRY(take_keys(&o->server.keys, &o->keys, err));
    RQ_TRY(take_keys(&o->server.metrics_keys, &o->metrics_keys, err));
    RQ_TRY(server_tls_read(&o->server.tls, o->certificate_path, o->tls_key_path, err));
    if (o->effort)
        RQ_TRY(rq_effort_parse(&o->defaults.effort, o->effort, err));
    if (o->revision)
        RQ_TRY(rq_chat_format_find(&o->defaults.revision, o->revision, err));
    allow_many_files();
    signal(SIGPIPE, SIG_IGN); /* a log that nobody reads any more is no reason to stop */
    RQ_TRY(server_log_open(&o->server.log, STDERR_FILENO, (server_log_format)o->log_format, err));
    server *s;
    RQ_TRY(server_open(&s, &o->server, err));
    rq_engine *engine = NULL;
    const rq_status status = serve(&engine, s, o, err);
    server_close(s);
    rq_engine_close(engine);
    return status;
}

rq_status cli_serve(int argc, char **argv, rq_error *err)
{
    serve_options o = {
        .model.plan = {.sequences = DEFAULT_SEQUENCES, .pool = RQ_POOL_LARGE},
        .server = {.host = "127.0.0.1", .port = DEFAULT_PORT, .store_bytes = DEFAULT_STORE_BYTES},
        .defaults = {.thinking = true, .reasoning_budget = RQ_NO_BUDGET},
        .keys = {.option = "--api-key", .variable = "RORQUAL_API_KEY"},
        .metrics_keys = {.option = "--metrics-key", .variable = "RORQUAL_METRICS_KEY"},
        .queue = DEFAULT_QUEUE,
        .timeout = 60,
        .grace = 5,
        .beat = 5,
    };
    parse(&o, argc, argv);
    const rq_status status = open_and_serve(&o, err);
    server_log_close(o.server.log);
    server_keys_free(&o.server.keys);
    server_keys_free(&o.server.metrics_keys);
    server_tls_free(&o.server.tls);
    if (status != RQ_OK)
        give_up_unread_errors();
    return status;
}
