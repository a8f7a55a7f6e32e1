/* Sums over ranks on CPUs, which are the peers of their back ends.
 *
 * Every rank adds the parts in the order of the ranks, so all get the same bits, whatever else is
 * in the batch. In prefill they travel as BF16, except in exact mode. */
#ifndef RQ_RANKS_SUMS_H
#define RQ_RANKS_SUMS_H

#include "backend/backend.h"
#include "ranks/carrier.h"

/* Opens the module that was installed with `program`. It stays open. */
rq_status rq_carrier_find(const rq_carrier **out, const char *program, rq_error *err);

typedef struct {
    const rq_carrier *carrier;
    int rank, count;
    int width, max_rows;
    bool exact;
    /* Hears of the first exchange that fails. If it returns, later sums do nothing. */
    void (*lost)(void *user, int peer, const char *reason);
    void *user;
} rq_sums_options;

/* What one rank has exchanged in one kind of step. */
typedef struct {
    uint64_t passes, tokens;
    uint64_t exchanges, bytes_sent;
} rq_sum_counts;

typedef struct rq_sums rq_sums;

rq_status rq_sums_open(rq_sums **out, const rq_sums_options *options, rq_error *err);
void rq_sums_close(rq_sums *sums);
rq_peers *rq_sums_peers(rq_sums *sums);

/* As in rq_carrier. A failure to connect goes to `lost`. */
rq_status rq_sums_listen(rq_sums *sums, rq_endpoint *own, const char *address, rq_error *err);
void rq_sums_connect(rq_sums *sums, const rq_endpoint *theirs);
/* Any thread may call, once rq_sums_listen() has returned. */
void rq_sums_abort(rq_sums *sums);

/* The seconds that a sum takes: of a decoded token, and for each token of a prompt. */
typedef struct {
    double decode, prefill;
} rq_sum_times;

/* Every rank must call it. It is left out of the counts. */
rq_sum_times rq_sums_time(rq_sums *sums);
/* The next sum is the first of a pass. */
void rq_sums_count_pass(rq_sums *sums);
rq_sum_counts rq_sums_counts(const rq_sums *sums, bool prefill);

#endif
