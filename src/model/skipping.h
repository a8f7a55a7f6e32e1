/* Exact skipping: the work that a prompt's early tokens can leave out, with no change to any
 * result.
 *
 * The last thing that a token leaves for good is its row in the last layer that makes compressed
 * rows. Past that layer it reaches later tokens only through windows, 127 tokens further with each
 * layer. So a token that is far enough from the next *end*, a place where logits are wanted or the
 * state is kept, can stop there. Those after it then read wrong windows for a while, and the error
 * has just died out by the end. The state at any place in between is not the sequence's. */
#ifndef RQ_MODEL_SKIPPING_H
#define RQ_MODEL_SKIPPING_H

#include "backend/backend.h"

/* The layer at which a token that skips stops. */
int rq_last_kv_source(const rq_network *network);

/* The *reach*: how many tokens before an end must run all layers. 0 if the network never skips. */
int rq_reach(const rq_network *network);

/* How a prompt is cut into batches. */
typedef struct {
    int reach;      /* as above, or more */
    int max_rows;   /* in a batch */
    int least_rows; /* fewer would not make a batch much quicker */
} rq_chunking;

typedef struct {
    int rows;
    bool skips; /* all of them may, and so may any first few */
} rq_chunk;

/* The next chunk of the `left` tokens before an end. Those that skip are even and large, and stop
 * just at the reach. */
rq_chunk rq_next_chunk(rq_chunking chunking, int left);

/* Makes harmless the windows that a batch which skips leaves unwritten. They may hold anything, and
 * a NaN would not die out. */
void rq_clear_skipped_windows(rq_backend *be, const rq_network *network, const rq_batch *batch);

#endif
