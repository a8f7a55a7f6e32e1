/* The table of backend.h. The CPU queues nothing: an operation is done when its call returns. */
#include <assert.h>

#include "backend/cpu/bandwidth.h"
#include "backend/cpu/sample.h"
#include "backend/cpu/state.h"
#include "base/clock.h"

static rq_cpu *cpu_of(rq_backend *be)
{
    return (rq_cpu *)be;
}

static rq_cpu_op op_in(rq_backend *be, const rq_layer_plan *plan)
{
    return (rq_cpu_op){cpu_of(be), plan, &cpu_of(be)->layout[plan->layer]};
}

/* For the operations that belong to no layer. */
static rq_cpu_op op_outside(rq_backend *be)
{
    return op_in(be, rq_plan_of_layer(cpu_of(be)->network, 0));
}

static rq_stage_time start_stage(const rq_cpu *cpu, const char *name)
{
    return (rq_stage_time){name, rq_seconds(), cpu->team.bytes, cpu->team.flops};
}

/* Stages are listed as they first come, and known by the address of their name. */
static void end_stage(rq_cpu *cpu, rq_stage_time start)
{
    rq_stage_time *stage = cpu->stages;
    while (stage->name && stage->name != start.name)
        stage++;
    stage->name = start.name;
    stage->seconds += rq_seconds() - start.seconds;
    stage->bytes += cpu->team.bytes - start.bytes;
    stage->flops += cpu->team.flops - start.flops;
}

static int profile(rq_backend *be, rq_stage_time *out, int capacity)
{
    const rq_cpu *cpu = cpu_of(be);
    int count = 0;
    for (; cpu->options.profile && count < capacity && cpu->stages[count].name; count++)
        out[count] = cpu->stages[count];
    return count;
}

static bool begin(rq_backend *be, const rq_batch *batch, int replay_key)
{
    (void)replay_key;
    rq_cpu *cpu = cpu_of(be);
    assert(batch->rows <= cpu->options.max_rows);
    cpu->batch = *batch;
    cpu->rows = 0;
    cpu->team.prefill = batch->rows > RQ_DECODE_ROWS;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        assert(span->tail < cpu->options.tails);
        assert(span->position + span->rows <= cpu->options.context);
        cpu->team.prefill |= span->rows > RQ_DECODE_SPAN;
        for (int at = span->position; at < span->position + span->rows; at++)
            cpu->places[cpu->rows++] =
                (rq_cpu_place){span, at, rq_window_of(cpu->network, span, at)};
    }
    assert(cpu->rows == batch->rows);
    memset(cpu->stages, 0, sizeof cpu->stages);
    if (cpu->tiers)
        rq_cpu_tiers_begin(cpu->tiers, batch, &cpu->failure);
    return false;
}

static void end(rq_backend *be)
{
    (void)be;
}

static rq_status finish(rq_backend *be, rq_error *err)
{
    rq_cpu *cpu = cpu_of(be);
    const bool not_finite = atomic_exchange(&cpu->not_finite, false);
    const rq_status status = cpu->failure.status;
    cpu->failure.status = RQ_OK;
    if (status != RQ_OK)
        return rq_fail(err, status, "%s", cpu->failure.message);
    return not_finite ? rq_fail_not_finite(err) : RQ_OK;
}

static void expect(rq_backend *be, const rq_batch *batch)
{
    rq_engram_expect(cpu_of(be)->engram, batch);
}

#define TIMED(op, name, call)                                                                      \
    do {                                                                                           \
        const rq_stage_time start = start_stage((op).cpu, name);                                   \
        call;                                                                                      \
        end_stage((op).cpu, start);                                                                \
    } while (0)

#define LAYER_OPERATION(name, stage)                                                               \
    static void run_##name(rq_backend *be, const rq_##name##_args *args)                           \
    {                                                                                              \
        rq_cpu_op op = op_in(be, args->plan);                                                      \
        TIMED(op, stage, rq_cpu_##name(&op, args));                                                \
    }
LAYER_OPERATION(mix, "hyper-connections")
LAYER_OPERATION(multiply, args->name)
LAYER_OPERATION(store, "cache rows")
LAYER_OPERATION(store_index, "index rows")
LAYER_OPERATION(select, "indexer")
LAYER_OPERATION(attend, "attention")
LAYER_OPERATION(route, "routing")
LAYER_OPERATION(look_up, "Engram's rows")
LAYER_OPERATION(recall, "Engram's gate")
LAYER_OPERATION(tap, "drafter's taps")
LAYER_OPERATION(join, "drafter's input")
LAYER_OPERATION(remember, "drafter's rows")

static void embed(rq_backend *be)
{
    rq_cpu_op op = op_outside(be);
    TIMED(op, __func__, rq_cpu_embed(&op));
}

static void sum_experts(rq_backend *be)
{
    rq_cpu_op op = op_in(be, cpu_of(be)->routed);
    TIMED(op, "sum of experts", rq_cpu_sum_experts(&op));
}

static void sum(rq_backend *be)
{
    rq_cpu *cpu = cpu_of(be);
    rq_peers *peers = cpu->options.peers;
    if (!peers)
        return;
    const rq_stage_time start = start_stage(cpu, "sum over ranks");
    peers->sum(peers, cpu->activations[RQ_ACT_OUTPUT], cpu->rows, cpu->team.prefill);
    end_stage(cpu, start);
}

static void head(rq_backend *be, const int32_t *rows, int count)
{
    rq_cpu *cpu = cpu_of(be);
    assert(count <= RQ_MAX_LOGIT_ROWS);
    const rq_stage_time start = start_stage(cpu, __func__);
    const size_t width = cpu->shape.width;
    const float *input = cpu->activations[RQ_ACT_INPUT];
    for (int i = 0; i < count; i++)
        memcpy(cpu->head_input + i * width, input + rows[i] * width, width * sizeof(float));
    const rq_cpu_product product = {
        cpu->network->weights[RQ_W_HEAD], cpu->logits, cpu->shape.vocab, NULL, NULL, count};
    rq_multiply(&cpu->team, cpu->head_input, count, &product, 1);
    end_stage(cpu, start);
}

typedef struct {
    rq_cpu *cpu;
    int32_t *tokens;
    const rq_draw *draws;
} drawing;

static void draw_row(void *context, size_t row, int worker)
{
    const drawing *d = context;
    const int vocab = d->cpu->shape.vocab;
    const rq_cpu_op op = op_outside(&d->cpu->base);
    rq_cpu_expect_finite(&op, d->cpu->logits + row * vocab, vocab);
    d->tokens[row] = rq_sample(d->cpu->logits + row * vocab, vocab, &d->draws[row],
                               d->cpu->workers[worker].values);
}

static rq_status draw(rq_backend *be, int32_t *tokens, const rq_draw *draws, int count,
                      rq_error *err)
{
    rq_cpu *cpu = cpu_of(be);
    const rq_stage_time start = start_stage(cpu, __func__);
    rq_pool_for(cpu->team.pool, count, draw_row, &(drawing){cpu, tokens, draws});
    end_stage(cpu, start);
    return finish(be, err);
}

static rq_status logits(rq_backend *be, float *out, int first, int count, rq_error *err)
{
    const size_t vocab = cpu_of(be)->shape.vocab;
    memcpy(out, cpu_of(be)->logits + first * vocab, count * vocab * sizeof(float));
    return finish(be, err);
}

static rq_status guess(rq_backend *be, rq_guess *out, const rq_guess_args *args,
                       const rq_draw *draws, rq_error *err)
{
    rq_cpu_op op = op_outside(be);
    TIMED(op, __func__, rq_cpu_guess(&op, out, args, draws));
    return finish(be, err);
}

static size_t activation_bytes(const rq_cpu *cpu, int layer, rq_activation which)
{
    return sizeof(float) * cpu->rows *
           rq_activation_width(&cpu->shape, rq_plan_of_layer(cpu->network, layer), which);
}

static rq_status get(rq_backend *be, void *out, int layer, rq_activation which, rq_error *err)
{
    memcpy(out, cpu_of(be)->activations[which], activation_bytes(cpu_of(be), layer, which));
    return finish(be, err);
}

static rq_status put(rq_backend *be, const void *in, int layer, rq_activation which, rq_error *err)
{
    memcpy(cpu_of(be)->activations[which], in, activation_bytes(cpu_of(be), layer, which));
    return finish(be, err);
}

static size_t part_bytes(const rq_cpu *cpu, rq_cache_part part)
{
    return part == RQ_TAILS ? cpu->sizes.tail_bytes : cpu->sizes.page_bytes;
}

static uint8_t *cache_at(const rq_cpu *cpu, rq_cache_range range)
{
    const bool tail = range.part == RQ_TAILS;
    assert(range.index >= 0 && range.index < (tail ? cpu->options.tails : cpu->options.pages));
    assert(range.offset + range.size <= part_bytes(cpu, range.part));
    return (tail ? cpu->tails : cpu->pages) + range.index * part_bytes(cpu, range.part) +
           range.offset;
}

static void cache_read(rq_backend *be, void *out, rq_cache_range range)
{
    memcpy(out, cache_at(cpu_of(be), range), range.size);
}

static void cache_write(rq_backend *be, const void *in, rq_cache_range range)
{
    memmove(cache_at(cpu_of(be), range), in, range.size);
}

static void cache_copy(rq_backend *be, rq_cache_part part, int to, int from)
{
    const size_t size = part_bytes(cpu_of(be), part);
    cache_write(be, cache_at(cpu_of(be), (rq_cache_range){part, from, 0, size}),
                (rq_cache_range){part, to, 0, size});
}

static rq_status bandwidth(rq_backend *be, double *out, rq_error *err)
{
    return rq_measure_bandwidth(out, &cpu_of(be)->team, err);
}

static rq_host_traffic traffic(rq_backend *be)
{
    return cpu_of(be)->tiers ? rq_cpu_tiers_traffic(cpu_of(be)->tiers) : (rq_host_traffic){0};
}

static void close_backend(rq_backend *be)
{
    rq_cpu_close(cpu_of(be));
}

const rq_backend_ops rq_cpu_operations = {
    .close = close_backend,
    .begin = begin,
    .end = end,
    .embed = embed,
    .mix = run_mix,
    .multiply = run_multiply,
    .store = run_store,
    .select = run_select,
    .attend = run_attend,
    .route = run_route,
    .sum_experts = sum_experts,
    .head = head,
    .draw = draw,
    .logits = logits,
    .finish = finish,
    .tap = run_tap,
    .join = run_join,
    .remember = run_remember,
    .guess = guess,
    .get = get,
    .put = put,
    .cache_read = cache_read,
    .cache_write = cache_write,
    .cache_copy = cache_copy,
    .bandwidth = bandwidth,
    .profile = profile,
    .traffic = traffic,
    .store_index = run_store_index,
    .look_up = run_look_up,
    .recall = run_recall,
    .expect = expect,
    .sum = sum,
};
