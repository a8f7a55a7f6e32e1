#include "server/log.h"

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
#include "text/span.h"

#define PREFIX "rorqual: "

enum { MAX_LINE = 2048, CLOSE_SECONDS = 2 };

struct server_log {
    int fd;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    rq_buffer lines;
    size_t dropped; /* after `lines` */
    bool closing;
    rq_semaphore ended;
};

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
        if (log->dropped)
            rq_buffer_printf(&lines, PREFIX "%zu lines were dropped while the log was not read\n",
                             log->dropped);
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

rq_status server_log_open(server_log **out, int fd, rq_error *err)
{
    server_log *log = *out = calloc(1, sizeof *log);
    if (!log)
        return rq_fail_memory(err);
    log->fd = fd;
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

static void mask_controls(char *text, size_t size)
{
    for (size_t at = 0, length; at < size; at += length) {
        int32_t code;
        length = rq_utf8_read(&code, text + at, size - at);
        if (code < ' ' || (code >= 0x7F && code < 0xA0))
            memset(text + at, '?', length);
    }
}

void server_log_line(server_log *log, const char *format, ...)
{
    char line[MAX_LINE];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    mask_controls(line, strlen(line));

    pthread_mutex_lock(&log->lock);
    if (log->lines.size < SERVER_LOG_BACKLOG)
        rq_buffer_printf(&log->lines, PREFIX "%s\n", line);
    else
        log->dropped++;
    pthread_cond_signal(&log->changed);
    pthread_mutex_unlock(&log->lock);
}
