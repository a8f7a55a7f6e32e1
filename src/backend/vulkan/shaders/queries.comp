#version 460
/* Rotates the indexer's queries and rounds them to FP4, then widens them again for score.comp. */
#include "lib/common.glsl"
#include "lib/indexer.glsl"
#include "lib/rotation.glsl"
#include "lib/rounding.glsl"

void main()
{
    const int position = Places(args.layer.places).at[ROW].position;
    if (!must_select(args.layer, position))
        return;
    const uint width = args.heads * RQ_INDEX_DIM, groups = RQ_INDEX_DIM / 8;
    const uint first = 8 * (gl_WorkGroupID.x * THREADS + THREAD), held = first % width;
    eight x = load(row_of(args.queries, ROW, width), held);
    const float weight = Floats(row_of(args.weights, ROW, args.heads)).at[held / RQ_INDEX_DIM];
    expect_finite(args.layer.alarm, max(largest_bits(x), magnitude_bits(weight)));

    x = rotate(x, rotation_at(args.layer.rates, position, THREAD % groups, groups), 1);
    uint scale;
    const uint codes = round_index(args.hadamard != 0 ? hadamard(x) : x, scale);
    if (first < width)
        store(rounded_queries(), first, from_e2m1(codes, from_e8m0(scale)));
}
