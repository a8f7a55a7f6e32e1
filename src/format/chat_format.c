#include "format/chat_format.h"

#include <string.h>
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
    .namespace_separator = "__",
};

const rq_chat_format RQ_CHAT_0731 = {
    .name = "0731",
    .high_effort = RQ_EFFORT_ABSOLUTE,
    .max_effort = RQ_EFFORT_BEYOND,
    .json_object = RQ_FORMAT_OBJECT_TEXT,
    TAGS("tool_calls", "invoke", "parameter"),
    .namespace_separator = "__",
};

static const char *const GROUNDING[] = {"<｜ref｜>",     "<｜/ref｜>",     "<｜box｜>",
                                        "<｜/box｜>",    "<｜point｜>",    "<｜/point｜>",
                                        "<｜polygon｜>", "<｜/polygon｜>", NULL};

/* As the encoder of the release 1017 has it. It serves every V4.1 checkpoint. */
const rq_chat_format RQ_CHAT_V41 = {
    .name = "v4.1",
    .system = RQ_SYSTEM,
    .numbers_effort = true,
    .keeps_turns_reasoning = true,
    .json_object = RQ_FORMAT_SCHEMA_HEAD "{\"type\": \"json_object\"}",
    .grounding = GROUNDING,
    TAGS(" calls", " invoke", " parameter"),
    .namespace_separator = "::",
    .describes_namespace_in_each_tool = true,
    .defers_tools = true,
    .unwraps_arguments = true,
    .drops_stray_parameters = true,
};

bool rq_chat_format_is_grounding(const rq_chat_format *format, rq_string marker)
{
    for (const char *const *known = format->grounding; known && *known; known++)
        if (strlen(*known) == marker.size && !memcmp(*known, marker.data, marker.size))
            return true;
    return false;
}

rq_status rq_chat_format_find(const rq_chat_format **out, const char *name, rq_error *err)
{
    static const rq_chat_format *const FORMATS[] = {&RQ_CHAT_PREVIEW, &RQ_CHAT_0731, &RQ_CHAT_V41,
                                                    NULL};
    for (const rq_chat_format *const *format = FORMATS; *format; format++) {
        if (!strcasecmp(name, (*format)->name)) {
            *out = *format;
            return RQ_OK;
        }
    }
    return rq_fail(err, RQ_ERR_ARGUMENT,
                   "unknown chat revision \"%.40s\": use preview, 0731 or v4.1", name);
}
