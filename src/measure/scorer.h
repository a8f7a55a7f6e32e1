/* A model's predictions over given tokens, and how they differ from another model's. */
#ifndef RQ_MEASURE_SCORER_H
#define RQ_MEASURE_SCORER_H

#include "backend/backend.h"
#include "engine/request.h"

/* A back end with a tail, and pages for the longest run. */
typedef struct {
    rq_backend *be;
    const rq_network *network;
} rq_scored_model;

typedef struct {
    rq_scored_model model;
    rq_scored_model base; /* to compare with, of the same vocabulary; or zero */
    const int32_t *ids;
    int count;
    int chunk;  /* rows in a batch */
    int decode; /* the last so many rows of a run go one at a time */
    /* If not 0, the ids are cut into whole runs of this many, each read from an empty cache, and
     * only the predictions within the second half of each are scored. */
    int window;
    int top;
    rq_progress progress;
} rq_score_job;

/* Entry i is of the prediction made after ids[i]. */
typedef struct {
    bool *scored;         /* [count] */
    float *next_logprob;  /* [count - 1] */
    rq_scored_token *top; /* [count][top] */
    int predictions;      /* that have a next token */
    double perplexity;    /* NaN if there are none */
    double mean_kl, top1_agreement;
} rq_scores;

/* `out` is the caller's to free, even on failure. */
rq_status rq_score(rq_scores *out, const rq_score_job *job, rq_error *err);
void rq_scores_free(rq_scores *scores);

#endif
