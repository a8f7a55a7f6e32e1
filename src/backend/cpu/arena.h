/* One reservation, cut into buffers. The same calls first measure it, then hand it out. */
#ifndef RQ_BACKEND_CPU_ARENA_H
#define RQ_BACKEND_CPU_ARENA_H

#include "base/common.h"
#include "base/pool.h"

/* Zero it to start measuring. */
typedef struct {
    uint8_t *base;
    size_t used, size;
} rq_arena;

/* Zeroed memory that starts a cache line; NULL while the arena is being measured. */
void *rq_arena_take(rq_arena *arena, size_t count, size_t each);

/* Reserves what has been taken so far, and starts again from the beginning. The system supplies a
 * page when it is first touched: a huge one if `huge` is set and it can. */
rq_status rq_arena_reserve(rq_arena *arena, bool huge, rq_error *err);
/* Has the system supply every page now. For an arena that nothing has been written to. */
void rq_arena_populate(const rq_arena *arena, rq_pool *pool);
void rq_arena_release(rq_arena *arena);

#endif
