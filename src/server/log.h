/* A log that never keeps its writers waiting. A thread of its own writes the lines; while nobody
 * reads them they pile up to a limit, and later ones are counted and dropped. */
#ifndef RQ_SERVER_LOG_H
#define RQ_SERVER_LOG_H

#include "base/common.h"
#include "base/error.h"

typedef struct server_log server_log;

enum { SERVER_LOG_BACKLOG = 1 << 20 }; /* bytes */

/* Borrows `fd`. */
rq_status server_log_open(server_log **out, int fd, rq_error *err);
/* Waits a moment for the last lines. If they are not read by then, it leaves the thread to end with
 * the process. Accepts NULL. */
void server_log_close(server_log *log);

/* One line, from any thread. Control characters, and bytes that are not UTF-8, become '?'. */
void server_log_line(server_log *log, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
