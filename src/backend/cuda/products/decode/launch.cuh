/* Which kernels a stage of decode products goes to. */
#pragma once

#include <vector>

#include "backend/cuda/chain/chain.cuh"
#include "backend/cuda/products/decode/many_rows.cuh"

namespace rq::cuda::decode
{

/* All of a stage's products, in launches that fit the card. */
struct StagePlan {
    std::vector<ManyRowsPlan> many_rows;
    std::vector<chain::Chain> chains;
    Products rest; /* for matvec */
};

/* Planning needs no GPU. */
StagePlan plan_stage(const Card &card, int rows, const rq_codebooks *books,
                     const Products &products);

} // namespace rq::cuda::decode
