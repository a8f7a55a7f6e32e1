/* The kernel in which a block does one job. */
#include <algorithm>

#include "backend/cuda/primitives/slab_ring.cuh"
#include "backend/cuda/products/matmul/write.cuh"

namespace rq::cuda::prefill
{
namespace
{

/* The warps gather the inputs in step with one another. Each reads its own tiles into registers,
 * and where those allow, holds the next step beside this one. */
template <class C, int BUNDLE>
class Feed
{
public:
    using Ring = SlabRing<SLABS_BYTES<BUNDLE>>;

    RQ_DEVICE Feed(const Plan &p, const Job<BUNDLE> &job, Ring ring) : p_(p), job_(job), ring_(ring)
    {
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++)
            readers_[i].open(p.matrix(i), job.origin,
                             job.first_col / TILE_ROWS + p.tile(warp_id(), i), p.books);
        ring_.start(gatherer());
        if constexpr (HELD > 1)
            load(0, 0);
#pragma unroll
        for (int panel = 0; panel < PREFETCH_PANELS; panel++)
            prefetch(panel);
    }

    RQ_DEVICE uint32_t take(int panel, int half)
    {
        if (half == 0)
            prefetch(panel + PREFETCH_PANELS);
        if constexpr (HELD > 1)
            load(min(panel + half, p_.panels() - 1), 1 - half);
        else
            load(panel, half);
        ring_.advance(panel * PANEL_STEPS + half, gatherer());
        return ring_.stage(panel * PANEL_STEPS + half);
    }

    RQ_DEVICE const typename C::Raw &raw(int half, int i) const
    {
        return held_[half % HELD][i];
    }

    RQ_DEVICE void release() const {}

private:
    static constexpr int HELD = RQ_MIN(C::AHEAD, PANEL_STEPS);
    static constexpr int PREFETCH_PANELS = 3;

    RQ_DEVICE auto gatherer() const
    {
        return [this](int step) {
            Gatherer<BUNDLE, THREADS>(p_, job_, step, threadIdx.x).start_step(ring_.stage(step));
        };
    }

    RQ_DEVICE void load(int panel, int half)
    {
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++)
            held_[half % HELD][i] = readers_[i].load(panel, half);
    }

    /* Starts a panel of both tiles on its way into L2. Each has half of the lanes. */
    RQ_DEVICE void prefetch(int panel) const
    {
        constexpr int LANES = WARP / WARP_TILES;
        const int bytes =
            std::is_same_v<C, AnyBlockCodec> ? p_.weights.panel_bytes() : C::PANEL_BYTES;
        const uint8_t *from = lane_id() < LANES ? readers_[0].tile : readers_[1].tile;
#pragma unroll
        for (int done = 0; done < C::PANEL_BYTES; done += LANES * CACHE_LINE)
            if (const int at = done + lane_id() % LANES * CACHE_LINE;
                at < bytes && panel < p_.panels())
                prefetch_line(from + panel * bytes + at);
    }

    const Plan &p_;
    const Job<BUNDLE> &job_;
    Ring ring_;
    TileReader<C> readers_[WARP_TILES];
    typename C::Raw held_[HELD][WARP_TILES];
};

/* Its shared memory is the ring, and then the codec's table. */
template <class C, int BUNDLE>
__global__ void __launch_bounds__(THREADS, (BUNDLE == SHORT_BUNDLE && NARROW<C>) ? 2 : 1)
    one_job_kernel(Turn turn, const __grid_constant__ Plan p)
{
    turn.await();
    turn.admit_next();
    if constexpr (!ASYNC_PRODUCTS || std::is_same_v<C, AnyBlockCodec>) {
        extern __shared__ uint8_t dynamic[];
        __shared__ Job<BUNDLE> job;
        const int bundles = p.bundles();
        if (blockIdx.x >= bundles * p.jobs_per_bundle())
            return;
        uint8_t *memory = align_slabs(dynamic);
        uint4 *table =
            reinterpret_cast<uint4 *>(memory + Feed<C, BUNDLE>::Ring::bytes(ASYNC_PRODUCTS));
        job.describe(p, blockIdx.x, bundles, threadIdx.x);
        C::template fill_table<THREADS>(table, p.books);
        __syncthreads(); /* both are whole */

        Feed<C, BUNDLE> feed(p, job, {shared_address(memory)});
        Sums<BUNDLE> sums;
        multiply<C, BUNDLE>(sums, job.count, p.panels(), feed, C::lane_table(table));
        __syncthreads(); /* no warp still reads the slabs, whose memory now takes the results */
        static_assert(TEAMS * sizeof(Results<BUNDLE>) <= 2 * SLABS_BYTES<BUNDLE>);
        write(sums, p, job, reinterpret_cast<Results<BUNDLE> *>(memory)[threadIdx.x / TEAM]);
    }
}

template <class C, int BUNDLE>
void launch(Queue &queue, const Plan &p)
{
    const size_t bytes = SlabRing<SLABS_BYTES<BUNDLE>>::bytes(queue.card().hopper);
    queue.launch(one_job_kernel<C, BUNDLE>,
                 {p.max_jobs(), THREADS, SLAB_ALIGNMENT + bytes + C::TABLE_BYTES}, p);
}

} // namespace

void launch_one_job_each(Queue &queue, const Plan &plan)
{
    const auto with = [&](auto codec) {
        if (plan.bundle_size == SHORT_BUNDLE)
            launch<decltype(codec), SHORT_BUNDLE>(queue, plan);
        else
            launch<decltype(codec), MATMUL_BUNDLE>(queue, plan);
    };
    if (plan.weights.codec == Codec::BLOCKS)
        with(AnyBlockCodec{});
    else
        with_codec(plan.weights.codec, with);
}

} // namespace rq::cuda::prefill
