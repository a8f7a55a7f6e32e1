#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "base/utf8.h"
#include "format/byte_alphabet.h"
#include "format/chat_literals.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/split.h"

static const char *const MARKER_SPELLINGS[RQ_MARKER_COUNT] = {
    [RQ_MARKER_BOS] = RQ_BOS,
    [RQ_MARKER_EOS] = RQ_EOS,
    [RQ_MARKER_PAD] = RQ_PAD,
    [RQ_MARKER_USER] = RQ_USER,
    [RQ_MARKER_ASSISTANT] = RQ_ASSISTANT,
    [RQ_MARKER_THINK_OPEN] = RQ_THINK_OPEN,
    [RQ_MARKER_THINK_CLOSE] = RQ_THINK_CLOSE,
    [RQ_MARKER_DSML] = RQ_DSML,
};

struct rq_tokenizer {
    int size;
    rq_buffer bytes;          /* every token's, in order of id */
    size_t *starts;           /* [size + 1] offsets into `bytes` */
    bool *control;            /* [size] */
    int32_t *sorted_controls; /* by spelling; no spelling starts with another */
    size_t control_count;
    bool starts_control[UINT8_MAX + 1];
    int32_t markers[RQ_MARKER_COUNT];
    rq_splitter *splitter;
    rq_bpe *bpe;
};

static rq_status copy_tokens(rq_tokenizer *tokenizer, const rq_vocabulary *vocabulary,
                             rq_error *err)
{
    const size_t slots = (size_t)vocabulary->token_count + 1;
    tokenizer->size = vocabulary->token_count;
    tokenizer->starts = calloc(slots, sizeof *tokenizer->starts);
    tokenizer->control = calloc(slots, sizeof *tokenizer->control);
    tokenizer->sorted_controls = calloc(slots, sizeof *tokenizer->sorted_controls);
    if (!tokenizer->starts || !tokenizer->control || !tokenizer->sorted_controls)
        return rq_fail_memory(err);
    for (int32_t id = 0; id < tokenizer->size; id++) {
        const rq_string token = vocabulary->tokens[id];
        const bool control = tokenizer->control[id] = vocabulary->added[id] && token.size;
        const bool sound = control ? rq_utf8_valid(token.data, token.size) == token.size
                                   : rq_unspell(&tokenizer->bytes, token);
        if (!sound)
            return rq_fail(err, RQ_ERR_FORMAT,
                           "token %d is not written as byte-level BPE, so the vocabulary is not "
                           "DeepSeek-V4's; use the tokenizer that came with the model",
                           id);
        if (control) {
            rq_buffer_append(&tokenizer->bytes, token.data, token.size);
            tokenizer->sorted_controls[tokenizer->control_count++] = id;
            tokenizer->starts_control[(uint8_t)token.data[0]] = true;
        }
        tokenizer->starts[id + 1] = tokenizer->bytes.size;
    }
    return tokenizer->bytes.failed ? rq_fail_memory(err) : RQ_OK;
}

static int compare_spellings(const void *left, const void *right, void *tokenizer)
{
    return rq_string_compare(rq_tokenizer_piece(tokenizer, *(const int32_t *)left),
                             rq_tokenizer_piece(tokenizer, *(const int32_t *)right));
}

void rq_tokenizer_sort(int32_t *ids, size_t count, const rq_tokenizer *tokenizer)
{
    rq_sort(ids, count, sizeof *ids, compare_spellings, (void *)tokenizer);
}

/* The control token that `text` starts with, or -1. */
static int32_t leading_control(const rq_tokenizer *tokenizer, const char *text, size_t size)
{
    size_t low = 0, high = tokenizer->starts_control[(uint8_t)*text] ? tokenizer->control_count : 0;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        const int32_t id = tokenizer->sorted_controls[middle];
        const rq_string spelling = rq_tokenizer_piece(tokenizer, id);
        const int order =
            rq_string_compare((rq_string){text, RQ_MIN(size, spelling.size)}, spelling);
        if (!order)
            return id;
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    return -1;
}

size_t rq_tokenizer_find_control(int32_t *id, const rq_tokenizer *tokenizer, const char *text,
                                 size_t size)
{
    size_t at = 0;
    for (*id = -1; at < size && (*id = leading_control(tokenizer, text + at, size - at)) < 0;)
        at++;
    return at;
}

static rq_status build(rq_tokenizer *tokenizer, const rq_vocabulary *vocabulary, rq_error *err)
{
    RQ_TRY(copy_tokens(tokenizer, vocabulary, err));
    RQ_TRY(rq_bpe_open(&tokenizer->bpe, vocabulary, err));
    rq_tokenizer_sort(tokenizer->sorted_controls, tokenizer->control_count, tokenizer);
    for (int marker = 0; marker < RQ_MARKER_COUNT; marker++)
        tokenizer->markers[marker] =
            leading_control(tokenizer, MARKER_SPELLINGS[marker], strlen(MARKER_SPELLINGS[marker]));
    return rq_splitter_open(&tokenizer->splitter, err);
}

rq_status rq_tokenizer_open(rq_tokenizer **out, const rq_vocabulary *vocabulary, rq_error *err)
{
    *out = calloc(1, sizeof **out);
    const rq_status status = *out ? build(*out, vocabulary, err) : rq_fail_memory(err);
    if (status != RQ_OK) {
        rq_tokenizer_close(*out);
        *out = NULL;
    }
    return status;
}

void rq_tokenizer_close(rq_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    rq_splitter_close(tokenizer->splitter);
    rq_bpe_close(tokenizer->bpe);
    rq_buffer_free(&tokenizer->bytes);
    free(tokenizer->starts);
    free(tokenizer->control);
    free(tokenizer->sorted_controls);
    free(tokenizer);
}

int rq_tokenizer_size(const rq_tokenizer *tokenizer)
{
    return tokenizer->size;
}

int32_t rq_tokenizer_marker(const rq_tokenizer *tokenizer, rq_marker marker)
{
    return tokenizer->markers[marker];
}

static bool in_range(const rq_tokenizer *tokenizer, int32_t id)
{
    return id >= 0 && id < tokenizer->size;
}

bool rq_tokenizer_is_control(const rq_tokenizer *tokenizer, int32_t id)
{
    return in_range(tokenizer, id) && tokenizer->control[id];
}

rq_string rq_tokenizer_piece(const rq_tokenizer *tokenizer, int32_t id)
{
    if (!in_range(tokenizer, id))
        return (rq_string){"", 0};
    const size_t *start = &tokenizer->starts[id];
    return (rq_string){tokenizer->bytes.data + start[0], start[1] - start[0]};
}

typedef struct {
    rq_tokens *out;
    const rq_tokenizer *tokenizer;
    rq_buffer scratch;
} encoder;

static rq_status encode_piece(void *user, const char *piece, size_t size, rq_error *err)
{
    encoder *e = user;
    return rq_bpe_encode(e->out, e->tokenizer->bpe, (rq_string){piece, size}, &e->scratch, err);
}

static rq_status encode_valid(encoder *e, const char *text, size_t size, rq_text_mode mode,
                              rq_error *err)
{
    for (size_t at = 0; at < size;) {
        int32_t control = -1;
        const size_t plain =
            mode == RQ_TEXT_MARKED
                ? rq_tokenizer_find_control(&control, e->tokenizer, text + at, size - at)
                : size;
        RQ_TRY(rq_split(e->tokenizer->splitter, text + at, plain, encode_piece, e, err));
        RQ_TRY(rq_tokens_append(e->out, &control, control >= 0, err));
        at += plain + rq_tokenizer_piece(e->tokenizer, control).size;
    }
    return RQ_OK;
}

rq_status rq_tokenizer_encode(rq_tokens *out, const rq_tokenizer *tokenizer, const char *text,
                              size_t size, rq_text_mode mode, rq_error *err)
{
    RQ_TRY(rq_utf8_require(text, size, "the text", err));
    encoder e = {.out = out, .tokenizer = tokenizer};
    const rq_status status = encode_valid(&e, text, size, mode, err);
    rq_buffer_free(&e.scratch);
    return status;
}

rq_status rq_tokenizer_decode(rq_buffer *out, const rq_tokenizer *tokenizer, const int32_t *ids,
                              size_t count, rq_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (!in_range(tokenizer, ids[i]))
            return rq_fail(err, RQ_ERR_ARGUMENT, "token id %d is out of range: use 0 to %d", ids[i],
                           tokenizer->size - 1);
        const rq_string piece = rq_tokenizer_piece(tokenizer, ids[i]);
        rq_buffer_append(out, piece.data, piece.size);
    }
    return out->failed ? rq_fail_memory(err) : RQ_OK;
}
