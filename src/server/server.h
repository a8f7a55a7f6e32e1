/* The HTTP server. It listens before the model is loaded, and until then answers 503. */
#ifndef RQ_SERVER_SERVER_H
#define RQ_SERVER_SERVER_H

#include "server/options.h"
#include "server/service.h"

typedef struct server server;

rq_status server_open(server **out, const server_options *options, rq_error *err);
/* "http://127.0.0.1:8080" */
const char *server_url(const server *s);

/* Starts answering with `engine`, which must outlive the server, as do `names`: those that the
 * model is listed under, of which the first is its own. */
rq_status server_serve(server *s, rq_engine *engine, const char *const *names, size_t name_count,
                       const api_defaults *defaults, rq_error *err);

/* Refuses new requests from now on, and returns how many are still being answered. */
int server_drain(server *s);
/* Ends those with an error, and closes every connection. Accepts NULL. */
void server_close(server *s);

#endif
