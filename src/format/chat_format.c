#include "format/chat_format.h"

#include <strings.h>

#include "format/chat_literals.h"

#define TAGS(calls, invoke, parameter)                                                             \
    .calls_tag = (calls), .invoke_tag = (invoke), .parameter_tag = (parameter),                    \
    .tools_head = RQ_TOOLS_HEAD(calls, invoke, parameter)

const rq_chat_format RQ_CHAT_PREVIEW = {
    .name = "preview",
    .high_effort = "",
    .max_effort = RQ_EFFORT_ABSOLUTE,
    .json_object = RQ_FORMAT_OBJECT_TEXT,
    TAGS("tool_calls", "invoke", "parameter"),
};

const rq_chat_format RQ_CHAT_0731 = {
    .name = "0731",
    .high_effort = RQ_EFFORT_ABSOLUTE,
    .max_effort = RQ_EFFORT_BEYOND,
    .json_object = RQ_FORMAT_OBJECT_TEXT,
    TAGS("tool_calls", "invoke", "parameter"),
};

rq_status rq_chat_format_find(const rq_chat_format **out, const char *name, rq_error *err)
{
    static const rq_chat_format *const FORMATS[] = {&RQ_CHAT_PREVIEW, &RQ_CHAT_0731, NULL};
    for (const rq_chat_format *const *format = FORMATS; *format; format++) {
        if (!strcasecmp(name, (*format)->name)) {
            *out = *format;
            return RQ_OK;
        }
    }
    return rq_fail(err, RQ_ERR_ARGUMENT, "unknown chat revision \"%.40s\": use preview or 0731",
                   name);
}
