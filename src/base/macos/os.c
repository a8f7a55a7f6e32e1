#include "base/os.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/event.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* macOS has no unnamed POSIX semaphores. Mach's may be posted by a signal handler too. */
static semaphore_t *native(rq_semaphore *semaphore)
{
    static_assert(sizeof(semaphore_t) <= sizeof *semaphore, "rq_semaphore is too small");
    return (semaphore_t *)semaphore;
}

void rq_semaphore_init(rq_semaphore *semaphore)
{
    /* It fails only if the process has no ports left, and no caller could go on without it. */
    if (semaphore_create(mach_task_self(), native(semaphore), SYNC_POLICY_FIFO, 0) != KERN_SUCCESS)
        abort();
}

void rq_semaphore_destroy(rq_semaphore *semaphore)
{
    semaphore_destroy(mach_task_self(), *native(semaphore));
}

void rq_semaphore_post(rq_semaphore *semaphore)
{
    semaphore_signal(*native(semaphore));
}

bool rq_semaphore_wait(rq_semaphore *semaphore)
{
    return semaphore_wait(*native(semaphore)) == KERN_SUCCESS;
}

bool rq_semaphore_wait_for(rq_semaphore *semaphore, double seconds)
{
    const unsigned whole = (unsigned)seconds;
    const mach_timespec_t time = {whole, (clock_res_t)(1e9 * (seconds - whole))};
    return semaphore_timedwait(*native(semaphore), time) == KERN_SUCCESS;
}

/* A Mac is one node. */
void rq_thread_bind(pthread_t thread, const rq_numa_node *node)
{
    (void)thread, (void)node;
}

void rq_memory_move(const void *start, size_t size, int node)
{
    (void)start, (void)size, (void)node;
}

static int close_and_fail(int fd)
{
    const int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

/* A wakeup is a kqueue with one event, which reading resets. */
static int change_wakeup(int wakeup, uint16_t flags, uint32_t note)
{
    const struct kevent change = {.filter = EVFILT_USER, .flags = flags, .fflags = note};
    return kevent(wakeup, &change, 1, NULL, 0, NULL);
}

int rq_wakeup_open(void)
{
    const int wakeup = kqueue(); /* no child inherits one */
    return wakeup < 0 || change_wakeup(wakeup, EV_ADD | EV_CLEAR, 0) == 0 ? wakeup
                                                                          : close_and_fail(wakeup);
}

void rq_wakeup_raise(int wakeup)
{
    change_wakeup(wakeup, 0, NOTE_TRIGGER);
}

void rq_wakeup_clear(int wakeup)
{
    kevent(wakeup, NULL, 0, &(struct kevent){0}, 1, &(struct timespec){0});
}

int rq_stream_socket_open(int family)
{
    const int fd = socket(family, SOCK_STREAM, 0);
    if (fd >= 0 && (fcntl(fd, F_SETFD, FD_CLOEXEC) != 0 || fcntl(fd, F_SETFL, O_NONBLOCK) != 0))
        return close_and_fail(fd);
    return fd;
}

bool rq_socket_pair_open(int ends[2])
{
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        return false;
    for (int i = 0; i < 2; i++)
        fcntl(ends[i], F_SETFD, FD_CLOEXEC);
    return true;
}

void rq_socket_limit_silence(int fd, int seconds, bool with_data)
{
    const int one = 1, half = seconds / 2;
    if (setsockopt(fd, IPPROTO_TCP, TCP_KEEPALIVE, &half, sizeof half) != 0)
        return;
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &one, sizeof one);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &half, sizeof half);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &one, sizeof one);
    if (with_data)
        setsockopt(fd, IPPROTO_TCP, TCP_RXT_CONNDROPTIME, &seconds, sizeof seconds);
}

const short RQ_POLL_PEER_DONE = POLLHUP;

void rq_memory_advise(const void *start, size_t size, rq_memory_advice advice)
{
    if (advice != RQ_ADVISE_HUGE_PAGES)
        madvise((void *)start, size, advice == RQ_ADVISE_RELEASE ? MADV_DONTNEED : MADV_WILLNEED);
}

void rq_fd_read_ahead(int fd)
{
    fcntl(fd, F_RDAHEAD, 1);
}

void rq_fd_read_at_random(int fd)
{
    fcntl(fd, F_RDAHEAD, 0);
}

/* There is no such hint. Cached pages give way when memory is needed. */
void rq_fd_uncache(int fd, uint64_t offset, uint64_t size)
{
    (void)fd, (void)offset, (void)size;
}

/* fsync() stops at the disk's own cache, but is all that some file systems have. */
bool rq_fd_flush(int fd)
{
    return fcntl(fd, F_FULLFSYNC) == 0 || fsync(fd) == 0;
}

struct timespec rq_modified_at(const struct stat *info)
{
    return info->st_mtimespec;
}

bool rq_program_path(char *out)
{
    char path[PATH_MAX];
    return _NSGetExecutablePath(path, &(uint32_t){sizeof path}) == 0 && realpath(path, out);
}

uint64_t rq_random_seed(void)
{
    uint64_t seed;
    arc4random_buf(&seed, sizeof seed);
    return seed;
}

/* There is no wait with a time limit. A set is a word of bits. */
void rq_signal_discard(const sigset_t *set)
{
    sigset_t pending;
    if (sigpending(&pending) == 0 && pending & *set)
        sigwait(set, &(int){0});
}

short rq_spawn_close_others(posix_spawn_file_actions_t *actions)
{
    (void)actions;
    return POSIX_SPAWN_CLOEXEC_DEFAULT;
}

#if defined(__x86_64__)
bool rq_request_amx(void)
{
    return false;
}
#elif defined(__aarch64__)
bool rq_has_arm_dot_products(void)
{
    return true;
}
#endif

const char *rq_base_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *rq_find_last(const char *text, char byte, size_t size)
{
    while (size--)
        if (text[size] == byte)
            return text + size;
    return NULL;
}

void *rq_resize_array(void *items, size_t count, size_t each)
{
    size_t size;
    return __builtin_mul_overflow(count, each, &size) ? NULL : realloc(items, size);
}

/* BSD's qsort_r() passes the user's pointer first. */
typedef struct {
    int (*compare)(const void *left, const void *right, void *user);
    void *user;
} user_comparison;

static int compare_as_bsd(void *context, const void *left, const void *right)
{
    const user_comparison *comparison = context;
    return comparison->compare(left, right, comparison->user);
}

void rq_sort(void *items, size_t count, size_t each,
             int (*compare)(const void *left, const void *right, void *user), void *user)
{
    qsort_r(items, count, each, &(user_comparison){compare, user}, compare_as_bsd);
}

/* Where they first differ within a number, the longer run of digits is the larger. */
int rq_compare_numbered(const char *left, const char *right)
{
    static const char DIGITS[] = "0123456789";
    size_t at = 0;
    while (left[at] && left[at] == right[at])
        at++;
    const int left_digits = (int)strspn(left + at, DIGITS);
    const int right_digits = (int)strspn(right + at, DIGITS);
    const bool in_number =
        (left_digits && right_digits) || (at && isdigit((unsigned char)left[at - 1]));
    return in_number && left_digits != right_digits ? left_digits - right_digits
                                                    : strcmp(left + at, right + at);
}
