/* The covariance of a matrix's inputs, and the error feedback that follows from it.
 *
 * Only the blocks on the diagonal are kept, each RQ_FEEDBACK_SPAN wide. They need far fewer rows to
 * estimate than the whole, and far less time to use.
 */
#ifndef RQ_CONVERT_CALIBRATE_COVARIANCE_H
#define RQ_CONVERT_CALIBRATE_COVARIANCE_H

#include "base/error.h"
#include "convert/quantise/encode.h"

enum { RQ_COVARIANCE_STRIP = 128 };

typedef struct {
    int cols;
    float rows;      /* how many the sums rest on */
    float *products; /* [cols][RQ_FEEDBACK_SPAN] sums of x[i] x[j], for j up to i in i's span */
    float *costs;    /* [cols] */
} rq_covariance;

/* It starts as zeros. Free it even after a failure. */
rq_status rq_covariance_open(rq_covariance *out, int cols, rq_error *err);
void rq_covariance_free(rq_covariance *covariance);

/* Adds x[rows][cols], with rows `step` apart, to the sums of RQ_COVARIANCE_STRIP values of i from
 * `first`. Strips are independent. The caller counts the rows. */
void rq_covariance_add_strip(rq_covariance *covariance, int first, const float *x, size_t step,
                             int rows);
/* Moves an expert's covariance toward its layer's, the further the fewer rows it has. */
void rq_covariance_borrow(rq_covariance *covariance, const rq_covariance *layer);

/* Turns the sums into guidance, which borrows their memory.
 *
 * `drift`, of their shape, may be NULL. It holds the sums of (y[i] - x[i]) x[j], where y is the
 * input that the matrix was trained for, and becomes the correction. It needs `scratch`, of one
 * span squared. */
rq_guidance rq_covariance_guide(rq_covariance *covariance, float *drift, float *scratch);

#endif
