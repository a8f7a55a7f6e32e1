/* The strings that a regular expression matches. */
#ifndef RQ_TEXT_GRAMMAR_PATTERN_H
#define RQ_TEXT_GRAMMAR_PATTERN_H

#include "text/grammar/language.h"

/* Takes JavaScript's syntax, less back references, \b, \p, look-behind, and look-ahead anywhere but
 * straight after a leading ^. Returns false for those, and for bad syntax. The caller frees *out
 * either way. */
bool rq_pattern_read(rq_language *out, rq_string pattern);
/* The same for the strings that it matches from end to end, where look-ahead needs no ^. */
bool rq_pattern_read_whole(rq_language *out, rq_string pattern);

#endif
