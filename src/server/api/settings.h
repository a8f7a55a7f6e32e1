/* Reading the fields that several protocols share, under any of the names that clients use. */
#ifndef RQ_SERVER_API_SETTINGS_H
#define RQ_SERVER_API_SETTINGS_H

#include "server/api/request.h"

enum { API_MAX_TOP_LOGPROBS = 20 };

/* The model's name, streaming, the number of choices and the cache's salt; and from `options`,
 * which most protocols have in the body itself, the output limit, stop strings and sampling. */
void api_read_generation(api_request *r, json_object *options);
/* The switch, the effort and the budget. */
void api_read_thinking(api_request *r, api_family family);
/* The switch "logprobs", and the count "top_logprobs". */
void api_read_logprobs(api_request *r);
/* Refuses each of `keys`, a list that ends with NULL, unless it is absent or asks for nothing. */
void api_refuse_fields(api_request *r, json_object *holder, const char *const *keys);

#endif
