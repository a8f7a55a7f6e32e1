/* A rank after the first: a process that does what its standard input tells it. */
#ifndef RQ_RANKS_WORKER_H
#define RQ_RANKS_WORKER_H

#include "model/model.h"

typedef struct {
    const char *program; /* this one's path */
    /* As SSH_CONNECTION gives it, if the leader is on another machine; otherwise NULL. */
    const char *connection;
    rq_status (*make_synthetic)(rq_model **out, const rq_origin *origin, rq_error *err);
    /* Must end the process at once, since it may be in the middle of a step. Any thread may call
     * it, with the failure, or with NULL when the leader has hung up. */
    void (*quit)(const rq_error *failure);
} rq_worker_options;

/* It ends only by `quit`. */
void rq_worker_serve(const rq_worker_options *options);

#endif
