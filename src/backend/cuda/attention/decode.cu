/* Attention for a decode step, where time goes into latency and not into work.
 *
 * A row's keys are cut into *parts*, by its own position alone, and each part of each 16 heads gets
 * a block. A second kernel merges the parts and adds the sink.
 *
 * Within a block, warp w has values 64w to 64w + 63 of everything, so the last warp has those that
 * rotate. It unpacks them for 32 keys at a time, a key a lane, and uses them twice: for its share
 * of the dot products, and for its columns of the output.
 */
#include "backend/cuda/primitives/tensor_core.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = RQ_HEAD_DIM / SLAB_VALUES;
constexpr int THREADS = WARPS * WARP;
constexpr int HEADS = MMA_ROWS;
constexpr int TILE_KEYS = WARP;
constexpr int DEPTHS = SLAB_VALUES / MMA_DEPTH;
constexpr int HEAD_LANES = THREADS / HEADS; /* share one head's softmax, two keys each */
static_assert(SLAB_VALUES == RQ_ROW_BLOCK && SLAB_VALUES == RQ_ROPE_DIM &&
              2 * HEAD_LANES == TILE_KEYS);

/* How a row's keys are cut. */
struct Parts {
    int keys_each, count;

    __host__ __device__ explicit Parts(int keys)
        : keys_each(RQ_CEIL_DIV(keys, TILE_KEYS * MAX_ATTENTION_PARTS) * TILE_KEYS),
          count(RQ_CEIL_DIV(keys, keys_each))
    {
    }
};

/* The scratch memory: for each row, head and part, its output normalised by its own weights, and
 * after all those, the base-2 logarithm of each one's sum of weights. */
struct Partials {
    uint32_t *outputs;
    float *logs;
    int heads;

    RQ_DEVICE explicit Partials(const AttendArgs &a)
        : outputs(static_cast<uint32_t *>(a.scratch)),
          logs(static_cast<float *>(a.scratch) + count(a.heads) * HEAD_PAIRS), heads(a.heads)
    {
    }

    static __host__ __device__ size_t count(int heads)
    {
        return static_cast<size_t>(RQ_DECODE_ROWS) * heads * MAX_ATTENTION_PARTS;
    }

    RQ_DEVICE size_t index(int row, int head, int part) const
    {
        return (static_cast<size_t>(row) * heads + head) * MAX_ATTENTION_PARTS + part;
    }
};

struct Shared {
    /* Each warp's own: a slab with a line a key. */
    uint4 keys[WARPS][TILE_KEYS * SLAB_CHUNKS];
    /* Each warp's share of the dot products, then of the query's squares. A pitch of 40 spreads the
     * heads over the banks. */
    float dots[WARPS][HEADS][TILE_KEYS + 8];
    uint32_t weights[HEADS][TILE_KEYS / 2 + 4]; /* F16 pairs, likewise padded */
    float rescale[HEADS], total[HEADS];
};

RQ_DEVICE bool is_rotary_warp()
{
    return warp_id() == WARPS - 1;
}

/* Codes 8i to 8i + 7 of some E4M3 codes. */
RQ_DEVICE uint2 eight_codes(const uint4 *codes, int i)
{
    const uint4 &two = codes[i / 2];
    return i % 2 ? uint2{two.z, two.w} : uint2{two.x, two.y};
}

/* The warp's 64 values of the lane's key, still packed. In V4 they are one block of codes, or else
 * BF16. */
struct CodesOrRotary {
    uint4 words[SLAB_CHUNKS];
    uint8_t scale;

    RQ_DEVICE void load(PackedRow row)
    {
        const int first = is_rotary_warp() ? RQ_ROW_ROPE_AT : warp_id() * RQ_ROW_BLOCK;
#pragma unroll
        for (int i = 0; i < SLAB_CHUNKS; i++)
            if (i < SLAB_CHUNKS / 2 || is_rotary_warp())
                words[i] = row.at<uint4>(first, i);
        scale = row.bytes[RQ_ROW_SCALES_AT + warp_id()];
    }

    RQ_DEVICE uint4 chunk(int i, float key_factor) const
    {
        return is_rotary_warp() ? unpack_rotary(words[i], key_factor)
                                : unpack_e4m3(eight_codes(words, i), scale, key_factor);
    }
};

/* In V4.1 they are two blocks of FP8 in a window's row, and four of FP4 in a compressed one. */
struct Fp8OrFp4 {
    uint4 words[SLAB_CHUNKS / 2];
    uint32_t scales;
    bool fp4;

    RQ_DEVICE void load(PackedRow row)
    {
        fp4 = row.format == RQ_ROW_FP4;
#pragma unroll
        for (int i = 0; i < SLAB_CHUNKS / 2; i++)
            if (i < SLAB_CHUNKS / 4 || !fp4)
                words[i] = row.at<uint4>(warp_id() * (fp4 ? SLAB_VALUES / 2 : SLAB_VALUES), i);
        scales = fp4 ? row.at<uint32_t>(RQ_FP4_ROW_SCALES_AT, warp_id())
                     : row.at<uint16_t>(RQ_FP8_ROW_SCALES_AT, warp_id());
    }

    RQ_DEVICE uint4 chunk(int i, float key_factor) const
    {
        const auto scale = [&](int block) { return scales >> 8 * (i * GROUP_COLS / block); };
        return fp4 ? unpack_fp4(word_of(words[i / 4], i % 4), scale(RQ_FP4_ROW_BLOCK), key_factor)
                   : unpack_e4m3(eight_codes(words, i), scale(RQ_FP8_ROW_BLOCK), key_factor);
    }
};

template <class Packed>
RQ_DEVICE void unpack(Shared &shared, const Packed &packed, float key_factor)
{
#pragma unroll
    for (int i = 0; i < SLAB_CHUNKS; i++)
        shared.keys[warp_id()][slab_offset(lane_id(), i) / 16] = packed.chunk(i, key_factor);
}

/* The warp's values of 16 heads: the lane has pair t of each of eight chunks, for two heads. */
struct Queries {
    const uint32_t *from;
    const float2 *turns;
    uint32_t words[2][SLAB_CHUNKS];

    RQ_DEVICE Queries(const AttendArgs &a, int row)
        : from(a.queries.row<uint32_t>(row) +
               chunked_place(warp_id() * SLAB_VALUES / 2 + lane_id() % QUAD))
    {
        __shared__ float2 copy[RQ_ROPE_PAIRS];
        if (is_rotary_warp())
            copy[lane_id()] = a.state.turns[row * RQ_ROPE_PAIRS + lane_id()];
        __syncwarp(); /* only that warp reads the copy */
        turns = copy + lane_id() % QUAD;
    }

    RQ_DEVICE void load(const AttendArgs &a, int first_head)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t *head =
                from + min(first_head + lane_id() / QUAD + 8 * i, a.heads - 1) * HEAD_PAIRS;
#pragma unroll
            for (int j = 0; j < SLAB_CHUNKS; j++)
                words[i][j] = head[chunked_place(j * QUAD)];
        }
    }

    /* Rotates them, and leaves their squares in shared memory for the norm. */
    RQ_DEVICE void prepare(Shared &shared)
    {
        if (is_rotary_warp())
#pragma unroll
            for (int n = 0; n < 2 * SLAB_CHUNKS; n++) {
                const float2 v = rotated(from_halves(words[n % 2][n / 2]), turns[n / 2 * QUAD]);
                words[n % 2][n / 2] = to_halves(v.x, v.y);
            }
        /* A head's squares are its product with itself: the diagonal, which lane 4g + g / 2 gets.
         */
        const int g = lane_id() / QUAD;
        float squares[2][4] = {};
#pragma unroll
        for (int n = 0; n < 2 * DEPTHS; n++)
            mma(squares[n % 2], fragment(n / 2), words[n % 2][n / 2 * 2],
                words[n % 2][n / 2 * 2 + 1]);
        if (lane_id() % QUAD == g / 2) {
            shared.dots[warp_id()][g][TILE_KEYS] = g % 2 ? squares[0][1] : squares[0][0];
            shared.dots[warp_id()][g + 8][TILE_KEYS] = g % 2 ? squares[1][3] : squares[1][2];
        }
    }

    RQ_DEVICE Fragment fragment(int d) const
    {
        return {words[0][2 * d], words[1][2 * d], words[0][2 * d + 1], words[1][2 * d + 1]};
    }
};

RQ_DEVICE void share_dots(Shared &shared, const Queries &queries)
{
    float dots[1][TILE_KEYS / 2] = {};
#pragma unroll
    for (int d = 0; d < DEPTHS; d++)
        warp_slab_product<TILE_KEYS>(dots, {queries.fragment(d)},
                                     shared_address(shared.keys[warp_id()]), d);
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i += 2) {
        float *to = &shared.dots[warp_id()][lane_id() / QUAD + i % 4 * 4]
                                [i / 4 * MMA_COLS + lane_id() % QUAD * 2];
        *reinterpret_cast<float2 *>(to) = {dots[0][i], dots[0][i + 1]};
    }
}

/* The running softmax of one head, which 16 neighbouring threads keep alike. */
struct Softmax {
    float largest = -INFINITY, total = 0;

    RQ_DEVICE void add_tile(Shared &shared, int keys, const AttendArgs &a)
    {
        const int head = threadIdx.x / HEAD_LANES, key = threadIdx.x % HEAD_LANES * 2;
        float2 dot = {0, 0};
        float squares = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const float2 share = *reinterpret_cast<const float2 *>(&shared.dots[warp][head][key]);
            dot = {dot.x + share.x, dot.y + share.y};
            squares += shared.dots[warp][head][TILE_KEYS];
        }
        const float factor = a.logit_factor(squares), before = largest;
        const float2 logit = {key < keys ? dot.x * factor : -INFINITY,
                              key + 1 < keys ? dot.y * factor : -INFINITY};
        largest = fmaxf(largest, lanes_max<HEAD_LANES>(fmaxf(logit.x, logit.y)));
        const float2 weight = {fast_exp2(logit.x - largest), fast_exp2(logit.y - largest)};
        const float rescale = fast_exp2(before - largest);
        total = total * rescale + lanes_sum<HEAD_LANES>(weight.x + weight.y);
        shared.weights[head][key / 2] = to_halves(weight.x, weight.y);
        if (key == 0) {
            shared.rescale[head] = rescale;
            shared.total[head] = total;
        }
    }
};

RQ_DEVICE void add_values(float (&output)[SLAB_VALUES / 2], const Shared &shared)
{
    const float rescale[2] = {shared.rescale[lane_id() / QUAD],
                              shared.rescale[lane_id() / QUAD + 8]};
#pragma unroll
    for (int i = 0; i < SLAB_VALUES / 2; i++)
        output[i] *= rescale[i / 2 % 2];
#pragma unroll
    for (int d = 0; d < TILE_KEYS / MMA_DEPTH; d++) {
        const Fragment weights = load_matrices(shared_address(
            &shared.weights[lane_id() % 16][d * MMA_DEPTH / 2 + lane_id() / 16 * 4]));
        warp_slab_product_across(output, weights, shared_address(shared.keys[warp_id()]), d);
    }
}

RQ_DEVICE void write_part(const float (&output)[SLAB_VALUES / 2], const Softmax &softmax,
                          const Shared &shared, const AttendArgs &a, int row, int first_head,
                          int part)
{
    const Partials partials(a);
    if (const int head = first_head + threadIdx.x / HEAD_LANES;
        threadIdx.x % HEAD_LANES == 0 && head < a.heads)
        partials.logs[partials.index(row, head, part)] = softmax.largest + __log2f(softmax.total);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int head = lane_id() / QUAD + 8 * i;
        const float inverse = __fdividef(1, shared.total[head]);
        uint32_t words[SLAB_CHUNKS];
#pragma unroll
        for (int j = 0; j < SLAB_CHUNKS; j++)
            words[j] =
                to_halves(output[4 * j + 2 * i] * inverse, output[4 * j + 2 * i + 1] * inverse);
        /* Stored as the lanes hold them: lane t's pair j of the warp's 32 comes at 8t + j. */
        uint4 *to =
            reinterpret_cast<uint4 *>(partials.outputs +
                                      partials.index(row, first_head + head, part) * HEAD_PAIRS) +
            (warp_id() * QUAD + lane_id() % QUAD) * 2;
        if (first_head + head < a.heads) {
            to[0] = {words[0], words[1], words[2], words[3]};
            to[1] = {words[4], words[5], words[6], words[7]};
        }
    }
}

/* With few rows each 16 heads have a block. With many, one block takes them in turn, and a part of
 * a single tile is unpacked once. */
template <class Packed>
RQ_DEVICE void part_item(Turn turn, Item item, const AttendArgs &a)
{
    extern __shared__ __align__(16) uint8_t dynamic[];
    Shared &shared = *reinterpret_cast<Shared *>(dynamic);
    turn.admit_next();

    const int part = item.x, row = item.z;
    const RowInfo info = a.state.rows[row];
    const Keys keys(info, a.state);
    const Parts parts(keys.count);
    if (part >= parts.count)
        return;
    const int first = part * parts.keys_each, last = min(first + parts.keys_each, keys.count);

    /* A short tile repeats its last key. */
    Packed packed{};
    const auto load_tile = [&](int key) {
        packed.load(keys.packed_row(a.state, row, info, min(key + lane_id(), last - 1)));
    };
    /* The rows were stored before the queries' product. Only the selection may be newer. */
    const bool needs_selection = a.selects && keys.selected && first + TILE_KEYS > keys.window;
    Queries queries(a, row);
    if (needs_selection) {
        turn.await();
        queries.load(a, item.y * HEADS);
    }
    load_tile(first);
    unpack(shared, packed, a.state.key_factor);
    if (!needs_selection) {
        turn.await();
        queries.load(a, item.y * HEADS);
    }

    const bool many_tiles = last - first > TILE_KEYS;
#pragma unroll 1
    for (int first_head = item.y * HEADS; first_head < a.heads;
         first_head += item.count.y * HEADS) {
        const int next_head = first_head + item.count.y * HEADS;
        queries.prepare(shared);
        Softmax softmax;
        float output[SLAB_VALUES / 2] = {};
#pragma unroll 1
        for (int key = first; key < last; key += TILE_KEYS) {
            const bool ends = key + TILE_KEYS >= last,
                       reloads = !ends || (many_tiles && next_head < a.heads);
            __syncwarp(); /* the slab is whole */
            share_dots(shared, queries);
            if (reloads)
                load_tile(ends ? first : key + TILE_KEYS);
            if (ends && next_head < a.heads)
                queries.load(a, next_head);
            __syncthreads(); /* all shares are there, and the last tile's weights are used up */
            softmax.add_tile(shared, last - key, a);
            __syncthreads(); /* the weights are there, and the shares are used up */
            add_values(output, shared);
            __syncwarp(); /* the warp is done with its slab */
            if (reloads)
                unpack(shared, packed, a.state.key_factor);
        }
        write_part(output, softmax, shared, a, row, first_head, part);
    }
}

template <class Packed>
__global__ void __launch_bounds__(THREADS, 2)
    part_kernel(Turn turn, const __grid_constant__ AttendArgs a)
{
    part_item<Packed>(turn, Item::of_this_block(), a);
}

/* A block for each head of each row, and a thread for each pair. */
RQ_DEVICE void merge_item(Turn turn, Item item, const AttendArgs &a)
{
    constexpr int IN_FLIGHT = MAX_ATTENTION_PARTS / 2;
    static_assert(IN_FLIGHT <= WARP);
    turn.admit_next();

    const int head = item.x, row = item.y;
    const int pair = warp_id() * WARP + lane_id() % SLAB_CHUNKS * QUAD + lane_id() / SLAB_CHUNKS;
    const int parts = Parts(Keys(a.state.rows[row], a.state).count).count;
    const float2 rotation = pair < FIRST_ROPE_PAIR
                                ? float2{1, 0}
                                : a.state.turns[row * RQ_ROPE_PAIRS + pair - FIRST_ROPE_PAIR];
    const Partials partials(a);
    const size_t index = partials.index(row, head, 0);
    float largest = a.sinks[head] * LOG2_E, total = 1; /* the sink is a part with no value */
    turn.await();

    float2 sum = {0, 0};
    for (int first = 0; first < parts; first += IN_FLIGHT) {
        const int count = min(parts - first, IN_FLIGHT);
        const float log = lane_id() < count ? partials.logs[index + first + lane_id()] : -INFINITY;
        uint32_t words[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            words[i] =
                i < count ? partials.outputs[(index + first + i) * HEAD_PAIRS + threadIdx.x] : 0;
        const float before = largest;
        largest = fmaxf(largest, lanes_max(log));
        const float mine = fast_exp2(log - largest), rescale = fast_exp2(before - largest);
        total = total * rescale + lanes_sum(mine);
        sum = {sum.x * rescale, sum.y * rescale};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const float weight = __shfl_sync(ALL_LANES, mine, i);
            const float2 v = from_halves(words[i]);
            sum = {fmaf(weight, v.x, sum.x), fmaf(weight, v.y, sum.y)};
        }
    }
    const float inverse = __fdividef(1, total);
    a.queries.store(row, head * HEAD_PAIRS + pair,
                    rotated_back({sum.x * inverse, sum.y * inverse}, rotation));
}

__global__ void __launch_bounds__(HEAD_PAIRS)
    merge_kernel(Turn turn, const __grid_constant__ AttendArgs a)
{
    merge_item(turn, Item::of_this_block(), a);
}

} // namespace

size_t attend_decode_scratch(int heads)
{
    return Partials::count(heads) * (HEAD_PAIRS * sizeof(uint32_t) + sizeof(float));
}

void attend_decode(Queue &queue, const AttendArgs &args, int rows, int most_keys)
{
    const int most_parts = RQ_MIN(RQ_CEIL_DIV(most_keys, TILE_KEYS), MAX_ATTENTION_PARTS);
    const int head_blocks =
        rows * most_parts >= queue.card().processors ? 1 : RQ_CEIL_DIV(args.heads, HEADS);
    queue.launch(has_rotary_apart(args.state.at.format) ? part_kernel<CodesOrRotary>
                                                        : part_kernel<Fp8OrFp4>,
                 {dim3(most_parts, head_blocks, rows), THREADS, sizeof(Shared)}, args);
    queue.stage("attention merge");
    queue.launch(merge_kernel, {dim3(args.heads, rows), HEAD_PAIRS}, args);
}

} // namespace rq::cuda
