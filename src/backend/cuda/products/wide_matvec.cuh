#pragma once

#include "backend/cuda/products/products.cuh"

namespace rq::cuda
{

/* matvec's way for dense products with more rows than the tensor cores have columns. */
void wide_matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
                 bool follows, void *scratch);

} // namespace rq::cuda
