#include "engine/stops.h"

#include <string.h>

enum {
    LEAST_GAIN = 128,
    FORK_SHARE = 64, /* a stop at a fork must also spare one part in this many of the prompt */
    NEAR_END = 128,  /* tokens before it */
    NEAR_END_GAIN = 1024,
    NEAR_END_SHARE = 16,
    INTERVAL = 2048, /* between saves, where batches are shorter than that */
};

/* The state saved at the prompt's end reaches back over its last few tokens by itself. */
static void add_stop(rq_job *job, rq_stop kind, int position, int least_gain)
{
    int before = job->sequence.saved;
    for (int i = 0; i < RQ_STOP_COUNT; i++)
        if (job->stops[i] <= position)
            before = RQ_MAX(before, job->stops[i]);
    if (position - before >= least_gain && position < job->count - RQ_SPARE_SLOTS)
        job->stops[kind] = position;
}

void rq_stops_plan(rq_job *job, rq_match match)
{
    const int count = job->count;
    memset(job->stops, 0, sizeof job->stops);
    if (job->usage.generated_tokens)
        return;
    add_stop(job, RQ_STOP_PREAMBLE, (int)RQ_MIN(job->request.preamble, (size_t)count), LEAST_GAIN);
    add_stop(job, RQ_STOP_FORK, match.common, RQ_MAX(LEAST_GAIN, count / FORK_SHARE));
    add_stop(job, RQ_STOP_NEAR_END, count - NEAR_END,
             RQ_MAX(NEAR_END_GAIN, count / NEAR_END_SHARE));
}

bool rq_stops_share(rq_job *reader, const rq_job *waiting, rq_match match)
{
    if (reader->sequence.salt != waiting->sequence.salt)
        return false;
    const int limit = RQ_MIN(reader->count, rq_job_reusable(waiting));
    const int common = rq_common_length(reader->tokens, waiting->tokens, limit);
    if (common <= reader->sequence.length || common - match.length < LEAST_GAIN)
        return false;
    const int planned = reader->stops[RQ_STOP_SIBLING];
    if (planned <= reader->sequence.length || common < planned)
        add_stop(reader, RQ_STOP_SIBLING, common, LEAST_GAIN);
    return true;
}

int rq_stops_rows(const rq_job *job)
{
    int end = job->count;
    for (int i = 0; i < RQ_STOP_COUNT; i++)
        if (job->stops[i] > job->sequence.length)
            end = RQ_MIN(end, job->stops[i]);
    return end - job->sequence.length;
}

void rq_stops_save(rq_job *job, rq_prefix_cache *cache)
{
    const int length = job->sequence.length;
    bool due = length == job->usage.prompt_tokens || length - job->sequence.saved >= INTERVAL;
    for (int i = 0; i < RQ_STOP_COUNT; i++)
        due |= length == job->stops[i];
    if (due)
        rq_sequence_save(&job->sequence, cache, job->tokens,
                         length == job->stops[RQ_STOP_PREAMBLE]);
}
