/* Works through some of a layer's experts as they arrive from disk, a *wave* at a time, while the
 * next are being read. The cache may be far smaller than they are. */
#ifndef RQ_BACKEND_OFFLOAD_WAVES_H
#define RQ_BACKEND_OFFLOAD_WAVES_H

#include "backend/offload/expert_cache.h"

typedef struct {
    rq_expert_cache *cache;
    int layer;
    bool wanted_again; /* as in rq_expert_cache_release() */
    int count;
    int32_t ids[RQ_MAX_EXPERTS];

    /* The wave in hand is ids[first] up to ids[end]. Those up to ids[requested] are held too. */
    int first, end, requested;
    rq_cached_expert *held[RQ_MAX_EXPERTS];
} rq_waves;

/* For waves whose first five members are set, and the rest zero. Starts as many reads as there is
 * room for, and reorders the ids so that cached ones come first. */
void rq_waves_begin(rq_waves *waves);
/* Ends the wave in hand, and makes the next of those that have arrived. If `patient`, it waits for
 * at least one, unless none is left. Sets experts[id] for each of them. */
rq_status rq_waves_next(rq_waves *waves, rq_expert *experts, bool patient, rq_error *err);
/* Needed after a failure too. */
void rq_waves_end(rq_waves *waves);

#endif
