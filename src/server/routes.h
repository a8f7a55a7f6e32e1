/* Which path does what, and the routes that need no generation. */
#ifndef RQ_SERVER_ROUTES_H
#define RQ_SERVER_ROUTES_H

#include "server/api/prepared_request.h"

typedef struct {
    const char *method, *path;
    api_family family;
    bool is_open; /* it needs no key */
    bool takes_metrics_key;
    const char *content_type; /* NULL for JSON */
    /* One of these. `answer` takes over `body`, which is NULL for GET, and never waits for the
     * engine. */
    const api_protocol *protocol;
    void (*answer)(rq_buffer *out, api_problem *problem, const api_service *service,
                   json_object *body);
} api_route;

/* NULL if there is none. */
const api_route *api_find_route(const char *path);

/* NULL if *problem says why it is not a JSON object. */
json_object *api_parse_body(api_problem *problem, rq_string text);

#endif
