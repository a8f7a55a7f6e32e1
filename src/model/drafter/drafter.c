/* Lays a drafter out, with the names that its file's dialect gives the tensors. */
#include "model/drafter/drafter.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/arch_v4.h"
#include "model/arch_v41.h"

typedef struct {
    rq_drafter *drafter;
    rq_drafter_dialect dialect;
    rq_error *err;
} lister;

const char *rq_drafter_name(rq_drafter_kind kind)
{
    return kind == RQ_DRAFTER_MTP ? "MTP" : "DSpark";
}

/* `block` is the number in llama.cpp's names, or -1 for names with none. */
static rq_name_prefix prefix_of(const lister *l, int block, int stage)
{
    rq_name_prefix prefix = {.layer = block < 0 ? -1 : l->drafter->network.layer_count + stage};
    snprintf(prefix.official, sizeof prefix.official, "mtp.%d.", stage);
    if (l->dialect == RQ_DIALECT_DS4)
        snprintf(prefix.gguf, sizeof prefix.gguf, "mtp.%d.", stage);
    else if (block >= 0)
        snprintf(prefix.gguf, sizeof prefix.gguf, "blk.%d.", block);
    return prefix;
}

/* Lists the roles from `first` to `last`. Outside the layers, ds4 keeps the official names. */
static rq_status add_roles(const lister *l, rq_weight_role first, rq_weight_role last,
                           rq_name_prefix prefix)
{
    rq_weights *weights = &l->drafter->weights;
    for (rq_weight_role role = first; role <= last; role++) {
        const char *official = rq_roles[role].official;
        RQ_TRY(rq_role_lay_out(&l->drafter->network, weights, RQ_NO_LAYER, role, &prefix, l->err));
        if (l->dialect == RQ_DIALECT_DS4)
            snprintf(weights->items[weights->count - 1].name, RQ_WEIGHT_NAME, "%.16s%s%s",
                     prefix.gguf, official, strstr(official, ".weight") ? "" : ".weight");
    }
    return RQ_OK;
}

/* Stages are layers with no compression and scored routing, numbered from `first_block`. */
static rq_status add_stages(const lister *l, int first_block)
{
    rq_drafter *d = l->drafter;
    rq_config *config = &d->config;
    rq_draft_network *draft = &d->network.draft;
    const float limit = config->swiglu_limits[0];
    config->layers = first_block + draft->stages;
    config->hash_layers = RQ_MIN(config->hash_layers, first_block);
    if (draft->experts) {
        config->shape.experts = draft->experts;
        config->shape.experts_used = draft->experts_used;
    }
    for (int stage = 0; stage < draft->stages; stage++) {
        const int block = first_block + stage;
        const rq_name_prefix prefix = prefix_of(l, block, stage);
        config->ratios[block] = config->v41.engram_rows[block] = 0;
        config->swiglu_limits[block] = config->shared_swiglu_limits[block] = limit;
        RQ_TRY(rq_layer_lay_out(&d->network, &d->weights, config, block,
                                d->network.layer_count + stage, &prefix, l->err));
    }
    if (rq_plan_of_layer(&d->network, d->network.layer_count)->blends_early)
        return RQ_OK;
    return add_roles(l, RQ_W_DRAFT_MIX_FN, RQ_W_DRAFT_MIX_SCALE,
                     prefix_of(l, -1, draft->stages - 1));
}

/* llama.cpp numbers the block after the model's last. */
static rq_status lay_out_mtp(const lister *l)
{
    const int block = l->drafter->network.layer_count;
    if (block == RQ_MAX_LAYERS)
        return rq_fail(l->err, RQ_ERR_UNSUPPORTED, "a model of %d layers can have no MTP block",
                       block);
    l->drafter->network.draft = rq_v4_plan_mtp(block);
    RQ_TRY(add_stages(l, block));
    /* The projections come last, where rq_drafter_list_joined() finds them. */
    return add_roles(l, RQ_W_MTP_TOKEN_NORM, RQ_W_MTP_STATE, prefix_of(l, block, 0));
}

static rq_status lay_out_dspark(const lister *l, const rq_draft_network *settings, int rank)
{
    const bool v41 = l->drafter->config.architecture == RQ_ARCH_V41;
    l->drafter->network.draft = (v41 ? rq_v41_plan_dspark : rq_v4_plan_dspark)(settings, rank);
    RQ_TRY(add_roles(l, RQ_W_DSPARK_MAIN, RQ_W_DSPARK_MAIN_NORM, prefix_of(l, -1, 0)));
    RQ_TRY(add_stages(l, 0));
    return add_roles(l, RQ_W_DSPARK_HEAD_NORM, RQ_W_CONFIDENCE,
                     prefix_of(l, -1, settings->stages - 1));
}

void rq_drafter_follow_model(rq_drafter *drafter, const rq_model *model)
{
    rq_network network = model->network;
    network.layers =
        memcpy(drafter->network.layers, network.layers, network.layer_count * sizeof(rq_layer));
    network.draft = drafter->network.draft;
    drafter->network = network;
}

rq_status rq_drafter_lay_out(rq_drafter *out, const rq_model *model,
                             const rq_draft_network *settings, int markov_rank,
                             rq_drafter_dialect dialect, rq_error *err)
{
    out->config = model->config;
    out->network.layers = calloc(model->network.layer_count + RQ_MAX_STAGES, sizeof(rq_layer));
    if (!out->network.layers)
        return rq_fail_memory(err);
    rq_drafter_follow_model(out, model);
    const lister l = {out, dialect, err};
    return settings->kind == RQ_DRAFTER_MTP ? lay_out_mtp(&l)
                                            : lay_out_dspark(&l, settings, markov_rank);
}

void rq_drafter_list_joined(rq_drafter *drafter)
{
    rq_weights *weights = &drafter->weights;
    const int width = drafter->network.shape.width;
    drafter->joined = (rq_tensor){.rows = width, .cols = 2 * width};
    weights->count--;
    weights->items[weights->count - 1].tensor = &drafter->joined;
}

void rq_drafter_close(rq_drafter *drafter)
{
    const rq_network *network = &drafter->network;
    for (int i = network->layer_count; i < rq_layers_and_stages(network); i++)
        free(network->layers[i].experts);
    free(network->layers);
    free(drafter->weights.items);
    free(drafter->rearranged);
    rq_gguf_free(&drafter->gguf);
    rq_catalog_free(&drafter->catalog);
    rq_model_close(drafter->checkpoint);
}
