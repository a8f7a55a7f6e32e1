/* Products in F32, on weights as filed. A warp takes two weight rows against one bundle. */
#include "backend/cuda/products/products.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = 8;

using Sums = float[2][EXACT_BUNDLE];

RQ_DEVICE void multiply(Sums &sums, const rq_tensor &weights, int first_row,
                        const float *const (&inputs)[EXACT_BUNDLE], int count,
                        const rq_codebooks *books)
{
    for (int col = lane_id() * GROUP_COLS; col < weights.cols; col += WARP * GROUP_COLS) {
        float w[2][GROUP_COLS];
#pragma unroll
        for (int i = 0; i < 2; i++)
            rq_tensor_decode8(w[i], &weights, min(first_row + i, weights.rows - 1), col, books);
#pragma unroll
        for (int member = 0; member < EXACT_BUNDLE; member++) {
            if (member >= count)
                break;
            const float4 *at = reinterpret_cast<const float4 *>(inputs[member] + col);
            const float4 a = at[0], b = at[1];
            const float x[GROUP_COLS] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
            for (int j = 0; j < 2 * GROUP_COLS; j++)
                sums[j % 2][member] = fmaf(w[j % 2][j / 2], x[j / 2], sums[j % 2][member]);
        }
    }
}

__global__ void __launch_bounds__(WARPS *WARP)
    exact_kernel(Turn turn, const __grid_constant__ Product p, int rows, const rq_codebooks *books)
{
    turn.await();
    turn.admit_next();
    const int pair = blockIdx.x * WARPS + warp_id();
    if (2 * pair >= p.weights.rows || (p.routed() && blockIdx.y >= *p.routing.bundle_count))
        return;
    const Bundle bundle = p.bundle(blockIdx.y, rows, EXACT_BUNDLE);
    const Operand input = p.input.from_col(p.input_col(2 * pair));
    const float *inputs[EXACT_BUNDLE];
#pragma unroll
    for (int member = 0; member < EXACT_BUNDLE; member++)
        inputs[member] =
            input.row<float>(p.input_row(p.output_row(bundle, min(member, bundle.count - 1))));

    float2 result = {0, 0}; /* lane i keeps member i's */
#pragma unroll 1
    for (int matrix = 0; matrix < (p.gated() ? 2 : 1); matrix++) {
        Sums sums = {};
        multiply(sums, (matrix ? p.up : p.weights).as_filed(bundle.origin), 2 * pair, inputs,
                 bundle.count, books);
#pragma unroll
        for (int member = 0; member < EXACT_BUNDLE; member++) {
            const float2 v = {lanes_sum(sums[0][member]), lanes_sum(sums[1][member])};
            if (lane_id() == member)
                result = matrix ? p.swiglu()(result, v) : v;
        }
    }
    if (lane_id() < bundle.count) {
        const int row = p.output_row(bundle, lane_id());
        p.output.store(row, pair, scaled(result, p.factor(row)));
    }
}

} // namespace

void exact_product(Queue &queue, const Product &p, int rows, const rq_codebooks *books)
{
    const dim3 blocks(RQ_CEIL_DIV(p.weights.rows, 2 * WARPS), p.max_bundles(rows, EXACT_BUNDLE));
    queue.launch(exact_kernel, {blocks, WARPS * WARP}, p, rows, books);
}

} // namespace rq::cuda
