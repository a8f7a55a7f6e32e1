/* What a user who has named no model, or too large a one, is told. */
#ifndef RQ_CLI_ADVICE_H
#define RQ_CLI_ADVICE_H

#include "model/memory/plan.h"

/* Gives the command for a model that has been pulled, or else for the published file that suits
 * this machine. With a `plan` it goes by that plan's device, and so touches no other GPU; with
 * NULL, by the request's device or else the roomiest card. */
void cli_advise(const rq_plan_request *request, const rq_plan *plan);
/* After a refusal for want of memory, on a GPU that must hold a model whole: the file that suits.
 */
void cli_advise_smaller(const rq_plan_request *request);

#endif
