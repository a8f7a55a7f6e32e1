#version 460
/* The mean of a token's streams, for a drafter. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_mean);

void main()
{
    const uint row = gl_WorkGroupID.y, first = 8 * gl_GlobalInvocationID.x;
    if (first >= args.width)
        return;
    eight sum = ZEROS;
    for (uint i = 0; i < RQ_STREAMS; i++)
        sum += load(row_of(args.streams, row * RQ_STREAMS + i, args.width), first);
    store(row_of(args.to, row, args.to_width), first, sum * (1.0 / RQ_STREAMS));
}
