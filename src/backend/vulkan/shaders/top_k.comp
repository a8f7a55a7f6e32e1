#version 460
/* Lists exactly the best of a token's scores, in ascending order; of equal ones, the earliest.
 * They are rows, or blocks of candidates. */
#include "lib/common.glsl"
#include "lib/indexer.glsl"

layout(constant_id = 3) const bool OF_BLOCKS = false;
const uint BINS = RQ_VK_THREADS, DIGIT_BITS = 8;

shared uint bins[BINS], subgroup_counts[SUBGROUPS];
shared uint found, still_wanted;

/* Four keys, with 0 in place of those past the end. A block's score is its best row's. */
uvec4 keys_at(uint quad, uint count)
{
    Quads quads = Quads(address(scores()));
    const uvec4 places = 4 * quad + uvec4(0, 1, 2, 3);
    uvec4 keys = quads.at[quad];
    if (OF_BLOCKS) {
        UNROLLED (uint j = 0; j < 4; j++) {
            const uint block = min(places[j], count - 1);
            const uvec4 best = max(quads.at[2 * block], quads.at[2 * block + 1]);
            keys[j] = max(max(best.x, best.y), max(best.z, best.w));
        }
    }
    return mix(uvec4(0), keys, lessThan(places, uvec4(count)));
}

uint count_of(bvec4 which)
{
    return uint(which.x) + uint(which.y) + uint(which.z) + uint(which.w);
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
    UNROLLED (uint i = 0; i < SUBGROUPS; i++)
        before += subgroup_counts[i] * uint(i < gl_SubgroupID);
    return before;
}

/* The least key that is kept, a digit at a time, each from a histogram of the keys that share the
 * digits so far. `wanted` ends as the number to keep of those that equal it. */
uint find_threshold(uint count, inout uint wanted)
{
    uint least = 0;
    ROLLED (int shift = 32 - int(DIGIT_BITS); shift >= 0; shift -= int(DIGIT_BITS)) {
        bins[THREAD] = 0;
        barrier();
        for (uint quad = THREAD; 4 * quad < count; quad += THREADS) {
            const uvec4 digits = (keys_at(quad, count) ^ least) >> shift;
            UNROLLED (uint j = 0; j < 4; j++)
                if (digits[j] < BINS)
                    atomicAdd(bins[digits[j]], 1);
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

    const uint quads = (count + 3) / 4, share = (quads + THREADS - 1) / THREADS;
    const uint first = THREAD * share, end = min(first + share, quads);
    uint above = 0, ties = 0;
    ROLLED (uint quad = first; quad < end; quad++) {
        const uvec4 keys = keys_at(quad, count);
        above += count_of(greaterThan(keys, uvec4(least)));
        ties += count_of(equal(keys, uvec4(least)));
    }
    ties = count_before(ties);
    uint at = count_before(above) + min(ties, wanted);
    ROLLED (uint quad = first; quad < end; quad++) {
        const uvec4 keys = keys_at(quad, count);
        UNROLLED (uint j = 0; j < 4; j++) {
            if (keys[j] > least || keys[j] == least && ties < wanted)
                list.at[at++] = int(OF_BLOCKS ? 4 * quad + j : scored_row(position, 4 * quad + j));
            ties += uint(keys[j] == least);
        }
    }
}
