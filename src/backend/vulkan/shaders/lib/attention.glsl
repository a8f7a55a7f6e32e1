/* What the shaders of attention share. */
#include "numbers.glsl"
#include "cache.glsl"
#include "rotation.glsl"

ARGUMENTS(rq_vk_attend);
layout(constant_id = 3) const int WINDOW_FORMAT = RQ_ROW_FP8_BF16;
layout(constant_id = 4) const int COMPRESSED_FORMAT = RQ_ROW_FP8_BF16;

#define ROW (args.first_row + gl_WorkGroupID.z)
#define SPLIT gl_WorkGroupID.y

const uint HEAD_EIGHTS = RQ_HEAD_DIM / 8;
const uint LEAST_SPLIT = 8; /* rows */

/* A token's rows are its window's, then the compressed ones. How they are split follows from its
 * own position alone. */
uint attended_rows(rq_vk_place place)
{
    const bool selects = must_select(args.layer, place.position);
    return place.window_count +
           (selects ? args.layer.top_k : visible_rows(args.layer, place.position));
}

uint rows_a_split(rq_vk_place place)
{
    const uint share = attended_rows(place) + args.splits - 1 >> findLSB(args.splits);
    return max(LEAST_SPLIT, share);
}

address find_row(rq_vk_place place, uint at)
{
    if (at < place.window_count)
        return left_by(place.window_first + int(at), place, ROW, args.fresh, args.window,
                       RQ_WINDOW_SLOTS, row_bytes(WINDOW_FORMAT));
    uint row = at - place.window_count;
    if (must_select(args.layer, place.position))
        row = Ints(row_of(args.selection, ROW, args.layer.top_k)).at[row];
    return compressed_row(args.layer, place, args.rows, row, COMPRESSED_FORMAT);
}

stored_eight fetch_attended(address row, uint first, bool compressed)
{
    return WINDOW_FORMAT != COMPRESSED_FORMAT && compressed
               ? fetch_eight(row, first, COMPRESSED_FORMAT)
               : fetch_eight(row, first, WINDOW_FORMAT);
}

eight widen_attended(stored_eight x, uint first, bool compressed)
{
    return WINDOW_FORMAT != COMPRESSED_FORMAT && compressed ? widen(x, first, COMPRESSED_FORMAT)
                                                            : widen(x, first, WINDOW_FORMAT);
}

address part_of(uint row, uint head, uint split)
{
    return row_of(args.parts, (row * args.heads + head) * RQ_VK_SPLITS + split, RQ_VK_PART_WIDTH);
}

address head_of(address rows, uint row, uint head)
{
    return row_of(rows, row * args.heads + head, RQ_HEAD_DIM);
}
