#include "server/log/activity.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/os.h"
#include "server/json_writer.h"

void server_activity_init(server_activity *activity, server_log *log)
{
    *activity = (server_activity){.log = log, .lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&activity->open);
    server_history_init(&activity->history);
}

void server_activity_free(server_activity *activity)
{
    server_history_free(&activity->history);
    pthread_mutex_destroy(&activity->lock);
}

/* Frees `copies`. */
static void write_records(rq_buffer *out, const char *name, rq_buffer *copies, bool with_misses)
{
    server_record *records = (server_record *)copies->data;
    api_write(out, "%s:[", name);
    for (size_t i = 0; i < copies->size / sizeof *records; i++) {
        server_record *r = &records[i];
        r->id[SERVER_SHORT_ID] = r->client[0] = 0;
        r->dropped_tools[0] = r->comparison.difference.tool[0] = 0;
        r->seconds = r->status ? r->seconds : rq_seconds() - r->arrived;
        api_write(out, i ? ",{" : "{");
        server_record_write(out, r, with_misses);
        api_write(out, "}");
    }
    api_write(out, "]");
    out->failed |= copies->failed;
    rq_buffer_free(copies);
}

void server_activity_write(rq_buffer *out, server_activity *activity, bool with_misses)
{
    rq_buffer open = {0}, recent = {0};
    const server_tracker *tracker;
    pthread_mutex_lock(&activity->lock);
    TAILQ_FOREACH (tracker, &activity->open, in_open)
        rq_buffer_append(&open, &tracker->record, sizeof(server_record));
    for (size_t back = 1; back <= RQ_MIN(activity->ended, SERVER_RECENT); back++)
        rq_buffer_append(&recent, &activity->recent[(activity->ended - back) % SERVER_RECENT],
                         sizeof(server_record));
    pthread_mutex_unlock(&activity->lock);
    write_records(out, "open", &open, with_misses);
    api_write(out, ",");
    write_records(out, "recent", &recent, with_misses);
}

void server_tracker_begin(server_tracker *out, server_activity *activity, const char *client,
                          const char *method, const char *path)
{
    *out = (server_tracker){.activity = activity, .record.arrived = rq_seconds()};
    server_record *r = &out->record;
    snprintf(r->id, sizeof r->id, "%016" PRIx64 "%08" PRIx32, rq_random_seed(),
             (uint32_t)rq_random_seed());
    snprintf(r->client, sizeof r->client, "%s", client);
    snprintf(r->method, sizeof r->method, "%s", method);
    snprintf(r->path, sizeof r->path, "%s", path);
}

void server_tracker_queue(server_tracker *tracker, const server_first_job *job)
{
    server_activity *activity = tracker->activity;
    server_record *r = &tracker->record;
    tracker->transcript = server_transcript_open(r->id, job->salt, job->chat, job->prompt);
    if (tracker->transcript)
        r->comparison = server_history_compare(&activity->history, tracker->transcript, job->chat,
                                               job->tokenizer);
    r->comparison.scored = job->scored;
    r->usage.prompt_tokens = (int)job->prompt->tokens.count;
    r->stage = SERVER_WAITING;
    snprintf(r->dropped_tools, sizeof r->dropped_tools, "%.*s", (int)job->dropped_tools.size,
             job->dropped_tools.data);
    pthread_mutex_lock(&activity->lock);
    TAILQ_INSERT_TAIL(&activity->open, tracker, in_open);
    pthread_mutex_unlock(&activity->lock);
}

static bool is_progress_due(const server_tracker *tracker, const rq_usage *usage)
{
    const int left = usage->prompt_tokens - usage->read_tokens;
    if (tracker->record.stage == SERVER_WAITING)
        return left >= SERVER_LONG_PROMPT;
    return left > 1 && usage->prefill_seconds - tracker->told_at >= SERVER_PROGRESS_SECONDS;
}

void server_tracker_hear(server_tracker *tracker, size_t choice, const rq_event *event)
{
    server_record *r = &tracker->record;
    const bool drawn = event->kind == RQ_EVENT_TOKEN;
    const bool reading = !choice && event->kind == RQ_EVENT_PROGRESS;
    const bool due = reading && is_progress_due(tracker, event->usage);
    if (drawn && !choice && tracker->transcript)
        rq_buffer_append(&tracker->transcript->tokens, &event->chosen.token, sizeof(int32_t));

    pthread_mutex_lock(&tracker->activity->lock);
    const int generated = r->usage.generated_tokens + drawn;
    if (!choice)
        r->usage = r->first = *event->usage;
    r->usage.generated_tokens = generated;
    r->stage = drawn ? SERVER_WRITING : reading ? SERVER_READING : r->stage;
    r->seconds = due ? rq_seconds() - r->arrived : r->seconds;
    pthread_mutex_unlock(&tracker->activity->lock);

    if (due) {
        tracker->told_at = event->usage->prefill_seconds;
        server_log_progress(tracker->activity->log, r);
    }
}

void server_tracker_remember(server_tracker *tracker)
{
    if (tracker->transcript)
        server_history_add(&tracker->activity->history, tracker->transcript,
                           &tracker->record.first);
    tracker->transcript = NULL;
}

void server_tracker_end(server_tracker *tracker, int status, const rq_usage *usage,
                        const char *finish)
{
    server_activity *activity = tracker->activity;
    server_record *r = &tracker->record;
    server_tracker_remember(tracker);
    pthread_mutex_lock(&activity->lock);
    r->status = status;
    r->seconds = rq_seconds() - r->arrived;
    r->usage = usage ? *usage : r->usage;
    r->finish = finish;
    if (r->stage != SERVER_NO_JOB) {
        TAILQ_REMOVE(&activity->open, tracker, in_open);
        activity->recent[activity->ended++ % SERVER_RECENT] = *r;
    }
    pthread_mutex_unlock(&activity->lock);
}
