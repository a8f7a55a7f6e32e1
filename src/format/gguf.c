#include "format/gguf.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/numbers.h"

enum {
    MAX_KEYS = 1 << 16,
    MAX_NESTING = 4,
    LEAST_KEY_BYTES = 13,
    LEAST_RECORD_BYTES = 24,
    STRING_PREFIX_BYTES = 8,
    TYPE_I8 = 24,
    TYPE_F8 = 43,
};

static const char CUT_SHORT[] = "its header runs past the end of the file";

/* Once a read fails, `problem` says why and later reads give zeros. */
typedef struct {
    const uint8_t *at, *end;
    const char *problem;
} gguf_cursor;

static void give_up(gguf_cursor *in, const char *problem)
{
    if (!in->problem)
        in->problem = problem;
}

static bool has_room(gguf_cursor *in, uint64_t count, size_t each)
{
    if (count > (size_t)(in->end - in->at) / each)
        give_up(in, CUT_SHORT);
    return !in->problem;
}

static const uint8_t *take(gguf_cursor *in, uint64_t count, size_t each)
{
    static const uint8_t zeros[sizeof(uint64_t)];
    if (!has_room(in, count, each))
        return zeros;
    in->at += count * each;
    return in->at - count * each;
}

static uint32_t take32(gguf_cursor *in)
{
    return rq_load32(take(in, 1, sizeof(uint32_t)));
}

static uint64_t take64(gguf_cursor *in)
{
    return rq_load64(take(in, 1, sizeof(uint64_t)));
}

static rq_string take_string(gguf_cursor *in)
{
    const uint64_t size = take64(in);
    const char *data = (const char *)take(in, size, 1);
    return (rq_string){data, in->problem ? 0 : size};
}

static rq_gguf_type take_type(gguf_cursor *in)
{
    const uint32_t type = take32(in);
    if (type < RQ_GGUF_TYPE_COUNT)
        return (rq_gguf_type)type;
    give_up(in, "a key has an unknown type");
    return RQ_GGUF_U8;
}

size_t rq_gguf_type_size(rq_gguf_type type)
{
    static const uint8_t sizes[RQ_GGUF_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    return sizes[type];
}

static void skip_values(gguf_cursor *in, rq_gguf_type type, uint64_t count, int depth)
{
    if (rq_gguf_type_size(type)) {
        take(in, count, rq_gguf_type_size(type));
        return;
    }
    if (depth > MAX_NESTING)
        give_up(in, "its arrays nest too deeply");
    for (uint64_t i = 0; has_room(in, count - i, STRING_PREFIX_BYTES) && i < count; i++) {
        if (type == RQ_GGUF_STRING) {
            take_string(in);
        } else {
            const rq_gguf_type element = take_type(in);
            skip_values(in, element, take64(in), depth + 1);
        }
    }
}

static rq_gguf_key take_key(gguf_cursor *in)
{
    const uint8_t *start = in->at;
    rq_gguf_key key = {.count = 1};
    key.name = take_string(in);
    key.type = take_type(in);
    if (key.type == RQ_GGUF_ARRAY) {
        key.array = true;
        key.type = take_type(in);
        key.count = take64(in);
    }
    key.values = in->at;
    skip_values(in, key.type, key.count, 0);
    key.stored = (rq_string){(const char *)start, (size_t)(in->at - start)};
    return key;
}

static void set_type(rq_record *record, uint32_t id)
{
    static const char *const undecoded[] = {
        [9] = "Q8_1",  [15] = "Q8_K",  [24] = "I8",     [25] = "I16",
        [28] = "F64",  [34] = "TQ1_0", [35] = "TQ2_0",  [40] = "NVFP4",
        [41] = "Q1_0", [42] = "Q2_0",  [43] = "F8_E4M3"};
    /* Our own types have ids that mean nothing in a GGUF. */
    const rq_type_info *info = id < RQ_MXFP8 ? rq_type_describe((int)id) : NULL;
    const char *name = id < RQ_COUNT(undecoded) && undecoded[id] ? undecoded[id] : "unknown";
    record->type = info ? (int)id : RQ_RECORD_UNKNOWN;
    snprintf(record->type_name, sizeof record->type_name, "%s (%u)", info ? info->name : name, id);
}

/* `name` takes RQ_MAX_NAME bytes. */
static rq_record take_record(gguf_cursor *in, char *name, uint32_t *type, uint64_t *offset)
{
    const rq_string spelled = take_string(in);
    rq_copy_printable(name, RQ_MAX_NAME, spelled.data, spelled.size);
    const uint32_t dims = take32(in);
    if (dims > RQ_MAX_DIMS)
        give_up(in, "a tensor has more than four dimensions");
    rq_record record = {0};
    for (uint32_t i = 0; i < RQ_MAX_DIMS; i++)
        record.dims[i] = i < dims ? take64(in) : 1;
    *type = take32(in);
    set_type(&record, *type);
    *offset = take64(in);
    return record;
}

static rq_status fail_damaged(const char *path, const char *problem, rq_error *err)
{
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s is truncated or damaged: %s; finish or repeat the download", path, problem);
}

/* The bytes from `offset` to the next of the `count` tensors that `in` lists, or to `end`. */
static uint64_t room_at(uint64_t offset, uint64_t end, gguf_cursor in, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        char name[RQ_MAX_NAME];
        uint32_t type;
        uint64_t other;
        take_record(&in, name, &type, &other);
        end = other > offset ? RQ_MIN(end, other) : end;
    }
    return end - offset;
}

/* ds4 stores Engram's rows as plain bytes, and a key says what they mean. */
static bool is_ds4_table(const rq_record *record, const char *name, const rq_gguf *gguf)
{
    char encoding[32];
    return strstr(name, ".engram_embd.") &&
           record->dims[0] == (uint64_t)rq_type_describe(RQ_FP8_ROW)->block_bytes &&
           (!rq_gguf_text(encoding, sizeof encoding, gguf, "deepseek41.engram.encoding") ||
            strcmp(encoding, "e4m3_e8m0_32_row264") == 0);
}

/* A draft of llama.cpp gave MXFP8 the id that went to F8_E4M3, which has no scales. Only its size
 * tells them apart. */
static bool has_scales(const rq_record *record, uint64_t room, size_t alignment)
{
    return room - record->dims[0] * record->dims[1] >= alignment;
}

/* The data starts after the last record, so a first pass finds where. */
static rq_status read_records(rq_catalog *catalog, gguf_cursor in, uint64_t count, rq_mapping file,
                              const rq_gguf *gguf, const char *path, rq_error *err)
{
    const size_t alignment = (size_t)rq_gguf_count(gguf, "general.alignment", RQ_GGUF_ALIGNMENT);
    if (alignment == 0 || alignment & (alignment - 1))
        return fail_damaged(path, "general.alignment is not a power of two", err);
    char name[RQ_MAX_NAME];
    uint32_t type = 0;
    uint64_t offset = 0;
    const gguf_cursor first = in;
    gguf_cursor ahead = in;
    for (uint64_t i = 0; i < count && !ahead.problem; i++)
        take_record(&ahead, name, &type, &offset);
    if (ahead.problem)
        return fail_damaged(path, ahead.problem, err);
    const size_t start = RQ_MIN(RQ_ROUND_UP((size_t)(ahead.at - file.data), alignment), file.size);
    const rq_mapping data = {file.data + start, file.size - start};
    uint64_t total = 0;
    bool sized = false; /* once is enough, since a name that comes twice is refused later */
    for (uint64_t i = 0; i < count; i++) {
        rq_record record = take_record(&in, name, &type, &offset);
        if (type == TYPE_I8 && is_ds4_table(&record, name, gguf)) {
            record.type = RQ_FP8_ROW;
            record.dims[0] = (uint64_t)rq_type_describe(RQ_FP8_ROW)->block_values;
        } else if (type == TYPE_F8 && !sized && strcmp(name, RQ_GGUF_JOINED_TABLES) == 0) {
            sized = true;
            if (has_scales(&record, room_at(offset, data.size, first, count), alignment))
                record.type = RQ_MXFP8;
        }
        uint64_t bytes = 0;
        RQ_TRY(rq_catalog_add(&bytes, catalog, record, name, data, offset, path, err));
        total += bytes;
        if (offset % alignment || total > data.size)
            return fail_damaged(path, "its tensors are misplaced", err);
    }
    return RQ_OK;
}

bool rq_is_gguf(rq_mapping file)
{
    return file.size >= 4 && memcmp(file.data, RQ_GGUF_MAGIC, 4) == 0;
}

bool rq_gguf_header_goes_on(rq_mapping start)
{
    if (!rq_is_gguf(start))
        return false;
    gguf_cursor in = {start.data + 4, start.data + start.size, NULL};
    take32(&in);
    const uint64_t records = take64(&in);
    const uint64_t keys = take64(&in);
    if (keys > MAX_KEYS || records > RQ_MAX_RECORDS)
        return false;
    for (uint64_t i = 0; i < keys && !in.problem; i++)
        take_key(&in);
    char name[RQ_MAX_NAME];
    uint32_t type = 0;
    uint64_t offset = 0;
    for (uint64_t i = 0; i < records && !in.problem; i++)
        take_record(&in, name, &type, &offset);
    return in.problem == CUT_SHORT;
}

rq_status rq_gguf_parse(rq_gguf *out, rq_catalog *catalog, rq_mapping file, const char *path,
                        rq_error *err)
{
    *out = (rq_gguf){0};
    if (!rq_is_gguf(file))
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s is %s; pass a GGUF file or a checkpoint folder, or download it again",
                       path, file.size ? "not a GGUF file" : "empty");
    gguf_cursor in = {file.data + 4, file.data + file.size, NULL};
    const uint32_t version = take32(&in);
    if (!in.problem && version != 2 && version != RQ_GGUF_VERSION)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s is GGUF version %u; use a little-endian file of version 2 or 3", path,
                       version);
    const uint64_t records = take64(&in);
    const uint64_t keys = take64(&in);
    if (keys > MAX_KEYS || records > RQ_MAX_RECORDS)
        give_up(&in, "it counts more keys or tensors than any model has");
    if (!has_room(&in, keys, LEAST_KEY_BYTES) || !has_room(&in, records, LEAST_RECORD_BYTES))
        return fail_damaged(path, in.problem, err);

    out->keys = calloc(keys + 1, sizeof *out->keys);
    if (!out->keys)
        return rq_fail_memory(err);
    for (uint64_t i = 0; i < keys && !in.problem; i++)
        out->keys[i] = take_key(&in);
    if (in.problem)
        return fail_damaged(path, in.problem, err);
    out->key_count = keys;
    return read_records(catalog, in, records, file, out, path, err);
}

void rq_gguf_free(rq_gguf *gguf)
{
    free(gguf->keys);
    *gguf = (rq_gguf){0};
}

const rq_gguf_key *rq_gguf_find(const rq_gguf *gguf, const char *name)
{
    const size_t size = strlen(name);
    for (size_t i = 0; i < gguf->key_count; i++)
        if (gguf->keys[i].name.size == size && memcmp(gguf->keys[i].name.data, name, size) == 0)
            return &gguf->keys[i];
    return NULL;
}

bool rq_gguf_number(double *out, const rq_gguf_key *key, uint64_t index)
{
    const size_t size = key ? rq_gguf_type_size(key->type) : 0;
    if (!size || index >= key->count)
        return false;
    uint64_t bits = 0;
    memcpy(&bits, key->values + index * size, size);
    const size_t spare = 64 - 8 * size;
    const rq_gguf_type type = key->type;
    if (type == RQ_GGUF_F64)
        memcpy(out, &bits, sizeof *out);
    else if (type == RQ_GGUF_F32)
        *out = rq_bits_float((uint32_t)bits);
    else if (type == RQ_GGUF_I8 || type == RQ_GGUF_I16 || type == RQ_GGUF_I32 ||
             type == RQ_GGUF_I64)
        *out = (double)((int64_t)(bits << spare) >> spare);
    else
        *out = (double)bits;
    return true;
}

int rq_gguf_count(const rq_gguf *gguf, const char *name, int fallback)
{
    double value = 0;
    const bool sound = rq_gguf_number(&value, rq_gguf_find(gguf, name), 0) && value >= 0 &&
                       value <= INT32_MAX && value == floor(value);
    return sound ? (int)value : fallback;
}

static bool is_string(const rq_gguf_key *key)
{
    return key && !key->array && key->type == RQ_GGUF_STRING;
}

rq_string rq_gguf_string(const rq_gguf *gguf, const char *name)
{
    const rq_gguf_key *key = rq_gguf_find(gguf, name);
    if (!is_string(key))
        return (rq_string){"", 0};
    return (rq_string){(const char *)key->values + STRING_PREFIX_BYTES, rq_load64(key->values)};
}

bool rq_gguf_text(char *out, size_t capacity, const rq_gguf *gguf, const char *name)
{
    const rq_string text = rq_gguf_string(gguf, name);
    rq_copy_printable(out, capacity, text.data, text.size);
    return is_string(rq_gguf_find(gguf, name));
}
