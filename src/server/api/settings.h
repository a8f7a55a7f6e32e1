/* Reading the fields that several protocols share, under any of the names that clients use. */
#ifndef RQ_SERVER_API_SETTINGS_H
#define RQ_SERVER_API_SETTINGS_H

#include "server/api/request.h"

enum { API_MAX_TOP_LOGPROBS = 20 };

/* The model's name, streaming, the output limit, stop strings, sampling and the cache's salt. */
void api_read_generation(api_request *r);
/* The switch, the effort and the budget. */
void api_read_thinking(api_request *r, api_family family);
/* JSON, with or without a schema. */
void api_read_format(api_request *r);
/* Refuses each of `keys`, a list that ends with NULL, unless it is absent or asks for nothing. */
void api_refuse_fields(api_request *r, const char *const *keys);

#endif
