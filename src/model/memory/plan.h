/* The memory plan: which device runs a network, and all that it will ever allocate there. */
#ifndef RQ_MODEL_MEMORY_PLAN_H
#define RQ_MODEL_MEMORY_PLAN_H

#include "backend/backend.h"
#include "model/shard.h"

enum {
    RQ_MAX_SEQUENCES = RQ_DECODE_ROWS,
    /* A default context is not cut below this for large batches, a drafter, or the host's sake. */
    RQ_USEFUL_CONTEXT = 1 << 15,
};

/* What the pool of pages and tails must hold. */
typedef enum {
    RQ_POOL_PRIVATE, /* a whole context for each sequence, and no more */
    RQ_POOL_SMALL,   /* one context, and a little for saved prefixes */
    RQ_POOL_LARGE,   /* one context, and what else memory allows */
} rq_pool_size;

/* For tensor parallelism: see ranks/planning.h. The strings must outlast the plan's opening. */
typedef struct {
    const char *hosts;          /* that add ranks, separated by commas; NULL for none */
    const char *split;          /* all ranks' proportions, separated by commas; NULL chooses them */
    const char *program;        /* `rorqual`, for workers; by default the one on the PATH */
    const char *remote_program; /* the same on other machines; by default at the same path */
    const char *gpus;           /* this machine's cards, separated by commas; NULL chooses them */
    const char *interface_name; /* of the link between machines; by default the one that SSH used */
    bool alone;                 /* no cards are added unasked */
} rq_rank_options;

/* Zero takes the default for everything. */
typedef struct {
    const char *device; /* "auto", "cpu" or "cuda" */
    int threads;
    bool exact, fp8;
    int processors, shared_memory; /* to behave as a smaller GPU would; see rq_backend_options */
    size_t gpu_memory;             /* the most to take on a GPU */
    size_t host_memory;            /* the most that the process may have resident */
    size_t cache_ram;              /* of the host's memory, what saved prefixes must be left */
    bool unpinned;                 /* no expert may be pinned */
    int context;                   /* by default, from what fits */
    int model_context;             /* the longest that the model was made for */
    int sequences;                 /* sequences that run together; by default 1 */
    int batch_rows;                /* by default, what the device prefers and has room for */
    size_t engram_cache;           /* as in rq_backend_options */
    rq_pool_size pool;
    int pool_tokens; /* overrides `pool` for the pages; raised to one context */
    /* Of experts that the device has no room for: "auto", "fixed", or a file of counts to fix it
     * by. */
    const char *placement;
    const char *counts_folder; /* where "auto" remembers which are busy; NULL for nowhere */
    bool synthetic;            /* the weights are already in memory, and have no file */
    rq_rank_options ranks;
} rq_plan_request;

/* What differs between the plans of several ranks. */
typedef struct {
    rq_shard_range range;
    int threads;
    int on_host, copied; /* these four as in rq_expert_options */
    bool on_disk;
    size_t cache_bytes;
    size_t engram_cache;
    size_t weight_bytes; /* on its device */
    size_t copied_bytes; /* into the host's memory, of weights that are not read where mapped */
    size_t scratch_bytes;
    size_t host_expert_bytes, disk_bytes; /* that its GPU has no room for; that RAM has none for */
    size_t budget;
} rq_rank_share;

enum { RQ_ANY_CARD = -1 };

typedef struct {
    char host[256];
    int proportion;      /* as the user gave it, or 0 */
    rq_device_info info; /* with all the memory of its device and its machine */
    int machine_threads;
    rq_rank_share share;
} rq_rank_plan;

typedef struct {
    int count; /* in a plan, 0 unless there are several */
    rq_rank_plan of[RQ_MAX_RANKS];
    rq_rank_options options;
    const struct rq_model *model; /* which the workers open too */
} rq_rank_plans;

typedef struct {
    const rq_device *device;
    rq_device_info info;
    bool on_host;               /* the device is the CPU: the weights stay mapped */
    rq_backend_options options; /* for the device's `open` */
    int sequences;
    rq_footprint footprint;
    rq_cache_sizes sizes;
    size_t budget; /* the device memory that the plan could use */
    /* Of the experts that the device has no room for, by their tier. */
    size_t copied_bytes, mapped_bytes, disk_bytes;
    size_t host_cap;     /* the request's `host_memory` */
    size_t host_spare;   /* what is left under that, for saved prefixes */
    char notice[800];    /* what the user should know about the plan, or empty */
    rq_rank_plans ranks; /* with several, the rest of the plan is the first one's */
} rq_plan;

/* Reads no weights. What cannot fit is refused with RQ_ERR_MEMORY, and a remedy. */
rq_status rq_plan_make(rq_plan *out, const rq_network *network, const rq_plan_request *request,
                       rq_error *err);
/* The same for a device that is already probed, with no falling back to another. */
rq_status rq_plan_for_device(rq_plan *out, const rq_device *device, const rq_device_info *info,
                             const rq_network *network, const rq_plan_request *request,
                             rq_error *err);

/* The share of the routed experts that the plan leaves on the host, beside a GPU. */
double rq_plan_host_share(const rq_plan *plan, const rq_network *network);
/* Fewer rows would not make a prefill batch much quicker, since it waits for those experts. */
int rq_plan_least_rows(const rq_plan *plan, const rq_network *network);
/* The bytes of all tails and pages. */
size_t rq_plan_cache_bytes(const rq_plan *plan);
/* What the plan takes of the host's memory: copies of experts and their cache, and all that a GPU
 * with unified memory holds. The other ranks of the machine count too. */
size_t rq_plan_host_bytes(const rq_plan *plan);
/* What a shard must copy for a back end that is opened so. */
rq_column_copies rq_columns_to_copy(const rq_device *device, const rq_backend_options *options);
/* Adds to the plan's notice. */
void rq_plan_note(rq_plan *plan, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
