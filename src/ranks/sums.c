#include "ranks/sums.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/process.h"
#include "format/numbers.h"
#include "model/shard.h"

enum {
    GATHERED_ROWS = 8, /* up to here, one exchange of more bytes is quicker than two */
    BLOCK = 1024,      /* values that are added up at a time */
};

typedef struct {
    rq_link link;
    rq_sums_options options;
    const rq_carrier *carrier;
    rq_mesh *mesh;
    bool failed;
    uint8_t *received; /* the same stretch of each rank's part, one after another */
    uint16_t *rounded; /* [max_rows][width] this rank's part as BF16 */
} rq_sums;

rq_status rq_carrier_find(const rq_carrier **out, const char *program, rq_error *err)
{
    /* From the program's folder: in an installation, then in a build folder. */
    static const char *const PLACES[] = {RQ_MODULE_FOLDER, "."};
    for (size_t i = 0; i < RQ_COUNT(PLACES); i++) {
        const rq_path path =
            rq_path_format("%s/%s/rorqual-gloo.so", rq_path_parent(program).text, PLACES[i]);
        if (!rq_is_file(path.text))
            continue;
        void *module = dlopen(path.text, RTLD_NOW);
        *out = module ? dlsym(module, RQ_CARRIER_SYMBOL) : NULL;
        if (!*out)
            return rq_fail(err, RQ_ERR_UNSUPPORTED,
                           "several ranks need Gloo (Debian's libgloo0): %s", dlerror());
        if (strcmp((*out)->version, RQ_VERSION) != 0)
            return rq_fail(err, RQ_ERR_UNSUPPORTED, "%s is of release %s, and this is " RQ_VERSION,
                           path.text, (*out)->version);
        return RQ_OK;
    }
    return rq_fail(err, RQ_ERR_UNSUPPORTED,
                   "several ranks need Gloo, and %s was built without it; install Debian's "
                   "libgloo-dev and build again",
                   program);
}

static void give_up(rq_sums *s, int peer, const rq_error *why)
{
    s->failed = true;
    s->link.listener.lost(s->link.listener.user, peer, why->message);
}

/* ---- One sum ---- */

typedef struct {
    rq_sums *sums;
    bool prefill;
    uint8_t *own; /* this rank's part, which becomes the sum */
    size_t values, value_bytes;
} summing;

static bool exchange(const summing *job, const rq_transfer *transfers)
{
    rq_sums *s = job->sums;
    size_t bytes = 0;
    for (int rank = 0; rank < s->options.count; rank++)
        bytes += rank == s->options.rank ? 0 : transfers[rank].out_size;
    rq_link_count_exchange(&s->link, job->prefill, bytes);

    sigset_t signals;
    rq_error why;
    int peer = 0;
    rq_hold_pipe_signal(&signals);
    const rq_status status = s->carrier->exchange(s->mesh, transfers, &peer, &why);
    rq_drop_pipe_signal(&signals);
    if (status != RQ_OK)
        give_up(s, peer, &why);
    return status == RQ_OK;
}

static void add_part(float *total, const void *part, size_t count, size_t value_bytes)
{
    if (value_bytes == sizeof(float))
        for (size_t i = 0; i < count; i++)
            total[i] += ((const float *)part)[i];
    else
        for (size_t i = 0; i < count; i++)
            total[i] += rq_bf16_to_float(((const uint16_t *)part)[i]);
}

static void round_values(uint16_t *out, const float *in, size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = rq_float_to_bf16(in[i]);
}

/* Adds what was received to the `bytes` of this rank's part at `own`. */
static void add_received(const summing *job, uint8_t *own, size_t bytes)
{
    const rq_sums *s = job->sums;
    for (size_t at = 0; at < bytes; at += BLOCK * job->value_bytes) {
        const size_t count = RQ_MIN((bytes - at) / job->value_bytes, (size_t)BLOCK);
        float total[BLOCK] = {0};
        for (int rank = 0; rank < s->options.count; rank++)
            add_part(total, (rank == s->options.rank ? own : s->received + rank * bytes) + at,
                     count, job->value_bytes);
        if (job->value_bytes == sizeof(float))
            memcpy(own + at, total, count * sizeof(float));
        else
            round_values((uint16_t *)(own + at), total, count);
    }
}

/* An all-gather: each rank gets every part, and adds them all up. */
static void gather_and_add(const summing *job)
{
    const rq_sums *s = job->sums;
    const size_t bytes = job->values * job->value_bytes;
    rq_transfer transfers[RQ_MAX_RANKS];
    for (int rank = 0; rank < s->options.count; rank++)
        transfers[rank] = (rq_transfer){job->own, s->received + rank * bytes, bytes, bytes};
    if (exchange(job, transfers))
        add_received(job, job->own, bytes);
}

/* A reduce-scatter and an all-gather: each rank adds up one stretch, and hands that round. */
static void scatter_add_and_gather(const summing *job)
{
    const rq_sums *s = job->sums;
    const int self = s->options.rank, count = s->options.count;
    size_t starts[RQ_MAX_RANKS + 1] = {0};
    for (int rank = 0; rank <= count; rank++)
        starts[rank] = job->values * rank / count * job->value_bytes;
    uint8_t *own = job->own + starts[self];
    const size_t bytes = starts[self + 1] - starts[self];

    rq_transfer parts[RQ_MAX_RANKS], totals[RQ_MAX_RANKS];
    for (int rank = 0; rank < count; rank++) {
        uint8_t *theirs = job->own + starts[rank];
        const size_t their_bytes = starts[rank + 1] - starts[rank];
        parts[rank] = (rq_transfer){theirs, s->received + rank * bytes, their_bytes, bytes};
        totals[rank] = (rq_transfer){own, theirs, bytes, their_bytes};
    }
    if (!exchange(job, parts))
        return;
    add_received(job, own, bytes);
    exchange(job, totals);
}

/* Between two ranks, both ways send the same bytes. */
static bool gathers(const rq_sums_options *options, int rows)
{
    return rows <= GATHERED_ROWS || options->count == 2;
}

static void sum(rq_peers *peers, float *values, int rows, bool prefill)
{
    rq_sums *s = (rq_sums *)peers;
    if (s->failed)
        return;
    const bool rounds = prefill && !s->options.exact;
    const summing job = {s, prefill, rounds ? (uint8_t *)s->rounded : (uint8_t *)values,
                         (size_t)rows * s->options.width,
                         rounds ? sizeof(uint16_t) : sizeof(float)};
    if (rounds)
        round_values(s->rounded, values, job.values);
    (gathers(&s->options, rows) ? gather_and_add : scatter_add_and_gather)(&job);
    for (size_t i = 0; rounds && i < job.values; i++)
        values[i] = rq_bf16_to_float(s->rounded[i]);
}

/* ---- Opening ---- */

/* The carrier starts a thread here, which writes to sockets too. */
static rq_status listen_on(rq_link *link, rq_endpoint *own, const char *address, rq_error *err)
{
    rq_sums *s = (rq_sums *)link;
    sigset_t signals;
    rq_error why;
    rq_hold_pipe_signal(&signals);
    const rq_status status =
        s->carrier->listen(&s->mesh, own, address, s->options.rank, s->options.count, &why);
    rq_drop_pipe_signal(&signals);
    return status == RQ_OK ? RQ_OK
                           : rq_fail(err, status, "cannot listen on %s: %s", address, why.message);
}

static void connect_all(rq_link *link, const rq_endpoint *theirs)
{
    rq_sums *s = (rq_sums *)link;
    rq_error why;
    int peer = 0;
    if (s->carrier->connect(s->mesh, theirs, &peer, &why) != RQ_OK)
        give_up(s, peer, &why);
}

static void abort_link(rq_link *link)
{
    const rq_sums *s = (rq_sums *)link;
    s->carrier->abort(s->mesh);
}

static void close_link(rq_link *link)
{
    rq_sums *s = (rq_sums *)link;
    if (s->mesh)
        s->carrier->close(s->mesh);
    free(s->rounded);
    free(s->received);
    free(s);
}

rq_status rq_sums_open(rq_link **out, const rq_sums_options *options, rq_error *err)
{
    static const rq_link_ops OPS = {listen_on, connect_all, abort_link, close_link};
    const rq_carrier *carrier;
    *out = NULL;
    RQ_TRY(rq_carrier_find(&carrier, options->program, err));
    rq_sums *s = calloc(1, sizeof *s);
    if (!s)
        return rq_fail_memory(err);
    const size_t width = options->width, values = options->max_rows * width;
    const size_t from_each =
        gathers(options, options->max_rows)
            ? values
            : RQ_MAX(RQ_CEIL_DIV(values, options->count), GATHERED_ROWS * width);
    *s = (rq_sums){
        .link = {{options->rank, options->count, .sum = sum}, &OPS, .listener = options->listener},
        .options = *options,
        .carrier = carrier,
        .received = calloc(options->count * from_each, sizeof(float)),
        .rounded = calloc(values, sizeof(uint16_t))};
    if (!s->received || !s->rounded) {
        close_link(&s->link);
        return rq_fail_memory(err);
    }
    *out = &s->link;
    return RQ_OK;
}
