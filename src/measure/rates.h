/* How fast this machine reads a model's experts, from RAM and from disk. */
#ifndef RQ_MEASURE_RATES_H
#define RQ_MEASURE_RATES_H

#include "model/memory/pace.h"

/* Sets the CPU's rates: `host`, and `device` too if that is the CPU. It needs only the weights'
 * shapes, and takes about a second. */
rq_status rq_measure_host_rates(rq_rates *rates, const rq_plan *plan, const rq_network *network,
                                rq_error *err);
/* Reads experts as the tier on disk does, for about half a second. */
rq_status rq_measure_disk_rate(double *out, const rq_network *network, rq_error *err);

#endif
