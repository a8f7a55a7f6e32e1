#include "engine/cache/key.h"

#include <stdatomic.h>
#include <xxhash.h>

#include "base/pool.h"
#include "base/watch.h"
#include "engine/request.h"
#include "model/memory/costs.h"

enum { TENSORS_AT_ONCE = 1024, SAMPLED_ROWS = 256 };

/* Each tensor's hash is seeded with its place, so they can be summed in any order. */
typedef struct {
    rq_pool *pool;
    const rq_tensor *tensors[TENSORS_AT_ONCE];
    size_t count, first;
    bool listed[RQ_W_COUNT];
    bool evicts; /* the model may not all be resident */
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
    if (h->evicts) {
        rq_file_evict(tensor->data, rq_tensor_bytes(tensor) - scale_bytes);
        rq_file_evict(tensor->scales, scale_bytes);
    }
}

static void hash_gathered(hasher *h)
{
    rq_pool_for(h->pool, h->count, hash_tensor, h);
    h->first += h->count;
    h->count = 0;
    if (h->progress.report)
        h->progress.report(h->progress.user, h->done_bytes, h->total_bytes);
}

/* A tensor's place in the order below is part of the key, so the order can never change. Roles that
 * it does not list follow it: a new one changes only the keys of models that have it. */
// clang-format off
static const rq_weight_role LAYER_ORDER[] = {
    RQ_W_Q_A, RQ_W_Q_NORM, RQ_W_Q_B, RQ_W_KV, RQ_W_KV_NORM, RQ_W_SINKS, RQ_W_OUT_A, RQ_W_OUT_B,
    RQ_W_INDEX_Q, RQ_W_INDEX_HEADS, RQ_W_ROUTER, RQ_W_ROUTER_BIAS,
    RQ_W_ATTN_MIX_FN, RQ_W_ATTN_MIX_BASE, RQ_W_ATTN_MIX_SCALE, RQ_W_ATTN_NORM,
    RQ_W_FFN_MIX_FN, RQ_W_FFN_MIX_BASE, RQ_W_FFN_MIX_SCALE, RQ_W_FFN_NORM,
    RQ_W_COMPRESSOR_KV, RQ_W_COMPRESSOR_GATE, RQ_W_COMPRESSOR_NORM, RQ_W_COMPRESSOR_APE,
    RQ_W_INDEX_KV, RQ_W_INDEX_GATE, RQ_W_INDEX_NORM, RQ_W_INDEX_APE,
    RQ_W_HASH_ROUTES, RQ_W_SHARED_GATE, RQ_W_SHARED_UP, RQ_W_SHARED_DOWN,
};
static const rq_weight_role EXPERT_ORDER[] = {RQ_W_EXPERT_GATE, RQ_W_EXPERT_UP, RQ_W_EXPERT_DOWN};
static const rq_weight_role END_ORDER[] = {
    RQ_W_HEAD_MIX_FN, RQ_W_HEAD_MIX_BASE, RQ_W_HEAD_MIX_SCALE, RQ_W_HEAD_NORM, RQ_W_HEAD,
    RQ_W_MTP_STATE, RQ_W_MTP_STATE_NORM, RQ_W_MTP_TOKEN, RQ_W_MTP_TOKEN_NORM,
    RQ_W_DSPARK_MAIN, RQ_W_DSPARK_MAIN_NORM, RQ_W_MARKOV_OUT, RQ_W_CONFIDENCE,
    RQ_W_DRAFT_MIX_FN, RQ_W_DRAFT_MIX_BASE, RQ_W_DRAFT_MIX_SCALE,
    RQ_W_MTP_HEAD_NORM, RQ_W_DSPARK_HEAD_NORM, RQ_W_MARKOV_IN,
};
// clang-format on

static void gather(hasher *h, const rq_tensor *tensor)
{
    h->tensors[h->count++] = tensor;
    h->done_bytes += rq_tensor_bytes(tensor);
    if (h->count == TENSORS_AT_ONCE)
        hash_gathered(h);
}

static void gather_roles(hasher *h, const rq_network *network, int layer, int expert,
                         const rq_weight_role *roles, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const rq_tensor *tensor = rq_network_weight(network, layer, roles[i], expert);
        h->listed[roles[i]] = true;
        if (tensor->data)
            gather(h, tensor);
    }
}

static void gather_unlisted(void *user, const rq_tensor *tensor, rq_weight_role role)
{
    hasher *h = user;
    if (!h->listed[role])
        gather(h, tensor);
}

static void gather_all(hasher *h, const rq_network *network)
{
    gather_roles(h, network, RQ_NO_LAYER, 0, &(rq_weight_role){RQ_W_EMBEDDING}, 1);
    for (int layer = 0; layer < rq_layers_and_stages(network); layer++) {
        gather_roles(h, network, layer, 0, LAYER_ORDER, RQ_COUNT(LAYER_ORDER));
        for (int expert = 0; expert < rq_matrices_in_role(network, layer, RQ_W_EXPERT_UP); expert++)
            gather_roles(h, network, layer, expert, EXPERT_ORDER, RQ_COUNT(EXPERT_ORDER));
    }
    gather_roles(h, network, RQ_NO_LAYER, 0, END_ORDER, RQ_COUNT(END_ORDER));
    rq_network_visit(network, gather_unlisted, h);
}

/* A table is far too large to read, and another release's differs in every row. */
static uint64_t sample_table(uint64_t key, const rq_tensor *table)
{
    for (int64_t i = 0; table->data && i < SAMPLED_ROWS; i++) {
        float values[RQ_ENGRAM_DIM];
        rq_tensor_row(values, table, (int)(i * (table->rows - 1) / (SAMPLED_ROWS - 1)));
        key = XXH3_64bits_withSeed(values, sizeof values, key);
    }
    return key;
}

static uint64_t add_v41(uint64_t key, const rq_network *network)
{
    key = XXH3_64bits_withSeed(network->token_classes, network->shape.vocab * sizeof(int32_t), key);
    for (int layer = 0; layer < network->layer_count; layer++) {
        const rq_layer_plan *l = rq_plan_of_layer(network, layer);
        const int32_t settings[] = {l->cache_from, l->selection_from, l->candidate_blocks,
                                    l->engram.rows, network->padding_class};
        key = XXH3_64bits_withSeed(settings, sizeof settings, key);
        key = sample_table(key, rq_network_weight(network, layer, RQ_W_ENGRAM_TABLE, 0));
    }
    return key;
}

rq_status rq_cache_key(uint64_t *out, const rq_network *network, const rq_backend_options *options,
                       rq_error *err)
{
    hasher h = {.evicts = options->experts.on_disk,
                .progress = options->progress,
                .total_bytes = (uint64_t)rq_network_weigh(network).total_bytes};
    RQ_TRY(rq_pool_open(&h.pool, options->threads, err));
    gather_all(&h, network);
    hash_gathered(&h);
    rq_pool_close(h.pool);

    /* Field by field: a key must outlive changes to the structs. */
    const rq_shape *s = &network->shape;
    const int precision = options->exact - options->fp8;
    const float settings[] = {precision,   s->heads,        s->groups,
                              s->top_k,    s->experts_used, s->sinkhorn_iterations,
                              s->norm_eps, s->mix_eps,      s->route_scale};
    *out = XXH3_64bits_withSeed(settings, sizeof settings, h.sum);
    for (int layer = 0; layer < rq_layers_and_stages(network); layer++) {
        const rq_layer_plan *l = rq_plan_of_layer(network, layer);
        const float limits[] = {l->ratio, l->swiglu_limit, l->shared_swiglu_limit};
        *out = XXH3_64bits_withSeed(limits, sizeof limits, *out);
        *out = XXH3_64bits_withSeed(l->rope_rates, sizeof l->rope_rates, *out);
    }
    if (network->architecture == RQ_ARCH_V41)
        *out = add_v41(*out, network);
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
