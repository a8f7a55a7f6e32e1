/* What a network weighs, and the least that a token must read and compute in it. */
#ifndef RQ_MODEL_MEMORY_COSTS_H
#define RQ_MODEL_MEMORY_COSTS_H

#include "backend/network.h"

/* How much of a weight a token reads. */
typedef enum {
    RQ_READ_ALL,
    RQ_READ_PICKED,     /* those of its experts */
    RQ_READ_FOR_LOGITS, /* all, if they are wanted */
    RQ_READ_ROW,
    RQ_READ_COUNT
} rq_reading;

typedef struct {
    double bytes[RQ_READ_COUNT], values[RQ_READ_COUNT];
    double total_bytes, total_values;
    double type_bytes[RQ_TYPE_LIMIT];
} rq_weight_totals;

static inline rq_network rq_without_drafter(const rq_network *network)
{
    rq_network alone = *network;
    alone.draft = (rq_draft_network){0};
    return alone;
}

rq_weight_totals rq_network_weigh(const rq_network *network);
/* The parameters that one token uses. */
double rq_active_values(const rq_network *network);
/* They are no part of the totals. */
size_t rq_engram_table_bytes(const rq_network *network);
/* The part of its bytes that is its drafter's. */
double rq_drafter_bytes(const rq_network *network);

typedef struct {
    double bytes, flops;
} rq_cost;

/* Of attention and the indexer over the cache, for the token at `position`. */
rq_cost rq_context_cost(const rq_network *network, int position, bool exact);

#endif
