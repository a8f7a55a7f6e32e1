#include "support/text.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "format/chat_literals.h"
#include "text/json_text.h"
#include "text/tokenizer/split.h"

static void assert_same_tokens(rq_tokens got, const rq_tokens *want)
{
    assert_int_equal(got.count, want->count);
    if (got.count)
        assert_memory_equal(got.ids, want->ids, got.count * sizeof *got.ids);
    rq_tokens_free(&got);
}

static void official_ids_match_the_reference(void **state)
{
    (void)state;
    const rq_tokenizer *tokenizer = official_tokenizer();
    json_object *cases = parsed_json_file("tests/data/tokens.json");
    assert_int_equal(rq_json_length(cases), 28);
    for (size_t i = 0; i < 2 * rq_json_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i / 2);
        json_object *want = rq_json_get(entry, i % 2 ? "marked" : "plain");
        rq_tokens got = encoded(tokenizer, rq_json_bytes(rq_json_get(entry, "text")),
                                i % 2 ? RQ_TEXT_MARKED : RQ_TEXT_PLAIN);
        assert_int_equal(got.count, rq_json_length(want));
        for (size_t at = 0; at < got.count; at++)
            assert_int_equal(got.ids[at], json_object_get_int(json_object_array_get_idx(want, at)));
        rq_tokens_free(&got);
    }
    json_object_put(cases);
}

static rq_status join_piece(void *user, const char *piece, size_t size, rq_error *err)
{
    (void)err;
    rq_buffer_append(user, piece, size);
    rq_buffer_puts(user, "|");
    return RQ_OK;
}

/* The pieces of `text`, each followed by a bar. */
static rq_buffer pieces_of(const rq_splitter *splitter, rq_string text)
{
    rq_error err;
    rq_buffer joined = {0};
    assert_ok(rq_split(splitter, text.data, text.size, join_piece, &joined, &err), err);
    return joined;
}

static void text_splits_in_three_stages(void **state)
{
    static const char *const CASES[][2] = {
        {"a  b", "a| | b|"},
        {"a  1", "a|  |1|"},
        {"1234567", "123|456|7|"},
        {"x->y.z (w);\n\n", "x|->|y|.z| (|w|);\n\n|"},
        {"a \n  b", "a| \n| | b|"},
        {"中文abcかな", "中文|abc|かな|"},
        {"a\U00010D4Ab", "a\U00010D4Ab|"}, /* a letter since Unicode 16 */
        {" \u180E ", " |\u180E| |"},       /* not white space since Unicode 6.3 */
    };
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        rq_buffer got = pieces_of(*state, rq_string_of(CASES[i][0]));
        assert_string_equal(got.data, CASES[i][1]);
        rq_buffer_free(&got);
    }
}

static void put_character(rq_buffer *out, int32_t code)
{
    uint8_t bytes[RQ_UTF8_MAX];
    rq_buffer_append(out, bytes, rq_utf8_write(bytes, code));
}

static bool joins(const rq_splitter *splitter, const char *before, int32_t code, const char *after)
{
    rq_buffer text = {0};
    rq_buffer_puts(&text, before);
    put_character(&text, code);
    rq_buffer_puts(&text, after);
    rq_buffer pieces = pieces_of(splitter, rq_string_in(&text));
    const bool whole = pieces.size == text.size + 1;
    rq_buffer_free(&pieces);
    rq_buffer_free(&text);
    return whole;
}

static void characters_have_the_reference_classes(void **state)
{
    static const struct {
        const char *name, *before, *after; /* a character of the class makes one piece with these */
    } CLASSES[] = {{"L", "a", "a"}, {"M", " ", "a"}, {"N", "1", "1"},
                   {"P", "!", "!"}, {"S", "!", "!"}, {"space", "\t", "\t"}};
    json_object *classes = parsed_json_file(outside_fixture("chat/unicode-classes.json"));
    for (size_t c = 0; c < RQ_COUNT(CLASSES); c++) {
        json_object *ranges = rq_json_get(classes, CLASSES[c].name);
        assert_true(rq_json_length(ranges) >= 10);
        for (size_t i = 0; i < rq_json_length(ranges); i++) {
            json_object *range = json_object_array_get_idx(ranges, i);
            const int32_t last = json_object_get_int(json_object_array_get_idx(range, 1));
            for (int32_t code = json_object_get_int(json_object_array_get_idx(range, 0));
                 code <= last; code++) {
                const bool cut_first =
                    (code >= 0x4E00 && code <= 0x9FA5) || (code >= 0x3040 && code <= 0x30FF);
                const bool line_end = code == '\r' || code == '\n';
                if (!cut_first && !line_end &&
                    !joins(*state, CLASSES[c].before, code, CLASSES[c].after))
                    fail_msg("U+%04X is not in %s", (unsigned)code, CLASSES[c].name);
            }
        }
    }
    json_object_put(classes);
}

static void markers_count_only_in_marked_mode(void **state)
{
    (void)state;
    const rq_tokenizer *tokenizer = demo_tokenizer();
    const rq_string text = rq_string_of("<" RQ_USER "<think" RQ_THINK_CLOSE);
    for (rq_text_mode mode = RQ_TEXT_PLAIN; mode <= RQ_TEXT_MARKED; mode++) {
        rq_tokens tokens = encoded(tokenizer, text, mode);
        size_t controls = 0;
        for (size_t i = 0; i < tokens.count; i++)
            controls += rq_tokenizer_is_control(tokenizer, tokens.ids[i]);
        assert_int_equal(controls, mode == RQ_TEXT_MARKED ? 2 : 0);
        assert_int_equal(tokens.ids[1] == rq_tokenizer_marker(tokenizer, RQ_MARKER_USER),
                         mode == RQ_TEXT_MARKED);
        rq_tokens_free(&tokens);
    }
}

static void *round_trip_random_texts(void *seed)
{
    static const int32_t LIMITS[] = {0x80, 0x80, 0x80, 0x800, 0xD800, 0x110000};
    bool same = true;
    for (int round = 0; round < 300; round++) {
        rq_buffer text = {0}, back = {0};
        for (size_t left = random_below(seed, 200); left; left--) {
            const int32_t code =
                (int32_t)random_below(seed, LIMITS[random_below(seed, RQ_COUNT(LIMITS))]);
            if (code >= 0xD800 && code < 0xE000)
                rq_buffer_puts(&text, RQ_DSML);
            else
                put_character(&text, code);
        }
        rq_tokens tokens = {0};
        same &= !rq_tokenizer_encode(&tokens, demo_tokenizer(), text.data, text.size, round % 2,
                                     NULL) &&
                !rq_tokenizer_decode(&back, demo_tokenizer(), tokens.ids, tokens.count, NULL) &&
                !rq_string_compare(rq_string_in(&text), rq_string_in(&back));
        rq_tokens_free(&tokens);
        rq_buffer_free(&text);
        rq_buffer_free(&back);
    }
    return same ? seed : NULL;
}

static void any_text_round_trips_on_several_threads(void **state)
{
    (void)state;
    demo_tokenizer();
    pthread_t threads[4];
    uint64_t seeds[RQ_COUNT(threads)];
    for (size_t i = 0; i < RQ_COUNT(threads); i++) {
        seeds[i] = i << 32;
        assert_int_equal(pthread_create(&threads[i], NULL, round_trip_random_texts, &seeds[i]), 0);
    }
    for (size_t i = 0; i < RQ_COUNT(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
}

/* BPE by its definition, for a vocabulary in which the order of ids is that of merges. */
static rq_tokens merged_one_by_one(const rq_vocabulary *vocabulary, rq_string letters)
{
    const rq_tokenizer *tokenizer = demo_tokenizer();
    const int32_t first_merged = 3 + 256;
    rq_tokens tokens = {0};
    for (size_t i = 0; i < letters.size; i++)
        rq_tokens_append(&tokens, &(int32_t){byte_token(tokenizer, letters.data[i])}, 1, NULL);
    for (int rank = 0; rank < vocabulary->merge_count; rank++) {
        const rq_string merge = vocabulary->merges[rank];
        for (size_t i = 0; i + 1 < tokens.count; i++) {
            const rq_string left = vocabulary->tokens[tokens.ids[i]];
            if (merge.size <= left.size || merge.data[left.size] != ' ' ||
                !rq_string_starts(merge, left) ||
                rq_string_compare(rq_string_after(merge, left.size + 1),
                                  vocabulary->tokens[tokens.ids[i + 1]]))
                continue;
            tokens.ids[i] = first_merged + rank;
            memmove(tokens.ids + i + 1, tokens.ids + i + 2,
                    (--tokens.count - i - 1) * sizeof *tokens.ids);
        }
    }
    return tokens;
}

static void long_pieces_merge_as_if_whole(void **state)
{
    (void)state;
    static const char *const ALPHABETS[] = {"l", "es", "ether", "ationsre"};
    rq_error err;
    rq_vocabulary vocabulary;
    assert_ok(rq_vocabulary_read_json(&vocabulary, DEMO_MODEL "/tokenizer.json", &err), err);
    uint64_t seed = 0;
    for (size_t round = 0; round < 40; round++) {
        const char *alphabet = ALPHABETS[round % RQ_COUNT(ALPHABETS)];
        char letters[500];
        const rq_string piece = {letters, 1 + random_below(&seed, sizeof letters)};
        for (size_t i = 0; i < piece.size; i++)
            letters[i] = alphabet[random_below(&seed, strlen(alphabet))];
        rq_tokens want = merged_one_by_one(&vocabulary, piece);
        assert_same_tokens(encoded(demo_tokenizer(), piece, RQ_TEXT_PLAIN), &want);
        rq_tokens_free(&want);
    }
    rq_vocabulary_free(&vocabulary);
}

static void bad_text_and_ids_are_refused(void **state)
{
    (void)state;
    static const char *const BAD[] = {"ab\xFF", "ab\xE4\xB8", "ab\xC0\x80", "ab\xED\xA0\x80",
                                      "ab\xF4\x90\x80\x80"};
    rq_error err;
    rq_tokens tokens = {0};
    for (size_t i = 0; i < RQ_COUNT(BAD); i++) {
        assert_int_equal(rq_tokenizer_encode(&tokens, demo_tokenizer(), BAD[i], strlen(BAD[i]),
                                             RQ_TEXT_PLAIN, &err),
                         RQ_ERR_ARGUMENT);
        assert_non_null(strstr(err.message, "at offset 2"));
    }
    rq_buffer text = {0};
    const int32_t ids[] = {-1, rq_tokenizer_size(demo_tokenizer())};
    for (size_t i = 0; i < RQ_COUNT(ids); i++)
        assert_int_equal(rq_tokenizer_decode(&text, demo_tokenizer(), &ids[i], 1, &err),
                         RQ_ERR_ARGUMENT);
}

static void a_damaged_vocabulary_is_refused(void **state)
{
    (void)state;
    rq_error err;
    rq_vocabulary vocabulary;
    assert_ok(rq_vocabulary_read_json(&vocabulary, DEMO_MODEL "/tokenizer.json", &err), err);
    const struct {
        rq_string *place;
        const char *damage, *message;
    } cases[] = {{&vocabulary.tokens[3], "", "no token for byte 33"},
                 {&vocabulary.tokens[300], "a b", "token 300"},
                 {&vocabulary.merges[5], "nospace", "merge 5"},
                 {&vocabulary.merges[5], "q zzz", "merge 5"}};
    for (size_t i = 0; i < RQ_COUNT(cases); i++) {
        const rq_string sound = *cases[i].place;
        *cases[i].place = rq_string_of(cases[i].damage);
        rq_tokenizer *tokenizer;
        assert_int_equal(rq_tokenizer_open(&tokenizer, &vocabulary, &err), RQ_ERR_FORMAT);
        assert_non_null(strstr(err.message, cases[i].message));
        *cases[i].place = sound;
    }
    rq_vocabulary_free(&vocabulary);
}

static int open_splitter(void **state)
{
    return (int)rq_splitter_open((rq_splitter **)state, NULL);
}

static int close_splitter(void **state)
{
    rq_splitter_close(*state);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(official_ids_match_the_reference),
        cmocka_unit_test(text_splits_in_three_stages),
        cmocka_unit_test(characters_have_the_reference_classes),
        cmocka_unit_test(markers_count_only_in_marked_mode),
        cmocka_unit_test(any_text_round_trips_on_several_threads),
        cmocka_unit_test(long_pieces_merge_as_if_whole),
        cmocka_unit_test(bad_text_and_ids_are_refused),
        cmocka_unit_test(a_damaged_vocabulary_is_refused),
    };
    return cmocka_run_group_tests(tests, open_splitter, close_splitter);
}
