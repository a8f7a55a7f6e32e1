/* The HTTP server. It listens before the model is loaded, and until then answers 503. */
#ifndef RQ_SERVER_SERVER_H
#define RQ_SERVER_SERVER_H

#include "server/http/keys.h"
#include "server/log.h"
#include "server/service.h"

enum { SERVER_MAX_CONNECTIONS = 1024, SERVER_FILES_PER_CONNECTION = 2 };

/* What it points to must outlive the server. */
typedef struct {
    const char *host;
    int port; /* 0 takes any that is free */
    server_keys keys;
    bool allow_no_key; /* on another address than loopback, which is refused otherwise */
    const char *const
        *host_names; /* that it goes by without a key, beside loopback's; "*" is any */
    size_t host_name_count;
    const char *const *origins; /* of the web pages that may call it; "*" is any */
    size_t origin_count;
    int max_requests;       /* running and waiting; more get 429 */
    double beat_seconds;    /* the longest that a stream stays silent */
    double timeout_seconds; /* for a client to send a request's head, or to read anything */
    server_log *log;
} server_options;

typedef struct server server;

rq_status server_open(server **out, const server_options *options, rq_error *err);
/* "http://127.0.0.1:8080" */
const char *server_url(const server *s);

/* Starts answering with `engine`, which must outlive the server, as does `name`. The default
 * sampling is the model's. */
rq_status server_serve(server *s, rq_engine *engine, const char *name, const api_defaults *defaults,
                       rq_error *err);

/* Refuses new requests from now on, and returns how many are still being answered. */
int server_drain(server *s);
/* Ends those with an error, and closes every connection. Accepts NULL. */
void server_close(server *s);

#endif
