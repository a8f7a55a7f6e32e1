#include "backend/offload/waves.h"

static void request_more(rq_waves *w, rq_hold_when when)
{
    for (; w->requested < w->count; w->requested++, when = RQ_HOLD_IF_ROOM) {
        w->held[w->requested] =
            rq_expert_cache_hold(w->cache, w->layer, w->ids[w->requested], when);
        if (!w->held[w->requested])
            return;
    }
}

/* All that are cached are held before any read takes room, which might be theirs. */
void rq_waves_begin(rq_waves *waves)
{
    rq_waves *w = waves;
    for (int i = 0; i < w->count; i++) {
        const int32_t id = w->ids[i];
        w->held[w->requested] = rq_expert_cache_hold(w->cache, w->layer, id, RQ_HOLD_IF_THERE);
        if (w->held[w->requested]) {
            w->ids[i] = w->ids[w->requested];
            w->ids[w->requested++] = id;
        }
    }
    rq_expert_cache_pass(w->cache, w->layer);
    request_more(w, RQ_HOLD_IF_ROOM);
}

static void release_until(rq_waves *w, int end)
{
    for (; w->first < end; w->first++)
        rq_expert_cache_release(w->cache, w->held[w->first], w->wanted_again);
}

rq_status rq_waves_next(rq_waves *waves, rq_expert *experts, bool patient, rq_error *err)
{
    rq_waves *w = waves;
    release_until(w, w->end);
    request_more(w, patient && w->first == w->requested ? RQ_HOLD_ALWAYS : RQ_HOLD_IF_ROOM);
    /* While some wait for room, half of those held are left for the next wave. Otherwise no read
     * could begin until the whole of this one was done. */
    const int most =
        w->requested < w->count ? w->first + RQ_CEIL_DIV(w->requested - w->first, 2) : w->count;
    for (; w->end < most; w->end++) {
        const rq_cached_expert *held = w->held[w->end];
        if (!(patient && w->end == w->first) && !rq_expert_cache_is_ready(w->cache, held))
            break;
        RQ_TRY(rq_expert_cache_wait(&experts[w->ids[w->end]], w->cache, held, err));
    }
    return RQ_OK;
}

void rq_waves_end(rq_waves *waves)
{
    release_until(waves, waves->requested);
}
