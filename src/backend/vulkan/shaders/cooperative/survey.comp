#version 460
/* Raises the alarm if a matrix has eight neighbouring weights, not all zero, that would all be zero
 * in block_matmul.comp's F16. The workgroups of row y stride over the rows of expert y. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"
#include "lib/weights.glsl"

ARGUMENTS(rq_vk_survey);

const float F16_SMALLEST = 1.0 / (1 << 24);

void main()
{
    rq_vk_matrix weights = args.weights;
    if (args.routed != 0)
        weights = Matrices(args.weights.codes).at[gl_WorkGroupID.y];
    take_book(args.books);
    bool lost = false;
    for (uint row = gl_WorkGroupID.x; row < args.rows; row += gl_NumWorkGroups.x) {
        for (uint i = THREAD; i < args.cols / 8; i += THREADS) {
            const stored_run x = fetch_run(TYPE, weights, row, i / 2, args.cols);
            const uint bits =
                largest_bits(widen_run(TYPE, x, i % 2, args.books) * scale_of(TYPE, x));
            lost = lost || bits != 0 && uintBitsToFloat(bits) * args.factor < F16_SMALLEST;
        }
    }
    if (lost)
        Words(args.alarm).at[0] = 1;
}
