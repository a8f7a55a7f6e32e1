/* Opening a repository's model from its headers, with the code that will later open the files. */
#ifndef RQ_HUB_OUTLINE_H
#define RQ_HUB_OUTLINE_H

#include "hub/repository.h"

/* Lists the repository, and marks as wanted the files of the model and of the drafter that it would
 * take. If `pulling`, damaged copies of them leave the cache, and Engram's tables may be asked for
 * alone, which leaves `out` with no model. Close both even if this fails. */
rq_status hub_outline_open(hub_outline *out, hub_repository *repo, bool pulling, rq_error *err);

#endif
