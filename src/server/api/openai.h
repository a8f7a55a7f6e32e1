/* What OpenAI's chat and completions protocols share. */
#ifndef RQ_SERVER_API_OPENAI_H
#define RQ_SERVER_API_OPENAI_H

#include "server/api/answer.h"

/* The start of a response or a chunk, up to the inside of its list of choices. */
void openai_write_head(api_answer *a, const char *id_prefix, const char *object);
/* NULL while the choice goes on. */
const char *openai_finish_reason(const api_answer *a);
/* The members "usage" and "timings". */
void openai_write_usage(api_answer *a);
/* What follows a chunk's list of choices. */
void openai_end_chunk(api_answer *a);
/* What follows the last choice's last chunk. */
void openai_end_stream(api_answer *a, const char *id_prefix, const char *object);
void openai_fail(api_answer *a, const api_problem *problem);

#endif
