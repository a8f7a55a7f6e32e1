#include "backend/cuda/products/decode/many_rows.cuh"

#include "backend/cuda/products/decode/pair_dots.cuh"
#include "backend/cuda/products/decode/pair_ring.cuh"

namespace rq::cuda::decode
{
namespace
{

static_assert(DECODE_BUNDLE == QUAD, "each lane of a quad ends with one row's sums");

/* What a block knows of a segment that it holds. */
struct Segment {
    size_t origin;
    int first_tile, count;
    const uint4 *inputs[DECODE_BUNDLE];
    int output_rows[DECODE_BUNDLE];
    float factors[DECODE_BUNDLE];
};

/* What a warp takes at a time: some of a pair's runs, as Product::split cuts them. */
struct Piece {
    int pair, first_run, end_run;
};

/* The pairs of as many segments as a block holds at once. They are numbered from the start of the
 * first of those segments. */
struct Round {
    const ManyRowsLaunch &launch;
    Segment *segments;
    uint8_t *memory;
    int first_segment, count;
    int first_pair, end;

    /* A thread for each row of each segment. A block-wide barrier must follow. */
    RQ_DEVICE void describe_segments() const
    {
        const Product &p = launch.product;
        const int held = threadIdx.x / DECODE_BUNDLE, i = threadIdx.x % DECODE_BUNDLE;
        if (held >= count)
            return;
        const int number = first_segment + held, group = number % launch.groups;
        const int slice = number / launch.groups,
                  skipped = slice % launch.slices * launch.segment_rows;
        const Bundle bundle = p.bundle(slice / launch.slices, launch.rows, DECODE_BUNDLE);
        const int row = p.output_row(bundle, min(skipped + i, bundle.count - 1));
        Segment &s = segments[held];
        if (i == 0) {
            s.origin = bundle.origin;
            s.first_tile = group * launch.segment_tiles;
            s.count = min(bundle.count - skipped, launch.segment_rows);
        }
        s.inputs[i] = p.input.from_col(group * p.weights.cols).row<uint4>(p.input_row(row));
        s.output_rows[i] = row;
    }

    RQ_DEVICE uint8_t *input(int held) const
    {
        return memory + launch.input_at + held * launch.segment_rows * launch.row_bytes;
    }

    /* The whole block brings in the inputs. A block-wide barrier must follow. */
    template <class C>
    RQ_DEVICE void stage_inputs() const
    {
        const Product &p = launch.product;
        const int chunks = p.weights.cols / GROUP_COLS, pieces = chunks / WARP;
        Segment &own = segments[threadIdx.x / DECODE_BUNDLE % ManyRowsLaunch::MAX_HELD];
        const bool has_factor = threadIdx.x < count * DECODE_BUNDLE;
        const float factor =
            has_factor ? p.factor(own.output_rows[threadIdx.x % DECODE_BUNDLE]) : 0;
#pragma unroll 1
        for (int piece = uniform_warp_id(); piece < count * pieces; piece += WARPS) {
            const int held = piece / pieces, chunk = piece % pieces * WARP + lane_id();
            const Segment &s = segments[held];
            const int rows = uniform(s.count);
            uint4 halves[DECODE_BUNDLE];
#pragma unroll
            for (int i = 0; i < DECODE_BUNDLE; i++)
                if (i < rows)
                    halves[i] = __ldcg(s.inputs[i] + chunk);
#pragma unroll
            for (int i = 0; i < DECODE_BUNDLE; i++) {
                uint8_t *to = input(held) + i * launch.row_bytes;
                if (i >= rows)
                    break;
                if constexpr (C::INTEGERS)
                    IntegerDots<C>::stage(to, chunk, halves[i]);
                else
                    store_at(to, chunk, halves[i]);
            }
        }
        if (has_factor)
            own.factors[threadIdx.x % DECODE_BUNDLE] = factor;
    }

    /* The pair's first tile, counted from its segment's first. */
    RQ_DEVICE int local_tile(int pair) const
    {
        return pair % launch.segment_pairs * (launch.product.gated() ? 1 : PAIR);
    }

    /* Pairs are taken whole, but for the last few. Those are shared out by runs, so that all the
     * warps end together. */
    RQ_DEVICE int first_shared() const
    {
        return max(first_pair, end - launch.shared_pairs);
    }

    RQ_DEVICE Piece piece(int number) const
    {
        const int runs = 1 << launch.split_bits, past = first_pair + number - first_shared();
        if (past < 0)
            return {first_pair + number, 0, runs};
        const int run = past & (runs - 1);
        return {first_shared() + (past >> launch.split_bits), run, run + 1};
    }

    RQ_DEVICE int first_panel(int run) const
    {
        return launch.product.weights.cols / PANEL_COLS * run >> launch.split_bits;
    }

    /* Where the lane leaves a run's sums, if the pair is shared. */
    RQ_DEVICE float4 &run_sums(int pair, int run) const
    {
        const int index = ((pair - first_shared()) << launch.split_bits) + run;
        return reinterpret_cast<float4 *>(memory + launch.sums_at)[index * WARP + lane_id()];
    }

    /* A last tile with no neighbour is taken twice. */
    RQ_DEVICE TilePair tiles(Piece piece) const
    {
        const int pair = piece.pair;
        if (pair >= end)
            return {};
        const uint32_t skipped = first_panel(piece.first_run) * launch.panel_bytes;
        const Product &p = launch.product;
        const Segment &s = segments[pair / launch.segment_pairs];
        const int local = local_tile(pair);
        const size_t at = uniform(
            s.origin + static_cast<size_t>(s.first_tile + local) * p.weights.pitch + skipped);
        const size_t neighbour = local + 1 < launch.segment_tiles ? p.weights.pitch : 0;
        return {reinterpret_cast<const uint8_t *>(at + p.weights.at),
                reinterpret_cast<const uint8_t *>(at +
                                                  (p.gated() ? p.up.at : p.weights.at + neighbour)),
                first_panel(piece.end_run) * launch.panel_bytes - skipped};
    }

    RQ_DEVICE void write(int pair, const float2 (&totals)[PAIR]) const
    {
        const Product &p = launch.product;
        const Segment &s = segments[pair / launch.segment_pairs];
        const int local = local_tile(pair), t = lane_id() % QUAD;
#pragma unroll
        for (int i = 0; i < PAIR; i++) {
            const int place = (s.first_tile + local + i) * TILE_PAIRS + lane_id() / QUAD;
            const bool exists = i == 0 || (!p.gated() && local + i < launch.segment_tiles);
            if (exists && t < s.count && 2 * place < p.weights.rows)
                p.output.store(s.output_rows[t], place,
                               p.gated() ? p.swiglu()(totals[0], totals[1])
                                         : scaled(totals[i], s.factors[t]));
        }
    }

    /* Once all the runs are done. */
    RQ_DEVICE void write_shared_pairs() const
    {
#pragma unroll 1
        for (int pair = first_shared() + uniform_warp_id(); pair < end; pair += WARPS) {
            float4 t = {};
            for (int run = 0; run < 1 << launch.split_bits; run++) {
                const float4 v = run_sums(pair, run);
                t = {t.x + v.x, t.y + v.y, t.z + v.z, t.w + v.w};
            }
            write(pair, {{t.x, t.y}, {t.z, t.w}});
        }
    }
};

/* One warp's part in a round. It claims pieces as its ring gets to them. */
class Stream
{
public:
    /* `claims` counts for the whole block, from 0. */
    RQ_DEVICE Stream(const Round &round, PairRing &ring, int *claims)
        : round_(round), ring_(ring), claims_(claims)
    {
    }

    RQ_DEVICE void fill(int first, int end)
    {
        ring_.fill(first, end, [&] { return next_tiles(); });
    }

    template <class C, class Table>
    RQ_DEVICE void multiply(Table table)
    {
#pragma unroll 1
        for (int taken = 0;; taken++) {
            const Piece piece = round_.piece(uniform(__shfl_sync(ALL_LANES, queue_, taken % WARP)));
            if (piece.pair >= round_.end)
                return;
            const int held = piece.pair / round_.launch.segment_pairs;
            const int rows = uniform(round_.segments[held].count);
            float2 totals[PAIR] = {};
            if constexpr (!C::INTEGERS) /* further rows are free */
                multiply_piece<C, DECODE_BUNDLE>(totals, piece, held, rows, table);
            else if (rows <= 1)
                multiply_piece<C, 1>(totals, piece, held, rows, table);
            else if (rows == 2)
                multiply_piece<C, 2>(totals, piece, held, rows, table);
            else if (rows == 3)
                multiply_piece<C, 3>(totals, piece, held, rows, table);
            else
                multiply_piece<C, 4>(totals, piece, held, rows, table);
            if (piece.pair < round_.first_shared())
                round_.write(piece.pair, totals);
            else
                round_.run_sums(piece.pair, piece.first_run) = {totals[0].x, totals[0].y,
                                                                totals[1].x, totals[1].y};
        }
    }

private:
    RQ_DEVICE TilePair next_tiles()
    {
        const int number = uniform(lane_id() == 0 ? atomicAdd(claims_, 1) : 0);
        queue_ = lane_id() == claimed_++ % WARP ? number : queue_;
        return round_.tiles(round_.piece(number));
    }

    template <class C, int ROWS, class Table>
    RQ_DEVICE void multiply_piece(float2 (&totals)[PAIR], Piece piece, int held, int rows,
                                  Table table)
    {
        constexpr int PANEL_UNITS = PANEL_STEPS / UNIT_STEPS<C>;
        PairDots<C, ROWS> dots(round_.launch.row_bytes, rows);
        int unit = round_.first_panel(piece.first_run) * PANEL_UNITS;
        uint32_t step =
            shared_address(round_.input(held)) + unit * UNIT_STEPS<C> * Dots<C>::STEP_BYTES;
#pragma unroll 1
        for (int run = piece.first_run; run < piece.end_run; run++) {
            const int end = round_.first_panel(run + 1) * PANEL_UNITS;
#pragma unroll 1
            for (; unit < end; unit++) {
                const uint32_t weights = ring_.take();
#pragma unroll
                for (int half = 0; half < UNIT_STEPS<C>; half++) {
                    dots.read(step);
                    step += Dots<C>::STEP_BYTES;
#pragma unroll
                    for (int i = 0; i < PAIR; i++)
                        dots.add(i, C::load(weights + i * UNIT_BYTES<C>, half), table);
                }
                ring_.release([&] { return next_tiles(); });
            }
#pragma unroll
            for (int i = 0; i < PAIR; i++) {
                const float2 sums = dots.take(i);
                totals[i] = {totals[i].x + sums.x, totals[i].y + sums.y};
            }
        }
    }

    const Round &round_;
    PairRing &ring_;
    int *const claims_;
    unsigned claimed_ = 0;
    int queue_ = 0; /* lane i has the number of the warp's i-th piece, modulo 32 */
};

/* The block's first pair, and the one after its last. The shares are equal in cost, since integers
 * take longer for more rows. A thread weighs each bundle. */
RQ_DEVICE uint2 share_of_pairs(const ManyRowsLaunch &launch)
{
    static_assert(RQ_DECODE_ROWS * RQ_MAX_EXPERTS_USED <= THREADS);
    __shared__ unsigned partial[WARP], bounds[2];
    const Product &p = launch.product;
    const int bundles =
        p.routed() ? *p.routing.bundle_count : RQ_CEIL_DIV(launch.rows, DECODE_BUNDLE);
    const int rows = threadIdx.x < launch.most_bundles
                         ? p.bundle(threadIdx.x, launch.rows, DECODE_BUNDLE).count
                         : 0;
    const unsigned cost = threadIdx.x >= bundles
                              ? 0
                              : ManyRowsLaunch::ONE_ROW_COST + launch.further_row_cost * (rows - 1);
    const unsigned pairs = launch.slices * launch.groups * launch.segment_pairs; /* of a bundle */
    unsigned total;
    const unsigned start = block_prefix_sum(cost, &total, partial) * pairs;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const unsigned whole = total * pairs, block = blockIdx.x + i;
        const unsigned cut = whole / gridDim.x * block + whole % gridDim.x * block / gridDim.x;
        /* A cut at the end of a bundle belongs to it. */
        if (cut > start ? cut <= start + cost * pairs : threadIdx.x == 0)
            bounds[i] = threadIdx.x * pairs + (cut - start + cost / 2) / cost;
    }
    __syncthreads(); /* both are there */
    return {uniform(bounds[0]), uniform(bounds[1])};
}

/* Fills the start of shared memory. A block-wide barrier must follow. */
template <class C>
RQ_DEVICE void fill_tables(const ManyRowsLaunch &launch, uint8_t *memory)
{
    if constexpr (C::TABLE_BYTES > 0)
        fill_integer_table<C>(memory, threadIdx.x, launch.books);
    if constexpr (std::is_same_v<C, AnyBlockCodec>) {
        const BookRange range = launch.book_range;
        const uint8_t *from = reinterpret_cast<const uint8_t *>(launch.books) + range.first;
        for (int i = threadIdx.x; i * 16 < range.end - range.first; i += THREADS)
            store_at(memory, i, reinterpret_cast<const uint4 *>(from)[i]);
    }
}

template <class C>
RQ_DEVICE void multiply(Stream &stream, const ManyRowsLaunch &launch, uint8_t *memory)
{
    if constexpr (std::is_same_v<C, AnyBlockCodec>)
        with_type(launch.product.weights.type, [&](auto type) {
            if constexpr (codec_for(type.value) == Codec::BLOCKS)
                stream.multiply<BlockCodec<BlockFormat<type.value>>>(
                    reinterpret_cast<const rq_codebooks *>(memory - launch.book_range.first));
        });
    else
        stream.multiply<C>(C::lane_integer_table(reinterpret_cast<uint4 *>(memory)));
}

template <class C>
__global__ void __launch_bounds__(THREADS, 1)
    many_rows_kernel(Turn turn, const __grid_constant__ ManyRowsLaunch launch)
{
    extern __shared__ __align__(CACHE_LINE) uint8_t memory[];
    __shared__ int claims;
    __shared__ Segment segments[ManyRowsLaunch::MAX_HELD];
    const int warp = uniform_warp_id();
    const int unit_bytes = std::is_same_v<C, AnyBlockCodec> ? launch.unit_bytes : UNIT_BYTES<C>;
    PairRing ring(shared_address(memory) + launch.rings_at +
                      warp * launch.slots * PairRing::slot_bytes(unit_bytes),
                  launch.slots, unit_bytes);
    const bool streams = warp < launch.warps;
    if (streams)
        ring.open();
    fill_tables<C>(launch, memory);
    turn.await();
    turn.admit_next();

    const unsigned each = launch.segment_pairs;
    const uint2 share = share_of_pairs(launch);
    const unsigned end = share.y;
#pragma unroll 1
    for (unsigned first = share.x; first < end;) {
        const int segment = first / each, skipped = segment * each;
        const int count = min(RQ_CEIL_DIV(end, each) - segment, launch.held);
        const Round round = {launch,
                             segments,
                             memory,
                             segment,
                             count,
                             static_cast<int>(first - skipped),
                             static_cast<int>(min(end - skipped, count * each))};
        round.describe_segments();
        if (threadIdx.x == 0)
            claims = 0;
        __syncthreads(); /* the segments are known */

        /* The memory system serves requests in order, and the inputs must not wait behind whole
         * rings. */
        Stream stream(round, ring, &claims);
        if (streams)
            stream.fill(0, 1);
        round.stage_inputs<C>();
        if (streams)
            stream.fill(1, launch.slots);
        __syncthreads(); /* the inputs and the tables are whole */
        if (streams)
            multiply<C>(stream, launch, memory);
        __syncthreads(); /* all the runs are done */
        round.write_shared_pairs();
        first = skipped + round.end;
        if (first < end)
            __syncthreads(); /* these segments are done with */
    }
}

} // namespace

void launch_many_rows(Queue &queue, const ManyRowsPlan &plan)
{
    auto kernel = many_rows_kernel<AnyBlockCodec>;
    with_codec(plan.launch.product.weights.codec,
               [&](auto codec) { kernel = many_rows_kernel<decltype(codec)>; });
    queue.launch(kernel, {plan.blocks, THREADS, plan.shared_bytes}, plan.launch);
}

} // namespace rq::cuda::decode
