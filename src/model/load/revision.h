/* Which revision of the chat format a model was trained on. */
#ifndef RQ_MODEL_LOAD_REVISION_H
#define RQ_MODEL_LOAD_REVISION_H

#include "format/gguf_write.h"
#include "model/model.h"

/* Sets the model's `revision` and `revision_hint`, once it has its name and its settings. */
void rq_find_revision(rq_model *model);
/* Records `given` as fact or, if that is NULL, the model's own as what it is: fact or guess. */
void rq_revision_to_gguf(rq_gguf_header *header, const rq_model *model,
                         const rq_chat_format *given);

#endif
