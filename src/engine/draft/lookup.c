#include "engine/draft/lookup.h"

#include <stdlib.h>

enum {
    KEY_TOKENS = 3,
    LONGEST_MATCH = KEY_TOKENS << (RQ_LOOKUP_GRADES - 1),
    INDEXED_REPLY_TOKENS = 1 << 14, /* a longer reply only crowds the table */
};

static const float LEARNING_RATE = 0.125F;

static int grade(int matched)
{
    int level = 0;
    while (level + 1 < RQ_LOOKUP_GRADES && matched >= KEY_TOKENS << (level + 1))
        level++;
    return level;
}

static int32_t *entry_for(const rq_lookup *lookup, const int32_t *tokens, int end)
{
    uint64_t hash = 0;
    for (int i = end - KEY_TOKENS; i < end; i++)
        hash = rq_mix64(hash + (uint64_t)tokens[i]);
    return &lookup->table[hash & lookup->table_mask];
}

/* Enters the last tokens in the table, and moves to their last occurrence if it matches better. */
static void index_end(rq_lookup *lookup, const int32_t *tokens, int count)
{
    if (count < KEY_TOKENS)
        return;
    int32_t *entry = entry_for(lookup, tokens, count);
    const int earlier = *entry;
    *entry = count;

    int matched = 0;
    while (matched < RQ_MIN(earlier, LONGEST_MATCH) &&
           tokens[earlier - matched - 1] == tokens[count - matched - 1])
        matched++;
    if (matched >= KEY_TOKENS && matched > lookup->matched) {
        lookup->source = earlier;
        lookup->matched = matched;
    }
}

rq_status rq_lookup_init(rq_lookup *out, const int32_t *tokens, int count, int capacity,
                         rq_error *err)
{
    uint32_t size = 1;
    while (size < 2U * RQ_MIN(capacity, count + INDEXED_REPLY_TOKENS))
        size *= 2;
    *out = (rq_lookup){
        .table = calloc(size, sizeof *out->table),
        .table_mask = size - 1,
        .hit_rates = {0.3F, 0.5F, 0.7F, 0.85F},
    };
    if (!out->table)
        return rq_fail_memory(err);
    for (int end = KEY_TOKENS; end < count; end++)
        *entry_for(out, tokens, end) = end;
    index_end(out, tokens, count);
    return RQ_OK;
}

void rq_lookup_free(rq_lookup *lookup)
{
    free(lookup->table);
}

void rq_lookup_accept(rq_lookup *lookup, const int32_t *tokens, int count)
{
    if (!lookup->table)
        return;
    if (lookup->source) {
        const bool hit = tokens[lookup->source] == tokens[count - 1];
        float *rate = &lookup->hit_rates[grade(lookup->matched)];
        *rate += LEARNING_RATE * (hit - *rate);
        lookup->source = hit ? lookup->source + 1 : 0;
        lookup->matched = hit ? lookup->matched + 1 : 0;
    }
    index_end(lookup, tokens, count);
}

void rq_lookup_propose(rq_proposal *out, const rq_lookup *lookup, const int32_t *tokens, int count)
{
    out->count = lookup->source ? RQ_MAX_DRAFT : 0;
    for (int i = 0; i < out->count; i++) {
        /* A short cycle runs on into its own drafts. */
        const int from = lookup->source + i;
        out->tokens[i] = from < count ? tokens[from] : out->tokens[from - count];
        out->confidence[i] = lookup->hit_rates[grade(lookup->matched + i)];
    }
}
