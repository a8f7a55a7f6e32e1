/* The experts that are not on a GPU: their bytes, in the file's layout, and the CPU's arithmetic on
 * them. Slots are the placement's, so the host's first is a layer's `resident`. */
#ifndef RQ_BACKEND_OFFLOAD_HOST_EXPERTS_H
#define RQ_BACKEND_OFFLOAD_HOST_EXPERTS_H

#include "backend/backend.h"
#include "backend/offload/placement.h"
#include "base/pool.h"

enum { RQ_SHARED_ROWS = 1024 }; /* the largest batch in which the CPU helps a GPU */

/* A slot's tier never changes. */
typedef enum {
    RQ_TIER_COPY,   /* in this process's own memory */
    RQ_TIER_MAPPED, /* in the mapped file, which is in RAM */
    RQ_TIER_DISK,   /* read when it is needed, and cached for a while */
} rq_host_tier;

typedef struct rq_host_experts rq_host_experts;

/* What they take, with `on_host` of them there; and what the copies of `copied` of those take. */
size_t rq_host_experts_bytes(const rq_network *network, int on_host);
size_t rq_host_copies_bytes(const rq_network *network, int on_host, int copied);
/* What else `open` takes at the most, beside the copies and the cache. */
size_t rq_host_scratch_bytes(const rq_network *network, const rq_backend_options *options);

/* Borrows the network, the placement and the pool. Makes the copies that the options ask for. */
rq_status rq_host_experts_open(rq_host_experts **out, const rq_network *network,
                               rq_placement *placement, const rq_backend_options *options,
                               rq_pool *pool, rq_error *err);
void rq_host_experts_close(rq_host_experts *host);

/* ---- Any threads may call these at once, and during a run ---- */

rq_host_tier rq_host_tier_of(const rq_host_experts *host, int layer, int slot);
/* The memory that holds all the copies, and one layer's whole pages of it. Either may be empty. */
rq_mapping rq_host_experts_memory(const rq_host_experts *host);
rq_mapping rq_host_layer_memory(const rq_host_experts *host, int layer);
/* The expert in one of the host's slots: its copy, or else the file's. On disk, only its shape is
 * of use. */
const rq_expert *rq_host_expert(const rq_host_experts *host, int layer, int slot);
/* What has been read from disk since it was opened. */
uint64_t rq_host_disk_bytes(const rq_host_experts *host);

/* Puts a matrix of any tier into `to`, which starts a page and holds rq_host_matrix_read_bytes(),
 * a whole number of them. From disk, the codes and the scales each start within a page of where
 * they otherwise would, aligned as in the file. It uses only the calling thread. */
rq_status rq_host_matrix_read(rq_tensor *out, uint8_t *to, rq_host_experts *host, int layer,
                              int slot, rq_weight_role role, rq_error *err);
size_t rq_host_matrix_read_bytes(const rq_network *network);

/* Hints, which return at once: these experts, by id, will soon be run or read; these tokens will
 * soon pass the layers whose picks follow from the token alone. */
void rq_host_experts_expect(rq_host_experts *host, int layer, const int32_t *experts, int count);
void rq_host_experts_expect_tokens(rq_host_experts *host, const int32_t *tokens, int count);

/* ---- These use the pool. After a failure, every later call that has a status fails too ---- */

/* For up to RQ_SHARED_ROWS rows, and no more than `max_rows`: out[pick] is that expert's output,
 * not yet weighted, for input[pick / used], where `used` is the layer's own count of picks.
 * Negative picks are passed over, and a row that has only those is not read. If `decoding`, each
 * row gets the bits that it would get alone. Tiers change no bit. */
rq_status rq_host_experts_run(rq_host_experts *host, float *out, const float *input,
                              const int32_t *picks, int rows, int layer, bool decoding,
                              rq_error *err);

/* In later runs, each thread calls `chore` between its tiles. NULL ends that. */
void rq_host_experts_set_chore(rq_host_experts *host, void (*chore)(void *), void *context);

/* For a slot that the placement has given to another expert. Nothing may be reading the slot. */
rq_status rq_host_experts_refill(rq_host_experts *host, int layer, int slot, rq_error *err);
/* Between steps: for about `seconds`, has busy experts in the file swap slots with idle copies.
 * Sets changed[layer], unless that is NULL, for each layer whose slots it changes. */
rq_status rq_host_experts_rebalance(rq_host_experts *host, double seconds, bool *changed,
                                    rq_error *err);

/* Copies a matrix to `to`, on all threads or with no pool on this one, and returns the copy. It
 * takes rq_copied_bytes(). */
rq_tensor rq_copy_matrix(uint8_t *to, const rq_tensor *matrix, rq_pool *pool);
size_t rq_copied_bytes(const rq_tensor *matrix);

#endif
