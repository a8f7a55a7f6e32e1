#include "backend/cache.h"

static size_t take(size_t *used, size_t bytes)
{
    const size_t at = *used;
    *used += bytes;
    return at;
}

static size_t open_ring_bytes(const rq_layer_plan *plan, int row_dim)
{
    return sizeof(float) * plan->open_slots * 2 * rq_compressor_span(plan, row_dim);
}

static rq_layer_cache lay_out_layer(rq_cache_sizes *sizes, const rq_layer_plan *plan, bool exact)
{
    rq_layer_cache at = {.format = rq_stored_format(plan, exact),
                         .compressed_format = rq_compressed_format(plan, exact)};
    const size_t page_rows = rq_visible_rows(plan, RQ_PAGE_TOKENS - 1);
    at.window = take(&sizes->tail_bytes, (size_t)RQ_WINDOW_SLOTS * rq_stored_row_bytes(at.format));
    if (rq_compresses(plan)) {
        at.open = take(&sizes->tail_bytes, open_ring_bytes(plan, RQ_HEAD_DIM));
        at.rows = take(&sizes->page_bytes, page_rows * rq_stored_row_bytes(at.compressed_format));
    }
    if (rq_pools_index_rows(plan))
        at.index_open = take(&sizes->tail_bytes, open_ring_bytes(plan, RQ_INDEX_DIM));
    if (rq_makes_index_rows(plan))
        at.index_rows =
            take(&sizes->page_bytes, page_rows / RQ_INDEX_PAGE_ROWS * RQ_INDEX_PAGE_BYTES);
    return at;
}

rq_cache_sizes rq_cache_layout(rq_layer_cache *layers, const rq_network *network, bool exact)
{
    rq_cache_sizes sizes = {0};
    for (int i = 0; i < rq_layers_and_stages(network); i++) {
        const rq_layer_plan *plan = rq_plan_of_layer(network, i);
        rq_layer_cache at = lay_out_layer(&sizes, plan, exact);
        if (i == network->layer_count && network->draft.pairs_with_previous)
            at.states = take(&sizes.tail_bytes,
                             sizeof(float) * RQ_STATE_SLOTS * RQ_STREAMS * network->shape.width);
        if (!layers)
            continue;
        layers[i] = at;
        if (plan->ratio) {
            layers[i].rows = layers[plan->cache_from].rows;
            layers[i].index_rows = layers[plan->cache_from].index_rows;
        }
    }
    return sizes;
}
