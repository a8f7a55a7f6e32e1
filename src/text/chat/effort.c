#include "text/chat/effort.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "format/chat_literals.h"

rq_status rq_effort_parse(int *out, const char *text, rq_error *err)
{
    static const struct {
        const char *name;
        int effort;
    } WORDS[] = {{"minimal", RQ_EFFORT_LOW}, {"low", RQ_EFFORT_LOW},    {"medium", RQ_EFFORT_HIGH},
                 {"high", RQ_EFFORT_HIGH},   {"xhigh", RQ_EFFORT_HIGH}, {"max", RQ_EFFORT_MAX},
                 {"ultra", RQ_EFFORT_MAX}};
    long effort = text[strspn(text, "0123456789")] ? 0 : strtol(text, NULL, 10);
    for (size_t i = 0; i < RQ_COUNT(WORDS); i++)
        if (!strcasecmp(text, WORDS[i].name))
            effort = WORDS[i].effort;
    if (effort < 1 || effort > RQ_EFFORT_MAX)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "unknown reasoning effort \"%.40s\": use low, high or max, or 1 to %d", text,
                       RQ_EFFORT_MAX);
    *out = (int)effort;
    return RQ_OK;
}

void rq_effort_write(rq_buffer *out, const rq_chat_format *format, int effort)
{
    if (format->numbers_effort)
        rq_buffer_printf(out, RQ_EFFORT_OPEN "%d" RQ_EFFORT_CLOSE,
                         effort ? effort : RQ_EFFORT_HIGH);
    else if (effort > RQ_EFFORT_LOW)
        rq_buffer_puts(out, effort > RQ_EFFORT_HIGH ? format->max_effort : format->high_effort);
}
