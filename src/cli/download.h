/* A model named as OWNER/REPO or OWNER/REPO:QUANT, or by its address. A local path of that name
 * comes first. */
#ifndef RQ_CLI_DOWNLOAD_H
#define RQ_CLI_DOWNLOAD_H

#include "hub/hub.h"

bool cli_is_hub_name(const char *name);
/* Says why it is not one. */
rq_status cli_check_hub_name(const char *name, rq_error *err);

/* Gives a name's path in the cache, and anything else back. It downloads only an address or a name
 * with a colon, so that a mistyped path never starts a download. */
rq_status cli_fetch_model(rq_path *out, const char *given, rq_error *err);

/* Whether `given` is a name that the cache does not hold. */
bool cli_is_unpulled(const char *given);

/* The defaults. The calls below add the settings that the environment gives. */
hub_request cli_hub_request(const char *name);
/* Downloads under a progress bar, and gives the path in the cache. */
rq_status cli_download(rq_path *out, hub_request request, rq_error *err);

typedef rq_status (*cli_outline_reader)(const hub_outline *outline, const void *user,
                                        rq_error *err);
/* Fetches only the headers, which last until `reader` returns. */
rq_status cli_look(hub_request request, cli_outline_reader reader, const void *user, rq_error *err);

/* As hub_list_pulled() and hub_remove(). */
rq_status cli_list_pulled(hub_pulled_visitor *visit, void *user, rq_error *err);
rq_status cli_remove_pulled(uint64_t *freed, hub_request request, bool all, rq_error *err);
/* Whether it is a model that its name picks, with no revision. */
bool cli_is_named_alone(const hub_pulled *model);

#endif
