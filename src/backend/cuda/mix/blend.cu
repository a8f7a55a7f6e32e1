/* Blending the streams into a sublayer's input, from the sums that the write-back left. */
#include "backend/cuda/mix/sums.cuh"

namespace rq::cuda::mixing
{
namespace
{

constexpr int THREADS = BLEND_COLS / 4;
constexpr int SUM_LANES = 4; /* share the parts of one sum */
constexpr int LEAN_SHARES = 2, LEAN_BLOCKS_EACH = 6;

/* A block takes one row and 1,024 columns; `parts` blocks of the first kernel covered the row.
 *
 * A large batch has few parts, and wants many loads in flight. Its kernel is LEAN, so that an SM
 * holds more blocks. */
template <bool LEAN>
__global__ void __launch_bounds__(THREADS, LEAN ? LEAN_BLOCKS_EACH : 1)
    blend_kernel(Turn turn, const __grid_constant__ MixArgs a, int parts)
{
    __shared__ float sums[MIX_SUMS];
    turn.admit_next();

    const size_t row = blockIdx.y;
    const int wanted_col = (blockIdx.x * THREADS + threadIdx.x) * 4,
              col = min(wanted_col, a.width - 4);
    const int control = min(lane_id(), RQ_CONTROLS - 1);
    const float4 norm = *reinterpret_cast<const float4 *>(a.mixer.norm + col);
    const float base = a.mixer.fn ? a.mixer.base[control] : 0;
    const float scale = a.mixer.fn ? a.mixer.scale[min(control / RQ_STREAMS, 2)] : 0;
    const bool by_post = !LEAN && a.posted_streams;
    if (!by_post)
        turn.await();

    /* A thread's first few shares of a sum are asked for together with the rest. */
    constexpr int SHARES = LEAN ? LEAN_SHARES : 10;
    const int which = threadIdx.x / SUM_LANES, first_part = threadIdx.x % SUM_LANES;
    const float *streams_at = (by_post ? a.posted_streams : a.streams) + row * RQ_STREAMS * a.width;
    uint4 streams[RQ_STREAMS];
    uint32_t last_pre = 0;
    float sum = 0;
#pragma unroll 1
    for (int first = first_part; first - first_part < parts; first += SHARES * SUM_LANES) {
        uint32_t shares[SHARES] = {};
        until_delivered([&] {
#pragma unroll
            for (int i = 0; i < SHARES; i++)
                if (const int part = first + i * SUM_LANES; which < MIX_SUMS && part < parts)
                    look(shares[i], a.sums + (row * parts + part) * MIX_SUMS + which);
#pragma unroll
            for (int i = 0; i < RQ_STREAMS; i++)
                look(streams[i], streams_at + i * a.width + col);
            if (a.blend == RQ_BLEND_PREVIOUS)
                look(last_pre, a.last_pre + row * RQ_STREAMS + lane_id() % RQ_STREAMS);
            bool blank = last_pre == BLANK;
#pragma unroll
            for (const uint32_t share : shares)
                blank |= share == BLANK;
#pragma unroll
            for (const uint4 &words : streams)
                blank |= has_blank(words);
            return blank && by_post;
        });
#pragma unroll
        for (const uint32_t share : shares)
            sum += __uint_as_float(share);
    }
    if (by_post)
        turn.note_start();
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

    /* Lane i has the weight of stream i. */
    const float weight =
        a.blend == RQ_BLEND_FIRST
            ? lane_id() == 0
            : sigmoid(a.blend == RQ_BLEND_OWN ? value : __uint_as_float(last_pre)) + a.mix_eps;
    float pre[RQ_STREAMS], blend_squares = 0;
    float4 blend = {};
#pragma unroll
    for (int i = 0; i < RQ_STREAMS; i++) {
        pre[i] = __shfl_sync(ALL_LANES, weight, i);
        blend = scaled_add(pre[i], *reinterpret_cast<const float4 *>(&streams[i]), blend);
#pragma unroll
        for (int j = 0; j <= i; j++)
            blend_squares += (i == j ? 1 : 2) * pre[i] * pre[j] * products[product_index(i, j)];
    }
    const float factor = rsqrtf(fmaxf(blend_squares, 0) / a.width + a.norm_eps);
    const float2 pairs[] = {{blend.x * factor * norm.x, blend.y * factor * norm.y},
                            {blend.z * factor * norm.z, blend.w * factor * norm.w}};
    Turn{}.await();
    if (col == wanted_col)
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (by_post)
                post(static_cast<uint32_t *>(a.posted_input) + row * a.input.stride / 2 +
                         chunked_place(col / 2 + i),
                     a.input.narrowed(pairs[i]));
            a.input.store(row, col / 2 + i, pairs[i]);
        }
    if (a.mixer.fn && blockIdx.x == 0 && threadIdx.x < RQ_CONTROLS)
        a.controls[row * RQ_CONTROLS + control] = value;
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
    const bool lean = a.rows > RQ_DECODE_ROWS && parts <= LEAN_SHARES * SUM_LANES;
    queue.launch(lean ? blend_kernel<true> : blend_kernel<false>,
                 {dim3(blend_blocks(a), a.rows), THREADS}, a, parts);
}

} // namespace rq::cuda
