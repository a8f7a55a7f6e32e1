/* Before a decode step: settles each job's draft, from lookup or from passes of the drafter. */
#ifndef RQ_ENGINE_DRAFT_SPECULATOR_H
#define RQ_ENGINE_DRAFT_SPECULATOR_H

#include "engine/step.h"

typedef struct {
    rq_backend *be;
    const rq_network *network;
    rq_clock clock;
    int most_tokens; /* in a draft */
    rq_draft_controller controller;
    rq_track_record record;
    uint64_t passes; /* of the drafter */
} rq_speculator;

/* `most_tokens` of 0 takes the longest draft, or with RQ_DRAFT_MODEL one block. */
void rq_speculator_init(rq_speculator *speculator, const rq_step *step, rq_draft_mode mode,
                        int most_tokens);

/* Gives a proposal for each job, all of which have one token left to compute. Together they fit in
 * a decode step. Fails only if the back end does. */
rq_status rq_speculate(rq_proposal *out, rq_speculator *speculator, rq_job *const *jobs, int count,
                       rq_error *err);

#endif
