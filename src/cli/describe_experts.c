#include "cli/describe_experts.h"

#include "base/units.h"
#include "cli/terminal.h"
#include "measure/rates.h"
#include "model/memory/costs.h"

#define FIELD "  %-14s"

static void print_tier(const char *name, int experts, const rq_network *network, double bytes,
                       const char *how)
{
    printf(FIELD "%d (%.1f%%): %s%s\n", name, experts, 100.0 * experts / rq_all_experts(network),
           rq_size(bytes).text, how);
}

static void print_tiers(const rq_plan *plan, const rq_network *network)
{
    const rq_expert_options *o = &plan->options.experts;
    const int on_host = plan->on_host ? rq_all_experts(network) : o->on_host;
    const double all = rq_network_weigh(network).bytes[RQ_READ_PICKED];
    const int on_gpu = rq_all_experts(network) - on_host, uncopied = on_host - o->copied;
    puts("\nExperts");
    if (!plan->on_host)
        print_tier("on the GPU", on_gpu, network, all * on_gpu / rq_all_experts(network), "");
    if (o->copied || !plan->mapped_bytes)
        print_tier("in RAM", o->copied, network, (double)plan->copied_bytes,
                   plan->on_host || o->unpinned ? "" : ", pinned");
    if (plan->mapped_bytes)
        print_tier("mapped", uncopied, network, (double)plan->mapped_bytes,
                   ", in the file, which is in RAM");
    print_tier("on disk", plan->disk_bytes ? uncopied : 0, network, (double)plan->disk_bytes, "");
    if (plan->disk_bytes)
        printf(FIELD "%s\n", "their cache", rq_size((double)o->cache_bytes).text);
    printf(FIELD "%s\n", "placement", o->fixed ? "fixed" : "busy experts move to a faster tier");
    if (o->counts.text[0])
        cli_printf(stdout, FIELD "%s\n", "counts", o->counts.text);
}

static void print_rate(const char *name, double rate, const char *source)
{
    printf(FIELD "%.1f GB/s, %s\n", name, 1e-9 * rate, source);
}

static rq_status print_speed(const rq_plan *plan, const rq_network *network, bool here,
                             rq_error *err)
{
    rq_rates rates = rq_usual_rates(plan);
    RQ_TRY(rq_measure_host_rates(&rates, plan, network, err));
    if (here && plan->disk_bytes)
        RQ_TRY(rq_measure_disk_rate(&rates.disk, network, err));
    puts("\nSpeed to expect");
    print_rate(plan->on_host ? "memory" : "GPU", rates.device,
               plan->on_host ? "measured" : "computed from its peak");
    print_rate("CPU's experts", rates.host, "measured");
    if (plan->disk_bytes)
        print_rate("disk", rates.disk, here ? "measured" : "assumed");

    rq_placement placement;
    RQ_TRY(rq_placement_init(&placement, network, 0, err));
    const char *counts = plan->options.experts.counts.text;
    const bool counted = counts[0] && rq_placement_load(&placement, counts, NULL) == RQ_OK;
    printf(FIELD "%.3g tokens a second without drafts, computed %s\n", "decode",
           rq_expected_speed(plan, network, rates, &placement),
           counted ? "from the counts" : "as if all experts were equally busy");
    rq_placement_free(&placement);
    return RQ_OK;
}

rq_status cli_describe_experts(const rq_plan *plan, const rq_network *network, bool here,
                               rq_error *err)
{
    if (!plan->options.experts.on_host && !plan->disk_bytes)
        return RQ_OK;
    print_tiers(plan, network);
    fflush(stdout);
    return print_speed(plan, network, here, err);
}
