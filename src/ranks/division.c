#include "ranks/division.h"

#include <string.h>

#include "base/units.h"
#include "model/memory/costs.h"

/* Of a card: what is left for NCCL, and what the driver takes for each process after the first. */
static const size_t NCCL_BYTES = (size_t)768 << 20, PROCESS_BYTES = (size_t)1 << 30;

typedef struct {
    const rq_device *device;
    const rq_rank_plans *roster;
    const rq_network *network;
    const rq_plan_request *request;
    int proportions[RQ_UNIT_KINDS][RQ_MAX_RANKS];
} division;

static size_t less(size_t bytes, size_t taken)
{
    return bytes - RQ_MIN(bytes, taken);
}

/* ---- What ranks have in common ---- */

typedef bool rank_relation(const rq_rank_plan *a, const rq_rank_plan *b);

static bool same_machine(const rq_rank_plan *a, const rq_rank_plan *b)
{
    return strcmp(a->host, b->host) == 0;
}

/* A CPU has no identity but its machine's. */
static bool same_device(const rq_rank_plan *a, const rq_rank_plan *b)
{
    return a->info.identity ? a->info.identity == b->info.identity : same_machine(a, b);
}

static int ranks_on_device(const rq_rank_plans *ranks, int rank)
{
    int count = 0;
    for (int other = 0; other < ranks->count; other++)
        count += same_device(&ranks->of[rank], &ranks->of[other]);
    return count;
}

bool rq_ranks_share_cards(const rq_rank_plans *ranks)
{
    for (int rank = 0; rank < ranks->count; rank++)
        if (ranks->of[rank].info.identity && ranks_on_device(ranks, rank) > 1)
            return true;
    return false;
}

/* Of something that `rank` has in common with others, from 0 to 1. They divide it as they do the
 * experts, in their order. */
typedef struct {
    double start, end;
} portion;

static portion portion_of(const division *d, int rank, rank_relation *together)
{
    const int *proportions = d->proportions[RQ_EXPERT_UNITS];
    double before = 0, total = 0;
    for (int other = 0; other < d->roster->count; other++) {
        const int part =
            together(&d->roster->of[rank], &d->roster->of[other]) ? proportions[other] : 0;
        before += other < rank ? part : 0;
        total += part;
    }
    return (portion){before / total, (before + proportions[rank]) / total};
}

static size_t bytes_in(portion p, size_t whole)
{
    return (size_t)((double)whole * (p.end - p.start));
}

static int machine_threads(const division *d, int rank)
{
    return d->request->threads ? d->request->threads : d->roster->of[rank].machine_threads;
}

/* What the plans of all the ranks on its device may take. */
static size_t device_bytes(const division *d, int rank)
{
    const size_t free_bytes = d->roster->of[rank].info.free_bytes;
    const size_t ranks = ranks_on_device(d->roster, rank);
    return d->device->is_host ? free_bytes
                              : less(free_bytes, ranks * NCCL_BYTES + (ranks - 1) * PROCESS_BYTES);
}

/* ---- One rank's plan ---- */

static rq_status plan_shard(rq_plan *plan, const division *d, int rank, const rq_shard *shard,
                            rq_error *err)
{
    const portion machine = portion_of(d, rank, same_machine);
    const int threads = machine_threads(d, rank);
    rq_device_info info = d->roster->of[rank].info;
    info.free_bytes = bytes_in(portion_of(d, rank, same_device), device_bytes(d, rank));
    info.host_bytes = bytes_in(machine, info.host_bytes);
    info.notice[0] = '\0';

    rq_plan_request request = *d->request;
    request.threads =
        RQ_MAX((int)(threads * machine.end + 0.5) - (int)(threads * machine.start + 0.5), 1);
    if (request.host_memory)
        request.host_memory = RQ_MAX(bytes_in(machine, request.host_memory), 1);
    request.cache_ram = rank ? 0 : request.cache_ram;
    RQ_TRY(rq_plan_for_device(plan, d->device, &info, &shard->network, &request, err));

    const size_t copied = rq_shard_copy_bytes(shard, rq_columns_to_copy(d->device, &plan->options));
    if (plan->on_host && copied >= info.free_bytes)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "its shard does not fit: it must copy %s of weights, and can have only %s; "
                       "add machines, or change --split",
                       rq_size((double)copied).text, rq_size((double)info.free_bytes).text);
    return RQ_OK;
}

static rq_rank_share share_in(const rq_plan *plan, const rq_shard *shard)
{
    const rq_expert_options *experts = &plan->options.experts;
    const size_t copied =
        rq_shard_copy_bytes(shard, rq_columns_to_copy(plan->device, &plan->options));
    return (rq_rank_share){
        .range = shard->range,
        .threads = plan->options.threads,
        .on_host = experts->on_host,
        .copied = experts->copied,
        .on_disk = experts->on_disk,
        .cache_bytes = experts->cache_bytes,
        .engram_cache = plan->options.engram_cache,
        .weight_bytes = plan->on_host ? (size_t)rq_network_weigh(&shard->network).total_bytes
                                      : plan->footprint.weights,
        .copied_bytes = copied + plan->copied_bytes,
        .scratch_bytes = plan->footprint.scratch,
        .host_expert_bytes = plan->footprint.host_experts,
        .disk_bytes = plan->disk_bytes,
        .budget = plan->budget,
    };
}

static rq_status plan_rank(rq_plan *plan, rq_rank_share *share, const division *d, int rank,
                           rq_shard_range range, rq_error *err)
{
    rq_shard shard;
    rq_error why;
    rq_status status = rq_shard_lay_out(&shard, d->network, range, rank == 0, &why);
    if (status == RQ_OK)
        status = plan_shard(plan, d, rank, &shard, &why);
    if (status == RQ_OK)
        *share = share_in(plan, &shard);
    rq_shard_close(&shard);
    return status == RQ_OK ? RQ_OK
                           : rq_fail(err, status, "rank %d (%s): %s", rank,
                                     d->roster->of[rank].host, why.message);
}

/* ---- All ranks' plans ---- */

/* All ranks hold the whole cache and run the same batches, so the smallest plan sets both. */
static void fit_within(rq_backend_options *options, const rq_backend_options *limits)
{
    options->context = RQ_MIN(options->context, limits->context);
    options->max_rows = RQ_MIN(options->max_rows, limits->max_rows);
    options->tails = RQ_MIN(options->tails, limits->tails);
    options->pages = RQ_MIN(options->pages, limits->pages);
}

static rq_status plan_ranks(rq_plan *out, const division *d, rq_error *err)
{
    rq_rank_plans ranks = *d->roster;
    rq_shard_range ranges[RQ_MAX_RANKS], experts[RQ_MAX_RANKS];
    rq_divide_units(ranges, &d->network->shape, d->proportions[RQ_ATTENTION_UNITS], ranks.count);
    rq_divide_units(experts, &d->network->shape, d->proportions[RQ_EXPERT_UNITS], ranks.count);
    for (int rank = 0; rank < ranks.count; rank++) {
        rq_plan own;
        ranges[rank].first[RQ_EXPERT_UNITS] = experts[rank].first[RQ_EXPERT_UNITS];
        ranges[rank].end[RQ_EXPERT_UNITS] = experts[rank].end[RQ_EXPERT_UNITS];
        RQ_TRY(plan_rank(&own, &ranks.of[rank].share, d, rank, ranges[rank], err));
        if (rank == 0) {
            *out = own;
            out->notice[0] = '\0';
            rq_plan_note(out, "%s", ranks.of[0].info.notice);
        }
        fit_within(&out->options, &own.options);
        if (own.notice[0])
            rq_plan_note(out, "on rank %d (%s), %s", rank, ranks.of[rank].host, own.notice);
    }
    out->ranks = ranks;
    if (rq_ranks_share_cards(&ranks))
        rq_plan_note(out, "some ranks share a card, which is slow, and of use only for testing");
    return RQ_OK;
}

/* In megabytes a second for a card. A CPU is taken to be as fast as it has threads. */
static int speed_of(const division *d, int rank)
{
    const double speed = d->device->is_host ? 1e4 * machine_threads(d, rank)
                                            : 1e-6 * d->roster->of[rank].info.bandwidth;
    return (int)(speed / ranks_on_device(d->roster, rank)) + 1;
}

/* In mebibytes, beside the weights that are not divided. */
static int room_of(const division *d, int rank)
{
    const rq_weight_totals totals = rq_network_weigh(d->network);
    const size_t cap = d->device->is_host ? d->request->host_memory : d->request->gpu_memory;
    size_t bytes = device_bytes(d, rank) / ranks_on_device(d->roster, rank);
    bytes = cap ? RQ_MIN(bytes, cap) : bytes;
    return (int)(less(bytes, rank ? 0 : (size_t)totals.bytes[RQ_READ_FOR_LOGITS]) >> 20) + 1;
}

/* The rank that has most of its experts in a slower tier sets the pace. */
static size_t most_left_out(const rq_plan *plan)
{
    size_t most = 0;
    for (const rq_rank_plan *rank = plan->ranks.of; rank < plan->ranks.of + plan->ranks.count;
         rank++)
        most = RQ_MAX(most, rank->share.host_expert_bytes + rank->share.disk_bytes);
    return most;
}

rq_status rq_ranks_divide(rq_plan *out, const rq_device *device, const rq_rank_plans *roster,
                          const rq_network *network, const rq_plan_request *request, rq_error *err)
{
    division d = {device, roster, network, .request = request};
    const bool given = roster->of[0].proportion;
    for (int rank = 0; rank < roster->count; rank++)
        for (rq_unit_kind kind = 0; kind < RQ_UNIT_KINDS; kind++)
            d.proportions[kind][rank] = given ? roster->of[rank].proportion : speed_of(&d, rank);
    const rq_status status = plan_ranks(out, &d, err);
    if (given || (status == RQ_OK ? !most_left_out(out) : status != RQ_ERR_MEMORY))
        return status;

    rq_plan by_memory;
    for (int rank = 0; rank < roster->count; rank++)
        d.proportions[RQ_EXPERT_UNITS][rank] = room_of(&d, rank);
    if (plan_ranks(&by_memory, &d, NULL) != RQ_OK ||
        (status == RQ_OK && most_left_out(out) <= most_left_out(&by_memory)))
        return status;
    *out = by_memory;
    return RQ_OK;
}
