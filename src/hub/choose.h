/* Which files of a repository make the model that the user named. */
#ifndef RQ_HUB_CHOOSE_H
#define RQ_HUB_CHOOSE_H

#include "hub/repository.h"

/* Marks the model's files as wanted, and sets `entry`. If the name picks none, or several, it
 * offers the choices. */
rq_status hub_choose(hub_repository *repo, rq_error *err);
/* Whether `file` is the GGUF at `first`, or a later part of it. */
bool hub_is_part_of(const hub_file *file, const char *first);
/* Whether it is one of the files of a checkpoint that are pulled. */
bool hub_is_of_checkpoint(const hub_file *file);

#endif
