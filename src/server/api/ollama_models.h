/* Ollama's routes that describe the model and the server. Each is an api_route's `answer`. */
#ifndef RQ_SERVER_API_OLLAMA_MODELS_H
#define RQ_SERVER_API_OLLAMA_MODELS_H

#include "server/service.h"

typedef void ollama_route(rq_buffer *out, api_problem *problem, const api_service *service,
                          json_object *body);

ollama_route ollama_list_models;
ollama_route ollama_list_running;
ollama_route ollama_show_model;
ollama_route ollama_tell_version;
/* For routes that clients try, and that have no meaning here. */
ollama_route ollama_refuse;

#endif
