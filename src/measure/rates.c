#include "measure/rates.h"

#include <string.h>

#include "backend/cpu/bandwidth.h"
#include "backend/cpu/experts.h"
#include "backend/offload/host_experts.h"
#include "backend/offload/waves.h"
#include "base/clock.h"

enum {
    STAND_IN_BYTES = 512 << 20, /* more than the processor's caches hold */
    ORDINARY_BYTE = 0x70,       /* in every type, it makes numbers that are not subnormal */
    PASSES = 3,
};

static const double DISK_SECONDS = 0.5;

/* Made-up experts of one layer's types, and what one row needs to pass through them. */
typedef struct {
    rq_team team;
    rq_arena memory;
    rq_expert_scratch scratch;
    float *input, *hidden, *out;
    rq_expert experts[RQ_MAX_EXPERTS];
    int count;
} stand_ins;

static rq_tensor take_matrix(rq_arena *arena, rq_tensor like)
{
    const size_t codes = like.rows * rq_tensor_row_bytes(&like);
    uint8_t *bytes = rq_arena_take(arena, 1, codes + rq_tensor_scale_bytes(&like));
    if (bytes) {
        like.data = memset(bytes, ORDINARY_BYTE, codes + rq_tensor_scale_bytes(&like));
        like.scales = like.scales ? bytes + codes : NULL;
    }
    return like;
}

static void take_stand_ins(stand_ins *s, const rq_network *network)
{
    const rq_shape *shape = &network->shape;
    const size_t used = shape->experts_used;
    rq_arena *arena = &s->memory;
    rq_team_take(
        &s->team, arena,
        RQ_MAX(rq_packed_bytes(shape->width), used * rq_packed_bytes(shape->expert_width)));
    rq_expert_scratch_take(&s->scratch, arena, used, shape->expert_width);
    s->input = rq_arena_take(arena, shape->width, sizeof(float));
    s->hidden = rq_arena_take(arena, used * shape->expert_width, sizeof(float));
    s->out = rq_arena_take(arena, used * shape->width, sizeof(float));
    const rq_expert *like = rq_network_experts(network, network->layer_count / 2);
    for (s->count = 0; s->count < shape->experts &&
                       (s->count < shape->experts_used || arena->used < STAND_IN_BYTES);)
        s->experts[s->count++] =
            (rq_expert){take_matrix(arena, like->gate), take_matrix(arena, like->up),
                        take_matrix(arena, like->down)};
}

static double time_products(stand_ins *s, int used)
{
    double best = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        const double start = rq_seconds();
        s->team.bytes = 0;
        for (int first = 0; first + used <= s->count; first += used) {
            int32_t picks[RQ_MAX_EXPERTS_USED];
            for (int i = 0; i < used; i++)
                picks[i] = first + i;
            const rq_routing routing = {s->experts, s->count, picks, 1, used, NULL};
            rq_experts_up(&s->team, &s->scratch, s->hidden, s->input, &routing, 1);
            rq_experts_down(&s->team, &s->scratch, s->out, s->hidden, &routing);
        }
        best = fmax(best, s->team.bytes / (rq_seconds() - start));
    }
    return best;
}

rq_status rq_measure_host_rates(rq_rates *rates, const rq_plan *plan, const rq_network *network,
                                rq_error *err)
{
    stand_ins s = {.team.nodes = 1};
    RQ_TRY(rq_pool_open(&s.team.pool, plan->options.threads, err));
    s.team.threads = rq_pool_threads(s.team.pool);
    rq_kernels_init(&s.team.kernels, rq_best_target(), plan->options.exact);
    take_stand_ins(&s, network);
    rq_status status = rq_arena_reserve(&s.memory, true, err);
    if (status == RQ_OK) {
        take_stand_ins(&s, network);
        rates->host = time_products(&s, network->shape.experts_used);
    }
    rq_arena_release(&s.memory);
    if (status == RQ_OK && plan->on_host)
        status = rq_measure_bandwidth(&rates->device, &s.team, err);
    rq_pool_close(s.team.pool);
    return status;
}

static rq_status read_layer(rq_expert_cache *cache, const rq_network *network, int layer,
                            double end, rq_error *err)
{
    rq_waves waves = {cache, layer, .count = rq_experts_in_layer(network, layer)};
    for (int id = 0; id < waves.count; id++)
        waves.ids[id] = id;
    rq_expert experts[RQ_MAX_EXPERTS];
    rq_status status = RQ_OK;
    rq_waves_begin(&waves);
    do
        status = rq_waves_next(&waves, experts, true, err);
    while (status == RQ_OK && waves.end < waves.count && rq_seconds() < end);
    rq_waves_end(&waves);
    return status;
}

rq_status rq_measure_disk_rate(double *out, const rq_network *network, rq_error *err)
{
    rq_expert_files *files;
    rq_expert_cache *cache;
    RQ_TRY(rq_expert_files_open(&files, network, err));
    const size_t bytes =
        (size_t)RQ_EXPERT_READS * RQ_EXPERT_MATRICES * rq_host_matrix_read_bytes(network);
    rq_status status = rq_expert_cache_open(&cache, network, files, bytes, err);
    const double start = rq_seconds(), end = start + DISK_SECONDS;
    for (int i = 0; status == RQ_OK && i < network->layer_count && (!i || rq_seconds() < end); i++)
        status = read_layer(cache, network, i, end, err);
    rq_expert_cache_close(cache);
    *out = (double)rq_expert_files_bytes(files) / (rq_seconds() - start);
    rq_expert_files_close(files);
    return status;
}
