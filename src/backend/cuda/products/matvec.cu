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

/* How many tiles a warp takes, against how many rows; and how many of a step's groups ahead of
 * their use it loads the inputs. */
struct Narrow {
    static constexpr int TILES = 1, ROWS = MMA_COLS, BLOCKS = 3, GROUPS_AHEAD = 1;
};
template <int COUNT>
struct Wide {
    static constexpr int TILES = 2, ROWS = COUNT, BLOCKS = 1, GROUPS_AHEAD = COUNT > 32 ? 2 : 4;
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
        /* [warp][tile][row of the bundle][pair of weight rows], padded to spread the rows over the
         * banks */
        float2 sums[WARPS][S::TILES][S::ROWS][TILE_ROWS / 2 + 2];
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

    /* Sets inputs[i] to the lane's first chunk of the bundle's row 8i + g, or of its last. */
    RQ_DEVICE void find_inputs(const uint4 *(&inputs)[ROW_TILES]) const
    {
        const Product &p = job.product;
        const int g = lane_id() / QUAD, t = lane_id() % QUAD;
        const Operand input = p.input.from_col(p.input_col(tile(slot(0)) * TILE_ROWS));
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++) {
            const int member = i * MMA_COLS + g;
            const int row = p.output_row(bundle, min(member, bundle.count - 1));
            inputs[i] = input.row<uint4>(p.input_row(row)) + t;
            if (warp_id() == 0 && t == 0) {
                shared.output_rows[member] = row;
                shared.factors[member] = p.factor(row);
            }
        }
    }

    template <class C>
    static RQ_DEVICE void multiply_group(Sums &sums, const typename C::Raw (&raw)[S::TILES],
                                         const uint4 (&x)[ROW_TILES], int group)
    {
#pragma unroll
        for (int i = 0; i < S::TILES; i++) {
            const Group weights = C::expand(raw[i], group, 0);
#pragma unroll
            for (int r = 0; r < ROW_TILES; r++)
                mma(sums[i][r], weights.fragments[0], x[r].x, x[r].y);
#pragma unroll
            for (int r = 0; r < ROW_TILES; r++)
                mma(sums[i][r], weights.fragments[1], x[r].z, x[r].w);
        }
    }

    /* `await_inputs` is called once the weights are on their way. */
    template <class C, class Await>
    RQ_DEVICE void multiply(Sums &sums, Await await_inputs) const
    {
        static_assert(PANEL_STEPS % C::AHEAD == 0);
        constexpr bool ANY_BLOCKS = std::is_same_v<C, AnyBlockCodec>;
        constexpr int PANEL_GROUPS = PANEL_STEPS * LANE_GROUPS;
        constexpr int GROUPS_AHEAD = ANY_BLOCKS ? 1 : S::GROUPS_AHEAD;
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
        if constexpr (ANY_BLOCKS) /* its loads are small, and wait for one another */
#pragma unroll
            for (int i = 0; i < S::TILES; i++)
                readers[i].prefetch(first, last);

        await_inputs();
        const uint4 *inputs[ROW_TILES];
        find_inputs(inputs);
        uint4 x[GROUPS_AHEAD][ROW_TILES] = {};
        const auto load_inputs = [&](int panel, int offset) {
            if (offset < PANEL_GROUPS || panel + 1 < last)
#pragma unroll
                for (int r = 0; r < ROW_TILES; r++)
                    x[offset % GROUPS_AHEAD][r] = inputs[r][(panel * PANEL_GROUPS + offset) * QUAD];
        };
#pragma unroll
        for (int offset = 0; offset < GROUPS_AHEAD; offset++)
            load_inputs(first, offset);
#pragma unroll 1
        for (int panel = first; panel < last; panel++) {
#pragma unroll
            for (int offset = 0; offset < PANEL_GROUPS; offset++) {
                const int step = offset / LANE_GROUPS, group = offset % LANE_GROUPS;
                multiply_group<C>(sums, raw[step % C::AHEAD], x[offset % GROUPS_AHEAD], group);
                load_inputs(panel, offset + GROUPS_AHEAD);
                if (group == LANE_GROUPS - 1)
                    load(panel, step + C::AHEAD);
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
        const int lines = slots() / matrices * S::ROWS;
#pragma unroll 2
        for (unsigned line = threadIdx.x / PAIRS; line < lines; line += THREADS / PAIRS) {
            const int member = line % S::ROWS, local = line / S::ROWS * matrices;
            const int out_pair = tile(first_slot + local) * PAIRS + pair;
            float2 v = total(local, member, pair);
            v = p.gated() ? p.swiglu()(v, total(local + 1, member, pair))
                          : scaled(v, shared.factors[member]);
            if (member < bundle.count && 2 * out_pair < p.weights.rows)
                p.output.store(shared.output_rows[member], out_pair, v);
        }
    }
};

template <class S, bool BLOCKS>
__global__ void __launch_bounds__(THREADS, S::BLOCKS)
    matvec_kernel(Turn turn, const __grid_constant__ Launch launch)
{
    extern __shared__ __align__(16) uint8_t memory[];
    auto &shared = *reinterpret_cast<typename Task<S>::Shared *>(memory);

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
    queue.launch(matvec_kernel<S, BLOCKS>, {blocks, THREADS, sizeof(typename Task<S>::Shared)},
                 launch);
}

} // namespace

void matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
            bool follows)
{
    const auto narrow = [&](const Product &p) { return p.routed() || rows <= Narrow::ROWS; };
    const auto wide = [&](const Product &p) { return !narrow(p); };
    launch_some<Narrow, false>(queue, products, rows, books, follows, narrow);
    launch_some<Narrow, true>(queue, products, rows, books, follows, narrow);
    if (rows <= 16)
        launch_some<Wide<16>, false>(queue, products, rows, books, follows, wide);
    else if (rows <= 32)
        launch_some<Wide<32>, false>(queue, products, rows, books, follows, wide);
    else
        launch_some<Wide<64>, false>(queue, products, rows, books, follows, wide);
    launch_some<Wide<32>, true>(queue, products, rows, books, follows, wide);
}

} // namespace rq::cuda
