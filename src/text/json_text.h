/* JSON as the model reads and writes it. */
#ifndef RQ_TEXT_JSON_TEXT_H
#define RQ_TEXT_JSON_TEXT_H

#include "base/buffer.h"
#include "text/span.h"

struct json_object;

/* How deep a value in a tool call may nest. */
enum { RQ_JSON_VALUE_DEPTH = 64 };

#define RQ_JSON_SPACE " \t\n\r"

/* The bytes of a string, NULs included; empty for any other value. */
rq_string rq_json_bytes(struct json_object *value);

/* Appends what Python's json.dumps(value, ensure_ascii=False) gives: the form that the model was
 * trained on. json-c's own writer spaces, escapes and rounds differently. */
void rq_json_dump(rq_buffer *out, struct json_object *value);
/* Appends `text` as it stands between the quotes of a string in that form. */
void rq_json_escape(rq_buffer *out, rq_string text);
/* The same, with the quotes. */
void rq_json_quote(rq_buffer *out, rq_string text);

/* Whether every JSON parser will take `text`, which is UTF-8. json-c's takes more: NaN, 01, 'a'. */
bool rq_json_is_strict(rq_string text);

#endif
