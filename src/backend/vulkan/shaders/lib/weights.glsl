/* One decoder for each type of weights, which decode and prefill both use. format/blocks.h explains
 * the types. `type` is always a specialisation constant, so one branch is compiled.
 *
 * A *run* is 16 neighbouring weights. A shader fetches a run well before it widens it, since
 * compilers put a read just before its use, and the thread then waits. The types of blocks.glsl
 * fetch nothing early. */
#include "blocks.glsl"

layout(constant_id = 3) const int TYPE = RQ_F32;
layout(constant_id = 4) const int UP_TYPE = RQ_VK_NO_TYPE;

ARRAY(Matrices, rq_vk_matrix, 16);

const uint RUN = 16;

/* IQ2_XXS's book, as F16. A shader that decodes must first have all its threads take it. */
const bool HAS_BOOK = TYPE == RQ_IQ2_XXS || UP_TYPE == RQ_IQ2_XXS;
const uint BOOK_ENTRIES = 256;
shared uvec4 shared_book[HAS_BOOK ? BOOK_ENTRIES : 1];

void take_book(address books)
{
    if (!HAS_BOOK)
        return;
    for (uint i = THREAD; i < BOOK_ENTRIES; i += THREADS)
        shared_book[i] = to_f16(centred(pair_at(books, IQ2_XXS_BOOK + 8 * i), 0));
    barrier();
}

/* The product has each bit of `signs` twice, so that one shift brings two to their F16s' signs. */
eight from_book(uint entry, uint signs)
{
    return from_f16(shared_book[entry] ^
                    uvec4(signs * 0x8001) << uvec4(15, 13, 11, 9) & 0x80008000u);
}

struct stored_run {
    uvec4 codes, more;
    uint factor, scales; /* the words that have the run's */
    rq_vk_matrix matrix;
    uint block, place; /* it is run `place` of the matrix's 256 values number `block` */
};

/* Rows are whole blocks of 256, so `place` is the same in each, and what follows from it is worked
 * out once. */
stored_run fetch_run(int type, rq_vk_matrix matrix, uint row, uint run, uint cols)
{
    const uint b = row * (cols / 256) + run / 16, p = run % 16;
    stored_run x = stored_run(uvec4(0), uvec4(0), 0, 0, matrix, b, p);
    FixedPairs pairs = FixedPairs(matrix.codes);
    FixedQuads quads = FixedQuads(matrix.codes);
    FixedWords scales = FixedWords(matrix.scales);
    if (type == RQ_F16 || type == RQ_BF16) {
        x.codes = quads.at[32 * b + 2 * p];
        x.more = quads.at[32 * b + 2 * p + 1];
    } else if (type == RQ_Q8_0) {
        x.codes = quads.at[16 * b + p];
        x.factor = scales.at[4 * b + p / 4];
    } else if (type == RQ_FP8) {
        x.codes = quads.at[16 * b + p];
        x.factor =
            scales
                .at[row / RQ_VK_FP8_TILE * (cols / RQ_VK_FP8_TILE) + run / (RQ_VK_FP8_TILE / RUN)];
    } else if (type == RQ_FP4 || type == RQ_VK_FP4_F32) {
        x.codes.xy = pairs.at[16 * b + p];
        x.factor = scales.at[type == RQ_FP4 ? 2 * b + p / 8 : 8 * b + p / 2];
    } else if (type == RQ_MXFP4) {
        x.codes = quads.at[8 * b + p / 2];
        x.factor = scales.at[2 * b + p / 8];
    } else if (type == RQ_IQ2_XXS) {
        x.codes.xy = pairs.at[8 * b + p / 2];
        x.factor = scales.at[b / 2];
    } else if (type == RQ_Q2_K) {
        x.codes = quads.at[5 * b + (1 + p / 8 * 2 + p % 2)];
        x.scales = FixedWords(matrix.codes).at[20 * b + p / 4];
        x.factor = scales.at[b];
    }
    return x;
}

/* A signed byte that is set into the low bits of a large power of two needs only a subtraction. A
 * conversion from an integer is slow. */
vec4 from_signed_bytes(uint codes)
{
    const uvec2 ZERO = uvec2(0x4B000080u, 0x47008000u); /* 2^23 + 128, and 2^15 + 128 */
    const uvec4 bytes = uvec4(codes, codes, codes >> 16, codes >> 16) & uvec2(0xFF, 0xFF00).xyxy;
    precise const vec4 values = uintBitsToFloat(bytes ^ ZERO.xyxy) - uintBitsToFloat(ZERO.xyxy);
    return values;
}

/* The low two bits of each byte, plus 4. They become the high bits of that F16's fraction. */
vec4 raised_pairs(uint codes)
{
    const vec2 even = unpackHalf2x16(codes << 8 & 0x03000300u | 0x44004400u);
    const vec2 odd = unpackHalf2x16(codes & 0x03000300u | 0x44004400u);
    return vec4(even.x, odd.x, even.y, odd.y);
}

eight from_q2_k(uvec2 codes, stored_run x)
{
    const uint both = x.scales >> 8 * (x.place % 4);
    precise const vec2 factors = unpackHalf2x16(x.factor) * vec2(both & 15, both >> 4 & 15);
    precise const vec4 offset = vec4(fma(factors.x, -4, -factors.y));
    const uvec2 own = codes >> 2 * (x.place / 2 % 4);
    precise const eight values = eight(fma(raised_pairs(own.x), factors.xxxx, offset),
                                       fma(raised_pairs(own.y), factors.xxxx, offset));
    return values;
}

const float E2M1_AS_F16 = 1.0 / 16384;

/* The first or the second eight, which must still be multiplied by scale_of(). */
eight widen_run(int type, stored_run x, uint part, address books)
{
    const uvec2 bytes = part == 0 ? x.codes.xy : x.codes.zw;
    if (type == RQ_F16)
        return from_f16(part == 0 ? x.codes : x.more);
    if (type == RQ_BF16)
        return from_bf16(part == 0 ? x.codes : x.more);
    if (type == RQ_Q8_0)
        return eight(from_signed_bytes(bytes.x), from_signed_bytes(bytes.y));
    if (type == RQ_FP8)
        return from_e4m3(bytes, uintBitsToFloat(x.factor));
    if (type == RQ_FP4 || type == RQ_VK_FP4_F32)
        return from_e2m1(part == 0 ? x.codes.x : x.codes.y, E2M1_AS_F16);
    if (type == RQ_MXFP4)
        return from_e2m1(bytes >> 4 * (x.place % 2), E2M1_AS_F16);
    if (type == RQ_Q2_K)
        return from_q2_k(bytes, x);
    const uint g = 2 * x.place + part;
    if (type == RQ_IQ2_XXS)
        return from_book(field(x.codes.x, 8 * (g % 4), 8),
                         even_signs(field(x.codes.y, 7 * (g % 4), 7)));
    return read_eight(type, x.matrix, x.block, g, books);
}

float scale_of(int type, stored_run x)
{
    if (type == RQ_Q8_0)
        return from_f16(x.factor >> 16 * (x.place / 2 % 2));
    if (type == RQ_FP4 || type == RQ_MXFP4)
        return from_e8m0(field(x.factor, 8 * (x.place / 2 % 4), 8)) * (1 / E2M1_AS_F16);
    if (type == RQ_VK_FP4_F32)
        return uintBitsToFloat(x.factor) * (1 / E2M1_AS_F16);
    if (type == RQ_IQ2_XXS)
        return odd_scale(from_f16(x.factor >> 16 * (x.block % 2)), x.codes.y >> 28, 0.125);
    return 1;
}
