/* Holds a device to the CPU's exact mode on one model. docs/check.md explains the method. */
#ifndef RQ_MEASURE_CHECK_H
#define RQ_MEASURE_CHECK_H

#include "measure/trial.h"
#include "model/model.h"

/* Of the rows of one way. A row's error is the distance of its logits from the reference's, over
 * the size of those, each less its mean. Unrelated logits have an error of about 1.4. */
typedef struct {
    double median, worst;
    int far_rows; /* whose error is several times what rounding gives a median row */
} rq_row_errors;

typedef struct {
    int step_rows; /* 0 if this way was not run */
    rq_row_errors errors, limits;
    int unequal_rows; /* that lack the bits that they got in steps of one row */
    int wrong_draws;  /* rows whose greedy token is not that of their largest logit */
    double tokens_a_second;
    bool passed;
} rq_way_result;

typedef struct {
    rq_way_result ways[RQ_WAY_COUNT];
    rq_error stopped; /* why the device did not finish them, if it did not; it names no file */
    bool passed;
} rq_check_result;

typedef struct {
    const rq_model *model;
    /* Random tokens after a random cache, deep enough for the indexer to choose. Otherwise the
     * model reads a built-in text from its start. */
    bool random;
    /* With `random`: so deep that candidates are pruned. Among so many rows rounding changes much
     * of the selection, so small faults elsewhere show less. */
    bool pruning;
    uint64_t seed; /* of random tokens */
    rq_progress progress;
} rq_check_job;

/* The plan that a check needs, on the device and within the memory that `request` allows. */
rq_status rq_check_plan(rq_plan *out, const rq_check_job *job, const rq_plan_request *request,
                        rq_error *err);
/* What the device gets wrong, or fails to do, is not an error: it clears `passed`. */
rq_status rq_check(rq_check_result *out, const rq_check_job *job, const rq_plan *plan,
                   rq_error *err);

/* The largest of a way's three statistics as a share of its limit. */
double rq_share_of_limit(const rq_way_result *way);

#endif
