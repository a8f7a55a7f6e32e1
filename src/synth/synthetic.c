/* A synthetic model in memory. */
#include "synth/synthetic.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/host.h"
#include "base/os.h"
#include "model/drafter/drafter.h"
#include "model/load/tables.h"
#include "synth/synthesis.h"

enum { ALIGNMENT = 64 };

/* Where the matrices of one rq_windows lie: matrix i at start + i step. */
typedef struct {
    uint64_t start, step;
    rq_windows pool; /* for the first user of a run: one window that covers all its users' */
    uint64_t pool_start;
} placement;

static uint64_t take(uint64_t *used, uint64_t bytes)
{
    const uint64_t start = *used;
    *used += RQ_ROUND_UP(bytes, ALIGNMENT);
    return start;
}

static int matrix_count(const rq_synthesis *synthesis, int index)
{
    return synthesis->model->weights.items[index / 2].count;
}

static uint64_t place_apart(placement *places, int count, rq_synthesis *synthesis)
{
    uint64_t used = 0;
    for (int i = 0; i < count; i++) {
        const rq_windows *windows = &synthesis->windows[i];
        places[i].step = rq_windows_bytes(windows);
        places[i].start = take(&used, places[i].step * matrix_count(synthesis, i));
        for (int m = 0; m < matrix_count(synthesis, i); m++)
            rq_synthesis_queue(synthesis, windows, m, 0, places[i].start + m * places[i].step);
    }
    return used;
}

static bool same_run(const rq_random_run *a, const rq_random_run *b)
{
    return a->seed == b->seed && a->type == b->type &&
           memcmp(a->levels, b->levels, sizeof a->levels) == 0;
}

static int first_user(const rq_windows *windows, int index)
{
    int first = 0;
    while (!same_run(&windows[first].run, &windows[index].run))
        first++;
    return first;
}

static uint64_t place_overlapping(placement *places, int count, rq_synthesis *synthesis)
{
    const rq_windows *windows = synthesis->windows;
    for (int i = 0; i < count; i++) {
        const rq_windows *w = &windows[i];
        rq_windows *pool = &places[first_user(windows, i)].pool;
        const uint64_t end = w->first + (matrix_count(synthesis, i) - 1) * w->stride + w->units;
        pool->run = w->run;
        pool->units = RQ_MAX(pool->units, w->units ? end : 0);
    }
    uint64_t used = 0;
    for (int i = 0; i < count; i++) {
        const uint64_t unit = (uint64_t)windows[i].run.unit_bytes;
        places[i].pool_start = take(&used, rq_windows_bytes(&places[i].pool));
        rq_synthesis_queue(synthesis, &places[i].pool, 0, 0, places[i].pool_start);
        places[i].start = places[first_user(windows, i)].pool_start + windows[i].first * unit;
        places[i].step = windows[i].stride * unit;
    }
    return used;
}

static rq_status map_memory(rq_mapping *out, uint64_t bytes, bool engram, rq_error *err)
{
    rq_host host;
    rq_host_describe(&host, "");
    void *memory = bytes <= host.free_bytes ? mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                            : MAP_FAILED;
    if (memory == MAP_FAILED)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "the synthetic model does not fit: it needs %.1f GB of memory, and %.1f GB "
                       "are free; ask for fewer --layers or --experts%s",
                       (double)bytes / 1e9, (double)host.free_bytes / 1e9,
                       engram ? ", or a smaller --engram-size" : "");
    rq_memory_advise(memory, bytes, RQ_ADVISE_HUGE_PAGES);
    *out = (rq_mapping){memory, bytes};
    return RQ_OK;
}

static rq_status fill_model(rq_synthesis *synthesis, placement *places, bool overlap, rq_error *err)
{
    rq_model *model = synthesis->model;
    const int count = 2 * model->weights.count;
    const uint64_t bytes = (overlap ? place_overlapping : place_apart)(places, count, synthesis);
    RQ_TRY(map_memory(&model->memory, bytes, model->network.token_classes != NULL, err));
    for (int i = 0; i < count; i++) {
        for (int m = 0; synthesis->windows[i].units && m < matrix_count(synthesis, i); m++) {
            rq_tensor *matrix = rq_weight_matrix(&model->weights.items[i / 2], m);
            *(i % 2 ? &matrix->scales : &matrix->data) =
                model->memory.data + places[i].start + m * places[i].step;
        }
    }
    RQ_TRY(rq_synthesis_run(synthesis, NULL, (void *)model->memory.data, (rq_progress){0}, err));
    rq_list_as_llama_cpp(&model->weights);
    RQ_TRY(rq_multiply_engram_norms(&model->engram_norms, &model->network, err));
    if (model->drafter)
        rq_drafter_follow_model(model->drafter, model);
    return RQ_OK;
}

static void note_origin(rq_origin *out, const rq_synthetic_spec *spec)
{
    *out = (rq_origin){.layers = spec->layers,
                       .experts = spec->experts,
                       .vocab = spec->vocab,
                       .engram_bytes = spec->engram_bytes,
                       .skewed = spec->skewed,
                       .overlap_experts = spec->overlap_experts,
                       .drafter = spec->drafter};
    snprintf(out->preset, sizeof out->preset, "%s", spec->name);
}

rq_status rq_synthetic_open_origin(rq_model **out, const rq_origin *origin, rq_error *err)
{
    const rq_synthetic_spec spec = {.name = origin->preset,
                                    .layers = origin->layers,
                                    .experts = origin->experts,
                                    .vocab = origin->vocab,
                                    .engram_bytes = origin->engram_bytes,
                                    .skewed = origin->skewed,
                                    .overlap_experts = origin->overlap_experts,
                                    .drafter = origin->drafter};
    return rq_synthetic_open(out, &spec, err);
}

rq_status rq_synthetic_open(rq_model **out, const rq_synthetic_spec *spec, rq_error *err)
{
    *out = NULL;
    rq_synthesis synthesis;
    rq_status status = rq_synthesis_open(&synthesis, spec, err);
    if (status == RQ_OK) {
        placement *places = calloc(2 * (size_t)synthesis.model->weights.count, sizeof *places);
        status = places ? fill_model(&synthesis, places, spec->overlap_experts, err)
                        : rq_fail_memory(err);
        free(places);
    }
    if (status == RQ_OK) {
        *out = synthesis.model;
        note_origin(&synthesis.model->origin, spec);
        synthesis.model = NULL;
    }
    rq_synthesis_close(&synthesis);
    return status;
}
