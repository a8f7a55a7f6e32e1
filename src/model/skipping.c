#include "model/skipping.h"

#include "model/load/config.h"

enum {
    WINDOW_STEP = RQ_WINDOW - 1,
    /* To skip less than one part in this many of the reach, or of a batch, is not worth one more.
     */
    LEAST_SHARE = 8,
};

int rq_last_kv_source(const rq_network *network)
{
    int layer = network->layer_count - 1;
    while (layer != RQ_NO_LAYER && !rq_compresses(rq_plan_of_layer(network, layer)))
        layer--;
    return layer;
}

/* The source's own window is always written, so its output is right for every token that runs it.
 * A drafter's windows are one step more after the layers that it taps. */
int rq_reach(const rq_network *network)
{
    const int source = rq_last_kv_source(network);
    if (network->architecture == RQ_ARCH_V4 || source == RQ_NO_LAYER)
        return 0;
    int steps = network->layer_count - 1 - source;
    for (int i = 0; i < network->draft.tap_count; i++)
        steps = RQ_MAX(steps, RQ_MAX(network->draft.taps[i] - source, 0) + 1);
    return 1 + steps * WINDOW_STEP;
}

rq_chunk rq_next_chunk(rq_chunking chunking, int left)
{
    const int far = left - chunking.reach;
    const int least =
        RQ_MAX(chunking.least_rows, RQ_MIN(chunking.reach, chunking.max_rows) / LEAST_SHARE);
    const bool adds_batch =
        RQ_CEIL_DIV(left, chunking.max_rows) == RQ_CEIL_DIV(chunking.reach, chunking.max_rows);
    if (!chunking.reach || far <= 0 || (far < least && adds_batch))
        return (rq_chunk){RQ_MIN(left, chunking.max_rows), false};
    return (rq_chunk){RQ_CEIL_DIV(far, RQ_CEIL_DIV(far, chunking.max_rows)), true};
}

/* Bytes of zero are a row of zeros. */
void rq_clear_skipped_windows(rq_backend *be, const rq_network *network, const rq_batch *batch)
{
    static uint8_t zeros[RQ_WINDOW_SLOTS * RQ_MAX_ROW_BYTES];
    rq_layer_cache layout[RQ_MAX_LAYERS + RQ_MAX_STAGES];
    rq_cache_layout(layout, network, false); /* V4.1's is the same in exact mode */
    for (int i = rq_last_kv_source(network) + 1; i < rq_layers_and_stages(network); i++) {
        const size_t size = (size_t)RQ_WINDOW_SLOTS * rq_stored_row_bytes(layout[i].format);
        for (int s = 0; s < batch->span_count; s++)
            be->ops->cache_write(
                be, zeros,
                (rq_cache_range){RQ_TAILS, batch->spans[s].tail, layout[i].window, size});
    }
}
