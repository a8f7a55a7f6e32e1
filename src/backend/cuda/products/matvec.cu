/* Decode's products that are not streamed: dense ones of several rows, a gate and `up` of unlike
 * types, and those that a small card has no room to stream.
 *
 * Weights go from global memory straight into the registers of the warp that multiplies them, a few
 * steps ahead of their use. The rows are the tensor cores' eight columns, so eight cost what one
 * does.
 *
 * A block takes one *task* at a time: a few tiles against one bundle. `split` warps share a tile,
 * each taking a run of its panels, and add their sums through shared memory.
 */
#include <algorithm>

#include "backend/cuda/products/products.cuh"
#include "backend/cuda/weights/codec/codecs.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;

/* How many tiles a warp takes, against how many rows. */
struct Narrow {
    static constexpr int TILES = 1, ROWS = MMA_COLS, BLOCKS = 3;
};
struct Wide {
    static constexpr int TILES = 2, ROWS = 32, BLOCKS = 1;
};

struct Job {
    Product product;
    int split;
    int tasks; /* for each bundle */
    int first_block, blocks;
};

struct Launch {
    int count, rows;
    const rq_codebooks *books;
    bool follows; /* a streamed product of the same stage, which has waited for the inputs */
    int last_blocks[MAX_PRODUCTS]; /* one past each job's */
    Job jobs[MAX_PRODUCTS];
};

template <class S>
struct Task {
    static constexpr int ROW_TILES = S::ROWS / MMA_COLS;
    using Sums = float[S::TILES][ROW_TILES][4];

    struct Shared {
        /* [warp][tile][row of the bundle][pair of weight rows] */
        float2 sums[WARPS][S::TILES][S::ROWS][TILE_ROWS / 2];
        int output_rows[S::ROWS];
        float factors[S::ROWS];
    };

    const Launch &launch;
    const Job &job;
    Shared &shared;
    Bundle bundle;
    /* A task's tiles are numbered from here. In a gated product, number 2i is the gate's tile i and
     * 2i + 1 that of `up`. */
    int first_slot;

    RQ_DEVICE int slots() const { return S::TILES * WARPS / job.split; }
    RQ_DEVICE int slot(int i) const { return first_slot + warp_id() / job.split * S::TILES + i; }
    RQ_DEVICE int tile(int slot) const { return job.product.gated() ? slot / 2 : slot; }

    /* Sets inputs[i] to the lane's first chunk of the bundle's row 8i + g, or to null. */
    RQ_DEVICE void find_inputs(const uint4 *(&inputs)[ROW_TILES]) const
    {
        const Product &p = job.product;
        const int g = lane_id() / QUAD, t = lane_id() % QUAD;
        const Operand input = p.input.from_col(p.input_col(tile(slot(0)) * TILE_ROWS));
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++) {
            const int member = i * MMA_COLS + g;
            inputs[i] = nullptr;
            if (member >= bundle.count)
                continue;
            const int row = p.output_row(bundle, member);
            inputs[i] = input.row<uint4>(p.input_row(row)) + t;
            if (warp_id() == 0 && t == 0) {
                shared.output_rows[member] = row;
                shared.factors[member] = p.factor(row);
            }
        }
    }

    template <class C>
    static RQ_DEVICE void multiply_step(Sums &sums, const typename C::Raw (&raw)[S::TILES],
                                        const uint4 *const (&inputs)[ROW_TILES], int step)
    {
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++) {
            Group weights[S::TILES];
#pragma unroll
            for (int i = 0; i < S::TILES; i++)
                weights[i] = C::expand(raw[i], group, 0);
#pragma unroll
            for (int r = 0; r < ROW_TILES; r++) {
                const uint4 x =
                    inputs[r] ? inputs[r][(step * LANE_GROUPS + group) * QUAD] : uint4{};
#pragma unroll
                for (int i = 0; i < S::TILES; i++) {
                    mma(sums[i][r], weights[i].fragments[0], x.x, x.y);
                    mma(sums[i][r], weights[i].fragments[1], x.z, x.w);
                }
            }
        }
    }

    /* `await_inputs` is called once the weights are on their way. */
    template <class C, class Await>
    RQ_DEVICE void multiply(Sums &sums, Await await_inputs) const
    {
        constexpr int UNROLL = RQ_MAX(C::AHEAD, PANEL_STEPS);
        const Product &p = job.product;
        const int panels = p.weights.cols / PANEL_COLS, part = warp_id() % job.split;
        const int first = panels * part / job.split, last = panels * (part + 1) / job.split;

        TileReader<C> readers[S::TILES];
        typename C::Raw raw[C::AHEAD][S::TILES] = {};
        /* `offset` counts steps from `panel`, and is a constant once the loops are unrolled. */
        const auto load = [&](int panel, int offset) {
            if (panel + offset / PANEL_STEPS < last)
#pragma unroll
                for (int i = 0; i < S::TILES; i++)
                    raw[offset % C::AHEAD][i] =
                        readers[i].load(panel + offset / PANEL_STEPS, offset % PANEL_STEPS);
        };
#pragma unroll
        for (int i = 0; i < S::TILES; i++)
            readers[i].open(p.gated() && slot(i) % 2 ? p.up : p.weights, bundle.origin,
                            tile(slot(i)), launch.books);
#pragma unroll
        for (int offset = 0; offset < C::AHEAD; offset++)
            load(first, offset);
        /* This codec's loads are small, and wait for one another. */
        if constexpr (std::is_same_v<C, AnyBlockCodec>)
#pragma unroll
            for (int i = 0; i < S::TILES; i++)
                readers[i].prefetch(first, last);

        await_inputs();
        const uint4 *inputs[ROW_TILES];
        find_inputs(inputs);
#pragma unroll 1
        for (int panel = first; panel < last; panel += UNROLL / PANEL_STEPS) {
#pragma unroll
            for (int offset = 0; offset < UNROLL; offset++) {
                if (offset >= PANEL_STEPS && panel + offset / PANEL_STEPS >= last)
                    break;
                multiply_step<C>(sums, raw[offset % C::AHEAD], inputs,
                                 panel * PANEL_STEPS + offset);
                load(panel, offset + C::AHEAD);
            }
        }
    }

    /* The finished sums of the task's tile `local`, for one row of the bundle. */
    RQ_DEVICE float2 total(int local, int member, int pair) const
    {
        float2 sum = {0, 0};
        for (int part = 0; part < job.split; part++) {
            const float2 v =
                shared.sums[local / S::TILES * job.split + part][local % S::TILES][member][pair];
            sum = {sum.x + v.x, sum.y + v.y};
        }
        return sum;
    }

    RQ_DEVICE void write(const Sums &sums) const
    {
        constexpr int PAIRS = TILE_ROWS / 2;
        const Product &p = job.product;
#pragma unroll
        for (int i = 0; i < S::TILES; i++)
#pragma unroll
            for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
                for (int odd = 0; odd < 2; odd++)
                    shared.sums[warp_id()][i][r * MMA_COLS + lane_id() % QUAD * 2 + odd]
                               [lane_id() / QUAD] = {sums[i][r][odd], sums[i][r][2 + odd]};
        __syncthreads(); /* every warp's sums are there */

        const int matrices = p.gated() ? 2 : 1, pair = threadIdx.x % PAIRS;
        const int member = threadIdx.x / PAIRS % S::ROWS;
        if (member >= bundle.count)
            return;
        for (int local = threadIdx.x / (PAIRS * S::ROWS) * matrices; local < slots();
             local += THREADS / (PAIRS * S::ROWS) * matrices) {
            const int out_pair = tile(first_slot + local) * PAIRS + pair;
            float2 v = total(local, member, pair);
            v = p.gated() ? p.swiglu()(v, total(local + 1, member, pair))
                          : scaled(v, shared.factors[member]);
            if (2 * out_pair < p.weights.rows)
                p.output.store(shared.output_rows[member], out_pair, v);
        }
    }
};

template <class S, bool BLOCKS>
__global__ void __launch_bounds__(THREADS, S::BLOCKS)
    matvec_kernel(Turn turn, const __grid_constant__ Launch launch)
{
    __shared__ typename Task<S>::Shared shared;

    int which = 0;
#pragma unroll
    for (int i = 0; i + 1 < MAX_PRODUCTS; i++)
        which += blockIdx.x >= launch.last_blocks[i];
    const Job &job = launch.jobs[which];
    const Product &p = job.product;

    bool waited = launch.follows;
    if (launch.follows)
        turn.admit_next();
    const auto await_inputs = [&] {
        if (!waited) {
            turn.await();
            turn.admit_next();
        }
        waited = true;
    };
    if (p.routed() && !p.settled)
        await_inputs();

    const int bundles = p.routed() ? *p.routing.bundle_count : RQ_CEIL_DIV(launch.rows, S::ROWS);
    for (int index = blockIdx.x - job.first_block; index < bundles * job.tasks;
         index += job.blocks) {
        Task<S> task = {launch, job, shared, p.bundle(index / job.tasks, launch.rows, S::ROWS)};
        task.first_slot = index % job.tasks * task.slots();
        typename Task<S>::Sums sums = {};
        const auto multiply = [&](auto codec) {
            if constexpr (!decltype(codec)::INTEGERS)
                task.template multiply<decltype(codec)>(sums, await_inputs);
        };
        if constexpr (BLOCKS)
            multiply(AnyBlockCodec{});
        else
            with_codec(p.weights.codec, multiply);
        task.write(sums);
        __syncthreads(); /* shared memory is free for the next task */
    }
    if (launch.follows && blockIdx.x == 0)
        turn.await();
}

/* Launches, as one kernel, those of the products that `belongs` accepts. */
template <class S, bool BLOCKS, class Belongs>
void launch_some(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
                 bool follows, Belongs belongs)
{
    Launch launch = {0, rows, books, follows};
    int blocks = 0;
    for (const Product &p : products) {
        if ((p.weights.codec == Codec::BLOCKS) != BLOCKS || !belongs(p))
            continue;
        Job &job = launch.jobs[launch.count];
        job = {p, p.split()};
        job.tasks =
            RQ_CEIL_DIV(p.weights.tiles() * (p.gated() ? 2 : 1), S::TILES * WARPS / job.split);
        job.first_block = blocks;
        job.blocks = job.tasks * p.max_bundles(rows, p.routed() ? DECODE_BUNDLE : S::ROWS);
        if (p.routed()) /* most of the possible bundles do not exist, so the blocks loop */
            job.blocks = std::min(job.blocks, S::BLOCKS * queue.card().processors);
        blocks += job.blocks;
        launch.last_blocks[launch.count++] = blocks;
    }
    if (!launch.count)
        return;
    std::fill(launch.last_blocks + launch.count, std::end(launch.last_blocks), blocks);
    queue.launch(matvec_kernel<S, BLOCKS>, {blocks, THREADS}, launch);
}

} // namespace

void matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
            bool follows)
{
    const auto narrow = [&](const Product &p) { return p.routed() || rows <= Narrow::ROWS; };
    const auto wide = [&](const Product &p) { return !narrow(p); };
    launch_some<Narrow, false>(queue, products, rows, books, follows, narrow);
    launch_some<Narrow, true>(queue, products, rows, books, follows, narrow);
    launch_some<Wide, false>(queue, products, rows, books, follows, wide);
    launch_some<Wide, true>(queue, products, rows, books, follows, wide);
}

} // namespace rq::cuda
