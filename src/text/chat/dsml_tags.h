/* Recognising the tags of DSML, the markup of tool calls, whole or damaged. */
#ifndef RQ_TEXT_CHAT_DSML_TAGS_H
#define RQ_TEXT_CHAT_DSML_TAGS_H

#include "format/chat_format.h"
#include "text/span.h"

/* Stands for the DSML control token in the stream. No UTF-8 text has this byte, so the same
 * spelling made of ordinary tokens is never taken for markup. */
#define RQ_MARK "\xFF"

/* A longer tag is not recognised. So a name of RQ_TAG_MAX_NAME characters, however wide, fits. */
enum { RQ_TAG_LIMIT = 512, RQ_TAG_MAX_NAME = 112 };

/* Bits, so that they form sets. */
typedef enum {
    RQ_TAG_CALLS = 1 << 0,
    RQ_TAG_CALLS_END = 1 << 1,
    RQ_TAG_INVOKE = 1 << 2,
    RQ_TAG_EMPTY_INVOKE = 1 << 3, /* it closes itself */
    RQ_TAG_INVOKE_END = 1 << 4,
    RQ_TAG_PARAMETER = 1 << 5,
    RQ_TAG_PARAMETER_END = 1 << 6,
    /* Anything else with the mark, as far as its first word. */
    RQ_TAG_BROKEN = 1 << 7,
    RQ_TAG_BROKEN_END = 1 << 8,
    /* What may be a tag that has lost its mark, and may be plain XML. */
    RQ_TAG_UNMARKED = 1 << 9,
    RQ_TAG_UNMARKED_END = 1 << 10,
} rq_tag_kind;

typedef struct {
    rq_tag_kind kind;
    rq_string text;
    rq_string name; /* the `name` attribute */
    rq_string word; /* the `string` attribute, or what a damaged tag calls itself */
} rq_tag;

typedef enum { RQ_NO_TAG, RQ_MAYBE_TAG, RQ_WHOLE_TAG } rq_tag_match;

/* Whether `text` starts with a tag of one of `kinds`, or may do once more of it has come. */
rq_tag_match rq_tag_read(rq_tag *out, rq_string text, unsigned kinds, const rq_chat_format *format);

#endif
