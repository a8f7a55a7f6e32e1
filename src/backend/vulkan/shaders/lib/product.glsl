/* What the matrix products share. */
#include "numbers.glsl"
#include "weights.glsl"

ARGUMENTS(rq_vk_product);
ARRAY(Matrices, rq_vk_matrix, 16);
layout(constant_id = 3) const int TYPE = RQ_F32;
layout(constant_id = 4) const int UP_TYPE = RQ_VK_NO_TYPE;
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
eight weights_at(bool of_up, uint row, uint col)
{
    return decode(of_up ? UP_TYPE : TYPE, of_up ? up : weights, min(row, args.rows - 1), col,
                  args.cols, args.books);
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
    const float z = gate > args.limit ? args.limit : gate;
    const float clamped = abs(linear) > args.limit ? sign(linear) * args.limit : linear;
    precise const float value = z * sigmoid(z) * clamped;
    return value;
}

void put_result(uint slot, uint row, float sum, float up_sum)
{
    if (row < args.rows)
        Floats(row_of(args.to, slot, args.to_width)).at[row] = GATED ? swiglu(sum, up_sum) : sum;
}
