/* A byte-level BPE vocabulary as files store it. */
#ifndef RQ_FORMAT_VOCABULARY_H
#define RQ_FORMAT_VOCABULARY_H

#include "base/common.h"
#include "base/error.h"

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

/* Reads a Hugging Face tokenizer.json. */
rq_status rq_vocabulary_read_json(rq_vocabulary *out, const char *path, rq_error *err);
/* Frees the four arrays. */
void rq_vocabulary_free(rq_vocabulary *vocabulary);

#endif
