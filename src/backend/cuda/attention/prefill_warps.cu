/* Prefill attention where each warp does its own products.
 *
 * There the cost is in reading keys out of shared memory. So a warp takes two tiles' worth of
 * heads, which share each read, and for want of registers only a quarter of their values: one step
 * of the queries, the keys and the output. It fetches that step of the keys for itself.
 *
 * A block is the four warps of 32 heads of one token. A lane has a share in four heads, its
 * *slots*. Warp w adds up the quarters of slot w's dot products, and runs its softmax for all. An
 * SM holds two blocks, so that one multiplies meanwhile. */
#include "backend/cuda/attention/prefill.cuh"

namespace rq::cuda::attending
{
namespace
{

constexpr int WARPS = RQ_HEAD_DIM / STEP_COLS, THREADS = WARPS * WARP;
constexpr int HEAD_TILES = 2, HEADS = HEAD_TILES * MMA_ROWS, SLOTS = 2 * HEAD_TILES;
constexpr int KEYS = MMA_DEPTH, STAGES = 2;
constexpr int CHUNKS = KEY_CHUNKS / WARPS, DEPTHS = CHUNKS / 2; /* of a warp */
constexpr int FIRST_ROTATED = CHUNKS - SLAB_CHUNKS; /* the last warp's chunks from here on rotate */
static_assert(SLOTS == WARPS);

/* Slot 2 tile + i is row g + 8 i of that tile of heads. */
using Dots = float[HEAD_TILES][KEYS / 2];

/* A warp's step of a tile of keys has its chunks exchanged as in a slab. */
constexpr int CHUNK_BYTES = sizeof(uint4), KEY_PITCH = CHUNKS * CHUNK_BYTES;

/* For one of a key's first eight. */
RQ_DEVICE uint32_t place_of(int key, int chunk)
{
    return key * KEY_PITCH + (chunk ^ key % 8) * CHUNK_BYTES;
}

/* From the address of one chunk to that of the chunk whose number has these bits flipped. */
RQ_DEVICE uint32_t flipped(uint32_t address, int bits)
{
    return (address ^ bits % SLAB_CHUNKS * CHUNK_BYTES) + bits / SLAB_CHUNKS * SLAB_LINE;
}

struct alignas(SLAB_LINE) Shared {
    uint8_t keys[WARPS][STAGES][KEYS * KEY_PITCH];
    float2 dots[SLOTS][WARPS][2][WARP];       /* for keys 0 to 7, and 8 to 15 */
    uint32_t weights[HEAD_TILES][2][WARP][2]; /* likewise: halves of fragments */
    float4 factors[WARP / QUAD];              /* for the sums of each slot */
};

/* An address that the compiler may not work out anew each time, as it would to spare a register. */
RQ_DEVICE uint32_t kept(uint32_t address)
{
    return __shfl_sync(ALL_LANES, address, lane_id());
}

/* Block (x, y) has the x-th 32 heads of the span's y-th token. So a token's blocks are neighbours,
 * and find its keys in the cache together. */
struct Task {
    const AttendArgs &a;
    const Span &span;
    int ahead; /* tokens, to the blocks that start when this one is half done */

    RQ_DEVICE int row() const { return span.first_row + blockIdx.y; }
    RQ_DEVICE int head(int slot) const { return blockIdx.x * HEADS + 8 * slot + lane_id() / QUAD; }
    /* Heads that the model lacks are its last. */
    RQ_DEVICE int real_head(int slot) const { return min(head(slot), a.heads - 1); }

    /* A lane's four pieces, in the queries and then in the output. */
    RQ_DEVICE uint4 &piece(int slot, int i) const
    {
        return a.queries.row<uint4>(
            row())[real_head(slot) * KEY_CHUNKS + warp_id() * CHUNKS + i * QUAD + lane_id() % QUAD];
    }

    RQ_DEVICE void prefetch_later_queries() const
    {
        constexpr int HEAD_LINES = KEY_CHUNKS * CHUNK_BYTES / CACHE_LINE;
#pragma unroll
        for (int line = 0; line < HEADS * HEAD_LINES; line += THREADS)
            if (const int at = blockIdx.x * HEADS * HEAD_LINES + line + threadIdx.x;
                blockIdx.y + ahead < span.rows && at < a.heads * HEAD_LINES)
                prefetch_line(a.queries.row(row() + ahead) + at * CACHE_LINE);
    }

    /* Calls visit(slot, chunk, turn) for the lane's pairs that rotate. */
    template <class Visit>
    RQ_DEVICE void for_each_turn(Visit visit) const
    {
        if (warp_id() == WARPS - 1)
#pragma unroll
            for (int i = 0; i < SLAB_CHUNKS; i++) {
                const float2 turn = turn_of(a, row(), FIRST_ROPE_CHUNK + i);
#pragma unroll
                for (int slot = 0; slot < SLOTS; slot++)
                    visit(slot, FIRST_ROTATED + i, turn);
            }
    }
};

/* Copies the warp's step of one tile after another. Its lanes look up a key each, a tile early. */
class Gatherer
{
public:
    RQ_DEVICE Gatherer(const Task &task, int keys, uint32_t stages)
        : task_(task), keys_(keys),
          from_(line_zero(task.a, task.span) + warp_id() * CHUNKS + lane_id() % KEY_LANES),
          to_(kept(stages + place_of(lane_id() / KEY_LANES, lane_id() % KEY_LANES)))
    {
        look_up();
    }

    /* `stage` is its distance from the first. */
    RQ_DEVICE void fill(uint32_t stage)
    {
        work_out(from_);
        if (key_ < keys_) {
#pragma unroll
            for (int i = 0; i < TURNS; i++) {
                const uint4 *source =
                    from_ + ptrdiff_t{__shfl_sync(ALL_LANES, line_, i, KEY_LANES)} * KEY_CHUNKS;
                const uint32_t to = flipped(to_ + stage, i * AT_ONCE % 8) + i * AT_ONCE * KEY_PITCH;
                copy_async(to, source);
                copy_async(to + KEY_LANES * CHUNK_BYTES, source + KEY_LANES);
            }
            key_ += KEYS;
            look_up();
        }
        commit_copies();
    }

private:
    static constexpr int KEY_LANES = CHUNKS / 2, AT_ONCE = WARP / KEY_LANES, TURNS = KEYS / AT_ONCE;

    /* The i-th of some keys' lanes has the one that they copy in turn i. */
    RQ_DEVICE void look_up()
    {
        line_ = line_of(task_.a, task_.span, blockIdx.y, key_ + my_key_);
    }

    const Task &task_;
    const int keys_;
    const uint4 *from_;
    const uint32_t to_;
    const int my_key_ = kept(lane_id() % TURNS * AT_ONCE + lane_id() / KEY_LANES);
    int key_ = 0, line_;
};

/* The sum over the warps, for this warp's slot: keys 2t, 2t + 1, 2t + 8 and 2t + 9. */
RQ_DEVICE void add_up(float (&out)[4], Shared &shared, const Dots &dots)
{
#pragma unroll
    for (int n = 0; n < 2 * SLOTS; n++) {
        const float *pair = &dots[n / 4][n % 2 * 4 + n / 2 % 2 * 2];
        shared.dots[n / 2][warp_id()][n % 2][lane_id()] = {pair[0], pair[1]};
    }
    __syncthreads(); /* every quarter is there, and no warp still reads the last weights */
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const auto of = [&](int warp) { return shared.dots[warp_id()][warp][half][lane_id()]; };
        out[2 * half] = (of(0).x + of(1).x) + (of(2).x + of(3).x);
        out[2 * half + 1] = (of(0).y + of(1).y) + (of(2).y + of(3).y);
    }
}

struct Queries {
    Fragment fragments[HEAD_TILES][DEPTHS]; /* not normed */

    RQ_DEVICE uint32_t &word(int slot, int chunk)
    {
        return word_in(fragments[slot / 2], slot % 2, chunk);
    }

    RQ_DEVICE void load(const Task &task)
    {
        /* The compiler does not know its value, so each word is moved into its fragment here, and
         * not again for every tile. */
        const uint32_t zero = blockIdx.z;
#pragma unroll
        for (int n = 0; n < 4 * SLOTS; n++) {
            const uint4 words = __ldcs(&task.piece(n / 4, n % 4));
#pragma unroll
            for (int w = 0; w < 4; w++)
                word(n / 4, chunk_of(n % 4, w)) = word_of(words, w) ^ zero;
        }
    }

    /* Of this warp's slot. It is on the diagonal of the queries' product with themselves. */
    RQ_DEVICE float squares(Shared &shared) const
    {
        Dots dots = {};
#pragma unroll
        for (int n = 0; n < HEAD_TILES * DEPTHS; n++) {
            const Fragment &f = fragments[n % HEAD_TILES][n / HEAD_TILES];
            mma(&dots[n % HEAD_TILES][0], f, f.x, f.z);
            mma(&dots[n % HEAD_TILES][4], f, f.y, f.w);
        }
        float sums[4];
        add_up(sums, shared, dots);
        __syncthreads(); /* no warp still reads the quarters */
        const int g = lane_id() / QUAD;
        const float2 pair = warp_id() % 2 ? float2{sums[2], sums[3]} : float2{sums[0], sums[1]};
        return __shfl_sync(ALL_LANES, g % 2 ? pair.y : pair.x, g * QUAD + g / 2);
    }

    RQ_DEVICE void multiply(Dots &dots, uint32_t keys) const
    {
#pragma unroll
        for (int d = 0; d < DEPTHS; d++) {
            const uint4 right = load_matrices(flipped(keys, 2 * d));
#pragma unroll
            for (int tile = 0; tile < HEAD_TILES; tile++) {
                mma(&dots[tile][0], fragments[tile][d], right.x, right.y);
                mma(&dots[tile][4], fragments[tile][d], right.z, right.w);
            }
        }
    }
};

/* A running softmax, for the lane's head in this warp's slot. */
struct Softmax {
    float logit_factor;
    float largest = -INFINITY;
    float total = 0; /* over this lane's keys */

    /* Turns the dot products of a tile, of which `keys` or more are real, into weights. Returns
     * what the earlier sums must be multiplied by. */
    RQ_DEVICE float weigh(Shared &shared, float (&dots)[4], int keys)
    {
        float rescale = 1;
#pragma unroll
        for (float &dot : dots)
            dot *= logit_factor;
        if (keys < KEYS)
#pragma unroll
            for (int n = 0; n < 4; n++)
                if (n / 2 * MMA_COLS + n % 2 >= keys - lane_id() % QUAD * 2)
                    dots[n] = -INFINITY;
        const float peak = fmaxf(fmaxf(dots[0], dots[1]), fmaxf(dots[2], dots[3]));
        if (__any_sync(ALL_LANES, peak > largest + SLACK)) {
            const float before = largest;
            largest = fmaxf(before, lanes_max<QUAD>(peak));
            rescale = fast_exp2(before - largest);
            total *= rescale;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float2 w = {fast_exp2(dots[2 * half] - largest),
                              fast_exp2(dots[2 * half + 1] - largest)};
            total += w.x + w.y;
            shared.weights[warp_id() / 2][half][lane_id()][warp_id() % 2] = to_halves(w.x, w.y);
        }
        return rescale;
    }

    RQ_DEVICE float inverse_total(float sink) const
    {
        return __fdividef(1, lanes_sum<QUAD>(total) + fast_exp2(sink * LOG2_E - largest));
    }
};

struct Output {
    float sums[HEAD_TILES][4 * CHUNKS] = {};

    RQ_DEVICE float &value(int slot, int chunk, int odd)
    {
        return sums[slot / 2][4 * chunk + slot % 2 * 2 + odd];
    }

    /* Each warp gives the factor of its own slot. */
    RQ_DEVICE void scale(Shared &shared, float factor)
    {
        float4 &all = shared.factors[lane_id() / QUAD];
        if (lane_id() % QUAD == 0)
            (&all.x)[warp_id()] = factor;
        __syncthreads(); /* every slot's is there */
        const float factors[SLOTS] = {all.x, all.y, all.z, all.w};
#pragma unroll
        for (int n = 0; n < 2 * SLOTS * CHUNKS; n++)
            value(n / 2 % SLOTS, n / 2 / SLOTS, n % 2) *= factors[n / 2 % SLOTS];
    }

    RQ_DEVICE void add(const Shared &shared, uint32_t keys)
    {
        Fragment left[HEAD_TILES];
#pragma unroll
        for (int tile = 0; tile < HEAD_TILES; tile++) {
            const auto half = [&](int i) {
                return reinterpret_cast<const uint2 &>(shared.weights[tile][i][lane_id()]);
            };
            left[tile] = {half(0).x, half(0).y, half(1).x, half(1).y};
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            const uint4 right = load_matrices<true>(flipped(keys, chunk));
#pragma unroll
            for (int tile = 0; tile < HEAD_TILES; tile++) {
                mma(&sums[tile][4 * chunk], left[tile], right.x, right.y);
                mma(&sums[tile][4 * chunk + 4], left[tile], right.z, right.w);
            }
        }
    }

    RQ_DEVICE void store(const Task &task)
    {
#pragma unroll
        for (int n = 0; n < 4 * SLOTS; n++) {
            const auto word = [&](int w) {
                const int chunk = chunk_of(n % 4, w);
                return to_halves(value(n / 4, chunk, 0), value(n / 4, chunk, 1));
            };
            if (task.head(n / 4) < task.a.heads)
                task.piece(n / 4, n % 4) = {word(0), word(1), word(2), word(3)};
        }
    }
};

RQ_DEVICE void attend(Shared &shared, const Task &task)
{
    const AttendArgs &a = task.a;
    const int keys = Keys(task.span.position + blockIdx.y, a.state.plan).count;
    const auto stage = [](unsigned tile) { return tile % STAGES * KEYS * KEY_PITCH; };
    const uint32_t stages = shared_address(shared.keys[warp_id()]);
    /* For load_matrices, as keys and as values. */
    const int lane = lane_id();
    const uint32_t as_key = kept(stages + place_of(lane % 8 + lane / 16 * 8, lane / 8 % 2));
    const uint32_t as_value = kept(stages + place_of(lane % KEYS, lane / KEYS));
    Queries queries;
    queries.load(task);
    Gatherer gatherer(task, keys, stages);
#pragma unroll
    for (int tile = 0; tile < STAGES; tile++)
        gatherer.fill(stage(tile));
    Softmax softmax = {a.logit_factor(a.normalises ? queries.squares(shared) : 0)};
    task.for_each_turn([&](int slot, int chunk, float2 turn) {
        const float2 v = rotated(from_halves(queries.word(slot, chunk)), turn);
        queries.word(slot, chunk) = to_halves(v.x, v.y);
    });
    task.prefetch_later_queries();

    Output output;
#pragma unroll 1
    for (int tile = 0; tile * KEYS < keys; tile++) {
        await_copies<STAGES - 1>();
        __syncwarp(); /* the other lanes' copies have come too */
        Dots quarter = {};
        queries.multiply(quarter, as_key + stage(tile));
        float dots[4];
        add_up(dots, shared, quarter);
        const float rescale = softmax.weigh(shared, dots, keys - tile * KEYS);
        /* Past this barrier every slot's weights are there, and no warp still reads the quarters.
         */
        if (__syncthreads_or(tile > 0 && rescale != 1))
            output.scale(shared, rescale);
        output.add(shared, as_value + stage(tile));
        __syncwarp(); /* no lane still reads the stage */
        gatherer.fill(stage(tile));
    }

    task.for_each_turn([&](int slot, int chunk, float2 turn) {
        float &x = output.value(slot, chunk, 0), &y = output.value(slot, chunk, 1);
        const float2 v = rotated_back({x, y}, turn);
        x = v.x, y = v.y;
    });
    __syncthreads(); /* no warp still reads the last tile's factors */
    output.scale(shared, softmax.inverse_total(a.sinks[task.real_head(warp_id())]));
    output.store(task);
}

__global__ void __launch_bounds__(THREADS, 2)
    attend_kernel(Turn turn, const __grid_constant__ AttendArgs a,
                  const __grid_constant__ Span span, int ahead)
{
    if constexpr (!ASYNC_PRODUCTS) {
        __shared__ Shared shared;
        turn.await();
        turn.admit_next();
        attend(shared, {a, span, ahead});
    }
}

} // namespace

void launch_warps(Queue &queue, const AttendArgs &args, Span span)
{
    const int parts = RQ_CEIL_DIV(args.heads, HEADS);
    queue.launch(attend_kernel, {dim3(parts, span.rows), THREADS}, args, span,
                 RQ_CEIL_DIV(queue.card().processors, parts));
}

} // namespace rq::cuda::attending
