/* The pre-tokenizer: cutting text into the pieces that no token crosses. */
#ifndef RQ_TEXT_TOKENIZER_SPLIT_H
#define RQ_TEXT_TOKENIZER_SPLIT_H

#include "base/common.h"
#include "base/error.h"

typedef struct rq_splitter rq_splitter;

typedef rq_status (*rq_piece_visitor)(void *user, const char *piece, size_t size, rq_error *err);

rq_status rq_splitter_open(rq_splitter **out, rq_error *err);
void rq_splitter_close(rq_splitter *splitter);

/* Visits the pieces of `text`, which is valid UTF-8, in order. Any number of threads may call it.
 */
rq_status rq_split(const rq_splitter *splitter, const char *text, size_t size,
                   rq_piece_visitor visit, void *user, rq_error *err);

#endif
