/* Blending the streams into a sublayer's input, from the sums that the write-back left. */
#include "backend/cuda/mix/sums.cuh"

namespace rq::cuda::mixing
{
namespace
{

constexpr int THREADS = 8 * WARP;

/* A block takes one row and 1,024 columns; `parts` blocks of the first kernel covered the row. */
RQ_DEVICE void blend_item(Turn turn, Item item, const MixArgs &a, int parts)
{
    constexpr int SUM_LANES = 4; /* share the parts of one sum */
    __shared__ float sums[MIX_SUMS];
    turn.admit_next();

    const size_t row = item.y;
    const int wanted_col = (item.x * THREADS + threadIdx.x) * 4, col = min(wanted_col, a.width - 4);
    const int control = min(lane_id(), RQ_CONTROLS - 1);
    const float4 norm = *reinterpret_cast<const float4 *>(a.mixer.norm + col);
    const float base = a.mixer.fn ? a.mixer.base[control] : 0;
    const float scale = a.mixer.fn ? a.mixer.scale[min(control / RQ_STREAMS, 2)] : 0;
    turn.await();

    const float last_pre =
        a.blend == RQ_BLEND_PREVIOUS ? a.last_pre[row * RQ_STREAMS + lane_id() % RQ_STREAMS] : 0;
    float4 streams[RQ_STREAMS];
#pragma unroll
    for (int i = 0; i < RQ_STREAMS; i++)
        streams[i] =
            *reinterpret_cast<const float4 *>(a.streams + (row * RQ_STREAMS + i) * a.width + col);
    const int which = threadIdx.x / SUM_LANES;
    float sum = 0;
    if (which < MIX_SUMS)
#pragma unroll 8
        for (int part = threadIdx.x % SUM_LANES; part < parts; part += SUM_LANES)
            sum += a.sums[(row * parts + part) * MIX_SUMS + which];
    sum = lanes_sum<SUM_LANES>(sum);
    if (which < MIX_SUMS && threadIdx.x % SUM_LANES == 0)
        sums[which] = sum;
    __syncthreads(); /* the row's sums are there */

    const float *products = sums + RQ_CONTROLS;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < RQ_STREAMS; i++)
        squares += products[product_index(i, i)];
    const float z = sums[control] * rsqrtf(squares / (RQ_STREAMS * a.width) + a.norm_eps);
    const float value = fmaf(scale, z, base);
    if (a.mixer.fn && item.x == 0 && threadIdx.x < RQ_CONTROLS)
        a.controls[row * RQ_CONTROLS + control] = value;

    /* Lane i has the weight of stream i. */
    const float weight = a.blend == RQ_BLEND_FIRST
                             ? lane_id() == 0
                             : sigmoid(a.blend == RQ_BLEND_OWN ? value : last_pre) + a.mix_eps;
    float pre[RQ_STREAMS], blend_squares = 0;
    float4 blend = {};
#pragma unroll
    for (int i = 0; i < RQ_STREAMS; i++) {
        pre[i] = __shfl_sync(ALL_LANES, weight, i);
        blend = scaled_add(pre[i], streams[i], blend);
#pragma unroll
        for (int j = 0; j <= i; j++)
            blend_squares += (i == j ? 1 : 2) * pre[i] * pre[j] * products[product_index(i, j)];
    }
    const float factor = rsqrtf(fmaxf(blend_squares, 0) / a.width + a.norm_eps);
    if (col == wanted_col) {
        a.input.store(row, col / 2, {blend.x * factor * norm.x, blend.y * factor * norm.y});
        a.input.store(row, col / 2 + 1, {blend.z * factor * norm.z, blend.w * factor * norm.w});
    }
}

__global__ void __launch_bounds__(THREADS)
    blend_kernel(Turn turn, const __grid_constant__ MixArgs a, int parts)
{
    blend_item(turn, Item::of_this_block(), a, parts);
}

} // namespace
} // namespace rq::cuda::mixing

namespace rq::cuda
{

void mix(Queue &queue, const MixArgs &a)
{
    using namespace mixing;
    const double stream_bytes = 1.0 * a.rows * RQ_STREAMS * a.width * sizeof(float);
    const double output_bytes =
        1.0 * a.rows * (1 + a.routed_parts) * a.width * a.dense.value_bytes();
    queue.stage("write back", 2 * stream_bytes + output_bytes);
    const int parts =
        a.dense.format == Format::F32 ? write_back_rows(queue, a) : write_back_tiles(queue, a);
    if (!a.mixer.norm)
        return;
    queue.stage("blend", stream_bytes);
    queue.launch(blend_kernel, {dim3(RQ_CEIL_DIV(a.width, 4 * THREADS), a.rows), THREADS}, a,
                 parts);
}

} // namespace rq::cuda
