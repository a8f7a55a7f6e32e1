/* The first kernel turns logits into values, and draws among them all. Without filters, that is the
 * result.
 *
 * A token's noise does not depend on the others, so that winner also stands if the filters keep it,
 * as they mostly do. Finding out takes a single pass, which the second kernel's blocks share. Only
 * if it is in doubt does the third find the least value that the filters keep, which takes one
 * block several passes, and the fourth draw again. */
#include "backend/cuda/sampling/draw.cuh"

#include "backend/cuda/primitives/radix_select.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 256;
constexpr size_t CANDIDATE_BYTES = RQ_MAX_LOGIT_ROWS * DRAW_BLOCKS * sizeof(uint64_t);

/* Probabilities are counted in these parts, so that they can be summed as integers. */
constexpr float CERTAINTY = 0x1p31F;

struct Draws {
    Operand logits;
    DrawMemory memory;
    uint64_t *candidates; /* [row][DRAW_BLOCKS] */
    Faults *faults;
    Draw rows[RQ_MAX_LOGIT_ROWS];

    RQ_DEVICE float *values(size_t row) const
    {
        return memory.values + row * logit_pitch(memory.vocab);
    }
};

size_t mask_bytes(int vocab)
{
    return RQ_CEIL_DIV(vocab, 32) * sizeof(uint32_t);
}

/* Enough for every row's mask and thousands of adjustments each, or for one row's worst case. */
size_t list_bytes(int vocab)
{
    return RQ_MAX_LOGIT_ROWS * mask_bytes(vocab) + 4 * sizeof(rq_adjustment) * vocab;
}

/* The tokens of one block. */
struct Share {
    int first, last;

    RQ_DEVICE explicit Share(int vocab)
        : first(vocab * blockIdx.x / DRAW_BLOCKS), last(vocab * (blockIdx.x + 1) / DRAW_BLOCKS)
    {
    }
};

/* Every thread gets the result over the block. `combine` reduces over a warp. Unless the block has
 * a warp for each lane, T{} must change nothing. */
template <class T, class Combine>
RQ_DEVICE T block_reduce(T x, Combine combine)
{
    __shared__ T partial[WARP];
    x = combine(x);
    __syncthreads(); /* an earlier call is done with the array */
    if (lane_id() == 0)
        partial[warp_id()] = x;
    __syncthreads(); /* every warp's result is there */
    return combine(lane_id() < blockDim.x / WARP ? partial[lane_id()] : T{});
}

/* The block's candidate, among its values of row y whose order key is `floor` or more. */
RQ_DEVICE uint64_t choose(const Draws &all, uint32_t floor)
{
    const Draw &d = all.rows[blockIdx.y];
    const Share share(all.memory.vocab);
    uint64_t mine = 0;
#pragma unroll 8
    for (int token = share.first + threadIdx.x; token < share.last; token += THREADS) {
        const float value = all.values(blockIdx.y)[token];
        const uint32_t key =
            order_key(d.temperature > 0 ? value + rq_draw_noise(d.key, token) : value);
        if (order_key(value) >= floor)
            mine = max(mine, static_cast<uint64_t>(key) << 32 | ~static_cast<uint32_t>(token));
    }
    return block_reduce(mine, best_of_lanes);
}

/* In arrays of [row][DRAW_BLOCKS]. */
RQ_DEVICE int own_place()
{
    return blockIdx.y * DRAW_BLOCKS + blockIdx.x;
}

__global__ void __launch_bounds__(THREADS) draw_kernel(Turn turn, const __grid_constant__ Draws all)
{
    turn.admit_next();
    turn.await();
    const Draw &d = all.rows[blockIdx.y];
    const Share share(all.memory.vocab);
    const float *logits = all.logits.row<float>(blockIdx.y);
    const auto set = [&](int token, float logit) {
        const bool allowed = !d.allowed || d.allowed[token / 32] >> token % 32 & 1;
        all.values(blockIdx.y)[token] =
            allowed ? fmaxf(d.temperature > 0 ? logit / d.temperature : logit, -INFINITY)
                    : -INFINITY;
    };
    float largest = 0;
#pragma unroll 8
    for (int token = share.first + threadIdx.x; token < share.last; token += THREADS) {
        const float logit = __ldcg(logits + token);
        largest = max_or_nan(largest, fabsf(logit));
        set(token, logit);
    }
    if (all.faults)
        all.faults->expect_finite(largest);
    __syncthreads(); /* the adjusted values replace the plain ones */
    for (int i = threadIdx.x; i < d.adjustment_count; i += THREADS) {
        const rq_adjustment by = d.adjustments[i];
        if (by.token >= share.first && by.token < share.last)
            set(by.token, rq_adjusted(logits[by.token], by));
    }
    __syncthreads(); /* the values are final */
    const uint64_t candidate = choose(all, 0);
    if (threadIdx.x == 0)
        all.candidates[own_place()] = all.memory.unfiltered[own_place()] = candidate;
}

RQ_DEVICE Tally joined(const Tally &a, const Tally &b)
{
    return {a.mass + b.mass, a.mass_above + b.mass_above, a.count_above + b.count_above,
            fmaxf(a.largest_mass, b.largest_mass)};
}

RQ_DEVICE Tally tally_of_lanes(Tally t)
{
    return {lanes_sum(t.mass), lanes_sum(t.mass_above), lanes_sum(t.count_above),
            lanes_max(t.largest_mass)};
}

__global__ void __launch_bounds__(THREADS)
    tally_kernel(Turn turn, const __grid_constant__ Draws all)
{
    turn.admit_next();
    turn.await();
    if (!all.rows[blockIdx.y].filtered)
        return;
    const float *values = all.values(blockIdx.y);
    const float won = values[winner(all.memory.unfiltered + blockIdx.y * DRAW_BLOCKS)];
    const Share share(all.memory.vocab);
    Tally tally = {};
#pragma unroll 8
    for (int token = share.first + threadIdx.x; token < share.last; token += THREADS) {
        const float mass = __expf(values[token] - won);
        const bool above = values[token] > won;
        tally = joined(tally, {mass, above ? mass : 0, above ? 1.0F : 0, mass});
    }
    tally = block_reduce(tally, tally_of_lanes);
    if (threadIdx.x == 0)
        all.memory.tallies[own_place()] = tally;
}

/* Whether the filters keep the winner, by more than rounding could change. The top k, if they
 * include it, hold at least its mass and that above it. */
RQ_DEVICE bool surely_keeps(const Draw &d, const Tally *tallies)
{
    constexpr float MARGIN = 1.001F;
    const Tally t = tally_of_lanes(joined(tallies[lane_id()], tallies[WARP + lane_id()]));
    return (d.top_k == 0 || t.count_above < d.top_k) &&
           MARGIN * t.mass_above < d.top_p * (d.top_k ? t.mass_above + 1 : t.mass) &&
           MARGIN * d.min_p * t.largest_mass < 1;
}

/* The order key of the least value that the filters keep. The whole block calls it. */
RQ_DEVICE uint32_t find_floor(const Draw &d, const float *values, int vocab)
{
    static_assert(SELECT_THREADS == WARP * WARP);
    __shared__ SelectMemory memory;
    uint32_t floor = 0;
    const auto visit_kept = [&](auto f) {
        visit_floats(values, vocab, [&](float value, int) {
            if (order_key(value) >= floor)
                f(value);
        });
    };
    const auto raise_floor = [&](unsigned needed, auto weight) {
        const uint64_t threshold = radix_select(memory, needed, 32, [&](auto count) {
            visit_kept([&](float value) {
                count(static_cast<uint64_t>(order_key(value)) << 32, weight(value));
            });
        });
        floor = max(floor, static_cast<uint32_t>(threshold >> 32));
    };

    if (d.top_k > 0)
        raise_floor(d.top_k, [](float) { return 1U; });
    float largest = -INFINITY;
    visit_kept([&](float value) { largest = fmaxf(largest, value); });
    largest = block_reduce(largest, [](float x) { return lanes_max(x); });
    if (d.top_p < 1) {
        float total = 0;
        visit_kept([&](float value) { total += __expf(value - largest); });
        const float parts = CERTAINTY / block_reduce(total, [](float x) { return lanes_sum(x); });
        raise_floor(max(__float2uint_ru(d.top_p * CERTAINTY), 1U),
                    [&](float value) { return __float2uint_rn(__expf(value - largest) * parts); });
    }
    return d.min_p > 0 ? max(floor, order_key(largest + logf(d.min_p))) : floor;
}

/* A block for each row. */
__global__ void __launch_bounds__(SELECT_THREADS)
    floor_kernel(Turn turn, const __grid_constant__ Draws all)
{
    turn.admit_next();
    turn.await();
    const int row = blockIdx.x;
    const Draw &d = all.rows[row];
    const bool stands = !d.filtered || surely_keeps(d, all.memory.tallies + row * DRAW_BLOCKS);
    const uint32_t floor = stands ? 0 : find_floor(d, all.values(row), all.memory.vocab);
    if (threadIdx.x == 0)
        all.memory.floors[row] = floor;
}

__global__ void __launch_bounds__(THREADS)
    redraw_kernel(Turn turn, const __grid_constant__ Draws all)
{
    turn.admit_next();
    turn.await();
    const uint32_t floor = all.memory.floors[blockIdx.y];
    if (floor == 0)
        return;
    const uint64_t candidate = choose(all, floor);
    if (threadIdx.x == 0)
        all.candidates[own_place()] = candidate;
}

} // namespace

void DrawMemory::plan(Arena &arena, int vocabulary)
{
    vocab = vocabulary;
    values = arena.take<float>(static_cast<size_t>(RQ_MAX_LOGIT_ROWS) * logit_pitch(vocab));
    unfiltered = arena.take<uint64_t>(RQ_MAX_LOGIT_ROWS * DRAW_BLOCKS);
    tallies = arena.take<Tally>(RQ_MAX_LOGIT_ROWS * DRAW_BLOCKS);
    floors = arena.take<uint32_t>(RQ_MAX_LOGIT_ROWS);
    lists = arena.take<uint8_t>(list_bytes(vocab));
}

size_t DrawMemory::pinned_bytes() const
{
    return CANDIDATE_BYTES + list_bytes(vocab);
}

Drawing::Drawing(Queue &queue, const DrawMemory &memory, uint8_t *pinned, const rq_draw *draws,
                 int count)
    : queue_(queue), memory_(memory), draws_(draws)
{
    const int vocab = memory.vocab;
    size_t used = 0;
    const auto list = [&](const void *from, size_t bytes) -> const void * {
        if (!from || !bytes)
            return nullptr;
        memcpy(pinned + used, from, bytes);
        used += bytes;
        return memory.lists + used - bytes;
    };
    for (; count_ < count; count_++) {
        const rq_draw &d = draws[count_];
        const size_t adjustment_bytes = d.adjustment_count * sizeof(rq_adjustment);
        if (used + adjustment_bytes + mask_bytes(vocab) > list_bytes(vocab))
            break;
        const int top_k = d.top_k < vocab ? d.top_k : 0;
        rows_[count_] = {d.temperature,
                         d.top_p,
                         d.min_p,
                         top_k,
                         0,
                         static_cast<const rq_adjustment *>(list(d.adjustments, adjustment_bytes)),
                         static_cast<const uint32_t *>(list(d.allowed, mask_bytes(vocab))),
                         d.adjustment_count,
                         d.temperature > 0 && (top_k > 0 || d.top_p < 1 || d.min_p > 0)};
    }
    if (used)
        queue.copy(memory.lists, pinned, used);
}

void Drawing::launch(Operand logits, int ahead, uint64_t *candidates, Faults *faults) const
{
    Draws all = {logits, memory_, candidates, faults};
    for (int i = 0; i < count_; i++) {
        all.rows[i] = rows_[i];
        all.rows[i].key = rq_draw_key(draws_[i].seed, draws_[i].position + ahead);
    }
    const Grid shares = {dim3(DRAW_BLOCKS, count_), THREADS};
    queue_.stage("draw", 1.0 * count_ * memory_.vocab * sizeof(float));
    queue_.launch(draw_kernel, shares, all);
    if (std::none_of(rows_, rows_ + count_, [](const Draw &d) { return d.filtered; }))
        return;
    queue_.launch(tally_kernel, shares, all);
    queue_.launch(floor_kernel, {count_, SELECT_THREADS}, all);
    queue_.launch(redraw_kernel, shares, all);
}

/* The candidates go straight to the host, where they follow the lists. */
rq_status draw(Queue &queue, const DrawMemory &memory, uint8_t *pinned, Operand logits,
               int32_t *tokens, const rq_draw *draws, int count, rq_error *err)
{
    uint64_t *candidates = reinterpret_cast<uint64_t *>(pinned + list_bytes(memory.vocab));
    for (int done = 0; done < count;) {
        const Drawing drawing(queue, memory, pinned, draws + done, count - done);
        drawing.launch(logits.from_row(done), 0, candidates, queue.faults());
        queue.pause();
        RQ_TRY(queue.finish(err));
        for (int i = 0; i < drawing.count(); i++) {
            const uint64_t *row = candidates + i * DRAW_BLOCKS;
            tokens[done++] = candidate_token(*std::max_element(row, row + DRAW_BLOCKS));
        }
    }
    return RQ_OK;
}

} // namespace rq::cuda
