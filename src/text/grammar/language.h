/* Regular languages of strings, as automata over code points that can be combined. */
#ifndef RQ_TEXT_GRAMMAR_LANGUAGE_H
#define RQ_TEXT_GRAMMAR_LANGUAGE_H

#include "text/grammar/grammar.h"

/* A nondeterministic automaton, whose first state is the start. Once it is `full`, because it would
 * be too large or memory ran out, it means nothing, and makes whatever it is combined with full. */
typedef struct {
    rq_buffer states, edges;
    size_t work; /* the steps that making it took */
    bool full;
} rq_language;

/* In place of a code point, these read nothing, and pass only at the text's start or end. */
enum { RQ_AT_START = -1, RQ_AT_END = -2 };

/* What `rule` reads. It has only junctions and byte nodes, whose ranges are of code points. */
rq_language rq_language_of(const rq_grammar *grammar, rq_place rule);
rq_language rq_language_of_words(const rq_string *words, size_t count);
/* Every string of at least `least` characters. */
rq_language rq_language_any(int32_t least);
void rq_language_free(rq_language *language);

/* The strings of `a` that are in `b` if `inside`, or else those that are not. */
rq_language rq_language_part(const rq_language *a, const rq_language *b, bool inside);
/* The same, in place. */
void rq_language_narrow(rq_language *a, const rq_language *b, bool inside);

bool rq_language_is_empty(const rq_language *language);
bool rq_language_has(const rq_language *language, rq_string text);

/* `length` limits the characters, and `quoted` is as in rq_grammar_character(). */
rq_place rq_grammar_language(rq_grammar *grammar, const rq_language *language, rq_limits length,
                             bool quoted, rq_place next);

#endif
