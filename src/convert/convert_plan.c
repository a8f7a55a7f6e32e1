/* Deciding what a conversion will write. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/os.h"
#include "convert/chat_template.h"
#include "convert/conversion.h"
#include "convert/quantise/fit.h"
#include "convert/recipe.h"
#include "convert/resume.h"
#include "convert/writer.h"
#include "model/load/revision.h"

enum {
    QUANTIZATION_VERSION = 2,
    FILE_TYPE_MIXED = 10, /* the label of Q2_K, which other tools also give to mixtures */
};

/* The tables' name holds the embedding's, and what is meant for that must not change 200 GB. */
static bool name_matches(const char *pattern, const rq_weight *weight)
{
    const rq_path within = rq_path_format("*%s*", pattern);
    return rq_name_matches(within.text, weight->name) &&
           !(weight->role == RQ_W_ENGRAM_TABLE &&
             rq_name_matches(within.text, rq_roles[RQ_W_EMBEDDING].gguf));
}

static rq_status apply_override(rq_type *types, const rq_weights *weights, const char *override,
                                rq_error *err)
{
    const char *equals = strrchr(override, '=');
    const int type = equals ? rq_type_find(equals + 1) : -1;
    if (type < 0 || !rq_can_encode(type))
        return rq_fail(
            err, RQ_ERR_ARGUMENT,
            "--type %s is not PATTERN=TYPE with one of F32, F16, BF16, Q8_0, Q6_K, Q5_K, "
            "Q4_K, MXFP4, Q3_K, IQ3_XXS, Q2_K, IQ2_XS and IQ2_XXS",
            override);
    const rq_path pattern = rq_path_format("%.*s", (int)(equals - override), override);
    int matched = 0;
    for (int i = 0; i < weights->count; i++) {
        const rq_weight *weight = &weights->items[i];
        if (rq_weight_is_matrix(weight) && name_matches(pattern.text, weight)) {
            types[i] = type;
            matched++;
        }
    }
    if (!matched)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--type %s matches no matrix; --dry-run without it lists their names",
                       override);
    return RQ_OK;
}

/* A table that is small already would only lose by being rounded again. */
static bool stays_as_it_is(const rq_weight *weight, rq_type type)
{
    const rq_tensor stored = {.type = type, .cols = weight->tensor->cols};
    return weight->role == RQ_W_ENGRAM_TABLE && rq_exact_type(weight) == weight->tensor->type &&
           rq_tensor_row_bytes(weight->tensor) <= rq_tensor_row_bytes(&stored);
}

static rq_status apply_rules(rq_planned_file *file, const rq_weights *weights,
                             const rq_type_rule *rules, rq_error *err)
{
    *file = (rq_planned_file){weights, .types = calloc((size_t)weights->count, sizeof(rq_type))};
    if (!file->types)
        return rq_fail_memory(err);
    for (int i = 0; i < weights->count; i++) {
        const rq_weight *weight = &weights->items[i];
        const rq_type type = rq_rules_type(rules, weight);
        file->types[i] =
            type == RQ_EXACT || stays_as_it_is(weight, type) ? rq_exact_type(weight) : type;
        if (i && weight->role == RQ_W_ENGRAM_TABLE && weight[-1].role == weight->role &&
            file->types[i] != file->types[i - 1])
            return rq_fail(
                err, RQ_ERR_UNSUPPORTED,
                "Engram's tables are stored in two ways, and a GGUF has one type for all; "
                "name another copy of them with --engram");
    }
    return RQ_OK;
}

/* A GGUF source keeps its tokenizer, chat template, licence and the like. */
static bool is_inherited(const rq_gguf_key *key, bool keeps_vocabulary)
{
    static const char *const rewritten[] = {
        "architecture", "name", "file_type", "alignment", "quantization_version", "quantized_by"};
    char name[RQ_MAX_NAME];
    rq_copy_printable(name, sizeof name, key->name.data, key->name.size);
    for (size_t i = 0; i < RQ_COUNT(rewritten); i++)
        if (strcmp(name, rq_path_format("general.%s", rewritten[i]).text) == 0)
            return false;
    if (fnmatch("tokenizer.ggml.*", name, 0) == 0)
        return keeps_vocabulary;
    return fnmatch("general.*", name, 0) == 0 || fnmatch("tokenizer.*", name, 0) == 0;
}

static rq_status put_common_keys(rq_gguf_header *keys, const rq_model *model,
                                 const rq_recipe *recipe, const rq_chat_format *revision,
                                 rq_error *err)
{
    rq_gguf_put_text(keys, "general.name", model->name);
    rq_gguf_put_number(keys, "general.file_type", RQ_GGUF_U32, recipe->file_type);
    rq_gguf_put_number(keys, "general.quantization_version", RQ_GGUF_U32, QUANTIZATION_VERSION);
    rq_gguf_put_text(keys, "rorqual.version", RQ_VERSION);
    rq_gguf_put_text(keys, "rorqual.source",
                     model->json ? model->name : rq_base_name(model->path.text));
    rq_gguf_put_text(keys, "rorqual.recipe", recipe->name);
    rq_revision_to_gguf(keys, model, revision);
    rq_vocabulary vocabulary;
    RQ_TRY(rq_model_vocabulary(&vocabulary, model, err));
    /* ds4's keys for V4.1 would have llama.cpp add a second BOS, and miss the chat's markers. */
    const bool keeps_vocabulary = !model->json && !rq_gguf_find(&model->gguf, RQ_GGUF_DS4_V41_KEY);
    if (!keeps_vocabulary)
        rq_gguf_put_vocabulary(keys, &vocabulary);
    rq_vocabulary_free(&vocabulary);
    for (size_t i = 0; i < model->gguf.key_count; i++)
        if (is_inherited(&model->gguf.keys[i], keeps_vocabulary))
            rq_gguf_put_key(keys, &model->gguf.keys[i]);
    return RQ_OK;
}

/* A checkpoint has none, and other engines would then chat in another model's format. */
static rq_status put_chat_template(rq_gguf_header *keys, const rq_model *model,
                                   const rq_chat_format *revision, rq_error *err)
{
    static const char key[] = "tokenizer.chat_template";
    if (rq_gguf_find(&model->gguf, key))
        return RQ_OK;
    rq_buffer text = {0};
    rq_chat_template(&text, revision ? revision : model->revision);
    const rq_status status = text.failed ? rq_fail_memory(err) : RQ_OK;
    if (status == RQ_OK)
        rq_gguf_put_text(keys, key, text.data);
    rq_buffer_free(&text);
    return status;
}

static void put_method_keys(rq_gguf_header *keys, const rq_convert_spec *spec)
{
    rq_string overrides[RQ_MAX_OVERRIDES];
    for (int i = 0; i < spec->override_count; i++)
        overrides[i] = (rq_string){spec->overrides[i], strlen(spec->overrides[i])};
    if (spec->override_count)
        rq_gguf_put_array(keys, "rorqual.overrides", RQ_GGUF_STRING, overrides,
                          (size_t)spec->override_count);
    if (spec->importance_path)
        rq_gguf_put_text(keys, "quantize.imatrix.file", rq_base_name(spec->importance_path));
    if (spec->corpus) {
        rq_gguf_put_text(keys, "rorqual.calibration.text", rq_base_name(spec->corpus_name));
        rq_gguf_put_number(keys, "rorqual.calibration.tokens", RQ_GGUF_U32, spec->corpus->count);
    }
}

/* Covers what the header does not: the source files as they are now, and the statistics. */
static uint64_t fingerprint(const rq_conversion *c)
{
    uint64_t hash = rq_fingerprint(c->model, c->spec->corpus);
    for (int i = 0; i < c->model->weights.count; i++)
        hash = XXH3_64bits_withSeed(c->importance.entries[i].sums,
                                    rq_importance_bytes(&c->importance, i), hash);
    return hash | 1;
}

static rq_status plan_target(rq_conversion *c, rq_planned_file *file, const char *path,
                             const rq_gguf_header *keys, uint64_t part_bytes, rq_error *err)
{
    const rq_convert_spec *spec = c->spec;
    const rq_target_spec target = {path,        keys,       file->weights,
                                   file->types, part_bytes, fingerprint(c)};
    RQ_TRY(rq_target_plan(&file->target, &target, err));
    for (int i = 0; (path = rq_target_path(file->target, i)); i++)
        if (rq_model_reads(c->model, path) ||
            rq_model_reads(c->model, rq_path_format("%s.partial", path).text) ||
            (spec->importance_path && rq_is_same_file(path, spec->importance_path)) ||
            (spec->corpus && rq_is_same_file(path, spec->corpus_name)))
            return rq_fail(err, RQ_ERR_IO,
                           "writing %s would overwrite the source; name another output", path);
    return RQ_OK;
}

static rq_status plan_model(rq_conversion *c, rq_gguf_header *keys, const rq_recipe *recipe,
                            rq_error *err)
{
    const rq_convert_spec *spec = c->spec;
    const rq_weights *weights = &c->model->weights;
    rq_planned_file *file = &c->files[c->file_count++];
    RQ_TRY(apply_rules(file, weights, recipe->rules, err));
    for (int i = 0; i < spec->override_count; i++)
        RQ_TRY(apply_override(file->types, weights, spec->overrides[i], err));
    rq_model_to_gguf(keys, c->model);
    RQ_TRY(put_common_keys(keys, c->model, recipe, spec->revision, err));
    RQ_TRY(put_chat_template(keys, c->model, spec->revision, err));
    if (c->model->json) /* a GGUF's are inherited */
        rq_sampling_to_gguf(keys, &c->model->sampling);
    put_method_keys(keys, spec);
    if (spec->fit_bytes) {
        const uint64_t parts = spec->part_bytes ? (uint64_t)weights->count : 1;
        const uint64_t headers = keys->keys.size +
                                 (uint64_t)weights->count * RQ_TENSOR_HEADER_BYTES +
                                 parts * RQ_PART_HEADER_BYTES;
        RQ_TRY(rq_fit_types(file->types, &c->model->catalog, &c->importance, spec->fit_bytes,
                            headers, c->pool, spec->progress, err));
    }
    return plan_target(c, file, spec->path, keys, spec->part_bytes, err);
}

/* A drafter is small, has no statistics and is useless if it guesses badly: it keeps its experts
 * exact, whatever the model's recipe. */
static rq_status plan_drafter(rq_conversion *c, rq_gguf_header *keys, const rq_recipe *recipe,
                              rq_error *err)
{
    rq_error why;
    if (rq_drafter_export(&c->drafter, c->model, &why) != RQ_OK)
        return rq_fail(err, why.status, "%s; --no-drafter skips it", why.message);
    const rq_drafter_kind kind = c->drafter.network.draft.kind;
    if (kind == RQ_DRAFTER_NONE)
        return RQ_OK;
    if (recipe->rules->type != RQ_EXACT)
        recipe = rq_recipe_find("mxfp4");
    rq_planned_file *file = &c->files[c->file_count++];
    RQ_TRY(apply_rules(file, &c->drafter.weights, recipe->rules, err));
    rq_drafter_to_gguf(keys, &c->drafter, RQ_DIALECT_LLAMA_CPP);
    RQ_TRY(put_common_keys(keys, c->model, recipe, c->spec->revision, err));
    return plan_target(c, file, rq_drafter_path(c->spec->path, kind).text, keys, 0, err);
}

static rq_status plan(rq_conversion *c, rq_error *err)
{
    static const rq_type_rule undecided[] = {{RQ_GGUF_JOINED_TABLES, RQ_SMALL_TABLE_TYPE},
                                             {"*", RQ_UNDECIDED}};
    static const rq_recipe fitted = {"fit", undecided, FILE_TYPE_MIXED};
    const rq_convert_spec *spec = c->spec;
    const rq_recipe *recipe = spec->recipe ? rq_recipe_find(spec->recipe) : &fitted;
    if (!recipe)
        return rq_fail(
            err, RQ_ERR_ARGUMENT,
            "unknown recipe '%s'; choose lossless, mxfp4, q2 or agentic-q2, or use --fit",
            spec->recipe);
    RQ_TRY(rq_pool_open(&c->pool, spec->threads, err));
    RQ_TRY(spec->importance_path
               ? rq_importance_read(&c->importance, c->model, spec->importance_path, err)
               : rq_importance_start(&c->importance, &c->model->weights, err));
    rq_gguf_header keys = {0};
    rq_status status = plan_model(c, &keys, recipe, err);
    rq_gguf_header_free(&keys);
    if (status == RQ_OK && !spec->skip_drafter)
        status = plan_drafter(c, &keys, recipe, err);
    rq_gguf_header_free(&keys);
    return status;
}

rq_status rq_conversion_plan(rq_conversion **out, const rq_model *model,
                             const rq_convert_spec *spec, rq_error *err)
{
    *out = calloc(1, sizeof **out);
    if (!*out)
        return rq_fail_memory(err);
    (*out)->model = model;
    (*out)->spec = spec;
    return plan(*out, err);
}

const rq_planned_file *rq_conversion_file(const rq_conversion *conversion, int index)
{
    return index < conversion->file_count ? &conversion->files[index] : NULL;
}

void rq_conversion_close(rq_conversion *conversion)
{
    if (!conversion)
        return;
    for (int i = 0; i < conversion->file_count; i++) {
        rq_target_close(conversion->files[i].target, conversion->worth_resuming);
        free(conversion->files[i].types);
    }
    rq_drafter_close(&conversion->drafter);
    rq_importance_free(&conversion->importance);
    rq_pool_close(conversion->pool);
    free(conversion);
}
