/* What goes into the residual streams after a sublayer. */

float sum_of(vec4 x)
{
    return x.x + x.y + x.z + x.w;
}

/* A softmax over each row, then Sinkhorn's steps over columns and rows in turn. */
mat4 sinkhorn(Vectors controls, int iterations, float eps)
{
    mat4 comb;
    UNROLLED (uint from = 0; from < RQ_STREAMS; from++) {
        const vec4 z = controls.at[2 + from];
        const vec4 weights = exp(z - max(max(z.x, z.y), max(z.z, z.w)));
        comb[from] = weights / sum_of(weights) + eps;
    }
    for (int i = 1;; i++) {
        const vec4 inverse = 1 / (comb[0] + comb[1] + comb[2] + comb[3] + eps);
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            comb[from] *= inverse;
        if (i >= iterations)
            break;
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            comb[from] *= 1 / (sum_of(comb[from]) + eps);
    }
    return comb;
}

/* Eight values of a token's routed experts' outputs, each times its weight. */
eight sum_of_experts(rq_vk_sum experts, uint row, uint first)
{
    eight sum = ZEROS;
    UNROLLED (uint i = 0; i < RQ_MAX_EXPERTS_USED; i++) { /* so that all are fetched at once */
        const uint slot = row * experts.used + min(i, experts.used - 1);
        const eight x = load(row_of(experts.outputs, slot, experts.width), first);
        const float weight = Floats(experts.weights).at[slot];
        sum += x * (i < experts.used ? weight : 0);
    }
    return sum;
}
