/* What a prompt is made of, as hashes: enough to name the part in which two prompts differ. */
#ifndef RQ_SERVER_LOG_OUTLINE_H
#define RQ_SERVER_LOG_OUTLINE_H

#include "text/chat/chat.h"

typedef struct {
    uint64_t hash;
    size_t size; /* of what was hashed */
} server_digest;

/* Zero it for a raw prompt, which has no parts. */
typedef struct {
    bool is_chat, thinking;
    size_t preamble; /* as in rq_prompt */
    server_digest effort, system, format;
    rq_buffer tools; /* a server_digest each */
    rq_buffer turns; /* the messages after the system text */
} server_outline;

void server_outline_make(server_outline *out, const rq_chat *chat, const rq_prompt *prompt);
void server_outline_free(server_outline *outline);

/* The bytes of the parts that both have in the same place, whatever differs before them. */
size_t server_outline_shared(const server_outline *a, const server_outline *b);

typedef struct {
    /* "thinking", "effort", "system", "tools", "format" or "message"; NULL if it has no name. */
    const char *part;
    size_t message;  /* as in rq_message's `place`, or 0 */
    char words[128]; /* "the tool calls of message 7 (assistant)" */
    char tool[64];   /* the first that is new or changed, or empty. The client's text */
} server_difference;

/* `now` is the outline of `chat`, whose first `common` tokens are also those of `then`. */
server_difference server_outline_compare(const server_outline *now, const server_outline *then,
                                         const rq_chat *chat, const int32_t *tokens, size_t common,
                                         const rq_tokenizer *tokenizer);

#endif
