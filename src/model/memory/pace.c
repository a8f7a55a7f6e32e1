#include "model/memory/pace.h"

#include <math.h>

#include "model/memory/costs.h"

static const double USUAL_HOST_RATE = 60e9, USUAL_DISK_RATE = 3e9;
/* What decode reaches of a GPU's bandwidth: see docs/performance.md. */
static const double GPU_BANDWIDTH_SHARE = 0.55;
/* The chance that a drafted token is right, if those before it were. */
static const double USUAL_ACCEPTANCE = 0.75;

typedef struct {
    const rq_plan *plan;
    const rq_network *network;
    rq_rates rates;
    const rq_placement *counted; /* NULL for usual routing */
} estimate;

rq_rates rq_usual_rates(const rq_plan *plan)
{
    return (rq_rates){plan->on_host ? USUAL_HOST_RATE : GPU_BANDWIDTH_SHARE * plan->info.bandwidth,
                      USUAL_HOST_RATE, USUAL_DISK_RATE};
}

/* Of a layer's picks. Usually, the busiest quarter of its experts take half. */
static double share_of_slot(const estimate *e, int layer, int slot)
{
    const double experts = rq_experts_in_layer(e->network, layer);
    if (!e->counted)
        return sqrt((slot + 1) / experts) - sqrt(slot / experts);
    const rq_slot_map *map = &e->counted->layers[layer];
    double total = 0;
    for (int id = 0; id < map->experts; id++)
        total += map->picks[id];
    return total > 0 ? map->picks[map->expert_in[slot]] / total : 1 / experts;
}

/* An expert is read once, however many of the rows pick it. */
static double experts_seconds(const estimate *e, int layer, int rows)
{
    const rq_network *network = e->network;
    const rq_expert_options *o = &e->plan->options.experts;
    const int on_host = e->plan->on_host ? rq_all_experts(network) : o->on_host;
    const int resident = rq_resident_slots(network, on_host, layer);
    const int in_memory = resident + rq_copied_slots(network, on_host, o->copied, layer);
    const double disk = (double)e->plan->disk_bytes;
    const double missed = disk > 0 ? fmax(1 - (double)o->cache_bytes / disk, 0) : 0;
    const int used = rq_experts_used_of(&network->shape, rq_plan_of_layer(network, layer));
    double seconds_a_byte = 0;
    for (int slot = 0; slot < rq_experts_in_layer(network, layer); slot++) {
        const double picked = 1 - pow(1 - fmin(used * share_of_slot(e, layer, slot), 1), rows);
        seconds_a_byte += picked / (slot < resident ? e->rates.device : e->rates.host) +
                          (slot < in_memory ? 0 : picked * missed / e->rates.disk);
    }
    const rq_expert *any = rq_network_experts(network, layer);
    return seconds_a_byte * (double)(rq_tensor_bytes(&any->gate) + rq_tensor_bytes(&any->up) +
                                     rq_tensor_bytes(&any->down));
}

static double step_seconds(const estimate *e, int rows)
{
    const rq_network alone = rq_without_drafter(e->network);
    const rq_weight_totals totals = rq_network_weigh(&alone);
    double seconds =
        (totals.bytes[RQ_READ_ALL] + totals.bytes[RQ_READ_FOR_LOGITS]) / e->rates.device;
    for (int layer = 0; layer < alone.layer_count; layer++)
        seconds += experts_seconds(e, layer, rows);
    return seconds;
}

static double pass_seconds(const estimate *e)
{
    const rq_network alone = rq_without_drafter(e->network);
    const rq_weight_totals all = rq_network_weigh(e->network);
    const double bytes = all.bytes[RQ_READ_ALL] - rq_network_weigh(&alone).bytes[RQ_READ_ALL] +
                         all.bytes[RQ_READ_FOR_LOGITS];
    double seconds = bytes / e->rates.device;
    for (int layer = alone.layer_count; layer < rq_layers_and_stages(e->network); layer++)
        seconds += experts_seconds(e, layer, e->network->draft.block_size);
    return seconds;
}

double rq_expected_speed(const rq_plan *plan, const rq_network *network, rq_rates rates,
                         const rq_placement *counted)
{
    return 1 / step_seconds(&(estimate){plan, network, rates, counted}, 1);
}

double rq_usual_speed(const rq_plan *plan, const rq_network *network)
{
    const estimate e = {plan, network, rq_usual_rates(plan), NULL};
    double best = 1 / step_seconds(&e, 1), tokens = 1;
    for (int drafts = 1; drafts <= network->draft.block_size; drafts++) {
        tokens += pow(USUAL_ACCEPTANCE, drafts);
        best = fmax(best, tokens / (pass_seconds(&e) + step_seconds(&e, 1 + drafts)));
    }
    return best;
}
