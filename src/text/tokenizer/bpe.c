#include "text/tokenizer/bpe.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "format/byte_alphabet.h"

enum {
    BYTES = 256,
    NO_RANK = INT32_MAX,
    FILTER_BITS = 20,
    STRIDE = 32, /* new bytes that one window of a long piece takes */
};

typedef struct {
    int32_t left, right, rank, merged; /* an empty slot has NO_RANK */
} merge;

struct rq_bpe {
    int32_t byte_token[BYTES];
    uint32_t *lengths; /* by id, in bytes */
    merge *merges;     /* open addressing, by pair */
    size_t mask;
    /* A bit for each merge, by hash. Most pairs have none, and this is small enough to stay cached.
     */
    uint8_t filter[(1 << FILTER_BITS) / 8];
};

/* Ordinary tokens by spelling, while the merges are read. */
typedef struct {
    const rq_vocabulary *vocabulary;
    int32_t *slots; /* open addressing; -1 is empty */
    size_t mask;
    bool *used; /* by id: a merge has joined it to another */
} token_index;

/* One less than a power of two that leaves a table at most half full. */
static size_t table_mask(int entries)
{
    size_t size = 2;
    while (size < 2 * (size_t)entries)
        size *= 2;
    return size - 1;
}

static uint64_t hash_more(uint64_t hash, rq_string text)
{
    static const uint64_t FNV_PRIME = 0x100000001B3U;
    for (size_t i = 0; i < text.size; i++)
        hash = (hash ^ (uint8_t)text.data[i]) * FNV_PRIME;
    return hash;
}

/* The slot of the token spelled `head` then `tail`, or the empty one where it would go. */
static int32_t *token_slot(const token_index *index, rq_string head, rq_string tail)
{
    for (size_t at = rq_mix64(hash_more(hash_more(1, head), tail));; at++) {
        int32_t *slot = &index->slots[at & index->mask];
        if (*slot < 0)
            return slot;
        const rq_string token = index->vocabulary->tokens[*slot];
        if (token.size == head.size + tail.size && !memcmp(token.data, head.data, head.size) &&
            !memcmp(token.data + head.size, tail.data, tail.size))
            return slot;
    }
}

static uint64_t pair_hash(int32_t left, int32_t right)
{
    return rq_mix64((uint64_t)left << 32 | (uint32_t)right);
}

static size_t filter_bit(int32_t left, int32_t right)
{
    return pair_hash(left, right) >> (64 - FILTER_BITS);
}

static merge *merge_slot(const rq_bpe *bpe, int32_t left, int32_t right)
{
    for (size_t at = pair_hash(left, right);; at++) {
        merge *slot = &bpe->merges[at & bpe->mask];
        if (slot->rank == NO_RANK || (slot->left == left && slot->right == right))
            return slot;
    }
}

static const rq_string NOTHING = {"", 0};

static rq_status add_tokens(rq_bpe *bpe, const token_index *index, rq_error *err)
{
    const rq_vocabulary *vocabulary = index->vocabulary;
    memset(bpe->byte_token, -1, sizeof bpe->byte_token);
    for (int32_t id = 0; id < vocabulary->token_count; id++) {
        const rq_string token = vocabulary->tokens[id];
        if (vocabulary->added[id] || !token.size)
            continue;
        *token_slot(index, token, NOTHING) = id;
        int32_t code;
        if (rq_utf8_read(&code, token.data, token.size) == token.size &&
            rq_alphabet_byte(code) >= 0) {
            bpe->byte_token[rq_alphabet_byte(code)] = id;
            bpe->lengths[id] = 1;
        }
    }
    for (int byte = 0; byte < BYTES; byte++)
        if (bpe->byte_token[byte] < 0)
            return rq_fail(err, RQ_ERR_FORMAT,
                           "the vocabulary has no token for byte %d, so it is not DeepSeek-V4's; "
                           "use the tokenizer that came with the model",
                           byte);
    return RQ_OK;
}

/* False unless it joins two tokens into a third that no earlier merge uses. */
static bool add_merge(rq_bpe *bpe, const token_index *index, int32_t rank)
{
    const rq_string line = index->vocabulary->merges[rank];
    const char *space = line.size ? memchr(line.data, ' ', line.size) : NULL;
    if (!space)
        return false;
    const rq_string head = {line.data, (size_t)(space - line.data)};
    const rq_string tail = {space + 1, line.size - head.size - 1};
    const merge entry = {*token_slot(index, head, NOTHING), *token_slot(index, tail, NOTHING), rank,
                         *token_slot(index, head, tail)};
    if (entry.left < 0 || entry.right < 0 || entry.merged < 0 || index->used[entry.merged])
        return false;
    index->used[entry.left] = index->used[entry.right] = true;
    bpe->lengths[entry.merged] = bpe->lengths[entry.left] + bpe->lengths[entry.right];
    merge *slot = merge_slot(bpe, entry.left, entry.right);
    if (slot->rank == NO_RANK)
        *slot = entry;
    const size_t bit = filter_bit(entry.left, entry.right);
    bpe->filter[bit / 8] |= 1 << bit % 8;
    return true;
}

static rq_status fill(rq_bpe *bpe, const token_index *index, rq_error *err)
{
    if (!bpe->lengths || !bpe->merges || !index->slots || !index->used)
        return rq_fail_memory(err);
    memset(index->slots, -1, (index->mask + 1) * sizeof *index->slots);
    for (size_t i = 0; i <= bpe->mask; i++)
        bpe->merges[i].rank = NO_RANK;
    RQ_TRY(add_tokens(bpe, index, err));
    for (int32_t rank = 0; rank < index->vocabulary->merge_count; rank++)
        if (!add_merge(bpe, index, rank))
            return rq_fail(err, RQ_ERR_FORMAT,
                           "merge %d of the vocabulary does not join two earlier tokens into a new "
                           "one; the file is damaged, so download it again",
                           rank);
    return RQ_OK;
}

rq_status rq_bpe_open(rq_bpe **out, const rq_vocabulary *vocabulary, rq_error *err)
{
    rq_bpe *bpe = *out = calloc(1, sizeof *bpe);
    if (!bpe)
        return rq_fail_memory(err);
    const size_t count = (size_t)vocabulary->token_count + 1;
    bpe->mask = table_mask(vocabulary->merge_count);
    bpe->merges = calloc(bpe->mask + 1, sizeof *bpe->merges);
    bpe->lengths = calloc(count, sizeof *bpe->lengths);
    token_index index = {.vocabulary = vocabulary, .mask = table_mask(vocabulary->token_count)};
    index.slots = malloc((index.mask + 1) * sizeof *index.slots);
    index.used = calloc(count, sizeof *index.used);
    const rq_status status = fill(bpe, &index, err);
    free(index.slots);
    free(index.used);
    if (status != RQ_OK) {
        rq_bpe_close(bpe);
        *out = NULL;
    }
    return status;
}

void rq_bpe_close(rq_bpe *bpe)
{
    if (!bpe)
        return;
    free(bpe->lengths);
    free(bpe->merges);
    free(bpe);
}

/* Tokens in the making. ranks[i] and merged[i] describe the pair ids[i], ids[i + 1]. */
typedef struct {
    int32_t *ids, *ranks, *merged;
    size_t count;
} window;

enum { STALE = -1 };

/* Looks up the pairs that have changed, and returns the lowest rank. */
static int32_t rank_pairs(const window *w, const rq_bpe *bpe)
{
    static const merge NONE = {.rank = NO_RANK};
    int32_t lowest = NO_RANK;
    for (size_t i = 0; i + 1 < w->count; i++) {
        if (w->ranks[i] == STALE) {
            const size_t bit = filter_bit(w->ids[i], w->ids[i + 1]);
            const merge *slot = bpe->filter[bit / 8] >> bit % 8 & 1
                                    ? merge_slot(bpe, w->ids[i], w->ids[i + 1])
                                    : &NONE;
            w->ranks[i] = slot->rank;
            w->merged[i] = slot->merged;
        }
        lowest = RQ_MIN(lowest, w->ranks[i]);
    }
    return lowest;
}

/* A merge only makes pairs of higher rank than its own, so one pass may apply it everywhere. */
static void apply_merge(window *w, int32_t rank)
{
    size_t kept = 0;
    for (size_t i = 0; i < w->count; i++, kept++) {
        if (i + 1 < w->count && w->ranks[i] == rank) {
            w->ids[kept] = w->merged[i++];
            w->ranks[kept] = w->ranks[kept ? kept - 1 : 0] = STALE;
        } else {
            w->ids[kept] = w->ids[i];
            w->ranks[kept] = w->ranks[i];
            w->merged[kept] = w->merged[i];
        }
    }
    w->count = kept;
}

/* Plain BPE: quadratic, so for short text. The result lives in `scratch`. */
static bool encode_window(window *w, const rq_bpe *bpe, const char *text, size_t size,
                          rq_buffer *scratch)
{
    rq_buffer_truncate(scratch, 0);
    int32_t *memory = rq_buffer_extend(scratch, 3 * size * sizeof *memory);
    if (!memory)
        return false;
    *w = (window){memory, memory + size, memory + 2 * size, size};
    for (size_t i = 0; i < size; i++) {
        w->ids[i] = bpe->byte_token[(uint8_t)text[i]];
        w->ranks[i] = STALE;
    }
    for (int32_t rank; (rank = rank_pairs(w, bpe)) != NO_RANK;)
        apply_merge(w, rank);
    return true;
}

/* A list of tokens is the encoding of its text exactly if each neighbouring pair is the encoding of
 * its own. So the text can be taken a stride at a time: encode the new bytes together with the last
 * few tokens, and if the first of those survives, so does everything before it. */
rq_status rq_bpe_encode(rq_tokens *out, const rq_bpe *bpe, rq_string piece, rq_buffer *scratch,
                        rq_error *err)
{
    const size_t first = out->count;
    for (size_t done = 0; done < piece.size;) {
        const size_t end = RQ_MIN(done + STRIDE, piece.size);
        size_t begin = done;
        window w;
        size_t reach = 1;
        do {
            for (size_t i = 0; i < reach && out->count > first; i++)
                begin -= bpe->lengths[out->ids[--out->count]];
            reach *= 2;
            if (!encode_window(&w, bpe, piece.data + begin, end - begin, scratch))
                return rq_fail_memory(err);
        } while (out->count > first && w.ids[0] != out->ids[out->count]);
        RQ_TRY(rq_tokens_append(out, w.ids, w.count, err));
        done = end;
    }
    return RQ_OK;
}
