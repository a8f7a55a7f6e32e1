#version 460
/* matvec.comp for routed experts in IQ2_XXS and Q2_K, whose cost is in unpacking. The workgroup
 * rounds one slot's input to 8-bit integers, in *spans* of 32 columns. Each subgroup then takes a
 * few rows, and multiplies four values at a time. */
#extension GL_EXT_spirv_intrinsics : require
#include "lib/common.glsl"
#include "lib/product.glsl"

/* OpSDot, by its numbers, since older compilers have no name for it. */
// clang-format off
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int signed_dot(uint a, uint b, spirv_literal int format);
// clang-format on
#define dot4(a, b) signed_dot(a, b, 0)

layout(constant_id = 5) const uint COLS = 256;
layout(constant_id = 6) const uint ROWS = 2; /* of a subgroup */
const uint LINES = GATED ? 2 * ROWS : ROWS;  /* the up matrix's rows follow the gate's */
const uint SPANS = COLS / 32, ONES = 0x01010101u;

shared uvec2 book[BOOK_ENTRIES];
/* The input: the first 16 codes of each span, then the last 16 of each. */
shared uvec4 codes[2 * SPANS];
shared int code_sums[2 * SPANS];
shared float steps[SPANS];

#define FIRST_ROW ((gl_WorkGroupID.x * SUBGROUPS + gl_SubgroupID) * ROWS)

int dot16(uvec4 a, uvec4 b)
{
    return dot4(a.x, b.x) + dot4(a.y, b.y) + dot4(a.z, b.z) + dot4(a.w, b.w);
}

/* Two lanes share a span. A value that is not finite makes the step so too. */
void round_input(address values)
{
    const float least = 1e-30;
    ROLLED (uint i = THREAD; i < 2 * SPANS; i += THREADS) {
        const eight low = load(values, 16 * i), high = load(values, 16 * i + 8);
        const uint bits = max(max(largest_bits(low), largest_bits(high)), floatBitsToUint(least));
        const float largest = uintBitsToFloat(max(bits, subgroupShuffleXor(bits, 1)));
        const float inverse = 1 / largest;
        const uvec4 own = uvec4(packSnorm4x8(low[0] * inverse), packSnorm4x8(low[1] * inverse),
                                packSnorm4x8(high[0] * inverse), packSnorm4x8(high[1] * inverse));
        codes[i % 2 * SPANS + i / 2] = own;
        code_sums[i % 2 * SPANS + i / 2] = dot16(own, uvec4(ONES));
        if (i % 2 == 0)
            steps[i / 2] = largest * (1.0 / 127);
    }
}

/* No magnitude in the book is 0, so negating a byte carries nothing into the next. */
uvec2 signed_entry(uvec2 words, uint place)
{
    const uvec2 negated = spread_bits(even_signs(field(words.y, 7 * place, 7)) & 255);
    return (book[field(words.x, 8 * place, 8)] ^ negated * 255) + negated;
}

/* In the input's steps. A span is two runs, which differ only in Q2_K's codes. */
float span_product(int type, rq_vk_matrix matrix, uint row, uint span)
{
    const stored_run x = fetch_run(type, matrix, row, 2 * span, COLS);
    const uvec4 low = codes[span], high = codes[SPANS + span];
    if (type == RQ_IQ2_XXS) {
        const uvec2 words = x.codes.xy;
        const int sum = dot16(uvec4(signed_entry(words, 0), signed_entry(words, 1)), low) +
                        dot16(uvec4(signed_entry(words, 2), signed_entry(words, 3)), high);
        return scale_of(type, x) * sum;
    }
    const uvec4 more = fetch_run(type, matrix, row, 2 * span + 1, COLS).codes;
    const uint shift = 2 * (span % 4);
    const ivec2 sums =
        ivec2(dot16(x.codes >> shift & 3 * ONES, low), dot16(more >> shift & 3 * ONES, high));
    const ivec4 nibbles = ivec4(x.scales >> 16 * (span % 2)) >> ivec4(0, 4, 8, 12) & 15;
    const vec2 factors = unpackHalf2x16(x.factor);
    return factors.x * (nibbles.x * sums.x + nibbles.z * sums.y) -
           factors.y * (nibbles.y * code_sums[span] + nibbles.w * code_sums[SPANS + span]);
}

void main()
{
    const uint slot = gl_WorkGroupID.y, lane = gl_SubgroupInvocationID;
    take_matrices_of(Ints(args.picks).at[slot]);
    if (HAS_BOOK)
        ROLLED (uint i = THREAD; i < BOOK_ENTRIES; i += THREADS)
            book[i] = pair_at(args.books, IQ2_XXS_BOOK + 8 * i);
    round_input(input_of(slot, 0, 4));
    barrier();

    float sums[LINES];
    UNROLLED (uint i = 0; i < LINES; i++)
        sums[i] = 0;
    ROLLED (uint span = lane; span < SPANS; span += LANES) {
        UNROLLED (uint i = 0; i < LINES; i++)
            sums[i] +=
                steps[span] * (i < ROWS ? span_product(TYPE, weights, FIRST_ROW + i, span)
                                        : span_product(UP_TYPE, up, FIRST_ROW + i - ROWS, span));
    }

    vec2 own;
    UNROLLED (uint r = 0; r < ROWS; r++) {
        const vec2 sum =
            vec2(subgroupAdd(sums[r]), GATED ? subgroupAdd(sums[LINES - ROWS + r]) : 0);
        own = r == 0 || r == lane ? sum : own;
    }
    if (lane < ROWS)
        put_result(slot, FIRST_ROW + lane, own.x, own.y);
}
