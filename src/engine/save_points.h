/* Where a job's state is saved. The end of its prompt, the end of its reply and the end of any
 * batch cost only a copy. A stop inside a prompt cuts a batch, which costs a pass over all experts,
 * so it must spare a later request more than that.
 *
 * A row's last bits depend on the batch that computes it. So that a request's reply repeats, a job
 * that resumes from any state which the same prompt saved is cut from there on as it was then. */
#ifndef RQ_ENGINE_SAVE_POINTS_H
#define RQ_ENGINE_SAVE_POINTS_H

#include "engine/job.h"

/* For a job whose sequence has just begun from `match`. */
void rq_save_points_plan(rq_job *job, rq_match match);
/* If `reader` is yet to compute much that `waiting` needs beyond `match`, has it stop and save
 * where they part, and returns true: `waiting` should hold back until then. An equal
 * prompt holds back however short it is, so that both go on from one state. */
bool rq_save_points_share(rq_job *reader, const rq_job *waiting, rq_match match);

/* The most rows that the job's next span in a prefill batch may have. Its last token is left to a
 * decode step, which is what computes it when all before is cached. */
int rq_save_points_rows(const rq_job *job);
/* After a step: saves the job's state if this is a place for it. */
void rq_save_points_save(rq_job *job, rq_prefix_cache *cache);

#endif
