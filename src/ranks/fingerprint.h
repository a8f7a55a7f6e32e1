/* Tells whether two ranks have opened the same model, without reading all of it. */
#ifndef RQ_RANKS_FINGERPRINT_H
#define RQ_RANKS_FINGERPRINT_H

#include "backend/network.h"

/* Of the settings, every tensor's type and size, and samples of the weights: so it tells releases
 * and quantisations apart, but not a file from a copy with a few damaged bytes. */
uint64_t rq_network_fingerprint(const rq_network *network);

#endif
