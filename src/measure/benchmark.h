/* Timing prefill and decode, through the same calls on the back end as the scheduler makes. */
#ifndef RQ_MEASURE_BENCHMARK_H
#define RQ_MEASURE_BENCHMARK_H

#include "model/memory/costs.h"
#include "model/memory/plan.h"

enum {
    /* A sequence needs room past its depth for the timed tokens, and for this many untimed ones. */
    RQ_BENCH_SPARE_TOKENS = 32,
    RQ_BENCH_MAX_STAGES = 64,
};

typedef struct rq_benchmark rq_benchmark;

typedef struct {
    int depth; /* tokens that each sequence starts with */
    int sequences;
    int tokens; /* that each sequence reads, or decodes */
    bool cold;  /* after the warm-up, Engram's tables leave the system's file cache */
} rq_bench_case;

typedef struct {
    double seconds;
    rq_cost least;           /* bytes for decode, operations for prefill */
    double distinct_experts; /* decode: what one step used in a layer, on average */
    double host_share;       /* decode: of the picks, those that the CPU computed for a GPU */
    uint64_t swaps;          /* decode: of experts between the two, so far */
    double disk_bytes;       /* of experts */
    /* With the back end's `profile` option: the stages of the last step or batch, and its rows. */
    rq_stage_time stages[RQ_BENCH_MAX_STAGES];
    int stage_count, stage_rows;
} rq_bench_result;

/* Means over a case's tokens, each for all sequences together. */
typedef struct {
    int drafts;           /* checked for each sequence; 0 if the step has no room for any */
    double plain_seconds; /* a step of the model with no drafter */
    double idle_seconds;  /* the same, keeping the drafter's windows up to date */
    double draft_seconds, check_seconds; /* the two halves of a round */
} rq_bench_round;

/* `be` was opened as `plan` says, with RQ_POOL_PRIVATE. Fills its cache up to `depth`. */
rq_status rq_benchmark_open(rq_benchmark **out, rq_backend *be, const rq_network *network,
                            const rq_plan *plan, int depth, rq_error *err);
void rq_benchmark_close(rq_benchmark *bench);

/* Fails if a few tokens at `depth` crowd onto the same experts: that would flatter the speed. */
rq_status rq_benchmark_check_routing(rq_benchmark *bench, int depth, rq_error *err);

/* Both warm up first, and fail if a logit is not finite. */
rq_status rq_benchmark_prefill(rq_bench_result *out, rq_benchmark *bench, rq_bench_case run,
                               rq_error *err);
rq_status rq_benchmark_decode(rq_bench_result *out, rq_benchmark *bench, rq_bench_case run,
                              rq_error *err);
/* Rounds that draft up to `drafts` tokens, check them and take them back, in turn with plain steps.
 * Without a drafter the drafts are random, and cost nothing to make. */
rq_status rq_benchmark_rounds(rq_bench_round *out, rq_benchmark *bench, rq_bench_case run,
                              int drafts, rq_error *err);

#endif
