/* The indexer's choice: the top_k best scores of a row, in rising order of position.
 *
 * One block selects among up to tens of thousands of scores. A decode step cannot wait for it to go
 * through more, so there a block takes each *section* of a long row, and one more then selects
 * among the sections' winners. They stay in order throughout, so ties fall the same way.
 */
#include "backend/cuda/primitives/radix_select.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int PLACE_BITS = 18;
static_assert(RQ_MAX_INDEX_ROWS <= 1 << PLACE_BITS);

constexpr int SECTION = 1 << 14;
constexpr int SECTIONS_ABOVE = 2 * SECTION;

enum class Round { WHOLE, SECTIONS, FINAL };

/* Below the score comes its place, inverted: no two keys are equal, and of two equal scores the
 * earlier wins. The passes over the place run only if scores do tie. */
RQ_DEVICE uint64_t score_key(float score, int place)
{
    return static_cast<uint64_t>(order_key(score)) << 32 | ~static_cast<uint32_t>(place)
                                                               << (32 - PLACE_BITS);
}

/* Calls emit(rank in order of place, place) for the `wanted` best of `count` scores, or for all.
 * `chosen` is a cleared bit for each. */
template <class Emit>
RQ_DEVICE void select(const float *scores, int count, int wanted, uint32_t *chosen, Emit emit)
{
    __shared__ SelectMemory memory;
    const uint64_t threshold = radix_select(memory, wanted, 32 + PLACE_BITS, [&](auto add) {
        visit_floats(scores, count,
                     [&](float score, int place) { add(score_key(score, place), 1); });
    });
    visit_floats(scores, count, [&](float score, int place) {
        if (score_key(score, place) >= threshold)
            atomicOr(&chosen[place / 32], 1U << place % 32);
    });
    __syncthreads(); /* every choice is marked */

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

RQ_DEVICE void top_k_item(Turn turn, Item item, const IndexArgs &a, int first_row, int pitch,
                          Round round)
{
    extern __shared__ uint32_t chosen[];
    turn.admit_next();

    const size_t row = first_row + item.x;
    const int k = a.state.plan.top_k, visible = a.state.plan.visible(a.state.rows[row].position);
    const int first = item.y * SECTION;
    const size_t winners_at = item.x * winner_capacity(k) + item.y * k;
    const float *scores = round == Round::FINAL
                              ? a.winner_scores + winners_at
                              : a.scores + static_cast<size_t>(item.x) * pitch + first;
    const int count = round == Round::WHOLE ? visible
                      : round == Round::SECTIONS
                          ? min(visible - first, SECTION)
                          : visible / SECTION * k + min(visible % SECTION, k);
    for (int i = threadIdx.x; i * 32 < count; i += SELECT_THREADS)
        chosen[i] = 0;
    turn.await();
    if (visible <= k || count <= 0)
        return;

    select(scores, count, k, chosen, [&](int rank, int place) {
        if (round == Round::SECTIONS) {
            a.winner_scores[winners_at + rank] = scores[place];
            a.winner_rows[winners_at + rank] = first + place;
        } else {
            a.selection[row * k + rank] =
                round == Round::FINAL ? a.winner_rows[winners_at + place] : place;
        }
    });
}

/* An SM of the data-centre cards holds 2,048 threads, and one of the others 1,536. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int BLOCKS_EACH = 2;
#else
constexpr int BLOCKS_EACH = 1;
#endif

__global__ void __launch_bounds__(SELECT_THREADS, BLOCKS_EACH)
    top_k_kernel(Turn turn, const __grid_constant__ IndexArgs a, int first_row, int pitch,
                 Round round)
{
    top_k_item(turn, Item::of_this_block(), a, first_row, pitch, round);
}

} // namespace

void top_k(Queue &queue, const IndexArgs &args, int first_row, int rows, int pitch)
{
    static_assert(winner_capacity(4) == RQ_MAX_INDEX_ROWS / SECTION * 4);
    const auto launch = [&](Round round, int sections, int count) {
        const size_t shared_bytes = RQ_CEIL_DIV(count, 32) * sizeof(uint32_t);
        queue.launch(top_k_kernel, {dim3(rows, sections), SELECT_THREADS, shared_bytes}, args,
                     first_row, pitch, round);
    };
    if (pitch <= SECTIONS_ABOVE || rows > RQ_DECODE_ROWS)
        return launch(Round::WHOLE, 1, pitch);
    launch(Round::SECTIONS, RQ_CEIL_DIV(pitch, SECTION), SECTION);
    launch(Round::FINAL, 1, static_cast<int>(winner_capacity(args.state.plan.top_k)));
}

} // namespace rq::cuda
