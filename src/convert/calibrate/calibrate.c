#include "convert/calibrate/calibrate.h"

#include <stdlib.h>
#include <string.h>

#include "convert/calibrate/calibrate_experts.h"

enum { MAX_PARTS = 256 }; /* output groups */

/* The inputs at one site. It has no parts if no weight of the layer needs them. */
typedef struct {
    rq_covariance parts[MAX_PARTS];
    rq_guidance guidance[MAX_PARTS];
    int part_count;
} site_statistics;

typedef struct {
    rq_writer *writer;
    const rq_model *model;
    int end; /* the weight after the layer's last */
    site_statistics sites[RQ_SITE_COUNT];
    rq_expert_traffic traffic; /* its first_weight is 0 if the experts need no guidance */
    const rq_sighting *seen;
    int unreached;
} calibration;

static void forget_sites(calibration *c)
{
    for (site_statistics *site = c->sites; site < c->sites + RQ_SITE_COUNT; site++)
        while (site->part_count)
            rq_covariance_free(&site->parts[--site->part_count]);
}

static rq_status watch_site(calibration *c, rq_site which, int cols, rq_error *err)
{
    site_statistics *site = &c->sites[which];
    const int parts = which == RQ_SITE_HEADS ? c->model->config.shape.groups : 1;
    while (site->part_count < parts)
        RQ_TRY(rq_covariance_open(&site->parts[site->part_count++], cols, err));
    return RQ_OK;
}

static rq_status begin_layer(void *user, int layer, rq_error *err)
{
    calibration *c = user;
    const rq_weights *weights = c->writer->weights;
    const rq_config *config = &c->model->config;
    c->traffic.rows = c->traffic.first_weight = 0;
    c->traffic.swiglu_limit = c->model->network.layers[layer].plan.swiglu_limit;
    for (; c->end < weights->count; c->end++) {
        const rq_weight *weight = &weights->items[c->end];
        if (rq_weight_stage(weight, config) != layer)
            break;
        if (c->end < c->writer->done || !rq_is_guided(c->writer, c->end))
            continue;
        if (!rq_is_routed(weight->role)) {
            RQ_TRY(watch_site(c, rq_roles[weight->role].input, weight->tensor->cols, err));
            continue;
        }
        c->traffic.first_weight = c->end - (int)(weight->role - RQ_W_EXPERT_GATE);
        RQ_TRY(watch_site(c, RQ_SITE_EXPERT_INPUT, config->shape.width, err));
    }
    return RQ_OK;
}

static void add_strip(void *context, size_t item, int worker)
{
    (void)worker;
    calibration *c = context;
    const rq_sighting *seen = c->seen;
    rq_covariance *parts = c->sites[seen->site].parts;
    const int col = (int)item * RQ_COVARIANCE_STRIP;
    const int first = col % parts->cols;
    rq_covariance_add_strip(&parts[col / parts->cols], first, seen->values + (col - first),
                            (size_t)seen->width, seen->rows);
}

static void keep_traffic(rq_expert_traffic *traffic, const rq_sighting *seen)
{
    const size_t before = (size_t)traffic->rows * traffic->picks_a_row;
    const size_t picks = (size_t)seen->rows * traffic->picks_a_row;
    memcpy(traffic->inputs + (size_t)traffic->rows * seen->width, seen->values,
           (size_t)seen->rows * seen->width * sizeof(float));
    memcpy(traffic->picks + before, seen->picks, picks * sizeof(int32_t));
    memcpy(traffic->pick_weights + before, seen->pick_weights, picks * sizeof(float));
    traffic->rows += seen->rows;
}

static void see(void *user, const rq_sighting *seen)
{
    calibration *c = user;
    site_statistics *site = &c->sites[seen->site];
    if (seen->site == RQ_SITE_EXPERT_INPUT)
        keep_traffic(&c->traffic, seen);
    if (!site->part_count)
        return;
    c->seen = seen;
    rq_pool_for(c->writer->pool, (size_t)(seen->width / RQ_COVARIANCE_STRIP), add_strip, c);
    for (int part = 0; part < site->part_count; part++)
        site->parts[part].rows += seen->rows;
}

static void make_guidance(void *context, size_t item, int worker)
{
    (void)worker;
    site_statistics *site = &((calibration *)context)->sites[item % RQ_SITE_COUNT];
    const size_t part = item / RQ_SITE_COUNT;
    if (part < (size_t)site->part_count)
        site->guidance[part] = rq_covariance_guide(&site->parts[part], NULL, NULL);
}

static int count_unreached(const rq_expert_traffic *traffic, int experts)
{
    bool reached[RQ_MAX_EXPERTS] = {0};
    for (int i = 0; i < traffic->rows * traffic->picks_a_row; i++) {
        experts -= !reached[traffic->picks[i]];
        reached[traffic->picks[i]] = true;
    }
    return experts;
}

/* The experts come first, since they borrow sums that then turn into guidance. */
static rq_status end_layer(void *user, int layer, rq_error *err)
{
    (void)layer;
    calibration *c = user;
    rq_writer *writer = c->writer;
    const rq_shape *shape = &c->model->config.shape;
    c->unreached += count_unreached(&c->traffic, shape->experts);
    if (c->traffic.first_weight)
        RQ_TRY(rq_calibrate_experts(writer, &c->traffic, err));
    rq_pool_for(writer->pool, (size_t)RQ_SITE_COUNT * shape->groups, make_guidance, c);
    for (int i = writer->done; i < c->end; i++) {
        const rq_weight *weight = &writer->weights->items[i];
        if (rq_is_routed(weight->role) && c->traffic.first_weight)
            continue;
        const site_statistics *site = &c->sites[rq_roles[weight->role].input];
        RQ_TRY(rq_is_guided(writer, i)
                   ? rq_writer_weight(writer, i, site->guidance, site->part_count, err)
                   : rq_writer_weight(writer, i, &(rq_guidance){0}, 1, err));
    }
    forget_sites(c);
    return rq_writer_advance(writer, c->end, err);
}

rq_status rq_calibrate(int *unreached, rq_writer *writer, const rq_model *model,
                       const rq_corpus *corpus, rq_progress progress, rq_error *err)
{
    calibration *c = calloc(1, sizeof *c);
    if (!c)
        return rq_fail_memory(err);
    const rq_shape *shape = &model->config.shape;
    const size_t picks = (size_t)corpus->count * shape->experts_used;
    rq_expert_traffic *traffic = &c->traffic;
    c->writer = writer;
    c->model = model;
    *traffic = (rq_expert_traffic){
        .picks_a_row = shape->experts_used,
        .inputs = malloc((size_t)corpus->count * shape->width * sizeof(float)),
        .picks = malloc(picks * sizeof(int32_t)),
        .pick_weights = malloc(picks * sizeof(float)),
        .layer = c->sites[RQ_SITE_EXPERT_INPUT].parts,
    };
    float *carried = malloc(rq_carried_bytes(&model->network, corpus->count));
    const rq_watcher watcher = {see, begin_layer, end_layer, c};
    const rq_status status = carried && traffic->inputs && traffic->picks && traffic->pick_weights
                                 ? rq_observe(carried, 0, model, corpus, &watcher, progress, err)
                                 : rq_fail_memory(err);
    *unreached = c->unreached;
    forget_sites(c);
    free(carried);
    free(traffic->inputs);
    free(traffic->picks);
    free(traffic->pick_weights);
    free(c);
    return status;
}
