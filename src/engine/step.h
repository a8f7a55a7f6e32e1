/* One pass of the model over rows from several jobs, from building the batch to handing each job
 * its tokens. Which jobs, and how many rows, is the scheduler's choice. */
#ifndef RQ_ENGINE_STEP_H
#define RQ_ENGINE_STEP_H

#include "engine/job.h"
#include "model/model.h"

typedef struct {
    double (*seconds)(void *user);
    void *user;
} rq_clock;

typedef struct {
    rq_job *job;
    int first_row;  /* in the batch */
    int drafts;     /* its last rows */
    int first_draw; /* of its 1 + `drafts` draws; -1 if it stops short of the job's last token */
} rq_step_entry;

typedef struct {
    rq_backend *be;
    const rq_network *network;
    const rq_model *model; /* whose files are checked before any result is used; or NULL */
    rq_clock clock;
    int32_t *tokens; /* [max_rows] */
    float *logits;   /* [vocab] */

    rq_batch batch;
    bool skips; /* as in rq_forward_options; the scheduler sets it */
    rq_span spans[RQ_DECODE_ROWS];
    rq_step_entry entries[RQ_DECODE_ROWS]; /* one for each span */
    int32_t draw_rows[RQ_MAX_LOGIT_ROWS], drawn[RQ_MAX_LOGIT_ROWS];
    rq_draw draws[RQ_MAX_LOGIT_ROWS];
    int draw_count;
} rq_step;

/* `step` is to be freed even if this fails. */
rq_status rq_step_init(rq_step *step, rq_backend *be, const rq_network *network,
                       const rq_model *model, int max_rows, rq_clock clock, rq_error *err);
void rq_step_free(rq_step *step);

void rq_step_clear(rq_step *step);
/* Adds the job's next `rows` tokens, then those of `draft`, which may be NULL. Its sequence has
 * the pages for them all. */
void rq_step_add(rq_step *step, rq_job *job, int rows, const rq_proposal *draft);
/* Runs the batch, advances each job's sequence and tells its listener. Fails only if the back end
 * does, or a file of the model has changed. */
rq_status rq_step_run(rq_step *step, rq_error *err);

#endif
