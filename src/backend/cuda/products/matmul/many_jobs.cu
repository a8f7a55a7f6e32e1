/* The kernel for Hopper, in which a block stays on its SM for job after job. */
#include "backend/cuda/products/matmul/pipeline.cuh"

namespace rq::cuda::prefill
{
namespace
{

/* Half an SM has room for two panels of a job, at up to five bits a weight. */
template <class C>
constexpr bool FITS_TWICE = C::PANEL_BYTES <= TILE_ROWS *PANEL_COLS * 5 / 8;

template <class Pipe>
RQ_DEVICE void multiply_jobs(Pipe &pipe, const Plan &p)
{
    using C = typename Pipe::Codec;
    PipeFeed<Pipe> feed(pipe);
    const uint32_t table = C::lane_table(pipe.table());
    Slot<Pipe::JOBS> slot;
    const auto await_job = [&] {
        pipe.described.await(slot);
        return __shfl_sync(ALL_LANES, pipe.jobs[slot.index].count, 0); /* see uniform_warp_id */
    };
    /* With a way out from the middle of this loop, ptxas leaves the team's extra registers unused.
     */
    for (int count = await_job(); count > 0; slot.advance(), count = await_job()) {
        const auto &job = pipe.jobs[slot.index];
        Sums<Pipe::BUNDLE> sums;
        multiply<C, Pipe::BUNDLE>(sums, count, p.panels(), feed, table);
        write(sums, p, job, pipe.results[threadIdx.x / TEAM], threadIdx.x / TEAM);
    }
}

template <class Pipe>
__global__ void __launch_bounds__(THREADS + TEAM, Pipe::BLOCKS_EACH)
    many_jobs_kernel(Turn turn, const __grid_constant__ Plan p)
{
    if constexpr (ASYNC_PRODUCTS) {
        constexpr int BLOCKS = Pipe::BLOCKS_EACH;
        Pipe &pipe = Pipe::open(p.books);
        turn.await();
        turn.admit_next();
        if (team_id() == TEAMS) {
            set_team_registers<BLOCKS == 1 ? 40 : 32, BLOCKS>();
            fetch_jobs(pipe, p, blockIdx.x, 0);
        } else {
            set_team_registers<BLOCKS == 1 ? 232 : 104, BLOCKS>();
            multiply_jobs(pipe, p);
        }
    }
}

template <class C, int BUNDLE>
void launch(Queue &queue, const Plan &p)
{
    using Pipe = Pipeline<C, BUNDLE>;
    const int blocks = p.blocks(queue.card().processors * Pipe::BLOCKS_EACH);
    queue.launch(many_jobs_kernel<Pipe>, {blocks, THREADS + TEAM, Pipe::block_bytes()}, p);
}

} // namespace

void launch_many_jobs_each(Queue &queue, const Plan &plan)
{
    if (plan.input_factors)
        return with_fp8_codec(plan.weights.codec, [&](auto codec) {
            launch<decltype(codec), MATMUL_BUNDLE>(queue, plan);
        });
    with_codec(plan.weights.codec, [&](auto codec) {
        using C = decltype(codec);
        if constexpr (FITS_TWICE<C>)
            if (plan.bundle_size == SHORT_BUNDLE)
                return launch<C, SHORT_BUNDLE>(queue, plan);
        launch<C, MATMUL_BUNDLE>(queue, plan);
    });
}

} // namespace rq::cuda::prefill
