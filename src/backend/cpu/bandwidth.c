#include "backend/cpu/bandwidth.h"

#include "base/clock.h"
#include "base/host.h"

enum {
    CHUNK_BYTES = 1 << 20,
    LEAST_CHUNKS = 64,
    CHUNKS_A_THREAD = 256,
    MOST_CHUNKS = 4096,
    PASSES = 5
};

typedef struct {
    const rq_kernels *kernels;
    uint8_t *bytes;
} sweep;

static void read_chunk(void *context, size_t chunk, int worker)
{
    (void)worker;
    const sweep *s = context;
    s->kernels->sum_squares((const float *)(s->bytes + chunk * CHUNK_BYTES),
                            CHUNK_BYTES / sizeof(float));
}

rq_status rq_measure_bandwidth(double *out, rq_team *team, rq_error *err)
{
    rq_host host;
    rq_host_describe(&host, "");
    const size_t wanted = RQ_MIN(team->threads * CHUNKS_A_THREAD, MOST_CHUNKS);
    const size_t chunks = RQ_MAX(RQ_MIN(wanted, host.free_bytes / 4 / CHUNK_BYTES), LEAST_CHUNKS);
    rq_arena arena = {.used = chunks * CHUNK_BYTES};
    RQ_TRY(rq_arena_reserve(&arena, true, err));

    sweep s = {&team->kernels, arena.base};
    rq_arena_populate(&arena, team->pool); /* or all its pages would be one page of zeros */
    *out = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        const double start = rq_seconds();
        rq_pool_for(team->pool, chunks, read_chunk, &s);
        *out = fmax(*out, (double)arena.size / (rq_seconds() - start));
    }
    rq_arena_release(&arena);
    return RQ_OK;
}
