#include "model/memory/plan_experts.h"

#include <strings.h>

#include "base/units.h"
#include "model/drafter/drafter.h"

/* What copies of the experts must leave free on the host. */
static const size_t HOST_RESERVE = (size_t)4 << 30;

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

/* Copies are all or nothing: what stays in the file needs the rest of the memory as its cache. */
rq_status rq_plan_host_memory(rq_plan *plan, const rq_plan_request *request, rq_error *err)
{
    const size_t bytes = plan->footprint.host_experts;
    const size_t free_bytes =
        plan->info.host_bytes - RQ_MIN(plan->info.host_bytes, rq_plan_host_bytes(plan));
    if (bytes + RQ_MIN(HOST_RESERVE, bytes) <= free_bytes) {
        plan->options.experts.copied = plan->options.experts.on_host;
        return RQ_OK;
    }
    if (request->synthetic)
        return rq_fail(
            err, RQ_ERR_MEMORY,
            "the synthetic model does not fit: it leaves %s of experts on the host, where %s "
            "are free; ask for fewer --layers or --experts",
            rq_size(bytes).text, rq_size(free_bytes).text);
    rq_plan_note(
        plan,
        "the experts on the host (%s) do not fit in its free memory (%s), so they will be read "
        "from the file as they are needed, which is slow unless it is cached",
        rq_size(bytes).text, rq_size(free_bytes).text);
    return RQ_OK;
}
