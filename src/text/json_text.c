#include "text/json_text.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"

rq_string rq_json_trimmed(rq_string text)
{
    while (text.size && rq_json_is_space(*text.data))
        text = rq_string_after(text, 1);
    while (text.size && rq_json_is_space(text.data[text.size - 1]))
        text.size--;
    return text;
}

char rq_json_escape_letter(uint8_t byte)
{
    static const char LETTERS[UINT8_MAX + 1] = {
        ['"'] = '"',  ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f',
        ['\n'] = 'n', ['\r'] = 'r',  ['\t'] = 't'};
    return LETTERS[byte];
}

void rq_json_escape(rq_buffer *out, rq_string text)
{
    size_t copied = 0;
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        rq_buffer_append(out, text.data + copied, i - copied);
        if (rq_json_escape_letter(byte))
            rq_buffer_append(out, (char[]){'\\', rq_json_escape_letter(byte)}, 2);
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

enum { NUMBER_SIZE = 40 };

/* Neither this nor its caller depends on the locale's decimal point. */
static bool reads_back(rq_decimal candidate, double value)
{
    char text[NUMBER_SIZE];
    snprintf(text, sizeof text, "%llue%d", candidate.digits, candidate.exponent);
    return strtod(text, NULL) == value;
}

rq_decimal rq_shortest_decimal(double value)
{
    for (int places = 0;; places++) {
        char text[NUMBER_SIZE];
        snprintf(text, sizeof text, "%.*e", places, value);
        rq_decimal nearest = {0};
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
    const rq_decimal shortest = rq_shortest_decimal(fabs(value));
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
    size_t digit_count;
    const char *digits = rq_json_big_integer(&digit_count, value);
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
        if (digits)
            rq_buffer_append(out, digits, digit_count);
        else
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

/* One of JSON's punctuation marks, after any white space. */
static bool take_mark(rq_string *rest, const char *mark)
{
    take_run_of(rest, RQ_JSON_SPACE);
    return rq_string_take(rest, mark);
}

static bool take_number(rq_string *rest)
{
    static const char DIGITS[] = "0123456789";
    rq_string_take(rest, "-");
    if (!rq_string_take(rest, "0") && !take_run_of(rest, DIGITS))
        return false;
    if (rq_string_take(rest, ".") && !take_run_of(rest, DIGITS))
        return false;
    if (!take_one_of(rest, "eE"))
        return true;
    take_one_of(rest, "+-");
    return take_run_of(rest, DIGITS);
}

/* What follows a string's opening quote. */
static bool take_string_rest(rq_string *rest)
{
    while (!rq_string_take(rest, "\"")) {
        if (rq_string_take(rest, "\\u")) {
            for (int i = 0; i < 4; i++)
                if (!take_one_of(rest, "0123456789abcdefABCDEF"))
                    return false;
        } else if (rq_string_take(rest, "\\")) {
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
    const bool object = rq_string_take(rest, "{");
    if (!object && !rq_string_take(rest, "["))
        return rq_string_take(rest, "true") || rq_string_take(rest, "false") ||
               rq_string_take(rest, "null") || take_number(rest);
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

bool rq_json_is_strict(rq_string text, int max_depth)
{
    const bool value = take_value(&text, max_depth);
    take_run_of(&text, RQ_JSON_SPACE);
    return value && !text.size;
}
