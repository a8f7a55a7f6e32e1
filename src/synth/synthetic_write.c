/* A synthetic model as a GGUF or a checkpoint folder. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "convert/target.h"
#include "format/blocks.h"
#include "format/safetensors.h"
#include "model/drafter/drafter.h"
#include "synth/synthesis.h"
#include "synth/synthetic.h"
#include "synth/v41.h"

/* Marks a config.json as ours, and so as safe to replace. */
#define SYNTHETIC_KEY "rorqual_synthetic"
#define SHARD_NAME "model-00001-of-00001.safetensors"

static rq_status write_to_target(void *target, int weight, uint64_t offset, const void *data,
                                 size_t size, rq_error *err)
{
    return rq_target_write(target, weight, offset, data, size, err);
}

/* Some of the model's weights, from `first` on, under the given keys. */
typedef struct {
    const char *path;
    const rq_gguf_header *keys;
    int first, count;
} gguf_part;

static rq_status fill_target(rq_target *target, rq_synthesis *synthesis, gguf_part part,
                             rq_progress progress, rq_error *err)
{
    rq_buffer_free(&synthesis->queue);
    for (int w = 0; w < part.count; w++) {
        const rq_windows *codes = &synthesis->windows[2 * (part.first + w)];
        for (int m = 0; m < synthesis->model->weights.items[part.first + w].count; m++)
            rq_synthesis_queue(synthesis, codes, m, w, m * rq_windows_bytes(codes));
    }
    int done = 0;
    RQ_TRY(rq_target_start(&done, target, err));
    RQ_TRY(rq_synthesis_run(synthesis, write_to_target, target, progress, err));
    return rq_target_commit(target, err);
}

static rq_status write_part(rq_synthesis *synthesis, gguf_part part, rq_progress progress,
                            rq_error *err)
{
    const rq_weights weights = {synthesis->model->weights.items + part.first, part.count};
    rq_type *types = calloc((size_t)weights.count, sizeof *types);
    if (!types)
        return rq_fail_memory(err);
    for (int w = 0; w < weights.count; w++)
        types[w] = weights.items[w].tensor->type;
    const rq_target_spec spec = {
        .path = part.path, .keys = part.keys, .weights = &weights, .types = types};
    rq_target *target = NULL;
    rq_status status = rq_target_plan(&target, &spec, err);
    if (status == RQ_OK)
        status = fill_target(target, synthesis, part, progress, err);
    rq_target_close(target, false);
    free(types);
    return status;
}

static rq_status write_gguf(const char *path, rq_synthesis *synthesis,
                            const rq_vocabulary *vocabulary, rq_progress progress, rq_error *err)
{
    const rq_model *model = synthesis->model;
    const rq_drafter *drafter = model->drafter;
    const int own = model->weights.count - (drafter ? drafter->weights.count : 0);
    rq_gguf_header keys = {0};
    rq_model_to_gguf(&keys, model);
    rq_gguf_put_text(&keys, "general.name", model->name);
    rq_gguf_put_vocabulary(&keys, vocabulary);
    rq_status status = write_part(synthesis, (gguf_part){path, &keys, 0, own}, progress, err);
    rq_gguf_header_free(&keys);
    if (status != RQ_OK || !drafter)
        return status;

    const rq_path beside = rq_drafter_path(path, drafter->network.draft.kind);
    rq_drafter_to_gguf(&keys, drafter, RQ_DIALECT_DS4);
    status = write_part(synthesis, (gguf_part){beside.text, &keys, own, drafter->weights.count},
                        progress, err);
    rq_gguf_header_free(&keys);
    return status;
}

/* A checkpoint of one shard. */
typedef struct {
    rq_buffer header, index; /* JSON, less the closing braces */
    uint64_t data_bytes;
    rq_output file;
} shard;

static void list_tensor(shard *s, const char *name, const char *dtype, bool vector, int rows,
                        int cols, uint64_t bytes)
{
    rq_buffer_printf(&s->index, "%s\n\"%s\": \"" SHARD_NAME "\"", s->data_bytes ? "," : "", name);
    rq_buffer_printf(&s->header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", name, dtype);
    if (!vector)
        rq_buffer_printf(&s->header, "%d,", rows);
    rq_buffer_printf(&s->header, "%d],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", cols,
                     s->data_bytes, s->data_bytes + bytes);
    s->data_bytes += bytes;
}

static void list_matrix(shard *s, rq_synthesis *synthesis, int w, int m)
{
    const rq_weight *weight = &synthesis->model->weights.items[w];
    const rq_tensor *t = weight->tensor;
    const rq_windows *codes = &synthesis->windows[2 * w];
    const rq_windows *scales = codes + 1;
    const bool fp4 = t->type == RQ_FP4;
    const char *dtype = fp4 ? "I8" : scales->units ? "F8_E4M3" : rq_type_describe(t->type)->name;
    char name[RQ_MAX_NAME];
    rq_weight_official_name(name, weight, m);
    char *markov = strstr(name, "markov_w");
    if (markov && synthesis->model->config.architecture == RQ_ARCH_V41)
        snprintf(markov, name + sizeof name - markov, "%s.weight",
                 weight->role == RQ_W_MARKOV_IN ? "embed" : "head");
    rq_synthesis_queue(synthesis, codes, m, 0, s->data_bytes);
    list_tensor(s, name, dtype, rq_roles[weight->role].rows == RQ_DIM_ONE, t->rows,
                fp4 ? t->cols / 2 : t->cols, rq_windows_bytes(codes));
    if (!scales->units)
        return;
    memcpy(strrchr(name, '.'), ".scale", sizeof ".scale"); /* in place of ".weight" */
    rq_synthesis_queue(synthesis, scales, m, 0, s->data_bytes);
    list_tensor(s, name, "F8_E8M0", false,
                fp4 || t->row_scales ? t->rows : RQ_CEIL_DIV(t->rows, rq_fp8_tile(t)),
                t->cols / (fp4 ? RQ_FP4_BLOCK : rq_fp8_tile(t)), rq_windows_bytes(scales));
}

static rq_status write_to_shard(void *user, int place, uint64_t offset, const void *data,
                                size_t size, rq_error *err)
{
    (void)place;
    const shard *s = user;
    return rq_output_write(&s->file, s->header.size + offset, data, size, err);
}

static rq_status write_shard(shard *s, const char *folder, rq_synthesis *synthesis,
                             rq_progress progress, rq_error *err)
{
    const rq_weights *weights = &synthesis->model->weights;
    rq_buffer_extend(&s->header, sizeof(uint64_t));
    rq_buffer_puts(&s->header, "{\"__metadata__\":{\"format\":\"pt\"}");
    rq_buffer_puts(&s->index, "{\"weight_map\": {");
    for (int w = 0; w < weights->count; w++)
        for (int m = 0; m < weights->items[w].count; m++)
            list_matrix(s, synthesis, w, m);
    rq_buffer_printf(&s->header, "%-*s", (int)(8 - s->header.size % 8), "}");
    rq_buffer_printf(&s->index, "},\n\"metadata\": {\"total_size\": %" PRIu64 "}}\n",
                     s->data_bytes);
    if (s->header.failed || s->index.failed)
        return rq_fail_memory(err);
    memcpy(s->header.data, &(uint64_t){s->header.size - sizeof(uint64_t)}, sizeof(uint64_t));

    const rq_path path = rq_path_format("%s/" SHARD_NAME, folder);
    RQ_TRY(rq_check_free_space(path.text, s->data_bytes, err));
    RQ_TRY(rq_output_open(&s->file, path.text, false, err));
    RQ_TRY(rq_output_write(&s->file, 0, s->header.data, s->header.size, err));
    RQ_TRY(rq_synthesis_run(synthesis, write_to_shard, s, progress, err));
    RQ_TRY(rq_output_commit(&s->file, s->header.size + s->data_bytes, err));
    return rq_file_write(rq_path_format("%s/" RQ_CHECKPOINT_INDEX, folder).text, s->index.data,
                         s->index.size, err);
}

static bool holds_real_model(const char *config_path)
{
    json_object *config = NULL;
    rq_json_read(&config, config_path, NULL);
    const bool real = rq_is_file(config_path) && !rq_json_get(config, SYNTHETIC_KEY);
    json_object_put(config);
    return real;
}

/* config.json comes last: until then the folder is no model. */
static rq_status write_checkpoint(const char *folder, rq_synthesis *synthesis,
                                  const rq_vocabulary *vocabulary, rq_progress progress,
                                  rq_error *err)
{
    const rq_path config_path = rq_path_format("%s/config.json", folder);
    if (holds_real_model(config_path.text))
        return rq_fail(err, RQ_ERR_IO, "%s already holds a model; name a new folder", folder);
    RQ_TRY(rq_make_folder(folder, err));
    shard s = {.file.fd = -1};
    rq_status status = write_shard(&s, folder, synthesis, progress, err);
    rq_output_close(&s.file, false);
    rq_buffer_free(&s.header);
    rq_buffer_free(&s.index);
    RQ_TRY(status);
    RQ_TRY(rq_vocabulary_write_json(rq_path_format("%s/tokenizer.json", folder).text, vocabulary,
                                    err));
    json_object *config = rq_config_to_json(&synthesis->model->config);
    if (config && synthesis->model->drafter)
        rq_drafter_to_json(config, synthesis->model->drafter);
    if (config && synthesis->model->config.architecture == RQ_ARCH_V41)
        config = rq_synthetic_v41_json(config, synthesis->model);
    if (config)
        json_object_object_add(config, SYNTHETIC_KEY, json_object_new_boolean(true));
    status = rq_json_write(config_path.text, config, err);
    json_object_put(config);
    return status;
}

rq_status rq_synthetic_write(const char *path, const rq_synthetic_spec *spec, rq_progress progress,
                             rq_error *err)
{
    rq_synthesis synthesis;
    rq_vocabulary vocabulary = {0};
    rq_status status = rq_synthesis_open(&synthesis, spec, err);
    if (status == RQ_OK)
        status = rq_model_vocabulary(&vocabulary, synthesis.model, err);
    if (status == RQ_OK)
        status = (synthesis.model->naming == RQ_NAMING_GGUF ? write_gguf : write_checkpoint)(
            path, &synthesis, &vocabulary, progress, err);
    rq_vocabulary_free(&vocabulary);
    rq_synthesis_close(&synthesis);
    return status;
}
