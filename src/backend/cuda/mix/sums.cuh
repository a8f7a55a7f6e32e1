/* Hyper-connections, in two kernels.
 *
 * The first writes the last sublayer's output back into the streams. While the new streams are in
 * registers it sums, over its columns, what the next mixer needs: the 24 products with `fn`, and
 * the 10 products of one stream with another. The second adds up those sums and blends the streams.
 * The products of streams give both norms, that of all four and that of any blend, with no further
 * pass.
 *
 * In V4.1 the blend takes the `pre` controls of the mixer before. The first kernel sets those
 * aside, since the second replaces them.
 *
 * With one row, the output, the sums and the blend may go by post (see MixArgs). Each kernel then
 * waits for the launches before it only when it has something else to write.
 *
 * The first has two forms: rows.cu and tiles.cu. The second is in blend.cu.
 */
#pragma once

#include "backend/cuda/primitives/tensor_core.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda::mixing
{

constexpr int BLOCK_ROWS = MMA_ROWS; /* at most */
constexpr int STREAM_PRODUCTS = RQ_STREAMS * (RQ_STREAMS + 1) / 2;
static_assert(MIX_SUMS >= RQ_CONTROLS + STREAM_PRODUCTS);

/* The first kernel. Each returns how many blocks cover a row, and so leave sums for it. */
int write_back_rows(Queue &queue, const MixArgs &a);
int write_back_tiles(Queue &queue, const MixArgs &a);

/* Of the second kernel, for each row. */
constexpr int BLEND_COLS = 1024;

inline int blend_blocks(const MixArgs &a)
{
    return RQ_CEIL_DIV(a.width, BLEND_COLS);
}

/* The place of the product of streams i and j, for j <= i. */
__host__ __device__ constexpr int product_index(int i, int j)
{
    return i * (i + 1) / 2 + j;
}

RQ_DEVICE float4 scaled_add(float factor, float4 v, float4 sum)
{
    return {fmaf(factor, v.x, sum.x), fmaf(factor, v.y, sum.y), fmaf(factor, v.z, sum.z),
            fmaf(factor, v.w, sum.w)};
}

struct alignas(16) Gates {
    float pre[RQ_STREAMS]; /* still as controls */
    float post[RQ_STREAMS];
    float comb[RQ_STREAMS][RQ_STREAMS]; /* [from][to] */
};

/* Divides each row of m, or each column, by its sum plus eps. */
template <bool COLUMNS>
RQ_DEVICE void normalise(float (&m)[RQ_STREAMS][RQ_STREAMS], float eps)
{
#pragma unroll
    for (int line = 0; line < RQ_STREAMS; line++) {
        const auto at = [&](int i) -> float & { return COLUMNS ? m[i][line] : m[line][i]; };
        const float inverse = __fdividef(1, (at(0) + at(1)) + (at(2) + at(3)) + eps);
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            at(i) *= inverse;
    }
}

RQ_DEVICE Gates make_gates(const float *controls, int iterations, float eps)
{
    Gates g = {};
#pragma unroll
    for (int i = 0; i < RQ_STREAMS; i++) {
        g.post[i] = 2 * sigmoid(controls[RQ_STREAMS + i]);
        const float *z = controls + (2 + i) * RQ_STREAMS;
        const float largest = fmaxf(fmaxf(z[0], z[1]), fmaxf(z[2], z[3]));
#pragma unroll
        for (int j = 0; j < RQ_STREAMS; j++)
            g.comb[i][j] = __expf(z[j] - largest);
    }
    normalise<false>(g.comb, 0);
#pragma unroll
    for (int i = 0; i < RQ_STREAMS * RQ_STREAMS; i++)
        g.comb[i / RQ_STREAMS][i % RQ_STREAMS] += eps;
    normalise<true>(g.comb, eps);
#pragma unroll 1
    for (int i = 1; i < iterations; i++) {
        normalise<false>(g.comb, eps);
        normalise<true>(g.comb, eps);
    }
    return g;
}

constexpr int OUTPUT_PARTS = 1 + RQ_MAX_EXPERTS_USED;

/* Part 0 of a row's output is the dense one, and the routed ones follow. */
template <class T>
RQ_DEVICE const T *output_part(const MixArgs &a, size_t row, int i)
{
    return i ? static_cast<const T *>(a.routed.data) + row * a.routed_parts * a.width +
                   (i - 1) * a.width
             : static_cast<const T *>(a.dense.data) + row * a.width;
}

/* The first threads work out the gates of the block's rows. */
RQ_DEVICE void share_gates(Gates *gates, const MixArgs &a, int first_row, int rows)
{
    if (a.write_back && threadIdx.x < rows)
        gates[threadIdx.x] = make_gates(a.controls + (first_row + threadIdx.x) * RQ_CONTROLS,
                                        a.sinkhorn_iterations, a.mix_eps);
    if (a.blend == RQ_BLEND_PREVIOUS && threadIdx.x < rows)
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            gates[threadIdx.x].pre[i] = a.controls[(first_row + threadIdx.x) * RQ_CONTROLS + i];
    __syncthreads(); /* they are there */
}

/* Adds up the warps' sums, and writes the block's. */
template <int WARPS_USED, int ROWS>
RQ_DEVICE void write_sums(const float (&sums)[WARPS_USED][ROWS][MIX_SUMS], const Gates *gates,
                          const MixArgs &a, size_t first_row, int rows)
{
    if (a.blend == RQ_BLEND_PREVIOUS && blockIdx.x == 0 && threadIdx.x < rows * RQ_STREAMS)
        post(a.last_pre + first_row * RQ_STREAMS + threadIdx.x,
             gates[threadIdx.x / RQ_STREAMS].pre[threadIdx.x % RQ_STREAMS]);
    __syncthreads(); /* every warp's sums are there */
#pragma unroll 1
    for (int i = threadIdx.x; i < rows * MIX_SUMS; i += WARPS_USED * WARP) {
        const int row = i / MIX_SUMS, which = i % MIX_SUMS;
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS_USED; warp++)
            sum += sums[warp][row][which];
        post(a.sums + ((first_row + row) * gridDim.x + blockIdx.x) * MIX_SUMS + which, sum);
    }
}

} // namespace rq::cuda::mixing
