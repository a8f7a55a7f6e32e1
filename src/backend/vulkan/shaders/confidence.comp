#version 460
/* How sure a drafter is of each guess. Workgroup (x, y) takes row x of the block of span y. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_confidence);

#define ROW (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)

/* The thread's share of it. */
float product(address a, address b, uint count)
{
    float sum = 0;
    for (uint first = 8 * THREAD; first < count; first += 8 * THREADS)
        sum = add_dot(sum, load(a, first), load(b, first));
    return sum;
}

/* From the blend of the row's streams, and the Markov row of the token before. */
float stated()
{
    const uint markov_row = gl_WorkGroupID.x * gl_NumWorkGroups.y + gl_WorkGroupID.y;
    float z = product(row_of(args.markov_rows, markov_row, args.rank),
                      row_of(args.weights, 1, args.width), args.rank);
    for (uint i = 0; i < RQ_STREAMS; i++) {
        const float control = Floats(row_of(args.controls, ROW, RQ_CONTROLS)).at[i];
        const address stream = row_of(args.streams, ROW * RQ_STREAMS + i, args.width);
        z += (sigmoid(control) + args.mix_eps) * product(stream, args.weights, args.width);
    }
    return sigmoid(workgroup_sum(z));
}

/* A filter may have left a token far below the best, and the sum must not overflow. */
float probability(uint token)
{
    const float most = 60;
    Floats logits = Floats(row_of(args.logits, ROW, args.vocab));
    const float own = logits.at[token];
    float odds = 0;
    for (uint t = THREAD; t < args.vocab; t += THREADS)
        odds += exp(min(logits.at[t] - own, most));
    return 1 / workgroup_sum(odds);
}

void main()
{
    const address guess = row_of(args.guesses, ROW, 2); /* an rq_guess */
    const float confidence = args.weights != 0 ? stated() : probability(Words(guess).at[0]);
    if (THREAD == 0)
        Floats(guess).at[1] = confidence;
}
