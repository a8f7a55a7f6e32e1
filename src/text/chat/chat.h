/* A conversation laid out as the prompt that the model was trained on. */
#ifndef RQ_TEXT_CHAT_CHAT_H
#define RQ_TEXT_CHAT_CHAT_H

#include "text/chat/effort.h"
#include "text/tokenizer/tokenizer.h"

typedef enum {
    RQ_ROLE_SYSTEM,
    RQ_ROLE_USER,
    RQ_ROLE_ASSISTANT,
    RQ_ROLE_TOOL,
    RQ_ROLE_REMINDER, /* the date, place and language, as DeepSeek's own app gives them */
} rq_role;

typedef struct {
    rq_string id, name;
    rq_string arguments; /* a JSON object; anything else is shown as one string */
} rq_call;

/* Zero what a role does not use. */
typedef struct {
    rq_role role;
    rq_string content;
    rq_string reasoning;  /* assistant */
    const rq_call *calls; /* assistant */
    size_t call_count;
    rq_string call_id;           /* tool: the call that it answers */
    const rq_string *references; /* tool: the names of deferred tools that it brings in */
    size_t reference_count;
    size_t place; /* in the client's own list, from 1, or 0. The prompt does not depend on it */
} rq_message;

#define RQ_FREE_TEXT "input"

typedef struct {
    rq_string name;
    struct json_object *function;   /* the whole description, shown to the model as it is */
    struct json_object *parameters; /* the schema of the arguments, or NULL */
    bool strict;                    /* the arguments must fit `parameters` */
    bool free_text;                 /* it takes one text, which is passed on as RQ_FREE_TEXT */
    bool barred;                    /* shown to the model, but not to be called in this reply */
    bool deferred; /* shown after the first result that refers to it, if the format can do that */
} rq_tool;

typedef enum { RQ_FORMAT_TEXT, RQ_FORMAT_JSON_OBJECT, RQ_FORMAT_JSON_SCHEMA } rq_format;

/* Everything is borrowed. Zero all but `revision` for a plain chat without thinking. */
typedef struct {
    const rq_chat_format *revision;
    const rq_message *messages;
    size_t message_count;
    const rq_tool *tools;
    size_t tool_count;
    rq_format format;
    struct json_object *schema; /* for RQ_FORMAT_JSON_SCHEMA */
    bool thinking;
    int effort;
    bool continues; /* the last message, an assistant's, is unfinished: the model carries it on */
} rq_chat;

typedef struct {
    rq_tokens tokens;
    size_t preamble;   /* how many tokens come before the first turn: system text, tools, format */
    bool in_reasoning; /* the reply starts inside its reasoning */
} rq_prompt;

/* Only the format's own markers become control tokens: the same spelling in a message is text.
 * Decoding the tokens gives the prompt's text. The caller frees `out->tokens`, on success only. */
rq_status rq_chat_encode(rq_prompt *out, const rq_tokenizer *tokenizer, const rq_chat *chat,
                         rq_error *err);

#endif
