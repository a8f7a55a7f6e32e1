/* The kernel in which every warp both fetches and multiplies. */
#include "backend/cuda/primitives/slab_ring.cuh"
#include "backend/cuda/products/matmul/ordered.cuh"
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
    static constexpr int TILES = WARP_TILES;
    using Ring = SlabRing<SLABS_BYTES<C, BUNDLE>>;

    RQ_DEVICE Feed(const Plan &p, const Job<BUNDLE> &job, Ring ring) : p_(p), job_(job), ring_(ring)
    {
    }

    /* For each new job. */
    RQ_DEVICE void start()
    {
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++)
            readers_[i].open(p_.matrix(i), job_.origin,
                             job_.first_col / TILE_ROWS + p_.tile(warp_id(), i), p_.books);
        ring_.start(gatherer());
        if constexpr (HELD > 1)
            load(0, 0);
#pragma unroll
        for (int panel = 0; panel < PREFETCH_PANELS; panel++)
            prefetch(panel);
    }

    RQ_DEVICE uint32_t take(int panel, int half)
    {
        if constexpr (HELD == 1)
            load(panel, half);
        ring_.await();
        return ring_.stage(panel * PANEL_STEPS + half);
    }

    /* All the warps come out of the barrier together, and the tensor cores stand still until one of
     * them has a product. So the fetching waits until there are some under way. */
    RQ_DEVICE void after_group(int panel, int half, int group)
    {
        constexpr int LOADING_GROUP = NARROW<C> ? 0 : 1; /* wider weights have no room before */
        if (group == 0)
            ring_.refill(panel * PANEL_STEPS + half, gatherer());
        if (group == LOADING_GROUP && HELD > 1) {
            load_next(panel, half);
            __syncwarp(); /* see ordered.cuh */
        }
        if (group == 2 && half == 0)
            prefetch(panel + PREFETCH_PANELS);
    }

    RQ_DEVICE const typename C::Raw &raw(int half, int i) const
    {
        return held_[half % HELD][i];
    }

    RQ_DEVICE void release(int) const {}

private:
    static constexpr int HELD = RQ_MIN(C::AHEAD, PANEL_STEPS);
    static constexpr int PREFETCH_PANELS = 3;

    RQ_DEVICE auto gatherer() const
    {
        return [this](int step) {
            Gatherer<BUNDLE, THREADS>(p_, job_, step, threadIdx.x)
                .template start<STEP_SLABS<C>>(ring_.stage(step));
        };
    }

    RQ_DEVICE void load(int panel, int half)
    {
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++)
            if constexpr (std::is_same_v<C, AnyBlockCodec>)
                held_[half % HELD][i] = readers_[i].load(panel, half);
            else
                held_[half % HELD][i] =
                    C::load(Ordered{readers_[i].tile + panel * C::PANEL_BYTES}, half);
    }

    RQ_DEVICE void load_next(int panel, int half)
    {
        load(min(panel + half, p_.panels() - 1), 1 - half);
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

/* What a job needs once it is multiplied. It lies over the end of the ring. */
template <int BUNDLE>
struct Ending {
    Results<BUNDLE> results[TEAMS];
    Job<BUNDLE> job;
};

/* If that leaves the first stages free, a block stays for another job, and fetches its first step
 * while it writes the last one's results. */
template <class C, int BUNDLE>
constexpr bool STAYS = sizeof(Ending<BUNDLE>) <= SLABS_BYTES<C, BUNDLE>;

/* Its shared memory is the ring, and then the codec's table. */
template <class C, int BUNDLE>
__global__ void __launch_bounds__(THREADS, (BUNDLE == SHORT_BUNDLE && NARROW<C>) ? 2 : 1)
    in_turn_kernel(Turn turn, const __grid_constant__ Plan p)
{
    if constexpr (!ASYNC_PRODUCTS || std::is_same_v<C, AnyBlockCodec>) {
        extern __shared__ uint8_t dynamic[];
        __shared__ Job<BUNDLE> job;
        __shared__ int next_number;
        uint8_t *ring = align_slabs(dynamic);
        uint8_t *ring_end = ring + Feed<C, BUNDLE>::Ring::bytes(ASYNC_PRODUCTS);
        uint4 *table = reinterpret_cast<uint4 *>(ring_end);
        auto &ending = reinterpret_cast<Ending<BUNDLE> *>(ring_end)[-1];
        turn.await();
        turn.admit_next();
        const int bundles = p.bundles(), jobs = bundles * p.jobs_per_bundle();
        if (blockIdx.x >= jobs)
            return;
        if (STAYS<C, BUNDLE> && threadIdx.x == THREADS - 1)
            next_number = p.job_after(blockIdx.x, jobs);
        job.describe(p, blockIdx.x, bundles, threadIdx.x);
        C::template fill_table<THREADS>(table, p.books);
        __syncthreads(); /* both are whole */

        Feed<C, BUNDLE> feed(p, job, {shared_address(ring)});
        feed.start();
        for (bool stays = true; stays;) {
            Sums<BUNDLE> sums;
            multiply<C, BUNDLE>(sums, job.count, p.panels(), feed, C::lane_table(table));
            __syncthreads(); /* no warp still reads the slabs or the job */
            int number = STAYS<C, BUNDLE> ? next_number : jobs;
            stays = number < jobs;
            ending.job.copy(job, threadIdx.x);
            if (stays)
                job.describe(p, number, p.bundles(), threadIdx.x);
            __syncthreads(); /* both are whole */
            if (stays) {
                feed.start();
                if (threadIdx.x == THREADS - 1)
                    number = p.job_after(number, jobs);
            }
            const int team = threadIdx.x / TEAM;
            write(sums, p, ending.job, ending.results[team], team);
            if (stays && threadIdx.x == THREADS - 1)
                next_number = number;
        }
    }
}

template <class C, int BUNDLE>
void launch(Queue &queue, const Plan &p)
{
    const size_t bytes = SlabRing<SLABS_BYTES<C, BUNDLE>>::bytes(queue.card().hopper);
    const int blocks = STAYS<C, BUNDLE> ? p.blocks(queue.card().processors) : p.max_jobs();
    queue.launch(in_turn_kernel<C, BUNDLE>,
                 {blocks, THREADS, SLAB_ALIGNMENT + bytes + C::TABLE_BYTES}, p);
}

} // namespace

void launch_in_turn(Queue &queue, const Plan &plan)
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
