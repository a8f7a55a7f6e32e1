/* The grammar of the strings that a regular expression matches. */
#ifndef RQ_TEXT_GRAMMAR_PATTERN_H
#define RQ_TEXT_GRAMMAR_PATTERN_H

#include "text/grammar/grammar.h"

/* Takes JavaScript's syntax, less what is not regular or needs Unicode's tables: look-around, back
 * references, \b, \p, and anchors inside groups. Returns false for those, and for bad syntax.
 * `length` limits the characters, and `quoted` is as in rq_grammar_character(). */
bool rq_grammar_pattern(rq_place *out, rq_grammar *grammar, rq_string pattern, rq_limits length,
                        bool quoted, rq_place next);

#endif
