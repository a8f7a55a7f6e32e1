#include "format/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/json.h"

static const char *const split_patterns[] = {RQ_SPLIT_NUMBERS, RQ_SPLIT_CJK, RQ_SPLIT_MAIN};

rq_status rq_vocabulary_allocate(rq_vocabulary *out, int tokens, int merges, rq_error *err)
{
    *out = (rq_vocabulary){.merges = calloc((size_t)merges + 1, sizeof(rq_string)),
                           .merge_count = merges};
    if (out->merges && rq_vocabulary_pad(out, tokens, err) == RQ_OK)
        return RQ_OK;
    rq_vocabulary_free(out);
    return rq_fail_memory(err);
}

rq_status rq_vocabulary_pad(rq_vocabulary *vocabulary, int tokens, rq_error *err)
{
    const size_t room = (size_t)RQ_MAX(tokens, vocabulary->token_count) + 1;
    rq_string *strings = realloc(vocabulary->tokens, room * sizeof *strings);
    if (strings)
        vocabulary->tokens = strings;
    bool *added = realloc(vocabulary->added, room * sizeof *added);
    if (added)
        vocabulary->added = added;
    if (!strings || !added)
        return rq_fail_memory(err);
    for (; vocabulary->token_count < tokens; vocabulary->token_count++) {
        strings[vocabulary->token_count] = (rq_string){"", 0};
        added[vocabulary->token_count] = false;
    }
    return RQ_OK;
}

void rq_vocabulary_free(rq_vocabulary *vocabulary)
{
    free(vocabulary->tokens);
    free(vocabulary->added);
    free(vocabulary->merges);
    free(vocabulary->text);
    *vocabulary = (rq_vocabulary){0};
}

static bool has_text(const json_object *object, const char *key, const char *text)
{
    return strcmp(rq_json_text(object, key, ""), text) == 0;
}

static bool is_set(const json_object *object, const char *key)
{
    return json_object_get_boolean(rq_json_get(object, key));
}

static bool splits_as_ours(const json_object *stages)
{
    const size_t splits = RQ_COUNT(split_patterns);
    if (rq_json_length(stages) != splits + 1)
        return false;
    for (size_t i = 0; i < splits; i++) {
        const json_object *stage = json_object_array_get_idx(stages, i);
        if (!has_text(rq_json_get(stage, "pattern"), "Regex", split_patterns[i]) ||
            !has_text(stage, "behavior", "Isolated") || is_set(stage, "invert"))
            return false;
    }
    const json_object *last = json_object_array_get_idx(stages, splits);
    return has_text(last, "type", "ByteLevel") && !is_set(last, "add_prefix_space") &&
           !is_set(last, "use_regex");
}

/* How the file differs from the family's tokenizer; NULL if it does not. */
static const char *find_difference(const json_object *root)
{
    const json_object *model = rq_json_get(root, "model");
    const json_object *normalizer = rq_json_get(root, "normalizer");
    if (!has_text(model, "type", "BPE") || !rq_json_member(model, "vocab", json_type_object) ||
        !rq_json_member(model, "merges", json_type_array))
        return "it holds no BPE vocabulary";
    if (is_set(model, "byte_fallback") || is_set(model, "ignore_merges") ||
        is_set(model, "continuing_subword_prefix") || is_set(model, "end_of_word_suffix"))
        return "it merges by other rules";
    if (normalizer && (!has_text(normalizer, "type", "Sequence") ||
                       rq_json_length(rq_json_get(normalizer, "normalizers"))))
        return "it normalises text";
    if (!splits_as_ours(rq_json_get(rq_json_get(root, "pre_tokenizer"), "pretokenizers")))
        return "it splits text by other rules";
    return NULL;
}

static rq_string string_of(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (rq_string){"", 0};
    return (rq_string){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

/* The token's string stays in the JSON tree until keep_strings. */
static bool place_token(rq_vocabulary *out, rq_string token, const json_object *id, bool added)
{
    int64_t at = -1;
    if (!rq_json_to_integer(&at, id) || at < 0 || at >= out->token_count || !token.size ||
        (!added && out->tokens[at].size))
        return false;
    out->tokens[at] = token;
    out->added[at] = added;
    return true;
}

static int count_tokens(json_object *ordinary, const json_object *added)
{
    int last = -1;
    json_object_object_foreach(ordinary, token, id)
    {
        (void)token;
        last = RQ_MAX(last, json_object_get_int(id));
    }
    for (size_t i = 0; i < rq_json_length(added); i++) {
        const int added_id =
            json_object_get_int(rq_json_get(json_object_array_get_idx(added, i), "id"));
        last = RQ_MAX(last, added_id);
    }
    return RQ_MIN(last, RQ_MAX_VOCABULARY - 1) + 1;
}

static bool place_tokens(rq_vocabulary *out, json_object *ordinary, const json_object *added)
{
    json_object_object_foreach(ordinary, token, id)
    {
        if (!place_token(out, (rq_string){token, strlen(token)}, id, false))
            return false;
    }
    for (size_t i = 0; i < rq_json_length(added); i++) {
        const json_object *entry = json_object_array_get_idx(added, i);
        if (!place_token(out, string_of(rq_json_get(entry, "content")), rq_json_get(entry, "id"),
                         true))
            return false;
    }
    return true;
}

/* Newer files write a merge as a pair of strings. */
static size_t append_merge(rq_buffer *text, json_object *merge)
{
    const size_t before = text->size;
    const bool pair = rq_json_length(merge) == 2;
    const rq_string first = string_of(pair ? json_object_array_get_idx(merge, 0) : merge);
    rq_buffer_append(text, first.data, first.size);
    if (pair) {
        const rq_string second = string_of(json_object_array_get_idx(merge, 1));
        rq_buffer_puts(text, " ");
        rq_buffer_append(text, second.data, second.size);
    }
    return text->size - before;
}

static const char *point_into(rq_string *strings, int count, const char *text)
{
    for (int i = 0; i < count; text += strings[i++].size)
        strings[i].data = text;
    return text;
}

static rq_status keep_strings(rq_vocabulary *out, const json_object *merges, rq_error *err)
{
    rq_buffer text = {0};
    rq_buffer_puts(&text, "");
    for (int i = 0; i < out->token_count; i++)
        rq_buffer_append(&text, out->tokens[i].data, out->tokens[i].size);
    for (int i = 0; i < out->merge_count; i++)
        out->merges[i].size = append_merge(&text, json_object_array_get_idx(merges, (size_t)i));
    out->text = text.data;
    if (text.failed)
        return rq_fail_memory(err);
    point_into(out->merges, out->merge_count, point_into(out->tokens, out->token_count, out->text));
    return RQ_OK;
}

static rq_status read_tree(rq_vocabulary *out, const json_object *root, const char *path,
                           rq_error *err)
{
    const char *difference = find_difference(root);
    if (difference)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s is not DeepSeek-V4's tokenizer: %s; use the tokenizer.json that "
                       "DeepSeek publishes with the model",
                       path, difference);
    json_object *ordinary = rq_json_get(rq_json_get(root, "model"), "vocab");
    const json_object *merges = rq_json_get(rq_json_get(root, "model"), "merges");
    const json_object *added = rq_json_get(root, "added_tokens");
    RQ_TRY(rq_vocabulary_allocate(out, count_tokens(ordinary, added), (int)rq_json_length(merges),
                                  err));
    if (!place_tokens(out, ordinary, added))
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s is damaged: a token is empty, or its id is repeated or out of range; "
                       "download it again",
                       path);
    return keep_strings(out, merges, err);
}

rq_status rq_vocabulary_read_json(rq_vocabulary *out, const char *path, rq_error *err)
{
    *out = (rq_vocabulary){0};
    json_object *root = NULL;
    RQ_TRY(rq_json_read(&root, path, err));
    const rq_status status = read_tree(out, root, path, err);
    json_object_put(root);
    if (status != RQ_OK)
        rq_vocabulary_free(out);
    return status;
}
