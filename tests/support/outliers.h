/* Real models have activation channels far larger than the rest, and the demo model has none. */
#ifndef RQ_TESTS_OUTLIERS_H
#define RQ_TESTS_OUTLIERS_H

#include "backend/network.h"

typedef struct {
    rq_network network;
    void **owned;
    int owned_count;
} outlier_network;

/* The same function as `source`, but one channel of each sublayer's norm is 16 times as large, and
 * the columns that read it are 16 times as small. The changed FP8 and FP4 matrices become
 * `type`: RQ_BF16, which is exact, or RQ_Q8_0, which meets the kernels that take integer inputs.
 * It lasts as long as the program. */
outlier_network outliers_add(const rq_network *source, rq_type type);

#endif
