#version 460
/* Scores index rows. Four neighbouring lanes hold a few rows, one block of values each, and all of
 * a subgroup read the same query at once. The subgroups share out the heads. The workgroups stride
 * over the rows, so that one grid serves a sequence of any length. */
#include "lib/common.glsl"
#include "lib/indexer.glsl"

layout(constant_id = 3) const uint ROWS = 1; /* of a lane */
const uint BLOCKS = RQ_INDEX_DIM / RQ_INDEX_BLOCK, EIGHTS = RQ_INDEX_BLOCK / 8;
const uint CHUNK = LANES / BLOCKS * ROWS;

#define OWN_BLOCK (gl_SubgroupInvocationID % BLOCKS)
#define FIRST_LINE (gl_SubgroupInvocationID / BLOCKS * ROWS)

shared float parts[SUBGROUPS * CHUNK];
eight values[ROWS * EIGHTS];

/* Each lane starts elsewhere in its block, so that they read a query from different banks. */
uint eight_at(uint i)
{
    return OWN_BLOCK * EIGHTS + (OWN_BLOCK + i) % EIGHTS;
}

/* Past the end the last row is read again. */
void take_rows(rq_vk_place place, uint first, uint count)
{
    UNROLLED (uint r = 0; r < ROWS; r++) {
        const uint row = scored_row(place.position, min(first + FIRST_LINE + r, count - 1));
        const address sheet = index_sheet(args.layer, place, args.index_rows, row);
        const uint slot = row % RQ_INDEX_PAGE_ROWS;
        const uint scales = Words(sheet + RQ_INDEX_SCALES_AT).at[slot];
        Words codes = Words(sheet + slot * RQ_INDEX_CODE_BYTES);
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            values[r * EIGHTS + i] =
                from_e2m1(codes.at[eight_at(i)], from_e8m0(scales >> 8 * OWN_BLOCK & 255));
    }
}

/* Within a block the product is exact, in any order. */
void add_head(inout float sums[ROWS], uint h)
{
    const float weight = Floats(row_of(args.weights, ROW, args.heads)).at[h] *
                         inversesqrt(float(RQ_INDEX_DIM * args.heads));
    eight query[EIGHTS];
    UNROLLED (uint i = 0; i < EIGHTS; i++)
        query[i] = load(rounded_queries(), RQ_INDEX_DIM * h + 8 * eight_at(i));
    UNROLLED (uint r = 0; r < ROWS; r++) {
        precise float product = 0;
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            product = add_dot(product, values[r * EIGHTS + i], query[i]);
        UNROLLED (uint bit = 1; bit < BLOCKS; bit *= 2)
            product += subgroupShuffleXor(product, bit);
        precise const float sum = sums[r] + weight * max(product, 0);
        sums[r] = sum;
    }
}

void main()
{
    const rq_vk_place place = Places(args.layer.places).at[ROW];
    if (!must_select(args.layer, place.position))
        return;
    const uint count = scored_rows(place.position);
    ROLLED (uint first = gl_WorkGroupID.x * CHUNK; first < count;
            first += gl_NumWorkGroups.x * CHUNK) {
        take_rows(place, first, count);
        float sums[ROWS];
        UNROLLED (uint r = 0; r < ROWS; r++)
            sums[r] = 0;
        ROLLED (uint h = gl_SubgroupID; h < args.heads; h += SUBGROUPS)
            add_head(sums, h);
        barrier(); /* the last rows' parts have been added */
        if (OWN_BLOCK == 0)
            UNROLLED (uint r = 0; r < ROWS; r++)
                parts[gl_SubgroupID * CHUNK + FIRST_LINE + r] = sums[r];
        barrier();
        if (THREAD < min(CHUNK, count - first)) {
            precise float sum = 0;
            UNROLLED (uint i = 0; i < SUBGROUPS; i++)
                sum += parts[i * CHUNK + THREAD];
            scores().at[first + THREAD] = key_of(sum);
        }
    }
}
