/* A server's shared state with no engine behind it, for tests. */
#ifndef RQ_TESTS_SERVICE_H
#define RQ_TESTS_SERVICE_H

#include "support/text.h"

#include "server/api/prepared_request.h"

/* Thinking is off by default. */
void open_service(api_service *out, const rq_tokenizer *tokenizer);
void close_service(api_service *service);

/* For an exchange, which must be closed before the next call. It has no log. */
server_tracker *next_tracker(void);

#endif
