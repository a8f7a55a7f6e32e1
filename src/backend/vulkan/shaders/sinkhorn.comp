#version 460
/* From a token's controls, how its streams take in a sublayer's output and one another. A thread
 * takes one token. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_sinkhorn);

/* Over each row. */
mat4 softmaxes(Vectors controls)
{
    mat4 comb;
    UNROLLED (uint from = 0; from < RQ_STREAMS; from++) {
        const vec4 z = controls.at[2 + from];
        const vec4 weights = exp(z - max(max(z.x, z.y), max(z.z, z.w)));
        comb[from] = weights / (weights.x + weights.y + weights.z + weights.w) + args.eps;
    }
    return comb;
}

void main()
{
    const uint row = gl_GlobalInvocationID.x;
    if (row >= args.rows)
        return;
    Vectors controls = Vectors(row_of(args.controls, row, RQ_CONTROLS));
    const mat4 comb = softmaxes(controls);

    /* Sinkhorn's steps only scale columns and rows in turn, so they work on those factors alone. */
    vec4 of_rows = vec4(1), of_columns = vec4(1);
    ROLLED (int i = 1;; i++) {
        of_columns /= of_columns * (comb * of_rows) + args.eps;
        if (i >= args.iterations)
            break;
        of_rows /= of_rows * (of_columns * comb) + args.eps;
    }

    Vectors to = Vectors(row_of(args.to, row, RQ_VK_STIRRING));
    UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
        to.at[from] = comb[from] * of_columns * of_rows[from];
    const vec4 post = controls.at[1];
    to.at[RQ_STREAMS] =
        2 * vec4(sigmoid(post.x), sigmoid(post.y), sigmoid(post.z), sigmoid(post.w));
}
