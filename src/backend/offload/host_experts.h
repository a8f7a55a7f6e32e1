/* The experts that a GPU leaves on the host: their bytes, in the file's layout, and the CPU's
 * arithmetic on them. */
#ifndef RQ_BACKEND_OFFLOAD_HOST_EXPERTS_H
#define RQ_BACKEND_OFFLOAD_HOST_EXPERTS_H

#include "backend/backend.h"
#include "backend/offload/placement.h"
#include "base/pool.h"

typedef struct rq_host_experts rq_host_experts;

/* What their copies take, with `on_host` of them there. */
size_t rq_host_experts_bytes(const rq_network *network, int on_host);

/* Borrows all that it is given. Makes the copies, if the options ask for them. */
rq_status rq_host_experts_open(rq_host_experts **out, const rq_network *network,
                               const rq_placement *placement, const rq_backend_options *options,
                               rq_pool *pool, rq_error *err);
void rq_host_experts_close(rq_host_experts *host);

/* The memory that holds all the copies; empty if there are none. */
rq_mapping rq_host_experts_memory(const rq_host_experts *host);
/* The expert in one of the host's slots: its copy, or else the file's. */
const rq_expert *rq_host_expert(const rq_host_experts *host, int layer, int slot);
/* For a slot that the placement has given to another expert. */
void rq_host_experts_refill(rq_host_experts *host, int layer, int slot);

/* Copies a matrix to `to`, on all threads, and returns the copy. It takes rq_copied_bytes(). */
rq_tensor rq_copy_matrix(uint8_t *to, const rq_tensor *matrix, rq_pool *pool);
size_t rq_copied_bytes(const rq_tensor *matrix);

/* For up to RQ_DECODE_ROWS rows: out[pick] is that expert's output, not yet weighted, for
 * input[pick / experts_used]. Negative picks, which are the GPU's, are passed over. */
void rq_host_experts_run(rq_host_experts *host, float *out, const float *input,
                         const int32_t *picks, int rows, int layer);

#endif
