/* Attention for a prefill batch.
 *
 * All heads share each key, and a key is its own value, so one token is a matrix problem whose rows
 * are 64 heads. A block takes one token, and gathers its keys 32 at a time into slabs that serve
 * both products. Unpacking a key costs more than multiplying it, so the keys that a span may need
 * are unpacked to F16 once, beforehand.
 *
 * The queries and the output fill the registers, so each half of the block holds half of the 512
 * values of both. The halves swap their shares of the dot products, and each works out the softmax.
 */
#include "backend/cuda/primitives/slab_ring.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int HEADS = 64;
constexpr int HALF_WARPS = HEADS / MMA_ROWS;
constexpr int THREADS = 2 * HALF_WARPS * WARP;
constexpr int TILE_KEYS = 32;
constexpr int SLABS = RQ_HEAD_DIM / SLAB_VALUES, HALF_SLABS = SLABS / 2;
constexpr int KEY_CHUNKS = SLABS * SLAB_CHUNKS;
constexpr int HALF_CHUNKS = KEY_CHUNKS / 2; /* a lane has one pair of each, for each of two heads */
constexpr int FIRST_ROPE_CHUNK = HALF_CHUNKS - SLAB_CHUNKS;

/* A stage is one tile: eight slabs, each with a line a key. */
constexpr int SLAB_BYTES = TILE_KEYS * SLAB_LINE;
using Ring = SlabRing<SLABS * SLAB_BYTES>;

/* After the ring: [4][thread] of float4, what each thread passes to its partner in the other half.
 */
constexpr int SWAP_QUADS = TILE_KEYS / 2 / 4;
constexpr int SWAP_BYTES = SWAP_QUADS * THREADS * sizeof(float4);

/* The unpacked keys are the window rows from 127 before the span to its end, then all the
 * compressed rows. */
__host__ __device__ int window_lines(Span span)
{
    return RQ_WINDOW - 1 + span.rows;
}

__global__ void __launch_bounds__(THREADS)
    unpack_kernel(Turn turn, const __grid_constant__ AttendArgs a, Span span, int lines)
{
    turn.await();
    const int line = (blockIdx.x * THREADS + threadIdx.x) / KEY_CHUNKS,
              chunk = threadIdx.x % KEY_CHUNKS;
    const int position = span.position - (RQ_WINDOW - 1) + line;
    const bool in_window = line < window_lines(span);
    if (line >= lines || (in_window && position < 0))
        return;
    const RowInfo info = a.state.rows[span.first_row];
    const PackedRow row =
        in_window ? PackedRow{a.state.window_row(span.first_row, info, position), a.state.at.format}
                  : PackedRow{a.state.compressed_row(info, line - window_lines(span)),
                              a.state.at.compressed_format};
    static_cast<uint4 *>(a.scratch)[static_cast<size_t>(line) * KEY_CHUNKS + chunk] =
        row.chunk(chunk, a.state.key_factor);
}

/* A lane's place: heads g and g + 8 of its warp's 16, and pair t of each chunk of its half. */
struct Place {
    const AttendArgs &a;
    size_t row;

    static RQ_DEVICE int half() { return warp_id() / HALF_WARPS; }

    static RQ_DEVICE int head(int i)
    {
        return blockIdx.y * HEADS + warp_id() % HALF_WARPS * MMA_ROWS + lane_id() / QUAD + 8 * i;
    }

    /* In F16_PAIRS, the lane's pairs of chunks b, b + 4, b + 8 and b + 12 of a step lie together:
     * piece 4 step + b. */
    static constexpr int PIECES = HALF_CHUNKS / 4;
    static RQ_DEVICE int chunk(int piece, int word)
    {
        return piece / 4 * 16 + piece % 4 + 4 * word;
    }

    RQ_DEVICE uint4 &piece(int i, int index) const
    {
        return a.queries.row<uint4>(row)[min(head(i), a.heads - 1) * KEY_CHUNKS +
                                         half() * HALF_CHUNKS + index * QUAD + lane_id() % QUAD];
    }

    RQ_DEVICE float2 turn(int chunk) const
    {
        return half() ? a.state.turns[row * RQ_ROPE_PAIRS + (chunk - FIRST_ROPE_CHUNK) * QUAD +
                                      lane_id() % QUAD]
                      : float2{1, 0};
    }
};

/* Adds the partner's `values` to this thread's. A block-wide barrier must lie between two calls. */
template <int QUADS>
RQ_DEVICE void add_partner(float (&values)[4 * QUADS], float4 *swap)
{
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        swap[i * THREADS + threadIdx.x] = {values[4 * i], values[4 * i + 1], values[4 * i + 2],
                                           values[4 * i + 3]};
    /* A barrier for just these two warps: both shares are there. */
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_id() % HALF_WARPS), "n"(2 * WARP) : "memory");
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        const float4 v = swap[i * THREADS + (threadIdx.x ^ THREADS / 2)];
        values[4 * i] += v.x, values[4 * i + 1] += v.y, values[4 * i + 2] += v.z,
            values[4 * i + 3] += v.w;
    }
}

struct Queries {
    uint32_t words[2][HALF_CHUNKS]; /* rotated, but not normed */
    float factors[2];

    RQ_DEVICE void load(const Place &place, float4 *swap)
    {
        float squares[4] = {};
#pragma unroll
        for (int i = 0; i < 2; i++)
#pragma unroll
            for (int index = 0; index < Place::PIECES; index++) {
                const uint4 piece = place.piece(i, index);
#pragma unroll
                for (int word = 0; word < 4; word++)
                    words[i][Place::chunk(index, word)] = word_of(piece, word);
            }
#pragma unroll
        for (int chunk = 0; chunk < HALF_CHUNKS; chunk++)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float2 v = from_halves(words[i][chunk]);
                squares[i] = fmaf(v.x, v.x, fmaf(v.y, v.y, squares[i]));
                if (chunk >= FIRST_ROPE_CHUNK) {
                    v = rotated(v, place.turn(chunk));
                    words[i][chunk] = to_halves(v.x, v.y);
                }
            }
        add_partner<1>(squares, swap);
#pragma unroll
        for (int i = 0; i < 2; i++)
            factors[i] = place.a.logit_factor(lanes_sum<QUAD>(squares[i]));
    }

    RQ_DEVICE Fragment fragment(int d) const
    {
        return {words[0][2 * d], words[1][2 * d], words[0][2 * d + 1], words[1][2 * d + 1]};
    }
};

struct Output {
    float sums[HALF_SLABS][SLAB_VALUES / 2] = {};
    float largest[2] = {-INFINITY, -INFINITY};
    float total[2] = {}; /* over this lane's keys */

    /* Turns a tile's dot products into weights, and rescales the sums to match. */
    RQ_DEVICE void weigh(Fragment (&weights)[TILE_KEYS / MMA_DEPTH], float (&dots)[TILE_KEYS / 2],
                         const float (&factors)[2], int keys)
    {
        /* Weights may reach 2^SLACK before the sums are rescaled, which makes that rare. */
        constexpr float SLACK = 8;
        float peak[2] = {-INFINITY, -INFINITY};
#pragma unroll
        for (int n = 0; n < TILE_KEYS / 2; n++) {
            const int key = n / 4 * MMA_COLS + lane_id() % QUAD * 2 + n % 2, i = n / 2 % 2;
            dots[n] = key < keys ? dots[n] * factors[i] : -INFINITY;
            peak[i] = fmaxf(peak[i], dots[n]);
        }
        if (__any_sync(ALL_LANES, peak[0] > largest[0] + SLACK || peak[1] > largest[1] + SLACK)) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const float before = largest[i];
                largest[i] = fmaxf(before, lanes_max<QUAD>(peak[i]));
                const float rescale = exp2f(before - largest[i]);
                total[i] *= rescale;
#pragma unroll
                for (int n = 0; n < 2 * HALF_CHUNKS; n++)
                    value(i, n / 2, n % 2) *= rescale;
            }
        }
        uint32_t words[TILE_KEYS / 4];
#pragma unroll
        for (int n = 0; n < TILE_KEYS / 4; n++) {
            const float2 w = {fast_exp2(dots[2 * n] - largest[n % 2]),
                              fast_exp2(dots[2 * n + 1] - largest[n % 2])};
            total[n % 2] += w.x + w.y;
            words[n] = to_halves(w.x, w.y);
        }
#pragma unroll
        for (int d = 0; d < TILE_KEYS / MMA_DEPTH; d++)
            weights[d] = {words[4 * d], words[4 * d + 1], words[4 * d + 2], words[4 * d + 3]};
    }

    RQ_DEVICE float &value(int i, int chunk, int odd)
    {
        return sums[chunk / SLAB_CHUNKS][chunk % SLAB_CHUNKS * 4 + 2 * i + odd];
    }

    RQ_DEVICE void store(const Place &place)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float sink = place.a.sinks[min(Place::head(i), place.a.heads - 1)] * LOG2_E;
            const float inverse = 1 / (lanes_sum<QUAD>(total[i]) + exp2f(sink - largest[i]));
#pragma unroll
            for (int index = 0; index < Place::PIECES; index++) {
                uint32_t words[4];
#pragma unroll
                for (int word = 0; word < 4; word++) {
                    const int chunk = Place::chunk(index, word);
                    float2 v = {value(i, chunk, 0) * inverse, value(i, chunk, 1) * inverse};
                    if (chunk >= FIRST_ROPE_CHUNK)
                        v = rotated_back(v, place.turn(chunk));
                    words[word] = to_halves(v.x, v.y);
                }
                if (Place::head(i) < place.a.heads)
                    place.piece(i, index) = {words[0], words[1], words[2], words[3]};
            }
        }
    }
};

__global__ void __launch_bounds__(THREADS, 1)
    attend_kernel(Turn turn, const __grid_constant__ AttendArgs a, Span span)
{
    extern __shared__ uint8_t dynamic[];
    turn.await();
    uint8_t *memory = Ring::align(dynamic);
    const Ring ring = {shared_address(memory)};
    float4 *swap = reinterpret_cast<float4 *>(memory + Ring::bytes(ASYNC_PRODUCTS));

    const Place place = {a, span.first_row + blockIdx.x};
    const Keys keys(span.position + blockIdx.x, a.state.plan);

    /* Eight threads copy a key. Each looks up its key a tile early; a short tile repeats its last.
     */
    const auto line_of = [&](int tile) {
        const int key = min(tile * TILE_KEYS + threadIdx.x / SLAB_CHUNKS, keys.count - 1);
        return key < keys.window ? blockIdx.x + RQ_WINDOW - keys.window + key
                                 : window_lines(span) + keys.compressed(a.state, place.row, key);
    };
    unsigned line = line_of(0);
    const auto gather = [&](int tile) {
        if (tile * TILE_KEYS >= keys.count)
            return;
        const uint4 *from =
            static_cast<const uint4 *>(a.scratch) + (line * KEY_CHUNKS + threadIdx.x % SLAB_CHUNKS);
        const uint32_t to =
            ring.stage(tile) + slab_offset(threadIdx.x / SLAB_CHUNKS, threadIdx.x % SLAB_CHUNKS);
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
            copy_async(to + slab * SLAB_BYTES, from + slab * SLAB_CHUNKS);
        line = line_of(tile + 1);
    };
    ring.start(gather);

    Queries queries;
    queries.load(place, swap);
    Output output;
#pragma unroll 1
    for (int tile = 0; tile * TILE_KEYS < keys.count; tile++) {
        ring.advance(tile, gather);
        const uint32_t slabs = ring.stage(tile) + Place::half() * HALF_SLABS * SLAB_BYTES;
        float dots[1][TILE_KEYS / 2] = {};
        pin_sums(dots);
        begin_products();
#pragma unroll
        for (int d = 0; d < HALF_CHUNKS / 2; d++)
            slab_product<TILE_KEYS>(dots, {queries.fragment(d)}, slabs + d / 4 * SLAB_BYTES, d % 4);
        commit_products();
        await_products<0>();
        pin_sums(dots);
        pin_sums(output.sums);

        add_partner<SWAP_QUADS>(dots[0], swap);
        Fragment weights[TILE_KEYS / MMA_DEPTH];
        output.weigh(weights, dots[0], queries.factors, keys.count - tile * TILE_KEYS);
        pin_sums(output.sums);
        begin_products();
#pragma unroll
        for (int d = 0; d < TILE_KEYS / MMA_DEPTH; d++)
#pragma unroll
            for (int slab = 0; slab < HALF_SLABS; slab++)
                slab_product_across(output.sums[slab], weights[d], slabs + slab * SLAB_BYTES, d);
        commit_products();
    }
    await_products<0>();
    pin_sums(output.sums);
    output.store(place);
}

} // namespace

size_t attend_prefill_scratch(int max_rows, int most_visible)
{
    return (RQ_WINDOW + max_rows + most_visible) * size_t{KEY_CHUNKS * sizeof(uint4)};
}

void attend_prefill(Queue &queue, const AttendArgs &args, Span span)
{
    const int lines = window_lines(span) + args.state.plan.visible(span.position + span.rows - 1);
    queue.launch(unpack_kernel, {RQ_CEIL_DIV(lines, THREADS / KEY_CHUNKS), THREADS}, args, span,
                 lines);
    const size_t shared_bytes = SLAB_ALIGNMENT + Ring::bytes(queue.card().hopper) + SWAP_BYTES;
    queue.launch(attend_kernel,
                 {dim3(span.rows, RQ_CEIL_DIV(args.heads, HEADS)), THREADS, shared_bytes}, args,
                 span);
}

} // namespace rq::cuda
