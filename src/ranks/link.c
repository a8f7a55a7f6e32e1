#include "ranks/link.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"

enum {
    REPLAY_SUMS = -1, /* no pass of a model has a negative key */
    PREFILL_ROWS = 512,
};

void rq_link_count_exchange(rq_link *link, bool prefill, size_t bytes_sent)
{
    rq_sum_counts *counts = &link->counts[prefill];
    counts->passes += link->uncounted_rows > 0;
    counts->tokens += link->uncounted_rows;
    counts->exchanges++;
    counts->bytes_sent += bytes_sent;
    link->uncounted_rows = 0;
}

typedef struct {
    int rows, sums, tries;
} timing;

/* Steps that do nothing but sum. The best counts, since the first waits for the other ranks to come
 * and connects them, and the second may be recorded. */
static rq_status time_steps(double *out, rq_backend *be, timing t, rq_error *err)
{
    static const int32_t ZEROS[PREFILL_ROWS];
    const rq_span span = {.rows = t.rows, .pages = ZEROS, .earlier = ZEROS};
    const rq_batch batch = {ZEROS, t.rows, &span, 1};
    *out = INFINITY;
    for (int i = 0; i < t.tries; i++) {
        const bool on_record = be->ops->begin(be, &batch, i ? REPLAY_SUMS : 0);
        const double start = rq_seconds();
        for (int sum = 0; !on_record && sum < t.sums; sum++)
            be->ops->sum(be);
        be->ops->end(be);
        RQ_TRY(be->ops->finish(be, err));
        *out = fmin(*out, (rq_seconds() - start) / (t.sums * t.rows));
    }
    return RQ_OK;
}

rq_status rq_link_time(rq_sum_times *out, rq_link *link, rq_backend *be,
                       const rq_backend_options *options, rq_error *err)
{
    const int rows = RQ_MIN(PREFILL_ROWS, RQ_MIN(options->max_rows, options->context));
    RQ_TRY(time_steps(&out->decode, be, (timing){1, .sums = 8, .tries = 3}, err));
    RQ_TRY(time_steps(&out->prefill, be, (timing){rows, .sums = 2, .tries = 2}, err));
    memset(link->counts, 0, sizeof link->counts);
    return RQ_OK;
}
