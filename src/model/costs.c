#include "model/costs.h"

#include "backend/cache.h"

static void add_to_totals(void *user, const rq_tensor *tensor, rq_use use)
{
    rq_weight_totals *totals = user;
    const double bytes = (double)rq_tensor_bytes(tensor);
    const double values = (double)tensor->rows * tensor->cols;
    totals->bytes[use] += bytes;
    totals->values[use] += values;
    totals->total_bytes += bytes;
    totals->total_values += values;
    totals->type_bytes[tensor->type] += bytes;
}

rq_weight_totals rq_network_weigh(const rq_network *network)
{
    rq_weight_totals totals = {0};
    rq_network_visit(network, add_to_totals, &totals);
    return totals;
}

double rq_drafter_bytes(const rq_network *network)
{
    const rq_network alone = rq_without_drafter(network);
    return rq_network_weigh(network).total_bytes - rq_network_weigh(&alone).total_bytes;
}

rq_cost rq_context_cost(const rq_network *network, int position, bool exact)
{
    const rq_shape *shape = &network->shape;
    double attended = 0, scored = 0;
    for (int i = 0; i < network->layer_count; i++) {
        const int ratio = network->layers[i].ratio;
        const int compressed = ratio ? (position + 1) / ratio : 0;
        const bool selects = ratio == RQ_RATIO_INDEXED && compressed > shape->top_k;
        attended += RQ_MIN(position + 1, RQ_WINDOW) + (selects ? shape->top_k : compressed);
        scored += selects ? compressed : 0;
    }
    /* An attention row is multiplied twice, as key and as value. */
    return (rq_cost){
        .bytes =
            attended * rq_row_bytes(exact) + scored * (RQ_INDEX_CODE_BYTES + RQ_INDEX_SCALE_BYTES),
        .flops = 2 * (2 * attended * shape->heads * RQ_HEAD_DIM +
                      scored * shape->index_heads * RQ_INDEX_DIM),
    };
}
