#include "ranks/planning.h"

#include <stdio.h>
#include <string.h>

#include "ranks/division.h"
#include "ranks/roster.h"

rq_status rq_ranks_check(const rq_plan_request *request, rq_error *err)
{
    rq_rank_plans ranks;
    return rq_roster_read(&ranks, request, err);
}

/* As --device would name it. Several ranks do not run on Vulkan, so `auto` passes over it. */
static rq_path first_device(const rq_rank_plans *ranks, const rq_plan_request *request)
{
    if (request->ranks.gpus)
        return rq_path_format("cuda:%d", ranks->of[0].info.number);
    const char *name = request->device ? request->device : "auto";
    const rq_device *device;
    rq_device_info info;
    const bool vulkan = ranks->count > 1 && rq_device_find(&device, &info, name, NULL) == RQ_OK &&
                        strcmp(device->name, "vulkan") == 0;
    return rq_path_format("%s", vulkan ? "cpu" : name);
}

rq_status rq_ranks_find_device(const rq_device **out, rq_device_info *info,
                               const rq_plan_request *request, rq_error *err)
{
    rq_rank_plans ranks;
    RQ_TRY(rq_roster_read(&ranks, request, err));
    return rq_device_find(out, info, first_device(&ranks, request).text, err);
}

static void drop_smallest_card(rq_rank_plans *ranks)
{
    int smallest = 0;
    for (int rank = 1; rank < ranks->count; rank++)
        if (ranks->of[rank].info.free_bytes <= ranks->of[smallest].info.free_bytes)
            smallest = rank;
    ranks->count--;
    memmove(ranks->of + smallest, ranks->of + smallest + 1,
            (ranks->count - smallest) * sizeof *ranks->of);
}

/* Without those that are too small for any share, such as one that only drives a screen. */
static rq_status plan_on_all_cards(rq_plan *out, rq_rank_plans *ranks, const rq_device *device,
                                   const rq_device_info *own, const rq_network *network,
                                   const rq_plan_request *request, rq_error *err)
{
    RQ_TRY(rq_roster_survey(ranks, device, own, err));
    if (ranks->count == 1)
        return rq_fail(err, RQ_ERR_DEVICE, "none of them can run Rorqual");
    for (;; drop_smallest_card(ranks)) {
        const rq_status status = rq_ranks_divide(out, device, ranks, network, request, err);
        if (status != RQ_ERR_MEMORY || ranks->count == 2)
            return status;
    }
}

/* One card if the model fits it, and otherwise all. If those cannot be had, it is one after all. */
static rq_status plan_unnamed(rq_plan *out, rq_rank_plans *ranks, const rq_network *network,
                              const rq_plan_request *request, rq_error *err)
{
    const rq_status status = rq_plan_make(out, network, request, err);
    const bool too_small =
        status == RQ_OK ? out->on_host || out->options.experts.on_host : status == RQ_ERR_MEMORY;
    const rq_device *device;
    rq_device_info own;
    if (!too_small || request->ranks.alone || ranks->of[0].info.number != RQ_ANY_CARD ||
        rq_device_find(&device, &own, request->device, NULL) != RQ_OK || own.count < 2)
        return status;

    rq_plan shared;
    rq_error why;
    if (plan_on_all_cards(&shared, ranks, device, &own, network, request, &why) == RQ_OK) {
        *out = shared;
        return RQ_OK;
    }
    /* A later plan for this device starts from its notice. */
    snprintf(out->info.notice, sizeof out->info.notice, "the other GPUs are not used: %.360s",
             why.message);
    rq_plan_note(out, "%s", out->info.notice);
    return status;
}

rq_status rq_ranks_plan(rq_plan *out, const rq_model *model, const rq_network *network,
                        const rq_plan_request *request, rq_error *err)
{
    rq_rank_plans ranks;
    RQ_TRY(rq_roster_read(&ranks, request, err));
    ranks.model = model;
    const rq_path name = first_device(&ranks, request);
    rq_plan_request first = *request;
    first.device = name.text;
    if (ranks.count == 1)
        return plan_unnamed(out, &ranks, network, &first, err);

    const rq_device *device;
    rq_device_info own;
    RQ_TRY(rq_device_find(&device, &own, first.device, err));
    RQ_TRY(rq_roster_survey(&ranks, device, &own, err));
    return rq_ranks_divide(out, device, &ranks, network, request, err);
}

rq_status rq_ranks_plan_again(rq_plan *out, const rq_plan *plan, const rq_network *network,
                              const rq_plan_request *request, rq_error *err)
{
    return plan->ranks.count
               ? rq_ranks_divide(out, plan->device, &plan->ranks, network, request, err)
               : rq_plan_for_device(out, plan->device, &plan->info, network, request, err);
}
