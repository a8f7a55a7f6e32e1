/* Getting mapped weights into memory, near the threads that will read them. All of this is advice
 * to the system: if it is refused, pages still come when they are touched. */
#ifndef RQ_BACKEND_CPU_WEIGHTS_H
#define RQ_BACKEND_CPU_WEIGHTS_H

#include "backend/cpu/multiply.h"

/* Reads the matrices in, and moves each node's slice of them to that node. If they take more than
 * `room` bytes it reads only those that every token needs whole, and returns false. */
bool rq_load_weights(rq_team *team, const rq_network *network, size_t room, rq_progress progress);

#endif
