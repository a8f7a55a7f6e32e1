/* Experts that were read from disk, and the threads that read them.
 *
 * Whoever needs an expert *holds* its entry, waits for it, and releases it. An entry that nobody
 * holds makes way for others, the longest unused first. Any threads may call at once. */
#ifndef RQ_BACKEND_OFFLOAD_EXPERT_CACHE_H
#define RQ_BACKEND_OFFLOAD_EXPERT_CACHE_H

#include "backend/offload/expert_files.h"

enum { RQ_EXPERT_READS = 16 }; /* in flight at once, of one matrix each */

typedef struct rq_expert_cache rq_expert_cache;
typedef struct rq_cached_expert rq_cached_expert;

/* Borrows the network and its files. It has room for one expert, however few `bytes` are. */
rq_status rq_expert_cache_open(rq_expert_cache **out, const rq_network *network,
                               rq_expert_files *files, size_t bytes, rq_error *err);
void rq_expert_cache_close(rq_expert_cache *cache);

/* Has it read when no held expert is waiting to be, if there is room. */
void rq_expert_cache_expect(rq_expert_cache *cache, int layer, int expert);
/* Gives up the layer's expected experts whose reads have not begun. */
void rq_expert_cache_pass(rq_expert_cache *cache, int layer);

typedef enum {
    RQ_HOLD_IF_THERE, /* it is cached or on its way */
    RQ_HOLD_IF_ROOM,
    RQ_HOLD_ALWAYS, /* waits for room, so the caller must hold no other */
} rq_hold_when;

/* Starts its read if need be. NULL if it is not held. */
rq_cached_expert *rq_expert_cache_hold(rq_expert_cache *cache, int layer, int expert,
                                       rq_hold_when when);
/* Whether a wait would return at once. */
bool rq_expert_cache_is_ready(rq_expert_cache *cache, const rq_cached_expert *held);
/* The matrices last until the release. */
rq_status rq_expert_cache_wait(rq_expert *out, rq_expert_cache *cache, const rq_cached_expert *held,
                               rq_error *err);
/* One that will not be `wanted_again` is the next to make way. */
void rq_expert_cache_release(rq_expert_cache *cache, rq_cached_expert *held, bool wanted_again);

#endif
