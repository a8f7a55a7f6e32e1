#version 460
/* Lists exactly the best of a token's scores, in ascending order; of equal ones, the earliest.
 * Workgroup 0 chooses rows. Workgroup 1, if there is one, chooses blocks of candidates. */
#include "lib/common.glsl"
#include "lib/indexer.glsl"

#define OF_BLOCKS (gl_WorkGroupID.x == 1)
const uint BINS = RQ_VK_THREADS, DIGIT_BITS = 8;

shared uint bins[BINS], subgroup_counts[SUBGROUPS];
shared uint found, still_wanted;

/* A block's score is its best row's. */
uint key_at(uint i)
{
    if (!OF_BLOCKS)
        return scores().at[i];
    Quads quads = Quads(address(scores()));
    const uvec4 best = max(quads.at[2 * i], quads.at[2 * i + 1]);
    return max(max(best.x, best.y), max(best.z, best.w));
}

/* The sum of `count` over the threads before this one. */
uint count_before(uint count)
{
    const uint through = subgroupInclusiveAdd(count);
    barrier();
    if (gl_SubgroupInvocationID == LANES - 1)
        subgroup_counts[gl_SubgroupID] = through;
    barrier();
    uint before = through - count;
    for (uint i = 0; i < gl_SubgroupID; i++)
        before += subgroup_counts[i];
    return before;
}

/* The least key that is kept, a digit at a time, each from a histogram of the keys that share the
 * digits so far. `wanted` ends as the number to keep of those that equal it. */
uint find_threshold(uint count, inout uint wanted)
{
    uint least = 0;
    for (int shift = 32 - int(DIGIT_BITS); shift >= 0; shift -= int(DIGIT_BITS)) {
        bins[THREAD] = 0;
        barrier();
        for (uint i = THREAD; i < count; i += THREADS) {
            const uint digits = (key_at(i) ^ least) >> shift;
            if (digits < BINS)
                atomicAdd(bins[digits], 1);
        }
        barrier();
        const uint digit = BINS - 1 - THREAD, here = bins[digit], above = count_before(here);
        if (above < wanted && wanted <= above + here) {
            found = digit;
            still_wanted = wanted - above;
        }
        barrier();
        least |= found << shift;
        wanted = still_wanted;
    }
    return least;
}

void main()
{
    const int position = Places(args.layer.places).at[ROW].position;
    if (!must_select(args.layer, position) || OF_BLOCKS && !must_prune(position))
        return;
    Ints list = OF_BLOCKS ? candidates() : Ints(row_of(args.selection, ROW, args.layer.top_k));
    uint count = scored_rows(position), wanted = args.layer.top_k;
    if (OF_BLOCKS) { /* the newest is always taken */
        count = (count - 1) / RQ_CANDIDATE_ROWS;
        wanted = args.candidate_blocks - 1;
        if (THREAD == 0)
            list.at[wanted] = int(count);
        if (wanted == 0)
            return;
    }
    const uint least = find_threshold(count, wanted);

    const uint share = (count + THREADS - 1) / THREADS;
    const uint first = THREAD * share, end = min(first + share, count);
    uint above = 0, ties = 0;
    for (uint i = first; i < end; i++) {
        const uint key = key_at(i);
        above += uint(key > least);
        ties += uint(key == least);
    }
    ties = count_before(ties);
    uint at = count_before(above) + min(ties, wanted);
    for (uint i = first; i < end; i++) {
        const uint key = key_at(i);
        if (key > least || key == least && ties < wanted)
            list.at[at++] = int(OF_BLOCKS ? i : scored_row(position, i));
        ties += uint(key == least);
    }
}
