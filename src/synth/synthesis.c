#include "synth/synthesis.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/parallel.h"

enum {
    STRETCH_BYTES = 1 << 19, /* stays in a core's cache between making and writing */
    /* The starts of a role's windows spread over this many bytes in that many layers. */
    SPREAD_BYTES = 32 << 20,
    SPREAD_LAYERS = 64,
};

static void place_windows(rq_windows *windows, const rq_weight *weight, size_t bytes)
{
    const uint64_t unit = (uint64_t)windows->run.unit_bytes;
    const uint64_t room = SPREAD_BYTES / SPREAD_LAYERS / unit / (uint64_t)weight->count;
    windows->units = bytes / unit;
    windows->stride = RQ_MIN(windows->units, room) | 1; /* odd, so never a whole row's blocks */
    windows->first = (uint64_t)RQ_MAX(weight->layer, 0) * weight->count * windows->stride;
}

static void make_windows(void *context, size_t index, int worker)
{
    (void)worker;
    const rq_synthesis *synthesis = context;
    const rq_shape *shape = &synthesis->model->config.shape;
    const rq_weight *weight = &synthesis->model->weights.items[index];
    const rq_tensor *tensor = weight->tensor;
    rq_windows *codes = &synthesis->windows[2 * index];
    rq_windows *scales = codes + 1;
    const uint64_t seed =
        XXH3_64bits(rq_roles[weight->role].gguf, strlen(rq_roles[weight->role].gguf));
    if (rq_roles[weight->role].official_type == RQ_I64) {
        rq_random_routes(&codes->run, tensor, shape->experts, seed);
    } else {
        const rq_spread spread = rq_preset_spread(weight, shape, synthesis->skewed);
        rq_random_runs(&codes->run, &scales->run, tensor, spread.mean, spread.deviation, seed);
        place_windows(scales, weight, rq_tensor_scale_bytes(tensor));
    }
    place_windows(codes, weight, tensor->rows * rq_tensor_row_bytes(tensor));
}

rq_status rq_synthesis_open(rq_synthesis *out, const rq_synthetic_spec *spec, rq_error *err)
{
    *out = (rq_synthesis){.model = calloc(1, sizeof(rq_model)), .skewed = spec->skewed};
    if (!out->model)
        return rq_fail_memory(err);
    RQ_TRY(rq_preset_describe(out->model, spec, err));
    RQ_TRY(rq_pool_open(&out->pool, spec->threads, err));
    const size_t weights = (size_t)out->model->weights.count;
    out->windows = calloc(2 * weights, sizeof(rq_windows));
    if (!out->windows)
        return rq_fail_memory(err);
    rq_pool_for(out->pool, weights, make_windows, out);
    return RQ_OK;
}

void rq_synthesis_close(rq_synthesis *synthesis)
{
    rq_pool_close(synthesis->pool);
    rq_buffer_free(&synthesis->queue);
    free(synthesis->windows);
    rq_model_close(synthesis->model);
}

uint64_t rq_windows_bytes(const rq_windows *windows)
{
    return windows->units * (uint64_t)windows->run.unit_bytes;
}

void rq_synthesis_queue(rq_synthesis *synthesis, const rq_windows *windows, int matrix, int place,
                        uint64_t offset)
{
    const uint64_t unit = (uint64_t)windows->run.unit_bytes;
    for (uint64_t done = 0; done < windows->units; done += STRETCH_BYTES / unit) {
        const rq_stretch stretch = {&windows->run, windows->first + matrix * windows->stride + done,
                                    RQ_MIN(STRETCH_BYTES / unit, windows->units - done), place,
                                    offset + done * unit};
        rq_buffer_append(&synthesis->queue, &stretch, sizeof stretch);
    }
}

typedef struct {
    const rq_stretch *stretches;
    rq_sink sink;
    void *user;
    uint8_t *scratch; /* [threads][STRETCH_BYTES] */
} maker;

static rq_status make_stretch(void *context, size_t item, int worker, rq_error *err)
{
    const maker *m = context;
    const rq_stretch *s = &m->stretches[item];
    uint8_t *bytes =
        m->sink ? m->scratch + (size_t)worker * STRETCH_BYTES : (uint8_t *)m->user + s->offset;
    rq_random_units(bytes, s->run, s->first, s->count);
    if (!m->sink)
        return RQ_OK;
    return m->sink(m->user, s->place, s->offset, bytes, s->count * s->run->unit_bytes, err);
}

rq_status rq_synthesis_run(rq_synthesis *synthesis, rq_sink sink, void *user, rq_progress progress,
                           rq_error *err)
{
    maker m = {(const rq_stretch *)synthesis->queue.data, sink, user,
               malloc((size_t)rq_pool_threads(synthesis->pool) * STRETCH_BYTES)};
    const size_t count = synthesis->queue.size / sizeof(rq_stretch);
    const rq_status status =
        m.scratch && !synthesis->queue.failed
            ? rq_parallel_for(synthesis->pool, count, make_stretch, &m, progress, err)
            : rq_fail_memory(err);
    free(m.scratch);
    return status;
}
