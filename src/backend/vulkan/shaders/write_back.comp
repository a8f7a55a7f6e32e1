#version 460
/* stream[to] = post[to] output + the sum over `from` of comb[from][to] stream[from]. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_write_back);

void main()
{
    const uint row = gl_WorkGroupID.y, first = 8 * gl_GlobalInvocationID.x;
    if (first >= args.width)
        return;
    const address streams = row_of(args.streams, row, RQ_STREAMS * args.width);
    eight before[RQ_STREAMS];
    UNROLLED (uint i = 0; i < RQ_STREAMS; i++)
        before[i] = load(streams, i * args.width + first);
    const eight added = load(row_of(args.from, row, args.width), first);

    Vectors stirring = Vectors(row_of(args.stirring, row, RQ_VK_STIRRING));
    const mat4 comb = mat4(stirring.at[0], stirring.at[1], stirring.at[2], stirring.at[3]);
    const vec4 post = stirring.at[RQ_STREAMS];
    UNROLLED (uint to = 0; to < RQ_STREAMS; to++) {
        eight sum = added * post[to];
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            sum += before[from] * comb[from][to];
        store(streams, to * args.width + first, sum);
    }
}
