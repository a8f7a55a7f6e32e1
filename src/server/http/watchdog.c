#include "server/http/watchdog.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/clock.h"

typedef struct {
    int socket;
    double due;
} deadline;

struct server_watchdog {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t closed;
    bool closing;
    size_t count, capacity;
    deadline deadlines[];
};

static void *watch(void *user)
{
    server_watchdog *watchdog = user;
    pthread_mutex_lock(&watchdog->lock);
    while (!watchdog->closing) {
        const double now = rq_seconds();
        for (size_t i = 0; i < watchdog->count; i++)
            if (watchdog->deadlines[i].due < now)
                shutdown(watchdog->deadlines[i].socket, SHUT_RDWR);
        pthread_cond_timedwait(&watchdog->closed, &watchdog->lock,
                               &(struct timespec){.tv_sec = time(NULL) + 2});
    }
    pthread_mutex_unlock(&watchdog->lock);
    return NULL;
}

rq_status server_watchdog_open(server_watchdog **out, size_t connections, rq_error *err)
{
    server_watchdog *watchdog = *out = calloc(1, sizeof *watchdog + connections * sizeof(deadline));
    if (!watchdog)
        return rq_fail_memory(err);
    watchdog->capacity = connections;
    pthread_mutex_init(&watchdog->lock, NULL);
    pthread_cond_init(&watchdog->closed, NULL);
    if (pthread_create(&watchdog->thread, NULL, watch, watchdog) == 0)
        return RQ_OK;
    free(watchdog);
    *out = NULL;
    return rq_fail(err, RQ_ERR_MEMORY, "cannot start a thread; raise the limit on processes");
}

void server_watchdog_close(server_watchdog *watchdog)
{
    if (!watchdog)
        return;
    pthread_mutex_lock(&watchdog->lock);
    watchdog->closing = true;
    pthread_cond_signal(&watchdog->closed);
    pthread_mutex_unlock(&watchdog->lock);
    pthread_join(watchdog->thread, NULL);
    free(watchdog);
}

/* Its place, or `count`. */
static size_t find(const server_watchdog *watchdog, int socket)
{
    size_t at = 0;
    while (at < watchdog->count && watchdog->deadlines[at].socket != socket)
        at++;
    return at;
}

void server_watchdog_set(server_watchdog *watchdog, int socket, double seconds)
{
    pthread_mutex_lock(&watchdog->lock);
    const size_t at = find(watchdog, socket);
    if (at < watchdog->capacity) {
        watchdog->deadlines[at] = (deadline){socket, rq_seconds() + seconds};
        watchdog->count += at == watchdog->count;
    }
    pthread_mutex_unlock(&watchdog->lock);
}

void server_watchdog_clear(server_watchdog *watchdog, int socket)
{
    pthread_mutex_lock(&watchdog->lock);
    const size_t at = find(watchdog, socket);
    if (at < watchdog->count)
        watchdog->deadlines[at] = watchdog->deadlines[--watchdog->count];
    pthread_mutex_unlock(&watchdog->lock);
}
