/* Reading what a reply's content must be: JSON, one of a list, or a match of a pattern. */
#ifndef RQ_SERVER_API_FORMAT_H
#define RQ_SERVER_API_FORMAT_H

#include "server/api/request.h"

/* Takes the fields of OpenAI, Anthropic, vLLM, SGLang and llama.cpp. A request may have one. */
void api_read_format(api_request *r);
/* JSON that fits `schema`; or with NULL, any object. `key` is the field that asks for it. */
void api_demand_json(api_request *r, json_object *schema, const char *key);

#endif
