/* A model named as OWNER/REPO or OWNER/REPO:QUANT. A local path of that name comes first. */
#ifndef RQ_CLI_DOWNLOAD_H
#define RQ_CLI_DOWNLOAD_H

#include "hub/hub.h"

bool cli_is_hub_name(const char *name);

/* Gives a name's path in the cache, and anything else back. It downloads only a name with a colon,
 * so that a mistyped path never starts a download. */
rq_status cli_fetch_model(rq_path *out, const char *given, rq_error *err);

/* Whether `given` is a name that the cache does not hold. */
bool cli_is_unpulled(const char *given);

/* The defaults. The two calls below add the settings that the environment gives. */
hub_request cli_hub_request(const char *name);
/* Downloads under a progress bar, and gives the path in the cache. */
rq_status cli_download(rq_path *out, hub_request request, rq_error *err);

typedef rq_status (*cli_outline_reader)(const hub_outline *outline, const void *user,
                                        rq_error *err);
/* Fetches only the headers, which last until `reader` returns. */
rq_status cli_look(hub_request request, cli_outline_reader reader, const void *user, rq_error *err);

#endif
