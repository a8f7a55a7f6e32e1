/* The kernel for Hopper, in which a block stays on its SM for job after job. A third team fetches
 * both operands into shared memory, a few steps ahead of the two that multiply. So those never wait
 * for device memory, and one job's start hides behind another's end. */
#include <algorithm>

#include "backend/cuda/products/matmul/write.cuh"

namespace rq::cuda::prefill
{
namespace
{

template <int BUNDLE>
constexpr int BLOCKS_EACH = BUNDLE == SHORT_BUNDLE ? 2 : 1;

/* Half an SM has room for two panels of a job, at up to five bits a weight. */
template <class C>
constexpr bool FITS_TWICE = C::PANEL_BYTES <= TILE_ROWS *PANEL_COLS * 5 / 8;

/* A block's shared memory. The codec's table follows.
 *
 * Weights come in *pieces*: a step of each of the job's tiles, or a panel if the codec's steps
 * share some bytes. A piece is signalled with the slabs of its first step. */
template <class C, int BUNDLE>
struct alignas(16) Pipeline {
    static constexpr int PIECE_STEPS = C::WHOLE_STEPS ? 1 : PANEL_STEPS;
    static constexpr int TILE_BYTES = C::PANEL_BYTES / PANEL_STEPS * PIECE_STEPS;
    static constexpr int PIECE_BYTES = JOB_TILES * TILE_BYTES;

    /* A job has at least two steps, so a fifth cannot be described before the first is written. */
    static constexpr int MOST_STAGES = 4, JOBS = MOST_STAGES / PANEL_STEPS + 2;

    /* The driver's kilobyte, the slabs' alignment and the signals are spare. */
    static constexpr int SM_BYTES = 228 << 10, SPARE = 5 << 9;
    static constexpr int ROOM = SM_BYTES / BLOCKS_EACH<BUNDLE> - SPARE - C::TABLE_BYTES -
                                TEAMS * sizeof(Results<BUNDLE>) - JOBS * sizeof(Job<BUNDLE>);
    static constexpr int STAGES =
        RQ_MIN(MOST_STAGES, C::WHOLE_STEPS ? ROOM / (SLABS_BYTES<BUNDLE> + PIECE_BYTES)
                                           : (ROOM - 2 * PIECE_BYTES) / SLABS_BYTES<BUNDLE>);
    static constexpr int PIECES = C::WHOLE_STEPS ? STAGES : 2;
    static_assert(STAGES >= 2 && PIECES * PIECE_STEPS >= STAGES);

    uint8_t slabs[STAGES][SLABS_BYTES<BUNDLE>];
    uint8_t pieces[PIECES][JOB_TILES][TILE_BYTES];
    Results<BUNDLE> results[TEAMS];
    Job<BUNDLE> jobs[JOBS]; /* one with no members follows the block's last */
    Signals<STAGES> filled, emptied;
    Signals<JOBS> described;
    int claimed; /* a job's number, on its way to the whole team */
};

/* The number of the block's job after that one. Experts' bundles differ in length, so their jobs go
 * to whichever block is ready. Each job makes one claim, and the last clears the count. */
template <class Pipe>
RQ_DEVICE int next_job(Pipe &pipe, const Plan &p, int number, int jobs)
{
    if (!p.routed())
        return number + gridDim.x;
    if (threadIdx.x == THREADS)
        pipe.claimed = gridDim.x + atomicInc(p.routing.claims, jobs - 1);
    sync_team(); /* the number is there */
    return __shfl_sync(ALL_LANES, pipe.claimed, 0);
}

template <class C, int BUNDLE>
RQ_DEVICE void fetch_jobs(Pipeline<C, BUNDLE> &pipe, const Plan &p, int bundles)
{
    using Pipe = Pipeline<C, BUNDLE>;
    constexpr int TILE_THREADS = TEAM / JOB_TILES; /* of which the first sends for the tile */
    const int i = threadIdx.x - THREADS, tile = i / TILE_THREADS;
    const int jobs = bundles * p.jobs_per_bundle();
    Slot<Pipe::STAGES> stage;
    Slot<Pipe::PIECES> piece;
    Slot<Pipe::JOBS> slot;
    for (int number = blockIdx.x; number < jobs; number = next_job(pipe, p, number, jobs)) {
        Job<BUNDLE> &job = pipe.jobs[slot.index];
        job.describe(p, number, bundles, i);
        pipe.described.arrive(slot);
        pipe.described.await(slot);
        slot.advance();

        const uint8_t *weights =
            p.matrix(tile % WARP_TILES)
                .tile(job.origin,
                      job.first_col / TILE_ROWS + p.tile(tile / WARP_TILES, tile % WARP_TILES));
        Gatherer<BUNDLE, TEAM> gatherer(p, job, 0, i);
#pragma unroll 1
        for (int step = 0; step < p.weights.steps(); step++, stage.advance()) {
            pipe.emptied.await_last_lap(stage);
            if (step % Pipe::PIECE_STEPS == 0) {
                if (i % TILE_THREADS == 0)
                    pipe.filled.copy(stage, pipe.pieces[piece.index][tile], weights,
                                     Pipe::TILE_BYTES);
                weights += Pipe::TILE_BYTES;
                piece.advance();
            }
            gatherer.start_step(shared_address(pipe.slabs[stage.index]));
            pipe.filled.arrive_after_copies(stage);
        }
    }
    if (i == 0)
        pipe.jobs[slot.index].count = 0;
    pipe.described.arrive(slot);
    commit_copies();
    await_copies<0>();
}

template <class C, int BUNDLE>
class Feed
{
public:
    using Pipe = Pipeline<C, BUNDLE>;

    RQ_DEVICE explicit Feed(Pipe &pipe) : pipe_(pipe) {}

    RQ_DEVICE uint32_t take(int, int half)
    {
        pipe_.filled.await(next_);
        const uint32_t slabs = shared_address(pipe_.slabs[next_.index]);
        next_.advance();
        const auto *tiles = pipe_.pieces[piece_.index] + warp_id() * WARP_TILES;
        if (half % HELD == 0)
#pragma unroll
            for (int i = 0; i < HELD * WARP_TILES; i++)
                held_[i / WARP_TILES][i % WARP_TILES] =
                    C::load(shared_address(tiles[i % WARP_TILES]),
                            (half + i / WARP_TILES) % Pipe::PIECE_STEPS);
        if ((half + 1) % Pipe::PIECE_STEPS == 0)
            piece_.advance();
        return slabs;
    }

    RQ_DEVICE const typename C::Raw &raw(int half, int i) const
    {
        return held_[half % HELD][i];
    }

    RQ_DEVICE void release()
    {
        pipe_.emptied.arrive(oldest_);
        oldest_.advance();
    }

private:
    /* A piece may be replaced once its first step is released, so by then all of it must have been
     * read. multiply_ahead has taken the second step by then, but multiply_in_turn has not. */
    static constexpr int HELD = IN_BACKGROUND<BUNDLE> ? 1 : Pipe::PIECE_STEPS;

    Pipe &pipe_;
    Slot<Pipe::STAGES> next_, oldest_;
    Slot<Pipe::PIECES> piece_;
    typename C::Raw held_[HELD][WARP_TILES];
};

template <class C, int BUNDLE>
RQ_DEVICE void multiply_jobs(Pipeline<C, BUNDLE> &pipe, const Plan &p, uint32_t table)
{
    Feed<C, BUNDLE> feed(pipe);
    Slot<Pipeline<C, BUNDLE>::JOBS> slot;
    const auto await_job = [&] {
        pipe.described.await(slot);
        return __shfl_sync(ALL_LANES, pipe.jobs[slot.index].count, 0); /* see uniform_warp_id */
    };
    /* With a way out from the middle of this loop, ptxas leaves the team's extra registers unused.
     */
    for (int count = await_job(); count > 0; slot.advance(), count = await_job()) {
        const Job<BUNDLE> &job = pipe.jobs[slot.index];
        Sums<BUNDLE> sums;
        multiply<C, BUNDLE>(sums, count, p.panels(), feed, table);
        write(sums, p, job, pipe.results[threadIdx.x / TEAM]);
    }
}

template <class C, int BUNDLE>
__global__ void __launch_bounds__(THREADS + TEAM, BLOCKS_EACH<BUNDLE>)
    many_jobs_kernel(Turn turn, const __grid_constant__ Plan p)
{
    if constexpr (ASYNC_PRODUCTS) {
        constexpr int BLOCKS = BLOCKS_EACH<BUNDLE>;
        extern __shared__ uint8_t dynamic[];
        auto &pipe = *reinterpret_cast<Pipeline<C, BUNDLE> *>(align_slabs(dynamic));
        uint4 *table = reinterpret_cast<uint4 *>(&pipe + 1);
        if (threadIdx.x < THREADS)
            C::template fill_table<THREADS>(table, p.books);
        if (threadIdx.x == THREADS) {
            pipe.filled.init(TEAM);
            pipe.emptied.init(THREADS);
            pipe.described.init(TEAM);
            release_slabs(); /* the copy engine must see the signals too */
        }
        __syncthreads(); /* the table and the signals are ready */
        turn.await();
        turn.admit_next();
        if (team_id() == TEAMS) {
            set_team_registers<BLOCKS == 1 ? 40 : 32, BLOCKS>();
            fetch_jobs(pipe, p, __shfl_sync(ALL_LANES, p.bundles(), 0));
        } else {
            set_team_registers<BLOCKS == 1 ? 232 : 104, BLOCKS>();
            multiply_jobs(pipe, p, C::lane_table(table));
        }
    }
}

template <class C, int BUNDLE>
void launch(Queue &queue, const Plan &p)
{
    const int blocks = std::min(p.max_jobs(), queue.card().processors * BLOCKS_EACH<BUNDLE>);
    const size_t bytes = SLAB_ALIGNMENT + sizeof(Pipeline<C, BUNDLE>) + C::TABLE_BYTES;
    queue.launch(many_jobs_kernel<C, BUNDLE>, {blocks, THREADS + TEAM, bytes}, p);
}

} // namespace

void launch_many_jobs_each(Queue &queue, const Plan &plan)
{
    with_codec(plan.weights.codec, [&](auto codec) {
        using C = decltype(codec);
        if constexpr (FITS_TWICE<C>)
            if (plan.bundle_size == SHORT_BUNDLE)
                return launch<C, SHORT_BUNDLE>(queue, plan);
        launch<C, MATMUL_BUNDLE>(queue, plan);
    });
}

} // namespace rq::cuda::prefill
