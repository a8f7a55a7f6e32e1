/* Attention in F32, for exact mode. A warp takes one head of one row, a key at a time; lane l has
 * pair l of each 64 values. */
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = 4;
constexpr int BLOCKS = HEAD_PAIRS / WARP, ROPE_BLOCK = BLOCKS - 1;

__global__ void __launch_bounds__(WARPS *WARP)
    exact_kernel(Turn turn, const __grid_constant__ AttendArgs a)
{
    turn.await();
    const int row = blockIdx.x, head = blockIdx.y * WARPS + warp_id();
    if (head >= a.heads)
        return;
    const RowInfo info = a.state.rows[row];
    const Keys keys(info, a.state);
    const float2 rotation = a.state.turns[row * RQ_ROPE_PAIRS + lane_id()];
    float2 *mine = a.queries.row<float2>(row) + head * HEAD_PAIRS + lane_id();

    float2 query[BLOCKS], sum[BLOCKS] = {};
    float squares = 0;
#pragma unroll
    for (int b = 0; b < BLOCKS; b++) {
        query[b] = mine[b * WARP];
        squares += query[b].x * query[b].x + query[b].y * query[b].y;
    }
    query[ROPE_BLOCK] = rotated(query[ROPE_BLOCK], rotation);
    const float factor = a.logit_factor(lanes_sum(squares));

    float largest = a.sinks[head] * LOG2_E, total = 1; /* the sink is a key with no value */
    for (int i = 0; i < keys.count; i++) {
        const PackedRow packed = keys.packed_row(a.state, row, info, i);
        float2 key[BLOCKS];
        float dot = 0;
#pragma unroll
        for (int b = 0; b < BLOCKS; b++) {
            key[b] = packed.pair(b * WARP + lane_id());
            dot += query[b].x * key[b].x + query[b].y * key[b].y;
        }
        const float logit = lanes_sum(dot) * factor, before = largest;
        largest = fmaxf(largest, logit);
        const float rescale = exp2f(before - largest), weight = exp2f(logit - largest);
        total = total * rescale + weight;
#pragma unroll
        for (int b = 0; b < BLOCKS; b++)
            sum[b] = {sum[b].x * rescale + weight * key[b].x,
                      sum[b].y * rescale + weight * key[b].y};
    }
    sum[ROPE_BLOCK] = rotated_back(sum[ROPE_BLOCK], rotation);
#pragma unroll
    for (int b = 0; b < BLOCKS; b++)
        mine[b * WARP] = {sum[b].x / total, sum[b].y / total};
}

} // namespace

void attend_exact(Queue &queue, const AttendArgs &args, int rows)
{
    queue.launch(exact_kernel, {dim3(rows, RQ_CEIL_DIV(args.heads, WARPS)), WARPS * WARP}, args);
}

} // namespace rq::cuda
