/* A chain's kernel. */
#include <algorithm>

#include "backend/cuda/chain/chain.cuh"
#include "backend/cuda/chain/feed.cuh"
#include "backend/cuda/chain/multiply.cuh"
#include "backend/cuda/chain/picks.cuh"
#include "backend/cuda/chain/results.cuh"

namespace rq::cuda::chain
{
namespace
{

/* With no more, a block leaves its SM registers enough for the next launch to start beside it. */
constexpr int REGISTERS = 64;

/* The same address in shared memory. The compiler would otherwise work it out anew at each use,
 * from a special register that is slow to read. */
template <class T>
RQ_DEVICE T *remembered(T *pointer)
{
    return static_cast<T *>(__cvta_shared_to_generic(uniform(shared_address(pointer))));
}

/* The warps that multiply. */
template <Codecs CODECS>
class Crews
{
public:
    RQ_DEVICE Crews(const Launch &launch, uint8_t *memory, Picks &picks, Ring ring, int warp)
        : launch_(launch), memory_(memory), picks_(picks), ring_(ring), warp_(warp),
          waits_(launch.waits)
    {
    }

    RQ_DEVICE void run()
    {
        copy_books();
#pragma unroll 1
        for (int i = warp_; i < launch_.stage_count * Notes::LISTS; i += WARPS)
            Notes::take(launch_, launch_.stages[i / Notes::LISTS], i % Notes::LISTS, memory_);
        sync_crews(); /* the notes are there */
#pragma unroll 1
        for (int index = 0; index < launch_.stage_count; index++)
            take(launch_.stages[index]);
        if (waits_) { /* the block had no task */
            Turn{}.await();
            launch_.to_blank.blank<THREADS>();
        }
        /* A launch that started early must not end before those ahead of it. */
        if (!launch_.waits && blockIdx.x == 0)
            launch_.stages[0].turn.await();
    }

private:
    RQ_DEVICE const Notes &notes(const Stage &stage) const
    {
        return *reinterpret_cast<Notes *>(memory_ + stage.notes_at);
    }

    RQ_DEVICE void copy_books() const
    {
        if constexpr (CODECS == Codecs::ALL) {
            const Layout &layout = launch_.layout;
#pragma unroll 1
            for (int at = layout.book_range.first + threadIdx.x * sizeof(uint4);
                 at < layout.book_range.end; at += THREADS * sizeof(uint4))
                copy_async(shared_address(memory_) + layout.books_at + at,
                           reinterpret_cast<const uint8_t *>(launch_.books) + at);
            commit_copies();
            await_copies<0>();
        }
    }

    RQ_DEVICE void take(const Stage &stage)
    {
        const int row = warp_ * gridDim.x + blockIdx.x;
        if (stage.picking == Picking::ROUTE && row < launch_.rows)
            make_picks(launch_, row);
        const Notes own = notes(stage);
        const int lines = uniform(own.lines);
        if (!lines)
            return note_start(stage);

        const Seat seat = {launch_,      stage, launch_.jobs[uniform(own.job)], memory_, warp_,
                           fresh_lane(), waits_};
        with_codec_and_table<CODECS>(seat, [&](auto codec, auto table) {
            using C = decltype(codec);
            Multiplier<C> multiplier(seat);
            stage_inputs<C>(seat, uniform(own.pieces));
            if (!seat.job.by_post) /* or else the wait would hold the others up */
                admit_next(seat);
            sync_crews(); /* the inputs and the table are whole, and the last sums are used up */
            admit_next(seat);
            note_start(stage);
            multiplier.run(ring_, table);
        });
        write_lines(seat, lines, picks_);
        if (waits_) /* a warp has waited by now, before the barrier in write_lines */
            launch_.to_blank.blank<THREADS>();
        waits_ = false;
    }

    /* These two fall to the last warp, which has the least else to do. */
    RQ_DEVICE void admit_next(const Seat &seat) const
    {
        if (warp_ == WARPS - 1 && (waits_ || !launch_.waits)) {
            seat.await_earlier();
            Turn{}.admit_next();
        }
    }

    RQ_DEVICE void note_start(const Stage &stage) const
    {
        if (warp_ == WARPS - 1 && stage.turn.stamp && launch_.waits && blockIdx.x == 0)
            *stage.turn.stamp = nanoseconds_now();
    }

    const Launch &launch_;
    uint8_t *const memory_;
    Picks &picks_;
    Ring ring_;
    const int warp_;
    bool waits_; /* see Seat */
};

/* The bounds only set the number of registers. */
template <Codecs CODECS>
__global__ void __launch_bounds__(65536 / REGISTERS)
    chain_kernel(Turn, const __grid_constant__ Launch launch)
{
    extern __shared__ __align__(CACHE_LINE) uint8_t dynamic[];
    __shared__ RingSignals signals[CREWS];
    __shared__ Picks picks;
    const int warp = uniform_warp_id(), crew = warp % CREWS;
    if (warp >= WARPS && lane_id() == 0)
        signals[crew].init();
    if (threadIdx.x == 0 && launch.has_picks())
        picks.read.init(launch.rows * launch.route.used);
    __syncthreads(); /* the signals are ready */

    uint8_t *const memory = remembered(dynamic);
    RingSignals &own = *remembered(&signals[crew]);
    const uint32_t bytes = launch.layout.ring_bytes;
    const uint32_t ring = shared_address(memory) + launch.layout.rings_at + crew * bytes;
    if (warp >= WARPS)
        feed(launch, {ring, bytes, own, launch.waits}, crew, picks);
    else
        Crews<CODECS>(launch, memory, *remembered(&picks), {ring, bytes, own}, warp).run();
}

} // namespace

void Chain::run(Queue &queue, Mailboxes &mailboxes)
{
    const Launch launch = addressed(mailboxes);
    const auto all = [&](auto is) {
        return std::all_of(launch.jobs, launch.jobs + launch.job_count,
                           [&](const Job &job) { return is(job.codec); });
    };
    const auto kernel = all(is_common) ? chain_kernel<Codecs::COMMON>
                        : all([](Codec codec) { return codec != Codec::BLOCKS; })
                            ? chain_kernel<Codecs::TUNED>
                            : chain_kernel<Codecs::ALL>;
    Grid grid = {blocks_, ALL_THREADS, shared_bytes()};
    grid.together = hands_over_;
    queue.launch_as({}, kernel, grid, launch);
}

} // namespace rq::cuda::chain
