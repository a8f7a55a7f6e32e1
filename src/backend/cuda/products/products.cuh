/* The ways to multiply by weights. */
#pragma once

#include "backend/cuda/runtime/queue.cuh"
#include "backend/cuda/weights/matrix.cuh"

namespace rq::cuda
{

/* The most picks in a bundle, for each of them. */
constexpr int DECODE_BUNDLE = 4;
constexpr int MATMUL_BUNDLE = 128;
constexpr int SHORT_BUNDLE = 32;
constexpr int EXACT_BUNDLE = 8;

/* matmul pays for a bundle's picks in whole multiples of this. */
constexpr int BUNDLE_STEP = 16;

/* Up to this many rows can be streamed in one launch: they are the tensor cores' columns. */
constexpr int FEW_ROWS = 8;

/* That launch needs a few SMs for each pick. With more picks, it pays to group them by expert. */
inline bool should_group(int rows, int picks_per_row, const Card &card)
{
    constexpr double LEAST_PROCESSORS = 2.5;
    return rows > 1 &&
           (rows > FEW_ROWS || rows * picks_per_row * LEAST_PROCESSORS > card.processors);
}

/* matmul takes short bundles while most experts' picks fit in one. */
inline int matmul_bundle(int picks, int experts)
{
    constexpr int MOST_MEAN_PICKS = SHORT_BUNDLE * 3 / 4;
    return picks <= experts * MOST_MEAN_PICKS ? SHORT_BUNDLE : MATMUL_BUNDLE;
}

inline Product dense(const Matrix &weights, Operand input, Operand output)
{
    return {weights, {}, 0, input, output};
}

/* Products that do not depend on one another. */
constexpr int MAX_PRODUCTS = RQ_MAX_PRODUCTS;
struct Products {
    Product items[MAX_PRODUCTS];
    int count = 0;

    Products() = default;
    Products(const Product &only) : items{only}, count(1) {}

    void add(const Product &product) { items[count++] = product; }
    const Product *begin() const { return items; }
    const Product *end() const { return items + count; }
};

/* For decode, which is bound by reading the weights, there are the kernels of decode/, and these,
 * which take what decode::plan_stage leaves. A row gets the same bits from all of them. Inputs are
 * F16_CHUNKS. With `follows`, a streamed product of the same stage has waited for the inputs. */
void matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
            bool follows, void *scratch);

/* Room for the sums of that many runs, which no one product exceeds. See Product::split. */
constexpr int MATVEC_SCRATCH_RUNS = 4096 + 2 * MAX_SPLIT;
constexpr size_t MATVEC_SCRATCH_BYTES =
    sizeof(float) * MATVEC_SCRATCH_RUNS * TILE_ROWS * RQ_DECODE_ROWS;

/* Device memory for a copy of one product's inputs. */
struct Fp8Inputs {
    uint8_t *codes;
    float *factors; /* one for each row */
};

struct MatmulOptions {
    const rq_codebooks *books;
    bool gives_way; /* no block may stay on its SM for long: other streams' kernels need one */
    Fp8Inputs fp8;  /* unless null, products that suit FP8 are done in it, which needs Hopper */
};

/* For prefill: bound by the tensor cores. Inputs are F16_PAIRS. */
void matmul(Queue &queue, const Products &products, int rows, const MatmulOptions &options);

/* For exact mode: F32 throughout, on weights as filed. */
void exact_product(Queue &queue, const Product &product, int rows, const rq_codebooks *books);

} // namespace rq::cuda
