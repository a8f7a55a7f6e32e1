/* One request on its way through the engine: its tokens, and what its listener is told. */
#ifndef RQ_ENGINE_JOB_H
#define RQ_ENGINE_JOB_H

#include <stdatomic.h>

#include "base/os.h"
#include "engine/cache/prefix_cache.h"
#include "engine/draft/forecast.h"
#include "engine/draft/lookup.h"
#include "engine/sampler.h"

/* What every job needs to know of the model. */
typedef struct {
    int vocab;
    int guide_vocab; /* the ids that a guide's mask covers; no more than `vocab` */
    int context;
    int32_t eos;
    bool looks_up; /* for drafts */
} rq_job_rules;

/* Where, short of its end, the reading of a prompt pauses for its state to be saved. */
typedef enum {
    RQ_STOP_PREAMBLE,
    RQ_STOP_FORK,     /* it parts from a cached sequence here, as others may */
    RQ_STOP_NEAR_END, /* the next request may differ in its last lines */
    RQ_STOP_SIBLING,  /* a waiting request shares all before */
    RQ_STOP_RETRY,    /* an earlier attempt got further, and left nothing */
    RQ_STOP_COUNT
} rq_stop;

typedef struct rq_job {
    rq_request request; /* its pointers to the prompt and the biases are not kept */
    rq_job_rules rules;
    int32_t *tokens;  /* the prompt, then the reply */
    int count, limit; /* how many there are, and may be */
    int scored;       /* with prompt_logprobs: the positions whose prediction has been reported */
    rq_sampler sampler;
    rq_lookup lookup;
    rq_forecast forecast;
    uint32_t *mask; /* a guide's, widened to the vocabulary */

    rq_sequence sequence; /* while it runs */
    int stops[RQ_STOP_COUNT];
    int last_stop;    /* the latest that it has passed, or where it began */
    int announced;    /* the back end knows of the tokens before this */
    uint64_t arrival; /* counts the jobs before it */
    TAILQ_ENTRY(rq_job) in_queue;

    rq_usage usage;
    bool started;
    double submitted_at, started_at, first_token_at;
    rq_finish finish; /* set as soon as it is known */
    rq_error error;

    atomic_bool cancelled; /* these two are all that other threads may touch */
    rq_latch done;
} rq_job;

/* Checks the request and takes all the memory that the job will need. */
rq_status rq_job_open(rq_job **out, const rq_request *request, const rq_job_rules *rules,
                      double now, rq_error *err);
void rq_job_free(rq_job *job);

/* Whether log-probabilities of its prompt are still to be reported. */
bool rq_job_is_scoring(const rq_job *job);
/* How much of its tokens may come from the cache: the last is computed for its logits. */
int rq_job_reusable(const rq_job *job);
/* The guide's mask for the next token, or NULL. */
const uint32_t *rq_job_mask(rq_job *job);

/* Each of these tells the listener, and sets `finish` if the job should end. */

/* Its sequence has begun, or has read more of the prompt. */
void rq_job_progress(rq_job *job, double now);
/* `logits`, which it overwrites, are those after the first position not yet scored. */
void rq_job_score_prompt(rq_job *job, float *logits);
/* Appends a drawn token. `logits`, which it overwrites, are needed for log-probabilities only. */
void rq_job_accept(rq_job *job, int32_t token, float *logits, double now);
/* The last event. After it the job belongs to its submitter again. */
void rq_job_conclude(rq_job *job, double now);

#endif
