#version 460
/* In decode, sum.comp, write_back.comp and the mixer's product as one stage. Workgroup (x, y) takes
 * one *part* of the columns of token y, in all four streams, and leaves its terms of the product
 * for blend.comp to add up. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"
#include "lib/weights.glsl"
#include "lib/streams.glsl"

ARGUMENTS(rq_vk_mix);
layout(constant_id = 3) const int TYPE = RQ_F32;

/* A part is so many eights. Each has several threads, which share out the matrix's rows. */
const uint ACROSS = RQ_VK_MIX_COLUMNS / 8, EIGHTS = RQ_STREAMS * ACROSS;
const uint SHARERS = RQ_VK_THREADS / EIGHTS, OWN_ROWS = RQ_CONTROLS / SHARERS;

shared mat4 comb;
shared eight values[EIGHTS];
shared float terms[RQ_CONTROLS + 1][EIGHTS + 1]; /* the last row is of the squares */

#define ROW gl_WorkGroupID.y
#define OWN (THREAD % EIGHTS)
#define STREAM (OWN / ACROSS)
#define FIRST (gl_WorkGroupID.x * RQ_VK_MIX_COLUMNS + 8 * (OWN % ACROSS))

/* The first EIGHTS threads fetch, while the last works out `comb`. */
void update_streams()
{
    const address streams = row_of(args.back.streams, ROW, RQ_STREAMS * args.back.width);
    Vectors controls = Vectors(row_of(args.back.controls, ROW, RQ_CONTROLS));
    const bool writes_back = args.back.from != 0;
    eight before[RQ_STREAMS], x;
    if (THREAD < EIGHTS && writes_back) {
        UNROLLED (uint i = 0; i < RQ_STREAMS; i++)
            before[i] = load(streams, i * args.back.width + FIRST);
        x = load(row_of(args.back.from, ROW, args.back.width), FIRST);
        if (args.sum.outputs != 0)
            x += sum_of_experts(args.sum, ROW, FIRST);
        x *= 2 * sigmoid(Floats(address(controls)).at[RQ_STREAMS + STREAM]);
    }
    if (THREAD == THREADS - 1 && writes_back)
        comb = sinkhorn(controls, args.back.iterations, args.back.eps);
    memoryBarrierBuffer();
    barrier(); /* all have also read the streams as they were */

    if (THREAD < EIGHTS && writes_back) {
        UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
            x += before[from] * comb[from][STREAM];
        store(streams, STREAM * args.back.width + FIRST, x);
    }
    if (THREAD < EIGHTS)
        values[OWN] = writes_back ? x : load(streams, STREAM * args.back.width + FIRST);
    barrier();
}

void main()
{
    const uint first_row = THREAD / EIGHTS * OWN_ROWS, cols = RQ_STREAMS * args.back.width;
    eight weights[OWN_ROWS];
    UNROLLED (uint r = 0; r < OWN_ROWS; r++)
        weights[r] = decode(TYPE, args.weights, min(first_row + r, args.rows - 1),
                            STREAM * args.back.width + FIRST, cols, args.books);
    update_streams();

    const eight x = values[OWN];
    UNROLLED (uint r = 0; r < OWN_ROWS; r++)
        terms[first_row + r][OWN] = add_dot(0, weights[r], x);
    if (THREAD < EIGHTS)
        terms[RQ_CONTROLS][OWN] = add_dot(0, x, x);
    barrier();
    if (THREAD < RQ_VK_MIX_TERMS) {
        float sum = 0;
        for (uint i = 0; i < EIGHTS; i++)
            sum += terms[min(THREAD, RQ_CONTROLS)][i];
        const uint part = ROW * gl_NumWorkGroups.x + gl_WorkGroupID.x;
        Floats(row_of(args.terms, part, RQ_VK_MIX_TERMS)).at[THREAD] = sum;
    }
}
