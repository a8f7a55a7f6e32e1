#include "convert/observe.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

#include "model/forward.h"

#define STREAM_BUDGET ((size_t)4 << 30)
enum { BATCH_ROWS = 512 };

rq_site rq_weight_site(const rq_weight *weight)
{
    static const struct {
        const char *pattern;
        rq_site site;
    } sites[] = {
        {"*_ape.*", RQ_SITE_NONE},
        {"*_tid2eid.*", RQ_SITE_NONE},
        {"*.hc_attn_fn.*", RQ_SITE_ATTENTION_STATE},
        {"*.hc_ffn_fn.*", RQ_SITE_EXPERT_STATE},
        {"*.attn_q_b.*", RQ_SITE_LATENT},
        {"*.attn_output_a.*", RQ_SITE_HEADS},
        {"*.attn_output_b.*", RQ_SITE_GROUPS},
        {"*_down_shexp.*", RQ_SITE_SHARED_HIDDEN},
        {"*_down_exps.*", RQ_SITE_HIDDEN},
        {"*.ffn_*", RQ_SITE_EXPERT_INPUT},
        {"blk.*", RQ_SITE_ATTENTION_INPUT},
        {"output.*", RQ_SITE_HEAD_INPUT},
    };
    for (size_t i = 0; i < RQ_COUNT(sites) && weight->role->rows != RQ_DIM_ONE; i++)
        if (fnmatch(sites[i].pattern, weight->name, 0) == 0)
            return sites[i].site;
    return RQ_SITE_NONE;
}

int rq_weight_stage(const rq_weight *weight, const rq_config *config)
{
    if (weight->layer >= 0)
        return weight->layer;
    return weight->role->offset == offsetof(rq_network, embedding) ? 0 : config->layers - 1;
}

static size_t state_width(const rq_model *model)
{
    return (size_t)RQ_STREAMS * model->config.shape.width;
}

size_t rq_stream_bytes(const rq_model *model, int tokens)
{
    return tokens * state_width(model) * sizeof(float);
}

int rq_observe_capacity(const rq_model *model, int chunk)
{
    const int tokens = (int)(STREAM_BUDGET / rq_stream_bytes(model, 1));
    return RQ_MAX(tokens / chunk, 1) * chunk;
}

typedef struct {
    const rq_model *model;
    const rq_corpus *corpus;
    const rq_watcher *watcher;
    rq_progress progress;
    float *streams; /* [tokens][4 width] between layers */
    float *values;  /* [BATCH_ROWS][the widest site] */
    int32_t *pages; /* 0, 1, 2... */
    int32_t picks[BATCH_ROWS * RQ_MAX_EXPERTS_USED];
    float pick_weights[BATCH_ROWS * RQ_MAX_EXPERTS_USED];

    rq_backend *be;
    int layer, first, rows; /* of the batch in hand */
    int inputs_seen;
    rq_status status; /* the first failure inside the forward pass */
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

static void show(walk *w, rq_site site, rq_activation which)
{
    const rq_shape *shape = &w->model->config.shape;
    const int width = rq_activation_width(shape, 0, which);
    if (!fetch(w, w->values, which))
        return;
    for (int row = 0; which == RQ_ACT_STREAMS && row < w->rows; row++)
        normalise(w->values + (size_t)row * width, width, shape->norm_eps);
    const rq_sighting sighting = {w->layer, site,     w->values,      w->rows,
                                  width,    w->picks, w->pick_weights};
    w->watcher->see(w->watcher->user, &sighting);
}

/* The pass began from the embedding. Past the first layer, the saved streams replace that. */
static void enter_layer(walk *w, const float *streams)
{
    if (w->layer > 0 && w->status == RQ_OK) {
        w->status = w->be->ops->put(w->be, streams, 0, RQ_ACT_STREAMS, w->err);
        w->be->ops->mix(w->be, 0, RQ_MIX_ATTENTION, false);
    }
    show(w, RQ_SITE_ATTENTION_STATE, RQ_ACT_STREAMS);
    show(w, RQ_SITE_ATTENTION_INPUT, RQ_ACT_INPUT);
}

static void on_ready(void *user, rq_backend *be, int layer, rq_activation which)
{
    (void)be;
    walk *w = user;
    float *streams = w->streams + w->first * state_width(w->model);
    switch (which) {
    case RQ_ACT_INPUT:
        if (w->inputs_seen++ == 0)
            enter_layer(w, streams);
        else if (layer == 0)
            show(w, RQ_SITE_EXPERT_STATE, RQ_ACT_STREAMS);
        else if (w->layer == w->model->config.layers - 1)
            show(w, RQ_SITE_HEAD_INPUT, which);
        break;
    case RQ_ACT_PICKS: /* the experts' input waits for these */
        fetch(w, w->picks, which);
        fetch(w, w->pick_weights, RQ_ACT_PICK_WEIGHTS);
        show(w, RQ_SITE_EXPERT_INPUT, RQ_ACT_INPUT);
        show(w, RQ_SITE_SHARED_HIDDEN, RQ_ACT_SHARED_HIDDEN);
        show(w, RQ_SITE_HIDDEN, RQ_ACT_HIDDEN);
        break;
    case RQ_ACT_LATENT:
        show(w, RQ_SITE_LATENT, which);
        break;
    case RQ_ACT_HEADS:
        show(w, RQ_SITE_HEADS, which);
        break;
    case RQ_ACT_GROUPS:
        show(w, RQ_SITE_GROUPS, which);
        break;
    case RQ_ACT_STREAMS:
        fetch(w, streams, which);
        break;
    default:
        break;
    }
}

static rq_status check_finite(const walk *w)
{
    const size_t width = state_width(w->model);
    for (size_t i = w->first * width; i < (w->first + w->rows) * width; i++)
        if (!isfinite(w->streams[i]))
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
        w->inputs_seen = 0;
        const rq_span span = {.position = position, .rows = w->rows, .pages = w->pages};
        const rq_batch batch = {corpus->tokens + w->first, w->rows, &span, 1};
        rq_forward(w->be, network, &batch, &(rq_observer){on_ready, w});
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
    rq_network alone = w->model->network;
    alone.layers += w->layer;
    alone.layer_count = 1;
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

rq_status rq_observe(float *streams, int first_layer, const rq_model *model,
                     const rq_corpus *corpus, const rq_watcher *watcher, rq_progress progress,
                     rq_error *err)
{
    int widest = 0;
    for (int which = 0; which < RQ_ACT_COUNT; which++)
        widest = RQ_MAX(widest, rq_activation_width(&model->config.shape, 0, which));
    const int pages = RQ_CEIL_DIV(corpus->chunk, RQ_PAGE_TOKENS);
    walk w = {
        .model = model, .corpus = corpus, .watcher = watcher, .progress = progress, .err = err};
    w.streams = streams;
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
