/* Random weights, made directly in their stored form. */
#ifndef RQ_CONVERT_RANDOM_H
#define RQ_CONVERT_RANDOM_H

#include "format/tensor.h"

/* `tensor` states a type other than the integers, a size and `float_scales`. Fills `storage`, of
 * rq_tensor_bytes(tensor), with finite values of mean about 0 and about that deviation, using every
 * field of the type's blocks, and points the tensor at it. */
void rq_random_fill(rq_tensor *tensor, void *storage, float deviation, uint64_t seed);

#endif
