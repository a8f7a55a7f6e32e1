/* The write-back for decode and exact mode, in F32 throughout. */
#include <algorithm>

#include "backend/cuda/mix/sums.cuh"
#include "backend/cuda/products/products.cuh"

namespace rq::cuda::mixing
{
namespace
{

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
    uint32_t parts[OUTPUT_PARTS] = {};

    /* Only starts the loads. */
    RQ_DEVICE void load(const MixArgs &a, size_t row, int col)
    {
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++)
            streams[i] = __ldcg(a.streams + (row * RQ_STREAMS + i) * a.width + col);
        load_output(a, row, col);
    }

    RQ_DEVICE void load_output(const MixArgs &a, size_t row, int col)
    {
#pragma unroll
        for (int i = 0; i < OUTPUT_PARTS; i++)
            if (a.write_back && i <= a.routed_parts)
                look(parts[i], output_part<float>(a, row, i) + col);
    }

    RQ_DEVICE void await_output(const MixArgs &a, size_t row, int col)
    {
        until_delivered([&] {
            uint32_t largest = 0;
#pragma unroll
            for (const uint32_t part : parts)
                largest = max(largest, part);
            if (largest == BLANK)
                load_output(a, row, col);
            return largest == BLANK;
        });
    }

    RQ_DEVICE void write_back(const Gates &gates)
    {
        float output = 0, mixed[RQ_STREAMS];
#pragma unroll
        for (const uint32_t part : parts)
            output += __uint_as_float(part);
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++) {
            mixed[to] = gates.post[to] * output;
#pragma unroll
            for (int from = 0; from < RQ_STREAMS; from++)
                mixed[to] = fmaf(gates.comb[from][to], streams[from], mixed[to]);
        }
#pragma unroll
        for (int to = 0; to < RQ_STREAMS; to++)
            streams[to] = mixed[to];
    }

    RQ_DEVICE void store(const MixArgs &a, size_t row, int col) const
    {
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++) {
            const size_t at = (row * RQ_STREAMS + i) * a.width + col;
            a.streams[at] = streams[i];
            if (a.posted_streams)
                post(a.posted_streams + at, streams[i]);
        }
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

/* A thread takes one column of `block_rows` rows in turn. The fewer it may have, the less shared
 * memory the products beside it must leave. */
template <int MOST_ROWS>
__global__ void __launch_bounds__(MIX_COLS, 3)
    write_back_rows_kernel(Turn turn, const __grid_constant__ MixArgs a, int block_rows)
{
    __shared__ Gates gates[MOST_ROWS];
    __shared__ float sums[MIX_COLS / WARP][MOST_ROWS][MIX_SUMS];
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
    if (!a.posted_streams)
        turn.await();

    Column next;
    next.load(a, first_row, col);
#pragma unroll 1
    for (int i = 0; i < rows; i++) {
        if (a.posted_streams)
            next.await_output(a, first_row + i, col);
        if (a.posted_streams && i == 0)
            turn.note_start();
        Column x = next;
        if (i + 1 < rows)
            next.load(a, first_row + i + 1, col);
        if (a.write_back)
            x.write_back(gates[i]);
        x.sum(sums[warp_id()][i], fn);
        Turn{}.await();
        if (a.write_back)
            x.store(a, first_row + i, col);
    }
    write_sums(sums, gates, a, first_row, rows);
}

} // namespace

int write_back_rows(Queue &queue, const MixArgs &a)
{
    const int parts = RQ_CEIL_DIV(a.width, MIX_COLS);
    /* Beside a chain, an SM has registers for one block, of this kernel or of the blend. */
    const int processors = queue.card().processors;
    const int blocks = a.rows <= FEW_ROWS ? processors - a.rows * blend_blocks(a) : 2 * processors;
    const int block_rows = std::min(RQ_CEIL_DIV(a.rows, std::max(blocks / parts, 1)), BLOCK_ROWS);
    queue.launch(block_rows <= FEW_ROWS / 2 ? write_back_rows_kernel<FEW_ROWS / 2>
                                            : write_back_rows_kernel<BLOCK_ROWS>,
                 {dim3(parts, RQ_CEIL_DIV(a.rows, block_rows)), MIX_COLS}, a, block_rows);
    return parts;
}

} // namespace rq::cuda::mixing
