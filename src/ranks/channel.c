#include "ranks/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "format/catalog.h"

enum { HEARTBEAT, POLL_MILLISECONDS = 250, LONGEST_GREETING = 100 };
static const double BEAT_SECONDS = 0.5, LOGIN_SECONDS = 30;

typedef struct {
    uint32_t kind, size;
} message_header;

typedef struct letter {
    STAILQ_ENTRY(letter) next;
    int kind;
    rq_buffer body;
} letter;

struct rq_channel {
    rq_channel_options options;
    pthread_t thread;
    pthread_mutex_t writing; /* held for a whole message */

    /* The thread's own. */
    bool greeted;
    double last_beat, silence;
    rq_channel_fault fault;
    char reason[3 * LONGEST_GREETING];

    pthread_mutex_t lock; /* over changes to what follows */
    pthread_cond_t changed;
    STAILQ_HEAD(, letter) inbox;
    atomic_bool broken;
};

static bool is_passing(int failure)
{
    return failure == EAGAIN || failure == EINTR;
}

/* If the peer has gone, the thread will find that out by reading. */
static bool write_all(rq_channel *c, const void *data, size_t size)
{
    while (size && !c->broken) {
        const ssize_t written = write(c->options.out, data, size);
        if (written < 0 && !is_passing(errno))
            return false;
        if (written < 0) {
            poll(&(struct pollfd){c->options.out, POLLOUT, 0}, 1, POLL_MILLISECONDS);
            continue;
        }
        data = (const char *)data + written;
        size -= written;
    }
    return !size;
}

/* ---- The thread ---- */

/* It never waits: a message that is on its way is as good a sign of life. */
static void beat(rq_channel *c)
{
    if (rq_seconds() - c->last_beat < BEAT_SECONDS || pthread_mutex_trylock(&c->writing) != 0)
        return;
    if (poll(&(struct pollfd){c->options.out, POLLOUT, 0}, 1, 0) > 0)
        write_all(c, &(message_header){HEARTBEAT, 0}, sizeof(message_header));
    pthread_mutex_unlock(&c->writing);
    c->last_beat = rq_seconds();
}

static bool stop(rq_channel *c, rq_channel_fault fault, const char *reason)
{
    c->fault = fault;
    snprintf(c->reason, sizeof c->reason, "%s", reason);
    return false;
}

/* Silence is counted in polls, so that time for which this process was suspended is left out. */
static bool wait_for_input(rq_channel *c)
{
    const double patience = c->options.patience;
    const double limit = c->greeted ? patience : RQ_MAX(patience, LOGIN_SECONDS);
    for (c->silence = 0; !patience || c->silence < limit;) {
        beat(c);
        const int ready = poll(&(struct pollfd){c->options.in, POLLIN, 0}, 1, POLL_MILLISECONDS);
        if (ready > 0)
            return true;
        c->silence += ready ? 0 : 1e-3 * POLL_MILLISECONDS;
    }
    c->fault = RQ_CHANNEL_SILENT;
    snprintf(c->reason, sizeof c->reason, "has been silent for %.0f s", limit);
    return false;
}

static bool read_all(rq_channel *c, void *data, size_t size)
{
    while (size) {
        if (!wait_for_input(c))
            return false;
        const ssize_t got = read(c->options.in, data, size);
        if (got == 0 || (got < 0 && !is_passing(errno)))
            return stop(c, RQ_CHANNEL_ENDED, "has ended");
        data = (char *)data + RQ_MAX(got, 0);
        size -= RQ_MAX(got, 0);
    }
    return true;
}

static bool read_greeting(rq_channel *c)
{
    char line[LONGEST_GREETING + 1], shown[sizeof line];
    size_t size = 0;
    for (; size < LONGEST_GREETING; size++) {
        if (!read_all(c, line + size, 1))
            return false;
        if (line[size] == '\n')
            break;
    }
    line[size] = '\0';
    c->greeted = strcmp(line, RQ_GREETING) == 0;
    if (c->greeted)
        return true;
    const bool ours = strncmp(line, "rorqual ", strlen("rorqual ")) == 0;
    rq_copy_printable(shown, sizeof shown, line, size);
    c->fault = RQ_CHANNEL_GARBLED;
    snprintf(c->reason, sizeof c->reason, "%s: it says '%s', where '" RQ_GREETING "' was expected",
             ours ? "runs another version" : "did not greet as Rorqual does", shown);
    return false;
}

static void free_letter(letter *l)
{
    rq_buffer_free(&l->body);
    free(l);
}

static bool read_message(rq_channel *c)
{
    message_header header;
    if (!read_all(c, &header, sizeof header))
        return false;
    if (header.size > RQ_MAX_MESSAGE_BYTES || (header.kind == HEARTBEAT && header.size))
        return stop(c, RQ_CHANNEL_GARBLED, "sent a message of an impossible size");
    if (header.kind == HEARTBEAT)
        return true;

    letter *l = calloc(1, sizeof *l);
    void *body = l ? rq_buffer_extend(&l->body, header.size) : NULL;
    if (!body || !read_all(c, body, header.size)) {
        if (l)
            free_letter(l);
        return body ? false : stop(c, RQ_CHANNEL_GARBLED, "sent more than memory holds");
    }
    l->kind = (int)header.kind;
    pthread_mutex_lock(&c->lock);
    STAILQ_INSERT_TAIL(&c->inbox, l, next);
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->lock);
    return true;
}

static void *read_until_broken(void *user)
{
    rq_channel *c = user;
    for (bool sound = read_greeting(c); sound;)
        sound = read_message(c);
    c->options.broken(c->options.user, c->fault, c->reason);
    pthread_mutex_lock(&c->lock);
    c->broken = true;
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

/* ---- The owner's side ---- */

rq_status rq_channel_open(rq_channel **out, const rq_channel_options *options, rq_error *err)
{
    rq_channel *c = *out = malloc(sizeof *c);
    if (!c)
        return rq_fail_memory(err);
    *c = (rq_channel){.options = *options,
                      .writing = PTHREAD_MUTEX_INITIALIZER,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .changed = PTHREAD_COND_INITIALIZER};
    STAILQ_INIT(&c->inbox);
    fcntl(options->out, F_SETFL, fcntl(options->out, F_GETFL) | O_NONBLOCK);

    sigset_t signals;
    rq_hold_pipe_signal(&signals);
    write_all(c, RQ_GREETING "\n", strlen(RQ_GREETING "\n"));
    const int failure = pthread_create(&c->thread, NULL, read_until_broken, c);
    rq_drop_pipe_signal(&signals);
    if (!failure)
        return RQ_OK;
    free(c);
    *out = NULL;
    return rq_fail(err, RQ_ERR_MEMORY, "cannot start a thread");
}

void rq_channel_close(rq_channel *channel)
{
    if (!channel)
        return;
    pthread_join(channel->thread, NULL);
    for (letter *l; (l = STAILQ_FIRST(&channel->inbox)); free_letter(l))
        STAILQ_REMOVE_HEAD(&channel->inbox, next);
    free(channel);
}

bool rq_channel_send(rq_channel *channel, int kind, const rq_buffer *body)
{
    const message_header header = {kind, body->size};
    sigset_t signals;
    rq_hold_pipe_signal(&signals);
    pthread_mutex_lock(&channel->writing);
    const bool sent =
        write_all(channel, &header, sizeof header) && write_all(channel, body->data, body->size);
    pthread_mutex_unlock(&channel->writing);
    rq_drop_pipe_signal(&signals);

    pthread_mutex_lock(&channel->lock);
    while (!sent && !channel->broken)
        pthread_cond_wait(&channel->changed, &channel->lock);
    pthread_mutex_unlock(&channel->lock);
    return sent;
}

bool rq_channel_receive(rq_channel *channel, int *kind, rq_buffer *body)
{
    pthread_mutex_lock(&channel->lock);
    while (!channel->broken && STAILQ_EMPTY(&channel->inbox))
        pthread_cond_wait(&channel->changed, &channel->lock);
    letter *l = channel->broken ? NULL : STAILQ_FIRST(&channel->inbox);
    if (l)
        STAILQ_REMOVE_HEAD(&channel->inbox, next);
    pthread_mutex_unlock(&channel->lock);
    if (!l)
        return false;
    rq_buffer_free(body);
    *kind = l->kind;
    *body = l->body;
    free(l);
    return true;
}
