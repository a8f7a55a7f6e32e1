/* Making a reply keep to a format, call a tool, or stop reasoning, by barring other tokens. */
#ifndef RQ_TEXT_CHAT_ENFORCER_H
#define RQ_TEXT_CHAT_ENFORCER_H

#include "text/chat/chat.h"
#include "text/grammar/lexicon.h"
#include "text/guide.h"

typedef struct rq_enforcer rq_enforcer;

enum { RQ_NO_BUDGET = -1 };

/* What is enforced beside the chat's format and its strict and barred tools. */
typedef struct {
    bool must_call;
    const rq_tool *only_tool; /* with `must_call`: one call, of this one of the chat's tools */
    int reasoning_budget;     /* tokens before the reasoning is closed, or RQ_NO_BUDGET */
    /* In place of the chat's format, the content is one of these texts, or else matches this
     * pattern from end to end. The model is shown neither. */
    const rq_string *answers;
    size_t answer_count;
    rq_string pattern;
} rq_demands;

/* Whether the content may not be just any text. */
bool rq_restricts_content(const rq_chat *chat, rq_demands demands);

/* For the reply to `prompt`, which encodes `chat`; it borrows neither. A format or a strict tool
 * that cannot be enforced is refused, naming the keyword. A call that is due at once has its
 * opening appended to the prompt: those tokens are the start of the reply. */
rq_status rq_enforcer_open(rq_enforcer **out, const rq_lexicon *lexicon, const rq_chat *chat,
                           rq_demands demands, rq_prompt *prompt, rq_error *err);
/* For one more reply to the same prompt. It shares the grammar of `first`, which must outlive it,
 * and may be in use meanwhile. */
rq_status rq_enforcer_open_another(rq_enforcer **out, const rq_enforcer *first, rq_error *err);
void rq_enforcer_close(rq_enforcer *enforcer);

/* Restricts nothing if nothing is demanded. */
rq_guide rq_enforcer_guide(rq_enforcer *enforcer);
/* True if the reply could not be completed, and was ended early. That takes a contrived schema,
 * such as one that needs more distinct items than there are. */
bool rq_enforcer_is_stuck(const rq_enforcer *enforcer);

#endif
