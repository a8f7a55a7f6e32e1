/* What every shader starts with: memory, the shape of a workgroup, and sums over it. */
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "interface.h"

#define address uint64_t
#define eight mat2x4 /* consecutive values, the unit that a thread works on */
// clang-format off
#define UNROLLED [[unroll]] for
#define ROLLED [[dont_unroll]] for
// clang-format on

/* A workgroup is whole subgroups, of 8 to 64 lanes. Constants 3 to 9 are a shader's own. */
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint THREADS = 64;
layout(constant_id = 2) const uint LANES = 32;
const uint SUBGROUPS = THREADS / LANES;
#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)

#define ARGUMENTS(type)                                                                            \
    layout(push_constant, std430) uniform Arguments                                                \
    {                                                                                              \
        type args;                                                                                 \
    }

/* Name(address).at[i] is an element of an array at that address. */
#define ARRAY(Name, type, alignment)                                                               \
    layout(buffer_reference, std430, buffer_reference_align = alignment) buffer Name               \
    {                                                                                              \
        type at[];                                                                                 \
    }
ARRAY(Floats, float, 4);
ARRAY(Ints, int, 4);
ARRAY(Words, uint, 4);
ARRAY(Pairs, uvec2, 8);
ARRAY(Quads, uvec4, 16);
ARRAY(Vectors, vec4, 16);
ARRAY(Addresses, address, 8);
ARRAY(Places, rq_vk_place, 8);
ARRAY(Tiles, rq_vk_tile, 4);

const eight ZEROS = eight(0);

address row_of(address rows, uint row, uint width)
{
    return rows + address(row) * (4 * width);
}

/* `first` is a multiple of 8. */
eight load(address values, uint first)
{
    return eight(Vectors(values).at[first / 4], Vectors(values).at[first / 4 + 1]);
}

void store(address values, uint first, eight x)
{
    Vectors(values).at[first / 4] = x[0];
    Vectors(values).at[first / 4 + 1] = x[1];
}

/* sum + a . b, in one order wherever it is compiled. */
float add_dot(float sum, vec4 a, vec4 b)
{
    precise const float result = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
    return result;
}

float add_dot(float sum, eight a, eight b)
{
    return add_dot(add_dot(sum, a[0], b[0]), a[1], b[1]);
}

shared float subgroup_sums[SUBGROUPS];

/* All threads must call it, and all get the same bits. */
float workgroup_sum(float value)
{
    const float own = subgroupAdd(value);
    if (SUBGROUPS == 1)
        return own;
    barrier();
    if (subgroupElect())
        subgroup_sums[gl_SubgroupID] = own;
    barrier();
    float sum = 0;
    for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += LANES)
        sum += subgroup_sums[i];
    return subgroupAdd(sum);
}

/* One over the root mean square, from each thread's sum of squares. */
float inverse_rms(float squares, uint count, float eps)
{
    return inversesqrt(workgroup_sum(squares) / count + eps);
}

float inverse_rms_at(address values, uint count, float eps)
{
    float squares = 0;
    for (uint i = 8 * THREAD; i < count; i += 8 * THREADS) {
        const eight x = load(values, i);
        squares = add_dot(squares, x, x);
    }
    return inverse_rms(squares, count, eps);
}

/* Drivers may assume that no value is infinite, so the exponential must not overflow. A NaN fails
 * the comparison, and stays one. */
float sigmoid(float z)
{
    return 1 / (1 + exp(z < -87 ? 87 : -z));
}
