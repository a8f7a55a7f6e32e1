/* One request on its way through the engine, and its answer on the way back. */
#ifndef RQ_SERVER_EXCHANGE_H
#define RQ_SERVER_EXCHANGE_H

#include "server/api/prepared_request.h"

/* Used by one thread: the connection's. */
typedef struct api_exchange api_exchange;

/* Checks the request and queues it, without waiting for the engine. Takes over `body`. `caller` is
 * as in api_request, and `tracker` must outlive the exchange. Returns NULL if *problem says why
 * not. */
api_exchange *api_exchange_open(api_service *service, const api_protocol *protocol,
                                json_object *body, int caller, server_tracker *tracker,
                                api_problem *problem);
/* Cancels the jobs that are still running, and adds what they used to the answer's totals. */
void api_exchange_end_job(api_exchange *x);
/* Ends the jobs too. Accepts NULL. */
void api_exchange_close(api_exchange *x);

/* What has been written is in its `out`, for the caller to send and remove. */
api_answer *api_exchange_answer(api_exchange *x);

/* Waits until a stream has more in `out`, and returns true; or until the exchange is over, with all
 * of it written or with a problem. It is over at once if `socket` is reset.
 *
 * A client that has left looks like one that has only finished sending, until it is sent something.
 * So from then on an unstreamed request has beats too: true, for the caller to send some padding.
 */
bool api_exchange_wait(api_exchange *x, int socket);
const api_problem *api_exchange_problem(const api_exchange *x);

#endif
