/* Comparing the prompts that requests give. */
#ifndef RQ_TESTS_PROMPTS_H
#define RQ_TESTS_PROMPTS_H

#include "support/service.h"

#include "base/file.h"

#define RESULT(text) RQ_RESULT_OPEN text RQ_RESULT_CLOSE
#define THINK RQ_ASSISTANT RQ_THINK_OPEN
#define ANSWER RQ_ASSISTANT RQ_THINK_CLOSE

/* Fails the test if the request is refused. */
void read_order(api_order *order, const api_service *service, const api_protocol *protocol,
                json_object *body);
/* `body` has ' for ". */
void assert_prompt(const api_service *service, const api_protocol *protocol, const char *body,
                   const char *want);
/* `entry` is from a prompts.json, and `ids`, which may be NULL, from a prompt-ids.json. */
void assert_reference_prompt(const api_service *service, json_object *entry, const char *want,
                             json_object *ids);

/* One of DeepSeek's test inputs, as a chat request. */
json_object *vector_body(const char *path);
/* The text of a conversation that the assistant has ended. Takes over `body`. */
rq_buffer whole_transcript(const rq_tokenizer *tokenizer, const rq_chat_format *format,
                           json_object *body, bool thinking);
/* Of an outside fixture. */
rq_buffer outside_text(const char *name);
/* Removes what runs from `first` to `last`, which must be there. */
void remove_between(rq_buffer *text, const char *first, const char *last);

#endif
