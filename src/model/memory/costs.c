#include "model/memory/costs.h"

#include "backend/cache.h"

static rq_reading reading_of(rq_weight_role role)
{
    const rq_use use = rq_roles[role].use;
    if (role == RQ_W_COMPRESSOR_APE || role == RQ_W_INDEX_APE) /* a row for each place in a group */
        return RQ_READ_ROW;
    if (use == RQ_USE_EXPERT)
        return RQ_READ_PICKED;
    return use == RQ_USE_HEAD ? RQ_READ_FOR_LOGITS : rq_is_sparse(use) ? RQ_READ_ROW : RQ_READ_ALL;
}

static void add_to_totals(void *user, const rq_tensor *tensor, rq_weight_role role)
{
    const rq_reading read = reading_of(role);
    rq_weight_totals *totals = user;
    const double bytes = (double)rq_tensor_bytes(tensor);
    const double values = (double)tensor->rows * tensor->cols;
    totals->bytes[read] += bytes;
    totals->values[read] += values;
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

double rq_active_values(const rq_network *network)
{
    const rq_weight_totals totals = rq_network_weigh(network);
    return totals.values[RQ_READ_ALL] + totals.values[RQ_READ_FOR_LOGITS] +
           totals.values[RQ_READ_PICKED] * network->shape.experts_used / network->shape.experts;
}

size_t rq_engram_table_bytes(const rq_network *network)
{
    size_t bytes = 0;
    for (int i = 0; i < network->layer_count; i++) {
        const rq_tensor *table = rq_network_weight(network, i, RQ_W_ENGRAM_TABLE, 0);
        bytes += table->data ? rq_tensor_bytes(table) : 0;
    }
    return bytes;
}

double rq_drafter_bytes(const rq_network *network)
{
    const rq_network alone = rq_without_drafter(network);
    return rq_network_weigh(network).total_bytes - rq_network_weigh(&alone).total_bytes;
}

rq_cost rq_context_cost(const rq_network *network, int position, bool exact)
{
    const rq_shape *shape = &network->shape;
    double attended = 0, attended_bytes = 0, scored = 0;
    for (int i = 0; i < network->layer_count; i++) {
        const rq_layer_plan *plan = rq_plan_of_layer(network, i);
        const double near = RQ_MIN(position + 1, RQ_WINDOW), far = rq_attended_rows(plan, position);
        attended += near + far;
        attended_bytes += near * rq_stored_row_bytes(rq_stored_format(plan, exact)) +
                          far * rq_stored_row_bytes(rq_compressed_format(plan, exact));
        if (rq_selects(plan) && rq_must_select(plan, position))
            scored += rq_scored_rows(plan, position);
    }
    /* An attention row is multiplied twice, as key and as value. */
    return (rq_cost){
        .bytes = attended_bytes + scored * (RQ_INDEX_CODE_BYTES + RQ_INDEX_SCALE_BYTES),
        .flops = 2 * (2 * attended * shape->heads * RQ_HEAD_DIM +
                      scored * shape->index_heads * RQ_INDEX_DIM),
    };
}
