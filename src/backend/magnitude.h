/* How large a tensor's values are, so that a back end that computes in F16 can scale them into its
 * narrow range. Scaling by a power of two changes no digit. */
#ifndef RQ_BACKEND_MAGNITUDE_H
#define RQ_BACKEND_MAGNITUDE_H

#include "backend/network.h"

/* The root mean square of a few evenly spaced rows of the weight in that role, over all the routed
 * experts if it is theirs. It is 1 if they are absent, zero or not finite. */
float rq_magnitude(const rq_network *network, int layer, rq_weight_role role);

/* The power of two by which to divide values of that magnitude, to bring them near `target`. */
int rq_scale_exponent(float magnitude, float target);

#endif
