/* Each type is tried on a sample of each tensor's rows. The model's loss is taken to be the sum of
 * the tensors' relative errors, each times the sensitivity of its role. Starting from the smallest
 * types, bytes then go wherever they lower that sum fastest. */
#include "convert/quantise/fit.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/parallel.h"
#include "convert/writer.h"

enum { SAMPLE_VALUES = 1 << 15 };

static const rq_type candidates[] = {RQ_IQ2_XXS, RQ_IQ2_XS, RQ_Q2_K, RQ_IQ3_XXS, RQ_Q3_K,
                                     RQ_Q4_K,    RQ_Q5_K,   RQ_Q6_K, RQ_Q8_0};

typedef struct {
    rq_type type;
    uint64_t bytes;
    double loss;
} option;

typedef struct {
    option options[RQ_COUNT(candidates) + 1]; /* the last is exact */
    int count, chosen;
} menu;

typedef struct {
    const rq_importance *importance;
    const rq_catalog *files;
    const rq_type *types;
    menu *menus;
} fitter;

/* One weight's share of its role's. */
static double sensitivity(const rq_weights *weights, const rq_weight *weight)
{
    static const double LEAST = 0.8; /* about what the measurement cannot tell from none */
    int sharers = 0;
    for (int i = 0; i < weights->count; i++)
        sharers += weights->items[i].role == weight->role;
    return RQ_MAX(rq_roles[weight->role].sensitivity, LEAST) / sharers;
}

static uint64_t stored_bytes(const rq_weight *weight, rq_type type)
{
    if (rq_roles[weight->role].use == RQ_USE_ON_DISK)
        return 0;
    const rq_tensor matrix = {
        .type = type, .rows = weight->tensor->rows, .cols = weight->tensor->cols};
    return RQ_ROUND_UP(weight->count * rq_tensor_bytes(&matrix), RQ_GGUF_ALIGNMENT);
}

/* Adds one row's weighted squared error in each option to its loss, and returns the row's own. */
static double try_row(menu *m, const float *row, const float *costs, int cols, float *scratch)
{
    uint8_t *bytes = (uint8_t *)(scratch + cols);
    for (int o = 0; o < m->count - 1; o++) {
        const rq_tensor stored = {m->options[o].type, 1, cols, .data = bytes};
        memcpy(scratch, row, cols * sizeof *row);
        rq_encode_rows(bytes, stored.type, scratch, 1, cols, (rq_guidance){.weights = costs});
        rq_tensor_row(scratch, &stored, 0);
        for (int i = 0; i < cols; i++)
            m->options[o].loss +=
                (costs ? costs[i] : 1) * (scratch[i] - row[i]) * (scratch[i] - row[i]);
    }
    double size = 0;
    for (int i = 0; i < cols; i++)
        size += (costs ? costs[i] : 1) * row[i] * row[i];
    return size;
}

/* `scratch` holds three rows, then the costs. */
static rq_status measure(menu *m, const fitter *f, int index, float *scratch, rq_error *err)
{
    const rq_importance *importance = f->importance;
    const rq_weight *weight = &importance->weights->items[index];
    const int parts = importance->entries[index].parts;
    const int cols = weight->tensor->cols;
    const int rows = weight->tensor->rows;
    const int64_t all_rows = (int64_t)weight->count * rows;
    const int samples = (int)RQ_MIN(RQ_MAX(SAMPLE_VALUES / cols, 16), all_rows);
    float *costs = scratch + 3 * cols;
    if (parts)
        rq_importance_costs(costs, importance, index);
    double size = 0;
    for (int i = 0; i < samples; i++) {
        const int64_t at = (2 * i + 1) * all_rows / (2 * samples);
        const int matrix = (int)(at / rows);
        const int row = (int)(at % rows);
        RQ_TRY(rq_read_rows(scratch, weight, matrix, row, 1, RQ_Q8_0, err));
        rq_release_rows(f->files, rq_weight_matrix(weight, matrix), row, 1);
        size += try_row(m, scratch, parts ? costs + at * parts / all_rows * cols : NULL, cols,
                        scratch + cols);
    }
    for (int o = 0; o < m->count && size > 0; o++)
        m->options[o].loss *= sensitivity(importance->weights, weight) / size;
    return RQ_OK;
}

static rq_status make_menu(void *context, size_t index, int worker, rq_error *err)
{
    (void)worker;
    const fitter *f = context;
    const rq_weight *weight = &f->importance->weights->items[index];
    menu *m = &f->menus[index];
    const bool open = f->types[index] == RQ_UNDECIDED;
    const rq_type widest = open ? rq_exact_type(weight) : f->types[index];
    for (size_t i = 0; open && i < RQ_COUNT(candidates); i++)
        if (stored_bytes(weight, candidates[i]) < stored_bytes(weight, widest))
            m->options[m->count++] =
                (option){candidates[i], stored_bytes(weight, candidates[i]), 0};
    m->options[m->count++] = (option){widest, stored_bytes(weight, widest), 0};
    if (m->count == 1)
        return RQ_OK;
    const size_t rows = 3 + (size_t)f->importance->entries[index].parts;
    float *scratch = malloc(rows * weight->tensor->cols * sizeof *scratch);
    const rq_status status =
        scratch ? measure(m, f, (int)index, scratch, err) : rq_fail_memory(err);
    free(scratch);
    return status;
}

/* Makes the change that gains most for each byte and still fits. False if there is none. */
static bool upgrade(menu *menus, int count, uint64_t *spare)
{
    menu *best = NULL;
    int best_option = 0;
    double best_rate = 0;
    for (menu *m = menus; m < menus + count; m++) {
        const option *now = &m->options[m->chosen];
        for (int o = m->chosen + 1; o < m->count; o++) {
            const uint64_t extra = m->options[o].bytes - now->bytes;
            const double rate = (now->loss - m->options[o].loss) / (double)RQ_MAX(extra, 1);
            if (extra <= *spare && rate > best_rate) {
                best = m;
                best_option = o;
                best_rate = rate;
            }
        }
    }
    if (!best)
        return false;
    *spare -= best->options[best_option].bytes - best->options[best->chosen].bytes;
    best->chosen = best_option;
    return true;
}

static rq_status spend(rq_type *types, menu *menus, int count, uint64_t size, uint64_t overhead,
                       rq_error *err)
{
    uint64_t least = overhead;
    for (int i = 0; i < count; i++)
        least += menus[i].options[0].bytes;
    if (least > size)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "the model cannot fit in %" PRIu64 " bytes: the smallest types take %" PRIu64
                       " (%.2f GiB); allow at least that",
                       size, least, (double)least / (1 << 30));
    uint64_t spare = size - least;
    while (upgrade(menus, count, &spare))
        continue;
    for (int i = 0; i < count; i++)
        types[i] = menus[i].options[menus[i].chosen].type;
    return RQ_OK;
}

rq_status rq_fit_types(rq_type *types, const rq_catalog *files, const rq_importance *importance,
                       uint64_t size, uint64_t overhead, rq_pool *pool, rq_progress progress,
                       rq_error *err)
{
    const int count = importance->weights->count;
    fitter f = {importance, files, types, calloc((size_t)count, sizeof(menu))};
    if (!f.menus)
        return rq_fail_memory(err);
    rq_status status = rq_parallel_for(pool, (size_t)count, make_menu, &f, progress, err);
    if (status == RQ_OK)
        status = spend(types, f.menus, count, size, overhead, err);
    free(f.menus);
    return status;
}
