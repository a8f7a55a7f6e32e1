#include "convert/importance.h"

#include <stdlib.h>

#include "convert/linear.h"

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

RQ_VECTORISED static void add_row(const rq_importance_entry *entry, int part, const float *row,
                                  int cols)
{
    float *sums = entry->sums + (size_t)part * cols;
    for (int i = 0; i < cols; i += RQ_LANES) {
        float squares[RQ_LANES];
        for (int j = 0; j < RQ_LANES; j++)
            squares[j] = row[i + j] * row[i + j];
        rq_add_scaled(sums + i, 1, squares, RQ_LANES);
    }
    entry->counts[part]++;
}

typedef struct {
    rq_importance *importance;
    const rq_config *config;
} collector;

/* The output groups are pooled: llama.cpp's quantiser takes only one vector for that matrix. */
static void add_sighting(const rq_importance_entry *entry, const rq_weight *weight,
                         const rq_sighting *seen, int picks)
{
    const int cols = weight->tensor->cols;
    const int inputs = seen->width / cols;
    const bool routed = weight->role->presence == RQ_PER_EXPERT;
    for (int row = 0; row < seen->rows; row++)
        for (int i = 0; i < (routed ? picks : inputs); i++)
            add_row(entry, routed ? seen->picks[row * picks + i] : 0,
                    seen->values + (size_t)row * seen->width + i % inputs * cols, cols);
}

static void see(void *user, const rq_sighting *seen)
{
    const collector *c = user;
    const rq_weights *weights = c->importance->weights;
    for (int i = 0; i < weights->count; i++) {
        const rq_weight *weight = &weights->items[i];
        if (rq_weight_stage(weight, c->config) == seen->layer &&
            rq_weight_site(weight) == seen->site)
            add_sighting(&c->importance->entries[i], weight, seen, c->config->shape.experts_used);
    }
}

/* Shows one pass's progress as part of the whole text's. */
typedef struct {
    rq_progress whole;
    uint64_t before, total;
} pass_progress;

static void report_pass(void *user, uint64_t done, uint64_t total)
{
    (void)total;
    const pass_progress *p = user;
    if (p->whole.report)
        p->whole.report(p->whole.user, p->before + done, p->total);
}

rq_status rq_importance_collect(rq_importance *out, const rq_model *model, const rq_corpus *corpus,
                                rq_progress progress, rq_error *err)
{
    const rq_weights *weights = &model->weights;
    RQ_TRY(rq_importance_start(out, weights, err));
    out->chunk_size = corpus->chunk;
    out->chunks = RQ_CEIL_DIV(corpus->count, corpus->chunk);
    for (int i = 0; i < weights->count; i++)
        if (rq_weight_site(&weights->items[i]) != RQ_SITE_NONE)
            RQ_TRY(rq_importance_add_entry(out, i, weights->items[i].count, err));

    collector c = {out, &model->config};
    const uint64_t layers = (uint64_t)model->config.layers;
    const int capacity = rq_observe_capacity(model, corpus->chunk);
    rq_corpus part = *corpus;
    for (int first = 0; first < corpus->count; first += part.count) {
        pass_progress shown = {progress, layers * first, layers * corpus->count};
        part.tokens = corpus->tokens + first;
        part.count = RQ_MIN(capacity, corpus->count - first);
        RQ_TRY(rq_observe(model, &part, &(rq_watcher){.see = see, .user = &c},
                          (rq_progress){report_pass, &shown}, err));
    }
    return RQ_OK;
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
    const bool shared = rq_weight_site(&importance->weights->items[weight]) == RQ_SITE_EXPERT_INPUT;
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
        if (rq_weight_site(&importance->weights->items[i]) != RQ_SITE_HIDDEN)
            continue;
        for (int part = 0; part < entry->parts; part++)
            unreached += entry->counts[part] == 0;
    }
    return unreached;
}
