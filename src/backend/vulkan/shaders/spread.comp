#version 460
/* Copies a row into each of a token's streams, or adds it to them. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_spread);

void main()
{
    const uint row = gl_WorkGroupID.y, first = 8 * gl_GlobalInvocationID.x;
    if (first >= args.width)
        return;
    const eight x = load(row_of(args.from, row, args.width), first);
    for (uint i = 0; i < RQ_STREAMS; i++) {
        const address stream = row_of(args.streams, row * RQ_STREAMS + i, args.width);
        store(stream, first, args.adds != 0 ? load(stream, first) + x : x);
    }
}
