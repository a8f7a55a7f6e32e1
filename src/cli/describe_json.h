/* What `info` says of a model and its plan, as JSON. docs/cli.md lists the keys. */
#ifndef RQ_CLI_DESCRIBE_JSON_H
#define RQ_CLI_DESCRIBE_JSON_H

#include "hub/hub.h"
#include "model/memory/plan.h"

/* `outline` is NULL for a model that is here. */
rq_status cli_print_description(const rq_model *model, const hub_outline *outline,
                                const rq_plan *plan, rq_error *err);

#endif
