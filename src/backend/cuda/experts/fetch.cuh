/* Experts that the GPU reads from the host's pinned memory by itself. Which ones is told in device
 * memory, so a recorded step can do it, and a hundred take one launch. */
#pragma once

#include "backend/cuda/weights/weights.cuh"

namespace rq::cuda
{

struct alignas(16) Fetch {
    const uint8_t *from; /* the expert's copy, by the device's address for it */
    size_t origin;
};

struct FetchList {
    int count;
    Fetch items[RQ_MAX_EXPERTS];
};

/* The device memory that its blocks work in. */
size_t fetch_landing_bytes(const rq_network &network);

struct FetchMemory {
    FetchList *list;
    uint8_t *landings;
    size_t landing_bytes;
};

/* Brings the listed experts into the layer's layout, which is not the file's. Their copies are laid
 * out as `any` is. If there are some, how long they took goes to `nanoseconds`. */
void fetch(Queue &queue, const FetchMemory &memory, const LayerWeights &layout,
           const rq_expert &any, uint32_t *nanoseconds);

} // namespace rq::cuda
