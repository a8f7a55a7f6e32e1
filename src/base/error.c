#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

void rq_error_set(rq_error *err, rq_status status, const char *format, ...)
{
    if (!err)
        return;
    va_list args;
    va_start(args, format);
    err->status = status;
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

void rq_notify(rq_notices notices, const char *format, ...)
{
    if (!notices.tell)
        return;
    char message[2 * sizeof(rq_error)];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    notices.tell(notices.user, message);
}
