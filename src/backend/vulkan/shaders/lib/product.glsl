/* What the matrix products share. */
#include "numbers.glsl"
#include "weights.glsl"

ARGUMENTS(rq_vk_product);
const bool GATED = UP_TYPE != RQ_VK_NO_TYPE;

rq_vk_matrix weights, up;

void take_dense_matrices()
{
    weights = args.weights;
    up = args.up;
}

void take_matrices_of(int expert)
{
    weights = Matrices(args.weights.codes).at[expert];
    if (GATED)
        up = Matrices(args.up.codes).at[expert];
}

/* Past the matrix's end, the last row is read again. */
stored_run fetch_weights(bool of_up, uint row, uint run)
{
    const uint held = min(row, args.rows - 1);
    if (UP_TYPE != TYPE && of_up)
        return fetch_run(UP_TYPE, up, held, run, args.cols);
    return fetch_run(TYPE, of_up ? up : weights, held, run, args.cols);
}

/* What that row of the matrix multiplies, for that slot. A value has so many bytes. */
address input_of(uint slot, uint row, uint bytes)
{
    return args.from + address(slot / args.slots_an_input) * (bytes * args.from_width) +
           bytes * (row / args.group_rows * args.cols);
}

/* The comparisons let a NaN through. */
float swiglu(float gate, float linear)
{
    const float limit = args.limit_or_eps;
    const float z = gate > limit ? limit : gate;
    const float clamped = abs(linear) > limit ? sign(linear) * limit : linear;
    precise const float value = z * sigmoid(z) * clamped;
    return value;
}

void put_result(uint slot, uint row, float sum, float up_sum)
{
    if (row < args.rows)
        Floats(row_of(args.to, slot, args.to_width)).at[row] = GATED ? swiglu(sum, up_sum) : sum;
}
