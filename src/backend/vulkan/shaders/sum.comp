#version 460
/* Adds a token's routed experts' outputs, each times its weight, to the shared expert's. */
#include "lib/common.glsl"
#include "lib/streams.glsl"

ARGUMENTS(rq_vk_sum);

void main()
{
    const uint row = gl_WorkGroupID.y, first = 8 * gl_GlobalInvocationID.x;
    if (first >= args.width)
        return;
    const address to = row_of(args.to, row, args.width);
    store(to, first, sum_of_experts(args, row, first) + load(to, first));
}
