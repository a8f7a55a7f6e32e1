#include "ranks/planning.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/units.h"
#include "model/memory/costs.h"
#include "ranks/workers.h"

enum { LARGEST_PROPORTION = 1000000 };

typedef struct {
    rq_rank_plans ranks;
    int proportions[RQ_MAX_RANKS];
} division;

/* ---- The options ---- */

/* No more than `ssh` needs for USER@HOST, and nothing that it could take for an option. */
static bool is_host_name(const char *name, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (!isalnum((unsigned char)name[i]) && !strchr(i ? "._-:@" : "_:", name[i]))
            return false;
    return length > 0;
}

static rq_status read_hosts(rq_rank_plans *ranks, const char *list, rq_error *err)
{
    ranks->count = 1;
    strcpy(ranks->of[0].host, RQ_LOCAL_HOST);
    for (const char *name = list;; name++) {
        const size_t length = strcspn(name, ",");
        if (!is_host_name(name, length) || length >= sizeof ranks->of->host)
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "--hosts takes names, separated by commas, and '%.*s' is not one",
                           (int)length, name);
        if (ranks->count == RQ_MAX_RANKS)
            return rq_fail(err, RQ_ERR_ARGUMENT, "--hosts can add at most %d ranks",
                           RQ_MAX_RANKS - 1);
        memcpy(ranks->of[ranks->count++].host, name, length);
        name += length;
        if (!*name)
            return RQ_OK;
    }
}

static rq_status read_split(int *proportions, const char *list, int count, rq_error *err)
{
    for (int rank = 0; rank < count; rank++) {
        char *end = NULL;
        const long number = list ? strtol(list, &end, 10) : 1;
        if (number < 1 || number > LARGEST_PROPORTION ||
            (end && *end != (rank + 1 < count ? ',' : '\0')))
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "--split takes %d whole numbers from 1 to %d, separated by commas: one "
                           "for this process, and one for each of --hosts",
                           count, LARGEST_PROPORTION);
        proportions[rank] = (int)number;
        list = end ? end + 1 : NULL;
    }
    return RQ_OK;
}

static rq_status read_options(division *out, const rq_plan_request *request, rq_error *err)
{
    const rq_rank_options *options = &request->ranks;
    *out = (division){.ranks.options = *options};
    if (!options->hosts)
        return options->split || options->remote_program
                   ? rq_fail(err, RQ_ERR_ARGUMENT, "--split and --remote-program need --hosts")
                   : RQ_OK;
    RQ_TRY(read_hosts(&out->ranks, options->hosts, err));
    RQ_TRY(read_split(out->proportions, options->split, out->ranks.count, err));
    if (request->host_memory)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "several ranks cannot leave experts on disk; give either --hosts or "
                       "--host-memory, not both");
    const rq_device *device;
    rq_device_info info;
    const char *name = request->device ? request->device : "auto";
    const bool gpu = strncmp(name, "cuda", strlen("cuda")) == 0;
    if (gpu || (rq_device_find(&device, &info, name, NULL) == RQ_OK && !device->is_host))
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "several ranks can run only on CPUs, not on GPUs; leave out --hosts, or "
                       "use --device cpu");
    return RQ_OK;
}

rq_status rq_ranks_check(const rq_plan_request *request, rq_error *err)
{
    division d;
    return read_options(&d, request, err);
}

/* ---- The machines ---- */

/* The first rank on the same machine. */
static int first_beside(const rq_rank_plans *ranks, int rank)
{
    int first = 0;
    while (strcmp(ranks->of[first].host, ranks->of[rank].host) != 0)
        first++;
    return first;
}

/* Fills in an entry for the first rank of each machine. */
static rq_status survey(rq_machine *machines, const rq_rank_plans *ranks, size_t free_bytes,
                        rq_error *err)
{
    rq_host host;
    rq_host_describe(&host, "");
    machines[0] = (rq_machine){.threads = host.threads, .free_bytes = free_bytes};

    rq_workers *workers;
    const rq_carrier *carrier;
    RQ_TRY(rq_workers_open(&workers, ranks, err));
    rq_status status = rq_carrier_find(&carrier, rq_workers_program(workers), err);
    for (int rank = 1; status == RQ_OK && rank < ranks->count; rank++)
        if (first_beside(ranks, rank) == rank)
            rq_workers_start(workers, rank);
    for (int rank = 1; status == RQ_OK && rank < ranks->count; rank++)
        if (first_beside(ranks, rank) == rank)
            machines[rank] = rq_workers_greet(workers, rank);
    if (status == RQ_OK)
        status = rq_workers_failure(workers, err);
    rq_workers_close(workers);
    return status;
}

/* The ranks of one machine divide its threads and memory in their proportions. */
static void divide_machine(division *d, int first, rq_machine machine)
{
    double total = 0, so_far = 0;
    for (int rank = first; rank < d->ranks.count; rank++)
        total += first_beside(&d->ranks, rank) == first ? d->proportions[rank] : 0;
    for (int rank = first, given = 0; rank < d->ranks.count; rank++) {
        if (first_beside(&d->ranks, rank) != first)
            continue;
        rq_rank_plan *own = &d->ranks.of[rank];
        so_far += d->proportions[rank];
        own->threads = RQ_MAX((int)(machine.threads * so_far / total + 0.5) - given, 1);
        own->free_bytes = (size_t)((double)machine.free_bytes * d->proportions[rank] / total);
        given += own->threads;
    }
}

/* ---- Memory ---- */

/* `plan` comes with the device. */
static rq_status plan_shard(rq_plan *plan, rq_rank_plan *rank, const rq_shard *shard,
                            rq_plan_request request, rq_error *err)
{
    rank->weight_bytes = (size_t)rq_network_weigh(&shard->network).total_bytes;
    rank->copied_bytes = shard->copied_bytes;
    if (rank->copied_bytes >= rank->free_bytes)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "its shard does not fit: it must copy %s of weights, and can have only %s; "
                       "add machines, or change --split",
                       rq_size((double)rank->copied_bytes).text,
                       rq_size((double)rank->free_bytes).text);
    rq_device_info info = plan->info;
    info.free_bytes = rank->free_bytes - rank->copied_bytes;
    request.threads = rank->threads;
    RQ_TRY(rq_plan_for_device(plan, plan->device, &info, &shard->network, &request, err));
    rank->scratch_bytes = plan->footprint.scratch;
    return RQ_OK;
}

/* All ranks hold the whole cache and run the same batches, so the smallest plan sets both. */
static void fit_within(rq_backend_options *options, const rq_backend_options *limits)
{
    options->context = RQ_MIN(options->context, limits->context);
    options->max_rows = RQ_MIN(options->max_rows, limits->max_rows);
    options->tails = RQ_MIN(options->tails, limits->tails);
    options->pages = RQ_MIN(options->pages, limits->pages);
}

static rq_status plan_each(rq_plan *plan, rq_rank_plans *ranks, const rq_network *network,
                           const rq_plan_request *request, rq_error *err)
{
    for (int rank = 0; rank < ranks->count; rank++) {
        rq_plan own = *plan;
        rq_shard shard;
        rq_error why;
        rq_status status = rq_shard_lay_out(&shard, network, ranks->of[rank].range, !rank, &why);
        if (status == RQ_OK)
            status = plan_shard(&own, &ranks->of[rank], &shard, *request, &why);
        rq_shard_close(&shard);
        if (status != RQ_OK)
            return rq_fail(err, status, "rank %d (%s): %s", rank, ranks->of[rank].host,
                           why.message);
        if (rank == 0)
            *plan = own;
        fit_within(&plan->options, &own.options);
    }
    return RQ_OK;
}

rq_status rq_ranks_plan(rq_plan *plan, const rq_model *model, const rq_network *network,
                        const rq_plan_request *request, rq_error *err)
{
    division d;
    RQ_TRY(read_options(&d, request, err));
    if (!d.ranks.count)
        return RQ_OK;
    rq_machine machines[RQ_MAX_RANKS];
    rq_shard_range ranges[RQ_MAX_RANKS];
    RQ_TRY(survey(machines, &d.ranks, plan->info.free_bytes, err));
    rq_divide_units(ranges, &network->shape, d.proportions, d.ranks.count);
    for (int rank = 0; rank < d.ranks.count; rank++) {
        d.ranks.of[rank].range = ranges[rank];
        if (first_beside(&d.ranks, rank) != rank)
            continue;
        if (request->threads)
            machines[rank].threads = request->threads;
        divide_machine(&d, rank, machines[rank]);
    }

    RQ_TRY(plan_each(plan, &d.ranks, network, request, err));
    plan->ranks = d.ranks;
    plan->ranks.model = model;
    int rank = 0;
    while (rank < d.ranks.count && !rq_plan_overfills(plan, &d.ranks.of[rank]))
        rank++;
    if (rank < d.ranks.count)
        rq_plan_note(plan, "rank %d (%s) has too little memory for its weights, and may be slow",
                     rank, d.ranks.of[rank].host);
    return RQ_OK;
}
