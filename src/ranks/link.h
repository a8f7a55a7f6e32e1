/* One rank's link to all the others, which gives its back end its peers. sums.h has the kind for
 * CPUs, and nccl.h the kind for CUDA. */
#ifndef RQ_RANKS_LINK_H
#define RQ_RANKS_LINK_H

#include "backend/backend.h"
#include "ranks/carrier.h"

enum { RQ_UNKNOWN_RANK = -1 };

/* Hears, on any thread, that an exchange has failed. If it returns, later sums do nothing. */
typedef struct {
    void (*lost)(void *user, int peer, const char *reason); /* `peer` may be RQ_UNKNOWN_RANK */
    void *user;
} rq_link_listener;

/* What one rank has exchanged in one kind of step. A recorded step counts only once. */
typedef struct {
    uint64_t passes, tokens;
    uint64_t exchanges, bytes_sent;
} rq_sum_counts;

typedef struct rq_link rq_link;

/* As in rq_carrier, but a failure to connect goes to the listener. */
typedef struct {
    rq_status (*listen)(rq_link *link, rq_endpoint *own, const char *address, rq_error *err);
    void (*connect)(rq_link *link, const rq_endpoint *theirs);
    /* Any thread may call, once `listen` has returned. */
    void (*abort)(rq_link *link);
    /* After the back end has been closed. */
    void (*close)(rq_link *link);
} rq_link_ops;

/* Each kind's own state begins with this. */
struct rq_link {
    rq_peers peers; /* first, since it is all that the back end points to */
    const rq_link_ops *ops;
    rq_link_listener listener;
    int uncounted_rows;      /* of a pass that has made no exchange yet */
    rq_sum_counts counts[2]; /* of decode, then of prefill */
};

void rq_link_count_exchange(rq_link *link, bool prefill, size_t bytes_sent);

/* The seconds that a sum takes: of a decoded token, and for each token of a prompt. */
typedef struct {
    double decode, prefill;
} rq_sum_times;

/* Every rank calls it, before any pass, with the back end that it opened with these options. It is
 * left out of the counts. */
rq_status rq_link_time(rq_sum_times *out, rq_link *link, rq_backend *be,
                       const rq_backend_options *options, rq_error *err);

#endif
