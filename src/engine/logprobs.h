/* Reading a row of logits as a distribution, on the host. */
#ifndef RQ_ENGINE_LOGPROBS_H
#define RQ_ENGINE_LOGPROBS_H

#include "engine/request.h"

/* Turns logits into natural log-probabilities, in place. Fails unless all of them are finite. */
rq_status rq_log_softmax(float *row, int vocab, rq_error *err);

/* The `count` (at most `vocab`) largest values of a row, best first, the lowest id on a tie. */
void rq_top_tokens(rq_scored_token *out, int count, const float *row, int vocab);

/* KL(base || other), in nats, of two rows of log-probabilities. */
double rq_divergence(const float *base, const float *other, int vocab);

#endif
