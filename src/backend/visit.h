/* Walking the tensors of a network. */
#ifndef RQ_BACKEND_VISIT_H
#define RQ_BACKEND_VISIT_H

#include "backend/network.h"

typedef enum {
    RQ_USE_DENSE,  /* every token reads all of it */
    RQ_USE_EXPERT, /* a routed expert's */
    RQ_USE_HEAD,   /* read where logits are wanted */
    RQ_USE_TABLE,  /* a token reads one row */
    RQ_USE_COUNT
} rq_use;

typedef void (*rq_tensor_visitor)(void *user, const rq_tensor *tensor, rq_use use);

/* Visits every tensor that is present, the drafter's too, always in the same order. */
void rq_network_visit(const rq_network *network, rq_tensor_visitor visit, void *user);

#endif
