/* A chain's kernel. */
#include <algorithm>

/* Each kind of stage, and each codec, works out a few numbers from its thread's. The compiler would
 * lift them all out of the loop over stages, and then spill them to memory, where a load costs as
 * much as a small stage. It does not move what is volatile. */
static __device__ __forceinline__ uint3 unmoved_thread_index()
{
    uint3 index = {};
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index.x));
    return index;
}
#define threadIdx unmoved_thread_index()

#include "backend/cuda/chain/barrier.cuh"
#include "backend/cuda/chain/chain.cuh"
#include "backend/cuda/chain/multiply.cuh"
#include "backend/cuda/chain/results.cuh"
#include "backend/cuda/experts/pick.cuh"

namespace rq::cuda::chain
{
namespace
{

/* With no more, a block leaves its SM registers enough for the next launch to start beside it. */
constexpr int REGISTERS = 64;

/* The warps that multiply, which also make the picks. */
template <bool RARE>
class Crews
{
public:
    RQ_DEVICE Crews(const Launch &launch, uint8_t *memory, Picks &picks, GridBarrier &barrier,
                    Ring ring, int warp)
        : launch_(launch), memory_(memory), picks_(picks), barrier_(barrier), ring_(ring),
          warp_(warp)
    {
    }

    RQ_DEVICE void run()
    {
        copy_books();
        barrier_.init(launch_.barrier);
        if (warp_ < launch_.stage_count && launch_.stages[warp_].work == Work::PRODUCTS)
            notes(warp_).take(launch_, Task::of_this_block(launch_, launch_.stages[warp_]));
        picking::prefetch(launch_.route);
        fill_table(launch_.first_table);
        sync_crews(); /* the notes are there */
#pragma unroll 1
        for (index_ = 0; index_ < launch_.stage_count; index_++) {
            const Stage &stage = launch_.stages[index_];
            if (stage.work == Work::PRODUCTS)
                multiply(notes(index_));
            else
                find_picks(stage.work);
            __syncwarp();
            if (index_ + 1 == launch_.stage_count)
                break;
            sync_crews(); /* the results are written, and the shared memory is free */
            if (stage.signals)
                barrier_.signal(launch_.barrier, index_ > 0 || notes(0).tiles);
        }
        /* A launch that started early must not end before those ahead of it. */
        if (!launch_.stages[0].waits && blockIdx.x == 0)
            launch_.stages[0].turn.await();
    }

private:
    /* Each stage calls it once, before it needs anything of the earlier ones. */
    RQ_DEVICE void await_turn() const
    {
        const Stage &stage = launch_.stages[index_];
        if (stage.waits && index_ == 0)
            Turn{}.await();
        else if (stage.waits)
            barrier_.await(launch_.barrier);
        if (index_ > 0 || stage.waits)
            stage.turn.note_start();
        if (index_ == launch_.admitting)
            stage.turn.admit_next();
    }

    RQ_DEVICE Notes &notes(int stage) const
    {
        return *reinterpret_cast<Notes *>(memory_ + launch_.stages[stage].notes_at);
    }

    RQ_DEVICE void copy_books() const
    {
        if constexpr (RARE) {
            const Layout &layout = launch_.layout;
#pragma unroll 1
            for (int at = layout.book_range.first + threadIdx.x * sizeof(uint4);
                 at < layout.book_range.end; at += THREADS * sizeof(uint4))
                copy_async(shared_address(memory_) + layout.books_at + at,
                           reinterpret_cast<const uint8_t *>(launch_.books) + at);
        }
    }

    /* No warp may still be using the last one, and a barrier must follow. */
    RQ_DEVICE void fill_table(Codec of) const
    {
        with_codec<RARE>(of, [&](auto codec) {
            using C = decltype(codec);
            if constexpr (C::TABLE_BYTES > 0)
                C::template fill_integer_table<THREADS>(reinterpret_cast<uint4 *>(memory_),
                                                        launch_.books);
        });
    }

    RQ_DEVICE void multiply(const Notes &notes)
    {
        const Job &job = launch_.jobs[uniform(notes.job)];
        const int tiles = uniform(notes.tiles), inputs = uniform(notes.inputs);
        if (tiles && job.fills_table)
            fill_table(job.codec);
        await_turn();
        if (!tiles)
            return;
        stage_inputs<RARE>(memory_ + launch_.layout.input_at, job, notes, inputs, warp_);
        const Runs runs(job, uniform(notes.first_tile), tiles, warp_);
        await_copies<0>();
        sync_crews(); /* the inputs, the table and the code books are whole */
        multiply_runs<RARE>(ring_, runs, launch_.layout, memory_);
        sync_crews(); /* every run's sums are there */
        write_lines(job, notes, tiles, picks_, memory_);
    }

    /* Lane i of warp w has pick i of row w. */
    RQ_DEVICE void find_picks(Work work)
    {
        static_assert(picking::THREADS == THREADS);
        const RouteArgs &a = launch_.route;
        const int number = warp_ * a.used + lane_id();
        const auto announce = [&](size_t origin) {
            if (lane_id() < a.used)
                picks_.origins[number] = origin;
            picks_.made.arrive({});
        };
        if (work == Work::ROUTE) {
            picking::pick_rows<FEW_ROWS>(
                a, 0, launch_.rows, memory_ + launch_.layout.input_at, [&] { await_turn(); },
                announce,
                [&](const picking::Pick &pick) {
                    picks_.weights[number] = pick.weight;
                    if (blockIdx.x == gridDim.x - 1)
                        picking::publish(a, pick, launch_.rows);
                });
            return;
        }
        await_turn();
        if (warp_ >= launch_.rows)
            return;
        const bool exists = lane_id() < a.used;
        const float weight = exists ? a.routing.weights[number] : 0;
        announce(exists ? a.routing.bundles[number].origin : 0);
        if (exists)
            picks_.weights[number] = weight;
    }

    const Launch &launch_;
    uint8_t *const memory_;
    Picks &picks_;
    GridBarrier &barrier_;
    Ring ring_;
    const int warp_;
    int index_ = 0; /* of the stage */
};

/* A feeder's lane m stands for the crew's member m. */
RQ_DEVICE void feed(Feeder &feeder, const Job &job, Task task, int crew, Picks &picks)
{
    int early = job.early_beats;
#pragma unroll 1
    for (Runs runs(job, task.first_tile, task.tiles, crew + lane_id() % MEMBERS * CREWS);
         runs.crew_runs(crew) > 0; runs.next_round()) {
        const size_t segment = task.first_segment + runs.segment;
        const bool is_up = runs.warp >> job.split_bits & job.gate_bits;
        size_t first = (is_up ? job.weights_at[1] : job.weights_at[0]) +
                       static_cast<size_t>(runs.tile) * job.pitch +
                       runs.first_panel * job.panel_units * job.unit_bytes;
        if (job.routed()) {
            feeder.await_earlier_launches();
            picks.made.await<Feeder::NAP>({});
            first += runs.units() ? picks.origins[segment] : 0;
        } else {
            first += segment * job.segment_tiles * job.pitch;
        }
        Unsent unsent[MEMBERS];
#pragma unroll
        for (int i = 0; i < MEMBERS; i++)
            unsent[i] = {from_lane(reinterpret_cast<const uint8_t *>(first), i),
                         __shfl_sync(ALL_LANES, runs.units() * job.unit_bytes, i)};
        const int members = RQ_MIN(runs.crew_runs(crew), MEMBERS);
#pragma unroll 1
        for (int beat = job.round_beats; beat > 0; beat--, early--)
            feeder.send(unsent, job.beat_units * job.unit_bytes, members,
                        early > 0 ? job.early_in_flight : job.in_flight);
    }
}

RQ_DEVICE void feed_all(const Launch &launch, Feeder feeder, int crew, Picks &picks)
{
#pragma unroll 1
    for (int index = 0; index < launch.stage_count; index++) {
        const Stage &stage = launch.stages[index];
        if (stage.work == Work::PRODUCTS) {
            const Task task = Task::of_this_block(launch, stage);
            feed(feeder, launch.jobs[task.job], task, crew, picks);
        }
    }
    feeder.finish();
}

/* The bounds only set the number of registers. */
template <bool RARE>
__global__ void __launch_bounds__(65536 / REGISTERS)
    chain_kernel(Turn, const __grid_constant__ Launch launch)
{
    extern __shared__ __align__(CACHE_LINE) uint8_t memory[];
    __shared__ RingSignals signals[CREWS];
    __shared__ Picks picks;
    __shared__ GridBarrier barrier;
    const int warp = uniform_warp_id(), crew = warp % CREWS;
    if (warp >= WARPS && lane_id() == 0)
        signals[crew].init();
    if (threadIdx.x == 0)
        picks.made.init(launch.rows * WARP);
    __syncthreads(); /* the signals are ready */

    const uint32_t bytes = launch.layout.ring_bytes;
    const uint32_t ring = shared_address(memory) + launch.layout.rings_at + crew * bytes;
    if (warp >= WARPS)
        feed_all(launch, {ring, bytes, signals[crew], launch.stages[0].waits}, crew, picks);
    else
        Crews<RARE>(launch, memory, picks, barrier, {ring, bytes, signals[crew]}, warp).run();
}

} // namespace

void Chain::run(Queue &queue, unsigned *barrier) const
{
    Launch launch = launch_;
    launch.barrier = barrier;
    const bool rare = std::any_of(launch.jobs, launch.jobs + launch.job_count,
                                  [](const Job &job) { return !is_common(job.codec); });
    Grid grid = {blocks_, ALL_THREADS, shared_bytes()};
    grid.together = launch.admitting > 0;
    queue.launch_as({}, rare ? chain_kernel<true> : chain_kernel<false>, grid, launch);
}

} // namespace rq::cuda::chain
