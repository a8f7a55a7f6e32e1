#include "text/tokenizer/tokens.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"

rq_status rq_tokens_append(rq_tokens *tokens, const int32_t *ids, size_t count, rq_error *err)
{
    if (!count)
        return RQ_OK;
    if (count > tokens->capacity - tokens->count) {
        const size_t capacity = 2 * tokens->capacity + count;
        int32_t *grown = rq_resize_array(tokens->ids, capacity, sizeof *grown);
        if (!grown)
            return rq_fail_memory(err);
        tokens->ids = grown;
        tokens->capacity = capacity;
    }
    memcpy(tokens->ids + tokens->count, ids, count * sizeof *ids);
    tokens->count += count;
    return RQ_OK;
}

void rq_tokens_free(rq_tokens *tokens)
{
    free(tokens->ids);
    *tokens = (rq_tokens){0};
}
