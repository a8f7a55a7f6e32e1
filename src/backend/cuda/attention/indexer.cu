/* The indexer's scores: for each compressed row, the sum over heads of weight * max(0, query .
 * row).
 *
 * The cached rows are the tensor cores' left operand. A block expands its rows into registers once,
 * and then streams tokens past them, each a slab with a line for every head; so the sum over heads
 * stays within a quad, and no head's score reaches memory. Scores only select, so their common
 * factor 1 / sqrt(128 heads) is left out.
 *
 * Both operands are FP4 in four blocks, whose scales are powers of two. On Hopper they are
 * multiplied as FP8, at twice F16's rate: a vector's largest scale is set aside, and FP8 then holds
 * every block whose scale is within 2^14 of it.
 *
 * Each token has its own candidates, so where only those are scored, a block takes a single token.
 */
#include <cuda_fp8.h>

#include <algorithm>

#include "backend/cuda/primitives/slab_ring.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

/* The heads are padded with zeros to one of these. Memory has room for the second. */
constexpr int FEW_HEADS = 32, MOST_HEADS = RQ_MAX_INDEX_HEADS;
constexpr int TOKEN_VALUES = MOST_HEADS * RQ_INDEX_DIM;
constexpr int ROUND_WARPS = 8;

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int PASS_ROWS = WARPS * MMA_ROWS;

constexpr __host__ __device__ int value_bytes(bool hopper)
{
    return hopper ? 1 : 2;
}

constexpr bool IN_FP8 = value_bytes(ASYNC_PRODUCTS) == 1;
constexpr int HEAD_CHUNKS = RQ_INDEX_DIM * value_bytes(ASYNC_PRODUCTS) / sizeof(uint4);
constexpr int DEPTHS = HEAD_CHUNKS / 2;
constexpr float FP8_HEADROOM = 64; /* the most by which FP8 can multiply every FP4 value */

/* A stage is one token: its queries, in one slab or two, and then the heads' weights. */
template <int HEADS, bool HOPPER = ASYNC_PRODUCTS>
struct Stage {
    static constexpr int WEIGHTS_AT = HEADS * RQ_INDEX_DIM * value_bytes(HOPPER);
    static constexpr int BYTES = WEIGHTS_AT + SLAB_ALIGNMENT;
    using Ring = SlabRing<BYTES>;
};

constexpr int PREFILL_PASSES = 4, PREFILL_TOKENS = 64;

/* Where a query keeps its value `col`. Lane t expands the word of eight codes q into the pairs
 * (0, 4), (1, 5), (2, 6) and (3, 7); as in F16_PAIRS, its word i goes with the query's 4i + t. A
 * word is a pair in F16, and two in FP8. */
RQ_DEVICE int query_place(int col)
{
    constexpr int WORD_VALUES = IN_FP8 ? 4 : 2;
    const int t = col / LANE_COLS;
    const int in_lane = col % LANE_COLS / GROUP_COLS * GROUP_COLS + col % 4 * 2 + col / 4 % 2;
    return WORD_VALUES * (QUAD * (in_lane / WORD_VALUES) + t) + in_lane % WORD_VALUES;
}

/* One of a row's heads, which a warp has. In FP8, its largest scale goes into its weight. */
RQ_DEVICE void store_head(const IndexArgs &a, size_t row, int head, IndexCodes codes, float weight)
{
    const size_t first = row * TOKEN_VALUES + head * RQ_INDEX_DIM;
    const int col = INDEX_LANE_VALUES * lane_id();
    if (a.state.exact) {
#pragma unroll
        for (int i = 0; i < INDEX_LANE_VALUES; i++)
            static_cast<float *>(a.queries)[first + col + i] = codes.value(i);
    } else if constexpr (IN_FP8) {
        const uint8_t largest = __reduce_max_sync(ALL_LANES, codes.scale);
        const float factor = inverse_scale(largest);
        weight *= rq_e8m0_to_float(largest);
#pragma unroll
        for (int i = 0; i < INDEX_LANE_VALUES; i++)
            static_cast<__nv_fp8_e4m3 *>(a.queries)[first + query_place(col + i)] =
                __nv_fp8_e4m3(codes.value(i) * factor * FP8_HEADROOM);
    } else {
#pragma unroll
        for (int i = 0; i < INDEX_LANE_VALUES; i++)
            static_cast<__half *>(a.queries)[first + query_place(col + i)] =
                __float2half(codes.value(i));
    }
    if (lane_id() == 0)
        a.weights[row * MOST_HEADS + head] = weight;
}

/* A block takes a row, and each of its warps takes a head. */
__global__ void __launch_bounds__(ROUND_WARPS *WARP)
    round_kernel(Turn turn, const __grid_constant__ IndexArgs a)
{
    turn.admit_next();
    const size_t row = blockIdx.x;
    const int head = blockIdx.y * ROUND_WARPS + warp_id();
    float2 turns[2], pairs[2] = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int rope_pair = 2 * lane_id() + i - INDEX_FIRST_ROPE_PAIR;
        turns[i] = rope_pair < 0 ? float2{1, 0} : a.state.turns[row * RQ_ROPE_PAIRS + rope_pair];
    }
    const float weight = head < a.heads ? a.raw_weights.row<float>(row)[head] : 0;
    turn.await();
    if (head < a.heads)
#pragma unroll
        for (int i = 0; i < 2; i++)
            pairs[i] = a.raw_queries.from_col(head * RQ_INDEX_DIM).load(row, 2 * lane_id() + i);
    const float2 u = pairs[0], v = pairs[1];
    if (a.state.faults)
        a.state.faults->expect_finite(weight + u.x + u.y + v.x + v.y);
    store_head(a, row, head,
               round_for_index(rotated(u, turns[0]), rotated(v, turns[1]), a.state.plan.hadamard),
               weight);
}

/* The same for prefill, where instructions count and not their latency. A quad has the head, and
 * its lane q the q-th group of each block. In F16_PAIRS those lie together, and so they do in the
 * rounded query. */
class QuadHead
{
public:
    /* Returns a sum of the lane's values, to show whether they are finite. */
    RQ_DEVICE float load(const uint4 *head)
    {
        float sum = 0;
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            const uint4 words = head[q() * PAIRS + pair];
#pragma unroll
            for (int block = 0; block < BLOCKS; block++) {
                const float2 v = from_halves(word_of(words, block));
                at(block, 2 * pair) = v.x, at(block, 2 * pair + 1) = v.y;
                sum += v.x + v.y;
            }
        }
        return sum;
    }

    RQ_DEVICE void rotate(const float2 *turns)
    {
        constexpr int BLOCK_PAIRS = RQ_INDEX_BLOCK / 2, FIRST = INDEX_FIRST_ROPE_PAIR / BLOCK_PAIRS;
#pragma unroll
        for (int block = FIRST; block < BLOCKS; block++)
#pragma unroll
            for (int pair = 0; pair < PAIRS; pair++) {
                float &x = at(block, 2 * pair), &y = at(block, 2 * pair + 1);
                const float2 v =
                    rotated({x, y}, turns[(block - FIRST) * BLOCK_PAIRS + q() * PAIRS + pair]);
                x = v.x, y = v.y;
            }
    }

    RQ_DEVICE void hadamard()
    {
        butterflies<1, GROUP_COLS>();
#pragma unroll
        for (int distance = 1; distance < QUAD; distance *= 2)
#pragma unroll
            for (float &x : values_)
                x = fmaf(q() & distance ? -1 : 1, x, __shfl_xor_sync(ALL_LANES, x, distance));
        butterflies<GROUP_COLS, VALUES>();
#pragma unroll
        for (float &x : values_)
            x *= HADAMARD_FACTOR;
    }

    /* To FP4. Returns the scale that FP8 sets aside. */
    RQ_DEVICE float round()
    {
        uint8_t scales[BLOCKS], most = 0;
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            float largest = 0;
#pragma unroll
            for (int i = 0; i < GROUP_COLS; i++)
                largest = fmaxf(largest, fabsf(at(block, i)));
            scales[block] = rq_e2m1_block_scale(lanes_max<QUAD>(largest));
            most = max(most, scales[block]);
        }
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            const float scale = rq_e8m0_to_float(scales[block]);
            const float factor = IN_FP8 ? scale * inverse_scale(most) * FP8_HEADROOM : scale;
#pragma unroll
            for (int i = 0; i < GROUP_COLS; i++)
                at(block, i) = nearest_e2m1(at(block, i) * inverse_scale(scales[block])) * factor;
        }
        return IN_FP8 ? rq_e8m0_to_float(most) : 1;
    }

    /* See query_place. */
    RQ_DEVICE void store(uint4 *head)
    {
        constexpr int CHUNKS = HEAD_CHUNKS / QUAD;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            uint32_t words[BLOCKS];
#pragma unroll
            for (int block = 0; block < BLOCKS; block++) {
                const float *v = &at(block, chunk * PAIRS / CHUNKS);
                if constexpr (IN_FP8)
                    words[block] = __nv_fp8x4_e4m3(float4{v[0], v[4], v[1], v[5]}).__x;
                else
                    words[block] = to_halves(v[0], v[4]);
            }
            head[q() * CHUNKS + chunk] = {words[0], words[1], words[2], words[3]};
        }
    }

private:
    static constexpr int BLOCKS = RQ_INDEX_DIM / RQ_INDEX_BLOCK, PAIRS = GROUP_COLS / 2;
    static constexpr int VALUES = BLOCKS * GROUP_COLS;
    static constexpr float HADAMARD_FACTOR = 0.08838834764831845F; /* 1 / sqrt(128) */

    static RQ_DEVICE int q()
    {
        return lane_id() % QUAD;
    }
    RQ_DEVICE float &at(int block, int i)
    {
        return values_[block * GROUP_COLS + i];
    }

    /* For |x| up to 6. A sum with a number whose last place is FP4's at x does the rounding. */
    static RQ_DEVICE float nearest_e2m1(float x)
    {
        constexpr uint32_t EXPONENT = 0x7F800000;
        const float large = 0x1.8p22F * fmaxf(__uint_as_float(__float_as_uint(x) & EXPONENT), 1);
        return __fadd_rn(x, large) - large;
    }

    template <int FIRST_DISTANCE, int END>
    RQ_DEVICE void butterflies()
    {
#pragma unroll
        for (int distance = FIRST_DISTANCE; distance < END; distance *= 2)
#pragma unroll
            for (int i = 0; i < VALUES; i++)
                if (!(i & distance)) {
                    const float x = values_[i], y = values_[i + distance];
                    values_[i] = x + y, values_[i + distance] = x - y;
                }
    }

    float values_[VALUES] = {};
};

/* A block takes FEW_HEADS heads of row x. */
__global__ void __launch_bounds__(FEW_HEADS *QUAD)
    round_prefill_kernel(Turn turn, const __grid_constant__ IndexArgs a)
{
    turn.admit_next();
    turn.await();
    const size_t row = blockIdx.x;
    const int head = blockIdx.y * FEW_HEADS + threadIdx.x / QUAD;
    QuadHead values;
    float weight = 0;
    if (head < a.heads) {
        weight = a.raw_weights.row<float>(row)[head];
        const float sum = values.load(a.raw_queries.from_col(head * RQ_INDEX_DIM).row<uint4>(row));
        if (a.state.faults)
            a.state.faults->expect_finite(weight + sum);
    }
    values.rotate(a.state.turns + row * RQ_ROPE_PAIRS);
    if (a.state.plan.hadamard)
        values.hadamard();
    weight *= values.round();
    values.store(static_cast<uint4 *>(a.queries) + (row * MOST_HEADS + head) * HEAD_CHUNKS);
    if (lane_id() % QUAD == 0)
        a.weights[row * MOST_HEADS + head] = weight;
}

/* Which rows of the batch a launch scores. Block row y takes `block_tokens` of one sequence. */
struct Slice {
    int first_row, rows, block_tokens, pitch;
};

/* A warp's cached rows, in tiles of 16, one for each pass. Even lanes of quad g get the score of a
 * tile's row g, and odd ones of g + 8. */
template <int TILES>
class CachedRows
{
public:
    /* Those with the places from `first` on among the scores of `row`. Places past the last repeat
     * it. */
    RQ_DEVICE void expand(int tile, const IndexArgs &a, size_t row, const RowInfo &info, int first)
    {
        const LayerState &state = a.state;
        const int visible = state.plan.visible(info.position);
        const int last = state.plan.scored(visible) - 1, t = lane_id() % QUAD;
        uint32_t words[2][2 * DEPTHS];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int j = a.scored_row(row, visible, min(first + lane_id() / QUAD + 8 * i, last));
            const uint4 codes = reinterpret_cast<const uint4 *>(state.index_codes(info, j))[t];
            float scale = rq_e8m0_to_float(state.index_scales(info, j)[t]);
            if constexpr (IN_FP8) {
                const float largest = lanes_max<QUAD>(scale);
                scale = scale / largest * FP8_HEADROOM;
                if (i == lane_id() % 2)
                    factors_[tile] = largest * state.index_factor;
            } else {
                scale *= state.index_factor;
            }
            const auto pair = [&](int n) {
                return __hmul2(e2m1_pair(word_of(codes, n / 4), n % 4), __float2half2_rn(scale));
            };
#pragma unroll
            for (int n = 0; n < 2 * DEPTHS; n++)
                words[i][n] =
                    IN_FP8 ? __nv_fp8x4_e4m3(pair(2 * n), pair(2 * n + 1)).__x : as_word(pair(n));
        }
#pragma unroll
        for (int d = 0; d < DEPTHS; d++)
            rows_[d][tile] = {words[0][2 * d], words[1][2 * d], words[0][2 * d + 1],
                              words[1][2 * d + 1]};
    }

    /* `out` is where this lane's score of the first tile goes. */
    template <int HEADS>
    RQ_DEVICE void score(float *out, uint32_t stage,
                         const float2 (&weights)[HEADS / MMA_COLS]) const
    {
        float dots[TILES][HEADS / 2] = {};
        pin_sums(dots);
        begin_products();
#pragma unroll
        for (int d = 0; d < DEPTHS; d++)
            if constexpr (IN_FP8)
                slab_product_fp8<HEADS>(dots[0], rows_[d][0], stage, d);
            else
                slab_product<HEADS>(dots, rows_[d], stage + d / 4 * HEADS * SLAB_LINE, d % 4);
        commit_products();
        await_products<0>();
        pin_sums(dots);

#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float sums[4] = {};
#pragma unroll
            for (int i = 0; i < HEADS / 2; i++)
                sums[i % 4] = fmaf(i % 2 ? weights[i / 4].y : weights[i / 4].x,
                                   fmaxf(dots[tile][i], 0), sums[i % 4]);
            const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
            const bool odd = lane_id() % 2;
            const float half =
                (odd ? lower : upper) + __shfl_xor_sync(ALL_LANES, odd ? upper : lower, 1);
            const float sum = half + __shfl_xor_sync(ALL_LANES, half, 2);
            if (lane_id() % QUAD < 2)
                out[tile * PASS_ROWS] = IN_FP8 ? sum * factors_[tile] : sum;
        }
    }

private:
    static_assert(TILES == 1 || !IN_FP8);

    Fragment rows_[DEPTHS][TILES];
    float factors_[TILES]; /* what FP8 set aside, of the row whose score this lane gets */
};

template <int PASSES, int HEADS>
__global__ void __launch_bounds__(THREADS, IN_FP8 ? 4 : 2)
    score_kernel(Turn turn, const __grid_constant__ IndexArgs a, Slice slice)
{
    using Ring = typename Stage<HEADS>::Ring;
    constexpr int SLAB_BYTES = HEADS * SLAB_LINE, WEIGHTS_AT = Stage<HEADS>::WEIGHTS_AT;
    extern __shared__ uint8_t dynamic[];
    turn.admit_next();

    const int first_token = blockIdx.y * slice.block_tokens;
    const int tokens = min(slice.block_tokens, slice.rows - first_token);
    const size_t first_row = slice.first_row + first_token;
    const RowInfo last = a.state.rows[first_row + tokens - 1];
    const int visible = a.state.plan.visible(last.position);
    const int first_j = blockIdx.x * PASSES * PASS_ROWS;
    if (visible <= a.state.plan.top_k || first_j >= a.state.plan.scored(visible)) {
        if (blockIdx.x == 0)
            turn.await();
        return;
    }

    /* Where a warp loads the queries itself, two passes share each load. */
    constexpr int TOGETHER = ASYNC_PRODUCTS ? 1 : RQ_MIN(PASSES, 2);
    CachedRows<TOGETHER> rows[PASSES / TOGETHER];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
        rows[pass / TOGETHER].expand(pass % TOGETHER, a, first_row, last,
                                     first_j + pass * PASS_ROWS + warp_id() * MMA_ROWS);
    turn.await();

    uint8_t *memory = align_slabs(dynamic);
    const Ring ring = {shared_address(memory)};
    const auto fill = [&](int token) {
        if (token >= tokens)
            return;
        const uint4 *from =
            static_cast<const uint4 *>(a.queries) + (first_row + token) * MOST_HEADS * HEAD_CHUNKS;
        const int chunk = threadIdx.x % HEAD_CHUNKS;
        const uint32_t to = ring.stage(token) + chunk / SLAB_CHUNKS * SLAB_BYTES +
                            slab_offset(threadIdx.x / HEAD_CHUNKS, chunk % SLAB_CHUNKS);
#pragma unroll
        for (int line = 0; line < HEADS; line += THREADS / HEAD_CHUNKS)
            copy_async(to + line * SLAB_LINE, from + line * HEAD_CHUNKS + threadIdx.x);
        if (threadIdx.x < HEADS / 4)
            copy_async(ring.stage(token) + WEIGHTS_AT + 16 * threadIdx.x,
                       a.weights + (first_row + token) * MOST_HEADS + 4 * threadIdx.x);
    };
    ring.start(fill);
#pragma unroll 1
    for (int token = 0; token < tokens; token++) {
        ring.await();
        ring.refill(token, fill);
        const float2 *stored =
            reinterpret_cast<const float2 *>(memory + (ring.stage(token) - ring.base) + WEIGHTS_AT);
        float2 weights[HEADS / MMA_COLS];
#pragma unroll
        for (int i = 0; i < HEADS / MMA_COLS; i++)
            weights[i] = stored[i * QUAD + lane_id() % QUAD];
        float *out = a.scores + static_cast<size_t>(first_token + token) * slice.pitch + first_j +
                     warp_id() * MMA_ROWS + lane_id() / QUAD + lane_id() % 2 * 8;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass += TOGETHER)
            rows[pass / TOGETHER].template score<HEADS>(out + pass * PASS_ROWS, ring.stage(token),
                                                        weights);
    }
}

/* A thread for each score. */
__global__ void __launch_bounds__(THREADS)
    exact_score_kernel(Turn turn, const __grid_constant__ IndexArgs a, Slice slice)
{
    turn.await();
    const size_t row = slice.first_row + blockIdx.y;
    const RowInfo info = a.state.rows[row];
    const int visible = a.state.plan.visible(info.position),
              place = blockIdx.x * THREADS + threadIdx.x;
    if (visible <= a.state.plan.top_k || place >= a.state.plan.scored(visible))
        return;
    const int j = a.scored_row(row, visible, place);
    const uint8_t *codes = a.state.index_codes(info, j), *scales = a.state.index_scales(info, j);
    float values[RQ_INDEX_DIM];
#pragma unroll
    for (int i = 0; i < RQ_INDEX_DIM; i++)
        values[i] = rq_e2m1_to_float(codes[i / 2] >> i % 2 * 4) *
                    rq_e8m0_to_float(scales[i / RQ_INDEX_BLOCK]);
    float score = 0;
    for (int head = 0; head < a.heads; head++) {
        const float *query =
            static_cast<const float *>(a.queries) + row * TOKEN_VALUES + head * RQ_INDEX_DIM;
        float dot = 0;
#pragma unroll
        for (int i = 0; i < RQ_INDEX_DIM; i++)
            dot = fmaf(query[i], values[i], dot);
        score = fmaf(a.weights[row * MOST_HEADS + head], fmaxf(dot, 0), score);
    }
    a.scores[static_cast<size_t>(blockIdx.y) * slice.pitch + place] = score;
}

/* Room for that many scores, in whole blocks. */
int score_pitch(int scored)
{
    return RQ_ROUND_UP(scored, PREFILL_PASSES * PASS_ROWS);
}

/* The most that a token at that position or an earlier one has. */
int most_scores(const Compression &plan, int position)
{
    const int visible = plan.visible(position);
    return plan.confined ? std::min(visible, plan.candidate_blocks * RQ_CANDIDATE_ROWS) : visible;
}

template <int PASSES, int HEADS>
void score(Queue &queue, const IndexArgs &args, Slice slice)
{
    const bool hopper = queue.card().hopper;
    const int stage_bytes = hopper ? Stage<HEADS, true>::BYTES : Stage<HEADS, false>::BYTES;
    const size_t ring_bytes =
        (slice.block_tokens == 1 ? 1 : Stage<HEADS>::Ring::stages(hopper)) * stage_bytes;
    const dim3 blocks(slice.pitch / (PASSES * PASS_ROWS),
                      RQ_CEIL_DIV(slice.rows, slice.block_tokens));
    queue.launch(score_kernel<PASSES, HEADS>, {blocks, THREADS, SLAB_ALIGNMENT + ring_bytes}, args,
                 slice);
}

template <int PASSES>
void score_and_select(Queue &queue, const IndexArgs &args, Slice slice, double mean_position)
{
    const Compression &plan = args.state.plan;
    const double each = most_scores(plan, static_cast<int>(mean_position));
    const double scores = slice.rows * each;
    queue.stage("index scores",
                RQ_CEIL_DIV(slice.rows, slice.block_tokens) * each *
                    (RQ_INDEX_CODE_BYTES + RQ_INDEX_SCALE_BYTES),
                2 * scores * args.heads * RQ_INDEX_DIM);
    if (args.state.exact)
        queue.launch(exact_score_kernel, {dim3(slice.pitch / THREADS, slice.rows), THREADS}, args,
                     slice);
    else if (args.heads <= FEW_HEADS)
        score<PASSES, FEW_HEADS>(queue, args, slice);
    else
        score<PASSES, MOST_HEADS>(queue, args, slice);
    queue.stage("top-k", scores * sizeof(float));
    top_k(queue, args, slice.first_row, slice.rows, slice.pitch);
    if (!plan.confined && plan.prunes(slice.pitch))
        top_blocks(queue, args, slice.first_row, slice.rows, slice.pitch);
}

/* For a span's rows from `first` up to `end`, in as few slices as the scores' memory allows. */
void select_rows(Queue &queue, const IndexArgs &args, Span span, int first, int end,
                 int block_tokens)
{
    for (int rows; first < end; first += rows) {
        const int pitch = score_pitch(most_scores(args.state.plan, span.position + end - 1));
        rows = std::min(
            {end - first, static_cast<int>(args.score_capacity / pitch), top_k_rows(pitch)});
        score_and_select<PREFILL_PASSES>(queue, args,
                                         {span.first_row + first, rows, block_tokens, pitch},
                                         span.position + first + rows / 2.0);
    }
}

} // namespace

size_t index_score_capacity(int max_rows, int most_scored)
{
    constexpr size_t MOST = size_t{1} << 27;
    return std::min(static_cast<size_t>(max_rows) * score_pitch(most_scored), MOST);
}

void round_index_queries(Queue &queue, const IndexArgs &args, int rows)
{
    queue.stage("index queries",
                2.0 * rows * args.heads * RQ_INDEX_DIM * args.raw_queries.value_bytes());
    const int heads = args.heads <= FEW_HEADS ? FEW_HEADS : MOST_HEADS;
    if (args.raw_queries.format == Format::F16_PAIRS)
        queue.launch(round_prefill_kernel, {dim3(rows, heads / FEW_HEADS), FEW_HEADS * QUAD}, args);
    else
        queue.launch(round_kernel, {dim3(rows, heads / ROUND_WARPS), ROUND_WARPS * WARP}, args);
}

void select_decode(Queue &queue, const IndexArgs &args, int rows, int reach, double mean_position)
{
    score_and_select<1>(queue, args, {0, rows, 1, score_pitch(most_scores(args.state.plan, reach))},
                        mean_position);
}

void select_prefill(Queue &queue, const IndexArgs &args, Span span)
{
    const Compression &plan = args.state.plan;
    const auto first_to_see_over = [&](int rows) {
        return std::clamp(plan.ratio * (rows + 1) - 1 - span.position, 0, span.rows);
    };
    const int first_confined =
        plan.confined ? first_to_see_over(plan.candidate_blocks * RQ_CANDIDATE_ROWS) : span.rows;
    /* A short span is cut finer, so that every SM has a few rounds of blocks. */
    constexpr int FEWEST_TOKENS = 16, WANTED_BLOCKS = 6;
    const int across = score_pitch(most_scores(plan, span.position + span.rows - 1)) /
                       (PREFILL_PASSES * PASS_ROWS);
    const int block_tokens =
        std::clamp(span.rows * across / (WANTED_BLOCKS * queue.card().processors), FEWEST_TOKENS,
                   PREFILL_TOKENS);
    select_rows(queue, args, span, first_to_see_over(plan.top_k), first_confined, block_tokens);
    select_rows(queue, args, span, first_confined, span.rows, 1);
}

} // namespace rq::cuda
