#version 460
/* The end of a hyper-connection, with a workgroup for each token: its controls from the mixer's
 * product, and the normalised blend of its streams. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_blend);

float factor; /* the product was of streams that had not been normalised */
shared float terms[RQ_VK_THREADS];

/* Each run of RQ_VK_MIX_TERMS threads has added some of the parts. */
float sum_of_terms(uint i)
{
    float sum = 0;
    UNROLLED (uint run = 0; run < THREADS; run += RQ_VK_MIX_TERMS)
        sum += terms[run + i];
    return sum;
}

void add_parts()
{
    const uint count = args.parts * RQ_VK_MIX_TERMS;
    Floats parts = Floats(row_of(args.products, gl_WorkGroupID.x, count));
    float sum = 0;
    for (uint i = THREAD; i < count; i += THREADS)
        sum += parts.at[i];
    terms[THREAD] = sum;
    barrier();
    factor = inversesqrt(sum_of_terms(RQ_CONTROLS) / (RQ_STREAMS * args.width) + args.norm_eps);
}

float new_control(uint i)
{
    const float product = args.parts != 0
                              ? sum_of_terms(i)
                              : Floats(row_of(args.products, gl_WorkGroupID.x, RQ_CONTROLS)).at[i];
    const uint kind = min(i / RQ_STREAMS, 2); /* pre, post or comb */
    return Floats(args.scale).at[kind] * (product * factor) + Floats(args.base).at[i];
}

void main()
{
    const uint row = gl_WorkGroupID.x;
    const address streams = row_of(args.streams, row, RQ_STREAMS * args.width);
    const address to = row_of(args.to, row, args.width);
    Floats controls = Floats(row_of(args.controls, row, RQ_CONTROLS));
    if (args.parts != 0)
        add_parts();
    else if (args.products != 0)
        factor = inverse_rms_at(streams, RQ_STREAMS * args.width, args.norm_eps);

    vec4 pre = vec4(1, 0, 0, 0);
    if (args.blend != RQ_BLEND_FIRST)
        UNROLLED (uint i = 0; i < RQ_STREAMS; i++)
            pre[i] = sigmoid(args.blend == RQ_BLEND_OWN ? new_control(i) : controls.at[i]) +
                     args.mix_eps;

    float squares = 0;
    for (uint first = 8 * THREAD; first < args.width; first += 8 * THREADS) {
        eight sum = ZEROS;
        UNROLLED (uint i = 0; i < RQ_STREAMS; i++)
            sum += load(streams, i * args.width + first) * pre[i];
        squares = add_dot(squares, sum, sum);
        store(to, first, sum);
    }
    const float scale = inverse_rms(squares, args.width, args.norm_eps);
    for (uint first = 8 * THREAD; first < args.width; first += 8 * THREADS)
        store(to, first, matrixCompMult(load(args.norm, first), load(to, first) * scale));

    memoryBarrierBuffer();
    barrier(); /* all have read the last mixer's controls */
    for (uint i = THREAD; i < args.control_count; i += THREADS)
        controls.at[i] = new_control(i);
}
