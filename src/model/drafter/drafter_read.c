/* Reading a drafter from a checkpoint or from any of its four GGUF forms. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "format/blocks.h"
#include "model/drafter/drafter.h"
#include "model/drafter/guess.h"
#include "model/load/settings.h"

/* DSpark's settings as a file states them; -1 where it does not. */
typedef struct {
    rq_draft_network draft;
    int markov_rank;
} stated;

typedef struct {
    rq_drafter *drafter;
    const rq_model *model;
    const rq_catalog *catalog;
    rq_naming naming;
    rq_drafter_dialect dialect;
    rq_error *err;
} drafter_reader;

static bool is_v41(const drafter_reader *in)
{
    return in->model->config.architecture == RQ_ARCH_V41;
}

uint32_t rq_model_signature(const rq_tensor *final_norm)
{
    uint64_t hash = 0;
    float values[8];
    for (int col = 0; col < final_norm->cols; col += RQ_COUNT(values)) {
        rq_tensor_decode8(values, final_norm, 0, col, &rq_codebook_tables);
        hash = XXH3_64bits_withSeed(values, sizeof values, hash);
    }
    return (uint32_t)hash;
}

/* A norm that a converter has rounded tells nothing. */
static rq_status check_signature(const drafter_reader *in, double signature)
{
    const rq_tensor *norm = &in->model->network.weights[RQ_W_HEAD_NORM];
    if (in->catalog->headers_only || (norm->type != RQ_F32 && norm->type != RQ_BF16) ||
        signature == rq_model_signature(norm))
        return RQ_OK;
    return rq_fail(in->err, RQ_ERR_UNSUPPORTED,
                   "%s was made for another model than %s; use the drafter of the same release",
                   in->drafter->path.text, in->model->name);
}

static bool within(int value, int least, int most)
{
    return value >= least && value <= most;
}

/* The name of the first setting that cannot be right, or NULL. */
static const char *unsound_setting(const stated *s, const rq_network *model)
{
    const rq_draft_network *draft = &s->draft;
    bool taps = within(draft->tap_count, 1, RQ_MAX_TAPS);
    for (int i = 0; taps && i < draft->tap_count; i++)
        taps = within(draft->taps[i], 0, model->layer_count - 1);
    if (!taps)
        return "list of target layers";
    if (!within(draft->stages, 1, RQ_MAX_STAGES))
        return "first stage";
    if (!within(draft->block_size, 1, RQ_MAX_DRAFT))
        return "block size";
    if (!within(draft->noise_token, 0, model->shape.vocab - 1))
        return "noise token";
    if (!within(s->markov_rank, 1, model->shape.width) || s->markov_rank % RQ_WIDTH_STEP)
        return "Markov rank";
    if (model->architecture == RQ_ARCH_V41 &&
        !(within(draft->experts, draft->experts_used, model->shape.experts) &&
          within(draft->experts_used, 2, model->shape.experts_used)))
        return "number of experts";
    return NULL;
}

static rq_status lay_out(const drafter_reader *in, const stated *s)
{
    const char *unsound =
        s->draft.kind == RQ_DRAFTER_DSPARK ? unsound_setting(s, &in->model->network) : NULL;
    if (unsound)
        return rq_fail(in->err, RQ_ERR_FORMAT,
                       "the drafter in %s does not suit %s: DSpark's %s is missing or out of range",
                       in->drafter->path.text, in->model->name, unsound);
    return rq_drafter_lay_out(in->drafter, in->model, &s->draft, s->markov_rank, in->dialect,
                              in->err);
}

static rq_status bind(const drafter_reader *in)
{
    const rq_path what = rq_path_format("the drafter in %s", in->drafter->path.text);
    return rq_bind_weights(&in->drafter->weights, &in->model->config.shape, in->catalog, in->naming,
                           what.text, in->err);
}

/* num_nextn_predict_layers is 1 however many there are. */
static int count_stages(const rq_catalog *catalog, const char *prefix)
{
    int stages = 0;
    while (stages <= RQ_MAX_STAGES &&
           rq_catalog_find(catalog, "%s.%d.attn_norm.weight", prefix, stages))
        stages++;
    return stages;
}

static int json_count(const json_object *value)
{
    int64_t read = -1;
    rq_json_to_integer(&read, value);
    return read >= 0 && read <= INT32_MAX ? (int)read : -1;
}

static rq_status read_checkpoint(drafter_reader *in, const rq_model *source)
{
    const bool v41 = source->config.architecture == RQ_ARCH_V41;
    const json_object *nested = v41 ? rq_json_get(source->json, "text_config") : NULL;
    const json_object *json = nested ? nested : source->json;
    const json_object *taps = rq_json_get(json, "dspark_target_layer_ids");
    const json_object *block_size = rq_json_get(json, "dspark_block_size");
    stated s = {{.kind = block_size || v41 ? RQ_DRAFTER_DSPARK : RQ_DRAFTER_MTP,
                 .stages = count_stages(&source->catalog, "mtp"),
                 .tap_count = (int)rq_json_length(taps),
                 .block_size = json_count(block_size),
                 .noise_token = json_count(rq_json_get(json, "dspark_noise_token_id"))},
                json_count(rq_json_get(json, "dspark_markov_rank"))};
    if (!json || !s.draft.stages)
        return RQ_OK;
    if (v41) {
        s.draft.experts = json_count(rq_json_get(json, "dspark_n_routed_experts"));
        s.draft.experts_used = json_count(rq_json_get(json, "dspark_num_experts_per_tok"));
    }
    for (int i = 0; i < RQ_MIN(s.draft.tap_count, RQ_MAX_TAPS); i++)
        s.draft.taps[i] = json_count(json_object_array_get_idx(taps, i));
    in->catalog = &source->catalog;
    in->naming = RQ_NAMING_OFFICIAL;
    RQ_TRY(check_signature(in, rq_model_signature(&source->network.weights[RQ_W_HEAD_NORM])));
    RQ_TRY(lay_out(in, &s));
    return bind(in);
}

/* The dimensions that a file states, and that its stages share with the model. */
static rq_status check_dimensions(const drafter_reader *in, const char *architecture)
{
    static const size_t shared[] = {
        offsetof(rq_config, shape.width),   offsetof(rq_config, shape.vocab),
        offsetof(rq_config, shape.heads),   offsetof(rq_config, shape.expert_width),
        offsetof(rq_config, shape.experts), offsetof(rq_config, shape.experts_used)};
    /* V4.1's stages have the last two of their own. */
    for (size_t i = 0; i < RQ_COUNT(shared) - (is_v41(in) ? 2 : 0); i++) {
        const rq_setting *setting = rq_settings;
        while (setting->offset != shared[i] || setting->min == setting->max)
            setting++;
        const rq_path key = rq_path_format("%s.%s", architecture, setting->gguf);
        const int own = (int)rq_setting_get(&in->model->config, setting, 0);
        const int found = rq_gguf_count(&in->drafter->gguf, key.text, own);
        if (found != own)
            return rq_fail(in->err, RQ_ERR_UNSUPPORTED,
                           "%s was made for another model: its %s is %d, and that of %s is %d",
                           in->drafter->path.text, setting->gguf, found, in->model->name, own);
    }
    return RQ_OK;
}

/* A row's two halves are whole blocks in every type. */
static rq_status split_projections(rq_drafter *d, rq_error *err)
{
    rq_draft_network *draft = &d->network.draft;
    const size_t half = rq_tensor_row_bytes(&d->joined) / 2, rows = d->joined.rows;
    uint8_t *bytes = d->rearranged = malloc(2 * rows * half);
    if (!bytes)
        return rq_fail_memory(err);
    for (size_t i = 0; i < 2 * rows; i++)
        memcpy(bytes + (i % 2 * rows + i / 2) * half, d->joined.data + i * half, half);
    draft->weights[RQ_W_MTP_TOKEN].type = draft->weights[RQ_W_MTP_STATE].type = d->joined.type;
    draft->weights[RQ_W_MTP_TOKEN].data = bytes;
    draft->weights[RQ_W_MTP_STATE].data = bytes + rows * half;
    return RQ_OK;
}

static rq_status refuse_model(const drafter_reader *in)
{
    return rq_fail(in->err, RQ_ERR_UNSUPPORTED,
                   "%s is a model, not a drafter; a drafter's name usually starts with mtp- or "
                   "dspark-",
                   in->drafter->path.text);
}

/* The file has a copy of the model's last norm. */
static rq_status read_llama_mtp(const drafter_reader *in)
{
    rq_drafter *d = in->drafter;
    const int layers = in->model->config.layers;
    const int blocks = rq_gguf_count(&d->gguf, RQ_GGUF_ARCHITECTURE ".block_count", 0);
    if (!rq_catalog_find(in->catalog, "blk.%d.nextn.eh_proj.weight", blocks - 1))
        return refuse_model(in);
    if (blocks != layers + 1)
        return rq_fail(in->err, RQ_ERR_UNSUPPORTED,
                       "%s was made for another model: one of %d layers, and %s has %d",
                       d->path.text, blocks - 1, in->model->name, layers);
    RQ_TRY(lay_out(in, &(stated){.draft.kind = RQ_DRAFTER_MTP}));
    rq_drafter_list_joined(d);
    RQ_TRY(bind(in));

    const rq_record *norm = rq_catalog_find(in->catalog, "output_norm.weight");
    const int width = d->network.shape.width;
    if (norm && norm->type == RQ_F32 && norm->dims[0] == (uint64_t)width && norm->dims[1] == 1)
        RQ_TRY(check_signature(
            in, rq_model_signature(&(rq_tensor){RQ_F32, 1, width, .data = norm->data})));
    return split_projections(d, in->err);
}

/* Writers of ds4's dialect spell the two keys in two ways. */
static void read_stage_experts(rq_draft_network *draft, const rq_gguf *gguf)
{
    static const char *const keys[][2] = {
        {RQ_LLAMA_DSPARK ".expert_count", RQ_LLAMA_DSPARK ".expert_used_count"},
        {"dspark.n_routed_experts", "dspark.num_experts_per_tok"},
        {"dspark.expert_count", "dspark.expert_used_count"}};
    for (size_t i = 0; i < RQ_COUNT(keys); i++) {
        draft->experts = rq_gguf_count(gguf, keys[i][0], draft->experts);
        draft->experts_used = rq_gguf_count(gguf, keys[i][1], draft->experts_used);
    }
}

/* llama.cpp names the layer whose input is tapped, as V4.1's config.json does and V4's does not. It
 * leaves the rank to the tensors. */
static stated dspark_settings(const drafter_reader *in)
{
    const rq_gguf *gguf = &in->drafter->gguf;
    const bool ds4 = in->dialect == RQ_DIALECT_DS4;
    const rq_gguf_key *taps =
        rq_gguf_find(gguf, ds4 ? "dspark.target_layer_ids" : RQ_LLAMA_DSPARK ".target_layers");
    const rq_record *markov = rq_catalog_find(in->catalog, "markov_w1.weight");
    stated s = {{.kind = RQ_DRAFTER_DSPARK,
                 .stages = count_stages(in->catalog, ds4 ? "mtp" : "blk"),
                 .tap_count = taps && taps->count <= RQ_MAX_TAPS ? (int)taps->count : -1,
                 .block_size = rq_gguf_count(
                     gguf, ds4 ? "dspark.block_size" : RQ_LLAMA_DSPARK ".block_size", -1),
                 .noise_token = rq_gguf_count(
                     gguf, ds4 ? "dspark.noise_token_id" : "tokenizer.ggml.mask_token_id", -1)},
                markov ? (int)RQ_MIN(markov->dims[0], INT32_MAX)
                       : rq_gguf_count(gguf, "dspark.markov_rank", -1)};
    for (int i = 0; i < s.draft.tap_count; i++) {
        double layer = -1;
        const bool sound = rq_gguf_number(&layer, taps, i) && fabs(layer) <= RQ_MAX_LAYERS;
        s.draft.taps[i] = sound ? (int)layer - (!ds4 && !is_v41(in)) : -1;
    }
    if (is_v41(in))
        read_stage_experts(&s.draft, gguf);
    return s;
}

static rq_status check_architecture(const drafter_reader *in, bool v41)
{
    if (v41 == is_v41(in))
        return RQ_OK;
    return rq_fail(in->err, RQ_ERR_UNSUPPORTED,
                   "%s cannot draft for %s: one is DeepSeek-V4 and the other V4.1",
                   in->drafter->path.text, in->model->name);
}

static rq_status read_gguf(drafter_reader *in)
{
    rq_drafter *d = in->drafter;
    d->catalog.headers_only = in->model->catalog.headers_only;
    RQ_TRY(rq_gguf_open(&d->gguf, &d->catalog, d->path.text, in->err));
    RQ_TRY(rq_standardise_names(&d->catalog, RQ_NAMING_GGUF, d->path.text, in->err));
    char architecture[64];
    rq_gguf_text(architecture, sizeof architecture, &d->gguf, "general.architecture");
    const bool llama_mtp = strcmp(architecture, RQ_GGUF_ARCHITECTURE) == 0;
    const bool llama_dspark = strcmp(architecture, RQ_LLAMA_DSPARK) == 0;
    const bool ds4_mtp = strcmp(architecture, RQ_DS4_MTP) == 0;
    const bool ds4_v41 = strcmp(architecture, RQ_DS4_DSPARK_V41) == 0;
    if (strcmp(architecture, RQ_GGUF_V41) == 0)
        return refuse_model(in);
    if (!llama_mtp && !llama_dspark && !ds4_mtp && !ds4_v41 &&
        strcmp(architecture, RQ_DS4_DSPARK) != 0)
        return rq_fail(in->err, RQ_ERR_UNSUPPORTED,
                       "%s has the architecture '%s', which is no drafter for DeepSeek-V4",
                       d->path.text, architecture[0] ? architecture : "unstated");
    /* Some of ds4's files for V4.1 have V4's architecture. */
    RQ_TRY(check_architecture(in, ds4_v41 || rq_gguf_count(&d->gguf, RQ_SINGLE_PASS_KEY, false) ||
                                      rq_gguf_find(&d->gguf, "dspark.n_routed_experts")));
    in->dialect = llama_mtp || llama_dspark ? RQ_DIALECT_LLAMA_CPP : RQ_DIALECT_DS4;
    RQ_TRY(check_dimensions(in, llama_dspark ? RQ_LLAMA_DSPARK : RQ_GGUF_ARCHITECTURE));
    double signature;
    if (rq_gguf_number(&signature, rq_gguf_find(&d->gguf, RQ_SIGNATURE_KEY), 0))
        RQ_TRY(check_signature(in, signature));
    if (llama_mtp)
        return read_llama_mtp(in);
    const stated s = ds4_mtp ? (stated){.draft.kind = RQ_DRAFTER_MTP} : dspark_settings(in);
    RQ_TRY(lay_out(in, &s));
    return bind(in);
}

rq_status rq_drafter_read(rq_drafter *out, const rq_model *model, const char *path, rq_error *err)
{
    drafter_reader in = {out, model, &out->catalog, RQ_NAMING_GGUF, RQ_DIALECT_LLAMA_CPP, err};
    out->path = path ? rq_path_format("%s", path) : model->path;
    if (!path)
        return read_checkpoint(&in, model);
    if (!rq_is_folder(path))
        return read_gguf(&in);
    RQ_TRY(rq_model_open(&out->checkpoint, path, err));
    RQ_TRY(check_architecture(&in, out->checkpoint->config.architecture == RQ_ARCH_V41));
    return read_checkpoint(&in, out->checkpoint);
}
