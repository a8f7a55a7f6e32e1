/* For Hopper: a block in which one more team fetches both operands into shared memory, a few steps
 * ahead of those that multiply. So those never wait for device memory, and one job's start hides
 * behind another's end. */
#pragma once

#include "backend/cuda/products/matmul/write.cuh"

namespace rq::cuda::prefill
{

/* The shared memory of a block that does TEAM_COUNT teams' share of a job. The codec's table
 * follows.
 *
 * A *stage* of the ring is a step. With short bundles it is a panel if two fit, since there every
 * instruction that is not expanding weights delays one that is.
 *
 * Weights come in *pieces*: a stage of each of the block's tiles, or a panel if the codec's steps
 * share some bytes. A piece is signalled with the slabs of its first stage. */
template <class C, int BUNDLE_SIZE, int TEAM_COUNT = TEAMS>
struct alignas(16) Pipeline {
    using Codec = C;
    static constexpr int BUNDLE = BUNDLE_SIZE;
    static constexpr int BLOCKS_EACH = BUNDLE == SHORT_BUNDLE ? 2 : 1;

    static constexpr int TILES = TEAM_COUNT * TEAM_WARPS * WARP_TILES;

    /* A job has at least two steps, which limits how many can be described and not yet written. */
    static constexpr int MOST_STEPS = IN_FP8<C> ? 6 : 4, JOBS = MOST_STEPS / PANEL_STEPS + 2;

    /* The driver's kilobyte, the slabs' alignment and the signals are spare. */
    static constexpr int SM_BYTES = 228 << 10, SPARE = 5 << 9;
    static constexpr int ROOM = SM_BYTES / BLOCKS_EACH - SPARE - C::TABLE_BYTES -
                                TEAM_COUNT * sizeof(Results<BUNDLE>) - JOBS * sizeof(Job<BUNDLE>);

    static constexpr int PANEL_BYTES =
        PANEL_STEPS * SLABS_BYTES<C, BUNDLE> + TILES * C::PANEL_BYTES;
    static constexpr int STAGE_STEPS =
        BUNDLE == SHORT_BUNDLE && 2 * PANEL_BYTES <= ROOM ? PANEL_STEPS : 1;
    static constexpr int STAGE_BYTES = STAGE_STEPS * SLABS_BYTES<C, BUNDLE>;
    static constexpr int PIECE_STEPS = C::WHOLE_STEPS ? STAGE_STEPS : PANEL_STEPS;
    static constexpr int TILE_BYTES = C::PANEL_BYTES / PANEL_STEPS * PIECE_STEPS;
    static constexpr int PIECE_BYTES = TILES * TILE_BYTES;
    static constexpr int STAGES =
        RQ_MIN(MOST_STEPS / STAGE_STEPS, PIECE_STEPS == 1 ? ROOM / (STAGE_BYTES + PIECE_BYTES)
                                                          : (ROOM - 2 * PIECE_BYTES) / STAGE_BYTES);
    static constexpr int PIECES = PIECE_STEPS == 1 ? STAGES : 2;
    static_assert(STAGES >= 2);
    /* With four stages, a piece of two is replaced once its first is released. Only multiply_ahead
     * has read all of it by then. */
    static_assert(PIECE_STEPS == STAGE_STEPS || STAGES < MOST_STEPS || BUNDLE > SHORT_BUNDLE);

    uint8_t slabs[STAGES][STAGE_BYTES];
    uint8_t pieces[PIECES][TILES][TILE_BYTES];
    Results<BUNDLE> results[TEAM_COUNT];
    Job<BUNDLE> jobs[JOBS]; /* one with no members follows the block's last */
    Signals<STAGES> filled, emptied;
    Signals<JOBS> described;
    int claimed; /* a job's number, on its way to the whole team */

    static constexpr size_t block_bytes()
    {
        return SLAB_ALIGNMENT + sizeof(Pipeline) + C::TABLE_BYTES;
    }

    RQ_DEVICE uint4 *table() { return reinterpret_cast<uint4 *>(this + 1); }

    /* The whole block calls it. */
    static RQ_DEVICE Pipeline &open(const rq_codebooks *books)
    {
        extern __shared__ uint8_t dynamic[];
        Pipeline &pipe = *reinterpret_cast<Pipeline *>(align_slabs(dynamic));
        if (threadIdx.x < THREADS)
            C::template fill_table<THREADS>(pipe.table(), books);
        if (threadIdx.x == THREADS) {
            pipe.filled.init(TEAM);
            pipe.emptied.init(THREADS);
            pipe.described.init(TEAM);
            release_slabs(); /* the copy engine must see the signals too */
        }
        __syncthreads(); /* the table and the signals are ready */
        return pipe;
    }
};

/* Plan::job_after, for the whole team that fetches. */
template <class Pipe>
RQ_DEVICE int next_job(Pipe &pipe, const Plan &p, int number, int jobs)
{
    if (!p.routed())
        return number + gridDim.x;
    if (threadIdx.x == THREADS)
        pipe.claimed = p.job_after(number, jobs);
    sync_team(); /* the number is there */
    return __shfl_sync(ALL_LANES, pipe.claimed, 0);
}

/* From job `number` on. The block's teams do the work of the job's from `first_team` on. Each of
 * this team's warps sends for a quarter of the tiles. */
template <class Pipe>
RQ_DEVICE void fetch_jobs(Pipe &pipe, const Plan &p, int number, int first_team)
{
    constexpr int COPIES = Pipe::TILES / TEAM_WARPS;
    const int i = threadIdx.x - THREADS;
    const int first_tile = uniform_warp_id() % TEAM_WARPS * COPIES;
    const int bundles = __shfl_sync(ALL_LANES, p.bundles(), 0);
    const int jobs = bundles * p.jobs_per_bundle();
    Slot<Pipe::STAGES> stage;
    Slot<Pipe::PIECES> piece;
    Slot<Pipe::JOBS> slot;
    for (; number < jobs; number = next_job(pipe, p, number, jobs)) {
        auto &job = pipe.jobs[slot.index];
        job.describe(p, number, bundles, i);
        pipe.described.arrive(slot);
        pipe.described.await(slot);
        slot.advance();

        const size_t origin = __shfl_sync(ALL_LANES, job.origin, 0); /* see uniform_warp_id */
        const int first_col = __shfl_sync(ALL_LANES, job.first_col, 0);
        const uint8_t *weights[COPIES];
#pragma unroll
        for (int n = 0; n < COPIES; n++) {
            const int warp = first_team * TEAM_WARPS + (first_tile + n) / WARP_TILES;
            weights[n] = p.matrix(n % WARP_TILES)
                             .tile(origin, first_col / TILE_ROWS + p.tile(warp, n % WARP_TILES));
        }
        Gatherer<Pipe::BUNDLE, TEAM> gatherer(p, job, 0, i);
#pragma unroll 1
        for (int step = 0; step < p.weights.steps(); step += Pipe::STAGE_STEPS, stage.advance()) {
            pipe.emptied.await_last_lap(stage);
            if (Pipe::PIECE_STEPS == Pipe::STAGE_STEPS || step % Pipe::PIECE_STEPS == 0) {
                if (is_elected()) {
#pragma unroll
                    for (int n = 0; n < COPIES; n++)
                        pipe.filled.copy(stage, pipe.pieces[piece.index][first_tile + n],
                                         weights[n], Pipe::TILE_BYTES);
                }
#pragma unroll
                for (const uint8_t *&next : weights)
                    next += Pipe::TILE_BYTES;
                piece.advance();
            }
            gatherer.template start<Pipe::STAGE_STEPS * STEP_SLABS<typename Pipe::Codec>>(
                shared_address(pipe.slabs[stage.index]));
            pipe.filled.arrive_after_copies(stage);
        }
    }
    if (i == 0)
        pipe.jobs[slot.index].count = 0;
    pipe.described.arrive(slot);
    commit_copies();
    await_copies<0>();
}

template <class Pipe>
class PipeFeed
{
public:
    using C = typename Pipe::Codec;
    static constexpr int TILES = Pipe::TILES / WARPS;

    RQ_DEVICE explicit PipeFeed(Pipe &pipe) : pipe_(pipe) {}

    RQ_DEVICE uint32_t take(int, int half)
    {
        const int within = half % Pipe::STAGE_STEPS;
        if (within == 0)
            pipe_.filled.await(next_);
        const uint32_t slabs =
            shared_address(pipe_.slabs[next_.index]) + within * SLABS_BYTES<C, Pipe::BUNDLE>;
        const uint32_t piece = Pipe::PIECE_STEPS == Pipe::STAGE_STEPS ? next_.index : piece_.index;
#pragma unroll
        for (int i = 0; i < TILES; i++)
            held_[i] = C::load(shared_address(pipe_.pieces[piece][first_tile() + i]),
                               half % Pipe::PIECE_STEPS);
        if (within + 1 == Pipe::STAGE_STEPS)
            next_.advance();
        if (half + 1 == PANEL_STEPS)
            piece_.advance();
        return slabs;
    }

    RQ_DEVICE const typename C::Raw &raw(int, int i) const
    {
        return held_[i];
    }

    RQ_DEVICE void after_group(int, int, int) const {}

    RQ_DEVICE void release(int half)
    {
        if ((half + 1) % Pipe::STAGE_STEPS == 0) {
            pipe_.emptied.arrive(oldest_);
            oldest_.advance();
        }
    }

private:
    /* With a tile each, the same warp of both teams has the two of one warp's share. */
    static RQ_DEVICE int first_tile()
    {
        return TILES == WARP_TILES ? warp_id() * WARP_TILES
                                   : warp_id() % TEAM_WARPS * WARP_TILES + warp_id() / TEAM_WARPS;
    }

    Pipe &pipe_;
    Slot<Pipe::STAGES> next_, oldest_;
    Slot<Pipe::PIECES> piece_; /* if pieces are longer than stages */
    typename C::Raw held_[TILES];
};

} // namespace rq::cuda::prefill
