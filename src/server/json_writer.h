/* Writing JSON from a template that looks like the result. */
#ifndef RQ_SERVER_JSON_WRITER_H
#define RQ_SERVER_JSON_WRITER_H

#include <stdarg.h>
#include <time.h>

#include "text/span.h"

/* Appends `template`, with " for each ', and with a value for each of these:
 *   %d  int                 %s  const char *, as a string; NULL is null
 *   %u  uint64_t            %S  rq_string, as a string
 *   %b  bool                %j  json_object *
 *   %f  double, to float's precision; what is not finite is 0
 *   %r  const char *, as it is
 * Strings come out as valid UTF-8, whatever went in. */
void api_write(rq_buffer *out, const char *template, ...);
void api_write_list(rq_buffer *out, const char *template, va_list values);

/* A comma, unless an array or an object has just been opened. */
void api_write_comma(rq_buffer *out);

typedef struct {
    char text[sizeof "2000-01-01T00:00:00Z"];
} api_date_text;

/* As RFC 3339 has it. */
api_date_text api_date(time_t moment);

#endif
