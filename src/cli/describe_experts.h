/* The part of `info` on where the experts will be, and how fast that should run. */
#ifndef RQ_CLI_DESCRIBE_EXPERTS_H
#define RQ_CLI_DESCRIBE_EXPERTS_H

#include "model/memory/plan.h"

/* Prints nothing if the device holds them all. The disk is timed only if the weights are `here`. */
rq_status cli_describe_experts(const rq_plan *plan, const rq_network *network, bool here,
                               rq_error *err);

#endif
