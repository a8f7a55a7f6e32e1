/* One pass of the network's drafter, for any number of sequences. */
#ifndef RQ_MODEL_DRAFTER_GUESS_H
#define RQ_MODEL_DRAFTER_GUESS_H

#include "backend/backend.h"

enum { RQ_MAX_DRAFT = RQ_DECODE_SPAN - 1 };

typedef struct {
    int tail;
    /* The model has computed all before `position`, which is at least one token, and `token` stands
     * there. For MTP, earlier passes may have gone on from where the model stopped. */
    int position;
    int32_t token;
    /* As the model will draw at `position + 1`. With the same noise, the two mostly agree as far as
     * their distributions do. */
    rq_draw draw;
    rq_guess *out; /* receives a block, for the positions after `position` */
} rq_guess_request;

/* The most tokens that passes of this drafter can draft in a row. */
static inline int rq_longest_guess(const rq_draft_network *draft)
{
    return draft->kind == RQ_DRAFTER_MTP ? RQ_MAX_DRAFT : draft->block_size;
}

/* It writes to each tail at a block of positions from `position`, which the context must hold. */
rq_status rq_make_guesses(rq_backend *be, const rq_network *network,
                          const rq_guess_request *requests, int count, rq_error *err);

#endif
