/* Choosing each row's experts, and grouping the picks by expert. */
#include "backend/cuda/products/products.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = RQ_MAX_EXPERTS;
constexpr int BLOCK_ROWS = 4; /* at most */
constexpr int GROUP_BLOCKS = 16;
constexpr int LANE_EXPERTS = RQ_MAX_EXPERTS / WARP;

RQ_DEVICE float affinity(float logit)
{
    constexpr float LINEAR_ABOVE = 20;
    return sqrtf(logit > LINEAR_ABOVE ? logit : log1pf(expf(logit)));
}

/* Lane i gets the expert with the i-th largest key, the lower one on a tie. No real key is 0. */
RQ_DEVICE int best_experts(const uint32_t *keys, int used)
{
    uint32_t mine[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++)
        mine[i] = keys[i * WARP + lane_id()];
    int pick = 0;
    for (int rank = 0; rank < used; rank++) {
        uint32_t largest = 0, where = 0;
#pragma unroll
        for (const uint32_t key : mine)
            largest = max(largest, key);
        largest = __reduce_max_sync(ALL_LANES, largest);
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++)
            where |= (mine[i] == largest) << i;
        const int expert = __reduce_min_sync(ALL_LANES, (__ffs(where) - 1U) * WARP + lane_id());
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++)
            mine[i] = i * WARP + lane_id() == expert ? 0 : mine[i];
        pick = lane_id() == rank ? expert : pick;
    }
    return pick;
}

/* A thread scores one expert for each of the block's rows, and then a warp picks for one row. */
RQ_DEVICE void pick_item(Turn turn, Item item, const RouteArgs &a, int rows, int block_rows)
{
    __shared__ uint32_t keys[BLOCK_ROWS][RQ_MAX_EXPERTS];
    __shared__ size_t origins[RQ_MAX_EXPERTS];
    turn.admit_next();

    const int first_row = item.x * block_rows, row = first_row + warp_id();
    const int end = min(first_row + block_rows, rows);
    const bool scoring = a.bias && threadIdx.x < a.experts,
               picking = row < end && lane_id() < a.used;
    const float bias = scoring ? a.bias[threadIdx.x] : 0;
    int expert =
        a.token_routes && picking ? a.token_routes[a.rows[row].token * a.used + lane_id()] : 0;
    if (threadIdx.x < a.experts)
        origins[threadIdx.x] = a.origins[threadIdx.x];
    turn.await();

#pragma unroll 1
    for (int i = 0; i < end - first_row; i++) {
        const float biased =
            scoring ? affinity(a.logits.row<float>(first_row + i)[threadIdx.x]) + bias : 0;
        if (a.faults)
            a.faults->expect_finite(biased);
        keys[i][threadIdx.x] = scoring ? order_key(biased) : 0;
    }
    __syncthreads(); /* the keys and the addresses are there */
    if (row >= end)
        return;
    if (a.bias)
        expert = best_experts(keys[warp_id()], a.used);

    const float score = picking ? affinity(a.logits.row<float>(row)[expert]) : 0;
    const float total = lanes_sum<RQ_MAX_EXPERTS_USED>(score);
    if (!picking)
        return;
    const int pick = row * a.used + lane_id();
    a.routing.picks[pick] = expert;
    a.routing.weights[pick] = a.scale * score / (total + RQ_LEAST_SCORE_SUM);
    if (a.counts)
        atomicAdd(a.counts + expert, a.count_weight);
    if (a.bundle_size == 1) { /* nothing to group */
        a.routing.order[pick] = pick;
        a.routing.bundles[pick] = {origins[expert], pick, 1};
        if (pick == 0)
            *a.routing.bundle_count = rows * a.used;
    }
}

__global__ void __launch_bounds__(THREADS)
    pick_kernel(Turn turn, const __grid_constant__ RouteArgs a, int rows, int block_rows)
{
    pick_item(turn, Item::of_this_block(), a, rows, block_rows);
}

/* A counting sort. Every block counts all the picks, and places those of every gridDim.x-th expert,
 * for a power of two. The order within an expert varies, but no result depends on it. */
__global__ void __launch_bounds__(2 * THREADS)
    group_kernel(Turn turn, const __grid_constant__ RouteArgs a, int picks)
{
    __shared__ unsigned next[2 * THREADS], partial[2][WARP];
    turn.admit_next();
    const size_t origin = threadIdx.x < a.experts ? a.origins[threadIdx.x] : 0;
    next[threadIdx.x] = 0;
    __syncthreads(); /* the counts are clear */
    turn.await();

    const auto for_each_pick = [&](auto visit) {
        constexpr int IN_FLIGHT = 8;
        for (int first = threadIdx.x; first < picks; first += IN_FLIGHT * blockDim.x) {
            int experts[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                experts[i] = a.routing.picks[min(first + i * blockDim.x, picks - 1)];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                if (first + i * blockDim.x < picks)
                    visit(first + i * blockDim.x, experts[i]);
        }
    };
    for_each_pick([&](int, int expert) { atomicAdd(&next[expert], 1); });
    __syncthreads(); /* the counts are full */

    const int count = next[threadIdx.x];
    unsigned total, bundles;
    const int first = block_prefix_sum(count, &total, partial[0]);
    next[threadIdx.x] = first;
    const int needed = RQ_CEIL_DIV(count, a.bundle_size);
    /* Its barrier also publishes each expert's first place. */
    Bundle *out = a.routing.bundles + block_prefix_sum(needed, &bundles, partial[1]);
    /* Every bundle has its weights expanded, which only a long one can hide. So they are even. */
    const int even = RQ_CEIL_DIV(count, max(needed, 1));
    const int size = min(RQ_ROUND_UP(even, BUNDLE_STEP), a.bundle_size);
    const auto is_mine = [](int expert) { return (expert & (gridDim.x - 1)) == blockIdx.x; };
    if (is_mine(threadIdx.x))
        for (int done = 0; done < count; done += size)
            *out++ = {origin, first + done, min(count - done, size)};
    if (threadIdx.x + blockIdx.x == 0)
        *a.routing.bundle_count = bundles, *a.routing.claims = 0;
    for_each_pick([&](int pick, int expert) {
        if (is_mine(expert))
            a.routing.order[atomicAdd(&next[expert], 1)] = pick;
    });
}

} // namespace

void route(Queue &queue, const RouteArgs &args, int rows)
{
    const int block_rows = rows <= RQ_DECODE_ROWS ? 1 : BLOCK_ROWS;
    queue.launch(pick_kernel, {RQ_CEIL_DIV(rows, block_rows), THREADS}, args, rows, block_rows);
    if (args.bundle_size > 1)
        queue.launch(group_kernel, {rows <= RQ_DECODE_ROWS ? 1 : GROUP_BLOCKS, 2 * THREADS}, args,
                     rows * args.used);
}

} // namespace rq::cuda
