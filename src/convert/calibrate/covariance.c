#include "convert/calibrate/covariance.h"

#include <stdlib.h>
#include <string.h>

#include "convert/quantise/linear.h"

enum { SPAN = RQ_FEEDBACK_SPAN };

/* A variance is half believed once it rests on this many rows, and a correlation once there are
 * this many for each column of a span. */
#define ROWS_FOR_VARIANCE 16.0F
#define ROWS_FOR_CORRELATION 2.0F
/* Never wholly: other text differs, and strong feedback pushes values out of a coarse code's range.
 */
#define MOST_BELIEF 0.9F
#define DAMPING 0.01F /* of the mean variance */

rq_status rq_covariance_open(rq_covariance *out, int cols, rq_error *err)
{
    *out =
        (rq_covariance){.cols = cols, .products = calloc((size_t)cols * (SPAN + 1), sizeof(float))};
    if (!out->products)
        return rq_fail_memory(err);
    out->costs = out->products + (size_t)cols * SPAN;
    return RQ_OK;
}

void rq_covariance_free(rq_covariance *covariance)
{
    free(covariance->products);
    *covariance = (rq_covariance){0};
}

void rq_covariance_add_strip(rq_covariance *covariance, int first, const float *x, size_t step,
                             int rows)
{
    const int within = first % SPAN;
    rq_add_product(covariance->products + (size_t)first * SPAN, SPAN,
                   (rq_strided){x + first, 1, step}, (rq_strided){x + first - within, step, 1},
                   RQ_COVARIANCE_STRIP, within + RQ_COVARIANCE_STRIP, rows);
}

static float mean_variance(const rq_covariance *covariance)
{
    double total = 0;
    for (size_t i = 0; i < (size_t)covariance->cols; i++)
        total += covariance->products[i * SPAN + i % SPAN];
    return (float)(total / covariance->cols);
}

static float inverse_or_zero(float value)
{
    return value > 1e-30F ? 1 / value : 0;
}

void rq_covariance_borrow(rq_covariance *covariance, const rq_covariance *layer)
{
    const float worth = RQ_MIN(covariance->cols, SPAN); /* the layer's, in the expert's rows */
    const float own = covariance->rows * inverse_or_zero(mean_variance(covariance));
    const float borrowed = worth * inverse_or_zero(mean_variance(layer));
    for (size_t i = 0; i < (size_t)covariance->cols * SPAN; i++)
        covariance->products[i] = own * covariance->products[i] + borrowed * layer->products[i];
    covariance->rows = layer->rows;
}

/* With few rows, chance correlations would be exploited as if they were real, and the matrix would
 * be singular. So they shrink toward none, and the variances toward their mean. */
static void shrink(float *block, int size, float rows, float scale, float belief)
{
    const float variance_belief = scale > 0 ? rows / (rows + ROWS_FOR_VARIANCE) : 0;
    for (size_t i = 0; i < (size_t)size; i++) {
        float *row = block + i * SPAN;
        for (size_t j = 0; j < i; j++)
            row[j] *= scale * belief * variance_belief;
        row[i] = row[i] * scale * variance_belief + (1 - variance_belief) + DAMPING;
    }
}

/* drift = scale drift inverse(H), where the inverse is V' inverse(D) V. */
static void solve(float *drift, float *scratch, const float *factor, const float *diagonal,
                  int size, float scale)
{
    memset(scratch, 0, (size_t)size * SPAN * sizeof *scratch);
    rq_add_product(scratch, SPAN, (rq_strided){drift, SPAN, 1}, (rq_strided){factor, 1, SPAN}, size,
                   size, size);
    for (size_t i = 0; i < (size_t)size; i++)
        for (int j = 0; j < size; j++)
            scratch[i * SPAN + j] *= scale / diagonal[j];
    memset(drift, 0, (size_t)size * SPAN * sizeof *drift);
    rq_add_product(drift, SPAN, (rq_strided){scratch, SPAN, 1}, (rq_strided){factor, SPAN, 1}, size,
                   size, size);
}

rq_guidance rq_covariance_guide(rq_covariance *covariance, float *drift, float *scratch)
{
    const float scale = inverse_or_zero(mean_variance(covariance));
    for (int first = 0; first < covariance->cols; first += SPAN) {
        const int size = RQ_MIN(SPAN, covariance->cols - first);
        const float belief =
            MOST_BELIEF * covariance->rows / (covariance->rows + ROWS_FOR_CORRELATION * size);
        float *block = covariance->products + (size_t)first * SPAN;
        float row[SPAN];
        shrink(block, size, covariance->rows, scale, belief);
        rq_factor_inverse(block, SPAN, size, covariance->costs + first, row);
        if (drift)
            solve(drift + (size_t)first * SPAN, scratch, block, covariance->costs + first, size,
                  scale * belief * belief);
    }
    return (rq_guidance){covariance->costs, covariance->products, drift};
}
