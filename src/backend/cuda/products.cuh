/* The ways to multiply by weights. */
#pragma once

#include "backend/cuda/matrix.cuh"
#include "backend/cuda/queue.cuh"

namespace rq::cuda
{

/* The most picks in a bundle, for each of them. */
constexpr int STREAM_BUNDLE = 2;
constexpr int MATMUL_BUNDLE = 128;
constexpr int SHORT_BUNDLE = 32;
constexpr int EXACT_BUNDLE = 8;

/* matmul takes short bundles while most experts' picks fit in one. */
inline int matmul_bundle(const Product &p, int rows)
{
    constexpr int MOST_MEAN_PICKS = SHORT_BUNDLE * 3 / 4;
    const bool few = p.routed() && rows * p.picks_per_row <= p.experts * MOST_MEAN_PICKS;
    return few ? SHORT_BUNDLE : MATMUL_BUNDLE;
}

/* Products that do not depend on one another. */
constexpr int MAX_PRODUCTS = 7;
struct Products {
    Product items[MAX_PRODUCTS];
    int count = 0;

    void add(const Product &product) { items[count++] = product; }
    const Product *begin() const { return items; }
    const Product *end() const { return items + count; }
};

/* For decode, which is bound by reading the weights, there are two kernels. Inputs are F16_CHUNKS.
 * Each takes those of the products that suit it, and a row gets the same bits from either. */
inline bool can_stream(const Matrix &weights, const Matrix &up)
{
    return weights.codec != Codec::BLOCKS || !up.rows || up.type == weights.type;
}

inline bool is_streamed(const Product &p, int rows)
{
    const Codec codec = p.weights.codec;
    return can_stream(p.weights, p.up) &&
           (rows == 1 || p.routed() || codec == Codec::IQ2 || codec == Codec::Q2K);
}

void matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books);
void stream_matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books);

/* One row through two stages in a single launch, so that the second's weights arrive while the
 * first ends. All the products are streamed. `barrier` is a word of device memory that began as 0.
 */
struct Stage {
    Products products;
    Turn turn;
};
void stream_two_stages(Queue &queue, const Stage &first, const Stage &second, unsigned *barrier,
                       const rq_codebooks *books);

/* For prefill: bound by the tensor cores. Inputs are F16_PAIRS. */
void matmul(Queue &queue, const Product &product, int rows, const rq_codebooks *books);

/* For exact mode: F32 throughout, on weights as filed. */
void exact_product(Queue &queue, const Product &product, int rows, const rq_codebooks *books);

} // namespace rq::cuda
