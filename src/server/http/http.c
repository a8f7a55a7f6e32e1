#include "server/http/http.h"

#include <poll.h>
#include <stdlib.h>

#include "base/clock.h"
#include "server/exchange.h"
#include "server/http/access.h"
#include "server/http/page.h"
#include "server/routes.h"

enum {
    MAX_BODY_MIB = 64,
    MAX_PARSED_MIB = 512,      /* one body, once parsed */
    MAX_HELD_MIB = 2048,       /* all bodies and unsent answers together */
    ALWAYS_HELD_MIB = 2,       /* a request this small is taken whatever the others hold */
    SLOWEST_UPLOAD = 16 << 10, /* bytes a second, beyond the time-out */
    STREAM_BLOCK = 16 << 10,
    LINGER_SECONDS = 2,
};

#define MIB(count) ((size_t)(count) << 20)

typedef struct {
    server_state *state;
    struct MHD_Connection *connection;
    int socket;
    const api_route *route;       /* or NULL */
    const server_page_file *page; /* or NULL */
    server_tracker tracker;
    bool routine; /* it only looks, as pollers do, and is logged only if it fails */
    api_problem problem;
    int status; /* of the response, once there is one */

    rq_buffer body;
    size_t held; /* its share of `held_bytes` */
    bool unread; /* it was answered before its body came */
    api_exchange *exchange;
    size_t sent; /* of the answer's `out` */
    bool streaming;
} http_request;

static int socket_of(struct MHD_Connection *connection)
{
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

/* For a request that has a route or a page. */
static const char *method_of(const http_request *h)
{
    return h->page ? "GET" : h->route->method;
}

/* Takes over `response`. */
static enum MHD_Result respond(http_request *h, int status, struct MHD_Response *response,
                               const char *content_type)
{
    if (!response)
        return MHD_NO;
    h->status = status;
    MHD_add_response_header(response, "Content-Type",
                            content_type ? content_type : "application/json");
    MHD_add_response_header(response, "Cache-Control", "no-cache");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, "X-Request-Id", h->tracker.record.id);
    MHD_add_response_header(response, "Request-Id", h->tracker.record.id); /* Anthropic's */
    if (status == HTTP_TOO_MANY || status == HTTP_UNAVAILABLE)
        MHD_add_response_header(response, "Retry-After", "1");
    if (status == HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
    if (status == HTTP_BAD_METHOD)
        MHD_add_response_header(response, "Allow", method_of(h));
    server_share_with_origin(response, &h->state->options, h->connection);
    const enum MHD_Result queued = MHD_queue_response(h->connection, (unsigned)status, response);
    MHD_destroy_response(response);
    return queued;
}

static api_family family_of(const http_request *h)
{
    if (h->route && (h->route->protocol || h->route->family != API_OPENAI))
        return h->route->family;
    return server_header(h->connection, "anthropic-version") ? API_ANTHROPIC : API_OPENAI;
}

/* If the request has a problem, that takes the place of `out`. */
static void settle_body(http_request *h, rq_buffer *out)
{
    if (out->failed)
        api_fail_memory(&h->problem);
    if (h->problem.status) {
        rq_buffer_free(out);
        api_write_problem(out, &h->problem, family_of(h));
    }
    h->held += out->size;
    h->state->held_bytes += out->size;
}

/* Sends `out` and takes it over; or, if the request has a problem, sends that. */
static enum MHD_Result respond_with(http_request *h, int status, rq_buffer *out)
{
    settle_body(h, out);
    struct MHD_Response *response =
        MHD_create_response_from_buffer(out->size, out->data, MHD_RESPMEM_MUST_FREE);
    if (!response)
        rq_buffer_free(out);
    *out = (rq_buffer){0};
    return h->problem.status
               ? respond(h, h->problem.status, response, NULL)
               : respond(h, status, response, h->route ? h->route->content_type : NULL);
}

static enum MHD_Result refuse(http_request *h)
{
    return respond_with(h, 0, &(rq_buffer){0});
}

static enum MHD_Result respond_with_page(http_request *h)
{
    const char *known = server_header(h->connection, "If-None-Match");
    return respond(h, known && strstr(known, h->page->etag) ? HTTP_NOT_MODIFIED : HTTP_OK,
                   server_page_response(h->page), server_page_type(h->page));
}

/* Waiting for the engine is not the client's silence; setting a time-out anew restarts its clock.
 */
static bool wait_for_answer(http_request *h)
{
    MHD_set_connection_option(h->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    const bool more = api_exchange_wait(h->exchange, h->socket);
    MHD_set_connection_option(h->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)h->state->options.timeout_seconds);
    h->problem = *api_exchange_problem(h->exchange);
    return more;
}

static ssize_t take_block(http_request *h, char *block, size_t capacity)
{
    const rq_buffer *out = &api_exchange_answer(h->exchange)->out;
    if (out->failed || h->sent == out->size)
        return out->failed ? MHD_CONTENT_READER_END_WITH_ERROR : MHD_CONTENT_READER_END_OF_STREAM;
    const size_t size = RQ_MIN(capacity, out->size - h->sent);
    memcpy(block, out->data + h->sent, size);
    h->sent += size;
    return (ssize_t)size;
}

static ssize_t read_stream(void *user, uint64_t position, char *block, size_t capacity)
{
    (void)position;
    http_request *h = user;
    rq_buffer *out = &api_exchange_answer(h->exchange)->out;
    if (h->sent == out->size) {
        rq_buffer_truncate(out, 0);
        h->sent = 0;
        h->streaming = h->streaming && wait_for_answer(h);
    }
    return take_block(h, block, capacity);
}

/* A line feed for each beat, which JSON allows before a value, and then the whole answer. */
static ssize_t read_padded(void *user, uint64_t position, char *block, size_t capacity)
{
    http_request *h = user;
    if (h->streaming && (!position || wait_for_answer(h))) {
        *block = '\n';
        return 1;
    }
    if (h->streaming)
        settle_body(h, &api_exchange_answer(h->exchange)->out);
    h->streaming = false;
    return take_block(h, block, capacity);
}

/* For a client that has closed its side. The body ends with the connection, so it needs no chunks.
 */
static enum MHD_Result respond_early(http_request *h)
{
    h->streaming = true;
    struct MHD_Response *response =
        MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_padded, h, NULL);
    if (response)
        MHD_set_response_options(response, MHD_RF_HTTP_VERSION_1_0_ONLY, MHD_RO_END);
    return respond(h, HTTP_OK, response, NULL);
}

/* It overrules any other problem. The cause may name files, so it is not for callers with no key.
 */
static void check_engine(http_request *h)
{
    rq_error err;
    if (rq_engine_failure(h->state->service.engine, &err) == RQ_OK)
        return;
    h->problem = (api_problem){0};
    api_fail(&h->problem, HTTP_UNAVAILABLE, NULL, "the engine has failed: %s",
             h->route->is_open ? "see the server's log" : err.message);
}

static bool hold(http_request *h, size_t bytes)
{
    h->held += bytes;
    if (atomic_fetch_add(&h->state->held_bytes, bytes) + bytes > MIB(MAX_HELD_MIB) &&
        h->held > MIB(ALWAYS_HELD_MIB))
        api_fail(&h->problem, HTTP_TOO_MANY, NULL,
                 "the server holds too many large requests; try again soon");
    return !h->problem.status;
}

static enum MHD_Result generate(http_request *h, json_object *body)
{
    h->exchange = api_exchange_open(&h->state->service, h->route->protocol, body,
                                    server_caller(&h->state->options, h->connection), &h->tracker,
                                    &h->problem);
    if (!h->exchange) {
        check_engine(h);
        return refuse(h);
    }
    api_answer *answer = api_exchange_answer(h->exchange);
    if (!hold(h, answer->request->recalled_bytes))
        return refuse(h);
    if (!answer->request->stream)
        return wait_for_answer(h) ? respond_early(h) : respond_with(h, HTTP_OK, &answer->out);
    h->streaming = true;
    struct MHD_Response *response =
        MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_stream, h, NULL);
    if (response) /* or nginx, as a proxy, holds the events back */
        MHD_add_response_header(response, "X-Accel-Buffering", "no");
    return respond(h, HTTP_OK, response, h->route->protocol->stream_type);
}

static void check_size(http_request *h, unsigned long long size)
{
    if (size > MIB(MAX_BODY_MIB))
        api_fail(&h->problem, HTTP_TOO_LARGE, NULL,
                 "the request's body is over the limit of %d MiB", MAX_BODY_MIB);
}

static void release_body(http_request *h)
{
    rq_buffer_free(&h->body);
    h->state->held_bytes -= h->held;
    h->held = 0;
}

/* No response can be sent in mid-upload, so after a problem the rest is dropped as it comes. */
static void receive(http_request *h, const char *data, size_t size)
{
    check_size(h, h->body.size + size);
    if (!hold(h, size)) {
        release_body(h);
        return;
    }
    rq_buffer_append(&h->body, data, size);
    const double allowed =
        h->state->options.timeout_seconds + (double)h->body.size / SLOWEST_UPLOAD;
    server_watchdog_set(h->state->watchdog, h->socket,
                        h->tracker.record.arrived + allowed - rq_seconds());
}

static json_object *parse_body(http_request *h)
{
    const size_t parsed_size = rq_json_parsed_size(h->body.data, h->body.size);
    if (h->body.failed)
        api_fail_memory(&h->problem);
    if (parsed_size > MIB(MAX_PARSED_MIB))
        api_fail(&h->problem, HTTP_TOO_LARGE, NULL,
                 "the request has too many JSON values: they would take over %d MiB",
                 MAX_PARSED_MIB);
    json_object *body = !h->problem.status && hold(h, parsed_size)
                            ? api_parse_body(&h->problem, rq_string_in(&h->body))
                            : NULL;
    rq_buffer_free(&h->body);
    return body;
}

static enum MHD_Result answer(http_request *h, const char *method)
{
    server_watchdog_clear(h->state->watchdog, h->socket);
    if (!strcmp(method, "OPTIONS"))
        return respond_with(h, HTTP_NO_CONTENT, &(rq_buffer){0});
    json_object *body = !strcmp(method, "POST") ? parse_body(h) : NULL;
    if (h->problem.status)
        return refuse(h);
    if (h->page)
        return respond_with_page(h);
    if (h->route->protocol)
        return generate(h, body);
    rq_buffer out = {0};
    h->route->answer(&out, &h->problem, &h->state->service, body);
    return respond_with(h, HTTP_OK, &out);
}

/* The page is the same for all, and asks for the key itself. */
static bool has_key(const http_request *h)
{
    const server_options *options = &h->state->options;
    if (h->page || (h->route && h->route->is_open))
        return true;
    return h->route && h->route->takes_metrics_key
               ? server_accepts_metrics_key(options, h->connection)
               : server_accepts_key(options, h->connection);
}

/* All that the headers alone can show. */
static void check_head(http_request *h, const char *path, const char *method)
{
    const server_options *options = &h->state->options;
    api_problem *problem = &h->problem;
    const char *length = server_header(h->connection, "Content-Length");
    check_size(h, length ? strtoull(length, NULL, 10) : 0);
    if (!server_accepts_host(options, h->connection))
        api_fail(problem, HTTP_FORBIDDEN, NULL,
                 "a server with no API key does not answer to the Host \"%.100s\"; start it with "
                 "--allow-host NAME, or with a key",
                 server_header(h->connection, "Host"));
    if (!server_accepts_origin(options, h->connection))
        api_fail(problem, HTTP_FORBIDDEN, NULL,
                 "web pages of the origin \"%.100s\" may not call the server; start it with --cors "
                 "ORIGIN",
                 server_header(h->connection, "Origin"));
    if (!strcmp(method, "OPTIONS"))
        return;
    if (!has_key(h))
        api_fail(problem, HTTP_UNAUTHORIZED, NULL,
                 "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\" or "
                 "\"x-api-key: KEY\"");
    if (!h->route && !h->page)
        api_fail(problem, HTTP_NOT_FOUND, NULL,
                 "there is no route %.200s; chat is at /v1/chat/completions, /v1/responses and "
                 "/v1/messages",
                 path);
    else if (strcmp(strcmp(method, "HEAD") ? method : "GET", method_of(h)) != 0)
        api_fail(problem, HTTP_BAD_METHOD, NULL, "%.200s takes %s", path, method_of(h));
    if (h->page) /* it says itself that the model is loading */
        return;
    const server_phase phase = h->state->phase;
    if (phase != SERVER_LOADING && h->state->service.engine && !problem->status)
        check_engine(h);
    if (phase != SERVER_READY)
        api_fail(problem, HTTP_UNAVAILABLE, NULL,
                 phase == SERVER_LOADING ? "the model is loading" : "the server is shutting down");
}

enum MHD_Result server_handle(void *state, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **request)
{
    (void)version;
    http_request *h = *request;
    if (h && *upload_size) {
        receive(h, upload, *upload_size);
        *upload_size = 0;
        return MHD_YES;
    }
    if (h)
        return answer(h, method);
    h = *request = malloc(sizeof *h);
    if (!h)
        return MHD_NO;
    *h = (http_request){.state = state,
                        .connection = connection,
                        .socket = socket_of(connection),
                        .route = api_find_route(path),
                        .routine = !strcmp(method, "GET") || !strcmp(method, "HEAD")};
    if (!h->state->options.no_page)
        h->page = server_page_find(path);
    else if (!strcmp(path, "/")) /* Ollama's command gives up unless this answers */
        h->route = api_find_route("/health");
    char client[INET6_ADDRSTRLEN];
    server_client_address(client, connection);
    server_tracker_begin(&h->tracker, &h->state->activity, client, method, path);
    h->state->answering++;
    server_watchdog_set(h->state->watchdog, h->socket, h->state->options.timeout_seconds);
    check_head(h, path, method);
    h->unread = h->problem.status && (server_header(connection, "Content-Length") ||
                                      server_header(connection, "Transfer-Encoding"));
    return h->problem.status ? refuse(h) : MHD_YES;
}

/* Closing a socket with unread data resets it, and the client would lose the refusal. */
static void linger(int socket)
{
    char dropped[STREAM_BLOCK];
    const double end = rq_seconds() + LINGER_SECONDS;
    shutdown(socket, SHUT_WR);
    while (rq_seconds() < end &&
           poll(&(struct pollfd){socket, POLLIN, 0}, 1, 1000 * LINGER_SECONDS) > 0 &&
           recv(socket, dropped, sizeof dropped, 0) > 0) {
    }
}

static void log_request(http_request *h, int status)
{
    static const char *const FINISHES[] = {[API_END_OF_TURN] = "stop",
                                           [API_STOP_STRING] = "stop_string",
                                           [API_CALLS] = "tool_calls",
                                           [API_LENGTH] = "length",
                                           [API_CONTEXT_FULL] = "context_full"};
    const api_answer *answer = h->exchange ? api_exchange_answer(h->exchange) : NULL;
    server_tracker_end(&h->tracker, status, answer ? &answer->usage : NULL,
                       answer ? FINISHES[answer->ending] : NULL);
    const bool too_early = status == HTTP_UNAVAILABLE && h->state->phase == SERVER_LOADING;
    if (!h->routine || (status >= HTTP_BAD_REQUEST && !too_early))
        server_log_request(h->state->options.log, &h->tracker.record,
                           h->problem.status ? h->problem.message : NULL);
}

void server_complete(void *state, struct MHD_Connection *connection, void **request,
                     enum MHD_RequestTerminationCode how)
{
    (void)state, (void)connection;
    http_request *h = *request;
    if (!h)
        return;
    const bool delivered = how == MHD_REQUEST_TERMINATED_COMPLETED_OK;
    if (!delivered)
        api_fail(&h->problem, HTTP_CLIENT_LEFT, NULL,
                 "the client left, or was too slow (--timeout)");
    const int status = h->problem.status ? h->problem.status : h->status;
    api_metrics *metrics = &h->state->service.metrics;
    api_count_response(metrics, status);
    if (h->exchange) {
        api_exchange_end_job(h->exchange);
        api_count_generation(metrics, &api_exchange_answer(h->exchange)->usage);
    }
    log_request(h, status);
    api_exchange_close(h->exchange);
    release_body(h);
    h->state->answering--;
    if (h->unread && delivered)
        linger(h->socket);
    server_watchdog_set(h->state->watchdog, h->socket, h->state->options.timeout_seconds);
    free(h);
}

void server_note_connection(void *state, struct MHD_Connection *connection, void **unused,
                            enum MHD_ConnectionNotificationCode what)
{
    (void)unused;
    const server_state *s = state;
    if (what == MHD_CONNECTION_NOTIFY_STARTED)
        server_watchdog_set(s->watchdog, socket_of(connection), s->options.timeout_seconds);
    else
        server_watchdog_clear(s->watchdog, socket_of(connection));
}
