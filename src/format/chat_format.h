/* What tells one revision of the chat format from another. The loader chooses a table, and the
 * prompt writer, the reply parser, the enforcer and the GGUF's chat template read it. */
#ifndef RQ_FORMAT_CHAT_FORMAT_H
#define RQ_FORMAT_CHAT_FORMAT_H

#include "base/error.h"

typedef struct {
    const char *name; /* as --chat-revision and a GGUF have it */

    /* What asks for more reasoning, at the front of the prompt. */
    const char *high_effort, *max_effort;
    const char *tools_head;  /* explains the markup of calls, before the tools' schemas */
    const char *json_object; /* asks for any JSON object */
    /* What follows RQ_DSML in the tags of that markup. */
    const char *calls_tag, *invoke_tag, *parameter_tag;
} rq_chat_format;

extern const rq_chat_format RQ_CHAT_PREVIEW, RQ_CHAT_0731;

#define RQ_CHAT_FORMAT_NAMES "preview|0731"

/* By name, in any letter case. On failure *out is left alone. */
rq_status rq_chat_format_find(const rq_chat_format **out, const char *name, rq_error *err);

#endif
