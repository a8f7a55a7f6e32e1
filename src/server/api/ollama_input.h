/* Reading requests to Ollama's /api/chat and /api/generate. */
#ifndef RQ_SERVER_API_OLLAMA_INPUT_H
#define RQ_SERVER_API_OLLAMA_INPUT_H

#include "server/api/request.h"

void ollama_read_chat(api_request *r);
void ollama_read_generate(api_request *r);

#endif
