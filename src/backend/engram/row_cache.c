/* Keys are dealt among *shards*, each with its own lock, ring of slots and chained hash table. */
#include "backend/engram/row_cache.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/os.h"

enum { SHARDS = 256, CACHE_LINE = 64 };

/* The number of a slot in its shard, from 1; or 0 for none. */
typedef uint32_t slot_link;

typedef struct {
    uint64_t key;
    slot_link next;
    uint8_t row[];
} slot;

typedef struct {
    alignas(CACHE_LINE) pthread_mutex_t lock;
    uint64_t puts;
} shard_state;

struct rq_row_cache {
    shard_state shards[SHARDS];
    size_t row_bytes, slot_bytes, mapped_bytes;
    uint32_t slots_each;
    uint8_t *slots;    /* [slots_each][SHARDS], so that they fill from the front together */
    slot_link *chains; /* [SHARDS][slots_each] */
};

rq_status rq_row_cache_open(rq_row_cache **out, size_t bytes, size_t row_bytes, rq_error *err)
{
    *out = NULL;
    const size_t slot_bytes = RQ_ROUND_UP(offsetof(slot, row) + row_bytes, alignof(slot));
    const size_t rank_bytes = SHARDS * (slot_bytes + sizeof(slot_link));
    const size_t each = RQ_MIN(RQ_MAX(bytes / rank_bytes, 1), UINT32_MAX);
    uint8_t *memory = mmap(NULL, each * rank_bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return rq_fail_memory(err);
    rq_row_cache *cache = *out = aligned_alloc(alignof(rq_row_cache), sizeof *cache);
    if (!cache) {
        munmap(memory, each * rank_bytes);
        return rq_fail_memory(err);
    }
    *cache = (rq_row_cache){.row_bytes = row_bytes,
                            .slot_bytes = slot_bytes,
                            .mapped_bytes = each * rank_bytes,
                            .slots_each = each,
                            .slots = memory,
                            .chains = (slot_link *)(memory + each * SHARDS * slot_bytes)};
    for (int i = 0; i < SHARDS; i++)
        cache->shards[i] = (shard_state){.lock = PTHREAD_MUTEX_INITIALIZER};
    rq_memory_advise(memory, cache->mapped_bytes, RQ_ADVISE_HUGE_PAGES);
    return RQ_OK;
}

void rq_row_cache_close(rq_row_cache *cache)
{
    if (!cache)
        return;
    munmap(cache->slots, cache->mapped_bytes);
    free(cache);
}

static size_t shard_of(uint64_t key)
{
    return rq_mix64(key) % SHARDS;
}

static slot *slot_at(const rq_row_cache *cache, size_t in_shard, slot_link link)
{
    return (slot *)(cache->slots + ((size_t)(link - 1) * SHARDS + in_shard) * cache->slot_bytes);
}

/* The link that leads to the key's slot or, if it has none, the 0 that ends its chain. */
static slot_link *find(const rq_row_cache *cache, size_t in_shard, uint64_t key)
{
    const size_t chain = (rq_mix64(key) >> 32) * cache->slots_each >> 32;
    slot_link *link = &cache->chains[in_shard * cache->slots_each + chain];
    while (*link && slot_at(cache, in_shard, *link)->key != key)
        link = &slot_at(cache, in_shard, *link)->next;
    return link;
}

bool rq_row_cache_get(uint8_t *out, rq_row_cache *cache, uint64_t key)
{
    const size_t s = shard_of(key);
    pthread_mutex_lock(&cache->shards[s].lock);
    const slot_link link = *find(cache, s, key);
    if (link && out)
        memcpy(out, slot_at(cache, s, link)->row, cache->row_bytes);
    pthread_mutex_unlock(&cache->shards[s].lock);
    return link != 0;
}

void rq_row_cache_put(rq_row_cache *cache, uint64_t key, const uint8_t *row)
{
    const size_t s = shard_of(key);
    shard_state *own = &cache->shards[s];
    pthread_mutex_lock(&own->lock);
    if (!*find(cache, s, key)) {
        const slot_link link = own->puts % cache->slots_each + 1;
        slot *oldest = slot_at(cache, s, link);
        if (own->puts++ >= cache->slots_each)
            *find(cache, s, oldest->key) = oldest->next;
        oldest->key = key;
        oldest->next = 0;
        memcpy(oldest->row, row, cache->row_bytes);
        *find(cache, s, key) = link;
    }
    pthread_mutex_unlock(&own->lock);
}
