#include "text/json_text.h"

#include <ctype.h>
#include <float.h>
#include <json-c/json.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

void rq_json_escape(rq_buffer *out, rq_string text)
{
    static const char SHORT_FORMS[] = {['"'] = '"',  ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f',
                                       ['\n'] = 'n', ['\r'] = 'r',  ['\t'] = 't'};
    size_t copied = 0;
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        rq_buffer_append(out, text.data + copied, i - copied);
        if (SHORT_FORMS[byte])
            rq_buffer_append(out, (char[]){'\\', SHORT_FORMS[byte]}, 2);
        else
            rq_buffer_printf(out, "\\u%04x", byte);
        copied = i + 1;
    }
    const rq_string rest = rq_string_after(text, copied);
    rq_buffer_append(out, rest.data, rest.size);
}

void rq_json_quote(rq_buffer *out, rq_string text)
{
    rq_buffer_puts(out, "\"");
    rq_json_escape(out, text);
    rq_buffer_puts(out, "\"");
}

/* digits * 10^exponent */
typedef struct {
    unsigned long long digits;
    int exponent;
} decimal;

enum { NUMBER_SIZE = 40 };

/* Neither this nor its caller depends on the locale's decimal point. */
static bool reads_back(decimal candidate, double value)
{
    char text[NUMBER_SIZE];
    snprintf(text, sizeof text, "%llue%d", candidate.digits, candidate.exponent);
    return strtod(text, NULL) == value;
}

/* The fewest digits that read back as `value`, which is finite and not negative. */
static decimal shortest_decimal(double value)
{
    for (int places = 0;; places++) {
        char text[NUMBER_SIZE];
        snprintf(text, sizeof text, "%.*e", places, value);
        decimal nearest = {0};
        const char *at = text;
        for (; *at != 'e'; at++)
            if (isdigit((unsigned char)*at))
                nearest.digits = 10 * nearest.digits + (unsigned)(*at - '0');
        nearest.exponent = (int)strtol(at + 1, NULL, 10) - places;
        if (places + 1 == DBL_DECIMAL_DIG || reads_back(nearest, value))
            return nearest;
        /* Doubles lie twice as far apart above a power of two as below it, so there the next
         * decimal up may read back although the nearest does not. */
        nearest.digits++;
        if (reads_back(nearest, value))
            return nearest;
    }
}

static void dump_double(rq_buffer *out, double value)
{
    enum { LEAST_POSITIONAL = -4, MOST_POSITIONAL = 15 };
    static const char ZEROS[] = "000000000000000";
    if (!isfinite(value)) {
        rq_buffer_puts(out, isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity");
        return;
    }
    const decimal shortest = shortest_decimal(fabs(value));
    char digits[NUMBER_SIZE];
    const int count = snprintf(digits, sizeof digits, "%llu", shortest.digits);
    const int power = shortest.exponent + count - 1; /* of the first digit */
    rq_buffer_puts(out, signbit(value) ? "-" : "");
    if (power < LEAST_POSITIONAL || power > MOST_POSITIONAL)
        rq_buffer_printf(out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, power);
    else if (power < 0)
        rq_buffer_printf(out, "0.%.*s%s", -power - 1, ZEROS, digits);
    else if (shortest.exponent >= 0)
        rq_buffer_printf(out, "%s%.*s.0", digits, shortest.exponent, ZEROS);
    else
        rq_buffer_printf(out, "%.*s.%s", power + 1, digits, digits + power + 1);
}

static void dump_array(rq_buffer *out, json_object *array)
{
    rq_buffer_puts(out, "[");
    for (size_t i = 0; i < json_object_array_length(array); i++) {
        rq_buffer_puts(out, i ? ", " : "");
        rq_json_dump(out, json_object_array_get_idx(array, i));
    }
    rq_buffer_puts(out, "]");
}

static void dump_object(rq_buffer *out, json_object *object)
{
    const char *separator = "";
    rq_buffer_puts(out, "{");
    json_object_object_foreach(object, key, member)
    {
        rq_buffer_puts(out, separator);
        rq_json_quote(out, rq_string_of(key));
        rq_buffer_puts(out, ": ");
        rq_json_dump(out, member);
        separator = ", ";
    }
    rq_buffer_puts(out, "}");
}

rq_string rq_json_bytes(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (rq_string){"", 0};
    return (rq_string){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

void rq_json_dump(rq_buffer *out, json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_null:
        rq_buffer_puts(out, "null");
        break;
    case json_type_boolean:
        rq_buffer_puts(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
        if (json_object_get_int64(value) < 0)
            rq_buffer_printf(out, "%lld", (long long)json_object_get_int64(value));
        else
            rq_buffer_printf(out, "%llu", (unsigned long long)json_object_get_uint64(value));
        break;
    case json_type_double:
        dump_double(out, json_object_get_double(value));
        break;
    case json_type_string:
        rq_json_quote(out, rq_json_bytes(value));
        break;
    case json_type_array:
        dump_array(out, value);
        break;
    case json_type_object:
        dump_object(out, value);
        break;
    }
}

/* The checks below consume the start of `rest`, and say whether it was what they look for. */

static bool take_one_of(rq_string *rest, const char *choices)
{
    const bool found = rest->size && *rest->data && strchr(choices, *rest->data);
    *rest = rq_string_after(*rest, found);
    return found;
}

static bool take_run_of(rq_string *rest, const char *choices)
{
    const size_t before = rest->size;
    while (take_one_of(rest, choices)) {
    }
    return rest->size < before;
}

static bool take_word(rq_string *rest, const char *word)
{
    const bool found = rq_string_starts(*rest, rq_string_of(word));
    *rest = rq_string_after(*rest, found ? strlen(word) : 0);
    return found;
}

/* One of JSON's punctuation marks, after any white space. */
static bool take_mark(rq_string *rest, const char *mark)
{
    take_run_of(rest, RQ_JSON_SPACE);
    return take_word(rest, mark);
}

static bool take_number(rq_string *rest)
{
    static const char DIGITS[] = "0123456789";
    take_word(rest, "-");
    if (!take_word(rest, "0") && !take_run_of(rest, DIGITS))
        return false;
    if (take_word(rest, ".") && !take_run_of(rest, DIGITS))
        return false;
    if (!take_one_of(rest, "eE"))
        return true;
    take_one_of(rest, "+-");
    return take_run_of(rest, DIGITS);
}

/* What follows a string's opening quote. */
static bool take_string_rest(rq_string *rest)
{
    while (!take_word(rest, "\"")) {
        if (take_word(rest, "\\u")) {
            for (int i = 0; i < 4; i++)
                if (!take_one_of(rest, "0123456789abcdefABCDEF"))
                    return false;
        } else if (take_word(rest, "\\")) {
            if (!take_one_of(rest, "\"\\/bfnrt"))
                return false;
        } else if (rest->size && (uint8_t)*rest->data >= ' ') {
            *rest = rq_string_after(*rest, 1);
        } else {
            return false;
        }
    }
    return true;
}

static bool take_value(rq_string *rest, int depth_left)
{
    if (take_mark(rest, "\""))
        return take_string_rest(rest);
    const bool object = take_word(rest, "{");
    if (!object && !take_word(rest, "["))
        return take_word(rest, "true") || take_word(rest, "false") || take_word(rest, "null") ||
               take_number(rest);
    const char *close = object ? "}" : "]";
    if (!depth_left)
        return false;
    if (take_mark(rest, close))
        return true;
    do {
        if (object && !(take_mark(rest, "\"") && take_string_rest(rest) && take_mark(rest, ":")))
            return false;
        if (!take_value(rest, depth_left - 1))
            return false;
    } while (take_mark(rest, ","));
    return take_mark(rest, close);
}

bool rq_json_is_strict(rq_string text)
{
    const bool value = take_value(&text, RQ_JSON_VALUE_DEPTH);
    take_run_of(&text, RQ_JSON_SPACE);
    return value && !text.size;
}
