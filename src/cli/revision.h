/* The chat revision that a command uses. */
#ifndef RQ_CLI_REVISION_H
#define RQ_CLI_REVISION_H

#include "model/model.h"

/* The value of --chat-revision or, if that is NULL, the model's. A guess is announced. */
const char *cli_chat_revision(const char *given, const rq_model *model);

#endif
