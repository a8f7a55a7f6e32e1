/* A back end beside its plain C twin, on the same network and the same inputs. */
#ifndef RQ_TESTS_TWINS_H
#define RQ_TESTS_TWINS_H

#include "support/testing.h"

#include "backend/backend.h"

typedef struct {
    const rq_device *device; /* of the tested one */
    const rq_network *network;
    rq_backend_options options;
    rq_backend *twin, *tested;
    const rq_batch *batch;
    double tolerance; /* of a row's relative L2 error */
    int faults;       /* comparisons that failed; each is printed, and the rest still run */
    double worst;     /* the largest error seen so far */
} twins;

/* Every byte of both caches starts as a NaN. */
void twins_open(twins *out, const rq_device *device, const rq_network *network,
                rq_backend_options options);
void twins_close(twins *t);

/* Gives both the same random state: every tail, and `pages` pages for each. */
void twins_fill_cache(twins *t, int pages);

/* Counts a fault unless both have the same activation, within the tolerance, and then gives both
 * the very same values. */
void twins_compare(twins *t, int layer, rq_activation which);
/* Sets an activation on both sides. */
void twins_put(twins *t, int layer, rq_activation which, const float *values);

/* The same for what is not a float: the rows that the batch left in the cache; the selection, where
 * with `near_ties` a row may differ in one place, or in its last sixty-fourth; the picks. */
bool twins_compare_cache(twins *t, int layer); /* true if not one value was rounded otherwise */
void twins_compare_selection(twins *t, const rq_select_args *args, bool near_ties);
void twins_compare_picks(twins *t, int layer);
void twins_compare_logits(twins *t, int count);

#endif
