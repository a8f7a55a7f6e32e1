#include "backend/cache.h"

static size_t take(size_t *used, size_t bytes)
{
    const size_t at = *used;
    *used += bytes;
    return at;
}

static size_t open_ring_bytes(int ratio, int row_dim)
{
    return sizeof(float) * rq_open_slots(ratio) * 2 * rq_compressor_span(ratio, row_dim);
}

rq_cache_sizes rq_cache_layout(rq_layer_cache *layers, const rq_network *network, bool exact)
{
    const size_t row_bytes = rq_row_bytes(exact);
    rq_cache_sizes sizes = {0};
    for (int i = 0; i < rq_layers_and_stages(network); i++) {
        const int ratio = network->layers[i].ratio;
        rq_layer_cache at = {.window = take(&sizes.tail_bytes, RQ_WINDOW_SLOTS * row_bytes)};
        if (ratio) {
            at.open = take(&sizes.tail_bytes, open_ring_bytes(ratio, RQ_HEAD_DIM));
            at.rows = take(&sizes.page_bytes, RQ_PAGE_TOKENS / ratio * row_bytes);
        }
        if (ratio == RQ_RATIO_INDEXED) {
            at.index_open = take(&sizes.tail_bytes, open_ring_bytes(ratio, RQ_INDEX_DIM));
            at.index_rows = take(&sizes.page_bytes, RQ_INDEX_PAGE_BYTES);
        }
        if (i == network->layer_count && network->draft.kind == RQ_DRAFTER_MTP)
            at.states = take(&sizes.tail_bytes,
                             sizeof(float) * RQ_STATE_SLOTS * RQ_STREAMS * network->shape.width);
        if (layers)
            layers[i] = at;
    }
    return sizes;
}
