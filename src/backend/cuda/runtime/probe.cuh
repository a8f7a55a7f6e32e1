/* What card there is, and which form of the kernels it runs. */
#pragma once

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda
{

/* Every supported card lets a block have this much shared memory. */
constexpr size_t LEAST_SHARED_BYTES = 99 << 10;

/* What the kernels were compiled for and may use. */
struct Card {
    int processors;
    size_t shared_bytes; /* that one block may ask for */
    bool hopper;         /* the kernels have ASYNC_PRODUCTS */
    bool overlaps;       /* the kernels have griddepcontrol */
    int shared_percent;  /* of the most that an SM can have; under 100 only as a smaller card */
};

/* As in rq_device. */
rq_status probe(rq_device_info *out, int number, rq_error *err);

/* The card as it is, or as the smaller one that `options` describe. */
rq_status describe_card(Card *out, const rq_backend_options &options, rq_error *err);

} // namespace rq::cuda
