#include "text/grammar/lexicon.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "text/chat/dsml_tags.h"

enum {
    MAX_DEPTH = UINT8_MAX, /* bytes in a token */
    MAX_RUN = 128,         /* characters in a plain token */
    MAX_WORK = 1 << 20,    /* paths looked at for one mask: some tens of milliseconds */
};

/* A trie is its nodes in depth-first order. */
typedef struct {
    int32_t token; /* that ends here, or -1 */
    uint32_t skip; /* the first node that is not below this one */
    uint8_t byte, depth;
} trie_node;

/* Most of a vocabulary is *plain*: whole characters, none of which JSON escapes. Inside a string
 * they are all allowed, so a ready mask stands in for them and only the others are walked. */
struct rq_lexicon {
    const rq_tokenizer *tokenizer;
    size_t words;
    rq_buffer all, others; /* trie_node */
    uint32_t *plain;       /* [MAX_RUN][words]: mask n has those of at most n + 1 characters */
};

/* Its length in characters, or 0 if it is not plain. */
static size_t plain_length(rq_string piece)
{
    size_t length = 0;
    for (size_t at = 0; at < piece.size; length++) {
        int32_t code;
        at += rq_utf8_read(&code, piece.data + at, piece.size - at);
        if (code < ' ' || code == '"' || code == '\\')
            return 0;
    }
    return length <= MAX_RUN ? length : 0;
}

/* `ids` are sorted by their bytes. */
static void build_trie(rq_buffer *trie, const rq_tokenizer *tokenizer, const int32_t *ids,
                       size_t count)
{
    size_t open[MAX_DEPTH]; /* the nodes of `last` */
    rq_string last = {"", 0};
    for (size_t i = 0; i <= count && !trie->failed; i++) {
        const rq_string piece = rq_tokenizer_piece(tokenizer, i < count ? ids[i] : -1);
        size_t shared = 0;
        while (shared < RQ_MIN(last.size, piece.size) && last.data[shared] == piece.data[shared])
            shared++;
        const size_t size = trie->size / sizeof(trie_node);
        for (size_t depth = shared; depth < last.size; depth++)
            ((trie_node *)trie->data)[open[depth]].skip = (uint32_t)size;
        for (size_t depth = shared; depth < piece.size; depth++) {
            const trie_node node = {.token = depth + 1 == piece.size ? ids[i] : -1,
                                    .byte = (uint8_t)piece.data[depth],
                                    .depth = (uint8_t)depth};
            open[depth] = size + depth - shared;
            rq_buffer_append(trie, &node, sizeof node);
        }
        last = piece;
    }
}

static void build(rq_lexicon *lexicon, int32_t *ids)
{
    const rq_tokenizer *tokenizer = lexicon->tokenizer;
    size_t count = 0;
    for (int32_t id = 0; id < rq_tokenizer_size(tokenizer); id++) {
        const rq_string piece = rq_tokenizer_piece(tokenizer, id);
        if (!rq_tokenizer_is_control(tokenizer, id) && piece.size && piece.size <= MAX_DEPTH &&
            !memchr(piece.data, *RQ_MARK, piece.size))
            ids[count++] = id;
    }
    rq_tokenizer_sort(ids, count, tokenizer);
    build_trie(&lexicon->all, tokenizer, ids, count);

    size_t others = 0;
    for (size_t i = 0; i < count; i++) {
        const size_t length = plain_length(rq_tokenizer_piece(tokenizer, ids[i]));
        if (length)
            rq_mask_set(lexicon->plain + (length - 1) * lexicon->words, ids[i]);
        else
            ids[others++] = ids[i];
    }
    for (size_t word = lexicon->words; word < MAX_RUN * lexicon->words; word++)
        lexicon->plain[word] |= lexicon->plain[word - lexicon->words];
    build_trie(&lexicon->others, tokenizer, ids, others);
}

rq_status rq_lexicon_open(rq_lexicon **out, const rq_tokenizer *tokenizer, rq_error *err)
{
    rq_lexicon *lexicon = *out = calloc(1, sizeof *lexicon);
    if (!lexicon)
        return rq_fail_memory(err);
    const size_t size = (size_t)rq_tokenizer_size(tokenizer);
    lexicon->tokenizer = tokenizer;
    lexicon->words = RQ_CEIL_DIV(size, 32);
    lexicon->plain = calloc(MAX_RUN * lexicon->words, sizeof *lexicon->plain);
    int32_t *ids = calloc(size, sizeof *ids);
    const bool allocated = ids && lexicon->plain;
    if (allocated)
        build(lexicon, ids);
    free(ids);
    if (allocated && !lexicon->all.failed && !lexicon->others.failed)
        return RQ_OK;
    rq_lexicon_close(lexicon);
    *out = NULL;
    return rq_fail_memory(err);
}

void rq_lexicon_close(rq_lexicon *lexicon)
{
    if (!lexicon)
        return;
    rq_buffer_free(&lexicon->all);
    rq_buffer_free(&lexicon->others);
    free(lexicon->plain);
    free(lexicon);
}

const rq_tokenizer *rq_lexicon_tokenizer(const rq_lexicon *lexicon)
{
    return lexicon->tokenizer;
}

size_t rq_lexicon_mask_words(const rq_lexicon *lexicon)
{
    return lexicon->words;
}

const uint32_t *rq_lexicon_plain(const rq_lexicon *lexicon)
{
    return lexicon->plain + (MAX_RUN - 1) * lexicon->words;
}

static void walk(uint32_t *mask, const rq_buffer *trie, rq_automaton *automaton, rq_state state)
{
    const trie_node *nodes = (const trie_node *)trie->data;
    const size_t count = trie->size / sizeof *nodes;
    const uint64_t start = automaton->work;
    rq_state states[MAX_DEPTH + 1] = {state};
    for (size_t i = 0; i < count;) {
        const trie_node *node = &nodes[i];
        const rq_state from = states[node->depth];
        rq_state to = rq_automaton_known(automaton, from, node->byte);
        if (to == RQ_UNKNOWN && (!node->depth || automaton->work - start < MAX_WORK))
            to = rq_automaton_read(automaton, from, (rq_string){(const char *)&node->byte, 1});
        if (to == RQ_DEAD || to == RQ_UNKNOWN) {
            i = node->skip;
            continue;
        }
        if (node->token >= 0)
            rq_mask_set(mask, node->token);
        states[node->depth + 1] = to;
        i++;
    }
}

void rq_lexicon_mask(uint32_t *mask, const rq_lexicon *lexicon, rq_automaton *automaton,
                     rq_state state)
{
    const int32_t run = rq_automaton_free_run(automaton, state);
    if (run > 0)
        memcpy(mask, lexicon->plain + (size_t)(RQ_MIN(run, MAX_RUN) - 1) * lexicon->words,
               lexicon->words * sizeof *mask);
    else
        memset(mask, 0, lexicon->words * sizeof *mask);
    walk(mask, run > 0 ? &lexicon->others : &lexicon->all, automaton, state);
}
