/* One reply of those that a request asks for: its job in the engine, and what the job has said. */
#ifndef RQ_SERVER_CHOICE_H
#define RQ_SERVER_CHOICE_H

#include "server/api/prepared_request.h"

/* The engine's thread parses tokens, since only that shows when to stop, and leaves the results in
 * a mailbox. The connection's thread does the rest, so a slow client holds up nobody else. */
typedef struct api_choice api_choice;

typedef struct {
    api_ending ending;
    rq_usage usage;
    rq_reply_summary summary;
    api_problem problem;
} api_outcome;

/* Queues the order's choice number `index`, which the caller has counted in the service's `jobs`;
 * it is taken off when it ends. `wake_fd` is raised when there is something to read, and `tracker`
 * hears every event. Returns NULL if the request's `problem` says why not. */
api_choice *api_choice_open(api_service *service, api_order *order, size_t index, int wake_fd,
                            server_tracker *tracker);
/* Moves what has come so far into `answer`. Returns whether that was all. */
bool api_choice_read(api_choice *choice, api_answer *answer);
/* Asks the job to end, and does not wait. */
void api_choice_cancel(api_choice *choice);
/* Ends the job if it is still running, and frees the choice. */
api_outcome api_choice_close(api_choice *choice);

#endif
