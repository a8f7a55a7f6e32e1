#include "engine/draft.h"

/* Costs are relative to a recent plain step, since both grow with the context. */
enum { PLAIN_STEP_PERIOD = 48 };

static const float FIRST_ROW_COST = 0.4F, LEAST_ROW_COST = 0.05F;
static const float LEARNING_RATE = 0.125F;
/* A cost that has stopped all drafting would never be measured again, so it drifts back. */
static const float FORGETTING_RATE = 0.002F;

void rq_draft_controller_init(rq_draft_controller *controller, rq_draft_mode mode)
{
    *controller = (rq_draft_controller){.mode = mode};
    for (size_t i = 0; i < RQ_COUNT(controller->row_cost); i++)
        controller->row_cost[i] = FIRST_ROW_COST;
}

static bool knows_plain_step(const rq_draft_controller *controller, int streams)
{
    return controller->plain_streams == streams && controller->plain_age < PLAIN_STEP_PERIOD;
}

/* Takes the likeliest draft next, for as long as that raises the expected tokens a second. */
void rq_draft_choose(const rq_draft_controller *controller, rq_proposal *proposals, int streams)
{
    const bool forced = controller->mode != RQ_DRAFT_AUTO;
    const float cost = controller->row_cost[streams];
    int offered[RQ_DECODE_ROWS];
    float chance[RQ_DECODE_ROWS]; /* that a stream's next draft is reached and accepted */
    for (int s = 0; s < streams; s++) {
        offered[s] = forced || knows_plain_step(controller, streams) ? proposals[s].count : 0;
        chance[s] = offered[s] ? proposals[s].confidence[0] : 0;
        proposals[s].count = 0;
    }

    float tokens = streams, time = streams;
    for (int rows = streams; rows < RQ_DECODE_ROWS; rows++) {
        int best = -1;
        for (int s = 0; s < streams; s++)
            if (proposals[s].count < offered[s] && (best < 0 || chance[s] > chance[best]))
                best = s;
        if (best < 0 || (!forced && chance[best] * time <= cost * tokens))
            return;
        tokens += chance[best];
        time += cost;
        if (++proposals[best].count < offered[best])
            chance[best] *= proposals[best].confidence[proposals[best].count];
    }
}

void rq_draft_observe(rq_draft_controller *controller, int streams, int drafted, double seconds)
{
    float *cost = &controller->row_cost[streams];
    if (!drafted) {
        *cost += FORGETTING_RATE * (FIRST_ROW_COST - *cost);
        /* The first step of a new shape may be slow for once, so another must follow it. */
        controller->plain_age = controller->plain_streams == streams ? 0 : PLAIN_STEP_PERIOD;
        controller->plain_seconds = seconds;
        controller->plain_streams = streams;
    } else if (knows_plain_step(controller, streams) && controller->plain_seconds > 0) {
        /* Bounded, for the same reason. */
        const double measured = (seconds / controller->plain_seconds - 1) * streams / drafted;
        *cost += LEARNING_RATE * (fminf(fmaxf((float)measured, LEAST_ROW_COST), 1) - *cost);
        controller->plain_age++;
    }
}
