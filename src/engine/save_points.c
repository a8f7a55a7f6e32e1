#include "engine/save_points.h"

#include <string.h>

enum {
    LEAST_GAIN = 128,
    FORK_SHARE = 64, /* a stop at a fork must also spare one part in this many of the prompt */
    NEAR_END = 128,  /* tokens before it */
    NEAR_END_GAIN = 1024,
    NEAR_END_SHARE = 16,
    INTERVAL = 2048, /* between saves, where batches are shorter than that */
    /* Where the model skips, a long prompt stops after each so many batches, or reaches if those
     * are longer; but not within one part in CLEARANCE_SHARE of that of another stop. */
    SPACING = 8,
    CLEARANCE_SHARE = 4,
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

static uint64_t digest_of(const rq_job *job, int length)
{
    uint64_t digest = job->sequence.salt;
    for (int i = 0; i < length; i++)
        digest = rq_mix64(digest) ^ (uint32_t)job->tokens[i];
    return digest;
}

/* Skipping spares about half the work, so in the same time a retry reads at least half as much. */
void rq_save_points_note_end(rq_save_rules *rules, const rq_job *job)
{
    const rq_sequence *sequence = &job->sequence;
    if (rq_sequence_is_sound(sequence))
        return;
    const int read = sequence->length - RQ_MIN(job->usage.cached_tokens, sequence->saved);
    const int position = RQ_MIN(sequence->saved + read / 2, job->count);
    const unsigned slot = rules->loss_count++ % RQ_REMEMBERED_LOSSES;
    rules->losses[slot].position = position;
    rules->losses[slot].digest = digest_of(job, position);
}

/* The nearest past `start`, or 0. */
static int retry_position(const rq_job *job, const rq_save_rules *rules, int start)
{
    int nearest = job->count;
    for (int i = 0; i < RQ_REMEMBERED_LOSSES; i++) {
        const int position = rules->losses[i].position;
        if (position >= start + LEAST_GAIN && position < nearest &&
            digest_of(job, position) == rules->losses[i].digest)
            nearest = position;
    }
    return nearest < job->count ? nearest : 0;
}

void rq_save_points_plan(rq_job *job, const rq_save_rules *rules, rq_match match)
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
    add_stop(job, RQ_STOP_RETRY, retry_position(job, rules, match.length), match.length,
             LEAST_GAIN);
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
    if (common <= reader->sequence.length || common < reader->sequence.sound_from ||
        common - match.length < LEAST_GAIN)
        return false;
    const int planned = reader->stops[RQ_STOP_SIBLING];
    if (planned <= reader->sequence.length || common < planned)
        add_stop(reader, RQ_STOP_SIBLING, common, reader->sequence.saved, LEAST_GAIN);
    return true;
}

/* A spaced stop is a multiple of the spacing, so a job that resumes there finds the same others. */
static int next_end(const rq_job *job, rq_chunking chunking)
{
    int end = job->count;
    for (int i = 0; i < RQ_STOP_COUNT; i++)
        if (job->stops[i] > job->sequence.length)
            end = RQ_MIN(end, job->stops[i]);
    if (!chunking.reach)
        return end;
    const int spacing =
        RQ_MAX(SPACING * RQ_MAX(chunking.max_rows, chunking.reach), CLEARANCE_SHARE * INTERVAL);
    const int clearance = spacing / CLEARANCE_SHARE;
    const int spaced =
        RQ_ROUND_UP(RQ_MAX(job->sequence.length + 1, job->last_stop + clearance), spacing);
    return spaced + clearance <= end ? spaced : end;
}

rq_chunk rq_save_points_chunk(const rq_job *job, const rq_save_rules *rules, int budget)
{
    const int length = job->sequence.length;
    rq_chunking chunking = rules->chunking;
    if (rq_job_is_scoring(job)) /* every position is an end */
        chunking.reach = 0;
    const int left = next_end(job, chunking) - length;
    if (chunking.reach) /* a saved state also serves the few positions before its own */
        chunking.reach += RQ_SPARE_SLOTS;
    chunking.max_rows = budget;
    const rq_chunk chunk = rq_next_chunk(chunking, left);
    return (rq_chunk){RQ_MIN(chunk.rows, job->count - 1 - length), chunk.skips};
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
