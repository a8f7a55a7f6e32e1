/* Speculation: a source proposes the next few tokens, and the controller decides how many of them
 * are worth a row in the step. A draft stands only if it equals the model's own draw, which depends
 * on nothing but seed and position, so drafting never changes the output. */
#ifndef RQ_ENGINE_DRAFT_H
#define RQ_ENGINE_DRAFT_H

#include "backend/backend.h"
#include "engine/request.h"

enum { RQ_MAX_DRAFT = RQ_DECODE_SPAN - 1 };

typedef struct {
    int32_t tokens[RQ_MAX_DRAFT];
    float confidence[RQ_MAX_DRAFT]; /* that each is right, if those before it are */
    int count;
} rq_proposal;

/* Learns what a draft row costs. Arrays are by the number of streams in a step. */
typedef struct {
    rq_draft_mode mode;
    float row_cost[RQ_DECODE_ROWS + 1]; /* as a share of one stream's part of a plain step */
    double plain_seconds;               /* of the last step without drafts... */
    int plain_streams, plain_age;       /* ...its streams, and the steps since */
} rq_draft_controller;

void rq_draft_controller_init(rq_draft_controller *controller, rq_draft_mode mode);
/* Shortens the proposals, one for each stream of a step, to what pays and fits in the step. */
void rq_draft_choose(const rq_draft_controller *controller, rq_proposal *proposals, int streams);
/* Reports how long a step took, with `drafted` rows beside those of its streams. */
void rq_draft_observe(rq_draft_controller *controller, int streams, int drafted, double seconds);

#endif
