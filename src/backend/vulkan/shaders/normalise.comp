#version 460
/* An RMS norm. Workgroup (x, y) takes part x of token y. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"
#include "lib/cache.glsl"

ARGUMENTS(rq_vk_normalise);

void main()
{
    const uint part = gl_WorkGroupID.x, row = gl_WorkGroupID.y;
    address from = row_of(args.from, row, args.from_width);
    if (args.places != 0) { /* position 0 takes its own, for a row that nothing attends to */
        const rq_vk_place place = Places(args.places).at[row];
        from = left_by(max(place.position - 1, 0), place, row, args.from, args.states,
                       RQ_STATE_SLOTS, 4 * args.from_width);
    }
    from = row_of(from, part, args.width);
    const address to = row_of(args.to, row * gl_NumWorkGroups.x + part, args.width);
    const float scale = inverse_rms_at(from, args.width, args.eps);
    for (uint first = 8 * THREAD; first < args.width; first += 8 * THREADS)
        store(to, first, matrixCompMult(load(args.norm, first), load(from, first) * scale));
}
