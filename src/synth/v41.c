#include "synth/v41.h"

#include "model/engram/hash.h"

enum { FIRST_PAIRED = 2, PAIRED_PERIOD = 6, FIRST_SINGLE = 20, INDEX_PERIOD = 4, PADDING = 2 };

/* Flash's layers in the order in which a model gains them. A source comes before its readers, the
 * first nine are all the kinds, and the rest keep the two ratios in balance. */
static const uint8_t GAINED[] = {20, 2,  24, 1,  0,  3,  21, 25, 14, 22, 4,  23, 15, 26,
                                 8,  27, 9,  28, 5,  29, 16, 30, 10, 31, 6,  32, 17, 33,
                                 11, 34, 7,  35, 18, 36, 12, 37, 19, 38, 13, 39};

static void copy_flash_layer(rq_config *config, int layer, int original)
{
    rq_v41_config *v41 = &config->v41;
    config->ratios[layer] = original < FIRST_PAIRED ? 0 : original < FIRST_SINGLE ? 2 : 1;
    v41->kv_sources[layer] = original <= FIRST_SINGLE && original % PAIRED_PERIOD == FIRST_PAIRED;
    v41->index_sources[layer] =
        v41->kv_sources[layer] || (original > FIRST_SINGLE && original % INDEX_PERIOD == 0);
    v41->engram_rows[layer] = original == 1 || original == 14;
    if (original == FIRST_SINGLE)
        v41->candidate_source = layer;
}

void rq_synthetic_v41_layers(rq_config *config, int candidate_blocks)
{
    bool kept[RQ_MAX_LAYERS] = {false};
    for (int i = 0; i < config->layers; i++)
        kept[i < (int)RQ_COUNT(GAINED) ? GAINED[i] : i] = true;
    for (int original = 0, layer = 0; layer < config->layers; original++)
        if (kept[original])
            copy_flash_layer(config, layer++, original);
    config->architecture = RQ_ARCH_V41;
    config->v41.candidate_blocks = candidate_blocks;
    config->v41.padding_token = PADDING;
}

rq_status rq_synthetic_v41_tables(rq_config *config, rq_type type, uint64_t bytes, rq_error *err)
{
    enum { MOST_ROWS = 1 << 30 }; /* Flash has 768 million */
    rq_v41_config *v41 = &config->v41;
    const rq_tensor row = {type, 1, RQ_ENGRAM_DIM, .scale_tile = RQ_FP4_BLOCK, .row_scales = true};
    const uint64_t rows = bytes / rq_tensor_bytes(&row);
    if (rows > MOST_ROWS)
        return rq_fail(err, RQ_ERR_ARGUMENT, "Engram's tables can take at most %.0f GB in %s",
                       1e-9 * MOST_ROWS * (double)rq_tensor_bytes(&row),
                       rq_type_describe(type)->name);

    const int lookups = rq_engram_lookups(&config->shape);
    int parts = 0;
    for (int layer = 0; layer < config->layers; layer++)
        parts += v41->engram_rows[layer] ? lookups : 0;
    v41->least_part_rows = RQ_MAX((int)rows / RQ_MAX(parts, 1), 2);
    for (int layer = 0; layer < config->layers; layer++) {
        if (!v41->engram_rows[layer])
            continue;
        const rq_engram_plan plan = rq_plan_engram(config, layer);
        v41->engram_rows[layer] = 0;
        for (int i = 0; i < lookups; i++)
            v41->engram_rows[layer] += plan.part_rows[i];
    }
    return RQ_OK;
}
