/* A log that never keeps its writers waiting. A thread of its own writes the lines; while nobody
 * reads them they pile up to a limit, and later ones are counted and dropped. */
#ifndef RQ_SERVER_LOG_LOG_H
#define RQ_SERVER_LOG_LOG_H

#include "base/buffer.h"
#include "base/error.h"

typedef struct server_log server_log;

enum { SERVER_LOG_BACKLOG = 1 << 20 }; /* bytes */

typedef enum { SERVER_LOG_TEXT, SERVER_LOG_JSON } server_log_format;

/* Borrows `fd`. */
rq_status server_log_open(server_log **out, int fd, server_log_format format, rq_error *err);
/* Waits a moment for the last lines. If they are not read by then, it leaves the thread to end with
 * the process. Accepts NULL. */
void server_log_close(server_log *log);

/* One line, from any thread: the time and `message`. As JSON it has `event` too, and `members`,
 * which are JSON already and may be NULL. Control characters, and bytes that are not UTF-8, are
 * escaped or become '?'. */
void server_log_event(server_log *log, const char *event, const char *message, const char *members);
/* The same for a notice, which has only a message. */
void server_log_line(server_log *log, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Appends a notice's line of JSON, for those who write before the log opens or after it closes. */
void server_log_compose_notice(rq_buffer *out, const char *message);

#endif
