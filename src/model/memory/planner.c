/* Making a plan: fits the weights, the batch and the pool into what the device has. */
#include "model/memory/plan.h"

#include <stdio.h>
#include <string.h>

#include "base/units.h"
#include "model/memory/costs.h"
#include "model/memory/plan_experts.h"

enum {
    /* Resuming copies a saved tail and its part-filled page, so a pool needs room for both. */
    LEAST_SAVED = 2,
    SMALL_POOL_SAVED = 8,
    LARGE_POOL_SAVED_PER_SEQUENCE = 8,
    /* Tails get at most one part in this many of a large pool's spare memory. */
    TAIL_SHARE = 2,
    LARGE_POOL_LEAST_TOKENS = 1 << 18,
    LARGE_POOL_MOST_TOKENS = 1 << 24,
    /* Experts leave the GPU rather than that its batch gets smaller than this. */
    USEFUL_ROWS = 1024,
    /* Every batch then fetches all of those, so on any card it should be this large. */
    FETCHING_ROWS = 8192,
    ROWS_STEP = 512,
};

/* On the host, the pool competes with the mapped weights and with other programs. */
static const double HOST_SPARE_SHARE = 0.5, HOST_SPARE_LEAST = 0x1p30, HOST_SPARE_MOST = 0x1p33;
/* Beside experts that do not fit, it takes what they would use. */
static const double SHARED_SPARE_SHARE = 0.125, SHARED_SPARE_MOST = 1.5 * 0x1p30;
/* V4.1's default batch is cut to this much scratch, beside the room for experts being fetched. */
static const double V41_MOST_SCRATCH = 4e9;
/* Of unified memory, what is left for the experts that the GPU has no room for. */
static const double FILE_CACHE_SHARE = 0.125;

typedef struct {
    rq_plan *plan;
    const rq_network *network;
    const rq_plan_request *request;
} planner;

static int pages_for(int tokens)
{
    return RQ_CEIL_DIV(tokens, RQ_PAGE_TOKENS);
}

double rq_plan_host_share(const rq_plan *plan, const rq_network *network)
{
    return (double)plan->options.experts.on_host / rq_all_experts(network);
}

int rq_plan_least_rows(const rq_plan *plan, const rq_network *network)
{
    return (int)(plan->options.max_rows * rq_plan_host_share(plan, network));
}

/* Takes the footprint of the plan's options, and returns all the memory that they need. */
static size_t total_bytes(const planner *p)
{
    rq_plan *plan = p->plan;
    plan->footprint = plan->device->footprint(p->network, &plan->options);
    return plan->footprint.weights + plan->footprint.scratch + rq_plan_cache_bytes(plan);
}

/* Sets the smallest pool that serves `context`, and returns what the plan then needs. */
static size_t try_shape(const planner *p, int context, int rows)
{
    rq_backend_options *options = &p->plan->options;
    const int sequences = p->plan->sequences;
    const bool shared = p->request->pool != RQ_POOL_PRIVATE;
    options->context = context;
    options->max_rows = rows;
    options->tails = sequences + (shared ? LEAST_SAVED : 0);
    options->pages = shared ? pages_for(context) + LEAST_SAVED : sequences * pages_for(context);
    options->pages = RQ_MAX(options->pages, pages_for(p->request->pool_tokens));
    return total_bytes(p);
}

/* The longest context, in whole pages or `limit` itself, that fits in `budget`; 0 if none does. */
static int longest_context(const planner *p, int limit, int rows, size_t budget)
{
    int fitting = 0;
    for (int too_many = pages_for(limit) + 1; too_many - fitting > 1;) {
        const int pages = (fitting + too_many) / 2;
        if (try_shape(p, RQ_MIN(pages * RQ_PAGE_TOKENS, limit), rows) <= budget)
            fitting = pages;
        else
            too_many = pages;
    }
    return RQ_MIN(fitting * RQ_PAGE_TOKENS, limit);
}

/* Halves the batch until it fits beside `context`, if the user has not fixed it. */
static int batch_rows(const planner *p, int context)
{
    if (p->request->batch_rows)
        return RQ_MAX(p->request->batch_rows, RQ_DECODE_ROWS);
    int rows = p->plan->options.experts.on_host ? FETCHING_ROWS : p->plan->info.preferred_rows;
    rows = RQ_MIN(rows, context * p->plan->sequences);
    rows = RQ_MAX(RQ_ROUND_UP(rows, RQ_DECODE_ROWS), RQ_DECODE_ROWS);
    while (rows > RQ_DECODE_ROWS && try_shape(p, context, rows) > p->plan->budget)
        rows = RQ_ROUND_UP(rows / 2, RQ_DECODE_ROWS);
    return rows;
}

/* V4's batch is not cut, since that would change its last bits. */
static int within_scratch_limit(const planner *p, int context, int rows)
{
    if (p->request->batch_rows || p->network->architecture == RQ_ARCH_V4)
        return rows;
    try_shape(p, context, rows);
    rq_backend_options options = p->plan->options;
    options.experts.on_host = 0;
    while (options.max_rows > USEFUL_ROWS &&
           (double)p->plan->device->footprint(p->network, &options).scratch > V41_MOST_SCRATCH)
        options.max_rows = (options.max_rows - 1) / ROWS_STEP * ROWS_STEP;
    return options.max_rows;
}

/* The part of the budget that defaults may fill. */
static size_t comfortable_budget(const planner *p)
{
    const rq_plan *plan = p->plan;
    const size_t working = plan->footprint.weights + plan->footprint.scratch +
                           plan->sequences * plan->sizes.tail_bytes;
    if (plan->options.experts.on_host)
        return working + (size_t)RQ_MIN((double)(plan->budget - working) * SHARED_SPARE_SHARE,
                                        SHARED_SPARE_MOST);
    if (!plan->on_host && !plan->info.unified)
        return plan->budget;
    const double mapped = plan->on_host ? rq_network_weigh(p->network).total_bytes : 0;
    const double weights = RQ_MAX((double)plan->footprint.weights, mapped);
    const double spare = RQ_MAX((double)plan->budget - weights, 0.0) * HOST_SPARE_SHARE;
    const double pool = RQ_MIN(RQ_MAX(spare, HOST_SPARE_LEAST), HOST_SPARE_MOST);
    return RQ_MIN(working + (size_t)pool, plan->budget);
}

/* Past a useful length, it takes only half of what is left, so that there is room to save in. */
static int default_context(const planner *p, int useful, int limit, int rows)
{
    const int least = longest_context(p, useful, rows, p->plan->budget);
    if (least < useful)
        return least ? least : useful;
    const size_t used = try_shape(p, useful, rows);
    const size_t comfortable = comfortable_budget(p);
    return comfortable > used ? longest_context(p, limit, rows, (used + comfortable) / 2) : useful;
}

/* Adds saved tails, and pages, to the smallest pool. */
static void grow_pool(const planner *p)
{
    rq_plan *plan = p->plan;
    rq_backend_options *options = &plan->options;
    const rq_backend_options least = *options;
    const bool large = p->request->pool == RQ_POOL_LARGE;
    const size_t used = total_bytes(p);
    const size_t limit = large ? comfortable_budget(p) : plan->budget;
    const size_t saved = large ? LARGE_POOL_SAVED_PER_SEQUENCE * plan->sequences : SMALL_POOL_SAVED;

    size_t tokens = RQ_MAX((size_t)2 * plan->sequences * options->context, LARGE_POOL_LEAST_TOKENS);
    tokens = large ? RQ_MIN(tokens, LARGE_POOL_MOST_TOKENS) : saved * RQ_PAGE_TOKENS;
    const size_t pages = p->request->pool_tokens ? 0 : tokens / RQ_PAGE_TOKENS;

    /* The back end's scratch may grow with the pool: give a little back until all fits. */
    for (size_t spare = limit > used ? limit - used : 0;; spare -= spare / 16 + 1) {
        const size_t tails = RQ_MIN(saved, spare / TAIL_SHARE / plan->sizes.tail_bytes);
        const size_t left = spare - tails * plan->sizes.tail_bytes;
        options->tails = least.tails + (int)tails;
        options->pages = least.pages + (int)RQ_MIN(pages, left / RQ_MAX(plan->sizes.page_bytes, 1));
        if (total_bytes(p) <= plan->budget)
            return;
    }
}

static rq_status refuse_model(const planner *p, size_t needed, rq_error *err)
{
    const rq_plan *plan = p->plan;
    const bool shared = plan->options.experts.on_host;
    const bool capped = p->request->gpu_memory && plan->budget == p->request->gpu_memory;
    if (plan->on_host && plan->budget < plan->info.free_bytes)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "--host-memory allows only %s, and even with its experts on disk the model "
                       "needs %s",
                       rq_size(plan->host_cap).text,
                       rq_size(plan->host_cap - plan->budget + needed).text);
    return rq_fail(
        err, RQ_ERR_MEMORY,
        "the model does not fit: %sit needs at least %s (%s of it weights), and %s %s %s; "
        "use a smaller quantisation%s%s",
        shared ? "even with all its experts on the host, " : "", rq_size(needed).text,
        rq_size(plan->footprint.weights).text, capped ? "--gpu-memory allows" : plan->info.name,
        capped ? "only" : "can give only", rq_size(plan->budget).text,
        plan->sequences > 1 ? ", fewer streams" : "",
        plan->on_host ? ", or free some memory" : ", or --device cpu");
}

/* Whether some context would fit, but for the pool's or the batch's size that the user asked for.
 */
static bool fits_with_defaults(const planner *p)
{
    rq_plan plan = *p->plan;
    rq_plan_request request = *p->request;
    request.pool_tokens = 0;
    return longest_context(&(planner){&plan, p->network, &request}, RQ_PAGE_TOKENS, RQ_DECODE_ROWS,
                           plan.budget) > 0;
}

static rq_status refuse_options(const planner *p, size_t needed, rq_error *err)
{
    const bool pool = p->request->pool_tokens, batch = p->request->batch_rows;
    return rq_fail(
        err, RQ_ERR_MEMORY,
        "these settings do not fit: they need at least %s, and there are %s on %s; lower %s",
        rq_size(needed).text, rq_size(p->plan->budget).text, p->plan->info.name,
        pool && batch ? "--cache-tokens or --batch"
        : pool        ? "--cache-tokens"
                      : "--batch");
}

/* `*hopeless` tells whether no context at all would fit. */
static rq_status refuse(const planner *p, int context, int rows, bool *hopeless, rq_error *err)
{
    const int longest = longest_context(p, context, rows, p->plan->budget);
    *hopeless = longest == 0 && !fits_with_defaults(p);
    if (longest == 0) {
        const size_t least = try_shape(p, RQ_MIN(context, RQ_PAGE_TOKENS), rows);
        return *hopeless ? refuse_model(p, least, err) : refuse_options(p, least, err);
    }
    const size_t needed = try_shape(p, context, rows);
    return rq_fail(err, RQ_ERR_MEMORY,
                   "a context of %d tokens does not fit: it needs %s, and there are %s on %s; "
                   "the longest that fits is -c %d",
                   context, rq_size(needed).text, rq_size(p->plan->budget).text, p->plan->info.name,
                   longest);
}

static rq_status fit(const planner *p, bool *hopeless, rq_error *err)
{
    const rq_plan_request *request = p->request;
    const int made_for = request->model_context ? request->model_context : RQ_MAX_CONTEXT;
    const int limit = RQ_MIN(made_for, RQ_MAX_CONTEXT);
    if (request->context > limit)
        return rq_fail(err, RQ_ERR_CONTEXT,
                       "a context of %d tokens is more than the model was made for; use -c %d or "
                       "less",
                       request->context, limit);

    int context = request->context ? request->context : RQ_MIN(limit, RQ_USEFUL_CONTEXT);
    int rows = within_scratch_limit(p, context, batch_rows(p, context));
    if (!request->context)
        context = default_context(p, context, limit, rows);
    rows = within_scratch_limit(p, context, rows);
    if (try_shape(p, context, rows) > p->plan->budget)
        return refuse(p, context, rows, hopeless, err);
    if (request->pool != RQ_POOL_PRIVATE)
        grow_pool(p);
    return RQ_OK;
}

/* Whether the batch or the context was cut below a useful size. */
static bool is_cramped(const planner *p)
{
    const rq_plan_request *request = p->request;
    const rq_backend_options *options = &p->plan->options;
    const int made_for = request->model_context ? request->model_context : RQ_MAX_CONTEXT;
    return (!request->batch_rows && options->max_rows < RQ_MIN(USEFUL_ROWS, options->context)) ||
           (!request->context && options->context < RQ_MIN(RQ_USEFUL_CONTEXT, made_for));
}

/* All are on the host, and the rest of the plan is settled. */
static void bring_experts_in(const planner *p)
{
    int *on_host = &p->plan->options.experts.on_host, enough = *on_host;
    for (int too_few = -1; enough - too_few > 1;) {
        *on_host = (too_few + enough) / 2;
        *(total_bytes(p) <= p->plan->budget ? &enough : &too_few) = *on_host;
    }
    *on_host = enough;
    total_bytes(p);
}

/* With all the experts on the device if that leaves room to work; otherwise with as many as fit. */
static rq_status fit_experts(const planner *p, bool *hopeless, rq_error *err)
{
    rq_plan *plan = p->plan;
    const rq_status status = fit(p, hopeless, err);
    if (!plan->device->shares_experts ||
        (status == RQ_OK ? !is_cramped(p) : status != RQ_ERR_MEMORY))
        return status;

    const rq_plan whole = *plan;
    plan->options.experts.on_host = rq_all_experts(p->network);
    if (plan->info.unified)
        plan->budget =
            RQ_MIN(plan->budget, (size_t)((1 - FILE_CACHE_SHARE) * (double)plan->info.free_bytes));
    *hopeless = false;
    const rq_status shared = fit(p, hopeless, err);
    if (status == RQ_OK && (shared != RQ_OK || is_cramped(p))) {
        *plan = whole;
        *hopeless = false;
        return RQ_OK;
    }
    if (shared == RQ_OK)
        bring_experts_in(p);
    return shared;
}

static rq_status plan_on(const planner *p, const rq_device *device, const rq_device_info *info,
                         bool *hopeless, rq_error *err)
{
    const rq_plan_request *request = p->request;
    rq_plan *plan = p->plan;
    *plan = (rq_plan){
        .device = device,
        .info = *info,
        .on_host = device->is_host,
        .options = {.device_number = info->number,
                    .exact = request->exact,
                    .fp8 = request->fp8 && !request->exact,
                    .processors = request->processors,
                    .shared_memory = request->shared_memory,
                    .threads = request->threads,
                    .engram_cache = request->engram_cache,
                    .unified = info->unified},
        .sequences = RQ_MAX(request->sequences, 1),
        .sizes = rq_cache_layout(NULL, p->network, request->exact),
        .budget = info->free_bytes,
    };
    rq_plan_note(plan, "%s", info->notice);
    if (plan->sequences > RQ_MAX_SEQUENCES)
        return rq_fail(err, RQ_ERR_ARGUMENT, "at most %d streams can run together",
                       RQ_MAX_SEQUENCES);
    if (request->gpu_memory && !plan->on_host)
        plan->budget = RQ_MIN(plan->budget, request->gpu_memory);
    RQ_TRY(rq_plan_placement(&plan->options.experts, p->network, request, err));
    RQ_TRY(rq_plan_cap_host(plan, p->network, request, err));
    RQ_TRY(fit_experts(p, hopeless, err));
    return rq_plan_host_memory(plan, p->network, request, err);
}

rq_status rq_plan_for_device(rq_plan *out, const rq_device *device, const rq_device_info *info,
                             const rq_network *network, const rq_plan_request *request,
                             rq_error *err)
{
    bool hopeless;
    return plan_on(&(planner){out, network, request}, device, info, &hopeless, err);
}

rq_status rq_plan_make(rq_plan *out, const rq_network *network, const rq_plan_request *request,
                       rq_error *err)
{
    const planner p = {out, network, request};
    const char *name = request->device ? request->device : "auto";
    const rq_device *device;
    rq_device_info info;
    bool hopeless = false;
    RQ_TRY(rq_device_find(&device, &info, name, err));
    const rq_status status = plan_on(&p, device, &info, &hopeless, err);
    if (!hopeless || out->on_host || strcmp(name, "auto") != 0)
        return status;

    const rq_plan gpu = *out;
    RQ_TRY(rq_device_find(&device, &info, "cpu", err));
    RQ_TRY(plan_on(&p, device, &info, &hopeless, err));
    rq_plan_note(
        out,
        "the weights that the GPU must hold (%s) do not fit in %s on %s, so the model runs on "
        "the CPU, far more slowly; a smaller quantisation may fit",
        rq_size(gpu.footprint.weights).text, rq_size(gpu.budget).text, gpu.info.name);
    if (!gpu.device->shares_experts) /* CUDA does, and this says why it was passed over */
        rq_plan_note(out, "%s", gpu.info.notice);
    return RQ_OK;
}
