#include "base/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/os.h"

typedef struct watch {
    LIST_ENTRY(watch) link;
    const void *data;
    int fd; /* it follows the file, whatever becomes of the name */
    off_t size;
    struct timespec modified;
    bool changed, unreadable;
    char path[];
} watch;

/* A signal handler can be reached in no other way. It may take the lock, since no thread reads a
 * mapping while it holds that. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, watch) watches;
static bool handling;
static struct sigaction earlier;

static watch *find(const void *address)
{
    watch *w;
    LIST_FOREACH (w, &watches, link)
        if ((uintptr_t)address - (uintptr_t)w->data < (uintptr_t)w->size)
            return w;
    return NULL;
}

static bool replace_with_zeros(const void *address)
{
    pthread_mutex_lock(&lock);
    watch *w = find(address);
    if (w && !w->unreadable)
        w->unreadable = mmap((void *)w->data, (size_t)w->size, PROT_READ,
                             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
    const bool replaced = w && w->unreadable;
    pthread_mutex_unlock(&lock);
    return replaced;
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
    const int error = errno;
    const bool ours = info->si_code == BUS_ADRERR && replace_with_zeros(info->si_addr);
    errno = error;
    if (ours)
        return;
    if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
        sigaction(number, &earlier, NULL);
        raise(number);
    } else if (earlier.sa_flags & SA_SIGINFO) {
        earlier.sa_sigaction(number, info, context);
    } else {
        earlier.sa_handler(number);
    }
}

rq_status rq_watch_begin(const void *data, int fd, const struct stat *info, const char *path,
                         rq_error *err)
{
    const size_t path_size = strlen(path) + 1;
    watch *w = malloc(sizeof *w + path_size);
    if (!w)
        return rq_fail_memory(err);
    *w = (watch){.data = data, .fd = fd, .size = info->st_size, .modified = rq_modified_at(info)};
    memcpy(w->path, path, path_size);

    const struct sigaction action = {.sa_sigaction = on_bus_error,
                                     .sa_flags = SA_SIGINFO | SA_ONSTACK};
    pthread_mutex_lock(&lock);
    if (!handling)
        handling = sigaction(SIGBUS, &action, &earlier) == 0;
    LIST_INSERT_HEAD(&watches, w, link);
    pthread_mutex_unlock(&lock);
    return RQ_OK;
}

/* A handler that the program has set since stays, and may still pass signals to this one. */
static void stop_handling(void)
{
    struct sigaction current;
    if (sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error)
        handling = sigaction(SIGBUS, &earlier, NULL) != 0;
}

void rq_watch_end(const void *data)
{
    pthread_mutex_lock(&lock);
    watch *w = find(data);
    if (w) {
        LIST_REMOVE(w, link);
        close(w->fd);
        free(w);
    }
    if (LIST_EMPTY(&watches))
        stop_handling();
    pthread_mutex_unlock(&lock);
}

/* A write sets the time before it changes a byte, so no change that a reader has seen is missed. */
static rq_status check(watch *w, rq_error *err)
{
    struct stat now;
    if (fstat(w->fd, &now) == 0) {
        const struct timespec modified = rq_modified_at(&now);
        w->changed |= now.st_size != w->size || modified.tv_sec != w->modified.tv_sec ||
                      modified.tv_nsec != w->modified.tv_nsec;
    }
    if (w->changed)
        return rq_fail(err, RQ_ERR_IO,
                       "%s was changed while in use; start again. To replace a file that is in "
                       "use, write the new one under another name and rename it",
                       w->path);
    if (w->unreadable)
        return rq_fail(err, RQ_ERR_IO, "%s can no longer be read; check its disk and start again",
                       w->path);
    return RQ_OK;
}

rq_status rq_watch_check(const void *data, rq_error *err)
{
    pthread_mutex_lock(&lock);
    watch *w = find(data);
    const rq_status status = w ? check(w, err) : RQ_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

rq_status rq_watch_check_all(rq_error *err)
{
    rq_status status = RQ_OK;
    pthread_mutex_lock(&lock);
    for (watch *w = LIST_FIRST(&watches); w && status == RQ_OK; w = LIST_NEXT(w, link))
        status = check(w, err);
    pthread_mutex_unlock(&lock);
    return status;
}

rq_file_place rq_watch_locate(const void *data)
{
    pthread_mutex_lock(&lock);
    const watch *w = find(data);
    pthread_mutex_unlock(&lock);
    if (!w)
        return (rq_file_place){.fd = -1};
    return (rq_file_place){w->path, w->fd, (uintptr_t)data - (uintptr_t)w->data};
}

void rq_file_touch(const uint8_t *data, size_t size)
{
    enum { LEAST_PAGE_BYTES = 4096 };
    for (size_t at = 0; at < size; at += LEAST_PAGE_BYTES)
        (void)*(const volatile uint8_t *)(data + at);
}

void rq_file_evict(const uint8_t *data, size_t size)
{
    enum { HUGE_PAGE = 2 << 20 };
    pthread_mutex_lock(&lock);
    const watch *w = find(data); /* it lasts as long as the caller's mapping */
    pthread_mutex_unlock(&lock);
    if (!w)
        return;
    const size_t page = (size_t)getpagesize(), offset = (size_t)(data - (const uint8_t *)w->data);
    const size_t first = RQ_ROUND_UP(offset, page);
    const size_t end = RQ_MIN(offset + size, (size_t)w->size) / page * page;
    /* To touch these may have mapped the whole huge pages around them. */
    const size_t around = offset / HUGE_PAGE * HUGE_PAGE;
    rq_memory_advise((const uint8_t *)w->data + around,
                     RQ_MIN(RQ_ROUND_UP(offset + size, HUGE_PAGE), (size_t)w->size) - around,
                     RQ_ADVISE_RELEASE);
    if (first < end)
        rq_fd_uncache(w->fd, first, end - first);
}
