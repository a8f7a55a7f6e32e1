/* Decode's products that are not streamed: a gate and `up` of unlike types, and those that a small
 * card has no room to stream. Dense ones of over eight rows go on to wide_matvec.cu.
 *
 * Weights go from global memory straight into the registers of the warp that multiplies them, a few
 * steps ahead of their use. The rows are the tensor cores' eight columns, so eight cost what one
 * does.
 *
 * A block takes one *task* at a time: a few tiles against one bundle. `split` warps share a tile,
 * each taking a run of its panels, and add their sums through shared memory.
 */
#include <algorithm>

#include "backend/cuda/products/wide_matvec.cuh"
#include "backend/cuda/weights/codec/codecs.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int RESIDENT_BLOCKS = 3; /* of an SM */
constexpr int ROWS = MMA_COLS;
constexpr int TILE_PAIRS = TILE_ROWS / 2;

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

struct Shared {
    /* [warp][row of the bundle][pair of weight rows], padded to spread the rows over the banks */
    float2 sums[WARPS][ROWS][TILE_PAIRS + 2];
    int output_rows[ROWS];
    float factors[ROWS];
};

struct Task {
    const Launch &launch;
    const Job &job;
    Shared &shared;
    Bundle bundle;
    /* A task's tiles are numbered from here. In a gated product, number 2i is the gate's tile i and
     * 2i + 1 that of `up`. */
    int first_slot;

    RQ_DEVICE int slots() const { return WARPS / job.split; }
    RQ_DEVICE int slot() const { return first_slot + warp_id() / job.split; }
    RQ_DEVICE int tile(int slot) const { return job.product.gated() ? slot / 2 : slot; }

    /* The lane's first chunk of the bundle's row g, or of its last. */
    RQ_DEVICE const uint4 *find_input() const
    {
        const Product &p = job.product;
        const int g = lane_id() / QUAD, t = lane_id() % QUAD;
        const Operand input = p.input.from_col(p.input_col(tile(slot()) * TILE_ROWS));
        const int row = p.output_row(bundle, min(g, bundle.count - 1));
        if (warp_id() == 0 && t == 0) {
            shared.output_rows[g] = row;
            shared.factors[g] = p.factor(row);
        }
        return input.row<uint4>(p.input_row(row)) + t;
    }

    /* `await_inputs` is called once the weights are on their way. */
    template <class C, class Await>
    RQ_DEVICE void multiply(float (&sums)[4], Await await_inputs) const
    {
        static_assert(PANEL_STEPS % C::AHEAD == 0);
        constexpr int PANEL_GROUPS = PANEL_STEPS * LANE_GROUPS;
        const Product &p = job.product;
        const int panels = p.weights.cols / PANEL_COLS, part = warp_id() % job.split;
        const int first = panels * part / job.split, last = panels * (part + 1) / job.split;

        TileReader<C> reader;
        typename C::Raw raw[C::AHEAD] = {};
        /* `offset` counts steps from `panel`, and is a constant once the loops are unrolled. */
        const auto load = [&](int panel, int offset) {
            if (panel + offset / PANEL_STEPS < last)
                raw[offset % C::AHEAD] =
                    reader.load(panel + offset / PANEL_STEPS, offset % PANEL_STEPS);
        };
        reader.open(p.gated() && slot() % 2 ? p.up : p.weights, bundle.origin, tile(slot()),
                    launch.books);
#pragma unroll
        for (int offset = 0; offset < C::AHEAD; offset++)
            load(first, offset);
        if constexpr (std::is_same_v<C, AnyBlockCodec>) /* its loads wait for one another */
            reader.prefetch(first, last);

        await_inputs();
        const uint4 *input = find_input();
        uint4 x = input[first * PANEL_GROUPS * QUAD];
#pragma unroll 1
        for (int panel = first; panel < last; panel++) {
#pragma unroll
            for (int offset = 0; offset < PANEL_GROUPS; offset++) {
                const int step = offset / LANE_GROUPS, group = offset % LANE_GROUPS;
                const Group weights = C::expand(raw[step % C::AHEAD], group, 0);
                mma(sums, weights.fragments[0], x.x, x.y);
                mma(sums, weights.fragments[1], x.z, x.w);
                if (offset + 1 < PANEL_GROUPS || panel + 1 < last)
                    x = input[(panel * PANEL_GROUPS + offset + 1) * QUAD];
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
            const float2 v = shared.sums[local * job.split + part][member][pair];
            sum = {sum.x + v.x, sum.y + v.y};
        }
        return sum;
    }

    RQ_DEVICE void write(const float (&sums)[4]) const
    {
        const Product &p = job.product;
#pragma unroll
        for (int odd = 0; odd < 2; odd++)
            shared.sums[warp_id()][lane_id() % QUAD * 2 + odd][lane_id() / QUAD] = {sums[odd],
                                                                                    sums[2 + odd]};
        __syncthreads(); /* every warp's sums are there */

        const int matrices = p.gated() ? 2 : 1, pair = threadIdx.x % TILE_PAIRS;
        const int lines = slots() / matrices * ROWS;
#pragma unroll 2
        for (unsigned line = threadIdx.x / TILE_PAIRS; line < lines; line += THREADS / TILE_PAIRS) {
            const int member = line % ROWS, local = line / ROWS * matrices;
            const int out_pair = tile(first_slot + local) * TILE_PAIRS + pair;
            float2 v = total(local, member, pair);
            v = p.gated() ? p.swiglu()(v, total(local + 1, member, pair))
                          : scaled(v, shared.factors[member]);
            if (member < bundle.count && 2 * out_pair < p.weights.rows)
                p.output.store(shared.output_rows[member], out_pair, v);
        }
    }
};

template <bool BLOCKS>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    matvec_kernel(Turn turn, const __grid_constant__ Launch launch)
{
    __shared__ Shared shared;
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

    const int bundles = p.routed() ? *p.routing.bundle_count : 1;
    for (int index = blockIdx.x - job.first_block; index < bundles * job.tasks;
         index += job.blocks) {
        Task task = {launch, job, shared, p.bundle(index / job.tasks, launch.rows, ROWS)};
        task.first_slot = index % job.tasks * task.slots();
        float sums[4] = {};
        const auto multiply = [&](auto codec) {
            if constexpr (!decltype(codec)::INTEGERS)
                task.multiply<decltype(codec)>(sums, await_inputs);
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

/* Launches, as one kernel, those of the products that it has the codecs for. */
template <bool BLOCKS>
void launch_some(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
                 bool follows)
{
    Launch launch = {0, rows, books, follows};
    int blocks = 0;
    for (const Product &p : products) {
        if ((p.weights.codec == Codec::BLOCKS) != BLOCKS)
            continue;
        Job &job = launch.jobs[launch.count];
        job = {p, p.split()};
        job.tasks = RQ_CEIL_DIV(p.weights.tiles() * (p.gated() ? 2 : 1), WARPS / job.split);
        job.first_block = blocks;
        job.blocks = job.tasks;
        if (p.routed()) /* most of the possible bundles do not exist, so the blocks loop */
            job.blocks = std::min(job.tasks * p.max_bundles(rows, DECODE_BUNDLE),
                                  RESIDENT_BLOCKS * queue.card().processors);
        blocks += job.blocks;
        launch.last_blocks[launch.count++] = blocks;
    }
    if (!launch.count)
        return;
    std::fill(launch.last_blocks + launch.count, std::end(launch.last_blocks), blocks);
    queue.launch(matvec_kernel<BLOCKS>, {blocks, THREADS}, launch);
}

} // namespace

void matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
            bool follows, void *scratch)
{
    Products narrow, wide;
    for (const Product &p : products)
        (p.routed() || rows <= ROWS ? narrow : wide).add(p);
    launch_some<false>(queue, narrow, rows, books, follows);
    launch_some<true>(queue, narrow, rows, books, follows);
    wide_matvec(queue, wide, rows, books, follows, scratch);
}

} // namespace rq::cuda
