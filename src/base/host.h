/* What this process may use of the machine: its CPUs, its memory and their NUMA nodes. */
#ifndef RQ_BASE_HOST_H
#define RQ_BASE_HOST_H

#include "base/common.h"

enum { RQ_MAX_NODES = 64, RQ_MAX_CPUS = 1024 };

typedef struct {
    uint64_t bits[RQ_MAX_CPUS / 64];
} rq_cpu_set;

typedef struct {
    int id;
    rq_cpu_set cpus;
} rq_numa_node;

typedef struct {
    int threads;       /* the CPUs of the affinity mask, or the container's quota if that is less */
    size_t free_bytes; /* what can be had without swapping, within the container's limit */
    int node_count;    /* at least 1 */
    rq_numa_node nodes[RQ_MAX_NODES]; /* those that have CPUs of the affinity mask */
} rq_host;

/* Reads the proc and sys folders under `root`, which is "" except in tests. A file that is missing
 * sets no limit. */
void rq_host_describe(rq_host *out, const char *root);

#endif
