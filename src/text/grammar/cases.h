/* Splitting what schemas ask of one value into cases that have no choice left in them: `anyOf`,
 * `oneOf`, `not`, `if` and dependencies become plain demands. Each case fits the schemas. Together
 * they cover all that does, or at least its ordinary values. */
#ifndef RQ_TEXT_GRAMMAR_CASES_H
#define RQ_TEXT_GRAMMAR_CASES_H

#include "text/grammar/terms.h"

/* Returns the rule for one case, or RQ_NEVER if no value meets it. */
typedef rq_place (*rq_case_builder)(rq_compiler *c, const rq_case *k, void *user);

/* Any one of the cases for values of one type, which for numbers is RQ_SCHEMA_NUMBER. `asked` are
 * RQ_FITS and RQ_FAILS terms. */
rq_place rq_each_case(rq_compiler *c, const rq_terms *asked, unsigned type, rq_case_builder build,
                      void *user);

/* Whether this constant of the case's `lister` meets all that was asked. */
bool rq_case_allows(rq_compiler *c, const rq_case *k, json_object *constant);

#endif
