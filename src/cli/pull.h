/* A model named as OWNER/REPO or OWNER/REPO:QUANT. A local path of that name comes first. */
#ifndef RQ_CLI_PULL_H
#define RQ_CLI_PULL_H

#include "cli/setup.h"

/* Gives a name's path in the cache, and anything else back. It downloads only a name with a colon,
 * so that a mistyped path never starts a download. */
rq_status cli_fetch_model(rq_path *out, const char *given, rq_error *err);

/* Whether `given` is a name that the cache does not hold. */
bool cli_is_unpulled(const char *given);
/* Describes the model of that name, `options->path`, from its headers. */
rq_status cli_describe_unpulled(const cli_model_options *options, rq_error *err);

#endif
