/* GET, with redirects, retries and resumption. */
#ifndef RQ_HUB_HTTP_H
#define RQ_HUB_HTTP_H

#include "hub/hub.h"

typedef struct {
    /* Takes the bytes of the body at `at`. If it has later ones already, those were wrong. */
    rq_status (*receive)(void *user, uint64_t at, const void *data, size_t size, rq_error *err);
    void *user;
    const char *name;  /* of the file, if its size is known */
    uint64_t size;     /* of the whole body; if 0, it is unknown, and a retry starts afresh */
    uint64_t stop;     /* if not 0, only this many of its bytes are wanted */
    uint64_t held;     /* bytes of the body that the caller has; it grows as more arrive */
    rq_path next_page; /* from the reply's Link header, or empty */
} hub_transfer;

typedef struct hub_client hub_client;

rq_status hub_client_open(hub_client **out, const hub_request *request, rq_error *err);
void hub_client_close(hub_client *client);
/* The token goes only to addresses under the request's endpoint. */
rq_status hub_get(hub_client *client, const char *url, hub_transfer *transfer, rq_error *err);
/* A `receive` whose `user` is an rq_buffer. */
rq_status hub_collect(void *user, uint64_t at, const void *data, size_t size, rq_error *err);

void hub_notice(const hub_request *request, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Percent-encodes all but letters, digits, "-._~" and the characters of `kept`. */
rq_path hub_escape(const char *text, const char *kept);

#endif
