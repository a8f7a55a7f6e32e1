/* What carries tensors between ranks on CPUs. gloo.cc implements it, as a module that is opened
 * only when there are several ranks. */
#ifndef RQ_RANKS_CARRIER_H
#define RQ_RANKS_CARRIER_H

#include "rorqual.h"

#define RQ_CARRIER_SYMBOL "rq_gloo_carrier"

/* One rank's connections to all the others. */
typedef struct rq_mesh rq_mesh;

/* Where a rank waits for one other, in the carrier's own form. */
typedef struct {
    uint32_t size;
    char bytes[252];
} rq_endpoint;

/* What goes to one rank, and where what comes from it belongs. */
typedef struct {
    const void *out;
    void *in;
    size_t out_size, in_size;
} rq_transfer;

/* Lists have an entry for each rank, and a rank's own is ignored. A call that fails sets `*peer` to
 * the rank that it was dealing with, and after that the mesh can only be closed. */
typedef struct {
    const char *version; /* the release that it was built with */
    /* `address` is numeric. A port closes as soon as its one connection has come. */
    rq_status (*listen)(rq_mesh **out, rq_endpoint *own, const char *address, int rank, int count,
                        rq_error *err);
    rq_status (*connect)(rq_mesh *mesh, const rq_endpoint *theirs, int *peer, rq_error *err);
    /* Every rank calls it, and it returns when all of this one's transfers are done. */
    rq_status (*exchange)(rq_mesh *mesh, const rq_transfer *transfers, int *peer, rq_error *err);
    /* Ends the call in progress, and fails every later exchange. Any thread may call. */
    void (*abort)(rq_mesh *mesh);
    void (*close)(rq_mesh *mesh);
} rq_carrier;

#endif
