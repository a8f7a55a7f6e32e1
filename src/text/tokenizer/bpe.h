/* Byte-pair encoding of one piece of text, in time linear in its length. */
#ifndef RQ_TEXT_TOKENIZER_BPE_H
#define RQ_TEXT_TOKENIZER_BPE_H

#include "base/buffer.h"
#include "text/span.h"
#include "text/tokenizer/tokens.h"

typedef struct rq_bpe rq_bpe;

/* Takes the ordinary tokens and the merges. Borrows nothing. */
rq_status rq_bpe_open(rq_bpe **out, const rq_vocabulary *vocabulary, rq_error *err);
void rq_bpe_close(rq_bpe *bpe);

/* Appends the tokens of `piece`. `scratch` is working memory that calls may share in turn. */
rq_status rq_bpe_encode(rq_tokens *out, const rq_bpe *bpe, rq_string piece, rq_buffer *scratch,
                        rq_error *err);

#endif
