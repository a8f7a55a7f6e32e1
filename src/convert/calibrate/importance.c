#include "convert/calibrate/importance.h"

#include <stdlib.h>

/* An expert's own rows count equally with the layer's average once it has seen this many. */
#define PRIOR_ROWS 16.0F
#define LEAST_SHARE 1e-3F /* of the mean, that any column costs */

rq_status rq_importance_start(rq_importance *out, const rq_weights *weights, rq_error *err)
{
    *out = (rq_importance){weights, .entries = calloc(weights->count, sizeof *out->entries)};
    return out->entries ? RQ_OK : rq_fail_memory(err);
}

rq_status rq_importance_add_entry(rq_importance *importance, int weight, int parts, rq_error *err)
{
    const size_t values = (size_t)parts * importance->weights->items[weight].tensor->cols;
    float *sums = calloc(values + parts, sizeof *sums);
    if (!sums)
        return rq_fail_memory(err);
    free(importance->entries[weight].sums);
    importance->entries[weight] = (rq_importance_entry){parts, sums, sums + values};
    return RQ_OK;
}

void rq_importance_free(rq_importance *importance)
{
    for (int i = 0; importance->entries && i < importance->weights->count; i++)
        free(importance->entries[i].sums);
    free(importance->entries);
    *importance = (rq_importance){0};
}

size_t rq_importance_bytes(const rq_importance *importance, int weight)
{
    const size_t cols = (size_t)importance->weights->items[weight].tensor->cols;
    return importance->entries[weight].parts * (cols + 1) * sizeof(float);
}

void rq_importance_costs(float *out, const rq_importance *importance, int weight)
{
    const rq_importance_entry *entry = &importance->entries[weight];
    const size_t cols = (size_t)importance->weights->items[weight].tensor->cols;
    double rows = 0;
    double total = 0;
    for (int part = 0; part < entry->parts; part++)
        rows += entry->counts[part];
    for (size_t i = 0; i < entry->parts * cols; i++)
        total += entry->sums[i];
    /* Experts share the columns of their input, but each has hidden values of its own. */
    const bool shared =
        rq_roles[importance->weights->items[weight].role].input == RQ_SITE_EXPERT_INPUT;
    const double mean = total > 0 && rows > 0 ? total / rows / (double)cols : 1;
    for (size_t col = 0; col < cols; col++) {
        double pooled = PRIOR_ROWS * mean;
        for (int part = 0; shared && part < entry->parts; part++)
            pooled += entry->sums[part * cols + col];
        const double prior = pooled / (PRIOR_ROWS + (shared ? rows : 0));
        for (int part = 0; part < entry->parts; part++) {
            const double sum = entry->sums[part * cols + col] + PRIOR_ROWS * prior;
            out[part * cols + col] =
                (float)(sum / (entry->counts[part] + PRIOR_ROWS) / mean) + LEAST_SHARE;
        }
    }
}

int rq_importance_unreached(const rq_importance *importance)
{
    int unreached = 0;
    for (int i = 0; i < importance->weights->count; i++) {
        const rq_importance_entry *entry = &importance->entries[i];
        if (rq_roles[importance->weights->items[i].role].input != RQ_SITE_HIDDEN)
            continue;
        for (int part = 0; part < entry->parts; part++)
            unreached += entry->counts[part] == 0;
    }
    return unreached;
}
