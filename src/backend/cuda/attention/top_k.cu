/* The indexer's choices: the best scores of a row, or its best blocks, in rising order of position.
 *
 * One block selects among up to tens of thousands of scores. A decode step cannot wait for it to go
 * through more, so there a block takes each *section* of a long row, and one more then selects
 * among the sections' winners. They stay in order throughout, so ties fall the same way.
 */
#include <climits>

#include "backend/cuda/primitives/radix_select.cuh"
#include "backend/cuda/primitives/tensor_core.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int PLACE_BITS = 20;
static_assert(RQ_MAX_CONTEXT <= 1 << PLACE_BITS);

constexpr int SECTION = 1 << 14;
constexpr int SECTIONS_ABOVE = 4 * SECTION;
constexpr int LONGEST_WHOLE = 1 << 18; /* a block has a bit of shared memory for each score */

enum class Round { WHOLE, SECTIONS, FINAL };

/* What a launch chooses among. */
struct Choice {
    bool blocks;         /* of candidates, and not rows */
    const float *scores; /* [rows from `first_row` on][pitch] */
    int first_row, pitch;
    int wanted;
    int32_t *out; /* [all rows][wanted] */
};

/* Below the score comes its place, inverted: no two keys are equal, and of two equal scores the
 * earlier wins. The passes over the place run only if scores do tie. */
RQ_DEVICE uint64_t score_key(float score, int place)
{
    return static_cast<uint64_t>(order_key(score)) << 32 | ~static_cast<uint32_t>(place)
                                                               << (32 - PLACE_BITS);
}

/* The few scores that can be among the best, in no order. */
struct Shortlist {
    static constexpr int ROOM = 4 * SELECT_THREADS;
    static constexpr int MOST_WANTED = 2 * SELECT_THREADS / QUAD;

    struct alignas(8) Entry {
        float score;
        int place;
    };

    Entry entries[ROOM];
    float floors[WARP];
    unsigned length; /* it is of no use if that passes ROOM */

    /* The whole block calls it. */
    RQ_DEVICE void draw_up(const float *scores, int count)
    {
        if (threadIdx.x == 0)
            length = 0;
        const float floor = find_floor(scores, count);
        for (int first = 0; first < count; first += Floats::BLOCK_COUNT) {
            const Floats batch(scores, count, first);
            unsigned mine = 0;
            batch.visit([&](float score, int) { mine += score >= floor; });
            const unsigned end = lanes_prefix_sum(mine);
            const unsigned start = lane_id() == WARP - 1 ? atomicAdd(&length, end) : 0;
            const unsigned own_end = __shfl_sync(ALL_LANES, start, WARP - 1) + end;
            Entry *next = entries + own_end - mine;
            if (own_end <= ROOM)
                batch.visit([&](float score, int place) {
                    if (score >= floor)
                        *next++ = {score, place};
                });
        }
        __syncthreads(); /* the list is whole */
    }

private:
    /* A score that two threads of every quad reach, and so MOST_WANTED in all. Of scores in no
     * particular order, about 2,400 reach it. */
    RQ_DEVICE float find_floor(const float *scores, int count)
    {
        float best = -INFINITY;
        for (int first = 0; first < count; first += Floats::BLOCK_COUNT)
            Floats(scores, count, first).visit([&](float score, int) {
                best = fmaxf(best, score);
            });
        const auto across = [](float x, int distance) {
            return __shfl_xor_sync(ALL_LANES, x, distance);
        };
        const float upper = fmaxf(best, across(best, 1)), lower = fminf(best, across(best, 1));
        const float second = fmaxf(fminf(upper, across(upper, 2)), fmaxf(lower, across(lower, 2)));
        const uint32_t least = __reduce_min_sync(ALL_LANES, order_key(second));
        if (lane_id() == 0)
            floors[warp_id()] = from_order_key(least);
        __syncthreads(); /* every warp's floor is there, and the length is 0 */
        return from_order_key(__reduce_min_sync(ALL_LANES, order_key(floors[lane_id()])));
    }
};

/* Sets the bits of the `wanted` best of the scores that visit(f) gives to f(score, place). */
template <class Visit>
RQ_DEVICE void mark_best(SelectMemory &memory, int wanted, uint32_t *chosen, Visit visit)
{
    const uint64_t threshold = radix_select(memory, wanted, 32 + PLACE_BITS, [&](auto add) {
        visit([&](float score, int place) { add(score_key(score, place), 1); });
    });
    visit([&](float score, int place) {
        if (score_key(score, place) >= threshold)
            atomicOr(&chosen[place / 32], 1U << place % 32);
    });
    __syncthreads(); /* every choice is marked */
}

/* Calls emit(rank in order of place, place) for the `wanted` best of `count` scores, or for all.
 * `chosen` is a cleared bit for each. */
template <class Emit>
RQ_DEVICE void select(const float *scores, int count, int wanted, uint32_t *chosen, Emit emit)
{
    __shared__ SelectMemory memory;
    __shared__ Shortlist list;
    const bool lists = count > Shortlist::ROOM && wanted <= Shortlist::MOST_WANTED;
    if (lists)
        list.draw_up(scores, count);
    /* Ties can make it too long, and NaN too short. */
    if (const int length = lists ? list.length : 0; length >= wanted && length <= Shortlist::ROOM)
        mark_best(memory, wanted, chosen, [&](auto f) {
#pragma unroll 1
            for (int i = threadIdx.x; i < length; i += SELECT_THREADS)
                f(list.entries[i].score, list.entries[i].place);
        });
    else
        mark_best(memory, wanted, chosen, [&](auto f) { visit_floats(scores, count, f); });

    const int words = RQ_CEIL_DIV(count, 32), share = RQ_CEIL_DIV(words, SELECT_THREADS);
    const int first = threadIdx.x * share, last = min(first + share, words);
    unsigned mine = 0, total;
#pragma unroll 1
    for (int i = first; i < last; i++)
        mine += __popc(chosen[i]);
    int rank = block_prefix_sum(mine, &total, memory.partial);
#pragma unroll 1
    for (int i = first; i < last; i++)
        for (uint32_t bits = chosen[i]; bits; bits &= bits - 1)
            emit(rank++, 32 * i + __ffs(bits) - 1);
}

/* An SM of the data-centre cards holds 2,048 threads, and one of the others 1,536. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int BLOCKS_EACH = 2;
#else
constexpr int BLOCKS_EACH = 1;
#endif

__global__ void __launch_bounds__(SELECT_THREADS, BLOCKS_EACH)
    top_k_kernel(Turn turn, const __grid_constant__ IndexArgs a, Choice c, Round round)
{
    extern __shared__ uint32_t chosen[];
    turn.admit_next();

    const size_t row = c.first_row + blockIdx.x;
    const int k = c.wanted, visible = a.state.plan.visible(a.state.rows[row].position);
    const int all =
        c.blocks ? RQ_CEIL_DIV(visible, RQ_CANDIDATE_ROWS) : a.state.plan.scored(visible);
    const int first = blockIdx.y * SECTION;
    const size_t winners_at = blockIdx.x * a.winner_capacity + blockIdx.y * k;
    const float *scores = round == Round::FINAL
                              ? a.winner_scores + winners_at
                              : c.scores + static_cast<size_t>(blockIdx.x) * c.pitch + first;
    const int count = round == Round::WHOLE      ? all
                      : round == Round::SECTIONS ? min(all - first, SECTION)
                                                 : all / SECTION * k + min(all % SECTION, k);
    for (int i = threadIdx.x; i * 32 < count; i += SELECT_THREADS)
        chosen[i] = 0;
    turn.await();
    if ((c.blocks ? all : visible) <= k || count <= 0)
        return;

    select(scores, count, k, chosen, [&](int rank, int place) {
        if (round == Round::SECTIONS) {
            a.winner_scores[winners_at + rank] = scores[place];
            a.winner_rows[winners_at + rank] = first + place;
            return;
        }
        place = round == Round::FINAL ? a.winner_rows[winners_at + place] : place;
        post(c.out + row * k + rank, static_cast<uint32_t>(a.scored_row(row, visible, place)));
    });
}

constexpr int BLOCK_THREADS = 256;

/* A thread for each block of candidates. Its score is its best row's, and the newest always wins.
 */
__global__ void __launch_bounds__(BLOCK_THREADS)
    block_scores_kernel(Turn turn, const __grid_constant__ IndexArgs a, int first_row, int pitch)
{
    static_assert(RQ_CANDIDATE_ROWS == 2 * 4);
    turn.admit_next();
    const int visible = a.state.plan.visible(a.state.rows[first_row + blockIdx.y].position);
    const int block = blockIdx.x * BLOCK_THREADS + threadIdx.x,
              newest = (visible - 1) / RQ_CANDIDATE_ROWS;
    turn.await();
    if (!a.state.plan.prunes(visible) || block > newest)
        return;
    const size_t at = static_cast<size_t>(blockIdx.y) * (pitch / RQ_CANDIDATE_ROWS) + block;
    const auto best = [&](int half) {
        const float4 v = reinterpret_cast<const float4 *>(a.scores)[2 * at + half];
        return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w));
    };
    a.block_scores[at] = block == newest ? INFINITY : fmaxf(best(0), best(1));
}

void choose(Queue &queue, const IndexArgs &args, const Choice &choice, int rows)
{
    const auto launch = [&](Round round, int sections, int count) {
        const size_t shared_bytes = RQ_CEIL_DIV(count, 32) * sizeof(uint32_t);
        queue.launch(top_k_kernel, {dim3(rows, sections), SELECT_THREADS, shared_bytes}, args,
                     choice, round);
    };
    if (choice.pitch <= SECTIONS_ABOVE || rows > RQ_DECODE_ROWS)
        return launch(Round::WHOLE, 1, choice.pitch);
    launch(Round::SECTIONS, RQ_CEIL_DIV(choice.pitch, SECTION), SECTION);
    launch(Round::FINAL, 1, top_k_winner_capacity(choice.pitch, choice.wanted));
}

} // namespace

int top_k_winner_capacity(int count, int wanted)
{
    return RQ_ROUND_UP(RQ_CEIL_DIV(count, SECTION) * wanted, 4);
}

int top_k_rows(int pitch)
{
    return pitch > LONGEST_WHOLE ? RQ_DECODE_ROWS : INT_MAX;
}

void top_k(Queue &queue, const IndexArgs &args, int first_row, int rows, int pitch)
{
    choose(queue, args,
           {false, args.scores, first_row, pitch, args.state.plan.top_k, args.selection}, rows);
}

void top_blocks(Queue &queue, const IndexArgs &args, int first_row, int rows, int pitch)
{
    const int blocks = pitch / RQ_CANDIDATE_ROWS;
    queue.launch(block_scores_kernel,
                 {dim3(RQ_CEIL_DIV(blocks, BLOCK_THREADS), rows), BLOCK_THREADS}, args, first_row,
                 pitch);
    choose(queue, args,
           {true, args.block_scores, first_row, blocks, args.state.plan.candidate_blocks,
            args.candidates},
           rows);
}

} // namespace rq::cuda
