/* The grammar of the values that fit a JSON Schema. */
#ifndef RQ_TEXT_GRAMMAR_SCHEMA_H
#define RQ_TEXT_GRAMMAR_SCHEMA_H

#include "text/grammar/terms.h"

/* How a value is written. */
typedef enum {
    RQ_FORM_JSON,
    RQ_FORM_OBJECT,     /* JSON, and only objects */
    RQ_FORM_ARGUMENTS,  /* an object, as the parameters of a tool call, each on its line */
    RQ_FORM_RAW_STRING, /* a string as a parameter has it, with no quotes or escapes */
    RQ_FORM_NO_STRING,  /* JSON, and anything but strings, as other parameters have it */
} rq_form;

/* A rule whose texts all fit `schema`; NULL is any value. It may allow less than the schema does:
 * properties come in the schema's order, and only listed ones unless it speaks of others. */
rq_place rq_schema_compile(rq_compiler *c, json_object *schema, rq_form form);
/* The same as far as that can be had: what is malformed, unenforceable or too large is let pass.
 * RQ_NEVER, with no failure, if nothing of it can be had. */
rq_place rq_schema_compile_leniently(rq_compiler *c, json_object *schema, rq_form form);

/* For the compiler's other parts. */

rq_place rq_schema_value(rq_compiler *c, const rq_terms *asked, rq_form form);
/* Nothing, one space, or a new line with its indent. */
rq_place rq_schema_space(rq_compiler *c, rq_place next);
rq_place rq_schema_comma(rq_compiler *c, rq_place next);

#endif
