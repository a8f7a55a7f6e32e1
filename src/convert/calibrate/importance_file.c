/* Importance matrices as llama.cpp stores them. */
#include <stdlib.h>

#include "convert/calibrate/importance.h"
#include "format/numbers.h"

#define SUMS_SUFFIX ".in_sum2"
#define COUNTS_SUFFIX ".counts"
/* The legacy form has means, and no counts: they are taken to rest on this many rows. */
#define LEGACY_ROWS 4096.0F

typedef struct {
    rq_importance *importance;
    const rq_model *model;
    const char *path;
    rq_mapping file;
    int matched;
} importance_reader;

/* One entry of a file. Without `counts`, a mean is a value over `calls`. */
typedef struct {
    char name[RQ_MAX_NAME];
    const uint8_t *sums, *counts;
    uint64_t sum_count, count_count;
    float calls;
} stored_entry;

static rq_status fail_other_model(const importance_reader *in, const char *name, const char *why,
                                  rq_error *err)
{
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s is the importance matrix of another model: %s%s; make one for this model "
                   "with `rorqual imatrix`",
                   in->path, name, why);
}

static rq_status fail_damaged(const importance_reader *in, rq_error *err)
{
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s is damaged, or is not an importance matrix; make one with `rorqual imatrix`",
                   in->path);
}

static rq_status fill_entry(importance_reader *in, int weight, int parts,
                            const stored_entry *stored, rq_error *err)
{
    RQ_TRY(rq_importance_add_entry(in->importance, weight, parts, err));
    const rq_importance_entry *entry = &in->importance->entries[weight];
    memcpy(entry->sums, stored->sums, stored->sum_count * sizeof(float));
    rq_file_release(in->file, stored->sums, stored->sum_count * sizeof(float));
    for (uint64_t i = 0; !stored->counts && i < stored->sum_count; i++)
        entry->sums[i] *= LEGACY_ROWS / stored->calls;
    for (int part = 0; part < parts; part++) {
        entry->counts[part] = LEGACY_ROWS;
        if (stored->counts)
            memcpy(&entry->counts[part], stored->counts + part % stored->count_count * 4, 4);
    }
    for (uint64_t i = 0; i < stored->sum_count + parts; i++)
        if (!(entry->sums[i] >= 0 && isfinite(entry->sums[i])))
            return rq_fail(err, RQ_ERR_FORMAT,
                           "%s: the entry %s is negative, infinite or NaN; make the importance "
                           "matrix again",
                           in->path, stored->name);
    in->matched++;
    return RQ_OK;
}

static rq_status take_entry(importance_reader *in, const stored_entry *stored, rq_error *err)
{
    const rq_weights *weights = &in->model->weights;
    const rq_config *config = &in->model->config;
    int index = 0;
    while (index < weights->count && strcmp(weights->items[index].name, stored->name) != 0)
        index++;
    if (index == weights->count) { /* a drafter's block, after the last layer, may have entries */
        const bool beyond = strncmp(stored->name, "blk.", 4) == 0 &&
                            strtol(stored->name + 4, NULL, 10) > config->layers;
        return beyond ? fail_other_model(in, stored->name, " is past the last layer", err) : RQ_OK;
    }
    const rq_weight *weight = &weights->items[index];
    const uint64_t cols = (uint64_t)weight->tensor->cols;
    const bool by_group = rq_roles[weight->role].input == RQ_SITE_HEADS &&
                          stored->sum_count == cols * config->shape.groups;
    const int parts = by_group ? config->shape.groups : weight->count;
    if (stored->sum_count != cols * parts ||
        (stored->count_count != 1 && stored->count_count != (uint64_t)parts))
        return fail_other_model(in, stored->name, " has another size", err);
    return fill_entry(in, index, parts, stored, err);
}

static uint64_t value_count(const rq_record *record)
{
    return record->dims[0] * record->dims[1] * record->dims[2] * record->dims[3];
}

static rq_status read_gguf(importance_reader *in, rq_gguf *gguf, rq_catalog *catalog, rq_error *err)
{
    RQ_TRY(rq_gguf_parse(gguf, catalog, in->file, in->path, err));
    RQ_TRY(rq_standardise_names(catalog, RQ_NAMING_GGUF, in->path, err));
    in->importance->chunks = rq_gguf_count(gguf, "imatrix.chunk_count", 0);
    for (size_t i = 0; i < rq_catalog_count(catalog); i++) {
        const rq_record *sums = rq_catalog_record(catalog, i);
        const char *suffix = strrchr(sums->name, '.');
        if (!suffix || strcmp(suffix, SUMS_SUFFIX) != 0)
            continue;
        stored_entry stored = {.sums = sums->data, .sum_count = value_count(sums)};
        rq_copy_printable(stored.name, sizeof stored.name, sums->name, suffix - sums->name);
        const rq_record *counts = rq_catalog_find(catalog, "%s" COUNTS_SUFFIX, stored.name);
        if (!counts || counts->type != RQ_F32 || sums->type != RQ_F32)
            return fail_damaged(in, err);
        stored.counts = counts->data;
        stored.count_count = value_count(counts);
        RQ_TRY(take_entry(in, &stored, err));
    }
    return RQ_OK;
}

/* A count; then for each entry a name's length, the name, calls, a count and that many floats. */
static rq_status read_legacy(importance_reader *in, rq_error *err)
{
    const rq_mapping file = in->file;
    if (file.size < 4 || rq_load32(file.data) > RQ_MAX_RECORDS)
        return fail_damaged(in, err);
    size_t at = 4;
    for (uint32_t i = 0; i < rq_load32(file.data); i++) {
        const uint64_t name_size = file.size - at >= 4 ? rq_load32(file.data + at) : UINT32_MAX;
        if (name_size + 12 > file.size - at)
            return fail_damaged(in, err);
        const uint8_t *after_name = file.data + at + 4 + name_size;
        stored_entry stored = {.sums = after_name + 8,
                               .sum_count = rq_load32(after_name + 4),
                               .count_count = 1,
                               .calls = (float)RQ_MAX(rq_load32(after_name), 1)};
        rq_copy_printable(stored.name, sizeof stored.name, (const char *)file.data + at + 4,
                          name_size);
        at += name_size + 12 + 4 * stored.sum_count;
        if (at > file.size)
            return fail_damaged(in, err);
        RQ_TRY(take_entry(in, &stored, err));
    }
    return RQ_OK;
}

rq_status rq_importance_read(rq_importance *out, const rq_model *model, const char *path,
                             rq_error *err)
{
    importance_reader in = {.importance = out, .model = model, .path = path};
    RQ_TRY(rq_importance_start(out, &model->weights, err));
    RQ_TRY(rq_file_map(&in.file, path, err));
    rq_gguf gguf = {0};
    rq_catalog catalog = {0};
    rq_status status =
        rq_is_gguf(in.file) ? read_gguf(&in, &gguf, &catalog, err) : read_legacy(&in, err);
    if (status == RQ_OK && !in.matched)
        status = rq_fail(err, RQ_ERR_FORMAT,
                         "%s has no importance entry for any tensor of this model; make one with "
                         "`rorqual imatrix`",
                         path);
    rq_catalog_free(&catalog);
    rq_gguf_free(&gguf);
    rq_file_unmap(&in.file);
    return status;
}

static void put_floats(rq_gguf_header *header, rq_buffer *data, const char *name,
                       const float *values, int rows, int cols)
{
    static const char padding[RQ_GGUF_ALIGNMENT];
    const rq_tensor tensor = {.type = RQ_F32, .rows = rows, .cols = cols};
    rq_gguf_put_tensor(header, name, &tensor, 1);
    rq_buffer_append(data, values, rq_tensor_bytes(&tensor));
    rq_buffer_append(data, padding, data->failed ? 0 : header->data_bytes - data->size);
}

rq_status rq_importance_write(const char *path, const rq_importance *importance,
                              const char *dataset, rq_error *err)
{
    rq_gguf_header header = {0};
    rq_buffer data = {0};
    rq_buffer file = {0};
    rq_gguf_put_text(&header, "general.type", "imatrix");
    rq_gguf_put_array(&header, "imatrix.datasets", RQ_GGUF_STRING,
                      &(rq_string){dataset, strlen(dataset)}, 1);
    rq_gguf_put_number(&header, "imatrix.chunk_count", RQ_GGUF_U32, importance->chunks);
    rq_gguf_put_number(&header, "imatrix.chunk_size", RQ_GGUF_U32, importance->chunk_size);
    for (int i = 0; i < importance->weights->count; i++) {
        const rq_weight *weight = &importance->weights->items[i];
        const rq_importance_entry *entry = &importance->entries[i];
        if (!entry->parts)
            continue;
        put_floats(&header, &data, rq_path_format("%s" SUMS_SUFFIX, weight->name).text, entry->sums,
                   entry->parts, weight->tensor->cols);
        put_floats(&header, &data, rq_path_format("%s" COUNTS_SUFFIX, weight->name).text,
                   entry->counts, entry->parts, 1);
    }
    rq_status status = rq_gguf_header_finish(&file, &header, err);
    rq_buffer_append(&file, data.data, data.size);
    if (status == RQ_OK)
        status = data.failed || file.failed ? rq_fail_memory(err)
                                            : rq_file_write(path, file.data, file.size, err);
    rq_buffer_free(&file);
    rq_buffer_free(&data);
    rq_gguf_header_free(&header);
    return status;
}
