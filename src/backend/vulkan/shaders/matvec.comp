#version 460
/* The product for decode. A workgroup takes a few rows of the matrix and up to TOKENS slots, and
 * its threads share out the columns. Their number follows from the matrix's shape, so a slot's bits
 * do not depend on the other slots. */
#include "lib/common.glsl"
#include "lib/product.glsl"

layout(constant_id = 5) const uint TOKENS = 1; /* 1 for routed experts */
const uint ROWS = RQ_VK_MATVEC_ROWS;
const uint LINES = GATED ? 2 * ROWS : ROWS; /* the up matrix's rows follow the gate's */

shared float partial[SUBGROUPS][2 * ROWS * RQ_VK_MATVEC_TOKENS];

float total(uint line, uint token)
{
    precise float sum = 0;
    for (uint i = 0; i < SUBGROUPS; i++)
        sum += partial[i][line * TOKENS + token];
    return sum;
}

void main()
{
    const uint first_row = gl_WorkGroupID.x * ROWS, first_slot = gl_WorkGroupID.y * TOKENS;
    if (args.picks != 0)
        take_matrices_of(Ints(args.picks).at[first_slot]);
    else
        take_dense_matrices();

    address inputs[RQ_VK_MATVEC_TOKENS];
    float sums[2 * ROWS][RQ_VK_MATVEC_TOKENS];
    UNROLLED (uint t = 0; t < TOKENS; t++) {
        inputs[t] = input_of(min(first_slot + t, args.slots - 1), first_row, 4);
        UNROLLED (uint line = 0; line < LINES; line++)
            sums[line][t] = 0;
    }

    for (uint col = 8 * THREAD; col < args.cols; col += 8 * THREADS) {
        eight x[RQ_VK_MATVEC_TOKENS];
        UNROLLED (uint t = 0; t < TOKENS; t++)
            x[t] = load(inputs[t], col);
        UNROLLED (uint r = 0; r < ROWS; r++) {
            const eight w = weights_at(false, first_row + r, col);
            const eight u = GATED ? weights_at(true, first_row + r, col) : ZEROS;
            UNROLLED (uint t = 0; t < TOKENS; t++) {
                sums[r][t] = add_dot(sums[r][t], w, x[t]);
                if (GATED)
                    sums[ROWS + r][t] = add_dot(sums[ROWS + r][t], u, x[t]);
            }
        }
    }

    UNROLLED (uint line = 0; line < LINES; line++) {
        UNROLLED (uint t = 0; t < TOKENS; t++) {
            const float sum = subgroupAdd(sums[line][t]);
            if (gl_SubgroupInvocationID == 0)
                partial[gl_SubgroupID][line * TOKENS + t] = sum;
        }
    }
    barrier();
    for (uint i = THREAD; i < ROWS * TOKENS; i += THREADS) {
        const uint r = i % ROWS, t = i / ROWS;
        if (first_slot + t < args.slots)
            put_result(first_slot + t, first_row + r, total(r, t), GATED ? total(ROWS + r, t) : 0);
    }
}
