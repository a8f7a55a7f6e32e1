/* Patterns that must match a whole reply, against PCRE2. */
#include "support/text.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/grammar/pattern.h"

static void write_pattern(rq_buffer *out, uint64_t *seed, int depth)
{
    static const char *const ATOMS[] = {"a", "b", ".", "[^a]"};
    static const char *const AFTER[] = {"", "", "", "?", "*", "+", "{2}", "{0,2}", "|"};
    for (size_t count = 1 + random_below(seed, 3); count--;) {
        if (depth && !random_below(seed, 3)) {
            rq_buffer_puts(out, "(");
            write_pattern(out, seed, depth - 1);
            rq_buffer_puts(out, ")");
        } else {
            rq_buffer_puts(out, ATOMS[random_below(seed, RQ_COUNT(ATOMS))]);
        }
        rq_buffer_puts(out, AFTER[random_below(seed, RQ_COUNT(AFTER))]);
    }
}

/* Tries every string of up to LONGEST letters, and returns how many match. */
static int assert_same_language(const char *pattern)
{
    enum { LONGEST = 5 };
    rq_language language;
    assert_true(rq_pattern_read_whole(&language, rq_string_of(pattern)));
    /* Its shortcuts miss some matches that start with a look-ahead. */
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                     PCRE2_ANCHORED | PCRE2_ENDANCHORED | PCRE2_NO_START_OPTIMIZE,
                                     &(int){0}, &(size_t){0}, NULL);
    pcre2_match_data *found = pcre2_match_data_create_from_pattern(code, NULL);
    int matches = 0;
    for (int bits = 1; bits < 2 << LONGEST; bits++) {
        char text[LONGEST + 1] = "";
        for (int i = 0; bits >> i > 1; i++)
            text[i] = "ab"[bits >> i & 1];
        const bool want = pcre2_match(code, (PCRE2_SPTR)text, strlen(text), 0, 0, found, NULL) >= 0;
        if (rq_language_has(&language, rq_string_of(text)) != want)
            fail_msg("/%s/ should%s match \"%s\"", pattern, want ? "" : " not", text);
        matches += want;
    }
    pcre2_match_data_free(found);
    pcre2_code_free(code);
    rq_language_free(&language);
    return matches;
}

static void random_patterns_match_what_pcre2_matches(void **state)
{
    (void)state;
    enum { ROUNDS = 300 };
    static const char *const OPENINGS[] = {"", "^", "(?=a)(", "^(?!.b)("};
    uint64_t seed = 1;
    int matches = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const char *opening = OPENINGS[random_below(&seed, RQ_COUNT(OPENINGS))];
        rq_buffer pattern = {0};
        rq_buffer_puts(&pattern, opening);
        write_pattern(&pattern, &seed, 2);
        rq_buffer_puts(&pattern, strchr(opening, '(') ? ")" : "");
        rq_buffer_puts(&pattern, random_below(&seed, 2) ? "$" : "");
        matches += assert_same_language(pattern.data);
        rq_buffer_free(&pattern);
    }
    assert_true(matches > ROUNDS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(random_patterns_match_what_pcre2_matches)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
