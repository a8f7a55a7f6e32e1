/* What the files of a drafter hold, for those who write them. */
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "format/numbers.h"
#include "model/drafter/drafter.h"

/* In BF16 if that is exact, as it is for the released types. */
static rq_status join_projections(rq_drafter *d, rq_error *err)
{
    const rq_draft_network *draft = &d->network.draft;
    const size_t width = d->network.shape.width, count = 2 * width * width;
    float *values = d->rearranged = malloc(count * sizeof *values);
    if (!values)
        return rq_fail_memory(err);
    for (size_t i = 0; i < 2 * width; i++)
        rq_tensor_row(values + i * width,
                      i % 2 ? &draft->weights[RQ_W_MTP_STATE] : &draft->weights[RQ_W_MTP_TOKEN],
                      (int)(i / 2));
    bool narrow = true;
    for (size_t i = 0; i < count; i++)
        narrow &= rq_round_to_bf16(values[i]) == values[i];
    for (size_t i = 0; narrow && i < count; i++)
        memcpy((uint8_t *)d->rearranged + 2 * i, &(uint16_t){rq_float_to_bf16(values[i])}, 2);
    rq_drafter_list_joined(d);
    d->joined.type = narrow ? RQ_BF16 : RQ_F32;
    d->joined.data = d->rearranged;
    return RQ_OK;
}

/* llama.cpp's MTP file repeats the model's ends. */
rq_status rq_drafter_export(rq_drafter *out, const rq_model *model, rq_error *err)
{
    RQ_TRY(rq_drafter_read(out, model, NULL, err));
    if (out->network.draft.kind != RQ_DRAFTER_MTP)
        return RQ_OK;
    RQ_TRY(join_projections(out, err));
    for (int i = 0; i < model->weights.count; i++) {
        const rq_weight *w = &model->weights.items[i];
        if (w->role == RQ_W_EMBEDDING || w->role == RQ_W_HEAD || w->role == RQ_W_HEAD_NORM)
            RQ_TRY(rq_weights_add(&out->weights, w->role, w->tensor, 1,
                                  &(rq_name_prefix){.layer = -1}, err));
    }
    return RQ_OK;
}

static void put_count(rq_gguf_header *header, const char *key, uint32_t value)
{
    rq_gguf_put_number(header, key, RQ_GGUF_U32, value);
}

static bool is_v41(const rq_drafter *drafter)
{
    return drafter->config.architecture == RQ_ARCH_V41;
}

/* With `inputs`, a tap is named by the layer whose input it is. */
static void put_taps(rq_gguf_header *header, const char *key, const rq_draft_network *draft,
                     bool inputs)
{
    int32_t layers[RQ_MAX_TAPS];
    for (int i = 0; i < draft->tap_count; i++)
        layers[i] = draft->taps[i] + inputs;
    rq_gguf_put_array(header, key, RQ_GGUF_I32, layers, (size_t)draft->tap_count);
}

static void put_ds4_keys(rq_gguf_header *header, const rq_drafter *drafter)
{
    const rq_draft_network *draft = &drafter->network.draft;
    const bool mtp = draft->kind == RQ_DRAFTER_MTP;
    const char *dspark = is_v41(drafter) ? RQ_DS4_DSPARK_V41 : RQ_DS4_DSPARK;
    rq_gguf_put_text(header, "general.architecture", mtp ? RQ_DS4_MTP : dspark);
    if (mtp)
        return;
    put_count(header, "dspark.block_size", draft->block_size);
    put_count(header, "dspark.markov_rank", draft->markov_rank);
    put_count(header, "dspark.noise_token_id", draft->noise_token);
    put_count(header, "dspark.stage_count", draft->stages);
    put_count(header, "dspark.n_layers", draft->stages);
    put_taps(header, "dspark.target_layer_ids", draft, is_v41(drafter));
    if (!is_v41(drafter))
        return;
    put_count(header, "dspark.n_routed_experts", draft->experts);
    put_count(header, "dspark.num_experts_per_tok", draft->experts_used);
}

static void put_llama_keys(rq_gguf_header *header, const rq_drafter *drafter)
{
    const rq_draft_network *draft = &drafter->network.draft;
    put_count(header, RQ_SIGNATURE_KEY,
              rq_model_signature(&drafter->network.weights[RQ_W_HEAD_NORM]));
    if (draft->kind == RQ_DRAFTER_MTP) {
        rq_config_to_gguf(header, &drafter->config, RQ_GGUF_ARCHITECTURE);
        put_count(header, RQ_GGUF_ARCHITECTURE ".nextn_predict_layers", 1);
        return;
    }
    rq_config_to_gguf(header, &drafter->config, RQ_LLAMA_DSPARK);
    put_count(header, RQ_LLAMA_DSPARK ".block_size", draft->block_size);
    put_taps(header, RQ_LLAMA_DSPARK ".target_layers", draft, true);
    if (is_v41(drafter))
        rq_gguf_put_number(header, RQ_SINGLE_PASS_KEY, RQ_GGUF_BOOL, true);
    put_count(header, "tokenizer.ggml.mask_token_id", draft->noise_token);
}

void rq_drafter_to_gguf(rq_gguf_header *header, const rq_drafter *drafter,
                        rq_drafter_dialect dialect)
{
    if (dialect == RQ_DIALECT_DS4)
        put_ds4_keys(header, drafter);
    else
        put_llama_keys(header, drafter);
}

static void add_count(json_object *config, const char *key, int value)
{
    json_object_object_add(config, key, json_object_new_int(value));
}

void rq_drafter_to_json(json_object *config, const rq_drafter *drafter)
{
    const rq_draft_network *draft = &drafter->network.draft;
    add_count(config, "num_nextn_predict_layers", 1);
    for (int i = 0; i < draft->stages; i++)
        json_object_array_add(rq_json_get(config, "compress_ratios"), json_object_new_int(0));
    if (draft->kind == RQ_DRAFTER_MTP)
        return;
    json_object *taps = json_object_new_array();
    for (int i = 0; taps && i < draft->tap_count; i++)
        json_object_array_add(taps, json_object_new_int(draft->taps[i]));
    json_object_object_add(config, "dspark_target_layer_ids", taps);
    add_count(config, "dspark_block_size", draft->block_size);
    add_count(config, "dspark_noise_token_id", draft->noise_token);
    add_count(config, "dspark_markov_rank", draft->markov_rank);
}

rq_path rq_drafter_path(const char *model_path, rq_drafter_kind kind)
{
    const char *name = rq_base_name(model_path);
    return rq_path_format("%.*s%s-%s", (int)(name - model_path), model_path,
                          kind == RQ_DRAFTER_MTP ? "mtp" : "dspark", name);
}
