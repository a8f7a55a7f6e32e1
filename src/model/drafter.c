#include "model/drafter.h"

#include <stdio.h>
#include <stdlib.h>

#include "format/numbers.h"

#define DSPARK_ARCHITECTURE "dflash"
enum { MAX_MARKOV_RANK = 1 << 14 };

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
    rq_tensor *tensor;
    int rows, cols;
} slot;

/* `block` is the number in the GGUF names, or -1 for names with none. */
static rq_prefix prefix_of(int block, int stage)
{
    rq_prefix prefix = {.layer = block};
    if (block >= 0)
        snprintf(prefix.gguf, sizeof prefix.gguf, "blk.%d.", block);
    snprintf(prefix.official, sizeof prefix.official, "mtp.%d.", stage);
    return prefix;
}

static rq_status add_slots(rq_drafter *d, const rq_weight_role *roles, const slot *slots,
                           size_t count, rq_prefix prefix, rq_error *err)
{
    for (size_t i = 0; i < count; i++) {
        *slots[i].tensor = (rq_tensor){.rows = slots[i].rows, .cols = slots[i].cols};
        RQ_TRY(rq_weights_add(&d->weights, &roles[i], slots[i].tensor, 1, &prefix, err));
    }
    return RQ_OK;
}

/* Stages are layers with no compression and scored routing, numbered from `first_block`. */
static rq_status add_stages(rq_drafter *d, int first_block, int stages, rq_error *err)
{
    rq_config *config = &d->config;
    const float limit = config->swiglu_limits[0];
    config->layers = first_block + stages;
    config->hash_layers = RQ_MIN(config->hash_layers, first_block);
    for (int stage = 0; stage < stages; stage++) {
        const int block = first_block + stage;
        const rq_prefix prefix = prefix_of(block, stage);
        config->ratios[block] = 0;
        config->swiglu_limits[block] = config->shared_swiglu_limits[block] = limit;
        RQ_TRY(rq_layer_lay_out(&d->stages[stage], &d->weights, config, block, &prefix, err));
    }
    const slot slots[] = {{&d->head_mixer.fn, RQ_STREAMS, RQ_STREAMS * config->shape.width},
                          {&d->head_mixer.base, 1, RQ_STREAMS},
                          {&d->head_mixer.scale, 1, 1}};
    return add_slots(d, mixer_roles, slots, RQ_COUNT(slots), prefix_of(-1, stages - 1), err);
}

static rq_status bind(const rq_drafter *d, const rq_model *model, rq_error *err)
{
    const rq_path what =
        rq_path_format("the drafter in %s (--no-drafter skips it)", model->path.text);
    return rq_bind_weights(&d->weights, &d->config.shape, &model->catalog, RQ_NAMING_OFFICIAL,
                           what.text, err);
}

/* In BF16 if that is exact, as it is for the released types. */
static rq_status join_projections(rq_drafter *d, const rq_tensor *second, rq_error *err)
{
    const rq_tensor first = d->input;
    const size_t count = 2 * (size_t)first.rows * first.cols;
    float *values = d->joined = malloc(count * sizeof *values);
    if (!values)
        return rq_fail_memory(err);
    for (int row = 0; row < first.rows; row++) {
        rq_tensor_row(values + 2 * (size_t)row * first.cols, &first, row);
        rq_tensor_row(values + (2 * (size_t)row + 1) * first.cols, second, row);
    }
    bool narrow = true;
    for (size_t i = 0; i < count; i++)
        narrow &= rq_round_to_bf16(values[i]) == values[i];
    for (size_t i = 0; narrow && i < count; i++)
        memcpy((uint8_t *)d->joined + 2 * i, &(uint16_t){rq_float_to_bf16(values[i])}, 2);
    d->input =
        (rq_tensor){narrow ? RQ_BF16 : RQ_F32, first.rows, 2 * first.cols, .data = d->joined};
    return RQ_OK;
}

/* llama.cpp's MTP file numbers the block after the model's last, and repeats the model's ends. */
static rq_status open_mtp(rq_drafter *d, const rq_model *model, rq_error *err)
{
    const int width = d->config.shape.width;
    const int block = model->config.layers;
    rq_tensor second;
    const slot slots[] = {{&d->embedding_norm, 1, width},
                          {&d->state_norm, 1, width},
                          {&d->head_mixer.norm, 1, width},
                          {&d->input, width, width},
                          {&second, width, width}};
    RQ_TRY(add_stages(d, block, 1, err));
    RQ_TRY(add_slots(d, mtp_roles, slots, RQ_COUNT(slots), prefix_of(block, 0), err));
    RQ_TRY(bind(d, model, err));
    d->weights.count--;
    RQ_TRY(join_projections(d, &second, err));
    const rq_network *network = &model->network;
    for (int i = 0; i < model->weights.count; i++) {
        const rq_weight *w = &model->weights.items[i];
        if (w->tensor == &network->embedding || w->tensor == &network->head ||
            w->tensor == &network->head_mixer.norm)
            RQ_TRY(
                rq_weights_add(&d->weights, w->role, w->tensor, 1, &(rq_prefix){.layer = -1}, err));
    }
    return RQ_OK;
}

static bool read_below(int *out, const json_object *value, int limit)
{
    int64_t read = -1;
    rq_json_to_integer(&read, value);
    *out = (int)read;
    return read >= 0 && read < limit;
}

static rq_status open_dspark(rq_drafter *d, const rq_model *model, int stages, rq_error *err)
{
    const json_object *json = model->json;
    const json_object *taps = rq_json_get(json, "dspark_target_layer_ids");
    const int vocab = d->config.shape.vocab;
    const int width = d->config.shape.width;
    int rank = 0;
    d->tap_count = (int)rq_json_length(taps);
    bool sound = d->tap_count > 0 && d->tap_count <= RQ_MAX_STAGES &&
                 read_below(&d->block_size, rq_json_get(json, "dspark_block_size"), RQ_WINDOW) &&
                 read_below(&d->noise_token, rq_json_get(json, "dspark_noise_token_id"), vocab) &&
                 read_below(&rank, rq_json_get(json, "dspark_markov_rank"), MAX_MARKOV_RANK) &&
                 rank > 0 && rank % RQ_WIDTH_STEP == 0;
    for (int i = 0; sound && i < d->tap_count; i++)
        sound = read_below(&d->taps[i], json_object_array_get_idx(taps, i), model->config.layers);
    if (!sound)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s/config.json: a dspark_ setting is missing or out of range; --no-drafter "
                       "skips the drafter",
                       model->path.text);
    const slot inputs[] = {{&d->input, width, d->tap_count * width}, {&d->input_norm, 1, width}};
    const slot outputs[] = {{&d->head_mixer.norm, 1, width},
                            {&d->markov_in, vocab, rank},
                            {&d->markov_out, vocab, rank},
                            {&d->confidence, 1, width + rank}};
    RQ_TRY(add_slots(d, dspark_input_roles, inputs, RQ_COUNT(inputs), prefix_of(-1, 0), err));
    RQ_TRY(add_stages(d, 0, stages, err));
    RQ_TRY(add_slots(d, dspark_output_roles, outputs, RQ_COUNT(outputs), prefix_of(-1, stages - 1),
                     err));
    return bind(d, model, err);
}

rq_status rq_drafter_open(rq_drafter *out, const rq_model *model, rq_error *err)
{
    *out = (rq_drafter){.config = model->config};
    int stages = 0; /* num_nextn_predict_layers is 1 however many there are */
    while (stages < RQ_MAX_STAGES &&
           rq_catalog_find(&model->catalog, "mtp.%d.attn_norm.weight", stages))
        stages++;
    if (!stages || !model->json || model->config.layers == RQ_MAX_LAYERS)
        return RQ_OK;
    const bool dspark = rq_json_get(model->json, "dspark_block_size") != NULL;
    out->kind = dspark ? RQ_DRAFTER_DSPARK : RQ_DRAFTER_MTP;
    return dspark ? open_dspark(out, model, stages, err) : open_mtp(out, model, err);
}

void rq_drafter_close(rq_drafter *drafter)
{
    for (int i = 0; i < RQ_MAX_STAGES; i++)
        free(drafter->stages[i].experts);
    free(drafter->weights.items);
    free(drafter->joined);
}

void rq_drafter_to_gguf(rq_gguf_header *header, const rq_drafter *drafter)
{
    if (drafter->kind == RQ_DRAFTER_MTP) {
        rq_config_to_gguf(header, &drafter->config, RQ_GGUF_ARCHITECTURE);
        rq_gguf_put_number(header, RQ_GGUF_ARCHITECTURE ".nextn_predict_layers", RQ_GGUF_U32, 1);
        return;
    }
    int32_t readers[RQ_MAX_STAGES]; /* llama.cpp names the layer whose input is tapped */
    for (int i = 0; i < drafter->tap_count; i++)
        readers[i] = drafter->taps[i] + 1;
    rq_config_to_gguf(header, &drafter->config, DSPARK_ARCHITECTURE);
    rq_gguf_put_number(header, DSPARK_ARCHITECTURE ".block_size", RQ_GGUF_U32, drafter->block_size);
    rq_gguf_put_array(header, DSPARK_ARCHITECTURE ".target_layers", RQ_GGUF_I32, readers,
                      (size_t)drafter->tap_count);
    rq_gguf_put_number(header, "tokenizer.ggml.mask_token_id", RQ_GGUF_U32, drafter->noise_token);
}
