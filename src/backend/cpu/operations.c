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

static rq_step step_of(rq_backend *be, int layer)
{
    rq_cpu *cpu = cpu_of(be);
    return (rq_step){cpu, &cpu->network->layers[layer], &cpu->floats[layer], &cpu->layout[layer]};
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

static bool begin(rq_backend *be, const rq_batch *batch, int recipe)
{
    (void)recipe;
    rq_cpu *cpu = cpu_of(be);
    assert(batch->rows <= cpu->options.max_rows);
    const rq_drafter_kind drafter =
        rq_is_for_drafter(batch) ? cpu->network->draft.kind : RQ_DRAFTER_NONE;
    cpu->tokens = batch->tokens;
    cpu->rows = 0;
    cpu->team.prefill = batch->rows > RQ_DECODE_ROWS;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        assert(span->tail < cpu->options.tails);
        assert(span->position + span->rows <= cpu->options.context);
        cpu->team.prefill |= span->rows > RQ_DECODE_SPAN;
        for (int at = span->position; at < span->position + span->rows; at++)
            cpu->places[cpu->rows++] = (rq_place){span, at, rq_window_of(drafter, span, at)};
    }
    assert(cpu->rows == batch->rows);
    memset(cpu->stages, 0, sizeof cpu->stages);
    return false;
}

static void end(rq_backend *be)
{
    (void)be;
}

static rq_status finish(rq_backend *be, rq_error *err)
{
    return atomic_exchange(&cpu_of(be)->not_finite, false) ? rq_fail_not_finite(err) : RQ_OK;
}

static void run_stage(rq_backend *be, int layer, const char *name, void (*operation)(rq_step *))
{
    rq_step step = step_of(be, layer);
    const rq_stage_time start = start_stage(step.cpu, name);
    operation(&step);
    end_stage(step.cpu, start);
}

#define LAYER_OPERATION(name)                                                                      \
    static void run_##name(rq_backend *be, int layer)                                              \
    {                                                                                              \
        run_stage(be, layer, #name, rq_cpu_##name);                                                \
    }
LAYER_OPERATION(project)
LAYER_OPERATION(store)
LAYER_OPERATION(query)
LAYER_OPERATION(select)
LAYER_OPERATION(attend)
LAYER_OPERATION(output_a)
LAYER_OPERATION(output_b)
LAYER_OPERATION(route)
LAYER_OPERATION(experts_up)
LAYER_OPERATION(experts_down)
LAYER_OPERATION(remember)

static void embed(rq_backend *be)
{
    run_stage(be, 0, "embed", rq_cpu_embed);
}

static void mix(rq_backend *be, int layer, rq_mix_site site, bool write_back)
{
    rq_step step = step_of(be, layer);
    const rq_stage_time start = start_stage(step.cpu, __func__);
    rq_cpu_mix(&step, site, write_back);
    end_stage(step.cpu, start);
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
    const rq_product product = {
        cpu->network->head, cpu->logits, cpu->shape.vocab, NULL, NULL, count};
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
    rq_cpu_expect_finite(d->cpu, d->cpu->logits + row * vocab, vocab);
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

static int first_stage(rq_backend *be)
{
    return cpu_of(be)->network->layer_count;
}

static void tap(rq_backend *be, int index)
{
    rq_step step = step_of(be, first_stage(be));
    const rq_stage_time start = start_stage(step.cpu, __func__);
    rq_cpu_tap(&step, index);
    end_stage(step.cpu, start);
}

static void join(rq_backend *be)
{
    run_stage(be, first_stage(be), __func__, rq_cpu_join);
}

static rq_status guess(rq_backend *be, rq_guess *out, const rq_draw *draws, rq_error *err)
{
    rq_step step = step_of(be, first_stage(be));
    const rq_stage_time start = start_stage(step.cpu, __func__);
    rq_cpu_guess(&step, out, draws);
    end_stage(step.cpu, start);
    return finish(be, err);
}

/* The head's input comes with a layer one past the last. */
static size_t activation_bytes(const rq_cpu *cpu, int layer, rq_activation which)
{
    const int ratio = layer < cpu->network->layer_count ? cpu->network->layers[layer].ratio : 0;
    return sizeof(float) * cpu->rows * rq_activation_width(&cpu->shape, ratio, which);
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

static void close_backend(rq_backend *be)
{
    rq_cpu_close(cpu_of(be));
}

const rq_backend_ops rq_cpu_operations = {
    .close = close_backend,
    .begin = begin,
    .end = end,
    .embed = embed,
    .mix = mix,
    .project = run_project,
    .store = run_store,
    .query = run_query,
    .select = run_select,
    .attend = run_attend,
    .output_a = run_output_a,
    .output_b = run_output_b,
    .route = run_route,
    .experts_up = run_experts_up,
    .experts_down = run_experts_down,
    .head = head,
    .draw = draw,
    .logits = logits,
    .finish = finish,
    .tap = tap,
    .join = join,
    .remember = run_remember,
    .guess = guess,
    .get = get,
    .put = put,
    .cache_read = cache_read,
    .cache_write = cache_write,
    .cache_copy = cache_copy,
    .bandwidth = bandwidth,
    .profile = profile,
};
