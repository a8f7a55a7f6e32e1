#include "format/catalog.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void rq_copy_printable(char *out, size_t capacity, const char *text, size_t size)
{
    const size_t kept = RQ_MIN(size, capacity - 1);
    for (size_t i = 0; i < kept; i++)
        out[i] = text[i] >= ' ' && text[i] <= '~' ? text[i] : '?';
    out[kept] = '\0';
}

rq_status rq_catalog_map(rq_mapping *out, rq_catalog *catalog, const char *path, rq_error *err)
{
    RQ_TRY(rq_file_map(out, path, err));
    const rq_catalog_file file = {*out, strdup(path)};
    if (file.path)
        rq_buffer_append(&catalog->files, &file, sizeof file);
    if (file.path && !catalog->files.failed)
        return RQ_OK;
    free(file.path);
    rq_file_unmap(out);
    return rq_fail_memory(err);
}

/* False if the sizes are impossible for the type. */
static bool measure(uint64_t *bytes, const rq_record *record)
{
    const rq_type_info *info = rq_type_describe(record->type);
    const uint64_t block = info ? info->block_values : 1;
    bool overflow =
        __builtin_mul_overflow(record->dims[0] / block, info ? info->block_bytes : 1, bytes);
    for (int i = 1; i < RQ_MAX_DIMS; i++)
        overflow |= __builtin_mul_overflow(*bytes, record->dims[i], bytes);
    return !overflow && record->dims[0] % block == 0;
}

rq_status rq_catalog_add(uint64_t *bytes, rq_catalog *catalog, rq_record record, const char *name,
                         rq_mapping data, uint64_t offset, const char *path, rq_error *err)
{
    char printable[RQ_MAX_NAME];
    rq_copy_printable(printable, sizeof printable, name, strlen(name));
    if (rq_catalog_count(catalog) == RQ_MAX_RECORDS)
        return rq_fail(err, RQ_ERR_FORMAT, "%s: more than %d tensors", path, RQ_MAX_RECORDS);
    *bytes = 0;
    if (record.type != RQ_RECORD_UNKNOWN) {
        if (!measure(bytes, &record))
            return rq_fail(err, RQ_ERR_FORMAT,
                           "%s is damaged: tensor %s has a size that its type %s cannot have; "
                           "download it again",
                           path, printable, record.type_name);
        if (offset > data.size || *bytes > data.size - offset)
            return rq_fail(err, RQ_ERR_FORMAT,
                           "%s is truncated: tensor %s runs past the end of the file; finish or "
                           "repeat the download",
                           path, printable);
        record.data = data.data + offset;
    }
    record.name = strdup(printable);
    if (record.name)
        rq_buffer_append(&catalog->records, &record, sizeof record);
    if (record.name && !catalog->records.failed)
        return RQ_OK;
    free(record.name);
    return rq_fail_memory(err);
}

static bool rename_record(rq_record *record, const rq_alias *aliases, size_t count)
{
    char name[2 * RQ_MAX_NAME];
    snprintf(name, sizeof name, "^%s", record->name);
    for (size_t i = 0; i < count; i++) {
        char *found = strstr(name, aliases[i].from);
        if (!found)
            continue;
        char rest[sizeof name];
        snprintf(rest, sizeof rest, "%s", found + strlen(aliases[i].from));
        snprintf(found, sizeof name - (size_t)(found - name), "%s%s", aliases[i].to, rest);
    }
    free(record->name);
    record->name = strdup(name + 1);
    return record->name != NULL;
}

static int compare_records(const void *a, const void *b)
{
    return strcmp(((const rq_record *)a)->name, ((const rq_record *)b)->name);
}

rq_status rq_catalog_finish(rq_catalog *catalog, const rq_alias *aliases, size_t count,
                            const char *path, rq_error *err)
{
    rq_record *records = (rq_record *)catalog->records.data;
    const size_t total = rq_catalog_count(catalog);
    for (size_t i = 0; i < total; i++)
        if (!rename_record(&records[i], aliases, count))
            return rq_fail_memory(err);
    if (total)
        qsort(records, total, sizeof *records, compare_records);
    for (size_t i = 1; i < total; i++)
        if (compare_records(&records[i - 1], &records[i]) == 0)
            return rq_fail(err, RQ_ERR_FORMAT,
                           "%s holds the tensor %s twice; are two models' files mixed?", path,
                           records[i].name);
    return RQ_OK;
}

rq_status rq_catalog_take_files(rq_catalog *catalog, rq_catalog *from, rq_error *err)
{
    rq_buffer_append(&catalog->files, from->files.data, from->files.size);
    if (catalog->files.failed)
        return rq_fail_memory(err);
    rq_buffer_free(&from->files);
    return RQ_OK;
}

void rq_catalog_free(rq_catalog *catalog)
{
    for (size_t i = 0; i < rq_catalog_count(catalog); i++)
        free(rq_catalog_record(catalog, i)->name);
    for (size_t i = 0; rq_catalog_file_at(catalog, i); i++) {
        rq_catalog_file file = *rq_catalog_file_at(catalog, i);
        rq_file_unmap(&file.mapping);
        free(file.path);
    }
    rq_buffer_free(&catalog->records);
    rq_buffer_free(&catalog->files);
}

size_t rq_catalog_count(const rq_catalog *catalog)
{
    return catalog->records.size / sizeof(rq_record);
}

const rq_record *rq_catalog_record(const rq_catalog *catalog, size_t index)
{
    return (const rq_record *)catalog->records.data + index;
}

const rq_record *rq_catalog_find(const rq_catalog *catalog, const char *format, ...)
{
    char name[RQ_MAX_NAME];
    va_list args;
    va_start(args, format);
    vsnprintf(name, sizeof name, format, args);
    va_end(args);
    const rq_record key = {.name = name};
    const size_t count = rq_catalog_count(catalog);
    return count ? bsearch(&key, catalog->records.data, count, sizeof key, compare_records) : NULL;
}

const rq_catalog_file *rq_catalog_file_at(const rq_catalog *catalog, size_t index)
{
    const bool exists = index < catalog->files.size / sizeof(rq_catalog_file);
    return exists ? (const rq_catalog_file *)catalog->files.data + index : NULL;
}
