/* Reading a request to OpenAI's /v1/chat/completions, whose messages and tools Ollama's has too. */
#ifndef RQ_SERVER_API_CHAT_INPUT_H
#define RQ_SERVER_API_CHAT_INPUT_H

#include "server/api/request.h"

void chat_read_request(api_request *r);

/* The "tools" of a request or a message. */
void chat_read_tools(api_request *r, json_object *holder);
void chat_read_message(api_request *r, json_object *message);

#endif
