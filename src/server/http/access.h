/* Who may call the server: keys, the names that it goes by, and the origins of web pages. */
#ifndef RQ_SERVER_HTTP_ACCESS_H
#define RQ_SERVER_HTTP_ACCESS_H

#include <microhttpd.h>
#include <netinet/in.h>

#include "server/options.h"

/* NULL if the request has none. */
const char *server_header(struct MHD_Connection *connection, const char *name);

/* The client's numeric address. */
void server_client_address(char out[INET6_ADDRSTRLEN], struct MHD_Connection *connection);

/* For a numeric address. */
bool server_is_loopback(const char *address);

/* True too if the server has a key. */
bool server_accepts_host(const server_options *options, struct MHD_Connection *connection);
/* The number of the key that the request has, from 1; or 0. */
int server_caller(const server_options *options, struct MHD_Connection *connection);
/* True too if the server has no key. */
bool server_accepts_key(const server_options *options, struct MHD_Connection *connection);
/* For /metrics, which either kind of key opens. */
bool server_accepts_metrics_key(const server_options *options, struct MHD_Connection *connection);
/* True too if no web page sent the request, or the server's own did. */
bool server_accepts_origin(const server_options *options, struct MHD_Connection *connection);
/* Lets a page of an accepted origin read `response`. */
void server_share_with_origin(struct MHD_Response *response, const server_options *options,
                              struct MHD_Connection *connection);

#endif
