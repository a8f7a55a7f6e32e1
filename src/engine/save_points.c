#include "engine/save_points.h"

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
static void add_stop(rq_job *job, rq_stop kind, int position, int before, int least_gain)
{
    for (int i = 0; i < RQ_STOP_COUNT; i++)
        if (job->stops[i] <= position)
            before = RQ_MAX(before, job->stops[i]);
    if (position - before >= least_gain && position < job->count - RQ_SPARE_SLOTS)
        job->stops[kind] = position;
}

void rq_save_points_plan(rq_job *job, rq_match match)
{
    const int count = job->count;
    memset(job->stops, 0, sizeof job->stops);
    job->last_stop = match.length;
    if (match.snapshot && rq_prefix_end(match.snapshot) == match.length)
        job->last_stop -= match.snapshot->since_stop;
    if (job->usage.generated_tokens)
        return;
    add_stop(job, RQ_STOP_PREAMBLE, (int)RQ_MIN(job->request.preamble, (size_t)count),
             job->last_stop, LEAST_GAIN);
    add_stop(job, RQ_STOP_FORK, match.common, match.length, RQ_MAX(LEAST_GAIN, count / FORK_SHARE));
    add_stop(job, RQ_STOP_NEAR_END, count - NEAR_END, job->last_stop,
             RQ_MAX(NEAR_END_GAIN, count / NEAR_END_SHARE));
}

bool rq_save_points_share(rq_job *reader, const rq_job *waiting, rq_match match)
{
    if (reader->usage.generated_tokens || reader->sequence.salt != waiting->sequence.salt)
        return false;
    const int limit = RQ_MIN(reader->count, rq_job_reusable(waiting));
    const int common = rq_common_length(reader->tokens, waiting->tokens, limit);
    if (common >= reader->count - RQ_SPARE_SLOTS) { /* the state at its end will serve */
        const bool equal = waiting->count == reader->count && common == reader->count - 1;
        return common - match.length >= (equal ? 1 : LEAST_GAIN);
    }
    if (common <= reader->sequence.length || common - match.length < LEAST_GAIN)
        return false;
    const int planned = reader->stops[RQ_STOP_SIBLING];
    if (planned <= reader->sequence.length || common < planned)
        add_stop(reader, RQ_STOP_SIBLING, common, reader->sequence.saved, LEAST_GAIN);
    return true;
}

int rq_save_points_rows(const rq_job *job)
{
    int end = job->count - 1;
    for (int i = 0; i < RQ_STOP_COUNT; i++)
        if (job->stops[i] > job->sequence.length)
            end = RQ_MIN(end, job->stops[i]);
    return end - job->sequence.length;
}

void rq_save_points_save(rq_job *job, rq_prefix_cache *cache)
{
    const int length = job->sequence.length;
    const int prompt = job->usage.prompt_tokens;
    bool stopped = length == prompt;
    for (int i = 0; i < RQ_STOP_COUNT; i++)
        stopped |= length == job->stops[i];
    if (stopped)
        job->last_stop = length;
    else if (length - job->sequence.saved < INTERVAL || length == prompt - 1)
        return;
    const rq_save_point point = {
        .widely_shared = length == job->stops[RQ_STOP_PREAMBLE],
        .ends_prompt = length == prompt,
        .since_stop = length < prompt ? length - job->last_stop : 0,
    };
    rq_sequence_save(&job->sequence, cache, job->tokens, point);
}
