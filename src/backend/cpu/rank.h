/* Finding the largest values of a list without sorting it. */
#ifndef RQ_BACKEND_CPU_RANK_H
#define RQ_BACKEND_CPU_RANK_H

#include "base/common.h"

/* The largest t such that the values not below t have `wanted` of the weight, or else the least
 * value. With NULL `weights` each counts one, and t is the wanted-th largest. There is no NaN. */
float rq_threshold(const float *values, const float *weights, int count, double wanted);

/* The indices of the `wanted` largest values, ascending; a tie goes to the lower index. A NaN
 * becomes minus infinity. */
void rq_top_indices(int32_t *out, float *values, int count, int wanted);

#endif
