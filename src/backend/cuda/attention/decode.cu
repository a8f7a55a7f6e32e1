/* Attention for a decode step.
 *
 * A row's keys are cut into *parts*, by its own position alone. The parts' outputs are rounded to
 * F16, and merged in order, after the sink.
 *
 * With few rows, time goes into latency and not into work. So each part of each 16 heads gets a
 * block, and a second kernel merges them. With many, the parts' outputs would be far more bytes
 * than the keys, so one block takes all the parts of 16 or 32 heads, and merges them as it goes. A
 * row gets the same bits either way.
 */
#include "backend/cuda/attention/decode_tiles.cuh"

namespace rq::cuda
{
namespace
{

using namespace decode_tiles;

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

/* How one more part joins a head's sums, given the largest logarithm before it, and its own. */
struct Joining {
    float rescale, weight;

    static RQ_DEVICE Joining of(float before, float log)
    {
        const float largest = fmaxf(before, log);
        return {fast_exp2(before - largest), fast_exp2(log - largest)};
    }

    RQ_DEVICE void add_weight(float &total) const { total = fmaf(total, rescale, weight); }

    RQ_DEVICE void add_pair(float2 &sum, uint32_t halves) const
    {
        const float2 v = from_halves(halves);
        sum = {fmaf(weight, v.x, __fmul_rn(sum.x, rescale)),
               fmaf(weight, v.y, __fmul_rn(sum.y, rescale))};
    }
};

/* The sink is a part with no value. */
RQ_DEVICE float sink_log(const AttendArgs &a, int head)
{
    return __fmul_rn(a.sinks[head], LOG2_E);
}

/* Writes COUNT pairs of a head, a quad apart. `turn(j)` is only called if they rotate. */
template <int COUNT, class TurnOf>
RQ_DEVICE void write_pairs(const AttendArgs &a, int row, int head, int first, float2 (&sums)[COUNT],
                           float total, TurnOf turn)
{
    const float inverse = __fdividef(1, total);
#pragma unroll
    for (float2 &sum : sums)
        sum = scaled(sum, inverse);
    if (first >= FIRST_ROPE_PAIR)
#pragma unroll
        for (int j = 0; j < COUNT; j++)
            sums[j] = turned(sums[j], turn(j).x, -turn(j).y);
    uint32_t *to = a.queries.row<uint32_t>(row) + head * HEAD_PAIRS + chunked_place(first);
#pragma unroll
    for (int j = 0; j < COUNT; j++)
        to[chunked_place(j * QUAD)] = to_halves(sums[j].x, sums[j].y);
}

RQ_DEVICE rq_row_format format_of(int key, const Keys &keys, const AttendArgs &a)
{
    return key < keys.window ? a.state.at.format : a.state.at.compressed_format;
}

/* ---- A block for each part ---- */

RQ_DEVICE void write_part(const float (&output)[SLAB_VALUES / 2], const Softmax &softmax,
                          const Shared &shared, const AttendArgs &a, int row, int first_head,
                          int part)
{
    const Partials partials(a);
    if (const int head = first_head + threadIdx.x / HEAD_LANES;
        threadIdx.x % HEAD_LANES == 0 && head < a.heads)
        partials.logs[partials.index(row, head, part)] = softmax.log();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int head = lane_id() / QUAD + 8 * i;
        const float inverse = __fdividef(1, shared.scores.total[head]);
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

/* A part of one tile is unpacked once, for as many sets of 16 heads as the grid leaves to a block.
 * With LONG parts, each set has a block.
 *
 * The bound leaves it 96 registers, with which it fits on an SM beside a block of products. */
template <class Piece, bool LONG>
__global__ void __launch_bounds__(THREADS * 5 / 4, 2)
    part_kernel(Turn turn, const __grid_constant__ AttendArgs a)
{
    extern __shared__ __align__(16) uint8_t dynamic[];
    Shared &shared = *reinterpret_cast<Shared *>(dynamic);
    turn.admit_next();

    const int part = blockIdx.x, row = blockIdx.z;
    const RowInfo info = a.state.rows[row];
    const Keys keys(info, a.state);
    const Parts parts(keys.count);
    if (part >= parts.count)
        return;
    const int first = part * parts.keys_each, last = min(first + parts.keys_each, keys.count);

    /* A short tile repeats its last key. */
    PackedTile<Piece> packed;
    const auto load_tile = [&](int key, const RowInfo &info) {
        const auto key_of = [&](int i) { return min(key + i, last - 1); };
        const size_t own =
            reinterpret_cast<size_t>(keys.awaited_row(a.state, row, info, key_of(lane_id())));
        packed.load(shared, [&](int i) {
            const uint8_t *bytes =
                reinterpret_cast<const uint8_t *>(__shfl_sync(ALL_LANES, own, i));
            return PackedRow{bytes, format_of(key_of(i), keys, a)};
        });
    };
    /* The rows were stored before the queries' product, and the selection comes by post. */
    Queries queries;
    queries.open(a, row);
    load_tile(first, info);
    packed.unpack(shared, a.state.key_factor);
    turn.await();
    queries.load(a, blockIdx.y * HEADS);

#pragma unroll 1
    for (int first_head = blockIdx.y * HEADS, next_head; first_head < a.heads;
         first_head = next_head) {
        next_head = LONG ? a.heads : first_head + gridDim.y * HEADS;
        queries.prepare(shared.scores);
        Softmax softmax;
        float output[SLAB_VALUES / 2] = {};
#pragma unroll 1
        for (int key = first;; key += TILE_KEYS) {
            const bool goes_on = LONG && key + TILE_KEYS < last;
            __syncwarp(); /* the slab is whole */
            share_dots<1>(&queries, shared.slab(), [&](int) -> Scores & { return shared.scores; });
            if (goes_on)
                load_tile(key + TILE_KEYS, a.state.rows[row]);
            if (next_head < a.heads)
                queries.load(a, next_head);
            __syncthreads(); /* all shares are there, and the last tile's weights are used up */
            softmax.add_tile(shared.scores, last - key, a);
            __syncthreads(); /* the weights are there, and the shares are used up */
            add_values(output, shared, LONG);
            if (!goes_on)
                break;
            __syncwarp(); /* the warp is done with its slab */
            packed.unpack(shared, a.state.key_factor);
        }
        write_part(output, softmax, shared, a, row, first_head, part);
        if (LONG)
            break;
    }
}

/* Each lane gets the largest of x over the lanes before it, and of `first`. */
RQ_DEVICE float largest_before(float x, float first)
{
    x = __shfl_up_sync(ALL_LANES, x, 1);
    x = lane_id() ? x : first;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
        x = fmaxf(x, __shfl_up_sync(ALL_LANES, x, distance));
    return x;
}

/* A block for each head of each row, and a thread for PAIRS pairs. */
template <int PAIRS>
__global__ void __launch_bounds__(HEAD_PAIRS / PAIRS, PAIRS == 1 ? 6 : 12)
    merge_kernel(Turn turn, const __grid_constant__ AttendArgs a)
{
    constexpr int IN_FLIGHT = MAX_ATTENTION_PARTS / (PAIRS == 1 ? 2 : 4);
    static_assert(IN_FLIGHT < WARP);
    struct alignas(PAIRS * sizeof(uint32_t)) Words {
        uint32_t of[PAIRS];
    };
    turn.admit_next();

    const int head = blockIdx.x, row = blockIdx.y, word = threadIdx.x * PAIRS;
    /* The others follow at intervals of a quad. See write_part. */
    const int pair = word / WARP * WARP + word % SLAB_CHUNKS * QUAD + word % WARP / SLAB_CHUNKS;
    const int parts = Parts(Keys(a.state.rows[row], a.state).count).count;
    float2 turns[PAIRS] = {}, sums[PAIRS] = {};
    if (pair >= FIRST_ROPE_PAIR)
#pragma unroll
        for (int j = 0; j < PAIRS; j++)
            turns[j] = a.state.turns[row * RQ_ROPE_PAIRS + pair + j * QUAD - FIRST_ROPE_PAIR];
    const Partials partials(a);
    const size_t index = partials.index(row, head, 0);
    float largest = sink_log(a, head), total = 1;
    turn.await();

#pragma unroll 1
    for (int first = 0; first < parts; first += IN_FLIGHT) {
        const int count = min(parts - first, IN_FLIGHT);
        const float log = lane_id() < count ? partials.logs[index + first + lane_id()] : -INFINITY;
        const Words *from =
            reinterpret_cast<const Words *>(partials.outputs + (index + first) * HEAD_PAIRS + word);
        Words words[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            words[i] = i < count ? from[i * HEAD_PAIRS / PAIRS] : Words{};
        const float before = largest_before(log, largest);
        const Joining mine = Joining::of(before, log);
        largest = __shfl_sync(ALL_LANES, before, IN_FLIGHT);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const Joining joining = {__shfl_sync(ALL_LANES, mine.rescale, i),
                                     __shfl_sync(ALL_LANES, mine.weight, i)};
            joining.add_weight(total);
#pragma unroll
            for (int j = 0; j < PAIRS; j++)
                joining.add_pair(sums[j], words[i].of[j]);
        }
    }
    write_pairs(a, row, head, pair, sums, total, [&](int j) { return turns[j]; });
}

/* ---- A block for all the parts ---- */

/* For one or two sets of 16 heads, which share the unpacking of the keys. */
struct WholeShared {
    Shared tile;
    Scores second_scores;
    Joining joinings[2][HEADS];
    float inverses[2][HEADS], totals[2][HEADS]; /* of the tile's weights, and of all so far */
    /* Where the keys are, with the last repeated to fill its tile. Finding one takes two dependent
     * loads, which each tile would otherwise wait for. */
    const uint8_t *keys[MAX_ATTENTION_PARTS * TILE_KEYS];

    RQ_DEVICE Scores &scores(int set) { return set ? second_scores : tile.scores; }
};
static_assert(sizeof(WholeShared) + 1024 <= LEAST_SHARED_BYTES);

using WholeSums = float2[2][SLAB_CHUNKS]; /* of heads g and g + 8 */

/* What add_values, write_part and the merge do with a part of one tile, a few columns at a time to
 * spare registers. */
template <int SETS>
RQ_DEVICE void join_values(WholeSums (&sums)[SETS], WholeShared &whole)
{
    Fragment weights[SETS][2];
    Joining joinings[SETS][2];
    float inverses[SETS][2];
#pragma unroll
    for (int n = 0; n < 2 * SETS; n++) {
        const int set = n / 2, i = n % 2;
        weights[set][i] = load_weights(whole.scores(set), i);
        joinings[set][i] = whole.joinings[set][lane_id() / QUAD + 8 * i];
        inverses[set][i] = whole.inverses[set][lane_id() / QUAD + 8 * i];
    }
#pragma unroll
    for (int chunk = 0; chunk < SLAB_CHUNKS; chunk++) {
        const uint4 values = load_matrices<true>(whole.tile.slab() + slab_offset(lane_id(), chunk));
#pragma unroll
        for (int set = 0; set < SETS; set++) {
            float output[4] = {};
            mma(output, weights[set][0], values.x, values.y);
            mma(output, weights[set][1], values.z, values.w);
#pragma unroll
            for (int i = 0; i < 2; i++)
                joinings[set][i].add_pair(sums[set][i][chunk],
                                          to_halves(output[2 * i] * inverses[set][i],
                                                    output[2 * i + 1] * inverses[set][i]));
        }
    }
}

/* The running merge of one head, which 16 neighbouring threads keep alike. */
struct Merge {
    float largest, total = 1;

    RQ_DEVICE void add_part(const Softmax &softmax, WholeShared &whole, int set)
    {
        const Joining joining = Joining::of(largest, softmax.log());
        const float inverse = __fdividef(1, softmax.total);
        largest = fmaxf(largest, softmax.log());
        joining.add_weight(total);
        if (const int head = threadIdx.x / HEAD_LANES; threadIdx.x % HEAD_LANES == 0) {
            whole.joinings[set][head] = joining;
            whole.inverses[set][head] = inverse;
            whole.totals[set][head] = total;
        }
    }
};

/* For parts of one tile. */
template <class Piece, int SETS>
__global__ void __launch_bounds__(THREADS, 1)
    whole_kernel(Turn turn, const __grid_constant__ AttendArgs a)
{
    extern __shared__ __align__(16) uint8_t dynamic[];
    WholeShared &whole = *reinterpret_cast<WholeShared *>(dynamic);
    turn.admit_next();

    const int first_head = blockIdx.x * SETS * HEADS, row = blockIdx.y;
    const RowInfo info = a.state.rows[row];
    const Keys keys(info, a.state);
    Merge merges[SETS];
    Queries queries[SETS];
    queries[0].open(a, row);
#pragma unroll
    for (int set = 0; set < SETS; set++) {
        const int head = first_head + set * HEADS + threadIdx.x / HEAD_LANES;
        merges[set].largest = sink_log(a, min(head, a.heads - 1));
        queries[set].from = queries[0].from, queries[set].turns = queries[0].turns;
    }
    const auto await_queries = [&] {
        turn.await();
#pragma unroll
        for (int set = 0; set < SETS; set++)
            queries[set].load(a, first_head + set * HEADS);
    };
    const bool needs_selection = a.selects && keys.selected;
    if (needs_selection)
        await_queries();
#pragma unroll 3
    for (int i = threadIdx.x; i < RQ_ROUND_UP(keys.count, TILE_KEYS); i += THREADS)
        whole.keys[i] = keys.packed_row(a.state, row, info, min(i, keys.count - 1)).bytes;
    __syncthreads(); /* the keys are found */

    PackedTile<Piece> packed;
    const auto load_tile = [&](int first) {
        packed.load(whole.tile, [&](int i) {
            return PackedRow{whole.keys[first + i],
                             format_of(min(first + i, keys.count - 1), keys, a)};
        });
    };
    load_tile(0);
    if (!needs_selection)
        await_queries();
#pragma unroll
    for (int set = 0; set < SETS; set++)
        queries[set].prepare(whole.scores(set));

    WholeSums sums[SETS] = {};
#pragma unroll 1
    for (int key = 0; key < keys.count; key += TILE_KEYS) {
        packed.unpack(whole.tile, a.state.key_factor);
        if (key + TILE_KEYS < keys.count)
            load_tile(key + TILE_KEYS);
        __syncwarp(); /* the slab is whole */
        share_dots<SETS>(queries, whole.tile.slab(),
                         [&](int set) -> Scores & { return whole.scores(set); });
        __syncthreads(); /* all shares are there, and the last tile's weights are used up */
        Softmax softmax[SETS];
#pragma unroll
        for (int set = 0; set < SETS; set++)
            softmax[set].add_tile(whole.scores(set), keys.count - key, a);
#pragma unroll
        for (int set = 0; set < SETS; set++)
            merges[set].add_part(softmax[set], whole, set);
        __syncthreads(); /* the weights are there, and the shares are used up */
        join_values(sums, whole);
        __syncwarp(); /* the warp is done with its slab */
    }

#pragma unroll
    for (int n = 0; n < 2 * SETS; n++) {
        const int set = n / 2, local = lane_id() / QUAD + 8 * (n % 2),
                  head = first_head + set * HEADS + local;
        if (head < a.heads)
            write_pairs(a, row, head, warp_id() * WARP + lane_id() % QUAD, sums[set][n % 2],
                        whole.totals[set][local],
                        [&](int j) { return queries[0].turns[j * QUAD]; });
    }
}

template <int SETS>
void attend_whole(Queue &queue, const AttendArgs &args, int rows)
{
    queue.launch(has_rotary_apart(args.state.at.format) ? whole_kernel<CodesOrRotary, SETS>
                                                        : whole_kernel<Fp8OrFp4, SETS>,
                 {dim3(RQ_CEIL_DIV(args.heads, SETS * HEADS), rows), THREADS, sizeof(WholeShared)},
                 args);
}

/* A block that takes all the parts is only worth its latency if the rows fill enough of the card.
 */
bool takes_rows_whole(const Card &card, int rows, int head_groups, int tiles)
{
    constexpr int LEAST_ROWS = 17, MOST_TILES_IF_FULL = 64;
    return rows >= LEAST_ROWS && tiles <= MAX_ATTENTION_PARTS &&
           tiles * card.processors <= MOST_TILES_IF_FULL * rows * head_groups;
}

} // namespace

size_t attend_decode_scratch(int heads)
{
    return Partials::count(heads) * (HEAD_PAIRS * sizeof(uint32_t) + sizeof(float));
}

void attend_decode(Queue &queue, const AttendArgs &args, int rows, int most_keys)
{
    constexpr int ONE_PAIR_ROWS = 2;
    const bool apart = has_rotary_apart(args.state.at.format);
    const int tiles = RQ_CEIL_DIV(most_keys, TILE_KEYS),
              head_groups = RQ_CEIL_DIV(args.heads, HEADS);
    if (takes_rows_whole(queue.card(), rows, head_groups, tiles))
        return rows * head_groups > queue.card().processors ? attend_whole<2>(queue, args, rows)
                                                            : attend_whole<1>(queue, args, rows);

    const int most_parts = RQ_MIN(tiles, MAX_ATTENTION_PARTS);
    const bool long_parts = tiles > MAX_ATTENTION_PARTS;
    const int head_blocks =
        !long_parts && rows * most_parts >= queue.card().processors ? 1 : head_groups;
    const auto of_v4 =
        long_parts ? part_kernel<CodesOrRotary, true> : part_kernel<CodesOrRotary, false>;
    const auto of_v41 = long_parts ? part_kernel<Fp8OrFp4, true> : part_kernel<Fp8OrFp4, false>;
    queue.launch(apart ? of_v4 : of_v41,
                 {dim3(most_parts, head_blocks, rows), THREADS, sizeof(Shared)}, args);
    queue.stage("attention merge");
    /* Narrow blocks all fit beside those of the next products, which can then start early. */
    if (rows <= ONE_PAIR_ROWS)
        queue.launch(merge_kernel<1>, {dim3(args.heads, rows), HEAD_PAIRS}, args);
    else
        queue.launch(merge_kernel<4>, {dim3(args.heads, rows), HEAD_PAIRS / 4}, args);
}

} // namespace rq::cuda
