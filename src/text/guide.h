/* What a generator needs of anything that restricts its choice of tokens. */
#ifndef RQ_TEXT_GUIDE_H
#define RQ_TEXT_GUIDE_H

#include "base/common.h"

/* Serves one request, from one thread at a time. The generator asks `allowed` before each draw and
 * tells `accept` each token drawn, once. A guide whose `allowed` is NULL restricts nothing. */
typedef struct {
    /* A mask as rq_draw takes it, with at least one bit set, or NULL for any token. It has a bit
     * for every id below rq_tokenizer_size(), in whole words, and lasts until the next `accept`. */
    const uint32_t *(*allowed)(void *state);
    void (*accept)(void *state, int32_t token);
    void *state;
} rq_guide;

#endif
