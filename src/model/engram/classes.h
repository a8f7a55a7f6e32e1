/* Engram hashes classes of tokens, not tokens: "The", " the" and "THE" are one. */
#ifndef RQ_MODEL_ENGRAM_CLASSES_H
#define RQ_MODEL_ENGRAM_CLASSES_H

#include "format/vocabulary.h"

/* Gives each id of the vocabulary its class, and *count their number. Classes are numbered in the
 * order of their first tokens. An id that no token has is put in class 0. */
rq_status rq_classify_tokens(int32_t *classes, int *count, const rq_vocabulary *vocabulary,
                             rq_error *err);

#endif
