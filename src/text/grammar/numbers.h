/* The grammar of JSON numbers within a range. */
#ifndef RQ_TEXT_GRAMMAR_NUMBERS_H
#define RQ_TEXT_GRAMMAR_NUMBERS_H

#include "text/grammar/grammar.h"

typedef struct {
    long double value; /* which holds every 64-bit integer, and may be infinite */
    rq_string digits;  /* of a larger integer, without its sign; else empty */
    bool exclusive;
} rq_bound;

typedef struct {
    rq_bound least, most;
} rq_interval;

/* As strcmp, by value. */
int rq_bound_compare(rq_bound a, rq_bound b);

/* These rules have only junctions and byte nodes. A number that has an end other than 0 to keep to
 * is written without an exponent. */
rq_place rq_grammar_number(rq_grammar *grammar, rq_interval interval, bool integer);
/* Integers, with any zeros in front. `step` is positive. */
rq_place rq_grammar_multiples(rq_grammar *grammar, int64_t step);

#endif
