/* Where the host's experts lie, and filling their slots. host_run.c has the arithmetic. */
#include "backend/offload/host_experts.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/offload/host_state.h"
#include "backend/offload/waves.h"
#include "base/clock.h"
#include "base/copy.h"
#include "base/os.h"
#include "base/watch.h"

enum {
    COPY_PIECE_BYTES = 128 << 10,
    LARGEST_PAGE = 64 << 10,
};

/* ---- Sizes ---- */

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

static size_t slot_bytes(const rq_network *network, int layer)
{
    const rq_expert *any = rq_network_experts(network, layer);
    return rq_copied_bytes(&any->gate) + rq_copied_bytes(&any->up) + rq_copied_bytes(&any->down);
}

static size_t layer_bytes(const rq_network *network, int layer, int slots)
{
    return RQ_ROUND_UP(slots * slot_bytes(network, layer), LARGEST_PAGE);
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

size_t rq_host_matrix_read_bytes(const rq_network *network)
{
    size_t bytes = 0;
    for (int i = 0; i < rq_layers_and_stages(network); i++)
        for (int m = 0; m < RQ_EXPERT_MATRICES; m++)
            bytes =
                RQ_MAX(bytes, rq_read_bytes(rq_expert_matrix(rq_network_experts(network, i), m)));
    return RQ_ROUND_UP(bytes, LARGEST_PAGE);
}

/* ---- Copying ---- */

/* rq_file_copy, unless the pages are in the process already: asking for them then only takes time.
 */
typedef void (*copier)(uint8_t *to, const uint8_t *from, size_t size);

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t size;
    rq_pool *pool; /* NULL for the calling thread */
    copier copy;
} copying;

static void copy_piece(void *context, size_t piece, int worker)
{
    (void)worker;
    const copying *c = context;
    const size_t at = piece * COPY_PIECE_BYTES;
    c->copy(c->to + at, c->from + at, RQ_MIN(c->size - at, (size_t)COPY_PIECE_BYTES));
}

static const uint8_t *copy_bytes(copying c)
{
    if (c.pool)
        rq_pool_for(c.pool, RQ_CEIL_DIV(c.size, COPY_PIECE_BYTES), copy_piece, &c);
    else if (c.size)
        c.copy(c.to, c.from, c.size);
    return c.size ? c.to : NULL;
}

static rq_tensor copy_matrix(uint8_t *to, const rq_tensor *matrix, rq_pool *pool, copier how)
{
    uint8_t *scales = to + RQ_ROUND_UP(code_bytes(matrix), RQ_LINE);
    if (matrix->whole_cols)
        return rq_tensor_gather(to, scales, matrix);
    rq_tensor copy = *matrix;
    copy.data = copy_bytes((copying){to, matrix->data, code_bytes(matrix), pool, how});
    copy.scales =
        copy_bytes((copying){scales, matrix->scales, rq_tensor_scale_bytes(matrix), pool, how});
    return copy;
}

rq_tensor rq_copy_matrix(uint8_t *to, const rq_tensor *matrix, rq_pool *pool)
{
    return copy_matrix(to, matrix, pool, rq_file_copy);
}

/* ---- Filling slots ---- */

/* `source` is the expert in the cache if there is one, and else in the mapped file. */
static void copy_expert(rq_host_experts *host, int layer, int id, const rq_expert *source,
                        rq_pool *pool)
{
    const rq_slot_map *map = &host->placement->layers[layer];
    uint8_t *to = host->layers[layer].copies +
                  (map->slot_of[id] - map->resident) * slot_bytes(host->network, layer);
    rq_tensor copies[RQ_EXPERT_MATRICES];
    for (int i = 0; i < RQ_EXPERT_MATRICES; to += rq_copied_bytes(&copies[i++]))
        copies[i] = copy_matrix(to, rq_expert_matrix(source, i), pool,
                                host->cache ? rq_copy_past_caches : rq_file_copy);
    host->layers[layer].experts[id] = rq_expert_of(copies);
}

static void map_bytes(const uint8_t *data, size_t size)
{
    if (!size)
        return;
    const size_t offset = (uintptr_t)data % getpagesize();
    rq_memory_advise(data - offset, offset + size, RQ_ADVISE_MAP_NOW);
    rq_file_touch(data, size);
}

/* A mapped expert's pages are brought in once, here, so that no step meets a fault for them. */
static void fill_from_mapping(rq_host_experts *host, int layer, int slot, rq_pool *pool)
{
    const int id = host->placement->layers[layer].expert_in[slot];
    const rq_expert *filed = &rq_network_experts(host->network, layer)[id];
    if (rq_host_tier_of(host, layer, slot) == RQ_TIER_COPY) {
        copy_expert(host, layer, id, filed, pool);
        return;
    }
    for (int i = 0; i < RQ_EXPERT_MATRICES; i++) {
        const rq_tensor *matrix = rq_expert_matrix(filed, i);
        map_bytes(matrix->data, code_bytes(matrix));
        map_bytes(matrix->scales, rq_tensor_scale_bytes(matrix));
    }
}

typedef struct {
    rq_host_experts *host;
    int layer, first;
} filling;

static void fill_one(void *context, size_t item, int worker)
{
    (void)worker;
    const filling *f = context;
    fill_from_mapping(f->host, f->layer, f->first + (int)item, NULL);
}

static rq_status copy_waves(rq_host_experts *host, rq_waves *waves, rq_error *err)
{
    rq_expert cached[RQ_MAX_EXPERTS];
    while (waves->end < waves->count) {
        RQ_TRY(rq_waves_next(waves, cached, true, err));
        for (int i = waves->first; i < waves->end; i++)
            copy_expert(host, waves->layer, waves->ids[i], &cached[waves->ids[i]], host->team.pool);
    }
    return RQ_OK;
}

static rq_status fill_slots(rq_host_experts *host, int layer, int first, int count, rq_error *err)
{
    const rq_slot_map *map = &host->placement->layers[layer];
    rq_waves waves = {host->cache, layer, .wanted_again = false};
    for (int slot = first; slot < first + count; slot++) {
        const int id = map->expert_in[slot];
        host->layers[layer].experts[id] = rq_network_experts(host->network, layer)[id];
        if (rq_host_tier_of(host, layer, slot) == RQ_TIER_COPY)
            waves.ids[waves.count++] = id;
    }
    if (!host->cache) {
        if (count == 1)
            fill_from_mapping(host, layer, first, host->team.pool);
        else
            rq_pool_for(host->team.pool, count, fill_one, &(filling){host, layer, first});
        return rq_host_outcome(host, NULL, err);
    }
    rq_error why;
    rq_waves_begin(&waves);
    const rq_status status = copy_waves(host, &waves, &why);
    rq_waves_end(&waves);
    return rq_host_outcome(host, status == RQ_OK ? NULL : &why, err);
}

rq_status rq_host_experts_refill(rq_host_experts *host, int layer, int slot, rq_error *err)
{
    return fill_slots(host, layer, slot, 1, err);
}

rq_status rq_host_experts_rebalance(rq_host_experts *host, double seconds, bool *changed,
                                    rq_error *err)
{
    const double end = rq_seconds() + seconds;
    for (rq_swap swap;
         rq_seconds() < end && rq_placement_suggest_copy(&swap, host->placement, host->copied);) {
        rq_placement_swap(host->placement, swap);
        host->moves++;
        if (changed)
            changed[swap.layer] = true;
        RQ_TRY(rq_host_experts_refill(host, swap.layer, swap.host_slot, err));
        RQ_TRY(rq_host_experts_refill(host, swap.layer, swap.gpu_slot, err));
    }
    return rq_host_outcome(host, NULL, err);
}

/* Of a layer, at the start: the copies, and the mapped experts too. */
static size_t loaded_bytes(const rq_host_experts *host, int layer)
{
    const rq_slot_map *map = &host->placement->layers[layer];
    return layer_bytes(host->network, layer,
                       host->cache ? host->copied[layer] : map->experts - map->resident);
}

static rq_status fill_layers(rq_host_experts *host, rq_progress progress, rq_error *err)
{
    size_t total = 0, done = 0, at = 0;
    for (int i = 0; i < host->placement->layer_count; i++)
        total += loaded_bytes(host, i);
    for (int i = 0; i < host->placement->layer_count; i++) {
        const rq_slot_map *map = &host->placement->layers[i];
        memcpy(host->layers[i].experts, rq_network_experts(host->network, i),
               map->experts * sizeof(rq_expert));
        host->layers[i].copies = host->copied[i] ? host->copies.base + at : NULL;
        at += layer_bytes(host->network, i, host->copied[i]);
        RQ_TRY(fill_slots(host, i, map->resident, map->experts - map->resident, err));
        done += loaded_bytes(host, i);
        if (progress.report && total)
            progress.report(progress.user, done, total);
    }
    return RQ_OK;
}

/* ---- Opening ---- */

static void take_scratch(rq_host_experts *host)
{
    rq_arena *arena = &host->scratch;
    const rq_shape *shape = &host->network->shape;
    const int layers = rq_layers_and_stages(host->network);
    const size_t picks = (size_t)host->max_rows * shape->experts_used;
    rq_team_take(&host->team, arena,
                 RQ_MAX(host->max_rows * rq_packed_bytes(shape->width),
                        picks * rq_packed_bytes(shape->expert_width)));
    rq_expert_scratch_take(&host->expert_scratch, arena, picks, shape->expert_width);
    host->hidden = rq_arena_take(arena, picks * shape->expert_width, sizeof(float));
    host->logits = rq_arena_take(arena, (size_t)RQ_DECODE_ROWS * shape->experts, sizeof(float));
    host->copied = rq_arena_take(arena, layers, sizeof *host->copied);
    host->layers = rq_arena_take(arena, layers, sizeof *host->layers);
    for (int i = 0; i < layers; i++) {
        rq_expert *experts = rq_arena_take(arena, shape->experts, sizeof *experts);
        if (host->layers)
            host->layers[i].experts = experts;
    }
}

/* With its scratch measured, and nothing taken. */
static rq_host_experts measure(const rq_network *network, const rq_backend_options *options,
                               int threads)
{
    rq_host_experts host = {network, .team = {.threads = threads, .nodes = 1},
                            .max_rows =
                                RQ_MIN(RQ_MAX(options->max_rows, RQ_DECODE_ROWS), RQ_SHARED_ROWS),
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    take_scratch(&host);
    return host;
}

size_t rq_host_scratch_bytes(const rq_network *network, const rq_backend_options *options)
{
    rq_host machine;
    rq_host_describe(&machine, "");
    return measure(network, options, options->threads > 0 ? options->threads : machine.threads)
        .scratch.used;
}

static rq_status start(rq_host_experts *host, const rq_backend_options *options, rq_error *err)
{
    const rq_expert_options *o = &options->experts;
    if (rq_network_experts(host->network, 0)->down.whole_cols && !o->on_disk &&
        o->copied < o->on_host)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "a shard's experts cannot be read where they are mapped");
    rq_kernels_init(&host->team.kernels, rq_best_target(), options->exact);
    RQ_TRY(rq_arena_reserve(&host->scratch, true, err));
    take_scratch(host);
    for (int i = 0; i < host->placement->layer_count; i++)
        host->copied[i] = rq_copied_slots(host->network, o->on_host, o->copied, i);
    host->copies.used = rq_host_copies_bytes(host->network, o->on_host, o->copied);
    if (host->copies.used)
        RQ_TRY(rq_arena_reserve(&host->copies, true, err));
    if (o->on_disk) {
        RQ_TRY(rq_expert_files_open(&host->files, host->network, err));
        RQ_TRY(rq_expert_cache_open(&host->cache, host->network, host->files, o->cache_bytes, err));
    }
    return fill_layers(host, options->progress, err);
}

rq_status rq_host_experts_open(rq_host_experts **out, const rq_network *network,
                               rq_placement *placement, const rq_backend_options *options,
                               rq_pool *pool, rq_error *err)
{
    rq_host_experts *host = *out = malloc(sizeof *host);
    if (!host)
        return rq_fail_memory(err);
    *host = measure(network, options, rq_pool_threads(pool));
    host->placement = placement;
    host->team.pool = pool;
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
    rq_expert_cache_close(host->cache);
    rq_expert_files_close(host->files);
    rq_arena_release(&host->copies);
    rq_arena_release(&host->scratch);
    free(host);
}

/* ---- For a GPU ---- */

rq_host_tier rq_host_tier_of(const rq_host_experts *host, int layer, int slot)
{
    if (slot < host->placement->layers[layer].resident + host->copied[layer])
        return RQ_TIER_COPY;
    return host->cache ? RQ_TIER_DISK : RQ_TIER_MAPPED;
}

rq_mapping rq_host_experts_memory(const rq_host_experts *host)
{
    return (rq_mapping){host->copies.base, host->copies.size};
}

rq_mapping rq_host_layer_memory(const rq_host_experts *host, int layer)
{
    return (rq_mapping){host->layers[layer].copies,
                        layer_bytes(host->network, layer, host->copied[layer])};
}

const rq_expert *rq_host_expert(const rq_host_experts *host, int layer, int slot)
{
    return &host->layers[layer].experts[host->placement->layers[layer].expert_in[slot]];
}

uint64_t rq_host_disk_bytes(const rq_host_experts *host)
{
    return host->files ? rq_expert_files_bytes(host->files) : 0;
}

/* What is cached, or on its way there, is not read twice. */
static rq_status read_from_disk(rq_tensor *out, uint8_t *to, rq_host_experts *host, int layer,
                                int id, int matrix, rq_error *err)
{
    rq_expert expert = rq_network_experts(host->network, layer)[id];
    rq_cached_expert *held = rq_expert_cache_hold(host->cache, layer, id, RQ_HOLD_IF_THERE);
    if (!held)
        return rq_expert_files_read(out, to, host->files, rq_expert_matrix(&expert, matrix), err);
    const rq_status status = rq_expert_cache_wait(&expert, host->cache, held, err);
    if (status == RQ_OK)
        *out = copy_matrix(to, rq_expert_matrix(&expert, matrix), NULL, rq_copy_to_ring);
    rq_expert_cache_release(host->cache, held, true);
    return status;
}

rq_status rq_host_matrix_read(rq_tensor *out, uint8_t *to, rq_host_experts *host, int layer,
                              int slot, rq_weight_role role, rq_error *err)
{
    const int id = host->placement->layers[layer].expert_in[slot];
    const int matrix = (int)(role - RQ_W_EXPERT_GATE);
    rq_error why;
    if (!rq_is_on_disk(host, layer, id))
        *out = copy_matrix(to, rq_expert_matrix(&host->layers[layer].experts[id], matrix), NULL,
                           rq_copy_to_ring);
    else if (read_from_disk(out, to, host, layer, id, matrix, &why) != RQ_OK)
        return rq_host_outcome(host, &why, err);
    return rq_host_outcome(host, NULL, err);
}
