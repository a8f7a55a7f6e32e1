#version 460
/* Reads memory as fast as it can, to measure the bandwidth. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_stream);

void main()
{
    uvec4 seen = uvec4(0);
    for (uint i = gl_GlobalInvocationID.x; i < args.quads; i += gl_NumWorkGroups.x * THREADS)
        seen ^= Quads(args.from).at[i];
    if (seen == uvec4(1, 2, 3, 4)) /* so that the reads cannot be left out */
        Words(args.to).at[0] = 1;
}
