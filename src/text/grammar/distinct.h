/* What no grammar can say: that the items of an array, or the names in an object, all differ. This
 * follows the JSON from a bracket that the grammar marks with RQ_NODE_DISTINCT to its end. */
#ifndef RQ_TEXT_GRAMMAR_DISTINCT_H
#define RQ_TEXT_GRAMMAR_DISTINCT_H

#include "text/grammar/lexicon.h"

typedef struct rq_distinct rq_distinct;

/* Borrows both. NULL if memory runs out. */
rq_distinct *rq_distinct_open(const rq_lexicon *lexicon, rq_automaton *automaton);
void rq_distinct_close(rq_distinct *d);

/* As rq_automaton_read(), for the text that is really written. A repeat gives RQ_DEAD. */
rq_state rq_distinct_read(rq_distinct *d, rq_state from, rq_string bytes);
/* Clears the tokens that would make a repeat, or leave no way on but to one. */
void rq_distinct_filter(rq_distinct *d, uint32_t *mask, rq_state state);

#endif
