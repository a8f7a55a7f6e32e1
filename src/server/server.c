#include "server/server.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"
#include "server/http/access.h"
#include "server/http/http.h"

/* Holds a request's headers, and is how much is read at a time. */
static const size_t CONNECTION_BYTES = 64 << 10;

static const size_t MAX_ANSWER_BYTES = 256 << 20;

struct server {
    server_state state;
    struct MHD_Daemon *daemon;
    rq_lexicon *lexicon;
    char url[NI_MAXHOST + NI_MAXSERV + sizeof "https://[]:"];
};

static void describe_address(server *s, int listener)
{
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    getsockname(listener, (struct sockaddr *)&address, &size);
    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(s->url, sizeof s->url, address.ss_family == AF_INET6 ? "%s://[%s]:%s" : "%s://%s:%s",
             s->state.options.tls.key.size ? "https" : "http", host, port);
}

/* -1 on failure, with errno set. */
static int listen_at(const struct addrinfo *address)
{
    const int listener = rq_stream_socket_open(address->ai_family);
    if (listener < 0)
        return -1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, address->ai_addr, address->ai_addrlen) == 0 &&
        listen(listener, SOMAXCONN) == 0)
        return listener;
    const int cause = errno;
    close(listener);
    errno = cause;
    return -1;
}

static bool is_open_door(const server_options *options, const struct addrinfo *address)
{
    char host[NI_MAXHOST] = "";
    getnameinfo(address->ai_addr, address->ai_addrlen, host, sizeof host, NULL, 0, NI_NUMERICHOST);
    return !server_is_loopback(host) && !options->keys.text.size && !options->allow_no_key;
}

static rq_status open_listener(int *out, const server_options *options, rq_error *err)
{
    char port[NI_MAXSERV];
    snprintf(port, sizeof port, "%d", options->port);
    struct addrinfo *addresses;
    const int failure = getaddrinfo(options->host, port,
                                    &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (failure)
        return rq_fail(err, RQ_ERR_IO,
                       "cannot listen on %s: %s; give --host an address of this machine",
                       options->host, gai_strerror(failure));
    const bool open_door = is_open_door(options, addresses);
    *out = open_door ? -1 : listen_at(addresses);
    const int cause = errno;
    freeaddrinfo(addresses);
    if (open_door)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "anyone who can reach %s could use the model; give --api-key or "
                       "--api-key-file, or --allow-no-key if that is meant",
                       options->host);
    if (*out < 0)
        return rq_fail(err, RQ_ERR_IO,
                       "cannot listen on %s, port %s: %s; choose another --port or --host",
                       options->host, port, strerror(cause));
    return RQ_OK;
}

static rq_status start(server *s, rq_error *err)
{
    server_state *state = &s->state;
    state->service.abort_fd = rq_wakeup_open();
    if (state->service.abort_fd < 0)
        return rq_fail(err, RQ_ERR_IO, "cannot start the server: %s", strerror(errno));
    RQ_TRY(server_watchdog_open(&state->watchdog, SERVER_MAX_CONNECTIONS, err));
    int listener;
    RQ_TRY(open_listener(&listener, &state->options, err));
    describe_address(s, listener);
    const server_tls *tls = &state->options.tls;
    struct MHD_OptionItem tls_options[] = {
        {tls->key.size ? MHD_OPTION_HTTPS_MEM_KEY : MHD_OPTION_END, 0, tls->key.data},
        {MHD_OPTION_HTTPS_MEM_CERT, 0, tls->certificate.data},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
        {MHD_OPTION_END, 0, NULL}};
    // clang-format off
    s->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
            (tls->key.size ? MHD_USE_TLS : 0),
        0, NULL, NULL, server_handle, state,
        MHD_OPTION_LISTEN_SOCKET, listener,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)SERVER_MAX_CONNECTIONS,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)state->options.timeout_seconds,
        MHD_OPTION_NOTIFY_COMPLETED, server_complete, state,
        MHD_OPTION_NOTIFY_CONNECTION, server_note_connection, state,
        MHD_OPTION_ARRAY, tls_options,
        MHD_OPTION_END);
    // clang-format on
    if (!s->daemon && tls->key.size)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "TLS did not start: the key is not the certificate's, or one of them is "
                       "damaged. In a chain, the server's own certificate comes first");
    return s->daemon ? RQ_OK
                     : rq_fail(err, RQ_ERR_IO, "libmicrohttpd did not start: %s", strerror(errno));
}

rq_status server_open(server **out, const server_options *options, rq_error *err)
{
    server *s = *out = calloc(1, sizeof *s);
    if (!s)
        return rq_fail_memory(err);
    s->state.options = *options;
    server_activity_init(&s->state.activity, options->log);
    const rq_status status = start(s, err);
    if (status != RQ_OK) {
        server_close(s);
        *out = NULL;
    }
    return status;
}

const char *server_url(const server *s)
{
    return s->url;
}

rq_status server_serve(server *s, rq_engine *engine, const char *const *names, size_t name_count,
                       const api_defaults *defaults, rq_error *err)
{
    RQ_TRY(rq_lexicon_open(&s->lexicon, rq_engine_tokenizer(engine), err));
    api_service *service = &s->state.service;
    service->store = api_store_open(s->state.options.store_bytes, s->state.options.keys.count);
    if (!service->store)
        return rq_fail_memory(err);
    service->engine = engine;
    service->tokenizer = rq_engine_tokenizer(engine);
    service->lexicon = s->lexicon;
    service->name = names[0];
    service->aliases = names + 1;
    service->alias_count = name_count - 1;
    service->card = api_model_card_of(engine);
    service->context = (size_t)rq_engine_context(engine);
    service->started = (uint64_t)time(NULL);
    service->ready_at = rq_seconds();
    service->weights =
        server_weights_of(rq_engine_plan(engine), rq_model_network(rq_engine_model(engine)));
    service->needs_key = s->state.options.keys.count;
    service->shows_misses = s->state.options.show_misses;
    service->activity = &s->state.activity;
    service->defaults = *defaults;
    service->beat_seconds = s->state.options.beat_seconds;
    service->max_jobs = s->state.options.max_requests;
    service->max_answer = MAX_ANSWER_BYTES;
    s->state.phase = SERVER_READY;
    return RQ_OK;
}

int server_drain(server *s)
{
    s->state.phase = SERVER_DRAINING;
    return s->state.answering;
}

void server_close(server *s)
{
    enum { FAREWELL_PAUSES = 100, PAUSE_MICROSECONDS = 10000 };
    if (!s)
        return;
    const int abort_fd = s->state.service.abort_fd;
    if (s->daemon) {
        rq_wakeup_raise(abort_fd);
        for (int i = 0; i < FAREWELL_PAUSES && server_drain(s); i++) /* to send the errors */
            usleep(PAUSE_MICROSECONDS);
        MHD_stop_daemon(s->daemon);
    }
    server_watchdog_close(s->state.watchdog);
    server_activity_free(&s->state.activity);
    rq_lexicon_close(s->lexicon);
    api_store_close(s->state.service.store);
    if (abort_fd >= 0)
        close(abort_fd);
    free(s);
}
