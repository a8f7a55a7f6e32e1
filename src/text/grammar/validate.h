/* Whether a given value fits a JSON Schema: for constants, and for the names of properties. */
#ifndef RQ_TEXT_GRAMMAR_VALIDATE_H
#define RQ_TEXT_GRAMMAR_VALIDATE_H

#include "text/grammar/compiler.h"

/* In this order, so that "and" is the lesser and "or" the greater. Unsure is where validators
 * differ, or a keyword is let pass. */
typedef enum { RQ_NO, RQ_UNSURE, RQ_YES } rq_verdict;

/* `value` is one that `lister`, which may be NULL, has in its `const` or else its `enum`. */
typedef struct {
    json_object *value, *lister;
} rq_candidate;

rq_verdict rq_validate(rq_compiler *c, rq_candidate candidate, json_object *schema);
/* Leaves out the keywords that apply other schemas to the same value: `$ref`, `anyOf` and such. */
rq_verdict rq_validate_own(rq_compiler *c, rq_candidate candidate, json_object *schema);

/* Appends, as json_object pointers, the schemas that `schema` has for a property of this name. */
void rq_property_schemas(rq_buffer *out, rq_compiler *c, json_object *schema, const char *name);

#endif
