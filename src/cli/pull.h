/* A model named as OWNER/REPO:QUANT. */
#ifndef RQ_CLI_PULL_H
#define RQ_CLI_PULL_H

#include "base/file.h"

/* If `given` has that form and is no local path, gives its path in the cache, downloading it the
 * first time. Otherwise gives it back. The colon is required, so that a mistyped path never reaches
 * the network. */
rq_status cli_fetch_model(rq_path *out, const char *given, rq_error *err);

#endif
