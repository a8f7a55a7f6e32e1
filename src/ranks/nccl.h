/* The link between ranks on CUDA: NVIDIA's NCCL, which is opened only when there are several. */
#ifndef RQ_RANKS_NCCL_H
#define RQ_RANKS_NCCL_H

#include "ranks/link.h"

/* Opens the library. It stays open. */
rq_status rq_nccl_find(rq_error *err);

typedef struct {
    const rq_device *device;
    int device_number;
    int rank, count;
    bool shared_cards; /* some two ranks have the same one */
    rq_link_listener listener;
} rq_nccl_options;

/* NCCL takes its settings from the environment, so the link's `listen` changes that. */
rq_status rq_nccl_open(rq_link **out, const rq_nccl_options *options, rq_error *err);

#endif
