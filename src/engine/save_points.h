/* Where a job's state is saved. The end of its prompt, the end of its reply and the end of any
 * batch cost only a copy. A stop inside a prompt cuts a batch, which costs a pass over all experts,
 * so it must spare a later request more than that.
 *
 * Where the model skips (model/skipping.h), every stop is an end: the tokens within reach of it run
 * all layers, and no state in between can be saved. A long prompt then gets stops that are many
 * times the reach apart.
 *
 * A row's last bits depend on the batch that computes it. So that a request's reply repeats, a job
 * that resumes from any state which the same prompt saved is cut from there on as it was then. */
#ifndef RQ_ENGINE_SAVE_POINTS_H
#define RQ_ENGINE_SAVE_POINTS_H

#include "engine/job.h"
#include "model/skipping.h"

enum { RQ_REMEMBERED_LOSSES = 8 };

typedef struct {
    rq_chunking chunking; /* with the model's own reach, and the largest batch */
    /* The latest prompts that ended while they skipped: where a retry should stop, and a digest of
     * all before that. Without it, a client that times out and retries would never get further. */
    struct {
        int position;
        uint64_t digest;
    } losses[RQ_REMEMBERED_LOSSES];
    unsigned loss_count;
} rq_save_rules;

/* For a job whose sequence has just begun from `match`. */
void rq_save_points_plan(rq_job *job, const rq_save_rules *rules, rq_match match);
/* For a job whose sequence is about to end. */
void rq_save_points_note_end(rq_save_rules *rules, const rq_job *job);
/* If `reader` is yet to compute much that `waiting` needs beyond `match`, has it stop and save
 * where they part, and returns true: `waiting` should hold back until then. An equal
 * prompt holds back however short it is, so that both go on from one state. */
bool rq_save_points_share(rq_job *reader, const rq_job *waiting, rq_match match);

/* The most that the job's next span may be, in a prefill batch of `budget` rows. Its last token is
 * left to a decode step, which is what computes it when all before is cached. */
rq_chunk rq_save_points_chunk(const rq_job *job, const rq_save_rules *rules, int budget);
/* After a step: saves the job's state if this is a place for it. */
void rq_save_points_save(rq_job *job, rq_prefix_cache *cache);

#endif
