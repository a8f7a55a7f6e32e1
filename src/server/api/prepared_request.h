/* A request made ready for the engine: read, checked, and turned into tokens. */
#ifndef RQ_SERVER_API_PREPARED_REQUEST_H
#define RQ_SERVER_API_PREPARED_REQUEST_H

#include "server/api/answer.h"
#include "server/service.h"

typedef struct {
    api_request request;
    rq_prompt *prompts; /* none if the request asks nothing */
    size_t prompt_count;
    rq_enforcer *enforcer; /* the first choice's */
    size_t forced;         /* tokens at the prompt's end that are the start of the reply */
} api_order;

/* Takes over `body`. Returns false if `request.problem` says why not; it is to be freed either way.
 * Prompts may be longer than the context. `caller` is as in api_request. */
bool api_order_read(api_order *out, const api_service *service, const api_protocol *protocol,
                    json_object *body, int caller);
/* Tells `answer` what it answers. */
void api_order_answer(api_answer *answer, const api_order *order, const api_service *service,
                      const api_protocol *protocol);
void api_order_free(api_order *order);

/* Appends the ids of `value`: a string in marked mode, or an array of ids. */
void api_read_tokens(rq_tokens *out, api_problem *problem, const rq_tokenizer *tokenizer,
                     json_object *value, const char *field);

#endif
