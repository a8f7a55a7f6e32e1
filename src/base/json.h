/* Strict JSON parsing, and typed access to what json-c builds. */
#ifndef RQ_BASE_JSON_H
#define RQ_BASE_JSON_H

#include <json-c/json.h>

#include "base/common.h"
#include "base/error.h"

enum { RQ_JSON_MAX_DEPTH = 128 };

/* The memory that parsing `text` will take, roughly: a few bytes of JSON can cost hundreds. */
size_t rq_json_parsed_size(const char *text, size_t size);
/* Parses one whole value of valid UTF-8, which the caller releases with json_object_put. JSON's
 * null is NULL. A failure is RQ_ERR_FORMAT, and its message starts with `what`. */
rq_status rq_json_parse(json_object **out, const char *text, size_t size, const char *what,
                        rq_error *err);
/* Reads a text file that holds one JSON object. */
rq_status rq_json_read(json_object **out, const char *path, rq_error *err);
/* Writes `value` as a file, indented. */
rq_status rq_json_write(const char *path, json_object *value, rq_error *err);

/* Everything below borrows, and takes NULL or a value of any type for `object` and `value`. */

/* The member `key`; NULL if it is absent or null. */
json_object *rq_json_get(const json_object *object, const char *key);
/* The same, but NULL too if it has another type. */
json_object *rq_json_member(const json_object *object, const char *key, json_type type);
/* The member's text, or `fallback` unless it is a string. */
const char *rq_json_text(const json_object *object, const char *key, const char *fallback);
/* An array's length; 0 for anything else. */
size_t rq_json_length(const json_object *value);

/* An integer beyond 64 bits is held as a double. For one of those, its sign and digits as they were
 * written, *size bytes with no NUL after them; else NULL. */
const char *rq_json_big_integer(size_t *size, const json_object *value);

/* Each stores the value and returns true if it has that type. An integer may be written as 4.0,
 * and saturates; a number must be finite. */
bool rq_json_to_integer(int64_t *out, const json_object *value);
bool rq_json_to_number(double *out, const json_object *value);
bool rq_json_to_bool(bool *out, const json_object *value);

#endif
