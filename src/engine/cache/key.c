#include "engine/cache/key.h"

#include <stdatomic.h>
#include <xxhash.h>

#include "base/pool.h"
#include "engine/request.h"
#include "model/costs.h"

enum { TENSORS_AT_ONCE = 1024 };

/* Each tensor's hash is seeded with its place, so they can be summed in any order. */
typedef struct {
    rq_pool *pool;
    const rq_tensor *tensors[TENSORS_AT_ONCE];
    size_t count, first;
    _Atomic uint64_t sum;
    rq_progress progress;
    uint64_t done_bytes, total_bytes;
} hasher;

static void hash_tensor(void *context, size_t item, int worker)
{
    (void)worker;
    hasher *h = context;
    const rq_tensor *tensor = h->tensors[item];
    const size_t scale_bytes = tensor->scales ? rq_tensor_scale_bytes(tensor) : 0;
    const uint64_t seed = rq_mix64(h->first + item) + tensor->type;
    uint64_t hash = XXH3_64bits_withSeed(tensor->data, rq_tensor_bytes(tensor) - scale_bytes, seed);
    if (scale_bytes)
        hash = XXH3_64bits_withSeed(tensor->scales, scale_bytes, hash);
    atomic_fetch_add(&h->sum, hash);
}

static void hash_gathered(hasher *h)
{
    rq_pool_for(h->pool, h->count, hash_tensor, h);
    h->first += h->count;
    h->count = 0;
    if (h->progress.report)
        h->progress.report(h->progress.user, h->done_bytes, h->total_bytes);
}

static void gather(void *user, const rq_tensor *tensor, rq_use use)
{
    (void)use;
    hasher *h = user;
    h->tensors[h->count++] = tensor;
    h->done_bytes += rq_tensor_bytes(tensor);
    if (h->count == TENSORS_AT_ONCE)
        hash_gathered(h);
}

rq_status rq_cache_key(uint64_t *out, const rq_network *network, const rq_backend_options *options,
                       rq_error *err)
{
    hasher h = {.progress = options->progress,
                .total_bytes = (uint64_t)rq_network_weigh(network).total_bytes};
    RQ_TRY(rq_pool_open(&h.pool, options->threads, err));
    rq_network_visit(network, gather, &h);
    hash_gathered(&h);
    rq_pool_close(h.pool);

    /* Field by field: a key must outlive changes to the structs. */
    const rq_shape *s = &network->shape;
    const float settings[] = {options->exact, s->heads,        s->groups,
                              s->top_k,       s->experts_used, s->sinkhorn_iterations,
                              s->norm_eps,    s->mix_eps,      s->route_scale};
    *out = XXH3_64bits_withSeed(settings, sizeof settings, h.sum);
    for (const rq_layer *l = network->layers; l < network->layers + rq_layers_and_stages(network);
         l++) {
        const float limits[] = {l->ratio, l->swiglu_limit, l->shared_swiglu_limit};
        *out = XXH3_64bits_withSeed(limits, sizeof limits, *out);
        *out = XXH3_64bits_withSeed(l->rope_rates, sizeof l->rope_rates, *out);
    }
    /* A tail also holds a drafter's windows, so its weights and taps are part of the key. */
    const rq_draft_network *draft = &network->draft;
    if (draft->kind)
        *out = XXH3_64bits_withSeed(draft->taps, draft->tap_count * sizeof *draft->taps, *out);
    return RQ_OK;
}

uint64_t rq_cache_salt(const char *text, size_t size)
{
    const uint64_t hash = XXH3_64bits(text, size);
    return hash ? hash : 1;
}
