#include "server/json_writer.h"

#include <inttypes.h>
#include <math.h>

#include "base/utf8.h"
#include "text/json_text.h"

static void write_string(rq_buffer *out, rq_string text)
{
    rq_buffer repaired = {0};
    if (rq_utf8_valid(text.data, text.size) < text.size) {
        rq_utf8_repair(&repaired, text.data, text.size, false);
        text = rq_string_in(&repaired);
    }
    rq_json_quote(out, text);
    rq_buffer_free(&repaired);
}

void api_write_list(rq_buffer *out, const char *template, va_list values)
{
    for (const char *at = template; *at; at++) {
        if (*at != '%') {
            rq_buffer_append(out, *at == '\'' ? "\"" : at, 1);
            continue;
        }
        switch (*++at) {
        case 'd':
            rq_buffer_printf(out, "%d", va_arg(values, int));
            break;
        case 'u':
            rq_buffer_printf(out, "%" PRIu64, va_arg(values, uint64_t));
            break;
        case 'b':
            rq_buffer_puts(out, va_arg(values, int) ? "true" : "false");
            break;
        case 'f': {
            const double number = va_arg(values, double);
            rq_buffer_printf(out, "%.9g", isfinite(number) ? number : 0);
            break;
        }
        case 's': {
            const char *text = va_arg(values, const char *);
            if (text)
                write_string(out, rq_string_of(text));
            else
                rq_buffer_puts(out, "null");
            break;
        }
        case 'S':
            write_string(out, va_arg(values, rq_string));
            break;
        case 'j':
            rq_json_dump(out, va_arg(values, struct json_object *));
            break;
        default:
            rq_buffer_puts(out, va_arg(values, const char *));
        }
    }
}

void api_write(rq_buffer *out, const char *template, ...)
{
    va_list values;
    va_start(values, template);
    api_write_list(out, template, values);
    va_end(values);
}

void api_write_comma(rq_buffer *out)
{
    if (out->size && !strchr("[{", out->data[out->size - 1]))
        rq_buffer_puts(out, ",");
}

api_date_text api_date(time_t moment)
{
    api_date_text date = {""};
    strftime(date.text, sizeof date.text, "%FT%TZ", gmtime_r(&moment, &(struct tm){0}));
    return date;
}
