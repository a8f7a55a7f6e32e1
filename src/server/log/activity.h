/* The requests that are open and those that have just ended: what the log and /status tell. */
#ifndef RQ_SERVER_LOG_ACTIVITY_H
#define RQ_SERVER_LOG_ACTIVITY_H

#include "server/log/history.h"
#include "server/log/record.h"

enum {
    SERVER_RECENT = 20,
    SERVER_LONG_PROMPT = 4096,   /* tokens to compute, from which the log tells of the start */
    SERVER_PROGRESS_SECONDS = 5, /* between lines on a prompt that is being read */
};

/* Follows one request. Its connection's thread owns it. */
typedef struct server_tracker {
    struct server_activity *activity;
    server_record record;          /* once it has a job, under the activity's lock */
    server_transcript *transcript; /* until the first choice ends */
    double told_at;                /* the `prefill_seconds` of the latest progress line */
    TAILQ_ENTRY(server_tracker) in_open;
} server_tracker;

typedef struct server_activity {
    server_log *log;
    server_history history;
    pthread_mutex_t lock; /* the engine's thread takes it, so it is held only to copy */
    TAILQ_HEAD(, server_tracker) open;
    server_record recent[SERVER_RECENT]; /* a ring */
    size_t ended;
} server_activity;

/* Borrows `log`. */
void server_activity_init(server_activity *activity, server_log *log);
void server_activity_free(server_activity *activity);

/* Appends the JSON members "open" and "recent", for any client to read: with no address, no tool's
 * name, and only the start of each id, since a whole one can continue a conversation. Nor are
 * misses explained unless `with_misses`: told where its guess differs from another's prompt, a
 * client could spell that out token by token. */
void server_activity_write(rq_buffer *out, server_activity *activity, bool with_misses);

/* Gives the request its id. */
void server_tracker_begin(server_tracker *out, server_activity *activity, const char *client,
                          const char *method, const char *path);

typedef struct {
    const rq_chat *chat; /* NULL unless `prompt` is made of it alone */
    const rq_prompt *prompt;
    const rq_tokenizer *tokenizer;
    uint64_t salt;
    bool scored;
    rq_string dropped_tools;
} server_first_job;

/* Just before the job of its first choice is submitted. */
void server_tracker_queue(server_tracker *tracker, const server_first_job *job);
/* On the engine's thread, for each event of each choice. */
void server_tracker_hear(server_tracker *tracker, size_t choice, const rq_event *event);
/* Once the first choice's job is closed, and before its client can send the next turn. */
void server_tracker_remember(server_tracker *tracker);
/* Once every job is closed. `usage` and `finish` may be NULL. The record is then ready to log. */
void server_tracker_end(server_tracker *tracker, int status, const rq_usage *usage,
                        const char *finish);

#endif
