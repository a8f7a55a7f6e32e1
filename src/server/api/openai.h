/* What OpenAI's chat and completions protocols share: all that lies around a choice. */
#ifndef RQ_SERVER_API_OPENAI_H
#define RQ_SERVER_API_OPENAI_H

#include "server/api/answer.h"

/* What a protocol calls its replies. */
typedef struct {
    const char *id_prefix, *whole, *chunk;
} openai_names;

/* These go around the members of a choice, and write all the rest: a chunk if it is streamed, and
 * otherwise what the reply has before its first choice and after its last. */
void openai_open_choice(api_answer *a, const openai_names *names);
void openai_close_choice(api_answer *a, const openai_names *names);

void openai_fail(api_answer *a, const api_problem *problem);

#endif
