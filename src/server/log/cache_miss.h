/* Why a prompt was computed, though much of it had been before. */
#ifndef RQ_SERVER_LOG_CACHE_MISS_H
#define RQ_SERVER_LOG_CACHE_MISS_H

#include "engine/request.h"
#include "server/log/outline.h"

enum {
    SERVER_SHORT_ID = 8,    /* the digits of a request's id by which other lines refer to it */
    SERVER_LEAST_LOSS = 16, /* tokens; fewer need no explaining */
};

/* An earlier request, as it stands to a new prompt. Its tokens are those of prompt and reply. */
typedef struct {
    char id[SERVER_SHORT_ID + 1]; /* empty if there is none */
    int length;                   /* those that were computed */
    int prompt_length;
    int common; /* the tokens that both start with */
    double age; /* seconds since it ended */
} server_precedent;

/* What is known of a prompt before the cache is asked. */
typedef struct {
    bool scored, salted;
    /* The one that it seems to continue or to be an edit of, and the one that starts most like it.
     * They differ when, say, a new system text heads an old conversation. */
    server_precedent nearest, longest;
    server_difference difference; /* from `nearest` */
} server_comparison;

/* Given what the cache then found, appends the reasons in words, and returns the main one in a
 * word: "changed", "evicted", "unsaved", "scored" or "new". NULL if nothing was lost. */
const char *server_explain_miss(rq_buffer *out, const server_comparison *comparison,
                                const rq_usage *usage);

#endif
