/* The link between ranks on CPUs: sums over a carrier.
 *
 * Every rank adds the parts in the order of the ranks, so all get the same bits, whatever else is
 * in the batch. In prefill they travel as BF16, except in exact mode. */
#ifndef RQ_RANKS_SUMS_H
#define RQ_RANKS_SUMS_H

#include "ranks/link.h"

/* Opens the module that was installed with `program`. It stays open. */
rq_status rq_carrier_find(const rq_carrier **out, const char *program, rq_error *err);

typedef struct {
    const char *program;
    int rank, count;
    int width, max_rows;
    bool exact;
    rq_link_listener listener;
} rq_sums_options;

rq_status rq_sums_open(rq_link **out, const rq_sums_options *options, rq_error *err);

#endif
