/* The rules for null, booleans, numbers and strings that meet a case. */
#ifndef RQ_TEXT_GRAMMAR_SCALARS_H
#define RQ_TEXT_GRAMMAR_SCALARS_H

#include "text/grammar/terms.h"

rq_place rq_schema_literal(rq_compiler *c, const rq_case *k);
rq_place rq_schema_number(rq_compiler *c, const rq_case *k);
rq_place rq_schema_string(rq_compiler *c, const rq_case *k, bool quoted);

/* The strings that meet a case, if their length is within *length. The caller frees it. */
rq_language rq_schema_strings(rq_limits *length, rq_compiler *c, const rq_case *k);

#endif
