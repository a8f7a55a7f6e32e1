/* A byte-level BPE vocabulary as files store it. */
#ifndef RQ_FORMAT_VOCABULARY_H
#define RQ_FORMAT_VOCABULARY_H

#include "base/common.h"
#include "base/error.h"

/* The three patterns that cut text into pieces, in turn. They are DeepSeek's. */
#define RQ_SPLIT_NUMBERS "\\p{N}{1,3}"
#define RQ_SPLIT_CJK "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+"
#define RQ_SPLIT_MAIN                                                                              \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"                                        \
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"                          \
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"

enum {
    RQ_MAX_VOCABULARY = 1 << 20,
    /* The family's layout: BOS, EOS and padding, the 256 bytes, a token for each merge, markers. */
    RQ_FIRST_BYTE_ID = 3,
    RQ_FIRST_MERGE_ID = RQ_FIRST_BYTE_ID + 256,
};

typedef struct {
    const char *data; /* not NUL-terminated */
    size_t size;
} rq_string;

typedef struct {
    /* By id. Ordinary tokens are in the GPT-2 byte alphabet, added ones in plain UTF-8; an id that
     * no token has is empty. */
    rq_string *tokens;
    bool *added;
    int token_count;
    rq_string *merges; /* "left right", by rank */
    int merge_count;
    char *text; /* what the strings point into, unless they are borrowed from a mapped file */
} rq_vocabulary;

/* Makes the arrays, with every string empty. */
rq_status rq_vocabulary_allocate(rq_vocabulary *out, int tokens, int merges, rq_error *err);
/* Adds empty tokens until there are `tokens`. */
rq_status rq_vocabulary_pad(rq_vocabulary *vocabulary, int tokens, rq_error *err);
/* Reads a Hugging Face tokenizer.json, and refuses any tokenizer that splits text in another way
 * than DeepSeek-V4's. */
rq_status rq_vocabulary_read_json(rq_vocabulary *out, const char *path, rq_error *err);
rq_status rq_vocabulary_write_json(const char *path, const rq_vocabulary *vocabulary,
                                   rq_error *err);
/* Frees the four arrays. */
void rq_vocabulary_free(rq_vocabulary *vocabulary);

#endif
