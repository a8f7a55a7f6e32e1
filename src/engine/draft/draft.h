/* Speculation: a source proposes the next few tokens, and the controller decides how many of them
 * are worth a row in the step. A draft stands only if it equals the model's own draw, which depends
 * on nothing but seed and position, so drafting never changes the output. */
#ifndef RQ_ENGINE_DRAFT_DRAFT_H
#define RQ_ENGINE_DRAFT_DRAFT_H

#include "engine/request.h"
#include "model/drafter/guess.h"

typedef struct {
    int32_t tokens[RQ_MAX_DRAFT];
    float confidence[RQ_MAX_DRAFT]; /* that each is right, if those before it are */
    int count;
} rq_proposal;

/* Learns what a draft row costs, and a pass of the drafter. Arrays are by the number of sequences.
 */
typedef struct {
    rq_draft_mode mode;
    float row_cost[RQ_DECODE_ROWS + 1]; /* as a share of one sequence's part of a plain step */
    double plain_seconds;               /* of the last steps without drafts... */
    int plain_sequences, plain_age;     /* ...their sequences, and the steps since */
    /* A drafter sees only a window, so this does not grow with the context. 0 until measured. */
    double pass_seconds[RQ_DECODE_ROWS + 1];
    double trial_seconds; /* that may go into passes that are not expected to pay */
} rq_draft_controller;

void rq_draft_controller_init(rq_draft_controller *controller, rq_draft_mode mode);
/* Whether a step of that many sequences may have drafts. Now and then one must be timed without. */
bool rq_draft_is_open(const rq_draft_controller *controller, int sequences);
/* Works out how many tokens of each proposal, one for each sequence of a step, pay and fit in the
 * step. Returns the expected tokens, over the time in plain steps, `spent` seconds included. */
float rq_draft_choose(int *counts, const rq_draft_controller *controller,
                      const rq_proposal *proposals, int sequences, double spent);
/* Reports how long a step took, with `drafted` rows beside those of its sequences. */
void rq_draft_observe(rq_draft_controller *controller, int sequences, int drafted, double seconds);

/* What a pass of the drafter for that many sequences is expected to take. */
double rq_draft_pass_seconds(const rq_draft_controller *controller, int sequences);
/* Whether such a pass can be afforded as a trial, to learn whether the drafter has become better.
 */
bool rq_draft_may_try(const rq_draft_controller *controller, int sequences);
void rq_draft_observe_pass(rq_draft_controller *controller, int sequences, bool trial,
                           double seconds);

#endif
