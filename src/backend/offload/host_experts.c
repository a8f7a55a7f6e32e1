#include "backend/offload/host_experts.h"

#include <stdlib.h>
#include <string.h>

#include "backend/cpu/weights.h"

enum { COPY_PIECE_BYTES = 128 << 10 };

typedef struct {
    rq_expert *experts; /* by id; only those in the host's slots may be read */
    uint8_t *copies;    /* [the host's slots][slot_bytes()] */
} host_layer;

struct rq_host_experts {
    const rq_network *network;
    const rq_placement *placement;
    rq_team team;
    rq_arena copies, scratch;
    host_layer *layers;
    rq_expert_scratch expert_scratch;
    float *hidden;
};

static size_t code_bytes(const rq_tensor *matrix)
{
    return matrix->rows * rq_tensor_row_bytes(matrix);
}

/* A copy is the codes and then the scales, each starting a cache line. */
size_t rq_copied_bytes(const rq_tensor *matrix)
{
    return RQ_ROUND_UP(code_bytes(matrix), RQ_LINE) +
           RQ_ROUND_UP(rq_tensor_scale_bytes(matrix), RQ_LINE);
}

static size_t slot_bytes(const rq_expert *any)
{
    return rq_copied_bytes(&any->gate) + rq_copied_bytes(&any->up) + rq_copied_bytes(&any->down);
}

size_t rq_host_experts_bytes(const rq_network *network, int on_host)
{
    size_t bytes = 0;
    for (int i = 0; i < rq_layers_and_stages(network); i++)
        bytes += (rq_experts_in_layer(network, i) - rq_resident_slots(network, on_host, i)) *
                 slot_bytes(rq_network_experts(network, i));
    return bytes;
}

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t size;
} copying;

static void copy_piece(void *context, size_t piece, int worker)
{
    (void)worker;
    const copying *c = context;
    const size_t at = piece * COPY_PIECE_BYTES;
    rq_file_copy(c->to + at, c->from + at, RQ_MIN(c->size - at, (size_t)COPY_PIECE_BYTES));
}

/* Without a pool, on the calling thread. */
static const uint8_t *copy_bytes(uint8_t *to, const uint8_t *from, size_t size, rq_pool *pool)
{
    if (pool)
        rq_pool_for(pool, RQ_CEIL_DIV(size, COPY_PIECE_BYTES), copy_piece,
                    &(copying){to, from, size});
    else if (size)
        rq_file_copy(to, from, size);
    return size ? to : NULL;
}

rq_tensor rq_copy_matrix(uint8_t *to, const rq_tensor *matrix, rq_pool *pool)
{
    rq_tensor copy = *matrix;
    copy.data = copy_bytes(to, matrix->data, code_bytes(matrix), pool);
    copy.scales = copy_bytes(to + RQ_ROUND_UP(code_bytes(matrix), RQ_LINE), matrix->scales,
                             rq_tensor_scale_bytes(matrix), pool);
    return copy;
}

static void fill_slot(rq_host_experts *host, int layer, int slot, rq_pool *pool)
{
    const rq_expert *filed = rq_network_experts(host->network, layer);
    const rq_slot_map *map = &host->placement->layers[layer];
    rq_expert *expert = &host->layers[layer].experts[map->expert_in[slot]];
    *expert = filed[map->expert_in[slot]];
    if (!host->copies.base)
        return;
    uint8_t *to = host->layers[layer].copies + (slot - map->resident) * slot_bytes(filed);
    rq_tensor *const matrices[] = {&expert->gate, &expert->up, &expert->down};
    for (size_t i = 0; i < RQ_COUNT(matrices); to += rq_copied_bytes(matrices[i++]))
        *matrices[i] = rq_copy_matrix(to, matrices[i], pool);
}

void rq_host_experts_refill(rq_host_experts *host, int layer, int slot)
{
    fill_slot(host, layer, slot, host->team.pool);
}

typedef struct {
    rq_host_experts *host;
    int layer;
} filling;

static void fill_host_slot(void *context, size_t item, int worker)
{
    (void)worker;
    const filling *f = context;
    fill_slot(f->host, f->layer, f->host->placement->layers[f->layer].resident + (int)item, NULL);
}

static void fill_slots(rq_host_experts *host, rq_progress progress)
{
    size_t done = 0;
    for (int i = 0; i < host->placement->layer_count; i++) {
        const rq_slot_map *map = &host->placement->layers[i];
        const int slots = map->experts - map->resident;
        memcpy(host->layers[i].experts, rq_network_experts(host->network, i),
               map->experts * sizeof(rq_expert));
        host->layers[i].copies = host->copies.base ? host->copies.base + done : NULL;
        rq_pool_for(host->team.pool, slots, fill_host_slot, &(filling){host, i});
        done += slots * slot_bytes(rq_network_experts(host->network, i));
        if (progress.report && host->copies.base)
            progress.report(progress.user, done, host->copies.size);
    }
}

static void take_scratch(rq_host_experts *host)
{
    rq_arena *arena = &host->scratch;
    const rq_shape *shape = &host->network->shape;
    const size_t picks = (size_t)RQ_DECODE_ROWS * shape->experts_used;
    rq_team_take(&host->team, arena,
                 RQ_MAX(RQ_DECODE_ROWS * rq_packed_bytes(shape->width),
                        picks * rq_packed_bytes(shape->expert_width)));
    rq_expert_scratch_take(&host->expert_scratch, arena, picks, shape->expert_width);
    host->hidden = rq_arena_take(arena, picks * shape->expert_width, sizeof(float));
    host->layers = rq_arena_take(arena, host->placement->layer_count, sizeof *host->layers);
    for (int i = 0; i < host->placement->layer_count; i++) {
        rq_expert *experts = rq_arena_take(arena, shape->experts, sizeof *experts);
        if (host->layers)
            host->layers[i].experts = experts;
    }
}

static rq_status start(rq_host_experts *host, const rq_backend_options *options, rq_error *err)
{
    rq_kernels_init(&host->team.kernels, rq_best_target(), options->exact);
    take_scratch(host);
    RQ_TRY(rq_arena_reserve(&host->scratch, true, err));
    take_scratch(host);
    if (options->experts.copied) {
        rq_arena_take(&host->copies, 1,
                      rq_host_experts_bytes(host->network, options->experts.on_host));
        RQ_TRY(rq_arena_reserve(&host->copies, true, err));
    }
    fill_slots(host, options->progress);
    return RQ_OK;
}

rq_status rq_host_experts_open(rq_host_experts **out, const rq_network *network,
                               const rq_placement *placement, const rq_backend_options *options,
                               rq_pool *pool, rq_error *err)
{
    rq_host_experts *host = *out = malloc(sizeof *host);
    if (!host)
        return rq_fail_memory(err);
    *host = (rq_host_experts){network, placement,
                              .team = {.pool = pool, .threads = rq_pool_threads(pool), .nodes = 1}};
    const rq_status status = start(host, options, err);
    if (status != RQ_OK) {
        rq_host_experts_close(host);
        *out = NULL;
    }
    return status;
}

void rq_host_experts_close(rq_host_experts *host)
{
    if (!host)
        return;
    rq_arena_release(&host->copies);
    rq_arena_release(&host->scratch);
    free(host);
}

rq_mapping rq_host_experts_memory(const rq_host_experts *host)
{
    return (rq_mapping){host->copies.base, host->copies.size};
}

const rq_expert *rq_host_expert(const rq_host_experts *host, int layer, int slot)
{
    return &host->layers[layer].experts[host->placement->layers[layer].expert_in[slot]];
}

void rq_host_experts_run(rq_host_experts *host, float *out, const float *input,
                         const int32_t *picks, int rows, int layer)
{
    const rq_slot_map *map = &host->placement->layers[layer];
    const rq_routing routing = {host->layers[layer].experts, map->experts, picks, rows,
                                map->experts_used};
    if (!host->copies.base)
        rq_request_experts(&host->team, &routing);
    rq_experts_up(&host->team, &host->expert_scratch, host->hidden, input, &routing,
                  rq_plan_of_layer(host->network, layer)->swiglu_limit);
    rq_experts_down(&host->team, &host->expert_scratch, out, host->hidden, &routing);
}
