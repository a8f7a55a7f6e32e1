/* Choosing each row's experts, and grouping the picks by expert. */
#include "backend/cuda/experts/pick.cuh"
#include "backend/cuda/products/products.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = RQ_MAX_EXPERTS;
constexpr int BLOCK_ROWS = 4; /* at most */
constexpr int GROUP_BLOCKS = 16;

__global__ void __launch_bounds__(BLOCK_ROWS *WARP)
    pick_kernel(Turn turn, const __grid_constant__ RouteArgs a, int rows)
{
    turn.admit_next();
    const int row = blockIdx.x * blockDim.x / WARP + uniform_warp_id();
    if (row < rows)
        picking::pick_row<RQ_MAX_EXPERTS>(
            a, row, lane_id(), [&] { turn.await(); },
            [&](const picking::Pick &pick) { picking::publish(a, pick, rows); });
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
    queue.launch(pick_kernel, {RQ_CEIL_DIV(rows, block_rows), block_rows * WARP}, args, rows);
    if (args.bundle_size > 1)
        queue.launch(group_kernel, {rows <= RQ_DECODE_ROWS ? 1 : GROUP_BLOCKS, 2 * THREADS}, args,
                     rows * args.used);
}

} // namespace rq::cuda
