/* Products for many rows, at the speed of the tensor cores.
 *
 * A block multiplies 256 weight rows by a bundle of up to 128 rows of the batch. The weights are
 * the left operand: each warp reads its own two tiles from global memory and expands them in
 * registers, so no expanded weight is ever stored. The bundle's rows are gathered into a ring of
 * slabs in shared memory, a step of 128 columns at a time.
 *
 * With a few picks for each expert, the time goes into expanding the weights. Bundles are then
 * short, which leaves an SM the registers for two blocks.
 */
#include <algorithm>

#include "backend/cuda/primitives/slab_ring.cuh"
#include "backend/cuda/products/products.cuh"
#include "backend/cuda/weights/codec/codecs.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int WARP_TILES = 2;
constexpr int STEP_CHUNKS = STEP_COLS / GROUP_COLS;

/* A stage is one step: two slabs, each with a line for every row of the bundle. */
template <int BUNDLE>
using Ring = SlabRing<STEP_COLS / SLAB_VALUES * BUNDLE * SLAB_LINE>;

/* Afterwards the same memory holds the results, as [row of the bundle][pairs]. The padding puts the
 * rows that a warp writes together into different banks. */
constexpr int RESULT_PITCH = WARPS * WARP_TILES * TILE_ROWS / 2 + 4;

constexpr int PREFETCH_PANELS = 3;

/* Blocks that run together cover this many blocks' weights, so that those stay in L2 while the
 * bundles go by. */
constexpr int BAND_BLOCKS = 16;

template <int BUNDLE>
using Sums = float[WARP_TILES][BUNDLE / 2];

struct Members {
    uint32_t input_chunks[MATMUL_BUNDLE]; /* where each input row starts, in units of 16 bytes */
    int output_rows[MATMUL_BUNDLE];
    float factors[MATMUL_BUNDLE];
};

template <class C, int BUNDLE, int ROWS>
RQ_DEVICE void multiply_step(Sums<BUNDLE> &sums, const typename C::Raw (&raw)[WARP_TILES],
                             uint32_t stage, uint32_t table)
{
    /* Each group is expanded while the one before it runs. But F16 weights are their own operands:
     * they go in one run, which must end before their registers are loaded again. */
    constexpr int RUN = std::is_base_of_v<HalvesCodec, C> ? LANE_GROUPS : 1;
#pragma unroll
    for (int first = 0; first < LANE_GROUPS; first += RUN) {
        Group groups[RUN][WARP_TILES];
#pragma unroll
        for (int i = 0; i < RUN * WARP_TILES; i++)
            groups[i / 2][i % 2] = C::expand(raw[i % 2], first + i / 2, table);
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * RUN; i++) {
            const int depth = 2 * first + i;
            const Group(&pair)[WARP_TILES] = groups[i / 2];
            slab_product<ROWS>(sums, {pair[0].fragments[i % 2], pair[1].fragments[i % 2]},
                               stage + depth / 4 * BUNDLE * SLAB_LINE, depth % 4);
        }
        commit_products();
        await_products<RUN == 1 ? 1 : 0>();
    }
}

template <class C, int BUNDLE, int ROWS>
RQ_DEVICE void multiply(Sums<BUNDLE> &sums, const TileReader<C> (&readers)[WARP_TILES], int panels,
                        const uint4 *input, const Members &members, Ring<BUNDLE> ring,
                        uint32_t table)
{
    const auto gather = [&](int step) {
        const int chunk = threadIdx.x % STEP_CHUNKS, line = threadIdx.x / STEP_CHUNKS;
        const uint32_t to = ring.stage(step) + chunk / SLAB_CHUNKS * BUNDLE * SLAB_LINE +
                            slab_offset(line, chunk % SLAB_CHUNKS);
        if (step < panels * PANEL_STEPS)
#pragma unroll
            for (int i = 0; i < ROWS; i += THREADS / STEP_CHUNKS)
                copy_async(to + i * SLAB_LINE,
                           input + (members.input_chunks[line + i] + step * STEP_CHUNKS + chunk));
    };
    constexpr int HELD = RQ_MIN(C::AHEAD, PANEL_STEPS);
    typename C::Raw raw[HELD][WARP_TILES];
    const auto load = [&](int panel, int half) {
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++)
            raw[half % HELD][i] = readers[i].load(min(panel, panels - 1), half);
    };
    const auto prefetch = [&](int first, int last) {
#pragma unroll
        for (int i = 0; i < WARP_TILES; i++)
            readers[i].prefetch(first, min(last, panels));
    };

    ring.start(gather);
    if constexpr (HELD > 1)
        load(0, 0);
    prefetch(0, PREFETCH_PANELS);
    pin_sums(sums);
#pragma unroll 1
    for (int panel = 0; panel < panels; panel++) {
        prefetch(panel + PREFETCH_PANELS, panel + PREFETCH_PANELS + 1);
#pragma unroll
        for (int half = 0; half < PANEL_STEPS; half++) {
            const int step = panel * PANEL_STEPS + half;
            if constexpr (HELD > 1)
                load(panel + half, 1 - half);
            else
                load(panel, half);
            ring.advance(step, gather);
            multiply_step<C, BUNDLE, ROWS>(sums, raw[half % HELD], ring.stage(step), table);
        }
    }
    await_products<0>();
    pin_sums(sums);
}

/* Calls emit(member, pair, values) for the warp's results; `pair` counts from the block's first. */
template <int BUNDLE, class Emit>
RQ_DEVICE void for_each_result(const Sums<BUNDLE> &sums, const Product &p, const Members &members,
                               int count, Emit emit)
{
    const int pair = warp_id() * TILE_ROWS / 2 + lane_id() / QUAD;
    const Swiglu swiglu = p.swiglu();
#pragma unroll
    for (int i = 0; i < BUNDLE / QUAD; i++) {
        const int member = i / 2 * MMA_COLS + lane_id() % QUAD * 2 + i % 2, at = i / 2 * 4 + i % 2;
        if (member >= count)
            continue;
        const float2 a = {sums[0][at], sums[0][at + 2]}, b = {sums[1][at], sums[1][at + 2]};
        if (p.gated()) {
            emit(member, pair, swiglu(a, b));
        } else {
            const float factor = members.factors[member];
            emit(member, pair, scaled(a, factor));
            emit(member, pair + WARPS * TILE_ROWS / 2, scaled(b, factor));
        }
    }
}

/* Writes `cols` output columns from `first_col` on. */
template <int BUNDLE>
RQ_DEVICE void write(const Sums<BUNDLE> &sums, const Product &p, const Members &members, int count,
                     int first_col, int cols, uint32_t *results)
{
    const Operand output = p.output.from_col(first_col);
    if (output.format == Format::F32) {
        for_each_result<BUNDLE>(sums, p, members, count, [&](int member, int pair, float2 v) {
            if (2 * pair < cols)
                output.row<float2>(members.output_rows[member])[pair] = v;
        });
        return;
    }
    __syncthreads(); /* no warp still reads the slabs */
    for_each_result<BUNDLE>(sums, p, members, count, [&](int member, int pair, float2 v) {
        results[member * RESULT_PITCH + pair] = output.narrowed(v);
    });
    __syncthreads(); /* the results are whole, and go out a row at a time */
    const int chunk = lane_id();
    const bool permuted = output.format == Format::F16_PAIRS;
    const int from =
        permuted ? chunk / STEP_CHUNKS * STEP_COLS / 2 + chunk % STEP_CHUNKS : 4 * chunk;
    const int stride = permuted ? LANE_PAIRS : 1;
    if (chunk * GROUP_COLS < cols)
#pragma unroll 4
        for (int member = warp_id(); member < count; member += WARPS) {
            const uint32_t *r = results + member * RESULT_PITCH + from;
            output.row<uint4>(members.output_rows[member])[chunk] = {r[0], r[stride], r[2 * stride],
                                                                     r[3 * stride]};
        }
}

template <class C, int BUNDLE>
constexpr int BLOCKS_EACH = BUNDLE == SHORT_BUNDLE && !std::is_same_v<C, AnyBlockCodec> ? 2 : 1;

/* A block gives `block_rows` output columns: 256, or 128 if the product is gated or so grouped. */
template <class C, int BUNDLE>
__global__ void __launch_bounds__(THREADS, BLOCKS_EACH<C, BUNDLE>)
    matmul_kernel(Turn turn, const __grid_constant__ Product p, int rows, int block_rows,
                  const rq_codebooks *books)
{
    extern __shared__ uint8_t dynamic[];
    __shared__ Members members;
    turn.await();

    const int first_row = (blockIdx.z * BAND_BLOCKS + blockIdx.x) * block_rows;
    const Bundle bundle = p.bundle(blockIdx.y, rows, BUNDLE);
    if (first_row >= p.weights.rows || (p.routed() && blockIdx.y >= *p.routing.bundle_count))
        return;

    uint8_t *memory = Ring<BUNDLE>::align(dynamic);
    uint4 *table = reinterpret_cast<uint4 *>(memory + Ring<BUNDLE>::bytes(ASYNC_PRODUCTS));
    if (threadIdx.x < BUNDLE) { /* a short bundle repeats its last row */
        const int row = p.output_row(bundle, min(threadIdx.x, bundle.count - 1));
        members.input_chunks[threadIdx.x] = p.input_row(row) * (p.input.stride / GROUP_COLS);
        members.output_rows[threadIdx.x] = row;
        members.factors[threadIdx.x] = p.factor(row);
    }
    C::template fill_table<THREADS>(table, books);
    __syncthreads(); /* both are whole */

    const int tile = first_row / TILE_ROWS + warp_id();
    TileReader<C> readers[WARP_TILES];
    readers[0].open(p.weights, bundle.origin, tile, books);
    readers[1].open(p.gated() ? p.up : p.weights, bundle.origin, p.gated() ? tile : tile + WARPS,
                    books);

    Sums<BUNDLE> sums = {};
    const auto run = [&](auto rounded_count) {
        multiply<C, BUNDLE, rounded_count.value>(
            sums, readers, p.weights.cols / PANEL_COLS,
            p.input.from_col(p.input_col(first_row)).row<uint4>(0), members,
            Ring<BUNDLE>{shared_address(memory)}, C::lane_table(table));
    };
    /* Short bundles are the rule only for routed experts, whose types are narrow. */
    constexpr bool NARROW = C::PANEL_BYTES < TILE_ROWS * PANEL_COLS;
    if constexpr (BUNDLE == SHORT_BUNDLE)
        run(std::integral_constant<int, SHORT_BUNDLE>{});
    else if (bundle.count > (NARROW ? 96 : 64))
        run(std::integral_constant<int, 128>{});
    else if (NARROW && bundle.count > 64)
        run(std::integral_constant<int, 96>{});
    else if (bundle.count > 32 || !NARROW)
        run(std::integral_constant<int, 64>{});
    else
        run(std::integral_constant<int, 32>{});
    write<BUNDLE>(sums, p, members, bundle.count, first_row,
                  min(block_rows, p.weights.rows - first_row),
                  reinterpret_cast<uint32_t *>(memory));
}

template <int BUNDLE>
void launch_bundles(Queue &queue, const Product &p, int rows, const rq_codebooks *books)
{
    constexpr int FULL_ROWS = WARPS * WARP_TILES * TILE_ROWS;
    const int block_rows = p.gated() || p.group_rows % FULL_ROWS ? FULL_ROWS / 2 : FULL_ROWS;
    const int blocks = RQ_CEIL_DIV(p.weights.rows, block_rows);
    const size_t result_bytes = BUNDLE * RESULT_PITCH * sizeof(uint32_t);
    const auto launch = [&](auto codec) {
        using C = decltype(codec);
        const size_t bytes = Ring<BUNDLE>::bytes(queue.card().hopper) + C::TABLE_BYTES;
        const Grid grid = {dim3(std::min(blocks, BAND_BLOCKS), p.max_bundles(rows, BUNDLE),
                                RQ_CEIL_DIV(blocks, BAND_BLOCKS)),
                           THREADS, SLAB_ALIGNMENT + std::max(bytes, result_bytes)};
        queue.launch(matmul_kernel<C, BUNDLE>, grid, p, rows, block_rows, books);
    };
    if (p.weights.codec == Codec::BLOCKS)
        launch(AnyBlockCodec{});
    else
        with_codec(p.weights.codec, launch);
}

} // namespace

void matmul(Queue &queue, const Product &p, int rows, const rq_codebooks *books)
{
    if (p.routed() && matmul_bundle(rows * p.picks_per_row, p.experts) == SHORT_BUNDLE)
        launch_bundles<SHORT_BUNDLE>(queue, p, rows, books);
    else
        launch_bundles<MATMUL_BUNDLE>(queue, p, rows, books);
}

} // namespace rq::cuda
