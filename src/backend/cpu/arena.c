#include "backend/cpu/arena.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/os.h"

enum {
    ALIGNMENT = 128, /* a pair of cache lines, so that no two buffers share one */
    LEAST_PAGE = 4096,
    HUGE_PAGE = 2 << 20,
};

void *rq_arena_take(rq_arena *arena, size_t count, size_t each)
{
    const size_t at = arena->used;
    arena->used += RQ_ROUND_UP(count * each, ALIGNMENT);
    return arena->base ? arena->base + at : NULL;
}

rq_status rq_arena_reserve(rq_arena *arena, bool huge, rq_error *err)
{
    const size_t size = RQ_MAX(arena->used, ALIGNMENT);
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "cannot reserve %.1f GB of memory: %s; choose a shorter context",
                       (double)size / 1e9, strerror(errno));
    if (huge)
        rq_memory_advise(base, size, RQ_ADVISE_HUGE_PAGES);
    *arena = (rq_arena){.base = base, .size = size};
    return RQ_OK;
}

static void populate_piece(void *context, size_t piece, int worker)
{
    (void)worker;
    const rq_arena *arena = context;

    for (size_t at = piece * HUGE_PAGE; at < RQ_MIN((piece + 1) * HUGE_PAGE, arena->size);
         at += LEAST_PAGE)
        arena->base[at] = 0;
}

void rq_arena_populate(const rq_arena *arena, rq_pool *pool)
{
    rq_pool_for(pool, RQ_CEIL_DIV(arena->size, HUGE_PAGE), populate_piece, (void *)arena);
}

void rq_arena_release(rq_arena *arena)
{
    if (arena->base)
        munmap(arena->base, arena->size);
    *arena = (rq_arena){0};
}
