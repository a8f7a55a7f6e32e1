#include "base/os.h"

#include <assert.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

static sem_t *native(rq_semaphore *semaphore)
{
    static_assert(sizeof(sem_t) <= sizeof *semaphore, "rq_semaphore is too small");
    return (sem_t *)semaphore;
}

void rq_semaphore_init(rq_semaphore *semaphore)
{
    sem_init(native(semaphore), 0, 0);
}

void rq_semaphore_destroy(rq_semaphore *semaphore)
{
    sem_destroy(native(semaphore));
}

void rq_semaphore_post(rq_semaphore *semaphore)
{
    sem_post(native(semaphore));
}

bool rq_semaphore_wait(rq_semaphore *semaphore)
{
    return sem_wait(native(semaphore)) == 0;
}

bool rq_semaphore_wait_for(rq_semaphore *semaphore, double seconds)
{
    enum { SECOND = 1000000000 };
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    const int64_t nanoseconds = end.tv_nsec + (int64_t)(seconds * SECOND);
    end.tv_sec += nanoseconds / SECOND;
    end.tv_nsec = nanoseconds % SECOND;
    return sem_timedwait(native(semaphore), &end) == 0;
}

void rq_thread_bind(pthread_t thread, const rq_numa_node *node)
{
    cpu_set_t cpus;
    memcpy(&cpus, &node->cpus, sizeof cpus);
    pthread_setaffinity_np(thread, sizeof cpus, &cpus);
}

int rq_wakeup_open(void)
{
    return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

void rq_wakeup_raise(int wakeup)
{
    eventfd_write(wakeup, 1);
}

void rq_wakeup_clear(int wakeup)
{
    eventfd_read(wakeup, &(eventfd_t){0});
}

int rq_stream_socket_open(int family)
{
    return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

bool rq_socket_pair_open(int ends[2])
{
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0;
}

void rq_socket_limit_silence(int fd, int seconds, bool with_data)
{
    const int one = 1, half = seconds / 2, milliseconds = 1000 * seconds;
    if (setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &half, sizeof half) != 0)
        return;
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &one, sizeof one);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &half, sizeof half);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &one, sizeof one);
    if (with_data)
        setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
}

const short RQ_POLL_PEER_DONE = POLLRDHUP;

void rq_memory_advise(const void *start, size_t size, rq_memory_advice advice)
{
    static const int NATIVE[] = {[RQ_ADVISE_HUGE_PAGES] = MADV_HUGEPAGE,
                                 [RQ_ADVISE_READ_AHEAD] = MADV_WILLNEED,
                                 [RQ_ADVISE_MAP_NOW] = MADV_POPULATE_READ,
                                 [RQ_ADVISE_RELEASE] = MADV_DONTNEED};
    madvise((void *)start, size, NATIVE[advice]);
}

/* Unlike a memory policy, this does not split the mapping, of whose parts a process may have only
 * so many. */
void rq_memory_move(const void *start, size_t size, int node)
{
    enum { LEAST_PAGE_BYTES = 4096, MOST = 512 };
    const void *pages[MOST];
    int nodes[MOST];
    int results[MOST];
    for (size_t at = 0; at < size;) {
        size_t count = 0;
        for (; count < MOST && at < size; count++, at += LEAST_PAGE_BYTES) {
            pages[count] = (const char *)start + at;
            nodes[count] = node;
        }
        syscall(SYS_move_pages, 0, count, pages, nodes, results, MPOL_MF_MOVE);
    }
}

void rq_fd_read_ahead(int fd)
{
    posix_fadvise(fd, 0, 0, POSIX_FADV_WILLNEED);
}

void rq_fd_read_at_random(int fd)
{
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
}

void rq_fd_uncache(int fd, uint64_t offset, uint64_t size)
{
    posix_fadvise(fd, (off_t)offset, (off_t)size, POSIX_FADV_DONTNEED);
}

bool rq_fd_flush(int fd)
{
    return fdatasync(fd) == 0;
}

struct timespec rq_modified_at(const struct stat *info)
{
    return info->st_mtim;
}

bool rq_program_path(char *out)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): unlike /proc/self/exe, a bare chroot has it */
    return realpath((const char *)getauxval(AT_EXECFN), out) != NULL;
}

uint64_t rq_random_seed(void)
{
    uint64_t seed;
    if (getrandom(&seed, sizeof seed, 0) != sizeof seed)
        seed = rq_mix64((uint64_t)(1e9 * rq_seconds()));
    return seed;
}

void rq_signal_discard(const sigset_t *set)
{
    sigtimedwait(set, NULL, &(struct timespec){0});
}

short rq_spawn_close_others(posix_spawn_file_actions_t *actions)
{
    posix_spawn_file_actions_addclosefrom_np(actions, STDERR_FILENO + 1);
    return 0;
}

#if defined(__x86_64__)
bool rq_request_amx(void)
{
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#elif defined(__aarch64__)
bool rq_has_arm_dot_products(void)
{
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#endif

const char *rq_base_name(const char *path)
{
    return basename(path);
}

const char *rq_find_last(const char *text, char byte, size_t size)
{
    return memrchr(text, byte, size);
}

void *rq_resize_array(void *items, size_t count, size_t each)
{
    return reallocarray(items, count, each);
}

void rq_sort(void *items, size_t count, size_t each,
             int (*compare)(const void *left, const void *right, void *user), void *user)
{
    qsort_r(items, count, each, compare, user);
}

int rq_compare_numbered(const char *left, const char *right)
{
    return strverscmp(left, right);
}
