/* The ways in which a value can fail a schema. */
#ifndef RQ_TEXT_GRAMMAR_NEGATION_H
#define RQ_TEXT_GRAMMAR_NEGATION_H

#include "text/grammar/terms.h"

/* Each term is enough by itself. */
typedef struct {
    bool certain; /* all that the case writes fails already, given any term in `ways` */
    rq_terms ways;
    rq_terms last_resorts; /* odd ways, such as a property that the case would not write */
    const char *untried;   /* a keyword that could be broken in ways that are not listed */
} rq_failures;

/* `names` are those of the case, if it is of objects. */
rq_failures rq_find_failures(rq_compiler *c, const rq_case *k, json_object *names,
                             json_object *schema);
void rq_failures_release(rq_compiler *c, rq_failures *failures);

#endif
