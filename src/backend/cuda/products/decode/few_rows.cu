#include "backend/cuda/products/decode/task.cuh"

namespace rq::cuda::decode
{
namespace
{

/* A barrier for all the blocks, which must fit on the card together. The first thread of each adds
 * to a word, and the additions come to exactly 2^31: the top bit flips with the last of them, and
 * the word is ready for the next time. `meanwhile` runs between arriving and waiting. */
template <class Meanwhile>
RQ_DEVICE void await_grid(unsigned *word, Meanwhile meanwhile)
{
    __syncthreads(); /* the block's results are written */
    unsigned before = 0, now;
    if (threadIdx.x == 0) {
        const unsigned mine = blockIdx.x == 0 ? (1U << 31) - (gridDim.x - 1) : 1;
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(word), "r"(mine)
                     : "memory");
    }
    __syncwarp();
    meanwhile();
    if (uniform_warp_id() == 0) {
        Deadline deadline;
        do {
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(word) : "memory");
            deadline.check();
        } while (__shfl_sync(ALL_LANES, now ^ before, 0) >> 31 == 0);
    }
    __syncthreads(); /* and so are everyone's */
}

/* The block's task in a stage. Without one it has no tiles. */
template <int ROWS>
RQ_DEVICE Task<ROWS> few_rows_task(const FewRowsLaunch &launch, int stage)
{
    int which = -1;
#pragma unroll
    for (int i = FewRowsLaunch::MAX_JOBS - 1; i >= 0; i--)
        which = blockIdx.x < launch.last_blocks[stage][i] ? i : which;
    const Job &job = launch.jobs[max(which, 0)];
    Task<ROWS> task = Task<ROWS>::numbered(job, which < 0 ? 0 : blockIdx.x - job.first_block);
    task.tiles = which < 0 ? 0 : task.tiles;
    task.count = ROWS > 1 ? job.bundle_rows : 1;
    return task;
}

template <int ROWS, bool RARE>
__global__ void __launch_bounds__(THREADS, 2)
    few_rows_kernel(Turn turn, const __grid_constant__ FewRowsLaunch launch)
{
    extern __shared__ __align__(CACHE_LINE) uint8_t memory[];
    __shared__ Results<ROWS> results[2];
    const int warp = uniform_warp_id();
    const Layout &layout = launch.layout;
    Ring ring = prepare<RARE>(layout, memory, warp);
    __syncthreads(); /* the barriers are ready */

    const int stages = launch.barrier ? 2 : 1;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
        const Task<ROWS> task = few_rows_task<ROWS>(launch, stage);
        const Runs runs = task.runs(warp);
        const Job &job = *task.job;
        const Product &p = job.product;
        const auto output_row = [&](int i) { return task.bundle + i; };
        const uint4 *input = task.input(task.bundle);
        /* If the picks are still being made, it is the input that is known beforehand, and not the
         * weights. */
        const bool routed = task.tiles && p.routed(), blind = stage == 0 && routed && !p.settled;
        if (stage == 0)
            task.template fill_table<RARE>(layout, memory);
        if (blind) {
            task.template stage<RARE>(input, 0, layout, memory);
            turn.await();
        }
        task.start(ring, runs, routed ? p.routing.bundles[task.bundle].origin : 0, job.eager);
        if (stage == 0) {
            task.describe(results[0], output_row);
            if (!blind) {
                ring.trickle();
                turn.await();
            }
            turn.admit_next();
        } else {
            results[0].write(layout, memory);
            await_grid(launch.barrier, [&] {
                ring.fill();
                task.describe(results[1], output_row);
                task.template fill_table<RARE>(layout, memory);
            });
            launch.second_turn.note_start();
        }
        if (task.tiles && !blind) {
#pragma unroll 1
            for (int i = 0; i < task.count; i++)
                task.template stage<RARE>(input + i * (p.input.stride / GROUP_COLS), i, layout,
                                          memory);
        }
        task.template multiply<RARE>(ring, runs, layout, memory);
    }
    results[stages - 1].write(layout, memory);
}

} // namespace

void launch_few_rows(Queue &queue, Turn turn, const FewRowsPlan &plan)
{
    const bool rare = plan.launch.layout.has_rare;
    const auto one = rare ? few_rows_kernel<1, true> : few_rows_kernel<1, false>;
    const auto several = rare ? few_rows_kernel<FEW_ROWS, true> : few_rows_kernel<FEW_ROWS, false>;
    const auto kernel = plan.launch.rows > 1 ? several : one;
    queue.launch_as(turn, kernel, {plan.blocks, THREADS, plan.shared_bytes}, plan.launch);
}

} // namespace rq::cuda::decode
