/* Hyper-connections, in two kernels.
 *
 * The first writes the last sublayer's output back into the streams. While the new streams are in
 * registers it sums, over its columns, what the next mixer needs: the 24 products with `fn`, and
 * the 10 products of one stream with another. The second adds up those sums and blends the streams.
 * The products of streams give both norms, that of all four and that of any blend, with no further
 * pass.
 */
#include <algorithm>

#include "backend/cuda/stages.cuh"
#include "backend/cuda/tensor_core.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCK_ROWS = MMA_ROWS; /* at most */
constexpr int STREAM_PRODUCTS = RQ_STREAMS * (RQ_STREAMS + 1) / 2;
constexpr int CONTROL_TILES = RQ_CONTROLS / MMA_COLS;
static_assert(MIX_COLS == WARPS * QUAD * 4 && MIX_SUMS >= RQ_CONTROLS + STREAM_PRODUCTS);

/* The place of the product of streams i and j, for j <= i. */
__host__ __device__ constexpr int product_index(int i, int j)
{
    return i * (i + 1) / 2 + j;
}

RQ_DEVICE float sigmoid(float x)
{
    return __fdividef(1, 1 + __expf(-x));
}

RQ_DEVICE float4 scaled_add(float factor, float4 v, float4 sum)
{
    return {fmaf(factor, v.x, sum.x), fmaf(factor, v.y, sum.y), fmaf(factor, v.z, sum.z),
            fmaf(factor, v.w, sum.w)};
}

struct alignas(16) Gates {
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
    Gates g;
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

/* Adds up 32 values over the warp, a different one for each lane: lane i returns the sum of all
 * values[i]. Each round halves both the values that a lane holds and the lanes that hold each. */
template <int HALF = WARP / 2>
RQ_DEVICE float transposed_sum(float *values)
{
    const bool upper = lane_id() & HALF;
#pragma unroll
    for (int i = 0; i < HALF; i++) {
        const float low = values[i], high = values[HALF + i];
        values[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, HALF);
    }
    if constexpr (HALF > 1)
        return transposed_sum<HALF / 2>(values);
    return values[0];
}

/* One column of one row's streams, and of the F32 output that is to be written back. */
struct Column {
    float streams[RQ_STREAMS];
    float parts[OUTPUT_PARTS];

    RQ_DEVICE void load(const MixArgs &a, size_t row, int col)
    {
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            streams[i] = a.streams[(row * RQ_STREAMS + i) * a.width + col];
#pragma unroll
        for (int i = 0; i < OUTPUT_PARTS; i++)
            parts[i] = a.write_back && i <= a.routed_parts ? output_part<float>(a, row, i)[col] : 0;
    }

    RQ_DEVICE void write_back(const MixArgs &a, size_t row, int col, const Gates &gates)
    {
        float output = 0, mixed[RQ_STREAMS];
#pragma unroll
        for (const float part : parts)
            output += part;
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++) {
            mixed[to] = gates.post[to] * output;
#pragma unroll
            for (int from = 0; from < RQ_STREAMS; from++)
                mixed[to] = fmaf(gates.comb[from][to], streams[from], mixed[to]);
        }
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++)
            a.streams[(row * RQ_STREAMS + to) * a.width + col] = streams[to] = mixed[to];
    }

    /* The warp's MIX_SUMS sums. */
    RQ_DEVICE void sum(float *out, const float (&fn)[RQ_CONTROLS][RQ_STREAMS]) const
    {
        const float(&x)[RQ_STREAMS] = streams;
        float values[MIX_SUMS] = {};
#pragma unroll
        for (int i = 0; i < RQ_CONTROLS; i++)
            values[i] =
                fmaf(fn[i][0], x[0], fmaf(fn[i][1], x[1], fmaf(fn[i][2], x[2], fn[i][3] * x[3])));
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
#pragma unroll
            for (int j = 0; j <= i; j++)
                values[RQ_CONTROLS + product_index(i, j)] = x[i] * x[j];
        out[lane_id()] = transposed_sum(values);
#pragma unroll
        for (int i = WARP; i < MIX_SUMS; i++) {
            const float sum = i < RQ_CONTROLS + STREAM_PRODUCTS ? lanes_sum(values[i]) : 0;
            if (lane_id() == 0)
                out[i] = sum;
        }
    }
};

/* The first threads work out the gates of the block's rows. */
RQ_DEVICE void share_gates(Gates *gates, const MixArgs &a, int first_row, int rows)
{
    if (a.write_back && threadIdx.x < rows)
        gates[threadIdx.x] = make_gates(a.controls + (first_row + threadIdx.x) * RQ_CONTROLS,
                                        a.sinkhorn_iterations, a.mix_eps);
    __syncthreads(); /* they are there */
}

/* Adds up the warps' sums, which are [WARPS_USED][BLOCK_ROWS][MIX_SUMS], and writes the block's. */
template <int WARPS_USED>
RQ_DEVICE void write_sums(const float (&sums)[WARPS_USED][BLOCK_ROWS][MIX_SUMS], const MixArgs &a,
                          size_t first_row, int rows)
{
    __syncthreads(); /* every warp's sums are there */
#pragma unroll 1
    for (int i = threadIdx.x; i < rows * MIX_SUMS; i += WARPS_USED * WARP) {
        const int row = i / MIX_SUMS, which = i % MIX_SUMS;
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS_USED; warp++)
            sum += sums[warp][row][which];
        a.sums[((first_row + row) * gridDim.x + blockIdx.x) * MIX_SUMS + which] = sum;
    }
}

/* For decode and exact mode, in F32: a thread takes one column of `block_rows` rows in turn. */
__global__ void __launch_bounds__(MIX_COLS, 3)
    write_back_rows_kernel(Turn turn, const __grid_constant__ MixArgs a, int block_rows)
{
    __shared__ Gates gates[BLOCK_ROWS];
    __shared__ float sums[MIX_COLS / WARP][BLOCK_ROWS][MIX_SUMS];
    turn.admit_next();

    const int first_row = blockIdx.y * block_rows, rows = min(block_rows, a.rows - first_row);
    const int col = blockIdx.x * MIX_COLS + threadIdx.x;
    float fn[RQ_CONTROLS][RQ_STREAMS] = {};
    if (a.mixer.fn)
#pragma unroll
        for (int i = 0; i < RQ_CONTROLS * RQ_STREAMS; i++)
            fn[i / RQ_STREAMS][i % RQ_STREAMS] = load_early(a.mixer.fn + i * a.width + col);
    /* The controls are a whole sublayer old, so Sinkhorn's iterations run during the wait. */
    share_gates(gates, a, first_row, rows);
    turn.await();

    Column next;
    next.load(a, first_row, col);
#pragma unroll 1
    for (int i = 0; i < rows; i++) {
        Column x = next;
        if (i + 1 < rows) {
            next.load(a, first_row + i + 1, col);
        }
        if (a.write_back)
            x.write_back(a, first_row + i, col, gates[i]);
        x.sum(sums[warp_id()][i], fn);
    }
    write_sums(sums, a, first_row, rows);
}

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

/* For prefill: a block takes 16 rows and `block_cols` columns. Lane 4g + t of a warp has rows g and
 * g + 8, and four of the warp's 16 columns. */
__global__ void __launch_bounds__(THREADS)
    write_back_kernel(Turn turn, const __grid_constant__ MixArgs a, int block_cols)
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
    write_sums(sums, a, first_row, rows);
}

/* A block takes one row and 1,024 columns; `parts` blocks of the first kernel covered the row. */
__global__ void __launch_bounds__(THREADS)
    blend_kernel(Turn turn, const __grid_constant__ MixArgs a, int parts)
{
    constexpr int SUM_LANES = 4; /* share the parts of one sum */
    __shared__ float sums[MIX_SUMS];
    turn.admit_next();

    const size_t row = blockIdx.y;
    const int wanted_col = (blockIdx.x * THREADS + threadIdx.x) * 4,
              col = min(wanted_col, a.width - 4);
    const int control = min(lane_id(), RQ_CONTROLS - 1);
    const float4 norm = *reinterpret_cast<const float4 *>(a.mixer.norm + col);
    const float base = a.mixer.base[control], scale = a.mixer.scale[min(control / RQ_STREAMS, 2)];
    turn.await();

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
    if (blockIdx.x == 0 && threadIdx.x < RQ_CONTROLS)
        a.controls[row * RQ_CONTROLS + control] = value;

    float pre[RQ_STREAMS], blend_squares = 0;
    float4 blend = {};
#pragma unroll
    for (int i = 0; i < RQ_STREAMS; i++) {
        pre[i] = __shfl_sync(ALL_LANES, sigmoid(value) + a.mix_eps, i);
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

} // namespace

void mix(Queue &queue, const MixArgs &a)
{
    const bool by_rows = a.dense.format == Format::F32;
    constexpr int WAVES = 4;
    const int row_blocks = RQ_CEIL_DIV(a.rows, MMA_ROWS);
    const int wanted_parts = std::max(WAVES * queue.card().processors / row_blocks, 1);
    const int block_cols =
        by_rows ? MIX_COLS : RQ_ROUND_UP(RQ_CEIL_DIV(a.width, wanted_parts), MIX_COLS);
    const int parts = RQ_CEIL_DIV(a.width, block_cols);
    const int block_rows =
        std::min(RQ_CEIL_DIV(a.rows * parts, 2 * queue.card().processors), BLOCK_ROWS);
    const double stream_bytes = 1.0 * a.rows * RQ_STREAMS * a.width * sizeof(float);

    queue.stage("write back", 2 * stream_bytes + 1.0 * a.rows * (1 + a.routed_parts) * a.width *
                                                     a.dense.value_bytes());
    if (by_rows)
        queue.launch(write_back_rows_kernel,
                     {dim3(parts, RQ_CEIL_DIV(a.rows, block_rows)), MIX_COLS}, a, block_rows);
    else
        queue.launch(write_back_kernel, {dim3(parts, row_blocks), THREADS}, a, block_cols);
    if (!a.mixer.fn)
        return;
    queue.stage("blend", stream_bytes);
    queue.launch(blend_kernel, {dim3(RQ_CEIL_DIV(a.width, 4 * THREADS), a.rows), THREADS}, a,
                 parts);
}

} // namespace rq::cuda
