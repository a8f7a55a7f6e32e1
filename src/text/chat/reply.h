/* Sorting the tokens that a model writes, as they come, into reasoning, content and tool calls. */
#ifndef RQ_TEXT_CHAT_REPLY_H
#define RQ_TEXT_CHAT_REPLY_H

#include "text/chat/chat.h"
#include "text/chat/parts.h"

typedef struct rq_reply rq_reply;

/* What the pointers refer to must outlive the reply. */
typedef struct {
    const rq_chat_format *revision; /* NULL for raw text: all is content, markers spelled out */
    bool in_reasoning;              /* as rq_prompt says */
    const rq_tool *tools;
    size_t tool_count;
    const rq_string *stops; /* strings that end the content, and are left out of it */
    size_t stop_count;
    rq_reply_sink sink;
    void *user;
} rq_reply_options;

typedef struct {
    rq_reply_state state;
    size_t stop;          /* for RQ_REPLY_STOP_STRING, its place in `stops` */
    int reasoning_tokens; /* the closing marker included */
} rq_reply_summary;

rq_status rq_reply_open(rq_reply **out, const rq_tokenizer *tokenizer,
                        const rq_reply_options *options, rq_error *err);
void rq_reply_close(rq_reply *reply);

/* Takes the next token, EOS included, and passes on whatever has become certain. Returns false once
 * the reply is over: generation should stop, and further tokens are ignored. */
bool rq_reply_feed(rq_reply *reply, int32_t token);
/* Whether the next token will count as reasoning. */
bool rq_reply_in_reasoning(const rq_reply *reply);
/* Passes on what was held back. Call it once, after the last token. Fails if memory ran out. */
rq_status rq_reply_finish(rq_reply_summary *out, rq_reply *reply, rq_error *err);

#endif
