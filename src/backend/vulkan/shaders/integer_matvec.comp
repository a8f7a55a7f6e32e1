#version 460
/* matvec.comp for routed experts in IQ2_XXS and Q2_K, whose cost is in unpacking. A thread takes
 * *runs* of 32 columns, rounds the input's to 8-bit integers, and multiplies four at a time. */
#extension GL_EXT_spirv_intrinsics : require
#include "lib/common.glsl"
#include "lib/product.glsl"

/* OpSDot, by its numbers, since older compilers have no name for it. */
// clang-format off
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int signed_dot(uint a, uint b, spirv_literal int format);
// clang-format on
#define dot4(a, b) signed_dot(a, b, 0)

const uint ROWS = RQ_VK_INTEGER_ROWS, LINES = GATED ? 2 * ROWS : ROWS;
const uint RUN = 32, ONES = 0x01010101u, BOOK_ENTRIES = 256;

shared uvec2 book[BOOK_ENTRIES];
shared float partial[SUBGROUPS][2 * ROWS];

struct input_run {
    uvec4 low, high; /* 16 codes each */
    float step;
    vec2 code_sums; /* of each half */
};

int dot16(uvec4 a, uvec4 b)
{
    return dot4(a.x, b.x) + dot4(a.y, b.y) + dot4(a.z, b.z) + dot4(a.w, b.w);
}

/* A value that is not finite makes the step so too. */
input_run round_run(address values, uint first)
{
    const float least = 1e-30;
    eight x[4];
    uint bits = floatBitsToUint(least);
    UNROLLED (uint i = 0; i < 4; i++) {
        x[i] = load(values, first + 8 * i);
        bits = max(bits, largest_bits(x[i]));
    }
    const float largest = uintBitsToFloat(bits), inverse = 1 / largest;
    input_run run;
    UNROLLED (uint i = 0; i < 4; i++) {
        run.low[i] = packSnorm4x8(x[i / 2][i % 2] * inverse);
        run.high[i] = packSnorm4x8(x[2 + i / 2][i % 2] * inverse);
    }
    run.step = largest * (1.0 / 127);
    run.code_sums = vec2(dot16(run.low, uvec4(ONES)), dot16(run.high, uvec4(ONES)));
    return run;
}

/* No magnitude in the book is 0, so negating a byte carries nothing into the next. */
uvec2 signed_entry(uvec2 words, uint place)
{
    const uvec2 negated = spread_bits(even_signs(field(words.y, 7 * place, 7)) & 255);
    return (book[field(words.x, 8 * place, 8)] ^ negated * 255) + negated;
}

/* `run` numbers it within the whole matrix. */
float run_product(int type, rq_vk_matrix matrix, uint run, input_run x)
{
    const uint block = run / 8;
    if (type == RQ_IQ2_XXS) {
        const uvec2 words = pair_at(matrix.codes, 8 * run);
        const int sum = dot16(uvec4(signed_entry(words, 0), signed_entry(words, 1)), x.low) +
                        dot16(uvec4(signed_entry(words, 2), signed_entry(words, 3)), x.high);
        return odd_scale(f16_at(matrix.scales, 2 * block), words.y >> 28, 0.125) * sum;
    }
    const uint at = 80 * block + 16 + 32 * (run / 4 % 2), shift = 2 * (run % 4);
    const vec2 sums = vec2(dot16(quad_at(matrix.codes, at) >> shift & 3 * ONES, x.low),
                           dot16(quad_at(matrix.codes, at + 16) >> shift & 3 * ONES, x.high));
    const uvec2 bytes = uvec2(short_at(matrix.codes, 80 * block + 2 * (run % 8))) >> uvec2(0, 8);
    const vec2 factors = unpackHalf2x16(word_at(matrix.scales, 4 * block));
    return factors.x * dot(vec2(bytes & 15), sums) -
           factors.y * dot(vec2(bytes >> 4 & 15), x.code_sums);
}

float total(uint line)
{
    float sum = 0;
    for (uint i = 0; i < SUBGROUPS; i++)
        sum += partial[i][line];
    return sum;
}

void main()
{
    const uint first_row = gl_WorkGroupID.x * ROWS, slot = gl_WorkGroupID.y, runs = args.cols / RUN;
    take_matrices_of(Ints(args.picks).at[slot]);
    if (TYPE == RQ_IQ2_XXS || UP_TYPE == RQ_IQ2_XXS) {
        for (uint i = THREAD; i < BOOK_ENTRIES; i += THREADS)
            book[i] = pair_at(args.books, IQ2_XXS_BOOK + 8 * i);
        barrier();
    }

    float sums[2 * ROWS];
    UNROLLED (uint line = 0; line < LINES; line++)
        sums[line] = 0;
    for (uint run = THREAD; run < runs; run += THREADS) {
        const input_run x = round_run(input_of(slot, first_row, 4), RUN * run);
        UNROLLED (uint r = 0; r < ROWS; r++) {
            const uint at = (first_row + r) * runs + run;
            sums[r] += x.step * run_product(TYPE, weights, at, x);
            if (GATED)
                sums[ROWS + r] += x.step * run_product(UP_TYPE, up, at, x);
        }
    }

    UNROLLED (uint line = 0; line < LINES; line++) {
        const float sum = subgroupAdd(sums[line]);
        if (subgroupElect())
            partial[gl_SubgroupID][line] = sum;
    }
    barrier();
    if (THREAD < ROWS)
        put_result(slot, first_row + THREAD, total(THREAD), GATED ? total(ROWS + THREAD) : 0);
}
