/* Tokens of a class have the same *key*. The steps that make it are those of DeepSeek's engram.py.
 */
#include "model/engram/classes.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "format/byte_alphabet.h"

#define REPLACEMENT_CHARACTER "\uFFFD"
enum { NEXT_LINE = 0x85, STANDS_FOR_SPACE = 0xE000 };

/* Unicode's White_Space. */
static bool is_white(int32_t code)
{
    const utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == NEXT_LINE ||
           category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
           category == UTF8PROC_CATEGORY_ZP;
}

/* Lowers the case, and makes one space of each run of blanks. Returns the new count. */
static size_t fold(int32_t *codes, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        const bool blank =
            codes[i] == ' ' || codes[i] == '\t' || codes[i] == '\r' || codes[i] == '\n';
        if (!blank || !kept || codes[kept - 1] != ' ')
            codes[kept++] = blank ? ' ' : utf8proc_tolower(codes[i]);
    }
    return kept;
}

static void append_trimmed(rq_buffer *out, const int32_t *codes, size_t end)
{
    const bool lone_space = end == 1 && codes[0] == ' ';
    size_t first = 0;
    while (!lone_space && first < end && is_white(codes[first]))
        first++;
    while (!lone_space && first < end && is_white(codes[end - 1]))
        end--;
    for (size_t i = first; i < end; i++) {
        uint8_t bytes[RQ_UTF8_MAX];
        rq_buffer_append(out, bytes,
                         rq_utf8_write(bytes, codes[i] == STANDS_FOR_SPACE ? ' ' : codes[i]));
    }
}

/* Appends nothing if nothing is left of `text`, which is valid UTF-8. */
static void append_normalised(rq_buffer *out, rq_string text)
{
    const utf8proc_option_t nfkd = UTF8PROC_COMPAT | UTF8PROC_DECOMPOSE | UTF8PROC_STRIPMARK;
    const uint8_t *bytes = (const uint8_t *)text.data;
    const utf8proc_ssize_t count = utf8proc_decompose(bytes, text.size, NULL, 0, nfkd);
    int32_t *codes = count > 0 ? calloc(count, sizeof *codes) : NULL;
    out->failed |= count != 0 && !codes;
    if (codes && utf8proc_decompose(bytes, text.size, codes, count, nfkd) == count)
        append_trimmed(out, codes, fold(codes, count));
    free(codes);
}

static void append_key(rq_buffer *out, rq_string spelling, bool added)
{
    rq_buffer bytes = {0};
    const bool spelt = !added && rq_unspell(&bytes, spelling);
    const rq_string text = spelt && bytes.size ? (rq_string){bytes.data, bytes.size} : spelling;
    const bool whole =
        rq_utf8_valid(text.data, text.size) == text.size &&
        !memmem(text.data, text.size, REPLACEMENT_CHARACTER, strlen(REPLACEMENT_CHARACTER));
    const size_t before = out->size;
    if (whole)
        append_normalised(out, text);
    const rq_string fallback = whole ? text : spelling;
    if (out->size == before)
        rq_buffer_append(out, fallback.data, fallback.size);
    out->failed |= bytes.failed;
    rq_buffer_free(&bytes);
}

typedef struct {
    rq_string key;
    int32_t id;
} keyed_token;

static int compare_keys(const keyed_token *a, const keyed_token *b)
{
    if (a->key.size != b->key.size)
        return a->key.size < b->key.size ? -1 : 1;
    return memcmp(a->key.data, b->key.data, a->key.size);
}

static int compare_tokens(const void *left, const void *right)
{
    const keyed_token *a = left, *b = right;
    const int order = compare_keys(a, b);
    return order ? order : a->id - b->id;
}

/* Returns how many classes there are. `tokens` has the keys' sizes, and `keys` their bytes. */
static int number_classes(int32_t *classes, keyed_token *tokens, int count, const char *keys)
{
    for (int id = 0; id < count; keys += tokens[id++].key.size)
        tokens[id].key.data = keys;
    qsort(tokens, count, sizeof *tokens, compare_tokens);

    /* At first a token's class is the lowest id that has its key. */
    for (int i = 0, first = 0; i < count; i++) {
        first = compare_keys(&tokens[i], &tokens[first]) ? i : first;
        classes[tokens[i].id] = tokens[i].key.size ? tokens[first].id : -1;
    }
    int found = 0;
    for (int id = 0; id < count; id++)
        classes[id] = classes[id] == id ? found++ : classes[id] < 0 ? 0 : classes[classes[id]];
    return found;
}

rq_status rq_classify_tokens(int32_t *classes, int *count, const rq_vocabulary *vocabulary,
                             rq_error *err)
{
    keyed_token *tokens = calloc(vocabulary->token_count, sizeof *tokens);
    rq_buffer keys = {0};
    for (int32_t id = 0; tokens && id < vocabulary->token_count; id++) {
        const size_t before = keys.size;
        if (vocabulary->tokens[id].size)
            append_key(&keys, vocabulary->tokens[id], vocabulary->added[id]);
        tokens[id] = (keyed_token){{NULL, keys.size - before}, id};
    }
    const bool made = tokens && !keys.failed;
    if (made)
        *count =
            number_classes(classes, tokens, vocabulary->token_count, keys.data ? keys.data : "");
    free(tokens);
    rq_buffer_free(&keys);
    return made ? RQ_OK : rq_fail_memory(err);
}
