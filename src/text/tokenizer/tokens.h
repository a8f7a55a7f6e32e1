/* A growing list of token ids. */
#ifndef RQ_TEXT_TOKENIZER_TOKENS_H
#define RQ_TEXT_TOKENIZER_TOKENS_H

#include "base/error.h"

/* Zero it to start. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} rq_tokens;

rq_status rq_tokens_append(rq_tokens *tokens, const int32_t *ids, size_t count, rq_error *err);
void rq_tokens_free(rq_tokens *tokens);

#endif
