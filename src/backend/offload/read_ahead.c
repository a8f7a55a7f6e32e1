#include "backend/offload/read_ahead.h"

#include <math.h>
#include <string.h>

#include "backend/offload/host_experts.h"

/* A wrong guess takes as much of the disk's time as a right one saves. */
static const float MOST_MISSES = 0.5F;
static const float LEARNING_RATE = 1.0F / 16;

void rq_host_experts_expect(rq_host_experts *host, int layer, const int32_t *experts, int count)
{
    for (int i = 0; i < count; i++)
        if (experts[i] >= 0 && rq_is_on_disk(host, layer, experts[i]))
            rq_expert_cache_expect(host->cache, layer, experts[i]);
}

void rq_host_experts_expect_tokens(rq_host_experts *host, const int32_t *tokens, int count)
{
    for (int layer = 0; host->cache && layer < host->network->layer_count; layer++) {
        if (!rq_plan_of_layer(host->network, layer)->hashed)
            continue;
        const rq_tensor *routes = rq_network_weight(host->network, layer, RQ_W_HASH_ROUTES, 0);
        const rq_slot_map *map = &host->placement->layers[layer];
        bool picked[RQ_MAX_EXPERTS] = {false};
        for (int i = 0; i < count * map->experts_used; i++)
            picked[rq_hashed_pick(routes, tokens[i / map->experts_used], i % map->experts_used,
                                  map->experts)] = true;
        for (int32_t id = 0; id < map->experts; id++)
            rq_host_experts_expect(host, layer, &id, picked[id]);
    }
}

void rq_judge_guesses(rq_layer_guesses *guesses, const bool *picked, int experts)
{
    for (int id = 0; id < experts; id++) {
        if (!guesses->ranks[id])
            continue;
        float *misses = &guesses->misses[guesses->ranks[id] - 1];
        *misses += LEARNING_RATE * ((float)!picked[id] - *misses);
        guesses->ranks[id] = 0;
    }
}

/* A hashed layer's picks were known from the start. */
static bool is_worth_guessing(const rq_host_experts *host, int layer)
{
    if (layer == host->network->layer_count || layer == host->placement->layer_count)
        return false;
    const rq_slot_map *map = &host->placement->layers[layer];
    return !rq_plan_of_layer(host->network, layer)->hashed &&
           map->resident + host->copied[layer] < map->experts;
}

static void rank_row(rq_host_experts *host, int layer, const float *logits, const float *bias)
{
    const rq_slot_map *map = &host->placement->layers[layer];
    uint8_t *ranks = host->layers[layer].guesses.ranks;
    float scores[RQ_MAX_EXPERTS];
    int32_t picks[RQ_MAX_EXPERTS_USED];
    for (int id = 0; id < map->experts; id++)
        scores[id] = rq_expert_score(logits[id]) + bias[id];
    rq_pick_best(picks, scores, map->experts, map->experts_used);
    for (int i = 0; i < map->experts_used; i++)
        if (rq_is_on_disk(host, layer, picks[i]) && (!ranks[picks[i]] || ranks[picks[i]] > i + 1))
            ranks[picks[i]] = (uint8_t)(i + 1);
}

/* The residual streams change little from one layer to the next. Ranks that are mostly wrong are
 * still judged, so that they are read again once they improve. */
void rq_guess_by_router(rq_host_experts *host, int layer, const float *input,
                        const rq_routing *before)
{
    if (!is_worth_guessing(host, layer))
        return;
    const rq_slot_map *map = &host->placement->layers[layer];
    rq_layer_guesses *guesses = &host->layers[layer].guesses;
    int32_t rows[RQ_DECODE_ROWS];
    const int count = rq_rows_with_picks(rows, before);
    const rq_cpu_product product = {*rq_network_weight(host->network, layer, RQ_W_ROUTER, 0),
                                    host->logits,
                                    map->experts,
                                    rows,
                                    NULL,
                                    count};
    rq_multiply_rows(&host->team, input, rows, count, &product, 1);

    float bias[RQ_MAX_EXPERTS];
    rq_tensor_row(bias, rq_network_weight(host->network, layer, RQ_W_ROUTER_BIAS, 0), 0);
    memset(guesses->ranks, 0, sizeof guesses->ranks);
    for (int i = 0; i < count; i++)
        rank_row(host, layer, host->logits + (size_t)i * map->experts, bias);
    for (int rank = 1; rank <= map->experts_used; rank++)
        for (int id = 0; guesses->misses[rank - 1] < MOST_MISSES && id < map->experts; id++)
            if (guesses->ranks[id] == rank)
                rq_expert_cache_expect(host->cache, layer, id);
}

void rq_guess_by_counts(rq_host_experts *host, int layer, int rows)
{
    if (!is_worth_guessing(host, layer))
        return;
    const rq_slot_map *map = &host->placement->layers[layer];
    float total = 0;
    for (int id = 0; id < map->experts; id++)
        total += map->picks[id] + 1;
    for (int id = 0; id < map->experts; id++) {
        const float picks = (float)(rows * map->experts_used) * (map->picks[id] + 1) / total;
        if (rq_is_on_disk(host, layer, id) && expf(-picks) < MOST_MISSES)
            rq_expert_cache_expect(host->cache, layer, id);
    }
}
