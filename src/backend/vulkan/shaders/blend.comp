#version 460
/* The end of a hyper-connection, with a workgroup for each token: its controls from the mixer's
 * product, and the normalised blend of its streams. Decode waits for this one workgroup, so it asks
 * for all that it needs before it uses any. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_blend);
layout(constant_id = 3) const uint TURNS = 1; /* eights of each stream that a thread has */

#define ROW gl_WorkGroupID.x

shared float terms[RQ_VK_THREADS];
shared float pre[RQ_STREAMS];
eight streams[TURNS * RQ_STREAMS], norm[TURNS];

uint first_of(uint turn)
{
    return 8 * (turn * THREADS + THREAD);
}

/* Past the end the last eight are read again, and count for nothing. */
void fetch()
{
    const address from = row_of(args.streams, ROW, RQ_STREAMS * args.width);
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint first = min(first_of(turn), args.width - 8);
        norm[turn] = load(args.norm, first);
        UNROLLED (uint i = 0; i < RQ_STREAMS; i++)
            streams[turn * RQ_STREAMS + i] = load(from, i * args.width + first);
    }
}

/* Each run of RQ_VK_MIX_TERMS threads has added some of the parts. */
float sum_of_terms(uint i)
{
    float sum = 0;
    UNROLLED (uint run = 0; run < THREADS; run += RQ_VK_MIX_TERMS)
        sum += terms[run + i];
    return sum;
}

/* These two give the product for that control, and the sum of the streams' squares. */
vec2 add_parts(uint control)
{
    const uint count = args.parts * RQ_VK_MIX_TERMS;
    Floats parts = Floats(row_of(args.products, ROW, count));
    float sum = 0;
    UNROLLED (uint turn = 0; turn < TURNS * 8 * RQ_VK_MIX_TERMS / RQ_VK_MIX_COLUMNS; turn++) {
        const uint i = turn * THREADS + THREAD;
        sum += parts.at[min(i, count - 1)] * float(i < count);
    }
    terms[THREAD] = sum;
    barrier();
    return vec2(sum_of_terms(control), sum_of_terms(RQ_CONTROLS));
}

vec2 take_whole(uint control)
{
    float squares = 0;
    UNROLLED (uint i = 0; i < TURNS * RQ_STREAMS; i++)
        squares +=
            add_dot(0, streams[i], streams[i]) * float(first_of(i / RQ_STREAMS) < args.width);
    return vec2(Floats(row_of(args.products, ROW, RQ_CONTROLS)).at[control],
                workgroup_sum(squares));
}

/* Thread i works out control i. The product was of streams that had not been normalised. */
void update_controls()
{
    Floats controls = Floats(row_of(args.controls, ROW, RQ_CONTROLS));
    float steering = controls.at[THREAD % RQ_STREAMS];
    if (args.products != 0) {
        const uint i = min(THREAD, args.control_count - 1);
        const uint kind = min(i / RQ_STREAMS, 2); /* pre, post or comb */
        const float scale = Floats(args.scale).at[kind], base = Floats(args.base).at[i];
        const vec2 sums = args.parts != 0 ? add_parts(i) : take_whole(i);
        const float factor = inversesqrt(sums.y / (RQ_STREAMS * args.width) + args.norm_eps);
        const float control = scale * (sums.x * factor) + base;
        if (THREAD < args.control_count)
            controls.at[THREAD] = control;
        steering = args.blend == RQ_BLEND_OWN ? control : steering;
    }
    if (THREAD < RQ_STREAMS)
        pre[THREAD] =
            args.blend == RQ_BLEND_FIRST ? float(THREAD == 0) : sigmoid(steering) + args.mix_eps;
    barrier();
}

void main()
{
    fetch();
    update_controls();
    eight blended[TURNS];
    float squares = 0;
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        blended[turn] = ZEROS;
        UNROLLED (uint i = 0; i < RQ_STREAMS; i++)
            blended[turn] += streams[turn * RQ_STREAMS + i] * pre[i];
        squares += add_dot(0, blended[turn], blended[turn]) * float(first_of(turn) < args.width);
    }
    const float scale = inverse_rms(squares, args.width, args.norm_eps);
    UNROLLED (uint turn = 0; turn < TURNS; turn++)
        if (first_of(turn) < args.width)
            store(row_of(args.to, ROW, args.width), first_of(turn),
                  matrixCompMult(norm[turn], blended[turn] * scale));
}
