/* A model's weights and vocabulary, from a checkpoint folder or from GGUF. */
#ifndef RQ_MODEL_MODEL_H
#define RQ_MODEL_MODEL_H

#include "backend/network.h"
#include "base/error.h"
#include "format/vocabulary.h"

typedef struct rq_model rq_model;

/* Maps the weights read-only, having checked every header. On failure *out is NULL. */
rq_status rq_model_open(rq_model **out, const char *path, rq_error *err);
void rq_model_close(rq_model *model);

/* Whether a file of that name is a GGUF model or its first part, and not one of the drafters,
 * importance matrices and later parts that lie beside one. */
bool rq_starts_gguf_model(const char *name);

const rq_network *rq_model_network(const rq_model *model);
const char *rq_model_name(const rq_model *model);
/* The longest sequence that the model was made for. */
int rq_model_context(const rq_model *model);
/* The chat format's revision as far as the files tell: "preview" or "0731". */
const char *rq_model_chat_revision(const rq_model *model);
/* Reads the vocabulary, which the caller frees. */
rq_status rq_model_vocabulary(rq_vocabulary *out, const rq_model *model, rq_error *err);

#endif
