#include "format/safetensors.h"

#include <string.h>

#include "format/numbers.h"

/* Pro's header, were it one file, would take 17 MB. */
enum { MAX_HEADER_BYTES = 100 << 20, SIZE_BYTES = 8 };

static int find_type(const char *dtype)
{
    static const struct {
        const char *name;
        int type;
    } types[] = {
        {"F32", RQ_F32},         {"F16", RQ_F16},
        {"BF16", RQ_BF16},       {"I32", RQ_I32},
        {"I64", RQ_I64},         {"F8_E4M3", RQ_FP8},
        {"I8", RQ_RECORD_BYTES}, {"U8", RQ_RECORD_BYTES},
        {"F4", RQ_RECORD_BYTES}, {"F8_E8M0", RQ_RECORD_BYTES},
    };
    for (size_t i = 0; i < RQ_COUNT(types); i++)
        if (strcmp(types[i].name, dtype) == 0)
            return types[i].type;
    return RQ_RECORD_UNKNOWN;
}

static bool size_at(uint64_t *out, const json_object *array, size_t index)
{
    int64_t value = -1;
    if (index < rq_json_length(array))
        rq_json_to_integer(&value, json_object_array_get_idx(array, index));
    *out = (uint64_t)value;
    return value >= 0;
}

static bool read_entry(rq_record *record, uint64_t span[2], const json_object *entry)
{
    const char *dtype = rq_json_text(entry, "dtype", NULL);
    const json_object *shape = rq_json_member(entry, "shape", json_type_array);
    const json_object *offsets = rq_json_get(entry, "data_offsets");
    if (!dtype || !shape || !size_at(&span[0], offsets, 0) || !size_at(&span[1], offsets, 1))
        return false;
    const size_t dims = rq_json_length(shape);
    /* A vision tower may have more dimensions; nothing that we read does. */
    *record = (rq_record){.type = dims <= RQ_MAX_DIMS ? find_type(dtype) : RQ_RECORD_UNKNOWN,
                          .dims = {1, 1, 1, 1}};
    rq_copy_printable(record->type_name, sizeof record->type_name, dtype, strlen(dtype));
    for (size_t i = 0; i < RQ_MIN(dims, RQ_MAX_DIMS); i++)
        if (!size_at(&record->dims[i], shape, dims - 1 - i))
            return false;
    if (strcmp(dtype, "F4") == 0) /* its shape counts codes, not bytes */
        record->dims[0] /= 2;
    return true;
}

static rq_status add_entry(rq_catalog *catalog, const char *name, const json_object *entry,
                           rq_mapping data, const char *path, rq_error *err)
{
    rq_record record;
    uint64_t span[2];
    uint64_t bytes = 0;
    if (read_entry(&record, span, entry)) {
        RQ_TRY(rq_catalog_add(&bytes, catalog, record, name, data, span[0], path, err));
        if (record.type == RQ_RECORD_UNKNOWN || span[0] + bytes == span[1])
            return RQ_OK;
    }
    char printable[RQ_MAX_NAME];
    rq_copy_printable(printable, sizeof printable, name, strlen(name));
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s is damaged: the type, shape and offsets of tensor %s do not agree; "
                   "download it again",
                   path, printable);
}

static rq_status add_entries(rq_catalog *catalog, json_object *header, rq_mapping data,
                             const char *path, const json_object *weight_map, const char *shard,
                             rq_error *err)
{
    json_object_object_foreach(header, name, entry)
    {
        const bool wanted = weight_map ? strcmp(rq_json_text(weight_map, name, ""), shard) == 0
                                       : strcmp(name, "__metadata__") != 0;
        if (wanted)
            RQ_TRY(add_entry(catalog, name, entry, data, path, err));
    }
    return RQ_OK;
}

uint64_t rq_safetensors_header_size(rq_mapping start)
{
    const bool sound = start.size > SIZE_BYTES && rq_load64(start.data) <= MAX_HEADER_BYTES &&
                       start.data[SIZE_BYTES] == '{';
    return sound ? SIZE_BYTES + rq_load64(start.data) : 0;
}

rq_status rq_safetensors_parse(rq_catalog *catalog, rq_mapping file, const char *path,
                               const json_object *weight_map, const char *shard, rq_error *err)
{
    const uint64_t size = rq_safetensors_header_size(file);
    if (!size || size > file.size)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s is truncated, or is not a safetensors file; download it again", path);
    json_object *header = NULL;
    rq_error cause;
    if (rq_json_parse(&header, (const char *)file.data + SIZE_BYTES, size - SIZE_BYTES,
                      "its header", &cause))
        return rq_fail(err, RQ_ERR_FORMAT, "%s is damaged: %s; download it again", path,
                       cause.message);
    const rq_mapping data = {file.data + size, file.size - size};
    const rq_status status = add_entries(catalog, header, data, path, weight_map, shard, err);
    json_object_put(header);
    return status;
}
