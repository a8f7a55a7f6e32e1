#version 460
/* Adds a token's routed experts' outputs, each times its weight, to the shared expert's. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_sum);

void main()
{
    const uint row = gl_WorkGroupID.y, first = 8 * gl_GlobalInvocationID.x;
    if (first >= args.width)
        return;
    const address to = row_of(args.to, row, args.width);
    eight sum = ZEROS;
    for (uint slot = row * args.used; slot < (row + 1) * args.used; slot++)
        sum += load(row_of(args.outputs, slot, args.width), first) * Floats(args.weights).at[slot];
    store(to, first, sum + load(to, first));
}
