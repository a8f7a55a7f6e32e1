#include "model/memory/plan_experts.h"

#include <strings.h>

#include "backend/offload/expert_files.h"
#include "backend/offload/host_experts.h"
#include "base/units.h"
#include "model/drafter/drafter.h"
#include "model/memory/costs.h"

/* What experts must leave free on the host, for the system and other programs. */
static const size_t HOST_RESERVE = (size_t)4 << 30;
/* What a process takes beside all that is planned: its code, stacks and tokenizer, and beside a GPU
 * the driver and the buffers that it shares with that. */
static const size_t PROCESS_BYTES = (size_t)160 << 20, GPU_PROCESS_BYTES = (size_t)3 << 29;
static const size_t MOST_CACHE_BYTES = (size_t)4 << 30, MOST_ENGRAM_BYTES = (size_t)1 << 30;

/* Each is one part in this many. */
enum {
    RESERVE_SHARE = 8, /* of the free memory, where HOST_RESERVE would be more */
    CACHE_SHARE = 8,   /* of the experts' RAM, to cache those on disk */
    ENGRAM_SHARE = 16, /* of a cap */
    PREFIX_SHARE = 32, /* of a cap, beside a GPU */
};

enum {
    CACHED_TOKENS = 3, /* the cache holds at least the picks of so many, in one layer */
    /* The system may map a whole huge page at either end of a stretch of a file that is read. */
    EDGE_BYTES_A_LAYER = 2 * (2 << 20),
};

rq_status rq_plan_placement(rq_expert_options *experts, const rq_network *network,
                            const rq_plan_request *request, rq_error *err)
{
    const char *given = request->placement;
    experts->fixed = given && strcasecmp(given, "auto") != 0;
    if (!experts->fixed && request->counts_folder)
        experts->counts = rq_path_format("%s/experts-%08x-%d.json", request->counts_folder,
                                         rq_model_signature(&network->weights[RQ_W_HEAD_NORM]),
                                         network->shape.experts);
    if (!experts->fixed || strcasecmp(given, "fixed") == 0)
        return RQ_OK;
    experts->counts = rq_path_format("%s", given);
    return rq_is_file(given)
               ? RQ_OK
               : rq_fail(err, RQ_ERR_ARGUMENT,
                         "unknown placement '%s'; choose auto or fixed, or name a file of counts",
                         given);
}

static size_t less(size_t bytes, size_t taken)
{
    return bytes - RQ_MIN(bytes, taken);
}

/* ---- What the host holds beside experts ---- */

/* Beside a GPU these are the tables that a token reads a row of, and the routers, for guesses. */
static size_t mapped_weights(const rq_plan *plan, const rq_network *network)
{
    const rq_weight_totals totals = rq_network_weigh(network);
    if (plan->on_host)
        return (size_t)(totals.total_bytes - totals.bytes[RQ_READ_PICKED]);
    size_t bytes = (size_t)totals.bytes[RQ_READ_ROW];
    for (int i = 0; i < rq_layers_and_stages(network); i++)
        bytes += rq_tensor_bytes(rq_network_weight(network, i, RQ_W_ROUTER, 0));
    return bytes;
}

/* All that counts against a cap but the experts and the device's own budget. */
static size_t fixed_bytes(const rq_plan *plan, const rq_network *network,
                          const rq_plan_request *request)
{
    rq_backend_options options = plan->options;
    options.max_rows = plan->on_host ? RQ_DECODE_ROWS : RQ_SHARED_ROWS;
    const bool tables = rq_widest_activation(network, RQ_ACT_NGRAMS);
    return (plan->on_host ? PROCESS_BYTES : GPU_PROCESS_BYTES) + mapped_weights(plan, network) +
           (size_t)EDGE_BYTES_A_LAYER * rq_layers_and_stages(network) +
           rq_host_scratch_bytes(network, &options) + (tables ? options.engram_cache : 0) +
           request->cache_ram;
}

static size_t least_cache(const rq_network *network)
{
    return (size_t)CACHED_TOKENS * network->shape.experts_used *
           (size_t)(rq_network_weigh(network).bytes[RQ_READ_PICKED] / rq_all_experts(network));
}

rq_status rq_plan_cap_host(rq_plan *plan, const rq_network *network, const rq_plan_request *request,
                           rq_error *err)
{
    const size_t cap = plan->host_cap = request->host_memory;
    if (!cap)
        return RQ_OK;
    if (request->synthetic)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--host-memory needs a model in a file; 'rorqual synth' writes one");
    if (!plan->options.engram_cache)
        plan->options.engram_cache = RQ_MIN(cap / ENGRAM_SHARE, MOST_ENGRAM_BYTES);
    const size_t needed = fixed_bytes(plan, network, request) + least_cache(network);
    if (needed > cap)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "--host-memory allows only %s, and even with its experts on disk the model "
                       "needs over %s%s",
                       rq_size((double)cap).text, rq_size((double)needed).text,
                       request->cache_ram ? ", --cache-ram included" : "");
    if (plan->on_host)
        plan->budget = RQ_MIN(plan->budget, cap - needed);
    return RQ_OK;
}

/* ---- The experts' tiers ---- */

typedef struct {
    rq_plan *plan;
    int experts; /* on the host */
    size_t bytes;
} sharing;

/* Every layer gives an equal share of its experts, so bytes go with their number. */
static void copy_as_many_as_fit(const sharing *s, size_t room)
{
    rq_plan *plan = s->plan;
    const int copied = room >= s->bytes ? s->experts : (int)(room * s->experts / s->bytes);
    plan->options.experts.copied = copied;
    plan->copied_bytes = s->experts ? s->bytes * copied / s->experts : 0;
    *(plan->options.experts.on_disk ? &plan->disk_bytes : &plan->mapped_bytes) =
        s->bytes - plan->copied_bytes;
}

/* Even if all are copied they come by way of the cache, so that the file's pages stay out. */
static void read_from_disk(const sharing *s, const rq_network *network, size_t room)
{
    rq_plan *plan = s->plan;
    rq_expert_options *o = &plan->options.experts;
    const size_t least = s->experts ? least_cache(network) : 0;
    const size_t share = room < s->bytes + least ? RQ_MIN(room / CACHE_SHARE, MOST_CACHE_BYTES) : 0;
    o->on_disk = true;
    o->cache_bytes = RQ_MAX(share, least);
    copy_as_many_as_fit(s, less(room, o->cache_bytes));
    if (plan->disk_bytes)
        rq_plan_note(plan,
                     "%s of experts do not fit in %s, so they will be read from disk as they are "
                     "needed, which is slow",
                     rq_size((double)plan->disk_bytes).text,
                     plan->host_cap ? "--host-memory" : "the free memory");
}

static size_t reserve_of(size_t free_bytes)
{
    return RQ_MIN(HOST_RESERVE, free_bytes / RESERVE_SHARE);
}

/* Weights that fit stay mapped, which takes no time to load and is shared between processes. */
static void plan_for_cpu(rq_plan *plan, const rq_network *network, const rq_plan_request *request)
{
    const sharing s = {plan, rq_all_experts(network),
                       (size_t)rq_network_weigh(network).bytes[RQ_READ_PICKED]};
    const size_t working = plan->footprint.scratch + rq_plan_cache_bytes(plan);
    const size_t others = mapped_weights(plan, network) + request->cache_ram;
    const size_t allowed = plan->host_cap
                               ? less(plan->host_cap, fixed_bytes(plan, network, request) + working)
                               : SIZE_MAX;
    const bool in_memory = request->synthetic || rq_expert_file_is_in_memory(network);
    if (s.bytes > allowed ||
        (!in_memory && s.bytes + others + plan->footprint.scratch > plan->info.free_bytes))
        read_from_disk(&s, network,
                       RQ_MIN(allowed, less(plan->info.free_bytes,
                                            reserve_of(plan->info.free_bytes) + working + others)));
    plan->host_spare = request->cache_ram;
}

static rq_status plan_beside_gpu(rq_plan *plan, const rq_network *network,
                                 const rq_plan_request *request, rq_error *err)
{
    const sharing s = {plan, plan->options.experts.on_host, plan->footprint.host_experts};
    const size_t free_bytes =
        less(plan->info.host_bytes, rq_plan_host_bytes(plan) + request->cache_ram);
    const bool fit = s.bytes + RQ_MIN(HOST_RESERVE, s.bytes) <= free_bytes;
    const size_t spare = less(free_bytes, reserve_of(plan->info.host_bytes));
    const size_t room = fit ? s.bytes : spare;
    /* The CPU's kernels cannot read a shard's columns where they lie in the file. */
    const bool mappable = !request->synthetic && !rq_network_experts(network, 0)->down.whole_cols;
    if (request->synthetic && !fit)
        return rq_fail(
            err, RQ_ERR_MEMORY,
            "the synthetic model does not fit: it leaves %s of experts on the host, where %s "
            "are free; ask for fewer --layers or --experts",
            rq_size((double)s.bytes).text, rq_size((double)free_bytes).text);
    if (plan->host_cap) {
        const size_t allowed = plan->host_cap - fixed_bytes(plan, network, request);
        const size_t prefixes = request->cache_ram ? 0 : plan->host_cap / PREFIX_SHARE;
        read_from_disk(&s, network, RQ_MIN(less(allowed, prefixes), spare));
        plan->host_spare = request->cache_ram +
                           less(allowed, plan->copied_bytes + plan->options.experts.cache_bytes);
    } else if (fit || (mappable && rq_expert_file_is_in_memory(network))) {
        /* A copy that cannot be pinned is no better than the file. */
        copy_as_many_as_fit(&s, request->unpinned && mappable ? 0 : room);
    } else {
        read_from_disk(&s, network, room);
    }
    return RQ_OK;
}

rq_status rq_plan_host_memory(rq_plan *plan, const rq_network *network,
                              const rq_plan_request *request, rq_error *err)
{
    plan->options.experts.unpinned = request->unpinned;
    if (!plan->on_host)
        return plan_beside_gpu(plan, network, request, err);
    plan_for_cpu(plan, network, request);
    return RQ_OK;
}
