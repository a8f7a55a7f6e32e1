#include "server/log/log.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"
#include "base/utf8.h"
#include "server/json_writer.h"

enum { MAX_LINE = 2048, CLOSE_SECONDS = 2 };

struct server_log {
    int fd;
    server_log_format format;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    rq_buffer lines;
    size_t dropped; /* after `lines` */
    bool closing;
    rq_semaphore ended;
};

static void mask_controls(char *text, size_t size)
{
    for (size_t at = 0, length; at < size; at += length) {
        int32_t code;
        length = rq_utf8_read(&code, text + at, size - at);
        if (code < ' ' || (code >= 0x7F && code < 0xA0))
            memset(text + at, '?', length);
    }
}

/* People read their own clock's time, and programs UTC. */
static void compose(rq_buffer *out, server_log_format format, const char *event,
                    const char *message, const char *members)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char time[sizeof "2000-01-01T00:00:00.000Z"];
    const size_t start = out->size;
    if (format == SERVER_LOG_TEXT) {
        strftime(time, sizeof time, "%F %T", localtime_r(&now.tv_sec, &(struct tm){0}));
        rq_buffer_printf(out, "%s %s", time, message);
    } else {
        strftime(time, sizeof time, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
        rq_buffer_printf(out, "{\"time\":\"%s.%03ldZ\",", time, now.tv_nsec / 1000000);
        api_write(out, members ? "'event':%s,'message':%s,%r}" : "'event':%s,'message':%s}", event,
                  message, members);
    }
    if (!out->failed)
        mask_controls(out->data + start, out->size - start);
    rq_buffer_puts(out, "\n");
}

void server_log_compose_notice(rq_buffer *out, const char *message)
{
    compose(out, SERVER_LOG_JSON, "notice", message, NULL);
}

/* What cannot be written is lost: a log that is gone is no reason to stop serving. */
static void write_all(int fd, rq_string text)
{
    while (text.size) {
        const ssize_t written = write(fd, text.data, text.size);
        if (written >= 0)
            text = rq_string_after(text, (size_t)written);
        else if (errno == EAGAIN)
            poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1);
        else if (errno != EINTR)
            return;
    }
}

static void *write_lines(void *user)
{
    server_log *log = user;
    for (bool last = false; !last;) {
        pthread_mutex_lock(&log->lock);
        while (!log->lines.size && !log->lines.failed && !log->closing)
            pthread_cond_wait(&log->changed, &log->lock);
        rq_buffer lines = log->lines;
        if (log->dropped) {
            char message[MAX_LINE];
            snprintf(message, sizeof message, "%zu lines were dropped while the log was not read",
                     log->dropped);
            compose(&lines, log->format, "notice", message, NULL);
        }
        log->lines = (rq_buffer){0};
        log->dropped = 0;
        last = log->closing;
        pthread_mutex_unlock(&log->lock);
        write_all(log->fd, rq_string_in(&lines));
        rq_buffer_free(&lines);
    }
    rq_semaphore_post(&log->ended);
    return NULL;
}

rq_status server_log_open(server_log **out, int fd, server_log_format format, rq_error *err)
{
    server_log *log = *out = calloc(1, sizeof *log);
    if (!log)
        return rq_fail_memory(err);
    log->fd = fd;
    log->format = format;
    pthread_mutex_init(&log->lock, NULL);
    pthread_cond_init(&log->changed, NULL);
    rq_semaphore_init(&log->ended);
    if (pthread_create(&log->thread, NULL, write_lines, log) == 0)
        return RQ_OK;
    free(log);
    *out = NULL;
    return rq_fail(err, RQ_ERR_MEMORY, "cannot start a thread; raise the limit on processes");
}

void server_log_close(server_log *log)
{
    if (!log)
        return;
    pthread_mutex_lock(&log->lock);
    log->closing = true;
    pthread_cond_signal(&log->changed);
    pthread_mutex_unlock(&log->lock);
    const double deadline = rq_seconds() + CLOSE_SECONDS;
    while (!rq_semaphore_wait_for(&log->ended, fmax(0, deadline - rq_seconds())))
        if (rq_seconds() >= deadline) {
            pthread_detach(log->thread);
            return;
        }
    pthread_join(log->thread, NULL);
    rq_semaphore_destroy(&log->ended);
    free(log);
}

void server_log_event(server_log *log, const char *event, const char *message, const char *members)
{
    rq_buffer line = {0};
    compose(&line, log->format, event, message, members);
    pthread_mutex_lock(&log->lock);
    if (log->lines.size >= SERVER_LOG_BACKLOG)
        log->dropped++;
    else if (!line.failed)
        rq_buffer_append(&log->lines, line.data, line.size);
    pthread_cond_signal(&log->changed);
    pthread_mutex_unlock(&log->lock);
    rq_buffer_free(&line);
}

void server_log_line(server_log *log, const char *format, ...)
{
    char message[MAX_LINE];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    server_log_event(log, "notice", message, NULL);
}
