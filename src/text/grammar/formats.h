/* The formats of strings that JSON Schema defines. */
#ifndef RQ_TEXT_GRAMMAR_FORMATS_H
#define RQ_TEXT_GRAMMAR_FORMATS_H

#include "text/grammar/grammar.h"

typedef struct {
    const char *name;
    const char *pattern; /* matches the usual ways to write it, and nothing that is not one */
    int32_t max_length;
} rq_string_format;

/* NULL for any other name, which is only an annotation. */
const rq_string_format *rq_string_format_find(const char *name);

#endif
