/* What Rorqual needs of the operating system and the C library beyond what all POSIX systems have.
 * base/linux/ and base/macos/ each implement this, base/host.h and base/disk.h. */
#ifndef RQ_BASE_OS_H
#define RQ_BASE_OS_H

#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/stat.h>

#include "base/common.h"
#include "base/host.h"

/* Threads. */

/* Must not be copied or moved between init and destroy. */
typedef struct {
    uint64_t opaque[4];
} rq_semaphore;

void rq_semaphore_init(rq_semaphore *semaphore);
void rq_semaphore_destroy(rq_semaphore *semaphore);
/* A signal handler may call this. */
void rq_semaphore_post(rq_semaphore *semaphore);
/* Both take one post. They return false, with none taken, if a signal or the time ends the wait. */
bool rq_semaphore_wait(rq_semaphore *semaphore);
bool rq_semaphore_wait_for(rq_semaphore *semaphore, double seconds);

/* Opens once, and stays open. A thread that has waited for it may destroy it at once. */
typedef struct {
    rq_semaphore opened;
} rq_latch;

void rq_latch_init(rq_latch *latch);
void rq_latch_destroy(rq_latch *latch);
void rq_latch_open(rq_latch *latch);
void rq_latch_wait(rq_latch *latch);

/* A hint that the thread should run only on that node's CPUs. */
void rq_thread_bind(pthread_t thread, const rq_numa_node *node);

/* Descriptors. Those opened here never block and are closed on exec. Opening gives -1 on failure,
 * with errno set. */

/* Wakes a thread from poll(): it is readable from a raise until the next clear. close() ends it. */
int rq_wakeup_open(void);
void rq_wakeup_raise(int wakeup);
void rq_wakeup_clear(int wakeup);

int rq_stream_socket_open(int family);
/* Unlike the others, these block. False on failure. */
bool rq_socket_pair_open(int ends[2]);
/* Has a TCP connection fail once the other machine has not answered for about that long. Data that
 * waits to be taken counts only if `with_data`. Any other descriptor is left as it is. */
void rq_socket_limit_silence(int fd, int seconds, bool with_data);
/* The event of poll() that says that a socket's peer will send no more. */
extern const short RQ_POLL_PEER_DONE;

/* Memory. Advice is only a hint, and its range starts at a page. */

typedef enum {
    RQ_ADVISE_HUGE_PAGES,
    RQ_ADVISE_READ_AHEAD, /* start to read a mapped file's pages */
    RQ_ADVISE_MAP_NOW,    /* read and map them before returning */
    RQ_ADVISE_RELEASE,    /* stop counting them as this process's; they stay readable */
} rq_memory_advice;

void rq_memory_advise(const void *start, size_t size, rq_memory_advice advice);
/* Moves pages that are in memory to a NUMA node, where the system allows it. */
void rq_memory_move(const void *start, size_t size, int node);

/* Files. */

/* Hints for the system's file cache. */
void rq_fd_read_ahead(int fd);
void rq_fd_read_at_random(int fd);
void rq_fd_uncache(int fd, uint64_t offset, uint64_t size);
/* Waits until what was written is on the disk. False on failure, with errno set. */
bool rq_fd_flush(int fd);
struct timespec rq_modified_at(const struct stat *info);

/* This process. */

/* The program's own file, without links. `out` holds PATH_MAX bytes. False if it is not found. */
bool rq_program_path(char *out);
/* Differs from call to call and from run to run. */
uint64_t rq_random_seed(void);
/* Takes a pending signal of that set, which the thread has blocked, if there is one. */
void rq_signal_discard(const sigset_t *set);
/* Has a child keep only the three standard descriptors. Returns flags for its attributes. */
short rq_spawn_close_others(posix_spawn_file_actions_t *actions);

#if defined(__x86_64__)
/* Asks for the AMX tile registers. False where the processor has none. */
bool rq_request_amx(void);
#elif defined(__aarch64__)
bool rq_has_arm_dot_products(void);
#endif

/* GNU's additions to the C library. */

/* What follows the last slash, or all of `path`. */
const char *rq_base_name(const char *path);
/* The last such byte, or NULL. */
const char *rq_find_last(const char *text, char byte, size_t size);
/* realloc that also fails if count times each overflows. */
void *rq_resize_array(void *items, size_t count, size_t each);
/* qsort whose comparison is given `user`. */
void rq_sort(void *items, size_t count, size_t each,
             int (*compare)(const void *left, const void *right, void *user), void *user);
/* strcmp that orders runs of digits as numbers. */
int rq_compare_numbered(const char *left, const char *right);

#endif
