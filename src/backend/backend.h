/* The seam between the model and the hardware: a table of coarse operations over a batch of rows.
 *
 * A back end owns the weights' device copy, the cache and the activations, in whatever form suits
 * it. An operation reads and writes what its arguments (operations.h) name, for the rows of the
 * current batch. It may only enqueue its work; a call that returns rq_status waits for all that is
 * queued and reports the first failure, unless it says otherwise. One thread at a time may call.
 */
#ifndef RQ_BACKEND_BACKEND_H
#define RQ_BACKEND_BACKEND_H

#include "backend/cache.h"
#include "backend/draw.h"
#include "backend/operations.h"
#include "base/error.h"
#include "base/file.h"

enum {
    /* A batch of at most RQ_DECODE_ROWS rows, in spans of at most RQ_DECODE_SPAN, is a decode step:
     * each row gets the bits that it would get alone. */
    RQ_DECODE_ROWS = 64,
    RQ_DECODE_SPAN = RQ_SPARE_SLOTS,
    RQ_MAX_LOGIT_ROWS = 64,
};

/* Consecutive tokens of one sequence. */
typedef struct {
    int tail;             /* which tail is the sequence's; no two spans of a batch share one */
    int position;         /* of the first token */
    int rows;             /* at least 1 */
    const int32_t *pages; /* the sequence's pages in order, through that of the span's last token */
    /* Just past the sequence's earlier tokens, so that earlier[-1] is the one before the span.
     * Engram reads the last RQ_NGRAM - 1, or as many as there are. */
    const int32_t *earlier;
} rq_span;

/* The rows are the spans' tokens, one span after another. */
typedef struct {
    const int32_t *tokens;
    int rows;
    const rq_span *spans;
    int span_count;
} rq_batch;

/* A batch whose spans have no pages is a decode step through the drafter's stages alone. Each span
 * then has a block of rows. */
RQ_SHARED bool rq_is_for_drafter(const rq_batch *batch)
{
    return !batch->spans->pages;
}

/* The positions whose window rows a token attends to. */
typedef struct {
    int first, count;
} rq_window;

RQ_SHARED rq_window rq_window_of(const rq_network *network, const rq_span *span, int position)
{
    const bool drafting = !span->pages, block = drafting && network->draft.sees_block;
    const int earliest = drafting && network->draft.pairs_with_previous ? 1 : 0;
    const int first = RQ_MAX((block ? span->position : position + 1) - RQ_WINDOW, earliest);
    const rq_window window = {first, (block ? span->position + span->rows : position + 1) - first};
    return window;
}

typedef enum { RQ_TAILS, RQ_PAGES } rq_cache_part;

/* Bytes of one tail or one page. */
typedef struct {
    rq_cache_part part;
    int index;
    size_t offset, size;
} rq_cache_range;

/* One kind of stage, summed over the layers of a step. */
typedef struct {
    const char *name;
    double seconds;
    double bytes, flops; /* the least that it must read and compute */
} rq_stage_time;

/* A drafted token. Its confidence, from 0 to 1, is the sigmoid of DSpark's own head, or for MTP the
 * token's probability under the bare logits. */
typedef struct {
    int32_t token;
    float confidence;
} rq_guess;

/* Of the experts that a GPU leaves on the host, since it was opened. */
typedef struct {
    uint64_t host_picks; /* that the CPU computed */
    uint64_t crossings;  /* of a picked one, over the bus, to be computed on the GPU */
    uint64_t swaps;      /* of one on the host with one on the GPU */
    uint64_t disk_bytes; /* read from disk */
} rq_host_traffic;

typedef struct rq_backend rq_backend;

typedef struct {
    void (*close)(rq_backend *be);

    /* Makes `batch` current; it must stay valid until `end`. A caller that will enqueue the same
     * operations as in its other steps of the same nonzero `replay_key`, with no `get` or `put`
     * among them, may be told (true) that the back end has them on record: it then goes straight to
     * `end`. */
    bool (*begin)(rq_backend *be, const rq_batch *batch, int replay_key);
    void (*end)(rq_backend *be);

    /* tokens -> STREAMS */
    void (*embed)(rq_backend *be);
    void (*mix)(rq_backend *be, const rq_mix_args *args);
    void (*multiply)(rq_backend *be, const rq_multiply_args *args);
    void (*store)(rq_backend *be, const rq_store_args *args);
    void (*select)(rq_backend *be, const rq_select_args *args);
    void (*attend)(rq_backend *be, const rq_attend_args *args);
    void (*route)(rq_backend *be, const rq_route_args *args);
    /* OUTPUT += each of EXPERT_OUTPUTS times its PICK_WEIGHTS. The next `mix` may do it. */
    void (*sum_experts)(rq_backend *be);

    /* After `end`, any number of times: INPUT of the named rows -> the logit rows from 0. */
    void (*head)(rq_backend *be, const int32_t *rows, int count);
    /* tokens[i] is drawn from logit row i, which stays as it is. */
    rq_status (*draw)(rq_backend *be, int32_t *tokens, const rq_draw *draws, int count,
                      rq_error *err);
    /* Copies out logit rows: [count][vocab]. */
    rq_status (*logits)(rq_backend *be, float *out, int first, int count, rq_error *err);
    rq_status (*finish)(rq_backend *be, rq_error *err);

    /* What a drafter needs beside the ordinary layer. */
    void (*tap)(rq_backend *be, const rq_tap_args *args);
    void (*join)(rq_backend *be, const rq_join_args *args);
    void (*remember)(rq_backend *be, const rq_remember_args *args);
    /* After the `end` of a drafter's batch: INPUT, STREAMS, CONTROLS -> a logit row and a guess for
     * each row. Row i of span s is drawn by draws[s], i positions on. The token before it is the
     * span's own or, past the first row, the last guess. */
    rq_status (*guess)(rq_backend *be, rq_guess *out, const rq_guess_args *args,
                       const rq_draw *draws, rq_error *err);

    /* Copy an activation of `layer`, for all rows of the batch, out or in. */
    rq_status (*get)(rq_backend *be, void *out, int layer, rq_activation which, rq_error *err);
    rq_status (*put)(rq_backend *be, const void *in, int layer, rq_activation which, rq_error *err);

    /* These three only enqueue. The host's bytes must stay until a call that waits. */
    void (*cache_read)(rq_backend *be, void *out, rq_cache_range range);
    void (*cache_write)(rq_backend *be, const void *in, rq_cache_range range);
    void (*cache_copy)(rq_backend *be, rq_cache_part part, int to, int from);

    /* Measures how fast this device reads its memory, in bytes a second. */
    rq_status (*bandwidth)(rq_backend *be, double *out, rq_error *err);
    /* With the `profile` option: the stages since the last `begin`. Returns how many it wrote. */
    int (*profile)(rq_backend *be, rq_stage_time *out, int capacity);
    /* After a call that waits. */
    rq_host_traffic (*traffic)(rq_backend *be);

    /* What V4.1 adds. */
    void (*store_index)(rq_backend *be, const rq_store_index_args *args);
    void (*look_up)(rq_backend *be, const rq_look_up_args *args);
    void (*recall)(rq_backend *be, const rq_recall_args *args);
    /* A hint, outside `begin` and `end`: `look_up` will soon be asked for these tokens. The spans
     * need no tail or pages, and nothing of the batch need outlast the call. */
    void (*expect)(rq_backend *be, const rq_batch *batch);

    /* What tensor parallelism adds. Both may be NULL. */
    /* With the option `peers`: OUTPUT = the sum of every rank's OUTPUT. */
    void (*sum)(rq_backend *be);
    /* Before `begin`, on the first of several ranks: starts the same pass on the others. Returns
     * this rank's shard of `network`, which the pass then runs. All ranks must agree on whether it
     * `replays`, which is to have a `replay_key`. */
    const rq_network *(*lead)(rq_backend *be, const rq_network *network, const rq_batch *batch,
                              bool skips, bool replays);
} rq_backend_ops;

/* Each back end's own state begins with this. */
struct rq_backend {
    const rq_backend_ops *ops;
};

/* Where the routed experts are: see backend/offload/placement.h. Counts are over all layers and
 * stages. The CPU back end has them all on the host, and heeds the rest only if `on_disk` is set.
 */
typedef struct {
    int on_host; /* that a GPU has no room for */
    int copied;  /* of those, into RAM, where a GPU can read them directly */
    bool fixed;  /* else busy ones move to a faster tier */
    /* The others are read from disk into a cache, and no expert's pages of the file are kept. Else
     * the file is in RAM anyway, and they are read where it is mapped. */
    bool on_disk;
    bool unpinned;      /* the copies may not be pinned */
    size_t cache_bytes; /* raised to hold one expert */
    /* Counts of picks to start from, or empty. Unless the placement is fixed, the file may be
     * missing, and is kept up to date. */
    rq_path counts;
} rq_expert_options;

/* The other ranks, for a back end that holds only a shard of a network: see model/shard.h. All make
 * the same calls in the same order. Whoever made the peers reports a failure, which leaves the
 * values undefined. */
typedef struct rq_peers rq_peers;
struct rq_peers {
    int rank, count;

    /* For the CPU. Replaces [rows][width] by their sum over all ranks, with the same bits on each.
     * Outside `prefill`, a row's bits do not depend on the others. */
    void (*sum)(rq_peers *peers, float *values, int rows, bool prefill);

    /* For CUDA: collectives on device memory, which are enqueued on `stream`. Part r of `in` gets
     * `count` values from rank r: all of its `out`, or the part of that which is for this rank. */
    void (*all_gather)(rq_peers *peers, float *in, const float *out, size_t count, void *stream);
    void (*all_to_all)(rq_peers *peers, float *in, const float *out, size_t count, void *stream);
    /* Of RQ_F32 or RQ_BF16, in place. The order of the sum may depend on `count`. */
    void (*all_reduce)(rq_peers *peers, void *values, rq_type type, size_t count, void *stream);
};

typedef struct {
    int device_number; /* as in rq_device_info */
    bool exact;        /* float32 products, and no rounding but that of cached rows */
    bool fp8;          /* Hopper: prefill multiplies FP4 experts in FP8. Not with `exact` */
    bool plain;        /* CPU: use only the plain C twins */
    bool profile;      /* time each stage */
    int threads;       /* on the host; 0 takes what the process may use */
    int max_rows;      /* in a batch; at least RQ_DECODE_ROWS */
    int context;       /* positions in a sequence */
    int tails, pages;
    rq_expert_options experts;
    size_t engram_cache; /* bytes of Engram's rows that the host may keep; 0 takes a usual size */
    /* CUDA: behave as a smaller card would, to test for one. 0 takes the device's own figure. */
    int processors, shared_memory;
    bool unified;         /* as in rq_device_info */
    rq_progress progress; /* of loading, in bytes */
    /* Hears what the user should know, but only loading can find out. It may be NULL. */
    void (*notify)(const char *message);
    rq_peers *peers; /* NULL for a whole network */
} rq_backend_options;

typedef struct {
    char name[128];
    size_t free_bytes;  /* what a back end may take now */
    int preferred_rows; /* the batch size past which prefill gains little */
    size_t host_bytes;  /* beside a GPU, the host's free memory */
    bool unified;       /* the GPU has no memory of its own: what it takes, the host loses */
    int number;         /* among the devices of its kind */
    char details[160];  /* for a bug report: the hardware, the driver, and the form of the code */
    char notice[400];   /* what the user should know, such as why a GPU was passed over; or empty */
    double bandwidth;   /* of a GPU's memory at its peak, in bytes a second */
    int count;          /* CUDA: of the machine's cards, usable or not */
    uint64_t identity;  /* CUDA: tells the card from all others, on any machine */
} rq_device_info;

/* The device memory that `open` takes, beside tails and pages. */
typedef struct {
    size_t weights, scratch;
    size_t host_experts; /* and the bytes of those, which are not on the device */
} rq_footprint;

typedef struct {
    const char *name; /* as --device spells it */
    /* Fails, saying why, if the device cannot be used. A CUDA card becomes the thread's own. */
    rq_status (*probe)(rq_device_info *out, int number, rq_error *err);
    rq_footprint (*footprint)(const rq_network *network, const rq_backend_options *options);
    /* Takes all the memory it will ever need. `network` must outlive the back end. */
    rq_status (*open)(rq_backend **out, const rq_network *network,
                      const rq_backend_options *options, rq_error *err);
    bool shares_experts; /* it can leave some on the host */
    bool is_host;        /* it computes on the weights where they are mapped */
} rq_device;

/* Probes the device of that name, such as "cpu", "cuda" or "cuda:1". "auto" takes a GPU if it can,
 * and otherwise the CPU, with the reason in its notice. */
rq_status rq_device_find(const rq_device **out, rq_device_info *info, const char *name,
                         rq_error *err);

/* What a back end reports in place of a result that NaN or infinity has gone into. */
rq_status rq_fail_not_finite(rq_error *err);

#endif
