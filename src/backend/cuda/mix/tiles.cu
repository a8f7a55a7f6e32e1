/* The write-back for prefill, with the mixer's products on the tensor cores. */
#include <algorithm>

#include "backend/cuda/mix/sums.cuh"

namespace rq::cuda::mixing
{
namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int CONTROL_TILES = RQ_CONTROLS / MMA_COLS;
static_assert(MIX_COLS == WARPS * QUAD * 4);

/* Four columns of one row's streams, and of the output that is to be written back. */
struct Columns {
    float4 streams[RQ_STREAMS];
    uint2 parts[OUTPUT_PARTS]; /* BF16 */

    RQ_DEVICE float4 *place(const MixArgs &a, size_t row, int stream, int col) const
    {
        return reinterpret_cast<float4 *>(a.streams + (row * RQ_STREAMS + stream) * a.width + col);
    }

    /* A row past the batch's end reads as its last. */
    RQ_DEVICE void load(const MixArgs &a, size_t row, int col)
    {
        row = min(row, static_cast<size_t>(a.rows - 1));
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            streams[i] = *place(a, row, i, col);
#pragma unroll
        for (int i = 0; i < OUTPUT_PARTS; i++) {
            parts[i] = {};
            if (a.write_back && i <= a.routed_parts)
                parts[i] =
                    *reinterpret_cast<const uint2 *>(output_part<__nv_bfloat16>(a, row, i) + col);
        }
    }

    /* The registers hold only one pass, so the next is sent for while this one is worked on. */
    RQ_DEVICE void prefetch(const MixArgs &a, size_t row, int col) const
    {
        if (row >= a.rows)
            return;
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            prefetch_line(place(a, row, i, col));
#pragma unroll
        for (int i = 0; i < OUTPUT_PARTS; i++)
            if (a.write_back && i <= a.routed_parts)
                prefetch_line(output_part<__nv_bfloat16>(a, row, i) + col);
    }

    RQ_DEVICE void write_back(const MixArgs &a, size_t row, int col, const Gates &gates)
    {
        float4 output = {}, mixed[RQ_STREAMS];
#pragma unroll
        for (const uint2 &part : parts) {
            const float2 u = from_bfloats(part.x), v = from_bfloats(part.y);
            output = {output.x + u.x, output.y + u.y, output.z + v.x, output.w + v.y};
        }
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++) {
            mixed[to] = scaled_add(gates.post[to], output, {});
#pragma unroll
            for (int from = 0; from < RQ_STREAMS; from++)
                mixed[to] = scaled_add(gates.comb[from][to], streams[from], mixed[to]);
        }
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++)
            *place(a, row, to, col) = streams[to] = mixed[to];
    }

    RQ_DEVICE void add_products(float (&products)[STREAM_PRODUCTS]) const
    {
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
#pragma unroll
            for (int j = 0; j <= i; j++) {
                const float4 &u = streams[i], &v = streams[j];
                float &sum = products[product_index(i, j)];
                sum = fmaf(u.x, v.x, fmaf(u.y, v.y, fmaf(u.z, v.z, fmaf(u.w, v.w, sum))));
            }
    }
};

/* What TF32 leaves out of x. */
RQ_DEVICE uint32_t tf32_remainder(uint32_t x)
{
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(x & 0xFFFFE000U));
}

/* A product as good as F32's from three in TF32: two columns of two rows, against `fn`. */
RQ_DEVICE void precise_mma(float *sums, float2 row0, float2 row1, float2 fn)
{
    const Fragment x = {__float_as_uint(row0.x), __float_as_uint(row1.x), __float_as_uint(row0.y),
                        __float_as_uint(row1.y)};
    const uint32_t w0 = __float_as_uint(fn.x), w1 = __float_as_uint(fn.y);
    mma_tf32(sums,
             {tf32_remainder(x.x), tf32_remainder(x.y), tf32_remainder(x.z), tf32_remainder(x.w)},
             w0, w1);
    mma_tf32(sums, x, tf32_remainder(w0), tf32_remainder(w1));
    mma_tf32(sums, x, w0, w1);
}

/* A block takes 16 rows and `block_cols` columns. Lane 4g + t of a warp has rows g and
 * g + 8, and four of the warp's 16 columns. */
__global__ void __launch_bounds__(THREADS)
    write_back_tiles_kernel(Turn turn, const __grid_constant__ MixArgs a, int block_cols)
{
    __shared__ Gates gates[MMA_ROWS];
    __shared__ float sums[WARPS][MMA_ROWS][MIX_SUMS];
    turn.await();

    const int g = lane_id() / QUAD, t = lane_id() % QUAD, first_row = blockIdx.y * MMA_ROWS;
    const int end = min((blockIdx.x + 1) * block_cols, a.width);
    int col = blockIdx.x * block_cols + (warp_id() * QUAD + t) * 4;
    float4 fn[CONTROL_TILES][RQ_STREAMS] = {};
    const auto load_fn = [&] {
        if (a.mixer.fn && col < end)
#pragma unroll
            for (int i = 0; i < CONTROL_TILES * RQ_STREAMS; i++) {
                const int control = i / RQ_STREAMS * MMA_COLS + g, stream = i % RQ_STREAMS;
                fn[i / RQ_STREAMS][stream] = __ldg(reinterpret_cast<const float4 *>(
                    a.mixer.fn + (control * RQ_STREAMS + stream) * a.width + col));
            }
    };
    load_fn();
    const int rows = min(BLOCK_ROWS, a.rows - first_row);
    share_gates(gates, a, first_row, rows);

    float z[CONTROL_TILES][4] = {}, products[2][STREAM_PRODUCTS] = {};
    while (col < end) {
        Columns x[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            x[i].load(a, first_row + g + 8 * i, col);
        if (col + MIX_COLS < end && t % 2 == 0)
            x[0].prefetch(a, first_row + g + 4 * t, col - 4 * t + MIX_COLS);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (a.write_back && first_row + g + 8 * i < a.rows)
                x[i].write_back(a, first_row + g + 8 * i, col, gates[g + 8 * i]);
            x[i].add_products(products[i]);
        }
#pragma unroll
        for (int stream = 0; stream < RQ_STREAMS; stream++)
#pragma unroll
            for (int tile = 0; tile < CONTROL_TILES; tile++) {
                const float4 &u = x[0].streams[stream], &v = x[1].streams[stream],
                             &w = fn[tile][stream];
                precise_mma(z[tile], {u.x, u.y}, {v.x, v.y}, {w.x, w.y});
                precise_mma(z[tile], {u.z, u.w}, {v.z, v.w}, {w.z, w.w});
            }
        col += MIX_COLS;
        load_fn();
    }

#pragma unroll
    for (int i = 0; i < 2; i++) {
        float *mine = sums[warp_id()][g + 8 * i];
#pragma unroll
        for (int j = 0; j < 2 * CONTROL_TILES; j++)
            mine[j / 2 * MMA_COLS + 2 * t + j % 2] = z[j / 2][2 * i + j % 2];
#pragma unroll
        for (int j = 0; j < MIX_SUMS - RQ_CONTROLS; j++) {
            const float sum = j < STREAM_PRODUCTS ? lanes_sum<QUAD>(products[i][j]) : 0;
            if (t == 0)
                mine[RQ_CONTROLS + j] = sum;
        }
    }
    write_sums(sums, a, Item::of_this_block(), first_row, rows);
}

} // namespace

int write_back_tiles(Queue &queue, const MixArgs &a)
{
    constexpr int WAVES = 4;
    const int row_blocks = RQ_CEIL_DIV(a.rows, MMA_ROWS);
    const int wanted_parts = std::max(WAVES * queue.card().processors / row_blocks, 1);
    const int block_cols = RQ_ROUND_UP(RQ_CEIL_DIV(a.width, wanted_parts), MIX_COLS);
    const int parts = RQ_CEIL_DIV(a.width, block_cols);
    queue.launch(write_back_tiles_kernel, {dim3(parts, row_blocks), THREADS}, a, block_cols);
    return parts;
}

} // namespace rq::cuda::mixing
