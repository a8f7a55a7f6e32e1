#include "support/text.h"

#include <math.h>
#include <stdlib.h>

#include "text/json_text.h"

static void values_are_written_as_python_does(void **state)
{
    (void)state;
    static const char *const CASES[][2] = {
        {"{\"b\":1,\"a\":[true,null,[],{}],\"b\":2}", "{\"b\": 2, \"a\": [true, null, [], {}]}"},
        {"[1.0,1.50,1e2,1E15,1e16,0.0001,0.00001,1.5e-7,-0,-0.0,123.456]",
         "[1.0, 1.5, 100.0, 1000000000000000.0, 1e+16, 0.0001, 1e-05, 1.5e-07, 0, -0.0, 123.456]"},
        {"[18446744073709551615,-9223372036854775808,5e-324,0.30000000000000004,1e999]",
         "[18446744073709551615, -9223372036854775808, 5e-324, 0.30000000000000004, Infinity]"},
        {"[18446744073709551616,-9223372036854775809,{\"1000000000000000000000\":1e21},"
         "\"\\\"1000000000000000000000\",340282366920938463463374607431768211455,"
         "1000000000000000000000.0,0.1000000000000000000000]",
         "[18446744073709551616, -9223372036854775809, {\"1000000000000000000000\": 1e+21}, "
         "\"\\\"1000000000000000000000\", 340282366920938463463374607431768211455, 1e+21, 0.1]"},
        {"-100000000000000000001", "-100000000000000000001"},
        {"5.9604644775390625e-08", "5.960464477539063e-08"}, /* 2^-24: not the nearest 16 digits */
        {"\"\\\"\\\\\\/\\b\\f\\n\\r\\t\\u0000\\u001F\\u007f\\u00e9\\ud83d\\ude00\"",
         "\"\\\"\\\\/\\b\\f\\n\\r\\t\\u0000\\u001f\x7Fé😀\""},
        {"[\"\\ud83d\",\"\\ude00x\",\"\\ud83d\\n\",\"\\ud83d\\u0041\"]",
         "[\"\uFFFD\", \"\uFFFDx\", \"\uFFFD\\n\", \"\uFFFDA\"]"},
    };
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        json_object *value = parsed_json(CASES[i][0]);
        rq_buffer got = {0};
        rq_json_dump(&got, value);
        assert_string_equal(got.data, CASES[i][1]);
        rq_buffer_free(&got);
        json_object_put(value);
    }
}

static void every_double_reads_back(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 3000; seed++) {
        const uint64_t bits = rq_mix64(seed);
        const double number = ldexp((double)(int64_t)bits,
                                    seed % 2 ? (int)(bits % 2000) - 1100 : (int)(bits % 90) - 85);
        json_object *value = json_object_new_double(number);
        rq_buffer text = {0};
        rq_json_dump(&text, value);
        assert_true(rq_json_is_strict(rq_string_in(&text), 0));
        assert_true(strtod(text.data, NULL) == number);
        rq_buffer_free(&text);
        json_object_put(value);
    }
}

static void only_standard_json_is_strict(void **state)
{
    (void)state;
    static const char *const GOOD[] = {"0", " -0.5E+3\n", "\"\\u00e9\\/é\"", "[ ]",
                                       "{\"a\" : [1, null], \"a\": true}"};
    static const char *const BAD[] = {"",    "01",   "1.",    ".5",     "-",       "1e",
                                      "NaN", "True", "'a'",   "\"\n\"", "\"\\x\"", "\"\\u12\"",
                                      "\"a", "[1,]", "[1 2]", "{a: 1}", "{\"a\"}", "{\"a\": 1,}",
                                      "[1}", "1 1",  "[[[]]]"};
    for (size_t i = 0; i < RQ_COUNT(GOOD); i++)
        assert_true(rq_json_is_strict(rq_string_of(GOOD[i]), 2));
    for (size_t i = 0; i < RQ_COUNT(BAD); i++)
        if (rq_json_is_strict(rq_string_of(BAD[i]), 2))
            fail_msg("took %s", BAD[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_are_written_as_python_does),
        cmocka_unit_test(every_double_reads_back),
        cmocka_unit_test(only_standard_json_is_strict),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
