#version 460
/* score.comp on the matrix units, a chunk of rows at a time. FP4 values are exact in F16.
 *
 * A subgroup has half of the heads, as two blocks, and one block of the chunk's rows. */
#include "lib/common.glsl"
#include "lib/cooperative.glsl"
#include "lib/staging.glsl"
#include "lib/indexer.glsl"
#include "lib/halves.glsl"

const uint CHUNK = RQ_VK_ROW_THREADS, ROW_BLOCKS = CHUNK / BLOCK;
const uint HEADS = RQ_MAX_INDEX_HEADS, OWN_HEAD_BLOCKS = 2;
const uint EIGHTS = RQ_INDEX_DIM / 8, STEPS = RQ_INDEX_DIM / BLOCK;
const uint SCALES =
    RQ_INDEX_DIM / RQ_INDEX_BLOCK; /* a thread fetches one scale's values of a line */

/* The spare column spreads a block's lines over the banks. Queries pass through here first. */
const uint STRIDE = EIGHTS + 1;
shared uvec4 lines[CHUNK * STRIDE];
shared float row_units[CHUNK];

#define FIRST_HEAD (gl_SubgroupID / ROW_BLOCKS * OWN_HEAD_BLOCKS * BLOCK)

rq_vk_place place;
left_block queries[OWN_HEAD_BLOCKS * STEPS];
sums_block weights[OWN_HEAD_BLOCKS];

/* Each head's weight is staged along its whole line. Spare heads repeat the last, with no weight.
 */
void narrow_queries()
{
    for (uint i = THREAD; i < HEADS * SCALES; i += THREADS) {
        const uint h = i / SCALES, part = i % SCALES, held = min(h, args.heads - 1);
        eight x[4];
        uint bits = 0;
        UNROLLED (uint j = 0; j < 4; j++) {
            x[j] = load(rounded_queries(), RQ_INDEX_DIM * held + RQ_INDEX_BLOCK * part + 8 * j);
            bits = max(bits, largest_bits(x[j]));
        }
        UNROLLED (uint bit = 1; bit < SCALES; bit *= 2)
            bits = max(bits, subgroupShuffleXor(bits, bit));
        const uint unit = unit_for(bits);
        const float weight = Floats(row_of(args.weights, ROW, args.heads)).at[held] *
                             inversesqrt(float(RQ_INDEX_DIM * args.heads)) * from_e8m0(unit);
        UNROLLED (uint j = 0; j < 4; j++) {
            lines[h * STRIDE + 4 * part + j] = to_f16(x[j] * inverse_e8m0(unit));
            staged[h * BLOCK + 4 * part + j] = h == held ? weight : 0;
        }
    }
}

void take_queries()
{
    narrow_queries();
    barrier();
    UNROLLED (uint b = 0; b < OWN_HEAD_BLOCKS; b++) {
        LOAD_ROWS(weights[b], staged, (FIRST_HEAD + b * BLOCK) * BLOCK, BLOCK, 1);
        UNROLLED (uint k = 0; k < STEPS; k++)
            LOAD_ROWS(queries[b * STEPS + k], lines, (FIRST_HEAD + b * BLOCK) * STRIDE + 2 * k,
                      STRIDE, 8);
    }
}

/* A row's unit is its largest scale. Past the end the last row is read again. */
void fetch_rows(uint first, uint count)
{
    for (uint i = THREAD; i < CHUNK * SCALES; i += THREADS) {
        const uint line = i / SCALES, part = i % SCALES;
        const uint row = scored_row(place.position, min(first + line, count - 1));
        const address sheet = index_sheet(args.layer, place, args.index_rows, row);
        const uint slot = row % RQ_INDEX_PAGE_ROWS;
        const uvec4 codes = Quads(sheet).at[SCALES * slot + part];
        const uint word = Words(sheet + RQ_INDEX_SCALES_AT).at[slot];
        const uvec4 scales = uvec4(word) >> uvec4(0, 8, 16, 24) & 255;
        const uint unit = max(max(scales.x, scales.y), max(scales.z, scales.w));
        const float scale = from_e8m0(word >> 8 * part & 255) * inverse_e8m0(unit);
        UNROLLED (uint j = 0; j < 4; j++)
            lines[line * STRIDE + 4 * part + j] = to_f16(from_e2m1(codes[j], scale));
        if (part == 0)
            row_units[line] = from_e8m0(unit);
    }
}

/* The subgroup's two blocks of heads are added, which leaves 16 terms for each row. */
void stage_terms()
{
    sums_block products[OWN_HEAD_BLOCKS], terms;
    UNROLLED (uint b = 0; b < OWN_HEAD_BLOCKS; b++)
        CLEAR(products[b]);
    UNROLLED (uint k = 0; k < STEPS; k++) {
        right_block rows;
        LOAD_COLUMNS(rows, lines, gl_SubgroupID % ROW_BLOCKS * BLOCK * STRIDE + 2 * k, STRIDE, 8);
        UNROLLED (uint b = 0; b < OWN_HEAD_BLOCKS; b++)
            ADD_PRODUCT(products[b], queries[b * STEPS + k], rows);
    }
    CLEAR(terms);
    UNROLLED (uint b = 0; b < OWN_HEAD_BLOCKS; b++) {
        EACH_PART (p) {
            UNROLLED (int i = 0; i < products[b][p].length(); i++)
                terms[p][i] += weights[b][p][i] * max(products[b][p][i], 0);
        }
    }
    STAGE(terms);
}

void main()
{
    place = Places(args.layer.places).at[ROW];
    const uint count = scored_rows(place.position);
    if (!must_select(args.layer, place.position) || gl_WorkGroupID.x * CHUNK >= count)
        return;
    take_queries();
    const uint stagers =
        args.heads > HEADS / 2 ? SUBGROUPS : ROW_BLOCKS; /* the others have no head */
    for (uint first = gl_WorkGroupID.x * CHUNK; first < count;
         first += gl_NumWorkGroups.x * CHUNK) {
        barrier(); /* all are done with the queries, or with the last chunk */
        fetch_rows(first, count);
        barrier();
        if (gl_SubgroupID < stagers)
            stage_terms();
        barrier();
        if (THREAD < min(CHUNK, count - first)) {
            float sum = 0;
            for (uint subgroup = THREAD / BLOCK; subgroup < stagers; subgroup += ROW_BLOCKS)
                UNROLLED (uint h = 0; h < BLOCK; h++)
                    sum += staged[staged_at(subgroup, h, THREAD % BLOCK)];
            scores().at[first + THREAD] = key_of(sum * row_units[THREAD]);
        }
    }
}
