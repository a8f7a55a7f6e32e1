#include "support/testing.h"

#include <string.h>
#include <sys/stat.h>

#include "base/json.h"
#include "support/scratch.h"

static rq_error err;

static rq_path text_file(const char *name, const char *text)
{
    return scratch_file(name, text, strlen(text));
}

static void assert_reads(const char *path, const char *expected)
{
    rq_buffer text;
    assert_ok(rq_file_read_text(&text, path, &err), err);
    assert_string_equal(text.data, expected);
    assert_int_equal(text.size, strlen(expected));
    rq_buffer_free(&text);
}

static void text_loses_its_bom_and_crlf(void **state)
{
    (void)state;
    assert_reads(text_file("t", "\uFEFFone\r\n\rtwo\r\r\n\uFEFF\r").text, "one\n\rtwo\r\n\uFEFF\r");
    assert_reads(text_file("t", "").text, "");
}

static void what_is_not_text_is_named(void **state)
{
    (void)state;
    rq_buffer text;
    assert_refused(rq_file_read_text(&text, scratch_file("t", "\xFF\xFEh\0", 4).text, &err), &err,
                   RQ_ERR_FORMAT, "UTF-16");
    assert_refused(rq_file_read_text(&text, scratch_path("").text, &err), &err, RQ_ERR_IO,
                   "Is a directory");
}

static void pointers_and_pipes_are_not_mapped(void **state)
{
    (void)state;
    rq_mapping file;
    const rq_path pointer = text_file("lfs", "version https://git-lfs.github.com/spec/v1\n");
    assert_refused(rq_file_map(&file, pointer.text, &err), &err, RQ_ERR_FORMAT, "git lfs pull");
    assert_null(file.data);
    assert_int_equal(mkfifo(scratch_path("pipe").text, 0600), 0);
    assert_refused(rq_file_map(&file, scratch_path("pipe").text, &err), &err, RQ_ERR_IO, "regular");
}

static void an_output_appears_only_when_whole(void **state)
{
    (void)state;
    const rq_path path = text_file("out", "old");
    rq_output output;
    rq_output rival;
    assert_ok(rq_output_open(&output, path.text, false, &err), err);
    assert_ok(rq_output_write(&output, 0, "new ", 4, &err), err);
    assert_refused(rq_output_open(&rival, path.text, false, &err), &err, RQ_ERR_IO, "another");
    rq_output_close(&output, true);
    assert_reads(path.text, "old");

    assert_ok(rq_output_open(&output, path.text, true, &err), err);
    assert_ok(rq_output_write(&output, 4, "text and more", 13, &err), err);
    assert_ok(rq_output_commit(&output, 8, &err), err);
    rq_output_close(&output, false);
    assert_reads(path.text, "new text");
    assert_false(rq_is_file(output.partial.text));
}

static void names_cannot_leave_their_folder(void **state)
{
    (void)state;
    const char *outside[] = {"", "/a", "..", "../a", "a/../../b", "a/.."};
    for (size_t i = 0; i < RQ_COUNT(outside); i++)
        assert_false(rq_path_is_inside(outside[i]));
    assert_true(rq_path_is_inside("a/..b/c.."));
}

static void json_is_one_whole_value(void **state)
{
    (void)state;
    const char *bad[] = {"", "{", "{} x", "[1,]", "{\"a\":1,}", "\"\xFF\"", "/**/1", "tru"};
    json_object *value = NULL;
    for (size_t i = 0; i < RQ_COUNT(bad); i++)
        assert_refused(rq_json_parse(&value, bad[i], strlen(bad[i]), "it", &err), &err,
                       RQ_ERR_FORMAT, "it is not valid JSON");
    assert_refused(rq_json_parse(&value, "{}\0{}", 5, "it", &err), &err, RQ_ERR_FORMAT, "JSON");
    assert_refused(rq_json_parse(&value, "[1,\n 2 3]", 9, "it", &err), &err, RQ_ERR_FORMAT,
                   "line 2, column 4");
    char deep[4 * RQ_JSON_MAX_DEPTH];
    memset(deep, '[', sizeof deep);
    assert_refused(rq_json_parse(&value, deep, sizeof deep, "it", &err), &err, RQ_ERR_FORMAT,
                   "too deep");

    assert_ok(rq_json_parse(&value, "129", 2, "it", &err), err);
    assert_int_equal(json_object_get_int(value), 12);
    json_object_put(value);
}

static void json_accessors_keep_types_apart(void **state)
{
    (void)state;
    json_object *root = NULL;
    const rq_path path =
        text_file("j", "\uFEFF{\"i\": 4.0,\r\n\"r\": 1.5, \"s\": \"7\", \"n\": NaN} ");
    assert_ok(rq_json_read(&root, path.text, &err), err);
    int64_t integer = 0;
    double number = 0;
    assert_true(rq_json_to_integer(&integer, rq_json_get(root, "i")) && integer == 4);
    assert_false(rq_json_to_integer(&integer, rq_json_get(root, "r")));
    assert_false(rq_json_to_number(&number, rq_json_get(root, "s")));
    assert_false(rq_json_to_number(&number, rq_json_get(root, "n")));
    assert_string_equal(rq_json_text(root, "i", "none"), "none");
    assert_null(rq_json_get(rq_json_get(root, "s"), "x"));
    json_object_put(root);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_loses_its_bom_and_crlf),
        cmocka_unit_test(what_is_not_text_is_named),
        cmocka_unit_test(pointers_and_pipes_are_not_mapped),
        cmocka_unit_test(an_output_appears_only_when_whole),
        cmocka_unit_test(names_cannot_leave_their_folder),
        cmocka_unit_test(json_is_one_whole_value),
        cmocka_unit_test(json_accessors_keep_types_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
