/* The rules for arrays and objects that meet a case. */
#ifndef RQ_TEXT_GRAMMAR_CONTAINERS_H
#define RQ_TEXT_GRAMMAR_CONTAINERS_H

#include "text/grammar/terms.h"

rq_place rq_schema_array(rq_compiler *c, const rq_case *k);
/* If `arguments`, as the parameters of a tool call. */
rq_place rq_schema_object(rq_compiler *c, const rq_case *k, bool arguments);

#endif
