#include "engine/draft/draft.h"

/* Costs are relative to a recent plain step, since both grow with the context. */
enum { PLAIN_STEP_PERIOD = 48 };

static const float FIRST_ROW_COST = 0.4F, LEAST_ROW_COST = 0.05F;
static const float LEARNING_RATE = 0.125F;
/* A cost that has stopped all drafting would never be measured again, so it drifts back. */
static const float FORGETTING_RATE = 0.002F;
/* Of a plain step: what a pass is taken to cost until one is timed, and what trials may take. */
static const double FIRST_PASS_COST = 0.1, TRIAL_SHARE = 0.01;
/* Trials cannot be saved up for longer than this many steps. */
enum { TRIAL_STEPS = 512 };

void rq_draft_controller_init(rq_draft_controller *controller, rq_draft_mode mode)
{
    *controller = (rq_draft_controller){.mode = mode};
    for (size_t i = 0; i < RQ_COUNT(controller->row_cost); i++)
        controller->row_cost[i] = FIRST_ROW_COST;
}

/* A time is sometimes too long, on a busy machine or for a new shape of step, and never too short.
 * So a quicker one is believed at once, and a slower one by degrees. */
static void learn_seconds(double *known, double seconds)
{
    if (*known > 0 && seconds > *known)
        *known += LEARNING_RATE * (fmin(seconds, 2 * *known) - *known);
    else
        *known = seconds;
}

static bool knows_plain_step(const rq_draft_controller *controller, int sequences)
{
    return controller->plain_sequences == sequences && controller->plain_age < PLAIN_STEP_PERIOD;
}

bool rq_draft_is_open(const rq_draft_controller *controller, int sequences)
{
    if (controller->mode == RQ_DRAFT_NONE || sequences == RQ_DECODE_ROWS)
        return false;
    return controller->mode != RQ_DRAFT_AUTO || knows_plain_step(controller, sequences);
}

/* Takes the likeliest draft next, for as long as that raises the expected tokens a second. Time is
 * counted in one sequence's part of a plain step. */
float rq_draft_choose(int *counts, const rq_draft_controller *controller,
                      const rq_proposal *proposals, int sequences, double spent)
{
    const bool forced = controller->mode != RQ_DRAFT_AUTO;
    const float cost = controller->row_cost[sequences];
    float chance[RQ_DECODE_ROWS]; /* that a sequence's next draft is reached and accepted */
    for (int s = 0; s < sequences; s++) {
        chance[s] = proposals[s].count ? proposals[s].confidence[0] : 0;
        counts[s] = 0;
    }

    float tokens = sequences, time = sequences;
    if (controller->plain_seconds > 0)
        time += (float)(sequences * spent / controller->plain_seconds);
    for (int rows = sequences; rows < RQ_DECODE_ROWS; rows++) {
        int best = -1;
        for (int s = 0; s < sequences; s++)
            if (counts[s] < proposals[s].count && (best < 0 || chance[s] > chance[best]))
                best = s;
        if (best < 0 || (!forced && chance[best] * time <= cost * tokens))
            break;
        tokens += chance[best];
        time += cost;
        if (++counts[best] < proposals[best].count)
            chance[best] *= proposals[best].confidence[counts[best]];
    }
    return tokens * sequences / time;
}

void rq_draft_observe(rq_draft_controller *controller, int sequences, int drafted, double seconds)
{
    float *cost = &controller->row_cost[sequences];
    controller->trial_seconds = fmin(controller->trial_seconds + TRIAL_SHARE * seconds,
                                     TRIAL_STEPS * TRIAL_SHARE * seconds);
    if (!drafted) {
        *cost += FORGETTING_RATE * (FIRST_ROW_COST - *cost);
        /* The first step of a new shape may be slow for once, so another must follow it. */
        controller->plain_age = controller->plain_sequences == sequences ? 0 : PLAIN_STEP_PERIOD;
        if (controller->plain_sequences != sequences)
            controller->plain_seconds = 0;
        learn_seconds(&controller->plain_seconds, seconds);
        controller->plain_sequences = sequences;
    } else if (knows_plain_step(controller, sequences) && controller->plain_seconds > 0) {
        /* Bounded, for the same reason. */
        const double measured = (seconds / controller->plain_seconds - 1) * sequences / drafted;
        *cost += LEARNING_RATE * (fminf(fmaxf((float)measured, LEAST_ROW_COST), 1) - *cost);
        controller->plain_age++;
    }
}

double rq_draft_pass_seconds(const rq_draft_controller *controller, int sequences)
{
    for (; sequences > 0; sequences--) /* no less than for fewer */
        if (controller->pass_seconds[sequences] > 0)
            return controller->pass_seconds[sequences];
    return FIRST_PASS_COST * controller->plain_seconds;
}

/* A pass that was slow for once must be timed again some day. */
bool rq_draft_may_try(const rq_draft_controller *controller, int sequences)
{
    const double most = TRIAL_STEPS * TRIAL_SHARE * controller->plain_seconds;
    return controller->trial_seconds >=
           fmin(rq_draft_pass_seconds(controller, sequences), most / 2);
}

void rq_draft_observe_pass(rq_draft_controller *controller, int sequences, bool trial,
                           double seconds)
{
    learn_seconds(&controller->pass_seconds[sequences], seconds);
    if (trial)
        controller->trial_seconds -= seconds;
}
