#version 460
/* stream[to] = post[to] output + the sum over `from` of comb[from][to] stream[from]. Every thread
 * works out `comb` for itself, which is quicker than a stage of its own. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_write_back);

float sum_of(vec4 x)
{
    return x.x + x.y + x.z + x.w;
}

/* A softmax over each row, then Sinkhorn's steps over columns and rows in turn. */
mat4 sinkhorn(Vectors controls)
{
    mat4 comb;
    UNROLLED (uint from = 0; from < RQ_STREAMS; from++) {
        const vec4 z = controls.at[2 + from];
        const vec4 weights = exp(z - max(max(z.x, z.y), max(z.z, z.w)));
        comb[from] = weights / sum_of(weights) + args.eps;
    }
    for (int i = 1;; i++) {
        const vec4 columns = comb[0] + comb[1] + comb[2] + comb[3] + args.eps;
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            comb[from] /= columns;
        if (i >= args.iterations)
            break;
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            comb[from] /= sum_of(comb[from]) + args.eps;
    }
    return comb;
}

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
    const mat4 comb = sinkhorn(controls);
    UNROLLED (uint to = 0; to < RQ_STREAMS; to++) {
        eight sum = added * (2 * sigmoid(post[to]));
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            sum += before[from] * comb[from][to];
        store(streams, to * args.width + first, sum);
    }
}
