/* The parts that a reply is sorted into, and how it stands. */
#ifndef RQ_TEXT_CHAT_PARTS_H
#define RQ_TEXT_CHAT_PARTS_H

#include "base/common.h"

typedef enum {
    RQ_PART_REASONING,
    RQ_PART_CONTENT,
    RQ_PART_CALL,      /* a call begins; the text is the tool's whole name */
    RQ_PART_ARGUMENTS, /* more of its arguments, which add up to a JSON object if the call ends */
    RQ_PART_CALL_END,  /* no text. A call that is cut off never gets this, nor its closing brace */
} rq_part;

/* `text` is valid UTF-8, whatever the model wrote, and lasts until the sink returns. */
typedef void (*rq_reply_sink)(void *user, rq_part part, const char *text, size_t size);

typedef enum {
    RQ_REPLY_OPEN,  /* it can go on. Once finished: it was cut off, even if by EOS inside a call */
    RQ_REPLY_ENDED, /* by EOS */
    RQ_REPLY_CALLS, /* it ended with whole tool calls */
    RQ_REPLY_STOP_STRING,
} rq_reply_state;

#endif
