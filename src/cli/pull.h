/* What `pull --dry-run` shares with `info`. */
#ifndef RQ_CLI_PULL_H
#define RQ_CLI_PULL_H

#include "cli/setup.h"

/* Describes the model on the Hub that `options->path` names, from its headers. */
rq_status cli_describe_unpulled(const cli_model_options *options, rq_error *err);

#endif
