/* The speed to expect of a plan. Decode does little but read weights, so a step takes as long as
 * its bytes do, each at the rate of the tier that it lies in. */
#ifndef RQ_MODEL_MEMORY_PACE_H
#define RQ_MODEL_MEMORY_PACE_H

#include "backend/offload/placement.h"
#include "model/memory/plan.h"

/* In bytes of weights a second. */
typedef struct {
    double device; /* for all that a GPU holds, or the CPU's weights other than experts */
    double host;   /* the CPU's, for experts in RAM */
    double disk;
} rq_rates;

/* Those of the plan's GPU, in a usual desktop. Nothing is measured, so they are the same each time.
 */
rq_rates rq_usual_rates(const rq_plan *plan);

/* Tokens a second for one sequence without drafts. Experts are as busy as in `counted`, whose slots
 * run from the busiest; a layer with no counts picks them all equally. */
double rq_expected_speed(const rq_plan *plan, const rq_network *network, rq_rates rates,
                         const rq_placement *counted);

/* The same at the usual rates, for usual routing, and with as many of the drafter's tokens as pay.
 */
double rq_usual_speed(const rq_plan *plan, const rq_network *network);

#endif
