/* The indexer's scores: for each compressed row, the sum over heads of weight * max(0, query .
 * row).
 *
 * The cached rows are the tensor cores' left operand. A block expands its rows into registers once,
 * and then streams tokens past them, each a slab with a line for every head; so the sum over heads
 * stays within a quad, and no head's score reaches memory. Scores only select, so their common
 * factor 1 / sqrt(128 heads) is left out.
 *
 * Each token has its own candidates, so where only those are scored, a block takes a single token.
 */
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
constexpr int DEPTHS = RQ_INDEX_DIM / MMA_DEPTH;

/* A stage is one token: two slabs of queries, then the heads' weights. */
template <int HEADS>
struct Stage {
    static constexpr int SLAB_BYTES = HEADS * SLAB_LINE;
    static constexpr int WEIGHTS_AT = 2 * SLAB_BYTES;
    static constexpr int BYTES = WEIGHTS_AT + SLAB_ALIGNMENT;
    using Ring = SlabRing<BYTES>;
};

constexpr int PREFILL_PASSES = 4, PREFILL_TOKENS = 64;

/* Where a query keeps its value `col`. Lane t expands the word of eight codes q into the pairs
 * (0, 4), (1, 5), (2, 6) and (3, 7); as in F16_PAIRS, its pair i goes with the query's 4i + t. */
RQ_DEVICE int query_place(int col)
{
    const int t = col / LANE_COLS, i = col % LANE_COLS / GROUP_COLS * 4 + col % 4;
    return 2 * (QUAD * i + t) + col / 4 % 2;
}

/* A warp for each head of each row. */
RQ_DEVICE void round_item(Turn turn, Item item, const IndexArgs &a)
{
    turn.admit_next();
    const size_t row = item.x;
    const int head = item.y * ROUND_WARPS + warp_id();
    const bool real = head < a.heads;
    float2 turns[2], pairs[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int rope_pair = 2 * lane_id() + i - INDEX_FIRST_ROPE_PAIR;
        turns[i] = rope_pair < 0 ? float2{1, 0} : a.state.turns[row * RQ_ROPE_PAIRS + rope_pair];
    }
    const float weight = real ? a.raw_weights.row<float>(row)[head] : 0;
    turn.await();
#pragma unroll
    for (int i = 0; i < 2; i++)
        pairs[i] =
            real ? a.raw_queries.load(row, head * RQ_INDEX_DIM / 2 + 2 * lane_id() + i) : float2{};
    if (a.state.faults)
        a.state.faults->expect_finite(weight + pairs[0].x + pairs[0].y + pairs[1].x + pairs[1].y);
    const IndexCodes codes = round_for_index(rotated(pairs[0], turns[0]),
                                             rotated(pairs[1], turns[1]), a.state.plan.hadamard);

    const size_t first = row * TOKEN_VALUES + head * RQ_INDEX_DIM;
#pragma unroll
    for (int i = 0; i < INDEX_LANE_VALUES; i++) {
        const int col = INDEX_LANE_VALUES * lane_id() + i;
        if (a.state.exact)
            static_cast<float *>(a.queries)[first + col] = codes.value(i);
        else
            static_cast<__half *>(a.queries)[first + query_place(col)] =
                __float2half(codes.value(i));
    }
    if (lane_id() == 0)
        a.weights[row * MOST_HEADS + head] = weight;
}

__global__ void __launch_bounds__(ROUND_WARPS *WARP)
    round_kernel(Turn turn, const __grid_constant__ IndexArgs a)
{
    round_item(turn, Item::of_this_block(), a);
}

/* Which rows of the batch a launch scores. Block row y takes `block_tokens` of one sequence. */
struct Slice {
    int first_row, rows, block_tokens, pitch;
};

/* The warp's 16 cached rows: those with the places from `first` on among the scores of `row`.
 * Places past the last repeat it. */
RQ_DEVICE void expand_rows(Fragment (&rows)[DEPTHS], const IndexArgs &a, size_t row,
                           const RowInfo &info, int first)
{
    const LayerState &state = a.state;
    const int visible = state.plan.visible(info.position), last = state.plan.scored(visible) - 1;
    uint32_t pairs[2][LANE_COLS / 2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int j = a.scored_row(row, visible, min(first + lane_id() / QUAD + 8 * i, last));
        const int t = lane_id() % QUAD;
        const uint4 codes = reinterpret_cast<const uint4 *>(state.index_codes(info, j))[t];
        const __half2 scale =
            __float2half2_rn(rq_e8m0_to_float(state.index_scales(info, j)[t]) * state.index_factor);
#pragma unroll
        for (int pair = 0; pair < LANE_COLS / 2; pair++)
            pairs[i][pair] = as_word(__hmul2(e2m1_pair(word_of(codes, pair / 4), pair % 4), scale));
    }
#pragma unroll
    for (int d = 0; d < DEPTHS; d++)
        rows[d] = {pairs[0][2 * d], pairs[1][2 * d], pairs[0][2 * d + 1], pairs[1][2 * d + 1]};
}

/* Lanes 0 and 1 of quad g get the scores of the warp's rows g and g + 8. */
template <int HEADS>
RQ_DEVICE float score_rows(const Fragment (&rows)[DEPTHS], uint32_t stage,
                           const float2 (&weights)[HEADS / MMA_COLS])
{
    float dots[1][HEADS / 2] = {};
    pin_sums(dots);
    begin_products();
#pragma unroll
    for (int d = 0; d < DEPTHS; d++)
        slab_product<HEADS>(dots, {rows[d]}, stage + d / 4 * Stage<HEADS>::SLAB_BYTES, d % 4);
    commit_products();
    await_products<0>();
    pin_sums(dots);

    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++)
        sums[i % 4] =
            fmaf(i % 2 ? weights[i / 4].y : weights[i / 4].x, fmaxf(dots[0][i], 0), sums[i % 4]);
    const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
    const bool odd = lane_id() % 2;
    const float half = (odd ? lower : upper) + __shfl_xor_sync(ALL_LANES, odd ? upper : lower, 1);
    return half + __shfl_xor_sync(ALL_LANES, half, 2);
}

template <int PASSES, int HEADS>
RQ_DEVICE void score_item(Turn turn, Item item, const IndexArgs &a, Slice slice)
{
    using Ring = typename Stage<HEADS>::Ring;
    constexpr int SLAB_BYTES = Stage<HEADS>::SLAB_BYTES, WEIGHTS_AT = Stage<HEADS>::WEIGHTS_AT;
    extern __shared__ uint8_t dynamic[];
    turn.admit_next();

    const int first_token = item.y * slice.block_tokens;
    const int tokens = min(slice.block_tokens, slice.rows - first_token);
    const size_t first_row = slice.first_row + first_token;
    const RowInfo last = a.state.rows[first_row + tokens - 1];
    const int visible = a.state.plan.visible(last.position);
    const int first_j = item.x * PASSES * PASS_ROWS;
    if (visible <= a.state.plan.top_k || first_j >= a.state.plan.scored(visible)) {
        if (item.x == 0)
            turn.await();
        return;
    }

    Fragment rows[PASSES][DEPTHS];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
        expand_rows(rows[pass], a, first_row, last,
                    first_j + pass * PASS_ROWS + warp_id() * MMA_ROWS);
    turn.await();

    uint8_t *memory = Ring::align(dynamic);
    const Ring ring = {shared_address(memory)};
    const auto fill = [&](int token) {
        constexpr int LINE_CHUNKS = 2 * SLAB_CHUNKS;
        if (token >= tokens)
            return;
        const uint4 *from =
            static_cast<const uint4 *>(a.queries) + (first_row + token) * MOST_HEADS * LINE_CHUNKS;
        const int chunk = threadIdx.x % LINE_CHUNKS;
        const uint32_t to = ring.stage(token) + chunk / SLAB_CHUNKS * SLAB_BYTES +
                            slab_offset(threadIdx.x / LINE_CHUNKS, chunk % SLAB_CHUNKS);
#pragma unroll
        for (int line = 0; line < HEADS; line += THREADS / LINE_CHUNKS)
            copy_async(to + line * SLAB_LINE, from + line * LINE_CHUNKS + threadIdx.x);
        if (threadIdx.x < HEADS / 4)
            copy_async(ring.stage(token) + WEIGHTS_AT + 16 * threadIdx.x,
                       a.weights + (first_row + token) * MOST_HEADS + 4 * threadIdx.x);
    };
    ring.start(fill);
#pragma unroll 1
    for (int token = 0; token < tokens; token++) {
        ring.advance(token, fill);
        const float2 *stored =
            reinterpret_cast<const float2 *>(memory + (ring.stage(token) - ring.base) + WEIGHTS_AT);
        float2 weights[HEADS / MMA_COLS];
#pragma unroll
        for (int i = 0; i < HEADS / MMA_COLS; i++)
            weights[i] = stored[i * QUAD + lane_id() % QUAD];
        float *out = a.scores + static_cast<size_t>(first_token + token) * slice.pitch + first_j +
                     warp_id() * MMA_ROWS + lane_id() / QUAD + lane_id() % 2 * 8;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const float score = score_rows<HEADS>(rows[pass], ring.stage(token), weights);
            if (lane_id() % QUAD < 2)
                out[pass * PASS_ROWS] = score;
        }
    }
}

template <int PASSES, int HEADS>
__global__ void __launch_bounds__(THREADS)
    score_kernel(Turn turn, const __grid_constant__ IndexArgs a, Slice slice)
{
    score_item<PASSES, HEADS>(turn, Item::of_this_block(), a, slice);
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
    const size_t ring_bytes = slice.block_tokens == 1
                                  ? Stage<HEADS>::BYTES
                                  : Stage<HEADS>::Ring::bytes(queue.card().hopper);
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
    select_rows(queue, args, span, first_to_see_over(plan.top_k), first_confined, PREFILL_TOKENS);
    select_rows(queue, args, span, first_confined, span.rows, 1);
}

} // namespace rq::cuda
