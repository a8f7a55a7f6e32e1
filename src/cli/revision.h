/* The chat format that a command uses. */
#ifndef RQ_CLI_REVISION_H
#define RQ_CLI_REVISION_H

#include "model/model.h"

/* That of --chat-revision or, if `given` is NULL, the model's. A guess is announced. */
const rq_chat_format *cli_chat_format(const rq_chat_format *given, const rq_model *model);

#endif
