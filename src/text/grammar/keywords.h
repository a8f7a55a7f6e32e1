/* Reading one JSON Schema: what its own keywords say, apart from any grammar. */
#ifndef RQ_TEXT_GRAMMAR_KEYWORDS_H
#define RQ_TEXT_GRAMMAR_KEYWORDS_H

#include "base/json.h"
#include "text/grammar/numbers.h"

/* A set of types. */
enum {
    RQ_SCHEMA_NULL = 1 << 0,
    RQ_SCHEMA_BOOLEAN = 1 << 1,
    RQ_SCHEMA_INTEGER = 1 << 2,
    RQ_SCHEMA_FRACTION = 1 << 3,
    RQ_SCHEMA_STRING = 1 << 4,
    RQ_SCHEMA_ARRAY = 1 << 5,
    RQ_SCHEMA_OBJECT = 1 << 6,
    RQ_SCHEMA_NUMBER = RQ_SCHEMA_INTEGER | RQ_SCHEMA_FRACTION,
    RQ_SCHEMA_ANY = (1 << 7) - 1,
};

/* Refuses, by name, a keyword of this one schema that is malformed or that can never be enforced.
 * The functions below take any value, and read what is malformed as absent. */
rq_status rq_schema_check(json_object *schema, rq_error *err);
/* The error for a keyword that cannot be enforced `when` something holds, which may be "". */
rq_status rq_schema_refuse(const char *keyword, const char *when, rq_error *err);

bool rq_schema_is_false(json_object *schema);
bool rq_schema_has(json_object *schema, const char *keyword);
/* How many of its keywords restrict values. */
int rq_schema_restrictions(json_object *schema);
/* Whether it has a keyword that is only about values of these types. */
bool rq_schema_is_about(json_object *schema, unsigned types);

unsigned rq_schema_types(json_object *schema);
unsigned rq_schema_type_of(json_object *value);
bool rq_schema_same_value(json_object *a, json_object *b);

/* Each narrows a range to what keeps to `keyword`, or, if `broken`, to what does not. The keyword
 * is one such as "minItems" or "maxLength", or one of RQ_SCHEMA_BOUNDS. */
void rq_schema_narrow_limits(rq_limits *limits, json_object *schema, const char *keyword,
                             bool broken);
void rq_schema_narrow_interval(rq_interval *interval, json_object *schema, const char *keyword,
                               bool broken);
extern const char *const RQ_SCHEMA_BOUNDS[4];
extern const rq_interval RQ_ALL_NUMBERS;
rq_bound rq_schema_bound(json_object *number);

/* How many values `const`, or else `enum`, lists, and one of them. -1 if there is neither. */
ptrdiff_t rq_schema_constants(json_object *schema);
json_object *rq_schema_constant(json_object *schema, size_t index);

/* How many of an array's first items have schemas of their own, and the schema of any item. */
size_t rq_schema_leading_items(json_object *schema);
json_object *rq_schema_item(json_object *schema, size_t index);
/* The keywords whose members say what the presence of a property brings with it. */
extern const char *const RQ_SCHEMA_DEPENDENCIES[3];

/* What a `$ref` points to, within `root`. */
rq_status rq_schema_resolve(json_object **out, json_object *root, const char *reference,
                            rq_error *err);

/* Loops over the members of `object`, which may be any value. */
#define RQ_EACH_MEMBER(entry, object)                                                              \
    for (const struct lh_entry *(entry) = rq_schema_first_member(object); (entry);                 \
         (entry) = (entry)->next)
const struct lh_entry *rq_schema_first_member(json_object *object);

#endif
