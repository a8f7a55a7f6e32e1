#include "ranks/fingerprint.h"

#include <xxhash.h>

/* Each sample may cost a read of the disk, so a layer gives those of only two routed experts. */
enum { SAMPLES = 3, SAMPLE_BYTES = 4096 };

static void add(uint64_t *hash, const void *data, size_t size)
{
    *hash = XXH3_64bits_withSeed(data, size, *hash);
}

static void add_samples(uint64_t *hash, const uint8_t *data, size_t size)
{
    const size_t each = RQ_MIN(size, (size_t)SAMPLE_BYTES);
    for (int i = 0; data && i < SAMPLES; i++)
        add(hash, data + (size - each) * i / (SAMPLES - 1), each);
}

static void add_role(uint64_t *hash, const rq_network *network, int layer, rq_weight_role role)
{
    const int last = rq_matrices_in_role(network, layer, role) - 1;
    for (int expert = 0; expert <= last; expert += RQ_MAX(last, 1)) {
        const rq_tensor *tensor = rq_network_weight(network, layer, role, expert);
        if (!tensor->data)
            continue;
        const int32_t form[] = {role, tensor->type, tensor->rows, tensor->cols};
        add(hash, form, sizeof form);
        add_samples(hash, tensor->data, tensor->rows * rq_tensor_row_bytes(tensor));
        add_samples(hash, tensor->scales, rq_tensor_scale_bytes(tensor));
    }
}

static void add_layer(uint64_t *hash, const rq_network *network, int layer)
{
    const rq_layer_plan *l = rq_plan_of_layer(network, layer);
    const float settings[] = {l->cache_from,   l->selection_from,     l->ratio,
                              l->top_k,        l->candidate_blocks,   l->experts_used,
                              l->swiglu_limit, l->shared_swiglu_limit};
    add(hash, settings, sizeof settings);
    add(hash, l->rope_rates, sizeof l->rope_rates);
    add(hash, l->engram.multipliers, sizeof l->engram.multipliers);
    add(hash, l->engram.part_rows, sizeof l->engram.part_rows);
    for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++)
        add_role(hash, network, layer, role);
}

uint64_t rq_network_fingerprint(const rq_network *network)
{
    const rq_draft_network *draft = &network->draft;
    const int32_t settings[] = {network->architecture, network->padding_class, draft->kind,
                                draft->block_size};
    uint64_t hash = 0;
    add(&hash, &network->shape, sizeof network->shape);
    add(&hash, settings, sizeof settings);
    add(&hash, draft->taps, draft->tap_count * sizeof *draft->taps);
    if (network->token_classes)
        add(&hash, network->token_classes, network->shape.vocab * sizeof(int32_t));
    for (int layer = 0; layer < rq_layers_and_stages(network); layer++)
        add_layer(&hash, network, layer);
    for (rq_weight_role role = RQ_FIRST_MODEL_ROLE; role < RQ_W_COUNT; role++)
        add_role(&hash, network, RQ_NO_LAYER, role);
    return hash;
}
