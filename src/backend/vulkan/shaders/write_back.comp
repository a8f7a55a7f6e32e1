#version 460
/* stream[to] = post[to] output + the sum over `from` of comb[from][to] stream[from]. Every thread
 * works out `comb` for itself, which is quicker than a stage of its own. */
#include "lib/common.glsl"
#include "lib/streams.glsl"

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

    Vectors controls = Vectors(row_of(args.controls, row, RQ_CONTROLS));
    const vec4 post = controls.at[1];
    const mat4 comb = sinkhorn(controls, args.iterations, args.eps);
    UNROLLED (uint to = 0; to < RQ_STREAMS; to++) {
        eight sum = added * (2 * sigmoid(post[to]));
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            sum += before[from] * comb[from][to];
        store(streams, to * args.width + first, sum);
    }
}
