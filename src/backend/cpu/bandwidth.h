#ifndef RQ_BACKEND_CPU_BANDWIDTH_H
#define RQ_BACKEND_CPU_BANDWIDTH_H

#include "backend/cpu/multiply.h"

/* How fast the team reads memory that no cache holds, in bytes a second. */
rq_status rq_measure_bandwidth(double *out, rq_team *team, rq_error *err);

#endif
