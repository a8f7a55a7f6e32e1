/* What a device is held to: the CPU's exact logits, and how far allowed rounding moves them. */
#ifndef RQ_MEASURE_REFERENCE_H
#define RQ_MEASURE_REFERENCE_H

#include "measure/trial.h"

typedef struct {
    int vocab;
    float *logits; /* [tokens][vocab] */
    /* Each row's error when every matrix's input is rounded to 8-bit integers. */
    double unit[RQ_TRIAL_MOST_TOKENS];
} rq_reference;

/* Two passes over the weights. `progress` counts their layers. The caller frees `logits`, even on
 * failure. */
rq_status rq_reference_compute(rq_reference *out, const rq_network *network,
                               const rq_trial_prompt *prompt, int threads, rq_progress progress,
                               rq_error *err);

/* The error of the logits after a token; infinite unless all are finite. */
double rq_reference_error(const rq_reference *reference, int token, const float *logits);

#endif
