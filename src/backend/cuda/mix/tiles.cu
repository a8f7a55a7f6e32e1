/* The write-back for prefill, with the mixer's products on the tensor cores.
 *
 * A block goes along its rows a *pass* at a time. Memory wants a warp to take a long run of one
 * row, and the tensor cores want it to take a little of many rows. So the new streams go from the
 * first arrangement to the second through shared memory. */
#include "backend/cuda/mix/sums.cuh"

namespace rq::cuda::mixing
{
namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCKS_EACH = 2; /* so that one loads while the other computes */
constexpr int CONTROL_TILES = RQ_CONTROLS / MMA_COLS;

/* A thread takes a *four* of neighbouring columns. A pass has one for each of a row's lanes. */
constexpr int ROW_LANES = THREADS / BLOCK_ROWS, PASS_COLS = 4 * ROW_LANES;
constexpr int STREAM_WARPS = WARPS / RQ_STREAMS; /* share a stream's products with `fn` */
constexpr int LANE_FOURS = ROW_LANES / STREAM_WARPS / QUAD; /* of a row, in those products */
static_assert(MIX_COLS % PASS_COLS == 0 && ROW_LANES >= WARPS);

/* Four columns of one row's streams, and of the last sublayer's output. */
struct Columns {
    float4 streams[RQ_STREAMS];
    float4 output;

    RQ_DEVICE void write_back(const Gates &gates)
    {
        float4 mixed[RQ_STREAMS];
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++) {
            mixed[to] = scaled_add(gates.post[to], output, {});
#pragma unroll
            for (int from = 0; from < RQ_STREAMS; from++)
                mixed[to] = scaled_add(gates.comb[from][to], streams[from], mixed[to]);
        }
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++)
            streams[to] = mixed[to];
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

/* The same on their way from memory, with the output still in its BF16 parts. */
template <bool ROUTED>
class Reader
{
public:
    RQ_DEVICE Reader(const MixArgs &a, size_t row, int col)
        : a_(a),
          streams_at_(reinterpret_cast<float4 *>(a.streams + row * RQ_STREAMS * a.width + col)),
          dense_at_(part_at(row, 0, col)), routed_at_(part_at(row, 1, col))
    {
    }

    /* Starts the next pass's loads. */
    RQ_DEVICE void start()
    {
        const int pitch = a_.width / 4;
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            streams_[i] = streams_at_[i * pitch];
        if (a_.write_back)
            parts_[0] = __ldcs(dense_at_);
#pragma unroll
        for (int i = 1; i < PARTS; i++)
            if (i <= a_.routed_parts)
                parts_[i] = __ldcs(routed_at_ + (i - 1) * pitch);
        streams_at_ += ROW_LANES, dense_at_ += ROW_LANES, routed_at_ += ROW_LANES;
    }

    RQ_DEVICE Columns take() const
    {
        Columns x = {{streams_[0], streams_[1], streams_[2], streams_[3]}, {}};
#pragma unroll
        for (const uint2 &part : parts_) {
            const float2 u = from_bfloats(part.x), v = from_bfloats(part.y);
            x.output = {x.output.x + u.x, x.output.y + u.y, x.output.z + v.x, x.output.w + v.y};
        }
        return x;
    }

private:
    static constexpr int PARTS = ROUTED ? OUTPUT_PARTS : 1;

    RQ_DEVICE const uint2 *part_at(size_t row, int i, int col) const
    {
        return reinterpret_cast<const uint2 *>(output_part<__nv_bfloat16>(a_, row, i) + col);
    }

    const MixArgs &a_;
    const float4 *streams_at_;
    const uint2 *dense_at_, *routed_at_;
    float4 streams_[RQ_STREAMS];
    uint2 parts_[PARTS] = {};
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

/* A pass's new streams. The padding puts neighbouring rows into different
 * banks. */
using Pass = float4[BLOCK_ROWS][RQ_STREAMS * ROW_LANES + QUAD];

/* The products with `fn`. A warp has some columns of one stream. Its lane 4g + t has rows g and
 * g + 8, and four of each 16 columns. */
class Controls
{
public:
    RQ_DEVICE Controls(const MixArgs &a, int first_col)
        : a_(a), fn_at_(reinterpret_cast<const float4 *>(
                            a.mixer.fn + (g() * RQ_STREAMS + stream()) * a.width + first_col) +
                        first_four())
    {
    }

    /* Starts the next pass's loads. */
    RQ_DEVICE void start()
    {
        const int tile_pitch = MMA_COLS * RQ_STREAMS * (a_.width / 4);
        if (a_.mixer.fn)
#pragma unroll
            for (int i = 0; i < LANE_FOURS * CONTROL_TILES; i++)
                fn_[i % LANE_FOURS][i / LANE_FOURS] =
                    __ldg(fn_at_ + i / LANE_FOURS * tile_pitch + i % LANE_FOURS * QUAD);
        fn_at_ += ROW_LANES;
    }

    RQ_DEVICE void add(const Pass &pass)
    {
#pragma unroll
        for (int i = 0; i < LANE_FOURS; i++) {
            const int at = stream() * ROW_LANES + first_four() + i * QUAD;
            const float4 u = pass[g()][at], v = pass[g() + 8][at];
#pragma unroll
            for (int tile = 0; tile < CONTROL_TILES; tile++) {
                const float4 &w = fn_[i][tile];
                precise_mma(z_[tile], {u.x, u.y}, {v.x, v.y}, {w.x, w.y});
                precise_mma(z_[tile], {u.z, u.w}, {v.z, v.w}, {w.z, w.w});
            }
        }
    }

    RQ_DEVICE void store(float (&sums)[BLOCK_ROWS][MIX_SUMS]) const
    {
#pragma unroll
        for (int i = 0; i < 4 * CONTROL_TILES; i++)
            sums[g() + i / 2 % 2 * 8][i / 4 * MMA_COLS + lane_id() % QUAD * 2 + i % 2] =
                z_[i / 4][i % 4];
    }

private:
    static RQ_DEVICE int g()
    {
        return lane_id() / QUAD;
    }
    static RQ_DEVICE int stream()
    {
        return warp_id() / STREAM_WARPS;
    }
    static RQ_DEVICE int first_four()
    {
        return warp_id() % STREAM_WARPS * LANE_FOURS * QUAD + lane_id() % QUAD;
    }

    const MixArgs &a_;
    const float4 *fn_at_;
    float4 fn_[LANE_FOURS][CONTROL_TILES] = {};
    float z_[CONTROL_TILES][4] = {};
};

/* A block takes 16 rows and `block_cols` columns. */
template <bool ROUTED>
__global__ void __launch_bounds__(THREADS, BLOCKS_EACH)
    write_back_tiles_kernel(Turn turn, const __grid_constant__ MixArgs a, int block_cols,
                            int waiting_blocks)
{
    __shared__ union {
        Pass passes[2];
        float sums[WARPS][BLOCK_ROWS][MIX_SUMS];
    } shared;
    __shared__ Gates gates[BLOCK_ROWS];

    const int first_row = blockIdx.y * BLOCK_ROWS, rows = min(BLOCK_ROWS, a.rows - first_row);
    const int first_col = blockIdx.x * block_cols;
    const int passes = min(block_cols, a.width - first_col) / PASS_COLS;
    const int line = threadIdx.x / ROW_LANES, lane = threadIdx.x % ROW_LANES;
    const size_t row = first_row + min(line, rows - 1); /* one past the end reads as the last */
    Reader<ROUTED> reader(a, row, first_col + 4 * lane);
    /* The controls are a whole sublayer old, so a block that has to wait makes its gates first. */
    const bool waits = blockIdx.y * gridDim.x + blockIdx.x < waiting_blocks;
    if (waits)
        share_gates(gates, a, first_row, rows);
    turn.await();
    turn.admit_next();
    reader.start();
    if (!waits)
        share_gates(gates, a, first_row, rows);

    float4 *out =
        reinterpret_cast<float4 *>(a.streams + row * RQ_STREAMS * a.width + first_col) + lane;
    Controls controls(a, first_col);
    float products[STREAM_PRODUCTS] = {};
#pragma unroll 1
    for (int n = 0; n < passes; n++, out += ROW_LANES) {
        Columns x = reader.take();
        controls.start();
        if (a.write_back && line < rows) {
            x.write_back(gates[line]);
#pragma unroll
            for (int i = 0; i < RQ_STREAMS; i++)
                out[i * (a.width / 4)] = x.streams[i];
        }
        x.add_products(products);
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            shared.passes[n % 2][line][i * ROW_LANES + lane] = x.streams[i];
        if (n + 1 < passes)
            reader.start();
        __syncthreads(); /* this pass is whole, and no warp still reads the one before */
        controls.add(shared.passes[n % 2]);
    }

    __syncthreads(); /* no warp still reads a pass, whose memory now takes the sums */
    controls.store(shared.sums[warp_id()]);
#pragma unroll
    for (int j = 0; j < MIX_SUMS - RQ_CONTROLS; j++) {
        const float sum = j < STREAM_PRODUCTS ? lanes_sum<ROW_LANES>(products[j]) : 0;
        if (lane < WARPS) /* it is whole already, so the other warps' shares are zero */
            shared.sums[lane][line][RQ_CONTROLS + j] = lane == 0 ? sum : 0;
    }
    write_sums(shared.sums, gates, a, first_row, rows);
}

} // namespace

int write_back_tiles(Queue &queue, const MixArgs &a)
{
    const int row_blocks = RQ_CEIL_DIV(a.rows, BLOCK_ROWS);
    /* The card's time, in columns. A block's start and end are worth two passes. */
    const auto cost = [&](int cols) {
        const int blocks = row_blocks * RQ_CEIL_DIV(a.width, cols);
        return RQ_CEIL_DIV(blocks, queue.card().processors * BLOCKS_EACH) * (cols + 2 * PASS_COLS);
    };
    int block_cols = a.width;
    for (int cols = MIX_COLS; cols < a.width; cols += MIX_COLS)
        if (cost(cols) < cost(block_cols))
            block_cols = cols;
    const int parts = RQ_CEIL_DIV(a.width, block_cols);
    queue.launch(a.write_back && a.routed_parts ? write_back_tiles_kernel<true>
                                                : write_back_tiles_kernel<false>,
                 {dim3(parts, row_blocks), THREADS, 0, true}, a, block_cols,
                 queue.card().processors * BLOCKS_EACH);
    return parts;
}

} // namespace rq::cuda::mixing
