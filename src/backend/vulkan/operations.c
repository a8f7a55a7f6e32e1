/* The table of backend.h: a step from start to end, and what crosses to and from the host. */
#include <assert.h>
#include <stdlib.h>

#include "backend/vulkan/state.h"
#include "base/clock.h"

static rq_vk *vk_of(rq_backend *be)
{
    return (rq_vk *)be;
}

/* A decode step's commands follow from the key and the number of rows. */
static bool begin(rq_backend *be, const rq_batch *batch, int replay_key)
{
    rq_vk *vk = vk_of(be);
    assert(batch->rows <= vk->options.max_rows);
    vk->batch = *batch;
    vk->decoding = batch->rows <= RQ_DECODE_ROWS;
    vk->last_position = 0;
    vk->has_stirring = false;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        vk->decoding &= span->rows <= RQ_DECODE_SPAN;
        vk->last_position = RQ_MAX(vk->last_position, span->position + span->rows - 1);
    }
    rq_vk_stopwatch_clear(&vk->watch);
    rq_vk_send_batch(vk);
    const bool recorded = replay_key && vk->decoding && !vk->options.profile;
    vk->recording_key = recorded ? replay_key * RQ_DECODE_ROWS + batch->rows - 1 : 0;
    return recorded && rq_vk_begin_recording(&vk->queue, vk->recording_key);
}

static void end(rq_backend *be)
{
    rq_vk *vk = vk_of(be);
    rq_vk_run_held(vk);
    if (!vk->recording_key) {
        rq_vk_submit(&vk->queue);
        return;
    }
    rq_vk_end_recording(&vk->queue);
    for (int i = 0; i < vk->network->layer_count && !rq_is_for_drafter(&vk->batch); i++)
        if (vk->layers[i].ngrams)
            rq_vk_send_ngrams(vk, vk->layers[i].ngrams, rq_plan_of_layer(vk->network, i));
    rq_vk_replay(&vk->queue, vk->recording_key);
}

/* The device's failure is final. The others are reported once. */
static rq_status finish(rq_backend *be, rq_error *err)
{
    rq_vk *vk = vk_of(be);
    rq_vk_wait(&vk->queue);
    const bool not_finite = rq_vk_take_alarm(&vk->queue);
    const rq_error *failure =
        vk->queue.failure.status != RQ_OK ? &vk->queue.failure : &vk->read_failure;
    const rq_status status = failure->status;
    vk->read_failure.status = RQ_OK;
    if (status != RQ_OK)
        return rq_fail(err, status, "%s", failure->message);
    return not_finite ? rq_fail_not_finite(err) : RQ_OK;
}

static void expect(rq_backend *be, const rq_batch *batch)
{
    rq_engram_expect(vk_of(be)->engram, batch);
}

#define TIMED(be, name, call)                                                                      \
    do {                                                                                           \
        rq_vk_lap_begin(&vk_of(be)->watch, name);                                                  \
        call;                                                                                      \
        rq_vk_lap_end(&vk_of(be)->watch);                                                          \
    } while (0)

#define LAYER_OPERATION(name, stage)                                                               \
    static void run_##name(rq_backend *be, const rq_##name##_args *args)                           \
    {                                                                                              \
        TIMED(be, stage, rq_vk_run_##name(vk_of(be), args));                                       \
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
    TIMED(be, __func__, rq_vk_run_embed(vk_of(be)));
}

static void sum_experts(rq_backend *be)
{
    TIMED(be, "sum of experts", rq_vk_run_sum_experts(vk_of(be)));
}

static void head(rq_backend *be, const int32_t *rows, int count)
{
    assert(count <= RQ_MAX_LOGIT_ROWS);
    TIMED(be, __func__, rq_vk_run_head(vk_of(be), rows, count));
}

static rq_status draw(rq_backend *be, int32_t *tokens, const rq_draw *draws, int count,
                      rq_error *err)
{
    rq_vk_draw(vk_of(be), tokens, draws, count);
    return finish(be, err);
}

static rq_status guess(rq_backend *be, rq_guess *out, const rq_guess_args *args,
                       const rq_draw *draws, rq_error *err)
{
    rq_vk_guess(vk_of(be), out, args, draws);
    return finish(be, err);
}

static rq_status logits(rq_backend *be, float *out, int first, int count, rq_error *err)
{
    rq_vk *vk = vk_of(be);
    const size_t row_bytes = sizeof(float) * vk->shape.vocab;
    rq_vk_download(&vk->queue, out, vk->scratch.logits + first * row_bytes, count * row_bytes);
    return finish(be, err);
}

static size_t activation_bytes(const rq_vk *vk, int layer, rq_activation which)
{
    return sizeof(float) * vk->batch.rows *
           rq_activation_width(&vk->shape, rq_plan_of_layer(vk->network, layer), which);
}

static rq_status get(rq_backend *be, void *out, int layer, rq_activation which, rq_error *err)
{
    rq_vk *vk = vk_of(be);
    rq_vk_run_held(vk);
    rq_vk_download(&vk->queue, out, rq_vk_activation(vk, which),
                   activation_bytes(vk, layer, which));
    return finish(be, err);
}

static rq_status put(rq_backend *be, const void *in, int layer, rq_activation which, rq_error *err)
{
    rq_vk *vk = vk_of(be);
    rq_vk_run_held(vk);
    vk->has_stirring = false;
    vk->running_norm.to = 0;
    rq_vk_upload(&vk->queue, rq_vk_activation(vk, which), in, activation_bytes(vk, layer, which));
    return err ? finish(be, err) : RQ_OK; /* a failure must not be taken where nobody hears it */
}

static size_t part_bytes(const rq_vk *vk, rq_cache_part part)
{
    return part == RQ_TAILS ? vk->sizes.tail_bytes : vk->sizes.page_bytes;
}

static rq_vk_address cache_at(const rq_vk *vk, rq_cache_range range)
{
    const bool tail = range.part == RQ_TAILS;
    assert(range.index >= 0 && range.index < (tail ? vk->options.tails : vk->options.pages));
    assert(range.offset + range.size <= part_bytes(vk, range.part));
    return (tail ? vk->tails : vk->pages)[range.index] + range.offset;
}

static void cache_read(rq_backend *be, void *out, rq_cache_range range)
{
    rq_vk_download(&vk_of(be)->queue, out, cache_at(vk_of(be), range), range.size);
}

static void cache_write(rq_backend *be, const void *in, rq_cache_range range)
{
    rq_vk_upload(&vk_of(be)->queue, cache_at(vk_of(be), range), in, range.size);
}

static void cache_copy(rq_backend *be, rq_cache_part part, int to, int from)
{
    rq_vk *vk = vk_of(be);
    const size_t size = part_bytes(vk, part);
    rq_vk_copy(&vk->queue, cache_at(vk, (rq_cache_range){part, to, 0, size}),
               cache_at(vk, (rq_cache_range){part, from, 0, size}), size);
}

/* Reads the first slabs, which hold weights, and takes the best of a few tries. */
static rq_status bandwidth(rq_backend *be, double *out, rq_error *err)
{
    enum { TRIES = 4, MOST_SLABS = 4, QUADS_A_THREAD = 16, MOST_GROUPS = 65535 };
    rq_vk *vk = vk_of(be);
    *out = 0;
    for (int i = 0; i < TRIES; i++) {
        RQ_TRY(finish(be, err));
        const double start = rq_seconds();
        double bytes = 0;
        for (const rq_vk_slab *slab = vk->arena.slabs;
             slab < vk->arena.slabs + RQ_MIN(vk->arena.count, MOST_SLABS); slab++) {
            const rq_vk_stream stream = {slab->address, vk->scratch.unheard,
                                         (int)(slab->size / 16)};
            const int groups =
                RQ_MIN(RQ_CEIL_DIV(stream.quads, RQ_VK_THREADS * QUADS_A_THREAD), MOST_GROUPS);
            RQ_VK_RUN(vk, stream, RQ_VK_THREADS, ((rq_vk_grid){groups, 1, 1}), stream);
            bytes += (double)slab->size;
        }
        rq_vk_barrier(&vk->queue);
        rq_vk_wait(&vk->queue);
        *out = fmax(*out, bytes / (rq_seconds() - start));
    }
    return finish(be, err);
}

static int profile(rq_backend *be, rq_stage_time *out, int capacity)
{
    return rq_vk_stopwatch_read(&vk_of(be)->watch, out, capacity);
}

static rq_host_traffic traffic(rq_backend *be)
{
    (void)be;
    return (rq_host_traffic){0};
}

static void close_backend(rq_backend *be)
{
    rq_vk_close(vk_of(be));
}

const rq_backend_ops rq_vk_operations = {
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
};
