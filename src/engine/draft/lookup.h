/* Drafts without weights: where the last few tokens occurred before, what followed them then. */
#ifndef RQ_ENGINE_DRAFT_LOOKUP_H
#define RQ_ENGINE_DRAFT_LOOKUP_H

#include "engine/draft/draft.h"

enum { RQ_LOOKUP_GRADES = 4 };

/* Follows one sequence, whose tokens every call is given. Zero it for one that never proposes. */
typedef struct {
    int32_t *table; /* by the hash of a few tokens: the position after their last occurrence */
    uint32_t table_mask;
    int source;  /* the position of the token that is expected next, or 0 */
    int matched; /* how many tokens before it equal the last ones */
    /* How often the expected token has come, by the length of the match. It is learnt from every
     * token, drafted or not, so a wrong guess need never cost a row. */
    float hit_rates[RQ_LOOKUP_GRADES];
} rq_lookup;

/* Indexes a prompt that may grow to `capacity` tokens. */
rq_status rq_lookup_init(rq_lookup *out, const int32_t *tokens, int count, int capacity,
                         rq_error *err);
void rq_lookup_free(rq_lookup *lookup);

/* Takes in the last of `count` tokens. */
void rq_lookup_accept(rq_lookup *lookup, const int32_t *tokens, int count);
void rq_lookup_propose(rq_proposal *out, const rq_lookup *lookup, const int32_t *tokens, int count);

#endif
