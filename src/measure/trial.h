/* Runs the same tokens through a back end in each kind of step that users' requests make. */
#ifndef RQ_MEASURE_TRIAL_H
#define RQ_MEASURE_TRIAL_H

#include "model/memory/plan.h"

typedef enum {
    RQ_WAY_PREFILL,
    RQ_WAY_FULL_BATCH, /* as many copies of the prompt as one batch holds */
    RQ_WAY_ONE_ROW,
    RQ_WAY_DRAFT, /* steps of several rows of one sequence */
    RQ_WAY_CROWD, /* steps of one row each of many sequences, all at different positions */
    RQ_WAY_COUNT
} rq_way;

enum {
    RQ_TRIAL_DRAFT_ROWS = 6,
    RQ_TRIAL_CROWD_ROWS = 32,
    RQ_TRIAL_DECODED = 96, /* the last tokens; a multiple of both */
    RQ_TRIAL_MOST_TOKENS = 288,
    RQ_TRIAL_SEQUENCES = RQ_TRIAL_CROWD_ROWS + 2,
};

/* Tokens from position `depth`. What comes before them is a random cache, and ids of 0. */
typedef struct {
    int32_t ids[RQ_TRIAL_MOST_TOKENS];
    int count, depth;
} rq_trial_prompt;

typedef struct {
    /* Receives the logits after ids[token], and the token that the back end drew greedily. */
    void (*row)(void *user, rq_way way, int token, const float *logits, int32_t drawn);
    /* A way is over. The time is that of its median step. */
    void (*done)(void *user, rq_way way, int step_rows, double step_seconds);
    void *user;
} rq_trial_listener;

/* `be` was opened as `plan` says, with RQ_TRIAL_SEQUENCES private sequences. The prefill ways give
 * a row for every token, and the others for the last RQ_TRIAL_DECODED, in the order of rq_way. */
rq_status rq_trial_run(rq_backend *be, const rq_network *network, const rq_plan *plan,
                       const rq_trial_prompt *prompt, rq_trial_listener listener, rq_error *err);

/* Gives every sequence the same random cache, over the whole context: rows that a step should have
 * written and did not are then wrong. */
rq_status rq_trial_fill_cache(rq_backend *be, const rq_network *network, const rq_plan *plan,
                              rq_error *err);

/* Sorts `values`. */
double rq_median(double *values, int count);

#endif
