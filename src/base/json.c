#include "base/json.h"

#include <math.h>
#include <string.h>

#include "base/file.h"

static const size_t MAX_PARSED_BYTES = 1 << 30;

static rq_status fail_at(const char *text, size_t at, const char *what, const char *problem,
                         rq_error *err)
{
    size_t line = 1;
    size_t line_start = 0;
    for (size_t i = 0; i < at; i++) {
        if (text[i] == '\n') {
            line++;
            line_start = i + 1;
        }
    }
    return rq_fail(err, RQ_ERR_FORMAT, "%s is not valid JSON: %s at line %zu, column %zu", what,
                   problem, line, at - line_start + 1);
}

size_t rq_json_parsed_size(const char *text, size_t size)
{
    enum { OBJECT_BYTES = 800, ARRAY_BYTES = 400, VALUE_BYTES = 100 }; /* json-c's, with malloc's */
    size_t bytes = size;
    char quote = 0;
    for (size_t i = 0; i < size; i++) {
        const char byte = text[i];
        if (quote && byte == '\\')
            i++;
        else if (quote)
            quote = byte == quote ? 0 : quote;
        else if (byte == '"' || byte == '\'') /* json-c takes either around a key */
            quote = byte;
        else
            bytes += byte == '{'                  ? OBJECT_BYTES
                     : byte == '['                ? ARRAY_BYTES
                     : byte == ',' || byte == ':' ? VALUE_BYTES
                                                  : 0;
    }
    return bytes;
}

static rq_status parse(json_object **out, const char *text, size_t size, const char *what,
                       rq_error *err)
{
    json_tokener *tokener = json_tokener_new_ex(RQ_JSON_MAX_DEPTH);
    if (!tokener)
        return rq_fail_memory(err);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
    json_object *value = json_tokener_parse_ex(tokener, size ? text : "", (int)size);
    const size_t end = json_tokener_get_parse_end(tokener);
    if (json_tokener_get_error(tokener) == json_tokener_continue) /* a NUL ends the text */
        value = json_tokener_parse_ex(tokener, "", 1);
    const enum json_tokener_error error = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (error == json_tokener_success && end == size) {
        *out = value;
        return RQ_OK;
    }
    json_object_put(value);
    return fail_at(text, RQ_MIN(end, size), what,
                   error == json_tokener_success ? "unexpected character"
                                                 : json_tokener_error_desc(error),
                   err);
}

/* json-c saturates an integer beyond 64 bits, but keeps the spelling of a double. So such an
 * integer is given this exponent, which leaves its value as it is and marks it. */
#define BIG_INTEGER_MARK "E+000"

static bool is_big_integer(const char *number, size_t size)
{
    const char *limit = *number == '-' ? "-9223372036854775808" : "18446744073709551615";
    for (size_t i = 1; i < size; i++)
        if (number[i] < '0' || number[i] > '9')
            return false;
    return size != strlen(limit) ? size > strlen(limit) : memcmp(number, limit, size) > 0;
}

/* Copies `text`, which is JSON, with its big integers marked. Copies nothing if it has none. */
static void mark_big_integers(rq_buffer *out, const char *text, size_t size)
{
    size_t copied = 0;
    for (size_t at = 0, end; at < size; at = end) {
        end = at + 1;
        if (text[at] == '"' || text[at] == '\'') {
            while (end < size && text[end] != text[at])
                end += text[end] == '\\' ? 2 : 1;
            end++;
        } else if (text[at] == '-' || (text[at] >= '0' && text[at] <= '9')) {
            while (end < size && strchr("0123456789+-.eE", text[end]))
                end++;
            if (is_big_integer(text + at, end - at)) {
                rq_buffer_append(out, text + copied, end - copied);
                rq_buffer_puts(out, BIG_INTEGER_MARK);
                copied = end;
            }
        }
    }
    if (copied)
        rq_buffer_append(out, text + copied, size - copied);
}

const char *rq_json_big_integer(size_t *size, const json_object *value)
{
    const char *text = json_object_is_type(value, json_type_double)
                           ? json_object_get_userdata((json_object *)value)
                           : NULL;
    *size = text ? strspn(text, "-0123456789") : 0;
    return text && !strcmp(text + *size, BIG_INTEGER_MARK) && is_big_integer(text, *size) ? text
                                                                                          : NULL;
}

rq_status rq_json_parse(json_object **out, const char *text, size_t size, const char *what,
                        rq_error *err)
{
    *out = NULL;
    if (rq_json_parsed_size(text, size) > MAX_PARSED_BYTES)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s has too many JSON values: they would take over 1 GiB", what);
    /* First as it stands, so that an error gives the right column. */
    RQ_TRY(parse(out, text, size, what, err));
    rq_buffer marked = {0};
    mark_big_integers(&marked, text, size);
    rq_status status = RQ_OK;
    if (marked.size || marked.failed) {
        json_object_put(*out);
        *out = NULL;
        status =
            marked.failed ? rq_fail_memory(err) : parse(out, marked.data, marked.size, what, err);
    }
    rq_buffer_free(&marked);
    return status;
}

rq_status rq_json_read(json_object **out, const char *path, rq_error *err)
{
    *out = NULL;
    rq_buffer text;
    RQ_TRY(rq_file_read_text(&text, path, err));
    rq_error cause;
    const rq_status status = rq_json_parse(out, text.data, text.size, path, &cause);
    rq_buffer_free(&text);
    if (status != RQ_OK)
        return rq_fail(err, status, "%s; repair it or download it again", cause.message);
    if (json_object_is_type(*out, json_type_object))
        return RQ_OK;
    json_object_put(*out);
    *out = NULL;
    return rq_fail(err, RQ_ERR_FORMAT, "%s should hold a JSON object; download it again", path);
}

rq_status rq_json_write(const char *path, json_object *value, rq_error *err)
{
    const int style =
        JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    size_t size = 0;
    const char *text = value ? json_object_to_json_string_length(value, style, &size) : NULL;
    return text ? rq_file_write(path, text, size, err) : rq_fail_memory(err);
}

json_object *rq_json_get(const json_object *object, const char *key)
{
    return json_object_object_get(object, key);
}

json_object *rq_json_member(const json_object *object, const char *key, json_type type)
{
    json_object *member = rq_json_get(object, key);
    return json_object_is_type(member, type) ? member : NULL;
}

const char *rq_json_text(const json_object *object, const char *key, const char *fallback)
{
    json_object *member = rq_json_member(object, key, json_type_string);
    return member ? json_object_get_string(member) : fallback;
}

size_t rq_json_length(const json_object *value)
{
    return json_object_is_type(value, json_type_array) ? json_object_array_length(value) : 0;
}

bool rq_json_to_integer(int64_t *out, const json_object *value)
{
    double number = 0;
    if (!json_object_is_type(value, json_type_int) && !rq_json_big_integer(&(size_t){0}, value) &&
        !(rq_json_to_number(&number, value) && number == floor(number) && fabs(number) <= 0x1p53))
        return false;
    *out = json_object_get_int64(value);
    return true;
}

bool rq_json_to_number(double *out, const json_object *value)
{
    const json_type type = json_object_get_type(value);
    if ((type != json_type_int && type != json_type_double) ||
        !isfinite(json_object_get_double(value)))
        return false;
    *out = json_object_get_double(value);
    return true;
}

bool rq_json_to_bool(bool *out, const json_object *value)
{
    if (!json_object_is_type(value, json_type_boolean))
        return false;
    *out = json_object_get_boolean(value);
    return true;
}
