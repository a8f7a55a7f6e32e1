/* Reading a request to OpenAI's /v1/responses. */
#ifndef RQ_SERVER_API_RESPONSES_INPUT_H
#define RQ_SERVER_API_RESPONSES_INPUT_H

#include "server/api/request.h"

/* Also gives the body's tools the members that OpenAI's schema requires of their echo. */
void responses_read_request(api_request *r);

#endif
