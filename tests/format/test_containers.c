/* The GGUF and safetensors readers, on files that are sound, cut short and damaged. */
#include "support/testing.h"

#include <stdlib.h>
#include <string.h>

#include "format/gguf_write.h"
#include "format/safetensors.h"
#include "support/scratch.h"

static rq_error err;

static rq_buffer small_gguf(void)
{
    const rq_string words[] = {{"a", 1}, {"", 0}, {"bc", 2}};
    rq_gguf_header header = {0};
    rq_gguf_put_text(&header, "name", "two\nlines");
    rq_gguf_put_number(&header, "negative", RQ_GGUF_I16, -3);
    rq_gguf_put_array(&header, "reals", RQ_GGUF_F64, (double[]){1, 2.5}, 2);
    rq_gguf_put_array(&header, "words", RQ_GGUF_STRING, words, RQ_COUNT(words));
    rq_gguf_put_tensor(&header, "stack", &(rq_tensor){RQ_Q8_0, .rows = 2, .cols = 32}, 3);
    rq_gguf_put_tensor(&header, "vector", &(rq_tensor){RQ_F32, .rows = 1, .cols = 8}, 1);
    rq_buffer file = {0};
    assert_ok(rq_gguf_header_finish(&file, &header, &err), err);
    memset(rq_buffer_extend(&file, header.data_bytes), 0, header.data_bytes);
    rq_gguf_header_free(&header);
    return file;
}

static rq_buffer safetensors_with(const char *header)
{
    rq_buffer file = {0};
    rq_buffer_append(&file, &(uint64_t){strlen(header)}, sizeof(uint64_t));
    rq_buffer_puts(&file, header);
    rq_buffer_puts(&file, "0123456789ab");
    return file;
}

#define TENSOR(dtype, shape, offsets)                                                              \
    "{\"t\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}}  "

/* Parses a copy of exactly `size` bytes, so that a sanitizer sees any read past them. */
static rq_status parse(const char *data, size_t size, bool is_gguf)
{
    uint8_t *copy = malloc(RQ_MAX(size, 1));
    memcpy(copy, data, size);
    const rq_mapping file = {copy, size};
    rq_gguf gguf = {0};
    rq_catalog catalog = {0};
    const rq_status status = is_gguf ? rq_gguf_parse(&gguf, &catalog, file, "f", &err)
                                     : rq_safetensors_parse(&catalog, file, "f", NULL, NULL, &err);
    for (size_t i = 0; i < rq_catalog_count(&catalog); i++) {
        const rq_record *r = rq_catalog_record(&catalog, i);
        assert_true(r->type == RQ_RECORD_UNKNOWN || (r->data >= copy && r->data <= copy + size));
    }
    rq_gguf_free(&gguf);
    rq_catalog_free(&catalog);
    free(copy);
    return status;
}

static void a_gguf_reads_back(void **state)
{
    (void)state;
    rq_buffer file = small_gguf();
    rq_gguf gguf;
    rq_catalog catalog = {0};
    assert_ok(rq_gguf_open(&gguf, &catalog, scratch_file("g", file.data, file.size).text, &err),
              err);
    assert_ok(rq_catalog_finish(&catalog, &(rq_alias){"^st", "^r"}, 1, "g", &err), err);
    char name[16];
    double number = 0;
    assert_true(rq_gguf_text(name, sizeof name, &gguf, "name"));
    assert_string_equal(name, "two?lines");
    assert_true(rq_gguf_number(&number, rq_gguf_find(&gguf, "negative"), 0) && number == -3);
    assert_true(rq_gguf_number(&number, rq_gguf_find(&gguf, "reals"), 1) && number == 2.5);
    assert_false(rq_gguf_number(&number, rq_gguf_find(&gguf, "reals"), 2));
    assert_false(rq_gguf_number(&number, rq_gguf_find(&gguf, "words"), 0));
    const rq_record *stack = rq_catalog_find(&catalog, "rack");
    assert_memory_equal(stack->dims, ((uint64_t[]){32, 2, 3, 1}), sizeof stack->dims);
    assert_int_equal(rq_catalog_find(&catalog, "vector")->data - stack->data, 224);
    rq_gguf_free(&gguf);
    rq_catalog_free(&catalog);
    rq_buffer_free(&file);
}

static void every_cut_is_refused_and_no_damage_escapes_the_file(void **state)
{
    (void)state;
    rq_buffer files[] = {safetensors_with(TENSOR("BF16", "[2,3]", "[0,12]")), small_gguf()};
    for (int is_gguf = 0; is_gguf < 2; is_gguf++) {
        rq_buffer *file = &files[is_gguf];
        assert_ok(parse(file->data, file->size, is_gguf), err);
        for (size_t size = 0; size < file->size; size++)
            assert_refused(parse(file->data, size, is_gguf), &err, RQ_ERR_FORMAT, "download");
        for (size_t bit = 0; bit < 8 * file->size; bit++) {
            ((uint8_t *)file->data)[bit / 8] ^= 1U << bit % 8;
            parse(file->data, file->size, is_gguf);
            ((uint8_t *)file->data)[bit / 8] ^= 1U << bit % 8;
        }
        rq_buffer_free(file);
    }
}

static void impossible_gguf_headers_are_named(void **state)
{
    (void)state;
    const struct {
        const char *after; /* the field starts `skip` bytes after this text */
        size_t skip, size;
        uint64_t value;
        const char *words;
    } cases[] = {
        {"GGUF", 0, 4, 0x03000000, "little-endian"},
        {"GGUF", 4, 8, 1ULL << 60, "more keys or tensors"},
        {"GGUF", 12, 8, 1000, "past the end"},
        {"negative", 0, 4, 13, "unknown type"},
        {"words", 8, 8, 1ULL << 61, "past the end"},
        {"stack", 0, 4, 5, "four dimensions"},
        {"stack", 4, 8, 33, "a size that its type Q8_0"},
        {"stack", 12, 8, 1ULL << 63, "a size that its type"},
        {"vector", 16, 8, 4, "misplaced"},
        {"vector", 16, 8, UINT64_MAX - 31, "truncated"},
    };
    for (size_t i = 0; i < RQ_COUNT(cases); i++) {
        rq_buffer file = small_gguf();
        const size_t size = strlen(cases[i].after);
        char *found = memmem(file.data, file.size, cases[i].after, size);
        memcpy(found + size + cases[i].skip, &cases[i].value, cases[i].size);
        assert_refused(parse(file.data, file.size, true), &err,
                       i ? RQ_ERR_FORMAT : RQ_ERR_UNSUPPORTED, cases[i].words);
        rq_buffer_free(&file);
    }
}

static void impossible_safetensors_headers_are_named(void **state)
{
    (void)state;
    const char *cases[][2] = {
        {"[]", "not a safetensors file"},
        {"{\"t\":", "not valid JSON"},
        {"{\"t\":3}", "do not agree"},
        {TENSOR("F32", "[2]", "[0,12]"), "do not agree"},
        {TENSOR("F32", "[-3]", "[0,12]"), "do not agree"},
        {TENSOR("F32", "[3]", "[4,16]"), "truncated"},
        {TENSOR("F32", "[4294967296,4294967296]", "[0,0]"), "a size that its type"},
    };
    for (size_t i = 0; i < RQ_COUNT(cases); i++) {
        rq_buffer file = safetensors_with(cases[i][0]);
        assert_refused(parse(file.data, file.size, false), &err, RQ_ERR_FORMAT, cases[i][1]);
        rq_buffer_free(&file);
    }
}

static bool goes_on(const char *data, size_t size)
{
    uint8_t *copy = malloc(size);
    memcpy(copy, data, size);
    const bool answer = rq_gguf_header_goes_on((rq_mapping){copy, size});
    free(copy);
    return answer;
}

static void a_headers_end_is_found_from_its_start(void **state)
{
    (void)state;
    rq_buffer file = small_gguf();
    /* The last record: its name, one dimension, its type and its offset. */
    const char *name = memmem(file.data, file.size, "vector", strlen("vector"));
    const size_t end = (size_t)(name - file.data) + strlen("vector") + 4 + 8 + 4 + 8;
    for (size_t size = strlen(RQ_GGUF_MAGIC); size <= file.size; size++)
        assert_int_equal(goes_on(file.data, size), size < end);

    /* However it is damaged, more bytes never make a finished header unfinished. */
    for (uint64_t seed = 0; seed < 2000; seed++) {
        const uint64_t random = rq_mix64(seed);
        char *byte = file.data + random % end;
        const char sound = *byte;
        *byte = (char)(random >> 32);
        const size_t size = 4 + (random >> 40) % (file.size - 4);
        assert_true(goes_on(file.data, size) || !goes_on(file.data, file.size));
        *byte = sound;
    }
    rq_buffer_free(&file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gguf_reads_back),
        cmocka_unit_test(every_cut_is_refused_and_no_damage_escapes_the_file),
        cmocka_unit_test(impossible_gguf_headers_are_named),
        cmocka_unit_test(a_headers_end_is_found_from_its_start),
        cmocka_unit_test(impossible_safetensors_headers_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
