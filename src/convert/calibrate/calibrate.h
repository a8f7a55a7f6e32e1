/* Quantising with error feedback from each matrix's inputs on some text, a layer at a time. */
#ifndef RQ_CONVERT_CALIBRATE_CALIBRATE_H
#define RQ_CONVERT_CALIBRATE_CALIBRATE_H

#include "convert/calibrate/covariance.h"
#include "convert/calibrate/observe.h"
#include "convert/writer.h"

/* Writes every weight of `model` that `writer` lacks. The corpus must be within
 * rq_observe_capacity. Counts the experts that no token reached. */
rq_status rq_calibrate(int *unreached, rq_writer *writer, const rq_model *model,
                       const rq_corpus *corpus, rq_progress progress, rq_error *err);

/* Whether the weight's bytes depend on what is known of its inputs. */
bool rq_is_guided(const rq_writer *writer, int weight);

/* What reached one layer's routed experts. */
typedef struct {
    int first_weight; /* their gate; up and down follow it */
    float swiglu_limit;
    int rows, picks_a_row;
    float *inputs;              /* [rows][width] */
    int32_t *picks;             /* [rows][picks_a_row] */
    float *pick_weights;        /* the same */
    const rq_covariance *layer; /* of all the inputs */
} rq_expert_traffic;

/* Writes those three weights, an expert a thread. */
rq_status rq_calibrate_experts(rq_writer *writer, const rq_expert_traffic *traffic, rq_error *err);

#endif
