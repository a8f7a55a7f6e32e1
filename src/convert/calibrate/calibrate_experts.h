/* Calibrating one layer's routed experts. */
#ifndef RQ_CONVERT_CALIBRATE_CALIBRATE_EXPERTS_H
#define RQ_CONVERT_CALIBRATE_CALIBRATE_EXPERTS_H

#include "convert/calibrate/covariance.h"
#include "convert/writer.h"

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
