#version 460
/* Scores index rows. A thread holds one row, and all threads read the same query at once. The
 * workgroups stride over the rows, so that one grid serves a sequence of any length. */
#include "lib/common.glsl"
#include "lib/indexer.glsl"

const uint EIGHTS = RQ_INDEX_DIM / 8, BLOCKS = RQ_INDEX_DIM / RQ_INDEX_BLOCK;

float score(address sheet, uint slot)
{
    const uint scales = Words(sheet + RQ_INDEX_SCALES_AT).at[slot];
    eight values[EIGHTS];
    UNROLLED (uint b = 0; b < BLOCKS; b++) {
        const uvec4 codes = Quads(sheet).at[BLOCKS * slot + b];
        UNROLLED (uint i = 0; i < 4; i++)
            values[4 * b + i] = from_e2m1(codes[i], from_e8m0(scales >> 8 * b & 255));
    }

    const address queries = rounded_queries();
    Floats weights = Floats(row_of(args.weights, ROW, args.heads));
    const float unit = inversesqrt(float(RQ_INDEX_DIM * args.heads));
    precise float sum = 0;
    for (uint h = 0; h < args.heads; h++) {
        vec4 blocks = vec4(0); /* within a block the product is exact */
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            blocks[i / 4] =
                add_dot(blocks[i / 4], values[i], load(queries, RQ_INDEX_DIM * h + 8 * i));
        sum += weights.at[h] * unit * max(blocks.x + blocks.y + blocks.z + blocks.w, 0);
    }
    return sum;
}

void main()
{
    const rq_vk_place place = Places(args.layer.places).at[ROW];
    if (!must_select(args.layer, place.position))
        return;
    const uint count = scored_rows(place.position);
    for (uint at = gl_GlobalInvocationID.x; at < count; at += gl_NumWorkGroups.x * THREADS) {
        const uint row = scored_row(place.position, at);
        const address sheet = index_sheet(args.layer, place, args.index_rows, row);
        scores().at[at] = key_of(score(sheet, row % RQ_INDEX_PAGE_ROWS));
    }
}
