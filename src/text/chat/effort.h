/* How hard the model is asked to think. */
#ifndef RQ_TEXT_CHAT_EFFORT_H
#define RQ_TEXT_CHAT_EFFORT_H

#include "base/buffer.h"
#include "base/error.h"
#include "format/chat_format.h"

/* An effort is a number from 1 to RQ_EFFORT_MAX, on V4.1's scale. Zero is the format's default. */
enum { RQ_EFFORT_LOW = 50, RQ_EFFORT_HIGH = 75, RQ_EFFORT_MAX = 100 };

/* "low", "high", "max", another API's word for one of them, or such a number. */
rq_status rq_effort_parse(int *out, const char *text, rq_error *err);
/* Appends what asks for it. A format that has only words takes the next word up. */
void rq_effort_write(rq_buffer *out, const rq_chat_format *format, int effort);

#endif
