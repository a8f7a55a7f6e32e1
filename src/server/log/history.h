/* The latest requests' tokens, to compare new prompts with. The prefix cache cannot serve for that:
 * it knows no messages, and nothing of what it has evicted. */
#ifndef RQ_SERVER_LOG_HISTORY_H
#define RQ_SERVER_LOG_HISTORY_H

#include <pthread.h>
#include <sys/queue.h>

#include "server/log/cache_miss.h"

/* Past either, the oldest are forgotten. A conversation that only grows counts once. */
enum { SERVER_HISTORY_ENTRIES = 512, SERVER_HISTORY_BYTES = 32 << 20 };

typedef struct server_transcript {
    char id[SERVER_SHORT_ID + 1];
    uint64_t salt; /* as in rq_request: only those of one salt are compared */
    server_outline outline;
    rq_buffer tokens; /* the prompt's, then the reply's */
    int prompt_length;
    char supersedes[SERVER_SHORT_ID + 1]; /* the id of one that it holds all of, or empty */
    double ended;
    TAILQ_ENTRY(server_transcript) in_history;
} server_transcript;

/* Any thread may use it. */
typedef struct {
    pthread_mutex_t lock;
    TAILQ_HEAD(server_transcripts, server_transcript) transcripts; /* the newest first */
    size_t count, bytes;
} server_history;

void server_history_init(server_history *history);
void server_history_free(server_history *history);

/* `chat` is NULL for a raw prompt. Returns NULL if memory ran out. */
server_transcript *server_transcript_open(const char *id, uint64_t salt, const rq_chat *chat,
                                          const rq_prompt *prompt);
/* Accepts NULL. */
void server_transcript_close(server_transcript *transcript);

/* For a transcript that has only its prompt so far. */
server_comparison server_history_compare(server_history *history, server_transcript *transcript,
                                         const rq_chat *chat, const rq_tokenizer *tokenizer);
/* Takes over `transcript`, whose job has ended with `usage`. */
void server_history_add(server_history *history, server_transcript *transcript,
                        const rq_usage *usage);

#endif
