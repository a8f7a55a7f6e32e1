/* Decides, step by step, which jobs run and which rows the model computes. It is bookkeeping: it
 * sees tokens and page numbers, and one thread calls it. */
#ifndef RQ_ENGINE_SCHEDULER_H
#define RQ_ENGINE_SCHEDULER_H

#include "engine/step.h"

typedef struct rq_scheduler rq_scheduler;

typedef struct {
    rq_backend *be;
    const rq_network *network;
    const rq_model *model; /* as in rq_step */
    int sequences;         /* jobs that run together; at most RQ_DECODE_ROWS */
    int max_rows;          /* in a batch */
    /* Fewer would not make a prefill batch much quicker, as when it waits for experts from the
     * host. */
    int least_rows;
    rq_draft_mode draft;
    int draft_tokens; /* the most in a draft; 0 takes the mode's own */
    rq_prefix_cache_options cache;
    rq_clock clock;
} rq_scheduler_options;

rq_status rq_scheduler_open(rq_scheduler **out, const rq_scheduler_options *options, rq_error *err);
/* No job may be left. */
void rq_scheduler_close(rq_scheduler *scheduler);

/* The job is the scheduler's until rq_job_conclude(). */
void rq_scheduler_add(rq_scheduler *scheduler, rq_job *job);
/* Runs at most one batch, and returns whether there is more to do. Jobs that have ended are held
 * for rq_scheduler_conclude(), so that whoever hears of an end finds it in the statistics. */
bool rq_scheduler_step(rq_scheduler *scheduler);
rq_statistics rq_scheduler_statistics(const rq_scheduler *scheduler);
/* The first failure that ends every job; its status is RQ_OK until then. */
const rq_error *rq_scheduler_failure(const rq_scheduler *scheduler);
void rq_scheduler_conclude(rq_scheduler *scheduler);

#endif
