#include "server/weights.h"

#include "model/memory/costs.h"

server_weights server_weights_of(const rq_plan *plan, const rq_network *network)
{
    server_weights weights = {.host_expert_share = rq_plan_host_share(plan, network)};
    weights.gpu = plan->footprint.weights;
    weights.host = plan->copied_bytes;
    weights.disk = plan->disk_bytes;
    weights.mapped = plan->on_host ? (uint64_t)rq_network_weigh(network).total_bytes -
                                         plan->copied_bytes - plan->disk_bytes
                                   : plan->mapped_bytes;
    for (int i = 0; i < network->layer_count; i++)
        weights.disk += rq_tensor_bytes(rq_network_weight(network, i, RQ_W_ENGRAM_TABLE, 0));
    return weights;
}
