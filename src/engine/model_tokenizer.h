/* The tokenizer that a model's files describe. */
#ifndef RQ_ENGINE_MODEL_TOKENIZER_H
#define RQ_ENGINE_MODEL_TOKENIZER_H

#include "model/model.h"
#include "text/tokenizer/tokenizer.h"

/* Refuses a tokenizer with ids that the model has no row for. On failure *out is NULL. */
rq_status rq_model_tokenizer(rq_tokenizer **out, const rq_model *model, rq_error *err);

#endif
