/* From a row's projections to its latent, its window row and the rows of the groups that it ends.
 * A block does one of these jobs for one row, and a thread has one pair of values. */
#include "backend/cuda/primitives/memory.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = HEAD_PAIRS;
constexpr int BLOCKS_EACH =
    4; /* a large batch takes as many waits for memory as rounds of blocks */

enum Job { WINDOW, OPEN_GROUPS, LATENT, COMPRESS, COMPRESS_INDEX, BLANK_SELECTION };

RQ_DEVICE float2 pair_of(const float *values, size_t pair)
{
    return reinterpret_cast<const float2 *>(values)[pair];
}

RQ_DEVICE float squares(float2 v)
{
    return v.x * v.x + v.y * v.y;
}

RQ_DEVICE float2 normed(float2 v, float2 weight, float factor)
{
    return {v.x * factor * weight.x, v.y * factor * weight.y};
}

/* The RMS norm's factor for `count` values, given each thread's share of their squares. */
RQ_DEVICE float norm_factor(float share, int count, float eps)
{
    __shared__ float sums[THREADS / WARP];
    share = lanes_sum(share);
    if (lane_id() == 0)
        sums[warp_id()] = share;
    __syncthreads(); /* every warp's sum is there */
    float sum = 0;
#pragma unroll
    for (const float of_warp : sums)
        sum += of_warp;
    return rsqrtf(sum / count + eps);
}

RQ_DEVICE float2 turn_at(const LayerState &state, int position, int rope_pair)
{
    float2 turn;
    sincosf(position * state.rope_rates[rope_pair], &turn.y, &turn.x);
    return turn;
}

/* Rotates and packs a normed row. `turn` matters only to the last warp. */
RQ_DEVICE void store_row(uint8_t *row, float2 v, float2 turn, rq_row_format format, Faults *faults)
{
    if (faults && !has_rotary_apart(format)) /* no part of the row would carry a NaN on */
        faults->expect_finite(v.x + v.y);
    pack_row(row, threadIdx.x < FIRST_ROPE_PAIR ? v : rotated(v, turn), format);
}

RQ_DEVICE void store_window(Turn turn, const StoreArgs &a, size_t row, uint8_t *to)
{
    const float2 weight = pair_of(a.kv_norm, threadIdx.x);
    turn.await();
    const float2 rotation = a.state.turns[row * RQ_ROPE_PAIRS + lane_id()];
    const float2 v = pair_of(a.raw_kv, row * HEAD_PAIRS + threadIdx.x);
    store_row(to, normed(v, weight, norm_factor(squares(v), RQ_HEAD_DIM, a.norm_eps)), rotation,
              a.state.at.format, a.state.faults);
}

RQ_DEVICE void store_latent(Turn turn, const StoreArgs &a, size_t row)
{
    constexpr int HELD = 4; /* pairs that a thread keeps between its two passes; Pro needs 3 */
    const int pairs = a.q_rank / 2;
    const float *raw = a.raw_latent + row * a.q_rank;
    float2 weights[HELD], values[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        weights[i] = pair_of(a.q_norm, min(i * THREADS + threadIdx.x, pairs - 1));
    turn.await();
    float share = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        values[i] =
            i * THREADS + threadIdx.x < pairs ? pair_of(raw, i * THREADS + threadIdx.x) : float2{};
        share += squares(values[i]);
    }
    for (int pair = HELD * THREADS + threadIdx.x; pair < pairs; pair += THREADS)
        share += squares(pair_of(raw, pair));
    const float factor = norm_factor(share, a.q_rank, a.norm_eps);
#pragma unroll
    for (int i = 0; i < HELD; i++)
        if (i * THREADS + threadIdx.x < pairs)
            a.latent.store(row, i * THREADS + threadIdx.x, normed(values[i], weights[i], factor));
    for (int pair = HELD * THREADS + threadIdx.x; pair < pairs; pair += THREADS)
        a.latent.store(row, pair, normed(pair_of(raw, pair), pair_of(a.q_norm, pair), factor));
}

/* One compressor's tokens as a row sees them: in the batch, or else in the ring. */
struct Pool {
    const Compressor &weights;
    float *ring;
    size_t row;
    const RowInfo &info;
    const Compression &plan;
    int dim;

    RQ_DEVICE int span() const { return plan.overlaps ? 2 * dim : dim; }

    RQ_DEVICE float *slot(int position) const
    {
        return ring + static_cast<unsigned>(position) % plan.open_slots * 2 * span();
    }

    RQ_DEVICE const float *token(int position) const
    {
        const int back = info.position - position;
        return back <= info.before ? weights.pool + (row - back) * 2 * span() : slot(position);
    }

    /* Copies the row's own projections into the ring, unless a later row would replace them. */
    RQ_DEVICE void keep() const
    {
        if (info.after >= plan.open_slots)
            return;
        const float4 *from = reinterpret_cast<const float4 *>(token(info.position));
        for (int i = threadIdx.x; i < span() / 2; i += THREADS)
            reinterpret_cast<float4 *>(slot(info.position))[i] = from[i];
    }

    /* A long group is read a few members at a time, so they start on their way into L2 first. */
    RQ_DEVICE void prefetch() const
    {
        constexpr int LINE_VALUES = CACHE_LINE / sizeof(float);
        const int lines = span() / LINE_VALUES;
#pragma unroll 1
        for (int i = threadIdx.x; weights.ape && i < plan.ratio * lines; i += THREADS) {
            const float *projected = token(info.position - i / lines) + i % lines * LINE_VALUES;
            prefetch_line(weights.ape + i * LINE_VALUES);
            prefetch_line(projected);
            prefetch_line(projected + span());
        }
    }

    /* Two channels of the group that the row ends: a softmax over the members. */
    RQ_DEVICE float2 pooled(int pair) const
    {
        if (plan.ratio == 1)
            return pair_of(weights.pool + row * dim, pair);
        return plan.ratio == 2 ? pooled_two(pair) : pooled_many(pair);
    }

    /* V4.1's pairs, which have no `ape`. */
    RQ_DEVICE float2 pooled_two(int pair) const
    {
        const float *first = token(info.position - 1), *second = token(info.position);
        const float2 a = pair_of(first, pair), a_gate = pair_of(first + dim, pair);
        const float2 b = pair_of(second, pair), b_gate = pair_of(second + dim, pair);
        const auto mean = [](float a, float a_gate, float b, float b_gate) {
            const float largest = fmaxf(a_gate, b_gate);
            const float a_weight = expf(a_gate - largest), b_weight = expf(b_gate - largest);
            return (a_weight * a + b_weight * b) / (a_weight + b_weight);
        };
        return {mean(a.x, a_gate.x, b.x, b_gate.x), mean(a.y, a_gate.y, b.y, b_gate.y)};
    }

    /* V4's groups, eight members at a time. */
    RQ_DEVICE float2 pooled_many(int pair) const
    {
        constexpr int RUN = 8; /* divides the number of members */
        const int ratio = plan.ratio, own_first = info.position + 1 - ratio;
        float largest[2] = {-INFINITY, -INFINITY}, total[2] = {}, sum[2] = {};
        for (int first = own_first - (plan.overlaps ? ratio : 0); first <= info.position;
             first += RUN) {
            float values[2][RUN], gates[2][RUN];
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                /* The earlier group lends its first half, and the row's own group its second. */
                const int at = pair + (plan.overlaps && first + i >= own_first ? dim / 2 : 0);
                const float *projected = token(max(first + i, 0));
                const float2 value = pair_of(projected, at), gate = pair_of(projected + span(), at);
                const float2 ape = pair_of(weights.ape + (first + i & ratio - 1) * span(), at);
                values[0][i] = value.x, values[1][i] = value.y;
                gates[0][i] = first + i < 0 ? -INFINITY : gate.x + ape.x;
                gates[1][i] = first + i < 0 ? -INFINITY : gate.y + ape.y;
            }
#pragma unroll
            for (int c = 0; c < 2; c++) {
                const float before = largest[c];
#pragma unroll
                for (int i = 0; i < RUN; i++)
                    largest[c] = fmaxf(largest[c], gates[c][i]);
                total[c] *= __expf(before - largest[c]);
                sum[c] *= __expf(before - largest[c]);
#pragma unroll
                for (int i = 0; i < RUN; i++) {
                    const float weight = __expf(gates[c][i] - largest[c]);
                    total[c] += weight;
                    sum[c] += weight * values[c][i];
                }
            }
        }
        return {sum[0] / total[0], sum[1] / total[1]};
    }
};

RQ_DEVICE void compress(Turn turn, const StoreArgs &a, const Pool &pool)
{
    const int j = pool.info.position / pool.plan.ratio;
    uint8_t *to = a.state.compressed_row(pool.info, j);
    const float2 weight = pair_of(pool.weights.norm, threadIdx.x);
    const float2 rotation = turn_at(a.state, j * pool.plan.ratio, lane_id());
    pool.prefetch();
    turn.await();
    float2 v = pool.pooled(threadIdx.x);
    v = normed(v, weight, norm_factor(squares(v), RQ_HEAD_DIM, a.norm_eps));
    if (a.pooled.stride)
        a.pooled.store(pool.row, threadIdx.x, v);
    store_row(to, v, rotation, a.state.at.compressed_format, a.state.faults);
}

/* The index row of the group that a row ends. The first two warps `read` a pair each, and the first
 * of them rounds the row. */
template <class Read>
RQ_DEVICE void store_index_row(Turn turn, const LayerState &state, const RowInfo &info,
                               const float *norm, float norm_eps, Read read)
{
    __shared__ float2 vector[RQ_INDEX_DIM / 2];
    const int j = info.position / state.plan.ratio, pair = threadIdx.x % (RQ_INDEX_DIM / 2);
    const bool working = pair == threadIdx.x;
    uint8_t *codes_to = state.index_codes(info, j), *scales_to = state.index_scales(info, j);
    const float2 weight = pair_of(norm, pair);
    const float2 rotation = turn_at(state, j * state.plan.ratio, lane_id());
    turn.await();
    float2 v = working ? read(pair) : float2{};
    v = normed(v, weight, norm_factor(squares(v), RQ_INDEX_DIM, norm_eps));
    if (state.faults)
        state.faults->expect_finite(v.x + v.y);
    if (working)
        vector[pair] = pair < INDEX_FIRST_ROPE_PAIR ? v : rotated(v, rotation);
    __syncthreads(); /* the vector is whole */
    if (warp_id() != 0)
        return;
    const IndexCodes codes =
        round_for_index(vector[2 * lane_id()], vector[2 * lane_id() + 1], state.plan.hadamard);
    reinterpret_cast<uint16_t *>(codes_to)[lane_id()] = codes.nibbles;
    if (lane_id() % INDEX_BLOCK_LANES == 0)
        scales_to[lane_id() / INDEX_BLOCK_LANES] = codes.scale;
}

RQ_DEVICE bool ends_group(const LayerState &state, const RowInfo &info)
{
    return ((info.position + 1) & (state.plan.ratio - 1)) == 0;
}

/* With `to_rings`, the first two jobs write the rings. */
__global__ void __launch_bounds__(THREADS, BLOCKS_EACH)
    store_kernel(Turn turn, const __grid_constant__ StoreArgs a, bool to_rings)
{
    turn.admit_next();
    const size_t row = blockIdx.x;
    const LayerState &state = a.state;
    const RowInfo info = state.rows[row];
    const auto ring = [&](size_t at) { return reinterpret_cast<float *>(state.tail(info) + at); };
    const Pool pool = {a.compressor, ring(state.at.open), row, info, state.plan, RQ_HEAD_DIM};
    const Pool index_pool = {a.index_compressor, ring(state.at.index_open), row, info, state.plan,
                             RQ_INDEX_DIM};
    const bool compresses = a.compressor.norm, indexed = a.index_compressor.norm;
    const bool ends = compresses && ends_group(state, info);

    if (blockIdx.y == WINDOW && !to_rings) {
        store_window(turn, a, row, state.window_row(row, info, info.position));
    } else if (blockIdx.y == WINDOW && info.after < RQ_WINDOW_SLOTS) {
        store_window(turn, a, row, state.window_slot(info, info.position));
    } else if (blockIdx.y == OPEN_GROUPS && to_rings && compresses) {
        turn.await();
        pool.keep();
        if (indexed)
            index_pool.keep();
    } else if (blockIdx.y == BLANK_SELECTION) {
        turn.await();
        for (int i = threadIdx.x; i < state.plan.top_k; i += THREADS)
            state.selection[row * state.plan.top_k + i] = BLANK;
    } else if (blockIdx.y == LATENT) {
        store_latent(turn, a, row);
    } else if (blockIdx.y == COMPRESS && ends) {
        compress(turn, a, pool);
    } else if (blockIdx.y == COMPRESS && a.pooled.stride) {
        turn.await();
        a.pooled.store(row, threadIdx.x, {});
    } else if (blockIdx.y == COMPRESS_INDEX && ends && indexed) {
        store_index_row(turn, state, info, a.index_compressor.norm, a.norm_eps,
                        [&](int pair) { return index_pool.pooled_many(pair); });
    }
}

__global__ void __launch_bounds__(THREADS)
    store_index_kernel(Turn turn, const __grid_constant__ StoreIndexArgs a)
{
    turn.admit_next();
    const size_t row = blockIdx.x;
    const RowInfo info = a.state.rows[row];
    if (!ends_group(a.state, info))
        return turn.await();
    store_index_row(turn, a.state, info, a.norm, a.norm_eps,
                    [&](int pair) { return pair_of(a.raw_rows + row * RQ_INDEX_DIM, pair); });
}

} // namespace

void store_index(Queue &queue, const StoreIndexArgs &args, int rows)
{
    queue.launch(store_index_kernel, {rows, THREADS}, args);
}

void store(Queue &queue, const StoreArgs &args, int rows)
{
    const Job last = args.selects ? BLANK_SELECTION : COMPRESS_INDEX;
    queue.launch(store_kernel, {dim3(rows, last + 1), THREADS}, args, !args.state.fresh);
}

void commit(Queue &queue, const StoreArgs &args, int rows)
{
    queue.launch(store_kernel, {dim3(rows, OPEN_GROUPS + 1), THREADS}, args, true);
}

} // namespace rq::cuda
