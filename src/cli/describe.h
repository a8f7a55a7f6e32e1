/* What `info` and `pull --dry-run` print: a model, its memory plan here, and whether it fits. */
#ifndef RQ_CLI_DESCRIBE_H
#define RQ_CLI_DESCRIBE_H

#include "cli/setup.h"
#include "hub/hub.h"

rq_status cli_describe(rq_model *model, const cli_model_options *options, rq_error *err);
/* The same for a model that is still on the Hub, with the size of its download. */
rq_status cli_describe_outline(const hub_outline *outline, const cli_model_options *options,
                               rq_error *err);

#endif
