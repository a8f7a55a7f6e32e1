/* JSON as the model reads and writes it. */
#ifndef RQ_TEXT_JSON_TEXT_H
#define RQ_TEXT_JSON_TEXT_H

#include "base/buffer.h"
#include "text/span.h"

struct json_object;

#define RQ_JSON_SPACE " \t\n\r"

static inline bool rq_json_is_space(char byte)
{
    return byte && strchr(RQ_JSON_SPACE, byte);
}

/* Without the white space at its ends. */
rq_string rq_json_trimmed(rq_string text);

/* The bytes of a string, NULs included; empty for any other value. */
rq_string rq_json_bytes(struct json_object *value);

/* Appends what Python's json.dumps(value, ensure_ascii=False) gives: the form that the model was
 * trained on. json-c's own writer spaces, escapes and rounds differently. */
void rq_json_dump(rq_buffer *out, struct json_object *value);
/* Appends `text` as it stands between the quotes of a string in that form. */
void rq_json_escape(rq_buffer *out, rq_string text);
/* The same, with the quotes. */
void rq_json_quote(rq_buffer *out, rq_string text);

/* The letter that follows a backslash to stand for `byte`; 0 if there is none. */
char rq_json_escape_letter(uint8_t byte);

/* digits * 10^exponent */
typedef struct {
    unsigned long long digits;
    int exponent;
} rq_decimal;

/* The fewest digits that read back as `value`, which is finite and not negative. */
rq_decimal rq_shortest_decimal(double value);

/* Whether every JSON parser will take `text`, which is UTF-8. json-c's takes more: NaN, 01, 'a'. */
bool rq_json_is_strict(rq_string text, int max_depth);

#endif
