/* Reading a JSON Schema: what its keywords say, apart from any grammar. */
#ifndef RQ_TEXT_GRAMMAR_KEYWORDS_H
#define RQ_TEXT_GRAMMAR_KEYWORDS_H

#include "base/json.h"
#include "text/grammar/numbers.h"

/* A set of types. An integer is a number too. */
enum {
    RQ_SCHEMA_NULL = 1 << 0,
    RQ_SCHEMA_BOOLEAN = 1 << 1,
    RQ_SCHEMA_INTEGER = 1 << 2,
    RQ_SCHEMA_FRACTION = 1 << 3,
    RQ_SCHEMA_STRING = 1 << 4,
    RQ_SCHEMA_ARRAY = 1 << 5,
    RQ_SCHEMA_OBJECT = 1 << 6,
    RQ_SCHEMA_ANY = (1 << 7) - 1,
};

/* Refuses, by name, a keyword of this one object that is malformed or that cannot be enforced. The
 * functions below take any value, and read what is malformed as absent. */
rq_status rq_schema_check(json_object *schema, rq_error *err);
/* The error for a keyword that cannot be enforced `when` something holds, which may be "". */
rq_status rq_schema_refuse(const char *keyword, const char *when, rq_error *err);

/* The first keyword that restricts values and is not among `ignored`, a list of names with a space
 * before and after each; NULL if there is none. */
const char *rq_schema_restriction(json_object *schema, const char *ignored);

unsigned rq_schema_types(json_object *schema);
unsigned rq_schema_type_of(json_object *value);
rq_limits rq_schema_limits(json_object *schema, const char *min_keyword, const char *max_keyword);
rq_interval rq_schema_interval(json_object *schema, bool integer);
/* The regular expression of `pattern`, or else of `format`; NULL data if there is neither. */
rq_string rq_schema_pattern(json_object *schema);

/* How many values `const` or `enum` lists, and one of them. -1 if there is neither keyword. */
ptrdiff_t rq_schema_constants(json_object *schema);
json_object *rq_schema_constant(json_object *schema, size_t index);

/* What a `$ref` points to, within `root`. */
rq_status rq_schema_resolve(json_object **out, json_object *root, const char *reference,
                            rq_error *err);
/* A new schema that asks what `part` asks, and what `whole` asks apart from the keyword `except`.
 */
rq_status rq_schema_merge(json_object **out, json_object *whole, const char *except,
                          json_object *part, rq_error *err);

/* The schemas and comparisons that one request may cost. */
enum { RQ_SCHEMA_MAX_WORK = 1 << 17 };

/* True if it is plain that nothing which fits `a` fits `b`. Adds what that cost to *work. */
bool rq_schema_disjoint(json_object *a, json_object *b, json_object *root, size_t *work);

#endif
