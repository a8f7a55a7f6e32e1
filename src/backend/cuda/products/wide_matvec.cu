/* Dense products of 9 to 64 rows, in decode.
 *
 * So many rows outweigh a few tiles, and a block that took all their columns would spend its time
 * on reading the inputs. So a block takes one run's columns, as Product::split cuts them, of
 * sixteen tiles, and the inputs pass once through shared memory. Each warp has a *pair* of tiles: a
 * gate's and its `up`, or two neighbours. It streams their weights through a ring of its own.
 *
 * If a tile has several runs, their sums go to scratch memory, and a second kernel adds them up.
 */
#include "backend/cuda/products/wide_matvec.cuh"

#include <algorithm>

#include "backend/cuda/primitives/slab_ring.cuh"
#include "backend/cuda/products/decode/pair_dots.cuh"
#include "backend/cuda/products/decode/pair_ring.cuh"

namespace rq::cuda
{
namespace
{

using decode::PAIR, decode::PairRing, decode::TILE_PAIRS, decode::TilePair, decode::UNIT_BYTES,
    decode::UNIT_STEPS;

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int ADDING_THREADS = 128;

/* Longer rings would fetch so much ahead that they held up the small stage before them. */
constexpr size_t MOST_SHARED_BYTES = 147 << 10;

struct Job {
    Product product;
    int split, group_tiles, group_pairs;
    /* [pair][run][row][pair of weight rows], of the first tile and then of the second */
    float4 *sums;

    __host__ __device__ int groups() const { return product.weights.tiles() / group_tiles; }
    __host__ __device__ int group_blocks() const { return RQ_CEIL_DIV(group_pairs, WARPS); }
};

struct Launch {
    int count, rows;
    const rq_codebooks *books;
    bool follows;           /* another product of the same stage, which has waited for the inputs */
    int ring_bytes;         /* of each warp */
    int ends[MAX_PRODUCTS]; /* one past each job's blocks */
    Job jobs[MAX_PRODUCTS];

    void add(const Job &job, int blocks)
    {
        std::fill(ends + count, std::end(ends), ends[count] + blocks);
        jobs[count++] = job;
    }

    int blocks() const { return ends[MAX_PRODUCTS - 1]; }

    /* This block's job, and its number among that job's blocks. */
    RQ_DEVICE const Job &find_job(int *block) const
    {
        int which = 0;
#pragma unroll
        for (int i = 0; i + 1 < MAX_PRODUCTS; i++)
            which += blockIdx.x >= ends[i];
        *block = blockIdx.x - (which ? ends[which - 1] : 0);
        return jobs[which];
    }
};

struct Pair {
    const Job &job;
    int group, number; /* within the group */

    RQ_DEVICE int local_tile(int i) const
    {
        return job.product.gated() ? number : PAIR * number + i;
    }
    RQ_DEVICE int tile(int i) const { return group * job.group_tiles + local_tile(i); }

    RQ_DEVICE float4 *sums(int run, int rows) const
    {
        return job.sums +
               ((group * job.group_pairs + number) * job.split + run) * rows * TILE_PAIRS;
    }
};

/* Turns a pair's totals into results, for one pair of weight rows in each tile. */
struct Writer {
    Operand output;
    bool gated, exists[PAIR];
    int places[PAIR];
    Swiglu swiglu;

    RQ_DEVICE Writer(const Pair &pair, int tile_pair)
        : output(pair.job.product.output), gated(pair.job.product.gated()),
          swiglu(pair.job.product.swiglu())
    {
#pragma unroll
        for (int i = 0; i < PAIR; i++) {
            places[i] = pair.tile(i) * TILE_PAIRS + tile_pair;
            exists[i] = pair.local_tile(i) < pair.job.group_tiles &&
                        2 * places[i] < pair.job.product.weights.rows;
        }
    }

    RQ_DEVICE void write(int row, float4 totals) const
    {
        const float2 first = {totals.x, totals.y}, second = {totals.z, totals.w};
        if (exists[0])
            output.store(row, places[0],
                         gated ? swiglu(first, second) : scaled(first, swiglu.gate_scale));
        if (exists[1] && !gated)
            output.store(row, places[1], scaled(second, swiglu.gate_scale));
    }
};

RQ_DEVICE void copy_word_async(uint32_t to, const uint32_t *from)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/* A ring of steps, each two slabs with a line a row. The tensor cores want word w of a quad's four
 * chunks side by side, so the copies are of single words. */
template <int ROWS>
class Inputs
{
public:
    static constexpr int SLAB_BYTES = ROWS * SLAB_LINE;
    using Ring = SlabRing<2 * SLAB_BYTES>;

    /* `input` starts at the block's first row and column. */
    RQ_DEVICE Inputs(uint32_t memory, Operand input, int rows, int steps)
        : ring_{memory}, input_(input), rows_(rows), steps_(steps)
    {
    }

    /* The whole block calls these two. */
    RQ_DEVICE void start() const
    {
        ring_.start([&](int step) { fetch(step); });
    }

    RQ_DEVICE void advance(int step) const
    {
        ring_.await();
        ring_.refill(step, [&](int later) { fetch(later); });
    }

    RQ_DEVICE uint32_t slab(int step, int which) const
    {
        return ring_.stage(step) + which * SLAB_BYTES;
    }
    RQ_DEVICE int steps() const { return steps_; }

private:
    /* A warp copies a line at a time. */
    RQ_DEVICE void fetch(int step) const
    {
        static_assert(WARPS == 8, "a warp's lines all have their chunks in the same order");
        const int row = uniform_warp_id(), chunk = lane_id() / 4, word = lane_id() % 4;
        const uint32_t to =
            slab(step, 0) + slab_offset(row, chunk / QUAD * 4 + word) + chunk % QUAD * 4;
        const uint32_t *from = input_.row<uint32_t>(row) + step * (STEP_COLS / 2) + lane_id();
#pragma unroll
        for (int more = 0; more < ROWS; more += WARPS, from += WARPS / 2 * input_.stride)
            if (step < steps_ && row + more < rows_) {
                copy_word_async(to + more * SLAB_LINE, from);
                copy_word_async(to + more * SLAB_LINE + SLAB_BYTES, from + WARP);
            }
    }

    const Ring ring_;
    const Operand input_;
    const int rows_, steps_;
};

template <int ROWS>
using Sums = float[PAIR][ROWS / 2];

/* Each group is expanded while the one before it is multiplied. Hopper's products have at least 32
 * columns. */
template <class C, int ROWS>
RQ_DEVICE void multiply_step(Sums<ROWS> &sums, const typename C::Raw (&raw)[PAIR],
                             const Inputs<ROWS> &inputs, int step)
{
    constexpr bool IN_BACKGROUND =
        ASYNC_PRODUCTS && ROWS >= 32 && !std::is_same_v<C, AnyBlockCodec>;
#pragma unroll
    for (int group = 0; group < LANE_GROUPS; group++) {
        const Group w[] = {C::expand(raw[0], group, 0), C::expand(raw[1], group, 0)};
        const Fragment left[2][PAIR] = {{w[0].fragments[0], w[1].fragments[0]},
                                        {w[0].fragments[1], w[1].fragments[1]}};
        const uint32_t slab = inputs.slab(step, group / 2);
        const int depth = group % 2 * 2;
        if (group == 0)
            inputs.advance(step);
        if constexpr (IN_BACKGROUND) {
            begin_products();
            slab_product<ROWS>(sums, left[0], slab, depth);
            slab_product<ROWS>(sums, left[1], slab, depth + 1);
            commit_products();
            if (group + 1 < LANE_GROUPS)
                await_products<1>();
        } else {
            warp_slab_product<ROWS>(sums, left[0], slab, depth);
            warp_slab_product<ROWS>(sums, left[1], slab, depth + 1);
        }
    }
}

/* Multiplies the panels from `first` on. `await_inputs` is called once the weights are on their
 * way.
 */
template <class C, int ROWS, class Await>
RQ_DEVICE void multiply(Sums<ROWS> &sums, const Launch &launch, const Pair &pair, int first,
                        const Inputs<ROWS> &inputs, uint32_t rings, Await await_inputs)
{
    const Product &p = pair.job.product;
    const int skipped = first * C::PANEL_BYTES;
    TilePair run = {p.weights.tile(0, pair.tile(0)) + skipped,
                    (p.gated() ? p.up : p.weights).tile(0, pair.tile(1)) + skipped,
                    static_cast<uint32_t>(inputs.steps() / PANEL_STEPS * C::PANEL_BYTES)};
    const int slots = min(launch.ring_bytes / PairRing::slot_bytes(UNIT_BYTES<C>), WARP);
    PairRing ring(rings + uniform_warp_id() * launch.ring_bytes, slots, UNIT_BYTES<C>);
    const auto no_more = [] { return TilePair{}; };
    ring.open();
    ring.fill(0, 1, [&] { return run; });
    ring.fill(1, slots, no_more);
    await_inputs();
    pin_sums(sums);
#pragma unroll 1
    for (int step = 0; step < inputs.steps(); step += UNIT_STEPS<C>) {
        const uint32_t weights = ring.take();
#pragma unroll
        for (int half = 0; half < UNIT_STEPS<C>; half++)
            multiply_step<C, ROWS>(sums,
                                   {C::load(weights, half), C::load(weights + UNIT_BYTES<C>, half)},
                                   inputs, step + half);
        ring.release(no_more);
        await_products<0>();
    }
    pin_sums(sums);
}

/* The same for Codec::BLOCKS, whose panels may be too large for a ring. */
template <int ROWS, class Await>
RQ_DEVICE void multiply_blocks(Sums<ROWS> &sums, const Launch &launch, const Pair &pair, int first,
                               const Inputs<ROWS> &inputs, Await await_inputs)
{
    const Product &p = pair.job.product;
    TileReader<AnyBlockCodec> readers[PAIR];
#pragma unroll
    for (int i = 0; i < PAIR; i++) {
        readers[i].open(i && p.gated() ? p.up : p.weights, 0, pair.tile(i), launch.books);
        readers[i].prefetch(first, first + inputs.steps() / PANEL_STEPS);
    }
    await_inputs();
#pragma unroll 1
    for (int step = 0; step < inputs.steps(); step++) {
        const int panel = first + step / PANEL_STEPS, half = step % PANEL_STEPS;
        multiply_step<AnyBlockCodec, ROWS>(
            sums, {readers[0].load(panel, half), readers[1].load(panel, half)}, inputs, step);
    }
}

/* blockIdx.y counts ROWS rows. */
template <int ROWS, bool BLOCKS>
__global__ void __launch_bounds__(THREADS, 1)
    wide_kernel(Turn turn, const __grid_constant__ Launch launch)
{
    extern __shared__ __align__(CACHE_LINE) uint8_t memory[];
    int block;
    const Job &job = launch.find_job(&block);
    const Product &p = job.product;
    const int run = block % job.split, task = block / job.split, first_row = blockIdx.y * ROWS;
    const Pair pair = {job, task / job.group_blocks(),
                       task % job.group_blocks() * WARPS + uniform_warp_id()};
    const int panels = p.weights.cols / PANEL_COLS;
    const int first = panels * run / job.split, last = panels * (run + 1) / job.split;
    const Operand input =
        p.input.from_row(first_row).from_col(pair.group * p.weights.cols + first * PANEL_COLS);
    const uint32_t slabs = shared_address(align_slabs(memory));
    const Inputs<ROWS> inputs(slabs, input, launch.rows - first_row, (last - first) * PANEL_STEPS);

    if (launch.follows)
        turn.admit_next();
    Sums<ROWS> sums = {};
    const auto await_inputs = [&] {
        if (!launch.follows) {
            turn.await();
            turn.admit_next();
        }
        inputs.start();
    };
    if constexpr (BLOCKS)
        multiply_blocks<ROWS>(sums, launch, pair, first, inputs, await_inputs);
    else
        with_codec(p.weights.codec, [&](auto codec) {
            if constexpr (!decltype(codec)::INTEGERS)
                multiply<decltype(codec), ROWS>(sums, launch, pair, first, inputs,
                                                slabs + Inputs<ROWS>::Ring::bytes(ASYNC_PRODUCTS),
                                                await_inputs);
        });

    /* `put(row, totals)` for each of the lane's rows. */
    const auto for_each_row = [&](auto put) {
#pragma unroll
        for (int n = 0; n < 2 * ROWS / MMA_COLS; n++) {
            const int eight = n / 2, odd = n % 2,
                      row = first_row + eight * MMA_COLS + lane_id() % QUAD * 2 + odd;
            if (row < launch.rows && pair.number < job.group_pairs)
                put(row, float4{sums[0][4 * eight + odd], sums[0][4 * eight + 2 + odd],
                                sums[1][4 * eight + odd], sums[1][4 * eight + 2 + odd]});
        }
    };
    const int g = lane_id() / QUAD;
    if (job.split == 1) {
        /* The usual cases get code with no choices in it. */
        Writer writer(pair, g);
        const auto write_as = [&](bool gated, Format format) {
            writer.gated = gated, writer.output.format = format;
            for_each_row([&](int row, float4 v) { writer.write(row, v); });
        };
        if (!p.gated() && p.output.format == Format::F32)
            write_as(false, Format::F32);
        else if (!p.gated() && p.output.format == Format::F16_CHUNKS)
            write_as(false, Format::F16_CHUNKS);
        else
            write_as(p.gated(), p.output.format);
    } else {
        float4 *to = pair.sums(run, launch.rows) + g;
        for_each_row([&](int row, float4 v) { to[row * TILE_PAIRS] = v; });
    }
    if (launch.follows && blockIdx.x == 0)
        turn.await();
}

/* A thread for each pair of weight rows, in each row, of each pair of tiles. */
__global__ void __launch_bounds__(ADDING_THREADS)
    add_runs_kernel(Turn turn, const __grid_constant__ Launch launch)
{
    turn.admit_next();
    int block;
    const Job &job = launch.find_job(&block);
    const unsigned item = block * ADDING_THREADS + threadIdx.x, each = launch.rows * TILE_PAIRS;
    const int number = item / each, place = item % each;
    const Pair pair = {job, number / job.group_pairs, number % job.group_pairs};
    const float4 *from = pair.sums(0, launch.rows) + place;
    const bool exists = pair.group < job.groups();
    const Writer writer(pair, place % TILE_PAIRS);
    turn.await();
    if (!exists)
        return;

    float4 runs[MAX_SPLIT], total = {};
#pragma unroll
    for (int run = 0; run < MAX_SPLIT; run++)
        runs[run] = run < job.split ? __ldcg(from + run * each) : float4{};
#pragma unroll
    for (const float4 &v : runs)
        total = {total.x + v.x, total.y + v.y, total.z + v.z, total.w + v.w};
    writer.write(place / TILE_PAIRS, total);
}

/* The rings grow to hold a whole run, as far as there is room. */
int ring_bytes(const Launch &launch, int room)
{
    int least = 0, most = 0;
    for (const Job *job = launch.jobs; job < launch.jobs + launch.count; job++)
        with_codec(job->product.weights.codec, [&](auto codec) {
            using C = decltype(codec);
            const int panels = RQ_CEIL_DIV(job->product.weights.cols / PANEL_COLS, job->split);
            const int slot_bytes = PairRing::slot_bytes(UNIT_BYTES<C>);
            least = std::max(least, slot_bytes);
            most = std::max(most, slot_bytes * panels * PANEL_STEPS / UNIT_STEPS<C>);
        });
    return std::clamp(room / WARPS / SECTOR * SECTOR, least, most);
}

template <int ROWS, bool BLOCKS>
void launch_wide(Queue &queue, Launch &launch)
{
    if (!launch.count)
        return;
    const Card &card = queue.card();
    const int input_bytes = SLAB_ALIGNMENT + Inputs<ROWS>::Ring::bytes(card.hopper);
    static_assert(SLAB_ALIGNMENT + Inputs<ROWS>::Ring::bytes(false) +
                      WARPS * PairRing::slot_bytes(UNIT_BYTES<HalvesCodec>) <=
                  LEAST_SHARED_BYTES);
    launch.ring_bytes = ring_bytes(
        launch, static_cast<int>(std::min(card.shared_bytes, MOST_SHARED_BYTES)) - input_bytes);
    queue.launch(wide_kernel<ROWS, BLOCKS>,
                 {dim3(launch.blocks(), RQ_CEIL_DIV(launch.rows, ROWS)), THREADS,
                  static_cast<size_t>(input_bytes + WARPS * launch.ring_bytes)},
                 launch);
}

} // namespace

/* As many products as have room for their sums go together. */
void wide_matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books,
                 bool follows, void *scratch)
{
    for (const Product *p = products.begin(); p < products.end(); follows = false) {
        Launch tuned = {0, rows, books, follows}, blocks = tuned, adding = tuned;
        for (size_t used = 0; p < products.end(); p++) {
            Job job = {*p, p->split(),
                       p->group_rows ? p->group_rows / TILE_ROWS : p->weights.tiles()};
            job.group_pairs = p->gated() ? job.group_tiles : RQ_CEIL_DIV(job.group_tiles, PAIR);
            job.sums = static_cast<float4 *>(scratch) + used;
            if (job.split > 1) {
                const int items = job.groups() * job.group_pairs * rows * TILE_PAIRS;
                used += items * job.split;
                if (adding.count && used * sizeof(float4) > MATVEC_SCRATCH_BYTES)
                    break;
                adding.add(job, RQ_CEIL_DIV(items, ADDING_THREADS));
            }
            (p->weights.codec == Codec::BLOCKS ? blocks : tuned)
                .add(job, job.groups() * job.group_blocks() * job.split);
        }
        if (rows <= 16)
            launch_wide<16, false>(queue, tuned);
        else if (rows <= 32)
            launch_wide<32, false>(queue, tuned);
        else
            launch_wide<64, false>(queue, tuned);
        launch_wide<32, true>(queue, blocks);
        if (adding.count)
            queue.launch(add_runs_kernel, {adding.blocks(), ADDING_THREADS}, adding);
    }
}

} // namespace rq::cuda
