#include "backend/cpu/tiers.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

enum {
    PICK_PARTS = 8, /* a prompt's pick counts for one part in this many of a reply's */
    REVIEW_STEPS = 8,
};

/* Moves may take this share of the time, and at most about this long at once. */
static const double MOVE_SHARE = 0.1, LONGEST_PAUSE = 0.1;
static const double REMEMBER_SECONDS = 300;

struct rq_cpu_tiers {
    const rq_network *network;
    const rq_expert_options *options;
    rq_placement placement;
    rq_host_experts *experts;
    int unreviewed_steps;
    double reviewed_at, remembered_at;
    uint64_t picks;
    uint32_t counts[]; /* one layer's after another, since the last review */
};

static void take_counts(rq_cpu_tiers *tiers)
{
    rq_placement_count(&tiers->placement, tiers->counts, 1.0F / PICK_PARTS);
    memset(tiers->counts, 0, rq_all_experts(tiers->network) * sizeof *tiers->counts);
    tiers->unreviewed_steps = 0;
}

static void remember(rq_cpu_tiers *tiers)
{
    if (tiers->options->counts.text[0] && !tiers->options->fixed)
        rq_placement_save(&tiers->placement, tiers->options->counts.text, NULL);
    tiers->remembered_at = rq_seconds();
}

/* Counts that were only remembered can be done without. */
static rq_status start(rq_cpu_tiers *tiers, rq_backend_options options, rq_pool *pool,
                       rq_error *err)
{
    const char *counts = options.experts.counts.text;
    options.experts.on_host = rq_all_experts(tiers->network);
    options.max_rows = RQ_DECODE_ROWS; /* the work comes with buffers of its own */
    RQ_TRY(rq_placement_init(&tiers->placement, tiers->network, options.experts.on_host, err));
    const rq_status loaded = counts[0] ? rq_placement_load(&tiers->placement, counts, err) : RQ_OK;
    if (options.experts.fixed)
        RQ_TRY(loaded);
    return rq_host_experts_open(&tiers->experts, tiers->network, &tiers->placement, &options, pool,
                                err);
}

rq_status rq_cpu_tiers_open(rq_cpu_tiers **out, const rq_network *network,
                            const rq_backend_options *options, rq_pool *pool, rq_error *err)
{
    rq_cpu_tiers *tiers = *out =
        calloc(1, sizeof *tiers + rq_all_experts(network) * sizeof *tiers->counts);
    if (!tiers)
        return rq_fail_memory(err);
    tiers->network = network;
    tiers->options = &options->experts;
    const rq_status status = start(tiers, *options, pool, err);
    tiers->reviewed_at = tiers->remembered_at = rq_seconds();
    if (status != RQ_OK) {
        rq_cpu_tiers_close(tiers);
        *out = NULL;
    }
    return status;
}

void rq_cpu_tiers_close(rq_cpu_tiers *tiers)
{
    if (!tiers)
        return;
    if (tiers->picks) {
        take_counts(tiers);
        remember(tiers);
    }
    rq_host_experts_close(tiers->experts);
    rq_placement_free(&tiers->placement);
    free(tiers);
}

static rq_status review(rq_cpu_tiers *tiers, rq_error *err)
{
    const double seconds = RQ_MIN(MOVE_SHARE * (rq_seconds() - tiers->reviewed_at), LONGEST_PAUSE);
    take_counts(tiers);
    RQ_TRY(rq_host_experts_rebalance(tiers->experts, seconds, NULL, err));
    tiers->reviewed_at = rq_seconds();
    if (tiers->reviewed_at - tiers->remembered_at > REMEMBER_SECONDS)
        remember(tiers);
    return RQ_OK;
}

rq_status rq_cpu_tiers_begin(rq_cpu_tiers *tiers, const rq_batch *batch, rq_error *err)
{
    if (!tiers->options->fixed && tiers->unreviewed_steps >= REVIEW_STEPS)
        RQ_TRY(review(tiers, err));
    tiers->unreviewed_steps += batch->rows <= RQ_DECODE_ROWS ? 1 : REVIEW_STEPS;
    if (!rq_is_for_drafter(batch))
        rq_host_experts_expect_tokens(tiers->experts, batch->tokens, batch->rows);
    return RQ_OK;
}

rq_status rq_cpu_tiers_apply(rq_cpu_tiers *tiers, const rq_host_work *work, rq_error *err)
{
    const int picks = work->rows * tiers->placement.layers[work->layer].experts_used;
    uint32_t *counts = tiers->counts + rq_experts_before(tiers->network, work->layer);
    for (int i = 0; i < picks; i++)
        counts[work->picks[i]] += work->team->prefill ? 1 : PICK_PARTS;
    tiers->picks += picks;
    return rq_host_experts_apply(tiers->experts, work, err);
}

rq_host_traffic rq_cpu_tiers_traffic(const rq_cpu_tiers *tiers)
{
    return (rq_host_traffic){.host_picks = tiers->picks,
                             .swaps = rq_host_moves(tiers->experts),
                             .disk_bytes = rq_host_disk_bytes(tiers->experts)};
}
