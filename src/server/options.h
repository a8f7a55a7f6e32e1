/* The server's settings and limits. */
#ifndef RQ_SERVER_OPTIONS_H
#define RQ_SERVER_OPTIONS_H

#include "server/http/keys.h"
#include "server/http/tls.h"
#include "server/log/log.h"

enum { SERVER_MAX_CONNECTIONS = 1024, SERVER_FILES_PER_CONNECTION = 2 };

/* What it points to must outlive the server. */
typedef struct {
    const char *host;
    int port; /* 0 takes any that is free */
    server_tls tls;
    server_keys keys;
    server_keys metrics_keys; /* they open /metrics, and nothing else */
    bool allow_no_key;        /* on another address than loopback, which is refused otherwise */
    const char *const
        *host_names; /* that it goes by without a key, beside loopback's; "*" is any */
    size_t host_name_count;
    const char *const *origins; /* of the web pages that may call it; "*" is any */
    size_t origin_count;
    bool no_page;
    bool show_misses;       /* /status explains them, as the log does */
    int max_requests;       /* running and waiting; more get 429 */
    double beat_seconds;    /* the longest that a stream stays silent */
    double timeout_seconds; /* for a client to send a request's head, or to read anything */
    size_t store_bytes;     /* for responses that later requests may go on from */
    server_log *log;
} server_options;

#endif
