#include "model/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "base/watch.h"
#include "format/safetensors.h"
#include "model/drafter/drafter.h"
#include "model/engram/classes.h"
#include "model/load/revision.h"
#include "model/load/tables.h"
#include "model/load/v41_keys.h"

/* With other classes, Engram would read rows that mean nothing. */
static rq_status classify_tokens(rq_model *model, rq_error *err)
{
    const int stated = model->config.v41.token_classes;
    rq_vocabulary vocabulary;
    int count = 0;
    RQ_TRY(rq_model_vocabulary(&vocabulary, model, err));
    const rq_status status =
        rq_classify_tokens(model->network.token_classes, &count, &vocabulary, err);
    rq_vocabulary_free(&vocabulary);
    RQ_TRY(status);
    if (count == stated)
        return RQ_OK;
    return rq_fail(
        err, RQ_ERR_FORMAT,
        "%s: the tokenizer has %d token classes, but engram_compressed_vocab_size is %d; "
        "use the tokenizer.json that came with the model",
        model->path.text, count, stated);
}

static rq_status prepare_engram(rq_model *model, rq_error *err)
{
    rq_network *network = &model->network;
    network->token_classes = calloc(network->shape.vocab, sizeof(int32_t));
    if (!network->token_classes)
        return rq_fail_memory(err);
    RQ_TRY(model->json
               ? classify_tokens(model, err)
               : rq_read_engram_keys(network, &model->config, &model->gguf, model->path.text, err));
    network->padding_class = network->token_classes[model->config.v41.padding_token];
    rq_list_as_llama_cpp(&model->weights);
    return rq_multiply_engram_norms(&model->engram_norms, network, err);
}

static rq_status lay_out_and_bind(rq_model *model, rq_error *err)
{
    RQ_TRY(rq_network_lay_out(&model->network, &model->weights, &model->config, err));
    if (!model->json && !rq_gguf_find(&model->gguf, RQ_GGUF_DS4_V41_KEY))
        rq_list_as_llama_cpp(&model->weights);
    RQ_TRY(rq_bind_weights(&model->weights, &model->config.shape, &model->catalog, model->naming,
                           model->path.text, err));
    return model->config.architecture == RQ_ARCH_V41 ? prepare_engram(model, err) : RQ_OK;
}

static rq_status gguf_vocabulary(rq_vocabulary *out, const rq_model *model, rq_error *err)
{
    return rq_gguf_vocabulary(out, &model->gguf, model->path.text, err);
}

rq_status rq_model_load_gguf(rq_model *model, rq_error *err)
{
    const char *path = model->path.text;
    model->naming = RQ_NAMING_GGUF;
    model->read_vocabulary = gguf_vocabulary;
    RQ_TRY(rq_standardise_names(&model->catalog, model->naming, path, err));
    RQ_TRY(rq_config_from_gguf(&model->config, &model->gguf, &model->catalog, path, err));
    RQ_TRY(rq_sampling_from_gguf(&model->sampling, &model->gguf, path, err));

    const char *file = rq_base_name(path);
    if (!rq_gguf_text(model->name, sizeof model->name, &model->gguf, "general.name") ||
        !model->name[0])
        rq_copy_printable(model->name, sizeof model->name, file, strlen(file));
    rq_find_revision(model);
    return lay_out_and_bind(model, err);
}

static rq_status open_gguf(rq_model *model, rq_path path, rq_error *err)
{
    model->path = path;
    RQ_TRY(rq_gguf_open(&model->gguf, &model->catalog, path.text, err));
    return rq_model_load_gguf(model, err);
}

static rq_status checkpoint_vocabulary(rq_vocabulary *out, const rq_model *model, rq_error *err)
{
    const rq_path path = rq_path_format("%s/tokenizer.json", model->path.text);
    if (!rq_is_file(path.text))
        return rq_fail(err, RQ_ERR_IO, "%s is missing; download it from the model's repository",
                       path.text);
    return rq_vocabulary_read_json(out, path.text, err);
}

/* After its folder or, in Hugging Face's cache (models--OWNER--NAME/snapshots/COMMIT), NAME. */
static void name_checkpoint(rq_model *model)
{
    rq_path folder;
    if (!realpath(model->path.text, folder.text))
        folder = model->path;
    const bool cached = rq_name_matches("*/models--*--*/snapshots/*", folder.text);
    if (cached)
        *strcasestr(strcasestr(folder.text, "/models--"), "/snapshots/") = '\0';
    const char *name = rq_base_name(folder.text);
    while (cached && strstr(name, "--"))
        name = strstr(name, "--") + 2;
    rq_copy_printable(model->name, sizeof model->name, name, strlen(name));
}

static rq_status open_checkpoint(rq_model *model, rq_path folder, rq_error *err)
{
    const rq_path config = rq_path_format("%s/config.json", folder.text);
    model->path = folder;
    model->naming = RQ_NAMING_OFFICIAL;
    model->read_vocabulary = checkpoint_vocabulary;
    if (!rq_is_file(config.text))
        return rq_fail(err, RQ_ERR_IO,
                       "%s is missing; pass a checkpoint's whole folder, or a GGUF file",
                       config.text);
    RQ_TRY(rq_json_read(&model->json, config.text, err));
    RQ_TRY(rq_config_from_json(&model->config, model->json, config.text, err));
    RQ_TRY(rq_sampling_from_checkpoint(&model->sampling, folder.text, err));
    name_checkpoint(model);
    rq_find_revision(model);
    RQ_TRY(rq_checkpoint_open(&model->catalog, folder.text, err));
    RQ_TRY(rq_standardise_names(&model->catalog, model->naming, folder.text, err));
    return lay_out_and_bind(model, err);
}

/* A folder with no safetensors stands for the one GGUF model in it. */
static rq_status open_folder(rq_model *model, const char *folder, rq_error *err)
{
    rq_buffer names;
    rq_status status = rq_folder_list(&names, folder, "*", err);
    rq_path gguf = {""};
    int models = 0, tables = 0; /* the second by their names, which a model may have too */
    bool shards = false;
    for (size_t at = 0; at < names.size; at += strlen(names.data + at) + 1) {
        const char *name = names.data + at;
        shards |= rq_name_matches("*.safetensors", name);
        const bool table = rq_names_tables(name);
        if (rq_starts_gguf_model(name) && (table ? !tables++ && !models : !models++))
            gguf = rq_path_format("%s/%s", folder, name);
        if (!models && !tables &&
            rq_name_matches("*-of-?????.gguf", name)) /* opening it names the missing part */
            gguf = rq_path_format("%s/%s", folder, name);
    }
    rq_buffer_free(&names);
    if (status != RQ_OK)
        return status;
    if (shards || !gguf.text[0])
        return open_checkpoint(model, rq_path_format("%s", folder), err);
    models = models ? models : tables;
    if (models > 1)
        return rq_fail(err, RQ_ERR_IO, "%s holds %d GGUF models; pass one, such as %s", folder,
                       models, gguf.text);
    return open_gguf(model, gguf, err);
}

static rq_status open_path(rq_model *model, const char *path, rq_error *err)
{
    if (rq_is_folder(path))
        return open_folder(model, path, err);
    if (!rq_is_file(path))
        return rq_fail(err, RQ_ERR_IO,
                       "there is no model at %s; pass a GGUF file or a checkpoint folder", path);
    if (rq_name_matches("*.json", path) || rq_name_matches("*.safetensors", path))
        return open_checkpoint(model, rq_path_parent(path), err);
    return open_gguf(model, rq_path_format("%s", path), err);
}

bool rq_model_lacks_tables(const rq_model *model)
{
    const rq_weight *last = &model->weights.items[model->weights.count - 1];
    return last->role == RQ_W_ENGRAM_TABLE && !last->tensor->data;
}

static rq_status bind_tables_apart(rq_model *model, const char *path, rq_error *err)
{
    if (!rq_model_lacks_tables(model))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "%s has no use for Engram's tables; leave out --engram", model->name);
    rq_catalog tables = {0};
    rq_status status = rq_open_tables(&tables, path, err);
    if (status == RQ_OK)
        status = rq_bind_tables(&model->weights, &tables,
                                rq_path_format("the Engram table in %s", path).text, err);
    if (status == RQ_OK)
        status = rq_catalog_take_files(&model->catalog, &tables, err);
    rq_catalog_free(&tables);
    return status;
}

/* A file that merely lies nearby is never taken: nothing in it tells its release. */
static rq_status bind_own_tables(rq_model *model, rq_error *err)
{
    if (model->json || !rq_model_lacks_tables(model) || rq_count_tables(&model->catalog))
        return rq_bind_tables(&model->weights, &model->catalog, model->path.text, err);
    if (model->catalog.headers_only)
        return RQ_OK;
    const int part = model->gguf.absent_part;
    if (part)
        return rq_fail(err, RQ_ERR_IO,
                       "%s is missing, and with it Engram's table; download it, or name a table of "
                       "the same release with --engram",
                       rq_gguf_part_path(model->path.text, part).text);
    return rq_fail(err, RQ_ERR_IO,
                   "%s: Engram's table is missing; name one of the same release with --engram",
                   model->path.text);
}

rq_status rq_model_open_with(rq_model **out, const char *path, rq_open_options options,
                             rq_error *err)
{
    *out = NULL;
    rq_model *model = calloc(1, sizeof *model);
    if (!model)
        return rq_fail_memory(err);
    model->catalog.headers_only = options.headers_only;
    model->origin.path = rq_path_format("%s", path);
    model->origin.engram = rq_path_format("%s", options.engram ? options.engram : "");
    rq_status status = open_path(model, path, err);
    if (status == RQ_OK)
        status = options.engram ? bind_tables_apart(model, options.engram, err)
                                : bind_own_tables(model, err);
    if (status == RQ_OK)
        *out = model;
    else
        rq_model_close(model);
    return status;
}

rq_status rq_model_open(rq_model **out, const char *path, rq_error *err)
{
    return rq_model_open_with(out, path, (rq_open_options){0}, err);
}

void rq_model_close(rq_model *model)
{
    if (!model)
        return;
    rq_model_drop_drafter(model);
    rq_network_free(&model->network);
    free(model->weights.items);
    free(model->engram_norms);
    rq_gguf_free(&model->gguf);
    json_object_put(model->json);
    rq_catalog_free(&model->catalog);
    rq_file_unmap(&model->memory);
    free(model);
}

void rq_model_to_gguf(rq_gguf_header *header, const rq_model *model)
{
    const bool v41 = model->config.architecture == RQ_ARCH_V41;
    rq_config_to_gguf(header, &model->config, v41 ? RQ_GGUF_V41 : RQ_GGUF_ARCHITECTURE);
    if (v41)
        rq_write_v41_keys(header, &model->config, &model->network);
}

bool rq_model_reads(const rq_model *model, const char *path)
{
    static const char *const texts[] = {"config.json", "tokenizer.json", RQ_GENERATION_CONFIG,
                                        RQ_CHECKPOINT_INDEX};
    for (size_t i = 0; i < RQ_COUNT(texts); i++)
        if (rq_is_same_file(path, rq_path_format("%s/%s", model->path.text, texts[i]).text))
            return true;
    for (size_t i = 0; rq_catalog_file_at(&model->catalog, i); i++)
        if (rq_is_same_file(path, rq_catalog_file_at(&model->catalog, i)->path))
            return true;
    return false;
}

static rq_status check_files(const rq_catalog *catalog, rq_error *err)
{
    const rq_catalog_file *file;
    for (size_t i = 0; (file = rq_catalog_file_at(catalog, i)); i++)
        RQ_TRY(rq_watch_check(file->mapping.data, err));
    return RQ_OK;
}

rq_status rq_model_check_files(const rq_model *model, rq_error *err)
{
    const rq_drafter *drafter = model->drafter;
    RQ_TRY(check_files(&model->catalog, err));
    if (!drafter)
        return RQ_OK;
    return check_files(drafter->checkpoint ? &drafter->checkpoint->catalog : &drafter->catalog,
                       err);
}

static void release_files(const rq_catalog *catalog)
{
    const rq_catalog_file *file;
    for (size_t i = 0; (file = rq_catalog_file_at(catalog, i)); i++)
        rq_file_release(file->mapping, file->mapping.data, file->mapping.size);
}

void rq_model_release_files(const rq_model *model)
{
    release_files(&model->catalog);
    if (model->drafter)
        release_files(&model->drafter->catalog);
}

const rq_network *rq_model_network(const rq_model *model)
{
    return model->drafter ? &model->drafter->network : &model->network;
}

const rq_network *rq_model_network_alone(const rq_model *model)
{
    return &model->network;
}

rq_architecture rq_model_architecture(const rq_model *model)
{
    return model->config.architecture;
}

const rq_origin *rq_model_origin(const rq_model *model)
{
    return &model->origin;
}

const char *rq_model_name(const rq_model *model)
{
    return model->name;
}

int rq_model_context(const rq_model *model)
{
    return model->config.context;
}

rq_status rq_model_vocabulary(rq_vocabulary *out, const rq_model *model, rq_error *err)
{
    *out = (rq_vocabulary){0};
    RQ_TRY(model->read_vocabulary(out, model, err));
    const int rows = model->config.shape.vocab;
    const rq_status status =
        out->token_count <= rows
            ? rq_vocabulary_pad(out, rows, err)
            : rq_fail(err, RQ_ERR_FORMAT,
                      "%s: the tokenizer has %d tokens but the model only %d; use its own",
                      model->path.text, out->token_count, rows);
    if (status != RQ_OK)
        rq_vocabulary_free(out);
    return status;
}
