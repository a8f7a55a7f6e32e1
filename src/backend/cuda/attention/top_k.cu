/* The indexer's choices: the best scores of a row, or its best blocks, in rising order of position.
 *
 * One block selects among up to tens of thousands of scores. A decode step cannot wait for it to go
 * through more, so there a block takes each *section* of a long row, and one more then selects
 * among the sections' winners. They stay in order throughout, so ties fall the same way.
 */
#include <climits>

#include "backend/cuda/primitives/radix_select.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int PLACE_BITS = 20;
static_assert(RQ_MAX_CONTEXT <= 1 << PLACE_BITS);

constexpr int SECTION = 1 << 14;
constexpr int SECTIONS_ABOVE = 2 * SECTION;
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

RQ_DEVICE void top_k_item(Turn turn, Item item, const IndexArgs &a, const Choice &c, Round round)
{
    extern __shared__ uint32_t chosen[];
    turn.admit_next();

    const size_t row = c.first_row + item.x;
    const int k = c.wanted, visible = a.state.plan.visible(a.state.rows[row].position);
    const int all =
        c.blocks ? RQ_CEIL_DIV(visible, RQ_CANDIDATE_ROWS) : a.state.plan.scored(visible);
    const int first = item.y * SECTION;
    const size_t winners_at = item.x * a.winner_capacity + item.y * k;
    const float *scores = round == Round::FINAL
                              ? a.winner_scores + winners_at
                              : c.scores + static_cast<size_t>(item.x) * c.pitch + first;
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
        c.out[row * k + rank] = a.scored_row(row, visible, place);
    });
}

/* An SM of the data-centre cards holds 2,048 threads, and one of the others 1,536. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int BLOCKS_EACH = 2;
#else
constexpr int BLOCKS_EACH = 1;
#endif

__global__ void __launch_bounds__(SELECT_THREADS, BLOCKS_EACH)
    top_k_kernel(Turn turn, const __grid_constant__ IndexArgs a, Choice choice, Round round)
{
    top_k_item(turn, Item::of_this_block(), a, choice, round);
}

constexpr int BLOCK_THREADS = 256;

/* A thread for each block of candidates. Its score is its best row's, and the newest always wins.
 */
__global__ void __launch_bounds__(BLOCK_THREADS)
    block_scores_kernel(Turn turn, const __grid_constant__ IndexArgs a, int first_row, int pitch)
{
    static_assert(RQ_CANDIDATE_ROWS == 2 * 4);
    turn.admit_next();
    const Item item = Item::of_this_block();
    const int visible = a.state.plan.visible(a.state.rows[first_row + item.y].position);
    const int block = item.x * BLOCK_THREADS + threadIdx.x,
              newest = (visible - 1) / RQ_CANDIDATE_ROWS;
    turn.await();
    if (!a.state.plan.prunes(visible) || block > newest)
        return;
    const size_t at = static_cast<size_t>(item.y) * (pitch / RQ_CANDIDATE_ROWS) + block;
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
