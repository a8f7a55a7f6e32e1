/* What tells one revision of the chat format from another. The loader chooses a table, and the
 * prompt writer, the reply parser, the enforcer and the GGUF's chat template read it. */
#ifndef RQ_FORMAT_CHAT_FORMAT_H
#define RQ_FORMAT_CHAT_FORMAT_H

#include "base/error.h"
#include "format/vocabulary.h"

typedef struct {
    const char *name; /* as --chat-revision and a GGUF have it */

    /* The marker that opens each system message. With NULL, the leading ones are one unmarked text,
     * and later ones join the user's turn. */
    const char *system;
    bool numbers_effort;                  /* the effort is always stated, as a number */
    const char *high_effort, *max_effort; /* or else in these words */
    bool keeps_turns_reasoning;   /* even without tools, that which follows the user's last words */
    const char *json_object;      /* asks for any JSON object */
    const char *const *grounding; /* NULL, or the markers that point into images, up to a NULL */

    const char *tools_head; /* explains the markup of calls, before the tools' schemas */
    /* What follows RQ_DSML in the tags of that markup. */
    const char *calls_tag, *invoke_tag, *parameter_tag;
    const char *namespace_separator;
    bool describes_namespace_in_each_tool; /* rather than once, in the first */
    bool defers_tools;                     /* a tool can be left out until a result refers to it */
    bool unwraps_arguments;      /* a past call's arguments may be JSON that was encoded twice */
    bool drops_stray_parameters; /* those that follow no invoke tag are no call, not a cut one */
} rq_chat_format;

extern const rq_chat_format RQ_CHAT_PREVIEW, RQ_CHAT_0731, RQ_CHAT_V41;

#define RQ_CHAT_FORMAT_NAMES "preview|0731|v4.1"

/* By name, in any letter case. On failure *out is left alone. */
rq_status rq_chat_format_find(const rq_chat_format **out, const char *name, rq_error *err);
/* Whether `marker` spells one that the model writes as part of its text. */
bool rq_chat_format_is_grounding(const rq_chat_format *format, rq_string marker);

#endif
