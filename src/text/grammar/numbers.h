/* The grammar of JSON numbers within a range. */
#ifndef RQ_TEXT_GRAMMAR_NUMBERS_H
#define RQ_TEXT_GRAMMAR_NUMBERS_H

#include "text/grammar/grammar.h"

/* Both ends are included, and may be infinite. A long double holds every 64-bit integer. */
typedef struct {
    long double least, most;
} rq_interval;

/* A number that has an end to keep to is written without an exponent. */
rq_place rq_grammar_number(rq_grammar *grammar, rq_interval interval, bool integer, rq_place next);

#endif
