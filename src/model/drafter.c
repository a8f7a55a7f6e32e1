/* The table of a drafter's tensors, beside those of the ordinary layer. */
#include "model/drafter.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Their sizes are given where they are listed; `rows` only tells vectors from matrices. */
#define VECTOR(gguf, official)                                                                     \
    {                                                                                              \
        gguf, official, .rows = RQ_DIM_ONE, .official_type = RQ_F32                                \
    }
#define MATRIX(gguf, official, type)                                                               \
    {                                                                                              \
        gguf, official, .rows = RQ_DIM_WIDTH, .official_type = (type)                              \
    }

static const rq_weight_role mixer_roles[] = {
    MATRIX("output_hc_fn.weight", "hc_head_fn", RQ_F32),
    VECTOR("output_hc_base.weight", "hc_head_base"),
    VECTOR("output_hc_scale.weight", "hc_head_scale"),
};

/* The projections come last, where rq_drafter_list_joined() finds them. */
static const rq_weight_role mtp_roles[] = {
    VECTOR("nextn.enorm.weight", "enorm.weight"),
    VECTOR("nextn.hnorm.weight", "hnorm.weight"),
    VECTOR("nextn.shared_head_norm.weight", "norm.weight"),
    MATRIX("nextn.eh_proj.weight", "e_proj.weight", RQ_FP8),
    MATRIX("", "h_proj.weight", RQ_FP8),
};

static const rq_weight_role dspark_input_roles[] = {
    MATRIX("fc.weight", "main_proj.weight", RQ_FP8),
    VECTOR("enc.output_norm.weight", "main_norm.weight"),
};

static const rq_weight_role dspark_output_roles[] = {
    VECTOR("output_norm.weight", "norm.weight"),
    MATRIX("markov_w1.weight", "markov_head.markov_w1.weight", RQ_BF16),
    MATRIX("markov_w2.weight", "markov_head.markov_w2.weight", RQ_BF16),
    VECTOR("conf_proj.weight", "confidence_head.proj.weight"),
};

typedef struct {
    rq_drafter *drafter;
    rq_drafter_dialect dialect;
    rq_error *err;
} lister;

typedef struct {
    rq_tensor *tensor;
    int rows, cols;
} slot;

const char *rq_drafter_name(rq_drafter_kind kind)
{
    return kind == RQ_DRAFTER_MTP ? "MTP" : "DSpark";
}

/* `block` is the number in llama.cpp's names, or -1 for names with none. */
static rq_prefix prefix_of(const lister *l, int block, int stage)
{
    rq_prefix prefix = {.layer = block < 0 ? -1 : l->drafter->network.layer_count + stage};
    snprintf(prefix.official, sizeof prefix.official, "mtp.%d.", stage);
    if (l->dialect == RQ_DIALECT_DS4)
        snprintf(prefix.gguf, sizeof prefix.gguf, "mtp.%d.", stage);
    else if (block >= 0)
        snprintf(prefix.gguf, sizeof prefix.gguf, "blk.%d.", block);
    return prefix;
}

/* Outside the layers, ds4 keeps the official names. */
static rq_status add_slots(const lister *l, const rq_weight_role *roles, const slot *slots,
                           size_t count, rq_prefix prefix)
{
    rq_weights *weights = &l->drafter->weights;
    for (size_t i = 0; i < count; i++) {
        *slots[i].tensor = (rq_tensor){.rows = slots[i].rows, .cols = slots[i].cols};
        RQ_TRY(rq_weights_add(weights, &roles[i], slots[i].tensor, 1, &prefix, l->err));
        if (l->dialect == RQ_DIALECT_DS4)
            snprintf(weights->items[weights->count - 1].name, RQ_WEIGHT_NAME, "%.16s%s%s",
                     prefix.gguf, roles[i].official,
                     strstr(roles[i].official, ".weight") ? "" : ".weight");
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
    for (int stage = 0; stage < draft->stages; stage++) {
        const int block = first_block + stage;
        const rq_prefix prefix = prefix_of(l, block, stage);
        config->ratios[block] = 0;
        config->swiglu_limits[block] = config->shared_swiglu_limits[block] = limit;
        RQ_TRY(rq_layer_lay_out(&d->network.layers[d->network.layer_count + stage], &d->weights,
                                config, block, &prefix, l->err));
    }
    const slot slots[] = {{&draft->head_mixer.fn, RQ_STREAMS, RQ_STREAMS * config->shape.width},
                          {&draft->head_mixer.base, 1, RQ_STREAMS},
                          {&draft->head_mixer.scale, 1, 1}};
    return add_slots(l, mixer_roles, slots, RQ_COUNT(slots), prefix_of(l, -1, draft->stages - 1));
}

/* llama.cpp numbers the block after the model's last. */
static rq_status lay_out_mtp(const lister *l)
{
    rq_draft_network *draft = &l->drafter->network.draft;
    const int width = l->drafter->network.shape.width, block = l->drafter->network.layer_count;
    if (block == RQ_MAX_LAYERS)
        return rq_fail(l->err, RQ_ERR_UNSUPPORTED, "a model of %d layers can have no MTP block",
                       block);
    *draft = (rq_draft_network){.kind = RQ_DRAFTER_MTP,
                                .stages = 1,
                                .taps = {[RQ_TAP_TOKEN] = -1, [RQ_TAP_STATE] = block - 1},
                                .tap_count = 2,
                                .block_size = 1};
    const slot slots[] = {{&draft->token_norm, 1, width},
                          {&draft->state_norm, 1, width},
                          {&draft->head_mixer.norm, 1, width},
                          {&draft->token, width, width},
                          {&draft->state, width, width}};
    RQ_TRY(add_stages(l, block));
    return add_slots(l, mtp_roles, slots, RQ_COUNT(slots), prefix_of(l, block, 0));
}

static rq_status lay_out_dspark(const lister *l, const rq_draft_network *settings, int rank)
{
    rq_draft_network *draft = &l->drafter->network.draft;
    const int vocab = l->drafter->network.shape.vocab, width = l->drafter->network.shape.width;
    *draft = *settings;
    const slot inputs[] = {{&draft->state, width, draft->tap_count * width},
                           {&draft->state_norm, 1, width}};
    const slot outputs[] = {{&draft->head_mixer.norm, 1, width},
                            {&draft->markov_in, vocab, rank},
                            {&draft->markov_out, vocab, rank},
                            {&draft->confidence, 1, width + rank}};
    RQ_TRY(add_slots(l, dspark_input_roles, inputs, RQ_COUNT(inputs), prefix_of(l, -1, 0)));
    RQ_TRY(add_stages(l, 0));
    return add_slots(l, dspark_output_roles, outputs, RQ_COUNT(outputs),
                     prefix_of(l, -1, draft->stages - 1));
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
