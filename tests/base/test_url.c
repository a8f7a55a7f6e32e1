/* Decoding the parts of an address. */
#include "support/text.h"

#include "base/url.h"

static void any_mix_of_escapes_decodes_to_its_bytes(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 1000; round++) {
        char bytes[16] = "";
        rq_buffer text = {0};
        const size_t size = random_below(&seed, sizeof bytes);
        for (size_t i = 0; i < size; i++) {
            const int byte = 1 + (int)random_below(&seed, UINT8_MAX);
            const size_t form = random_below(&seed, byte == '%' ? 2 : 3);
            bytes[i] = (char)byte;
            rq_buffer_printf(&text, form == 0 ? "%%%02x" : form == 1 ? "%%%02X" : "%c", byte);
        }
        assert_string_equal(rq_url_decode(text.data, text.size).text, bytes);
        rq_buffer_free(&text);
    }
}

static void what_is_no_escape_stays(void **state)
{
    (void)state;
    assert_string_equal(rq_url_decode("%00%g1%%41", 10).text, "%00%g1%A");
    assert_string_equal(rq_url_decode("%41", 2).text, "%4");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_mix_of_escapes_decodes_to_its_bytes),
        cmocka_unit_test(what_is_no_escape_stays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
