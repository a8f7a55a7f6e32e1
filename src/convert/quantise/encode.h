/* Turning values into a stored type. */
#ifndef RQ_CONVERT_QUANTISE_ENCODE_H
#define RQ_CONVERT_QUANTISE_ENCODE_H

#include "format/tensor.h"

/* Error feedback works within spans of this many columns. */
enum { RQ_FEEDBACK_SPAN = 1024 };

/* What is known of a matrix's inputs. Any may be NULL. */
typedef struct {
    const float *weights; /* [cols] what a squared error in each column costs; all above 0 */
    /* [cols][RQ_FEEDBACK_SPAN] for each column, how much of its rounding error to take from each
     * later column of its span, so that the errors cancel in the product. */
    const float *feedback;
    /* The same shape: within each span, a row x is first replaced by x + x correction. That makes
     * up for what rounding the matrices before this one did to its inputs. */
    const float *correction;
} rq_guidance;

bool rq_can_encode(rq_type type);
/* Whether the type's encoder searches, and so gains from guidance. */
bool rq_takes_guidance(rq_type type);
/* The largest magnitude that the type's encoder takes. */
float rq_encodable_limit(rq_type type);

/* Encodes values[rows][cols], and may overwrite them. A correction needs room for rows *
 * RQ_FEEDBACK_SPAN more after them. */
void rq_encode_rows(uint8_t *out, rq_type type, float *values, int rows, int cols,
                    rq_guidance guidance);

#endif
