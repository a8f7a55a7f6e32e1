/* Cutting off connections whose request is overdue. libmicrohttpd's own time-out counts only
 * silence, so a client that sends a byte a second would keep its place for ever. */
#ifndef RQ_SERVER_HTTP_WATCHDOG_H
#define RQ_SERVER_HTTP_WATCHDOG_H

#include "base/common.h"
#include "base/error.h"

typedef struct server_watchdog server_watchdog;

/* Starts a thread. */
rq_status server_watchdog_open(server_watchdog **out, size_t connections, rq_error *err);
void server_watchdog_close(server_watchdog *watchdog);

/* Shuts `socket` down in so many seconds, in place of any earlier deadline. */
void server_watchdog_set(server_watchdog *watchdog, int socket, double seconds);
/* Must come before the socket is closed. */
void server_watchdog_clear(server_watchdog *watchdog, int socket);

#endif
