/* Text to token ids and back: DeepSeek's byte-level BPE. */
#ifndef RQ_TEXT_TOKENIZER_TOKENIZER_H
#define RQ_TEXT_TOKENIZER_TOKENIZER_H

#include "base/buffer.h"
#include "base/error.h"
#include "text/span.h"
#include "text/tokenizer/tokens.h"

/* Never changes once open, so any number of threads may use one at a time. */
typedef struct rq_tokenizer rq_tokenizer;

typedef enum {
    RQ_TEXT_PLAIN,  /* all of it is text, whatever it spells */
    RQ_TEXT_MARKED, /* the spelling of an added token becomes that token */
} rq_text_mode;

/* The control tokens of the chat format. Their ids differ between vocabularies. */
typedef enum {
    RQ_MARKER_BOS,
    RQ_MARKER_EOS,
    RQ_MARKER_PAD,
    RQ_MARKER_USER,
    RQ_MARKER_ASSISTANT,
    RQ_MARKER_THINK_OPEN,
    RQ_MARKER_THINK_CLOSE,
    RQ_MARKER_DSML,
    RQ_MARKER_COUNT
} rq_marker;

/* Copies what it needs: the vocabulary may be freed afterwards. */
rq_status rq_tokenizer_open(rq_tokenizer **out, const rq_vocabulary *vocabulary, rq_error *err);
void rq_tokenizer_close(rq_tokenizer *tokenizer);

/* Every id is below this. */
int rq_tokenizer_size(const rq_tokenizer *tokenizer);
/* -1 if the vocabulary lacks it. */
int32_t rq_tokenizer_marker(const rq_tokenizer *tokenizer, rq_marker marker);
/* True for an added token: one that no plain text encodes to. */
bool rq_tokenizer_is_control(const rq_tokenizer *tokenizer, int32_t id);
/* A token's bytes, which need not be whole characters. Empty for an id that no token has. */
rq_string rq_tokenizer_piece(const rq_tokenizer *tokenizer, int32_t id);
/* Puts ids in the order of their bytes. */
void rq_tokenizer_sort(int32_t *ids, size_t count, const rq_tokenizer *tokenizer);
/* Where the first control token is spelled in `text`. Without one: `size`, and *id is -1. */
size_t rq_tokenizer_find_control(int32_t *id, const rq_tokenizer *tokenizer, const char *text,
                                 size_t size);

/* Appends the ids of `text`, and no BOS. Text that is not UTF-8 is refused with RQ_ERR_ARGUMENT,
 * naming the first bad byte. */
rq_status rq_tokenizer_encode(rq_tokens *out, const rq_tokenizer *tokenizer, const char *text,
                              size_t size, rq_text_mode mode, rq_error *err);
/* Appends the bytes of `ids`, control tokens spelled out. An id out of range is refused. */
rq_status rq_tokenizer_decode(rq_buffer *out, const rq_tokenizer *tokenizer, const int32_t *ids,
                              size_t count, rq_error *err);

#endif
