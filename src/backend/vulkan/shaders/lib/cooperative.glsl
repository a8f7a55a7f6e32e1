/* Products of 16 by 16 *blocks* on the matrix units, in F16 with F32 sums. A workgroup that uses
 * them is RQ_VK_MATRIX_SUBGROUPS subgroups, and a block belongs to one of those.
 *
 * Where the device's matrices are 8 by 8, a block is four of them, row by row. Macros work on
 * blocks in place, since a function would copy them. */
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

layout(constant_id = 10) const uint SIDE = 16; /* of the device's matrices */
const uint BLOCK = 16, ACROSS = BLOCK / SIDE, PARTS = ACROSS * ACROSS;

#define left_part coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define right_part coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define sums_part coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
#define left_block left_part[4]
#define right_block right_part[4]
#define sums_block sums_part[4]

#define EACH_PART(p) UNROLLED (uint p = 0; p < PARTS; p++)

/* Of part `p` of a block, in an array that holds `each` values in an element and whose lines are
 * `stride` elements apart. */
uint part_offset(uint p, uint stride, uint each)
{
    return p / ACROSS * SIDE * stride + p % ACROSS * SIDE / each;
}

// clang-format off
#define LOAD_ROWS(block, array, at, stride, each) \
    EACH_PART (p) \
        coopMatLoad(block[p], array, (at) + part_offset(p, stride, each), stride, \
                    gl_CooperativeMatrixLayoutRowMajor)

#define LOAD_COLUMNS(block, array, at, stride, each) \
    EACH_PART (p) \
        coopMatLoad(block[p % ACROSS * ACROSS + p / ACROSS], array, \
                    (at) + part_offset(p, stride, each), stride, \
                    gl_CooperativeMatrixLayoutColumnMajor)

#define STORE_ROWS(block, array, at, stride, each) \
    EACH_PART (p) \
        coopMatStore(block[p], array, (at) + part_offset(p, stride, each), stride, \
                     gl_CooperativeMatrixLayoutRowMajor)

#define CLEAR(sums) \
    EACH_PART (p) \
        sums[p] = sums_part(0)

#define ADD_PRODUCT(sums, left, right) \
    EACH_PART (p) \
        UNROLLED (uint j = 0; j < ACROSS; j++) \
            sums[p] = coopMatMulAdd(left[p / ACROSS * ACROSS + j], \
                                    right[j * ACROSS + p % ACROSS], sums[p])

/* Blocks stay in registers only while each index is a constant, which a loop with barriers does not
 * promise. So such a loop takes the first block, and then moves the others up. */
#define DROP_FIRST(blocks, count) \
    UNROLLED (uint j = 0; j < (count) - 1; j++) \
        EACH_PART (p) \
            blocks[j][p] = blocks[j + 1][p]
// clang-format on
