#include "convert/calibrate/observe.h"

#include <math.h>
#include <stdlib.h>

#include "model/forward.h"

#define CARRIED_BUDGET ((size_t)4 << 30)
enum { BATCH_ROWS = 512 };

int rq_weight_stage(const rq_weight *weight, const rq_config *config)
{
    if (weight->layer >= 0 && weight->role != RQ_W_ENGRAM_TABLE) /* those end the list */
        return weight->layer;
    return weight->role == RQ_W_EMBEDDING ? 0 : config->layers - 1;
}

int rq_observe_capacity(const rq_model *model, int chunk)
{
    const int tokens = (int)(CARRIED_BUDGET / rq_carried_bytes(&model->network, 1));
    return RQ_MAX(tokens / chunk, 1) * chunk;
}

typedef struct {
    const rq_model *model;
    const rq_corpus *corpus;
    const rq_watcher *watcher;
    rq_progress progress;
    rq_carried carried;
    float *values;  /* [BATCH_ROWS][the widest site] */
    int32_t *pages; /* 0, 1, 2... */
    int32_t picks[BATCH_ROWS * RQ_MAX_EXPERTS_USED];
    float pick_weights[BATCH_ROWS * RQ_MAX_EXPERTS_USED];

    rq_layer lone;
    rq_backend *be;
    int layer, first, rows; /* of the batch in hand */
    rq_status status;       /* the first failure inside the forward pass */
    rq_error *err;
} walk;

static bool fetch(walk *w, void *out, rq_activation which)
{
    if (w->status == RQ_OK)
        w->status = w->be->ops->get(w->be, out, 0, which, w->err);
    return w->status == RQ_OK;
}

static void normalise(float *row, int width, float eps)
{
    double squares = 0;
    for (int i = 0; i < width; i++)
        squares += row[i] * row[i];
    const float scale = (float)(1 / sqrt(squares / width + eps));
    for (int i = 0; i < width; i++)
        row[i] *= scale;
}

static void show(walk *w, rq_site site)
{
    const rq_shape *shape = &w->model->config.shape;
    const rq_activation which = rq_site_activation(site);
    const int width = rq_widest_activation(&w->model->network, which);
    if (!fetch(w, w->values, which))
        return;
    for (int row = 0; which == RQ_ACT_STREAMS && row < w->rows; row++)
        normalise(w->values + (size_t)row * width, width, shape->norm_eps);
    const rq_sighting sighting = {w->layer, site,     w->values,      w->rows,
                                  width,    w->picks, w->pick_weights};
    w->watcher->see(w->watcher->user, &sighting);
}

static float *batch_rows_of(const walk *w, rq_activation which)
{
    return rq_carried_rows(&w->carried, &w->lone.plan, which, w->first);
}

static void keep(walk *w, rq_activation which)
{
    if (batch_rows_of(w, which))
        fetch(w, batch_rows_of(w, which), which);
}

/* Candidates are asked for before the indexer that picks them has run, and are ready with its
 * selection. */
static void on_shared(void *user, rq_backend *be, rq_activation which)
{
    walk *w = user;
    const rq_layer_plan *plan = rq_plan_of_layer(&w->model->network, w->layer);
    if (w->status != RQ_OK ||
        (which == RQ_ACT_CANDIDATES && (!plan->candidate_blocks || plan->picks_candidates)))
        return;
    if (rq_is_source_of(plan, which))
        keep(w, which);
    else
        w->status = be->ops->put(be, batch_rows_of(w, which), 0, which, w->err);
    if (which == RQ_ACT_SELECTION && plan->picks_candidates)
        keep(w, RQ_ACT_CANDIDATES);
}

static void on_ready(void *user, rq_backend *be, int layer, rq_site site)
{
    (void)be, (void)layer;
    walk *w = user;
    switch (site) {
    case RQ_SITE_EXPERT_INPUT: /* these wait for the picks */
    case RQ_SITE_SHARED_HIDDEN:
        break;
    case RQ_SITE_HIDDEN:
        fetch(w, w->picks, RQ_ACT_PICKS);
        fetch(w, w->pick_weights, RQ_ACT_PICK_WEIGHTS);
        for (rq_site waited = RQ_SITE_EXPERT_INPUT; waited <= site; waited++)
            show(w, waited);
        break;
    case RQ_SITE_LAYER_OUTPUT:
        keep(w, RQ_ACT_STREAMS);
        keep(w, RQ_ACT_CONTROLS);
        break;
    default:
        if (site != RQ_SITE_HEAD_INPUT || w->layer == w->model->config.layers - 1)
            show(w, site);
    }
}

static rq_status check_finite(const walk *w)
{
    const float *streams = batch_rows_of(w, RQ_ACT_STREAMS);
    for (size_t i = 0; i < (size_t)w->rows * RQ_STREAMS * w->model->config.shape.width; i++)
        if (!isfinite(streams[i]))
            return rq_fail(w->err, RQ_ERR_FORMAT,
                           "layer %d of %s gives NaN or infinity; its weights are damaged, so "
                           "download them again",
                           w->layer, w->model->path.text);
    return RQ_OK;
}

static rq_status pass_tokens(walk *w, const rq_network *network, int batch_rows)
{
    const rq_corpus *corpus = w->corpus;
    for (w->first = 0; w->first < corpus->count; w->first += w->rows) {
        const int position = w->first % corpus->chunk;
        w->rows = RQ_MIN(RQ_MIN(batch_rows, corpus->chunk - position), corpus->count - w->first);
        const rq_span span = {0, position, w->rows, w->pages, corpus->tokens + w->first};
        const rq_batch batch = {corpus->tokens + w->first, w->rows, &span, 1};
        rq_forward(
            w->be, network, &batch,
            &(rq_forward_options){.streams = w->layer ? batch_rows_of(w, RQ_ACT_STREAMS) : NULL,
                                  .controls = w->layer ? batch_rows_of(w, RQ_ACT_CONTROLS) : NULL,
                                  .observe = on_ready,
                                  .share = on_shared,
                                  .user = w});
        RQ_TRY(w->status);
        RQ_TRY(w->be->ops->finish(w->be, w->err));
        RQ_TRY(check_finite(w));
        if (w->progress.report)
            w->progress.report(w->progress.user, (uint64_t)w->layer * corpus->count + w->first,
                               (uint64_t)w->model->config.layers * corpus->count);
    }
    return RQ_OK;
}

static rq_status pass_layer(walk *w)
{
    const rq_watcher *watcher = w->watcher;
    const rq_network alone = rq_lone_layer(&w->lone, &w->model->network, w->layer);
    rq_plan_request request = w->corpus->device;
    request.context = w->corpus->chunk;
    request.model_context = w->model->config.context;
    request.batch_rows = BATCH_ROWS;
    rq_plan plan;
    RQ_TRY(rq_plan_make(&plan, &alone, &request, w->err));
    if (watcher->begin_layer)
        RQ_TRY(watcher->begin_layer(watcher->user, w->layer, w->err));
    RQ_TRY(plan.device->open(&w->be, &alone, &plan.options, w->err));
    const rq_status status = pass_tokens(w, &alone, RQ_MIN(plan.options.max_rows, BATCH_ROWS));
    w->be->ops->close(w->be);
    RQ_TRY(status);
    return watcher->end_layer ? watcher->end_layer(watcher->user, w->layer, w->err) : RQ_OK;
}

static void release_weights(const rq_model *model)
{
    const rq_catalog_file *file = NULL;
    for (size_t i = 0; (file = rq_catalog_file_at(&model->catalog, i)); i++)
        rq_file_release(file->mapping, file->mapping.data, file->mapping.size);
}

rq_status rq_observe(float *carried, int first_layer, const rq_model *model,
                     const rq_corpus *corpus, const rq_watcher *watcher, rq_progress progress,
                     rq_error *err)
{
    int widest = 0;
    for (rq_site site = 0; site < RQ_SITE_COUNT; site++)
        widest = RQ_MAX(widest, rq_widest_activation(&model->network, rq_site_activation(site)));
    const int pages = RQ_CEIL_DIV(corpus->chunk, RQ_PAGE_TOKENS);
    walk w = {
        .model = model, .corpus = corpus, .watcher = watcher, .progress = progress, .err = err};
    w.carried = (rq_carried){&model->network, NULL, corpus->count};
    w.carried.values = carried;
    w.layer = first_layer;
    w.values = malloc((size_t)BATCH_ROWS * widest * sizeof(float));
    w.pages = malloc(pages * sizeof(int32_t));
    rq_status status = w.values && w.pages ? RQ_OK : rq_fail_memory(err);
    for (int i = 0; status == RQ_OK && i < pages; i++)
        w.pages[i] = i;
    for (; status == RQ_OK && w.layer < model->config.layers; w.layer++) {
        status = pass_layer(&w);
        release_weights(model);
    }
    free(w.pages);
    free(w.values);
    return status;
}
