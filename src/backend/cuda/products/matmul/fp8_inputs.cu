/* Rounding a product's inputs to FP8, with a scale for each row. */
#include "backend/cuda/products/matmul/job.cuh"

namespace rq::cuda::prefill
{
namespace
{

constexpr int BLOCK_ROWS = 4; /* a warp for each */

/* A *unit* is the same group of each of a step's four lanes. In F16_PAIRS that is four neighbouring
 * chunks, one for each pair, and in FP8 two, in the order of the codec. */
template <class C>
__global__ void __launch_bounds__(BLOCK_ROWS *WARP)
    round_inputs_kernel(Turn turn, Fp8Inputs out, Operand input, int rows, int cols)
{
    turn.await();
    turn.admit_next();
    const size_t row = blockIdx.x * BLOCK_ROWS + warp_id();
    if (row >= rows)
        return;
    const uint4 *from = input.row<uint4>(row);
    const int chunks = cols / GROUP_COLS;

    __half2 largest = {};
#pragma unroll 8
    for (int chunk = lane_id(); chunk < chunks; chunk += WARP) {
        const uint4 words = from[chunk];
#pragma unroll
        for (int i = 0; i < 4; i++)
            largest = __hmax2(largest, __habs2(as_halves(word_of(words, i))));
    }
    const uint8_t scale =
        rq_e4m3_block_scale(lanes_max(fmaxf(__low2float(largest), __high2float(largest))));
    if (lane_id() == 0)
        out.factors[row] = rq_e8m0_to_float(scale) / C::GAIN;

    uint4 *to = reinterpret_cast<uint4 *>(out.codes + row * cols);
#pragma unroll 2
    for (int unit = lane_id(); unit < chunks / GROUP_PAIRS; unit += WARP) {
        uint4 pairs[GROUP_PAIRS];
#pragma unroll
        for (int i = 0; i < GROUP_PAIRS; i++)
            pairs[i] = from[GROUP_PAIRS * unit + i];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t words[QUAD];
#pragma unroll
            for (int t = 0; t < QUAD; t++) {
                const auto value = [&](int i) {
                    const int col = C::column(4 * half + i);
                    const float2 pair = from_halves(word_of(pairs[col / 2], t));
                    return (col % 2 ? pair.y : pair.x) * inverse_scale(scale);
                };
                words[t] = __nv_fp8x4_e4m3(float4{value(0), value(1), value(2), value(3)}).__x;
            }
            to[2 * unit + half] = to_chunk(words);
        }
    }
}

} // namespace

void round_inputs(Queue &queue, Plan &plan, Fp8Inputs room)
{
    const int rows = plan.rows * (plan.routed() ? plan.picks_per_row / plan.picks_per_input : 1);
    const int cols = plan.weights.cols;
    with_fp8_codec(plan.weights.codec, [&](auto codec) {
        queue.launch(round_inputs_kernel<decltype(codec)>,
                     {RQ_CEIL_DIV(rows, BLOCK_ROWS), BLOCK_ROWS * WARP, 0, true}, room, plan.input,
                     rows, cols);
    });
    plan.input.data = room.codes;
    plan.input.stride = cols / sizeof(__half);
    plan.input_factors = room.factors;
}

} // namespace rq::cuda::prefill
