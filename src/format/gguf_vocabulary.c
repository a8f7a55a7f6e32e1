/* The vocabulary inside a GGUF. */
#include <stdlib.h>
#include <string.h>

#include "format/gguf.h"
#include "format/numbers.h"

static const rq_gguf_key *find_strings(const rq_gguf *gguf, const char *name)
{
    const rq_gguf_key *key = rq_gguf_find(gguf, name);
    const bool sound =
        key && key->array && key->type == RQ_GGUF_STRING && key->count <= RQ_MAX_VOCABULARY;
    return sound ? key : NULL;
}

static void list_strings(rq_string *out, const rq_gguf_key *key)
{
    const uint8_t *at = key->values;
    for (uint64_t i = 0; i < key->count; i++) {
        out[i] = (rq_string){(const char *)at + sizeof(uint64_t), rq_load64(at)};
        at += sizeof(uint64_t) + out[i].size;
    }
}

static rq_status check_family(const rq_gguf *gguf, const char *path, rq_error *err)
{
    char model[32];
    char splitter[32];
    if (!rq_gguf_text(model, sizeof model, gguf, "tokenizer.ggml.model"))
        return rq_fail(err, RQ_ERR_FORMAT, "%s holds no tokenizer; use a file that has one", path);
    const bool stated = rq_gguf_text(splitter, sizeof splitter, gguf, "tokenizer.ggml.pre");
    if (strcmp(model, "gpt2") == 0 &&
        (!stated || strcmp(splitter, "joyai-llm") == 0 || strcmp(splitter, "deepseek-v3") == 0))
        return RQ_OK;
    return rq_fail(err, RQ_ERR_UNSUPPORTED,
                   "%s has the tokenizer '%s' with the splitter '%s', not DeepSeek-V4's; convert "
                   "the model again with its own tokenizer.json",
                   path, model, splitter);
}

rq_status rq_gguf_vocabulary(rq_vocabulary *out, const rq_gguf *gguf, const char *path,
                             rq_error *err)
{
    *out = (rq_vocabulary){0};
    RQ_TRY(check_family(gguf, path, err));
    const rq_gguf_key *tokens = find_strings(gguf, "tokenizer.ggml.tokens");
    const rq_gguf_key *merges = find_strings(gguf, "tokenizer.ggml.merges");
    const rq_gguf_key *types = rq_gguf_find(gguf, "tokenizer.ggml.token_type");
    if (!tokens || !merges || (types && types->count != tokens->count))
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s: the tokenizer's tokens, merges or token types are missing or damaged; "
                       "download it again",
                       path);
    RQ_TRY(rq_vocabulary_allocate(out, (int)tokens->count, (int)merges->count, err));
    list_strings(out->tokens, tokens);
    list_strings(out->merges, merges);
    const bool ds4 = rq_gguf_find(gguf, RQ_GGUF_DS4_V41_KEY) != NULL;
    for (int id = 0; id < out->token_count; id++) {
        /* Without types, the family's layout tells: only bytes and merges are ordinary. So it does
         * in ds4's files of V4.1, which call most markers normal. */
        const bool ordinary = id >= RQ_FIRST_BYTE_ID && id < RQ_FIRST_MERGE_ID + out->merge_count;
        double type = ordinary ? RQ_TOKEN_NORMAL : RQ_TOKEN_CONTROL;
        rq_gguf_number(&type, types, (uint64_t)id);
        out->added[id] =
            type == RQ_TOKEN_CONTROL || type == RQ_TOKEN_USER_DEFINED || (ds4 && !ordinary);
        if (type == RQ_TOKEN_UNUSED)
            out->tokens[id].size = 0;
    }
    return RQ_OK;
}
