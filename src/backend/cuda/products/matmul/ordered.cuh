/* Loads of weights that stay ahead of the next barrier. The compiler would move those of memory.cuh
 * down to their first use, to spare registers, and there the warp would wait for each. */
#pragma once

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda::prefill
{

/* An address, for a codec's `load`. */
struct Ordered {
    const uint8_t *at;

    RQ_DEVICE Ordered operator+(int bytes) const { return {at + bytes}; }
};

RQ_DEVICE uint4 load_weights16(Ordered from)
{
    return __ldcg(reinterpret_cast<const uint4 *>(from.at));
}

RQ_DEVICE uint2 load_weights8(Ordered from)
{
    return __ldcg(reinterpret_cast<const uint2 *>(from.at));
}

RQ_DEVICE uint32_t load_weights4(Ordered from)
{
    return __ldcg(reinterpret_cast<const uint32_t *>(from.at));
}

RQ_DEVICE uint32_t load_weights2(Ordered from)
{
    return __ldcg(reinterpret_cast<const uint16_t *>(from.at));
}

} // namespace rq::cuda::prefill
