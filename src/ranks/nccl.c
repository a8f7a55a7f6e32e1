/* NCCL's calls block, and a collective waits on the GPU for ever if a peer has gone. So each link
 * has a *watcher*: a thread that joins the other ranks, looks out for errors, and ends the waits.
 */
#include "ranks/nccl.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/os.h"
#include "ranks/interfaces.h"

/* ---- The library ---- */

/* What is used of nccl.h, which is the same in every NCCL 2. A call returns 0 on success. */
enum { NCCL_SUM = 0, NCCL_F32 = 7, NCCL_BF16 = 9, OLDEST_NCCL = 21800 };

typedef struct {
    char bytes[128];
} nccl_id;

static struct {
    int (*get_version)(int *version);
    const char *(*error_string)(int result);
    const char *(*last_error)(void *comm);
    int (*get_unique_id)(nccl_id *id);
    int (*init_rank)(void **comm, int count, nccl_id id, int rank);
    int (*get_async_error)(void *comm, int *result);
    int (*abort)(void *comm);
    int (*all_gather)(const void *out, void *in, size_t count, int type, void *comm, void *stream);
    int (*all_reduce)(const void *out, void *in, size_t count, int type, int operation, void *comm,
                      void *stream);
    int (*send)(const void *out, size_t count, int type, int peer, void *comm, void *stream);
    int (*receive)(void *in, size_t count, int type, int peer, void *comm, void *stream);
    int (*group_start)(void);
    int (*group_end)(void);
    rq_error failure; /* of opening it */
} nccl;

static void open_library(void)
{
    const struct {
        void *slot;
        const char *name;
    } calls[] = {
        {&nccl.get_version, "ncclGetVersion"},
        {&nccl.error_string, "ncclGetErrorString"},
        {&nccl.last_error, "ncclGetLastError"},
        {&nccl.get_unique_id, "ncclGetUniqueId"},
        {&nccl.init_rank, "ncclCommInitRank"},
        {&nccl.get_async_error, "ncclCommGetAsyncError"},
        {&nccl.abort, "ncclCommAbort"},
        {&nccl.all_gather, "ncclAllGather"},
        {&nccl.all_reduce, "ncclAllReduce"},
        {&nccl.send, "ncclSend"},
        {&nccl.receive, "ncclRecv"},
        {&nccl.group_start, "ncclGroupStart"},
        {&nccl.group_end, "ncclGroupEnd"},
    };
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    if (!library) {
        rq_error_set(&nccl.failure, RQ_ERR_UNSUPPORTED,
                     "several GPUs need NVIDIA's NCCL; install libnccl2, or add its folder to "
                     "LD_LIBRARY_PATH (%s)",
                     dlerror());
        return;
    }
    bool complete = true;
    for (size_t i = 0; i < RQ_COUNT(calls); i++) {
        const void *address = dlsym(library, calls[i].name);
        memcpy(calls[i].slot, (const void *)&address, sizeof address);
        complete &= address != NULL;
    }
    int version = 0;
    if (!complete || nccl.get_version(&version) != 0 || version < OLDEST_NCCL)
        rq_error_set(&nccl.failure, RQ_ERR_UNSUPPORTED,
                     "several GPUs need NCCL 2.18 or later, and libnccl.so.2 is older");
}

rq_status rq_nccl_find(rq_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return nccl.failure.status == RQ_OK
               ? RQ_OK
               : rq_fail(err, nccl.failure.status, "%s", nccl.failure.message);
}

static rq_status outcome(int result, rq_error *err)
{
    if (!result)
        return RQ_OK;
    const char *detail = nccl.last_error(NULL);
    return rq_fail(err, RQ_ERR_DEVICE, "NCCL says: %s",
                   detail && detail[0] ? detail : nccl.error_string(result));
}

/* ---- The link ---- */

static const double POLL_SECONDS = 0.02, JOIN_SECONDS = 120;
/* A call that takes longer is waiting for a peer or for the GPU, which only aborting ends. */
static const double CALL_SECONDS = 1;

typedef enum { UNSTARTED, JOINING, JOINED, DISOWNED } watcher_state;

typedef struct {
    rq_link link;
    rq_nccl_options options;
    nccl_id id;
    void *comm;
    rq_error refusal; /* why it could not join */

    pthread_t watcher;
    _Atomic watcher_state state; /* a watcher that is disowned while it joins frees the link */
    rq_semaphore joined, woken;
    /* Aborting frees `comm`, so no call begins after `aborted`, and the watcher waits for one that
     * has begun. */
    atomic_bool aborted, in_call;
} nccl_link;

static void free_link(nccl_link *n)
{
    rq_semaphore_destroy(&n->joined);
    rq_semaphore_destroy(&n->woken);
    free(n);
}

static void abort_link(rq_link *link)
{
    nccl_link *n = (nccl_link *)link;
    n->aborted = true;
    rq_semaphore_post(&n->woken);
}

/* An aborted step reports success, so the listener must hear first. */
static void give_up(nccl_link *n, const char *reason)
{
    if (!n->aborted)
        n->link.listener.lost(n->link.listener.user, RQ_UNKNOWN_RANK, reason);
    abort_link(&n->link);
}

/* ---- The watcher ---- */

static rq_status join(nccl_link *n, rq_error *err)
{
    const rq_nccl_options *o = &n->options;
    void *comm = NULL;
    RQ_TRY(o->device->probe(&(rq_device_info){0}, o->device_number, err));
    RQ_TRY(outcome(nccl.init_rank(&comm, o->count, n->id, o->rank), err));
    n->comm = comm;
    return RQ_OK;
}

static void watch_until_aborted(nccl_link *n)
{
    for (; !n->aborted; rq_semaphore_wait_for(&n->woken, POLL_SECONDS)) {
        rq_error why;
        int result = 0;
        nccl.get_async_error(n->comm, &result);
        if (outcome(result, &why) != RQ_OK)
            give_up(n, why.message);
    }
    for (const double end = rq_seconds() + CALL_SECONDS; n->in_call && rq_seconds() < end;)
        rq_semaphore_wait_for(&n->woken, POLL_SECONDS);
}

static void *watch(void *user)
{
    nccl_link *n = user;
    const bool joined = join(n, &n->refusal) == RQ_OK;
    const bool disowned = atomic_exchange(&n->state, JOINED) == DISOWNED;
    rq_semaphore_post(&n->joined);
    if (joined) {
        watch_until_aborted(n);
        nccl.abort(n->comm); /* it ends the GPU's waits at once, but returns only once every
                                recorded step has been destroyed */
    }
    if (disowned)
        free_link(n);
    return NULL;
}

/* ---- Collectives ---- */

static bool begin_call(nccl_link *n, bool prefill, size_t bytes_sent)
{
    rq_link_count_exchange(&n->link, prefill, bytes_sent);
    n->in_call = true;
    if (!n->aborted)
        return true;
    n->in_call = false;
    return false;
}

static void end_call(nccl_link *n, int result)
{
    rq_error why;
    n->in_call = false;
    if (outcome(result, &why) != RQ_OK)
        give_up(n, why.message);
}

static void all_gather(rq_peers *peers, float *in, const float *out, size_t count, void *stream)
{
    nccl_link *n = (nccl_link *)peers;
    if (begin_call(n, false, (peers->count - 1) * count * sizeof *out))
        end_call(n, nccl.all_gather(out, in, count, NCCL_F32, n->comm, stream));
}

static void all_to_all(rq_peers *peers, float *in, const float *out, size_t count, void *stream)
{
    nccl_link *n = (nccl_link *)peers;
    if (!begin_call(n, false, (peers->count - 1) * count * sizeof *out))
        return;
    int result = nccl.group_start();
    for (int peer = 0; !result && peer < peers->count; peer++) {
        result = nccl.send(out + peer * count, count, NCCL_F32, peer, n->comm, stream);
        if (!result)
            result = nccl.receive(in + peer * count, count, NCCL_F32, peer, n->comm, stream);
    }
    const int ended = nccl.group_end();
    end_call(n, result ? result : ended);
}

/* Its bytes are counted as those of a ring. */
static void all_reduce(rq_peers *peers, void *values, rq_type type, size_t count, void *stream)
{
    nccl_link *n = (nccl_link *)peers;
    const size_t bytes = count * (type == RQ_F32 ? sizeof(float) : sizeof(uint16_t));
    if (begin_call(n, true, 2 * bytes * (peers->count - 1) / peers->count))
        end_call(n, nccl.all_reduce(values, values, count, type == RQ_F32 ? NCCL_F32 : NCCL_BF16,
                                    NCCL_SUM, n->comm, stream));
}

/* ---- Opening ---- */

/* NCCL reads these once in a process. */
static rq_status configure(const rq_nccl_options *o, const char *address, rq_error *err)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static rq_address first;
    rq_interface_name name;
    RQ_TRY(rq_interface_at(&name, address, err));
    pthread_mutex_lock(&lock);
    if (!first.text[0]) {
        snprintf(first.text, sizeof first.text, "%s", address);
        setenv("NCCL_SOCKET_IFNAME", rq_path_format("=%s", name.text).text, true);
        setenv("NCCL_SOCKET_FAMILY", strchr(address, ':') ? "AF_INET6" : "AF_INET", true);
        setenv("NCCL_RAS_ENABLE", "0", true); /* a port for monitoring */
        unsetenv("NCCL_COMM_ID");             /* it would make the ranks' secret a constant */
        if (strcmp(address, RQ_LOOPBACK) == 0) {
            setenv("NCCL_NET", "Socket", true);
            setenv("NCCL_IB_DISABLE", "1", true);
        }
        if (o->shared_cards) /* which it allows only if it takes them for several machines' */
            setenv("NCCL_HOSTID", rq_path_format("rorqual-rank-%d", o->rank).text, true);
    }
    pthread_mutex_unlock(&lock);
    return strcmp(first.text, address) == 0
               ? RQ_OK
               : rq_fail(err, RQ_ERR_UNSUPPORTED,
                         "this process has used NCCL on %s, and cannot move it to %s", first.text,
                         address);
}

/* Only the first rank has endpoints, which are all NCCL's one id. */
static rq_status listen_on(rq_link *link, rq_endpoint *own, const char *address, rq_error *err)
{
    nccl_link *n = (nccl_link *)link;
    RQ_TRY(configure(&n->options, address, err));
    if (link->peers.rank)
        return RQ_OK;
    RQ_TRY(outcome(nccl.get_unique_id(&n->id), err));
    for (int rank = 1; rank < link->peers.count; rank++) {
        own[rank].size = sizeof n->id;
        memcpy(own[rank].bytes, &n->id, sizeof n->id);
    }
    return RQ_OK;
}

static rq_status await_watcher(nccl_link *n, const rq_endpoint *first, rq_error *err)
{
    if (n->link.peers.rank) {
        if (first->size != sizeof n->id)
            return rq_fail(err, RQ_ERR_FORMAT, "rank 0's endpoint is not one of NCCL's");
        memcpy(&n->id, first->bytes, sizeof n->id);
    }
    n->state = JOINING;
    if (pthread_create(&n->watcher, NULL, watch, n) != 0) {
        n->state = UNSTARTED;
        return rq_fail(err, RQ_ERR_MEMORY, "cannot start a thread");
    }
    for (const double end = rq_seconds() + JOIN_SECONDS;
         !rq_semaphore_wait_for(&n->joined, POLL_SECONDS);)
        if (n->aborted || rq_seconds() > end)
            return rq_fail(
                err, RQ_ERR_DEVICE,
                "NCCL has not connected the ranks in %.0f s; is a firewall between them?",
                JOIN_SECONDS);
    return n->comm ? RQ_OK : rq_fail(err, n->refusal.status, "%s", n->refusal.message);
}

static void connect_all(rq_link *link, const rq_endpoint *theirs)
{
    rq_error why;
    if (await_watcher((nccl_link *)link, &theirs[0], &why) != RQ_OK)
        give_up((nccl_link *)link, why.message);
}

/* Nothing can end NCCL's wait for a rank that will never join. */
static void close_link(rq_link *link)
{
    nccl_link *n = (nccl_link *)link;
    const pthread_t watcher = n->watcher;
    abort_link(link);
    const watcher_state state = atomic_exchange(&n->state, DISOWNED);
    if (state == JOINING) {
        pthread_detach(watcher);
        return;
    }
    if (state == JOINED)
        pthread_join(watcher, NULL);
    free_link(n);
}

rq_status rq_nccl_open(rq_link **out, const rq_nccl_options *options, rq_error *err)
{
    static const rq_link_ops OPS = {listen_on, connect_all, abort_link, close_link};
    *out = NULL;
    RQ_TRY(rq_nccl_find(err));
    nccl_link *n = calloc(1, sizeof *n);
    if (!n)
        return rq_fail_memory(err);
    n->link = (rq_link){{options->rank, options->count, NULL, all_gather, all_to_all, all_reduce},
                        &OPS,
                        .listener = options->listener};
    n->options = *options;
    rq_semaphore_init(&n->joined);
    rq_semaphore_init(&n->woken);
    *out = &n->link;
    return RQ_OK;
}
