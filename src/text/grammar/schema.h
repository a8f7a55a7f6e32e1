/* The grammar of the values that fit a JSON Schema. */
#ifndef RQ_TEXT_GRAMMAR_SCHEMA_H
#define RQ_TEXT_GRAMMAR_SCHEMA_H

#include "base/json.h"
#include "text/grammar/grammar.h"

/* How a value is written. */
typedef enum {
    RQ_FORM_JSON,
    RQ_FORM_OBJECT,     /* JSON, and only objects */
    RQ_FORM_ARGUMENTS,  /* an object, as the parameters of a tool call, each on its line */
    RQ_FORM_RAW_STRING, /* a string as a parameter has it, with no quotes or escapes */
    RQ_FORM_NO_STRING,  /* JSON, and anything but strings, as other parameters have it */
    RQ_FORM_KEY,        /* JSON, and only strings */
    RQ_FORM_COUNT
} rq_form;

/* Serves all the schemas of one grammar. Set `grammar` and `err`, and zero the rest. After a
 * failure, `status` keeps it and every rule is RQ_NEVER. */
typedef struct {
    rq_grammar *grammar;
    rq_error *err;
    rq_status status;

    json_object *root;
    json_object *referred; /* the rules of this root's `$ref`s, by form and reference */
    rq_place any_value[RQ_FORM_COUNT], any_character[2], space;
    size_t work;
    int depth;
} rq_schema_compiler;

/* A rule whose texts all fit `schema`; NULL is any value. It may allow less than the schema does:
 * properties come in the schema's order, and only listed ones if any are listed. */
rq_place rq_schema_compile(rq_schema_compiler *c, json_object *schema, rq_form form);

rq_status rq_schema_too_large(rq_error *err);

#endif
