#include "backend/offload/host_experts.h"

#include <stdlib.h>
#include <string.h>

#include "backend/cpu/weights.h"
#include "base/clock.h"

enum { COPY_PIECE_BYTES = 128 << 10, PAGE = 64 << 10 };

typedef struct {
    rq_expert *experts; /* by id; only those in the host's slots may be read */
    uint8_t *copies;    /* [the host's slots][slot_bytes()] */
} host_layer;

struct rq_host_experts {
    const rq_network *network;
    rq_placement *placement;
    int *copied, max_rows;
    bool on_disk;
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

static size_t layer_bytes(const rq_network *network, int layer, int slots)
{
    return RQ_ROUND_UP(slots * slot_bytes(rq_network_experts(network, layer)), PAGE);
}

size_t rq_host_copies_bytes(const rq_network *network, int on_host, int copied)
{
    size_t bytes = 0;
    for (int i = 0; i < rq_layers_and_stages(network); i++)
        bytes += layer_bytes(network, i, rq_copied_slots(network, on_host, copied, i));
    return bytes;
}

size_t rq_host_experts_bytes(const rq_network *network, int on_host)
{
    return rq_host_copies_bytes(network, on_host, on_host);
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
    if (rq_host_tier_of(host, layer, slot) != RQ_TIER_COPY)
        return;
    uint8_t *to = host->layers[layer].copies + (slot - map->resident) * slot_bytes(filed);
    rq_tensor *const matrices[] = {&expert->gate, &expert->up, &expert->down};
    for (size_t i = 0; i < RQ_COUNT(matrices); to += rq_copied_bytes(matrices[i++]))
        *matrices[i] = rq_copy_matrix(to, matrices[i], pool);
}

rq_status rq_host_experts_refill(rq_host_experts *host, int layer, int slot, rq_error *err)
{
    (void)err;
    fill_slot(host, layer, slot, host->team.pool);
    return RQ_OK;
}

rq_status rq_host_experts_rebalance(rq_host_experts *host, double seconds, bool *changed,
                                    rq_error *err)
{
    const double end = rq_seconds() + seconds;
    for (rq_swap swap;
         rq_seconds() < end && rq_placement_suggest_copy(&swap, host->placement, host->copied);) {
        rq_placement_swap(host->placement, swap);
        if (changed)
            changed[swap.layer] = true;
        RQ_TRY(rq_host_experts_refill(host, swap.layer, swap.host_slot, err));
        RQ_TRY(rq_host_experts_refill(host, swap.layer, swap.gpu_slot, err));
    }
    return RQ_OK;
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
        done += layer_bytes(host->network, i, slots);
        if (progress.report && host->copies.base)
            progress.report(progress.user, done, host->copies.size);
    }
}

static void take_scratch(rq_host_experts *host)
{
    rq_arena *arena = &host->scratch;
    const rq_shape *shape = &host->network->shape;
    const size_t picks = (size_t)host->max_rows * shape->experts_used;
    rq_team_take(&host->team, arena,
                 RQ_MAX(host->max_rows * rq_packed_bytes(shape->width),
                        picks * rq_packed_bytes(shape->expert_width)));
    rq_expert_scratch_take(&host->expert_scratch, arena, picks, shape->expert_width);
    host->hidden = rq_arena_take(arena, picks * shape->expert_width, sizeof(float));
    host->copied = rq_arena_take(arena, host->placement->layer_count, sizeof(int));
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
    const rq_expert_options *o = &options->experts;
    for (int i = 0; i < host->placement->layer_count; i++)
        host->copied[i] = rq_copied_slots(host->network, o->on_host, o->copied, i);
    if (o->copied) {
        rq_arena_take(&host->copies, 1, rq_host_copies_bytes(host->network, o->on_host, o->copied));
        RQ_TRY(rq_arena_reserve(&host->copies, true, err));
    }
    fill_slots(host, options->progress);
    return RQ_OK;
}

rq_status rq_host_experts_open(rq_host_experts **out, const rq_network *network,
                               rq_placement *placement, const rq_backend_options *options,
                               rq_pool *pool, rq_error *err)
{
    rq_host_experts *host = *out = malloc(sizeof *host);
    if (!host)
        return rq_fail_memory(err);
    *host = (rq_host_experts){network, placement, .on_disk = options->experts.on_disk,
                              .max_rows =
                                  RQ_MIN(RQ_MAX(options->max_rows, RQ_DECODE_ROWS), RQ_SHARED_ROWS),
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

rq_mapping rq_host_layer_memory(const rq_host_experts *host, int layer)
{
    return (rq_mapping){host->layers[layer].copies,
                        layer_bytes(host->network, layer, host->copied[layer])};
}

rq_host_tier rq_host_tier_of(const rq_host_experts *host, int layer, int slot)
{
    if (slot - host->placement->layers[layer].resident < host->copied[layer])
        return RQ_TIER_COPY;
    return host->on_disk ? RQ_TIER_DISK : RQ_TIER_MAPPED;
}

size_t rq_host_matrix_read_bytes(const rq_network *network)
{
    size_t bytes = 0;
    for (int i = 0; i < rq_layers_and_stages(network); i++)
        for (rq_weight_role role = RQ_W_EXPERT_GATE; role <= RQ_W_EXPERT_DOWN; role++)
            bytes = RQ_MAX(bytes, rq_copied_bytes(rq_network_weight(network, i, role, 0)));
    return RQ_ROUND_UP(bytes, PAGE);
}

rq_status rq_host_matrix_read(rq_tensor *out, uint8_t *to, rq_host_experts *host, int layer,
                              int slot, rq_weight_role role, rq_error *err)
{
    (void)err;
    const rq_expert *e = rq_host_expert(host, layer, slot);
    *out = rq_copy_matrix(to,
                          role == RQ_W_EXPERT_GATE ? &e->gate
                          : role == RQ_W_EXPERT_UP ? &e->up
                                                   : &e->down,
                          NULL);
    return RQ_OK;
}

void rq_host_experts_expect(rq_host_experts *host, int layer, const int32_t *experts, int count)
{
    (void)host, (void)layer, (void)experts, (void)count;
}

void rq_host_experts_expect_tokens(rq_host_experts *host, const int32_t *tokens, int count)
{
    (void)host, (void)tokens, (void)count;
}

rq_status rq_host_experts_run(rq_host_experts *host, float *out, const float *input,
                              const int32_t *picks, int rows, int layer, bool decoding,
                              rq_error *err)
{
    (void)err;
    const rq_layer_plan *plan = rq_plan_of_layer(host->network, layer);
    const rq_routing routing = {host->layers[layer].experts, host->placement->layers[layer].experts,
                                picks, rows, rq_experts_used_of(&host->network->shape, plan)};
    host->team.prefill = !decoding;
    if (host->on_disk)
        rq_request_experts(&host->team, &routing);
    rq_experts_up(&host->team, &host->expert_scratch, host->hidden, input, &routing,
                  plan->swiglu_limit);
    rq_experts_down(&host->team, &host->expert_scratch, out, host->hidden, &routing);
    return RQ_OK;
}

uint64_t rq_host_disk_bytes(const rq_host_experts *host)
{
    (void)host;
    return 0;
}
