/* What is told of a request, in the log and on the status page. It holds none of its text. */
#ifndef RQ_SERVER_LOG_RECORD_H
#define RQ_SERVER_LOG_RECORD_H

#include <netinet/in.h>

#include "server/log/cache_miss.h"
#include "server/log/log.h"

enum { SERVER_ID_DIGITS = 24 };

typedef enum {
    SERVER_NO_JOB, /* it was refused, or needs no model */
    SERVER_WAITING,
    SERVER_READING,
    SERVER_WRITING,
} server_stage;

/* It points only to constants, so a copy lasts. The client's texts are cut to fit. */
typedef struct {
    char id[SERVER_ID_DIGITS + 1];
    char client[INET6_ADDRSTRLEN], method[16], path[128];
    double arrived, seconds;
    server_stage stage;
    int status;         /* 0 while it is open */
    const char *finish; /* of its last choice, or NULL */
    rq_usage usage;     /* of all its choices */
    rq_usage first;     /* of the first, whose prompt `comparison` is about */
    server_comparison comparison;
    char dropped_tools[160];
} server_record;

/* The members of a JSON object, without its braces. */
void server_record_write(rq_buffer *out, const server_record *record, bool with_miss);

/* Its last line. `refusal` says why it failed, or is NULL. */
void server_log_request(server_log *log, const server_record *record, const char *refusal);
/* How far the reading of its prompt has come. The first such line explains a lost cache. */
void server_log_progress(server_log *log, const server_record *record);

#endif
