/* A request's sampling settings, as the draws that a back end takes. */
#ifndef RQ_ENGINE_SAMPLER_H
#define RQ_ENGINE_SAMPLER_H

#include "backend/draw.h"
#include "engine/request.h"

typedef struct {
    rq_sampling settings;
    /* With biases or penalties: [vocab] of each. */
    rq_adjustment *adjustments;
    int32_t *places; /* one more than a token's place in `adjustments`, or 0 */
    bool *in_reply;
    int adjustment_count;
} rq_sampler;

/* Checks the settings. `out` is to be freed even if this fails. The prompt's ids are in range. */
rq_status rq_sampler_init(rq_sampler *out, const rq_request *request, int vocab, rq_error *err);
void rq_sampler_free(rq_sampler *sampler);

/* Whether each token changes how the next is drawn. */
bool rq_sampler_has_penalties(const rq_sampler *sampler);
/* For the token at `position`, with no mask. Valid until the next rq_sampler_accept(). */
rq_draw rq_sampler_draw(const rq_sampler *sampler, int position);
void rq_sampler_accept(rq_sampler *sampler, int32_t token);

#endif
