/* A cache of valid random rows, to time or check a long context without computing one. */
#ifndef RQ_MEASURE_RANDOM_CACHE_H
#define RQ_MEASURE_RANDOM_CACHE_H

#include "backend/backend.h"

typedef struct {
    int sequences;   /* sequence s has tail s */
    int pages;       /* how many to fill for each sequence */
    int page_stride; /* sequence s has the pages from s * page_stride */
    bool exact;      /* how rows are stored; their values are the same either way */
    /* Rows all differ, and are as large as computed ones, so it matters which are attended to. */
    bool lifelike;
} rq_random_cache;

rq_status rq_random_cache_fill(rq_backend *be, const rq_network *network,
                               const rq_random_cache *shape, rq_error *err);

#endif
