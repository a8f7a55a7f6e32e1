#include "engine/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "engine/draft/speculator.h"
#include "engine/fairness.h"
#include "engine/save_points.h"
#include "model/forward.h"

/* While jobs decode, a prefill batch is sized to pause them for this long, and they then have the
 * device for a share of the time that it took. */
static const double PAUSE_SECONDS = 0.15, DECODE_SHARE = 0.25;
enum { LEAST_PAUSE_ROWS = 32, FIRST_PAUSE_ROWS = 128 };

/* Up to this many prompt tokens cost less as extra rows of decode steps than as a batch. */
enum { SHORT_PROMPTS = 4 * RQ_DECODE_SPAN };

typedef TAILQ_HEAD(, rq_job) job_queue;

struct rq_scheduler {
    rq_scheduler_options options;
    rq_prefix_cache *cache;
    rq_error *failure; /* the first of the back end or the model's files: it ends every job */
    rq_step step;
    rq_speculator speculator;
    rq_save_rules save_rules;

    job_queue waiting, ended;
    rq_job *running[RQ_DECODE_ROWS]; /* oldest first */
    int running_count;
    rq_job *restoring;  /* one of them, whose pages are still coming back; or NULL */
    bool admission_due; /* something has changed for the waiting jobs */

    uint64_t arrivals;
    int pause_rows;
    double decode_credit; /* the seconds owed to decoding before the next prefill batch */
    int decode_rows;      /* of the last decode step, without any prompt's */
    rq_statistics totals;
};

static double now(const rq_scheduler *s)
{
    return s->options.clock.seconds(s->options.clock.user);
}

rq_status rq_scheduler_open(rq_scheduler **out, const rq_scheduler_options *options, rq_error *err)
{
    rq_scheduler *s = *out = calloc(1, sizeof *s);
    if (!s)
        return rq_fail_memory(err);
    s->options = *options;
    s->pause_rows = FIRST_PAUSE_ROWS;
    s->save_rules.chunking =
        (rq_chunking){rq_reach(options->network), options->max_rows, options->least_rows};
    TAILQ_INIT(&s->waiting);
    TAILQ_INIT(&s->ended);
    rq_status status = rq_step_init(&s->step, options->be, options->network, options->model,
                                    options->max_rows, options->clock, err);
    rq_speculator_init(&s->speculator, &s->step, options->draft, options->draft_tokens);
    if (status == RQ_OK)
        status = rq_prefix_cache_open(&s->cache, options->be, &options->cache, err);
    if (status == RQ_OK) {
        s->failure = rq_prefix_cache_failure(s->cache);
        return RQ_OK;
    }
    rq_scheduler_close(s);
    *out = NULL;
    return status;
}

void rq_scheduler_close(rq_scheduler *scheduler)
{
    if (!scheduler)
        return;
    if (scheduler->cache && scheduler->options.model)
        rq_model_check_files(scheduler->options.model, scheduler->failure);
    rq_prefix_cache_close(scheduler->cache);
    rq_step_free(&scheduler->step);
    free(scheduler);
}

void rq_scheduler_add(rq_scheduler *scheduler, rq_job *job)
{
    job->arrival = scheduler->arrivals++;
    TAILQ_INSERT_TAIL(&scheduler->waiting, job, in_queue);
    scheduler->totals.waiting++;
    scheduler->admission_due = true;
}

static void leave_queue(rq_scheduler *s, rq_job *job)
{
    TAILQ_REMOVE(&s->waiting, job, in_queue);
    s->totals.waiting--;
    s->admission_due = true;
}

/* Takes a job, whose sequence has ended, out of those that run. */
static void stop_running(rq_scheduler *s, int index)
{
    if (s->restoring == s->running[index])
        s->restoring = NULL;
    s->running_count--;
    memmove(s->running + index, s->running + index + 1,
            (s->running_count - index) * sizeof(rq_job *));
    s->admission_due = true;
}

/* The youngest job, whose sequence has ended, goes back to the head of the queue. */
static void requeue_youngest(rq_scheduler *s)
{
    TAILQ_INSERT_HEAD(&s->waiting, s->running[s->running_count - 1], in_queue);
    s->totals.waiting++;
    stop_running(s, s->running_count - 1);
}

static bool should_end(const rq_scheduler *s, rq_job *job)
{
    if (!job->finish && s->failure->status != RQ_OK) {
        job->finish = RQ_FINISH_ERROR;
        job->error = *s->failure;
    }
    if (!job->finish && atomic_load(&job->cancelled))
        job->finish = RQ_FINISH_CANCELLED;
    return job->finish != RQ_FINISH_NONE;
}

static void add_usage(rq_statistics *totals, const rq_usage *usage)
{
    totals->prompt_tokens += usage->read_tokens;
    totals->cached_tokens += usage->cached_tokens;
    totals->generated_tokens += usage->generated_tokens;
    totals->drafted_tokens += usage->drafted_tokens;
    totals->accepted_tokens += usage->accepted_tokens;
    totals->draft_rounds += usage->draft_rounds;
}

/* What a job has computed stays in the cache if it is sound, so a client that gave up and asks
 * again carries on. */
static void retire_ended(rq_scheduler *s)
{
    for (int i = s->running_count - 1; i >= 0; i--) {
        rq_job *job = s->running[i];
        if (!should_end(s, job))
            continue;
        rq_save_points_note_end(&s->save_rules, job);
        rq_sequence_end(&job->sequence, s->cache,
                        job->finish == RQ_FINISH_ERROR ? NULL : job->tokens);
        stop_running(s, i);
        TAILQ_INSERT_TAIL(&s->ended, job, in_queue);
        add_usage(&s->totals, &job->usage);
    }
    for (rq_job *job = TAILQ_FIRST(&s->waiting), *next; job; job = next) {
        next = TAILQ_NEXT(job, in_queue);
        if (!should_end(s, job))
            continue;
        leave_queue(s, job);
        TAILQ_INSERT_TAIL(&s->ended, job, in_queue);
        add_usage(&s->totals, &job->usage);
    }
}

void rq_scheduler_conclude(rq_scheduler *scheduler)
{
    for (rq_job *job; (job = TAILQ_FIRST(&scheduler->ended));) {
        TAILQ_REMOVE(&scheduler->ended, job, in_queue);
        rq_job_conclude(job, now(scheduler));
    }
}

/* A job reads while it has more than its last token to compute; then it decodes. */
static bool reads(const rq_scheduler *s, const rq_job *job)
{
    return job != s->restoring && !job->finish && job->count - job->sequence.length > 1;
}

static bool decodes(const rq_scheduler *s, const rq_job *job)
{
    return job != s->restoring && !job->finish && job->count - job->sequence.length == 1;
}

/* Goes on with the youngest job's return from RAM or disk. */
static void restore(rq_scheduler *s)
{
    rq_job *job = s->restoring;
    if (job->sequence.restoring && !rq_sequence_restore(&job->sequence, s->cache)) {
        requeue_youngest(s);
    } else if (!job->sequence.restoring) {
        s->restoring = NULL;
        rq_job_progress(job, now(s));
    }
}

typedef enum { STARTED, HELD_BACK, NO_ROOM } admission;

static admission try_to_start(rq_scheduler *s, rq_job *job)
{
    rq_match match;
    do {
        match = rq_prefix_cache_find(s->cache, job->sequence.salt, job->tokens, job->count,
                                     rq_job_reusable(job));
        for (int i = 0; i < s->running_count; i++)
            if (!s->running[i]->finish && rq_save_points_share(s->running[i], job, match))
                return HELD_BACK;
        /* A page to spare for each of the others keeps it from being set aside at once. */
        if (!rq_prefix_cache_has_room(s->cache, match, job->count, s->running_count))
            return NO_ROOM;
    } while (!rq_sequence_begin(&job->sequence, s->cache, match, job->count));

    leave_queue(s, job);
    if (!job->started)
        job->usage.matched_tokens = match.common;
    rq_save_points_plan(job, &s->save_rules, match);
    job->announced = match.length;
    s->restoring = s->running[s->running_count++] = job;
    restore(s);
    return STARTED;
}

/* A job that waits for pages lets much shorter ones pass, until all that came before it have ended.
 */
static bool lets_pass(const rq_scheduler *s, const rq_job *blocked, const rq_job *job)
{
    bool waits_anyway = false;
    for (int i = 0; i < s->running_count; i++)
        waits_anyway |= s->running[i]->arrival < blocked->arrival;
    return waits_anyway && !blocked->started && job->count < blocked->count / 2;
}

/* In order of arrival. A job that is held back keeps its sequence, and lets later ones pass. */
static void admit(rq_scheduler *s)
{
    if (s->restoring)
        restore(s);
    if (!s->admission_due)
        return;
    int held = 0;
    const rq_job *blocked = NULL;
    for (rq_job *job = TAILQ_FIRST(&s->waiting), *next; job; job = next) {
        if (s->restoring)
            return;
        if (s->running_count + held >= s->options.sequences)
            break;
        next = TAILQ_NEXT(job, in_queue);
        if (blocked && !lets_pass(s, blocked, job))
            continue;
        const int running = s->running_count;
        const admission result = try_to_start(s, job);
        if (result == NO_ROOM && !blocked)
            blocked = job;
        if (result == STARTED && s->running_count == running)
            return; /* a file had failed, and it is back in the queue */
        held += result == HELD_BACK;
    }
    s->admission_due = false;
}

/* A result that is not finite may be due to one prompt, so it ends only the jobs of its batch. */
static void fail(rq_scheduler *s, rq_job *job, const rq_error *err)
{
    job->finish = RQ_FINISH_ERROR;
    job->error = *err;
    if (s->options.model) /* a changed file would be the real cause */
        rq_model_check_files(s->options.model, &job->error);
    if (job->error.status != RQ_ERR_FORMAT)
        *s->failure = job->error;
}

/* Runs the step that has been built, and returns the seconds that it took. */
static double run_step(rq_scheduler *s)
{
    const double start = now(s);
    rq_error err;
    if (rq_step_run(&s->step, &err) != RQ_OK) {
        for (int i = 0; i < s->step.batch.span_count; i++)
            fail(s, s->step.entries[i].job, &err);
        return 0;
    }
    const double seconds = now(s) - start;
    for (int i = 0; i < s->step.batch.span_count; i++)
        if (!s->step.entries[i].job->finish)
            rq_save_points_save(s->step.entries[i].job, s->cache);
    return seconds;
}

/* Tells the back end of the step's tokens, and then of about a batch more. */
static void announce(rq_scheduler *s)
{
    const rq_batch *batch = &s->step.batch;
    for (int ahead = 0; ahead <= 1; ahead++)
        for (int i = 0; i < batch->span_count; i++) {
            rq_job *job = s->step.entries[i].job;
            const rq_span *span = &batch->spans[i];
            const int end = RQ_MIN(span->position + span->rows +
                                       ahead * s->options.max_rows / batch->span_count,
                                   job->count);
            rq_announce(s->options.be, job->tokens + job->announced, job->announced,
                        end - job->announced);
            job->announced = RQ_MAX(job->announced, end);
        }
}

/* The batch skips if all its spans may. One that may not is short or near its end, so the others
 * get few rows beside it. */
static void prefill(rq_scheduler *s, int budget)
{
    rq_job *jobs[RQ_DECODE_ROWS];
    rq_share shares[RQ_DECODE_ROWS];
    bool may_skip[RQ_DECODE_ROWS];
    int count = 0;
    for (int i = 0; i < s->running_count; i++) {
        rq_job *job = s->running[i];
        if (!reads(s, job))
            continue;
        const rq_chunk chunk = rq_save_points_chunk(job, &s->save_rules, budget);
        jobs[count] = job;
        may_skip[count] = chunk.skips;
        shares[count++] = (rq_share){job->count - job->sequence.length, chunk.rows, 0};
    }
    rq_share_batch(shares, count, budget, s->options.least_rows);

    rq_step_clear(&s->step);
    s->step.skips = true;
    for (int i = 0; i < count; i++) {
        rq_sequence *sequence = &jobs[i]->sequence;
        if (!shares[i].rows)
            continue;
        rq_sequence_extend(sequence, s->cache, sequence->length + shares[i].rows); /* reserved */
        rq_step_add(&s->step, jobs[i], shares[i].rows, NULL);
        s->step.skips &= may_skip[i];
    }
    announce(s);

    const int used = s->step.batch.rows;
    const double seconds = run_step(s);
    s->decode_credit = DECODE_SHARE * seconds;
    s->admission_due = true;
    /* A small batch that was quick says nothing of how large one could be. */
    if (seconds > 0 && (2 * used >= s->pause_rows || seconds > PAUSE_SECONDS)) {
        const double fitting = RQ_MIN(used * PAUSE_SECONDS / seconds, s->options.max_rows);
        s->pause_rows = RQ_MAX((int)fitting, LEAST_PAUSE_ROWS);
    }
}

/* Gets each decoding job the page for its next token. When there is none, the youngest job is set
 * aside: its state is saved, and it resumes from whatever is left of that. */
static void secure_pages(rq_scheduler *s)
{
    for (int i = 0; i < s->running_count;) {
        rq_job *job = s->running[i], *youngest = s->running[s->running_count - 1];
        if (!decodes(s, job) || rq_sequence_extend(&job->sequence, s->cache, job->count)) {
            i++;
            continue;
        }
        rq_save_points_note_end(&s->save_rules, youngest);
        rq_sequence_end(&youngest->sequence, s->cache, youngest->tokens);
        requeue_youngest(s);
        s->totals.set_aside++;
    }
}

static int most_decode_rows(const rq_scheduler *s)
{
    return RQ_MIN(s->options.max_rows, RQ_DECODE_ROWS);
}

/* Fills a decode step up with a span of each prompt, oldest first. */
static void add_prompts(rq_scheduler *s)
{
    for (int i = 0; i < s->running_count; i++) {
        rq_job *job = s->running[i];
        const int room = RQ_MIN(most_decode_rows(s) - s->step.batch.rows, RQ_DECODE_SPAN);
        if (!reads(s, job) || room == 0)
            continue;
        const int rows = rq_save_points_chunk(job, &s->save_rules, room).rows;
        rq_sequence_extend(&job->sequence, s->cache, job->sequence.length + rows); /* reserved */
        rq_step_add(&s->step, job, rows, NULL);
        s->admission_due = true;
    }
}

static void decode(rq_scheduler *s, bool with_prompts)
{
    rq_job *jobs[RQ_DECODE_ROWS];
    rq_proposal proposals[RQ_DECODE_ROWS];
    int count = 0;
    secure_pages(s);
    for (int i = 0; i < s->running_count; i++)
        if (decodes(s, s->running[i]))
            jobs[count++] = s->running[i];
    if (!count)
        return;
    const double start = now(s);
    rq_error err;
    if (rq_speculate(proposals, &s->speculator, jobs, count, &err) != RQ_OK) {
        for (int i = 0; i < count; i++)
            fail(s, jobs[i], &err);
        return;
    }

    rq_step_clear(&s->step);
    for (int i = 0; i < count; i++) {
        if (!rq_sequence_extend(&jobs[i]->sequence, s->cache, jobs[i]->count + proposals[i].count))
            proposals[i].count = 0;
        rq_step_add(&s->step, jobs[i], 1, &proposals[i]);
        s->admission_due |= !jobs[i]->usage.generated_tokens; /* some may wait for its state */
    }
    s->decode_rows = s->step.batch.rows;
    if (with_prompts)
        add_prompts(s);
    const double seconds = run_step(s);
    s->decode_credit -= now(s) - start;
    if (seconds > 0 && s->step.batch.rows == s->decode_rows)
        rq_draft_observe(&s->speculator.controller, count, s->step.batch.rows - count, seconds);
}

/* Decode rows never join a prefill batch: only a decode step gives a row the bits it gets alone.
 * But short prompts join decode steps that have room. */
static void run_batch(rq_scheduler *s)
{
    int64_t unread = 0;
    bool decoding = false;
    for (int i = 0; i < s->running_count; i++) {
        const rq_job *job = s->running[i];
        unread += reads(s, job) ? job->count - 1 - job->sequence.length : 0;
        decoding |= decodes(s, job);
    }
    const bool joins =
        unread <= SHORT_PROMPTS && s->decode_rows + RQ_DECODE_SPAN <= most_decode_rows(s);
    if (unread && !decoding)
        prefill(s, s->options.max_rows);
    else if (unread && !joins && s->decode_credit <= 0)
        prefill(s, RQ_MIN(RQ_MAX(s->pause_rows, s->options.least_rows), s->options.max_rows));
    else if (decoding)
        decode(s, joins);
}

bool rq_scheduler_step(rq_scheduler *scheduler)
{
    rq_scheduler *s = scheduler;
    retire_ended(s);
    admit(s);
    if (s->failure->status == RQ_OK)
        run_batch(s);
    retire_ended(s);
    const bool busy = s->running_count || s->totals.waiting;
    return rq_prefix_cache_work(s->cache, !busy && TAILQ_EMPTY(&s->ended)) || busy;
}

const rq_error *rq_scheduler_failure(const rq_scheduler *scheduler)
{
    return scheduler->failure;
}

rq_statistics rq_scheduler_statistics(const rq_scheduler *scheduler)
{
    rq_statistics out = scheduler->totals;
    out.running = scheduler->running_count;
    out.drafter_passes = scheduler->speculator.passes;
    for (int i = 0; i < scheduler->running_count; i++)
        add_usage(&out, &scheduler->running[i]->usage);
    /* Those that were set aside lead the queue. */
    const rq_job *job = TAILQ_FIRST(&scheduler->waiting);
    for (; job && job->started; job = TAILQ_NEXT(job, in_queue))
        add_usage(&out, &job->usage);
    rq_prefix_cache_count(&out, scheduler->cache);
    return out;
}
