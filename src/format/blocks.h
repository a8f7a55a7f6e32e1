/* Decoders for GGUF's block types, for the host and the GPU alike.
 *
 * Each gives values 8 group .. 8 group + 7 of one block, which may lie at any address. Scales are
 * multiplied in the order that ggml uses, so the values equal its own to the last bit. In the types
 * of 256 values a *run* is 32 of them: four groups.
 */
#ifndef RQ_FORMAT_BLOCKS_H
#define RQ_FORMAT_BLOCKS_H

#include "format/codebooks.h"
#include "format/numbers.h"
#include "format/tensor.h"

/* X(type, decoder, values in a block, bytes in a block) */
#define RQ_BLOCK_TYPES(X)                                                                          \
    X(RQ_Q4_0, rq_decode_q4_0, 32, 18)                                                             \
    X(RQ_Q4_1, rq_decode_q4_1, 32, 20)                                                             \
    X(RQ_Q5_0, rq_decode_q5_0, 32, 22)                                                             \
    X(RQ_Q5_1, rq_decode_q5_1, 32, 24)                                                             \
    X(RQ_Q8_0, rq_decode_q8_0, 32, 34)                                                             \
    X(RQ_IQ4_NL, rq_decode_iq4_nl, 32, 18)                                                         \
    X(RQ_MXFP4, rq_decode_mxfp4, 32, 17)                                                           \
    X(RQ_Q2_K, rq_decode_q2_k, 256, 84)                                                            \
    X(RQ_Q3_K, rq_decode_q3_k, 256, 110)                                                           \
    X(RQ_Q4_K, rq_decode_q4_k, 256, 144)                                                           \
    X(RQ_Q5_K, rq_decode_q5_k, 256, 176)                                                           \
    X(RQ_Q6_K, rq_decode_q6_k, 256, 210)                                                           \
    X(RQ_IQ4_XS, rq_decode_iq4_xs, 256, 136)                                                       \
    X(RQ_IQ2_XXS, rq_decode_iq2_xxs, 256, 66)                                                      \
    X(RQ_IQ2_XS, rq_decode_iq2_xs, 256, 74)                                                        \
    X(RQ_IQ2_S, rq_decode_iq2_s, 256, 82)                                                          \
    X(RQ_IQ3_XXS, rq_decode_iq3_xxs, 256, 98)                                                      \
    X(RQ_IQ3_S, rq_decode_iq3_s, 256, 110)                                                         \
    X(RQ_IQ1_S, rq_decode_iq1_s, 256, 50)                                                          \
    X(RQ_IQ1_M, rq_decode_iq1_m, 256, 56)

/* A decoder reads through the rq_load functions and ends in an rq_scale one. The GPU overloads
 * both, for bytes whose alignment it knows and for an output in F16, so there these are templates.
 */
#ifdef __cplusplus
#define RQ_READS                                                                                   \
    template <class rq_byte>                                                                       \
    RQ_SHARED
#define RQ_DECODES                                                                                 \
    template <class rq_eight, class rq_byte>                                                       \
    RQ_SHARED
#else
#define RQ_READS RQ_SHARED
#define RQ_DECODES RQ_SHARED
typedef uint8_t rq_byte;
typedef float rq_eight[8];
#endif

/* Most types have no use for the code books. */
#define RQ_DECODER(name)                                                                           \
    RQ_DECODES void name(rq_eight out, const rq_byte *block, int group,                            \
                         __attribute__((unused)) const rq_codebooks *books)

RQ_READS float rq_load_f16(const rq_byte *at)
{
    return rq_f16_to_float(rq_load16(at));
}

/* The `count` bits of `word` from bit `first` up. */
RQ_SHARED int rq_field(uint32_t word, int first, int count)
{
    return (int)(word >> first & ((1U << count) - 1));
}

/* A group's eight codes travel in one word, a byte each. This gives the same field of each. */
RQ_READS uint64_t rq_fields(const rq_byte *bytes, int first, int count)
{
    return rq_load64(bytes) >> first & 0x0101010101010101U * ((1U << count) - 1);
}

RQ_SHARED int rq_code(uint64_t codes, int j)
{
    return (int)(codes >> 8 * j & 255);
}

/* Of `groups` groups stored together, the first half are low nibbles and the rest high ones. */
RQ_READS uint64_t rq_nibbles(const rq_byte *bytes, int group, int groups)
{
    const int half = groups / 2;
    return rq_fields(&bytes[8 * (group & (half - 1))], group & half ? 4 : 0, 4);
}

/* Two bits a value: each 32 bytes hold four runs, from the low bits up. */
RQ_READS uint64_t rq_bit_pairs(const rq_byte *bytes, int group)
{
    return rq_fields(&bytes[32 * (group >> 4) + 8 * (group & 3)], 2 * (group >> 2 & 3), 2);
}

/* One bit a value: 32 bytes hold all eight runs. */
RQ_READS uint64_t rq_single_bits(const rq_byte *bytes, int group)
{
    return rq_fields(&bytes[8 * (group & 3)], group >> 2, 1);
}

/* Bit j of `bits` as byte j. */
RQ_SHARED uint64_t rq_spread_bits(uint32_t bits)
{
    const uint32_t low = (bits & 15) * 0x00204081U & 0x01010101U;
    const uint32_t high = (bits >> 4) * 0x00204081U & 0x01010101U;
    return low | (uint64_t)high << 32;
}

RQ_SHARED void rq_scale_centred(float out[8], uint64_t codes, float scale, int centre)
{
    for (int j = 0; j < 8; j++)
        out[j] = scale * (float)(rq_code(codes, j) - centre);
}

RQ_SHARED void rq_scale_offset(float out[8], uint64_t codes, float scale, float offset)
{
    for (int j = 0; j < 8; j++)
        out[j] = scale * (float)rq_code(codes, j) + offset;
}

RQ_SHARED void rq_scale_iq4(float out[8], uint64_t codes, float scale, const rq_codebooks *books)
{
    for (int j = 0; j < 8; j++)
        out[j] = scale * (float)books->iq4_nl[rq_code(codes, j)];
}

RQ_SHARED void rq_scale_e2m1(float out[8], uint64_t codes, float scale)
{
    for (int j = 0; j < 8; j++)
        out[j] = scale * rq_e2m1_to_float(rq_code(codes, j));
}

/* Bit j of `signs` negates value j. */
RQ_SHARED void rq_scale_signed(float out[8], uint64_t magnitudes, float scale, uint32_t signs)
{
    for (int j = 0; j < 8; j++)
        out[j] = rq_with_sign(scale * (float)rq_code(magnitudes, j), signs >> j);
}

/* Adds the eighth sign to seven stored ones: it makes their number even. */
RQ_SHARED uint32_t rq_even_signs(uint32_t seven)
{
#ifdef __CUDA_ARCH__
    return seven + (__popc(seven) << 7); /* no user looks above it */
#else
    return seven | (0x6996U >> ((seven ^ seven >> 4) & 15) & 1) << 7;
#endif
}

/* Code book entries are aligned, so each is one load. */
RQ_SHARED uint64_t rq_entry8(const void *entry)
{
    uint64_t bytes;
#ifdef __CUDA_ARCH__
    bytes = *(const uint64_t *)entry;
#else
    memcpy(&bytes, entry, sizeof bytes);
#endif
    return bytes;
}

RQ_SHARED uint64_t rq_entry_pair(const uint8_t *first, const uint8_t *second)
{
#ifdef __CUDA_ARCH__
    return *(const uint32_t *)first | (uint64_t)(*(const uint32_t *)second) << 32;
#else
    return rq_load32(first) | (uint64_t)rq_load32(second) << 32;
#endif
}

/* 0: F16 scale; 2: nibbles. */
RQ_DECODER(rq_decode_q4_0)
{
    rq_scale_centred(out, rq_nibbles(block + 2, group, 4), rq_load_f16(block), 8);
}

/* 0: F16 scale; 2: F16 offset; 4: nibbles. */
RQ_DECODER(rq_decode_q4_1)
{
    rq_scale_offset(out, rq_nibbles(block + 4, group, 4), rq_load_f16(block),
                    rq_load_f16(block + 2));
}

/* 0: F16 scale; 2: fifth bits; 6: nibbles. */
RQ_DECODER(rq_decode_q5_0)
{
    const uint64_t codes = rq_nibbles(block + 6, group, 4) | rq_spread_bits(block[2 + group]) << 4;
    rq_scale_centred(out, codes, rq_load_f16(block), 16);
}

/* 0: F16 scale; 2: F16 offset; 4: fifth bits; 8: nibbles. */
RQ_DECODER(rq_decode_q5_1)
{
    const uint64_t codes = rq_nibbles(block + 8, group, 4) | rq_spread_bits(block[4 + group]) << 4;
    rq_scale_offset(out, codes, rq_load_f16(block), rq_load_f16(block + 2));
}

/* 0: F16 scale; 2: signed bytes. */
RQ_DECODER(rq_decode_q8_0)
{
    rq_scale_centred(out, rq_load64(&block[2 + 8 * group]) ^ 0x8080808080808080U,
                     rq_load_f16(block), 128);
}

/* 0: F16 scale; 2: nibbles that index the code book. */
RQ_DECODER(rq_decode_iq4_nl)
{
    rq_scale_iq4(out, rq_nibbles(block + 2, group, 4), rq_load_f16(block), books);
}

/* 0: E8M0 scale; 1: E2M1 nibbles. */
RQ_DECODER(rq_decode_mxfp4)
{
    rq_scale_e2m1(out, rq_nibbles(block + 1, group, 4), rq_e8m0_to_float(block[0]));
}

/* 0: a scale nibble and a minimum nibble for each 16; 16: bit pairs; 80, 82: their F16 factors. */
RQ_DECODER(rq_decode_q2_k)
{
    const int pair = block[group >> 1];
    rq_scale_offset(out, rq_bit_pairs(block + 16, group),
                    rq_load_f16(block + 80) * (float)(pair & 15),
                    -(rq_load_f16(block + 82) * (float)(pair >> 4)));
}

/* 0: third bits; 32: bit pairs; 96: a 6-bit scale for each 16; 108: F16 factor. */
RQ_READS uint64_t rq_q3_k_codes(const rq_byte *block, int group)
{
    return rq_bit_pairs(block + 32, group) | rq_single_bits(block, group) << 2;
}

RQ_READS int rq_q3_k_scale(const rq_byte *block, int u)
{
    return (rq_field(block[96 + (u & 7)], 4 * (u >> 3), 4) |
            rq_field(block[104 + (u & 3)], 2 * (u >> 2), 2) << 4) -
           32;
}

RQ_DECODER(rq_decode_q3_k)
{
    rq_scale_centred(out, rq_q3_k_codes(block, group),
                     rq_load_f16(block + 108) * (float)rq_q3_k_scale(block, group >> 1), 4);
}

/* What Q4_K and Q5_K share. 0, 2: F16 factors; 4: a 6-bit scale and minimum for each run. */
RQ_READS int rq_k_run_scale(const rq_byte *block, int run)
{
    const int scales = block[4 + (run & 3)];
    return run < 4 ? scales & 63 : (block[12 + (run & 3)] & 15) | scales >> 6 << 4;
}

RQ_READS int rq_k_run_minimum(const rq_byte *block, int run)
{
    const int minimums = block[8 + (run & 3)];
    return run < 4 ? minimums & 63 : block[12 + (run & 3)] >> 4 | minimums >> 6 << 4;
}

RQ_DECODES void rq_scale_k_run(rq_eight out, uint64_t codes, const rq_byte *block, int run)
{
    rq_scale_offset(out, codes, rq_load_f16(block) * (float)rq_k_run_scale(block, run),
                    -(rq_load_f16(block + 2) * (float)rq_k_run_minimum(block, run)));
}

/* 16: nibbles, 64 together. */
RQ_READS uint64_t rq_q4_k_codes(const rq_byte *block, int group)
{
    return rq_nibbles(&block[16 + 32 * (group >> 3)], group, 8);
}

RQ_DECODER(rq_decode_q4_k)
{
    rq_scale_k_run(out, rq_q4_k_codes(block, group), block, group >> 2);
}

/* 16: fifth bits; 48: nibbles, 64 together. */
RQ_READS uint64_t rq_q5_k_codes(const rq_byte *block, int group)
{
    return rq_q4_k_codes(block + 32, group) | rq_single_bits(block + 16, group) << 4;
}

RQ_DECODER(rq_decode_q5_k)
{
    rq_scale_k_run(out, rq_q5_k_codes(block, group), block, group >> 2);
}

/* 0: nibbles, 128 together; 128: high bit pairs; 192: a signed scale for each 16; 208: F16 factor.
 */
RQ_READS uint64_t rq_q6_k_codes(const rq_byte *block, int group)
{
    return rq_nibbles(&block[64 * (group >> 4)], group, 16) | rq_bit_pairs(block + 128, group) << 4;
}

RQ_DECODER(rq_decode_q6_k)
{
    rq_scale_centred(out, rq_q6_k_codes(block, group),
                     rq_load_f16(block + 208) * (float)(int8_t)block[192 + (group >> 1)], 32);
}

/* 0: F16 factor; 2, 4: the high and low bits of a 6-bit scale for each run; 8: nibbles. */
RQ_DECODER(rq_decode_iq4_xs)
{
    const int run = group >> 2;
    const int scale = rq_field(block[4 + (run >> 1)], 4 * (run & 1), 4) |
                      rq_field(rq_load16(block + 2), 2 * run, 2) << 4;
    rq_scale_iq4(out, rq_nibbles(&block[8 + 16 * run], group, 4),
                 rq_load_f16(block) * (float)(scale - 32), books);
}

/* The IQ1, IQ2 and IQ3 types multiply their factor by an odd number. */
RQ_SHARED float rq_odd_scale(float factor, int code, float unit)
{
    return factor * ((float)(2 * code + 1) * unit);
}

/* 0: F16 factor; 2: for each run, four indices, then a word of four times 7 signs and a scale. */
RQ_DECODER(rq_decode_iq2_xxs)
{
    const rq_byte *run = &block[2 + 8 * (group >> 2)];
    const uint32_t word = rq_load32(run + 4);
    rq_scale_signed(out, rq_entry8(books->iq2_xxs[run[group & 3]]),
                    rq_odd_scale(rq_load_f16(block), rq_field(word, 28, 4), 0.125F),
                    rq_even_signs(rq_field(word, 7 * (group & 3), 7)));
}

/* 0: F16 factor; 2: a 9-bit index and 7 signs for each group; 66: a scale nibble for each 16. */
RQ_DECODER(rq_decode_iq2_xs)
{
    const uint32_t word = rq_load16(&block[2 + 2 * group]);
    const int scale = rq_field(block[66 + (group >> 2)], 2 * (group & 2), 4);
    rq_scale_signed(out, rq_entry8(books->iq2_xs[word & 511]),
                    rq_odd_scale(rq_load_f16(block), scale, 0.125F), rq_even_signs(word >> 9));
}

/* 0: F16 factor; 2: low index bytes; 34: signs; 66: high index bits; 74: a nibble for each 16. */
RQ_DECODER(rq_decode_iq2_s)
{
    const int run = group >> 2;
    const int index = block[2 + group] | rq_field(block[66 + run], 2 * (group & 3), 2) << 8;
    const int scale = rq_field(block[74 + run], 2 * (group & 2), 4);
    rq_scale_signed(out, rq_entry8(books->iq2_s[index]),
                    rq_odd_scale(rq_load_f16(block), scale, 0.125F), block[34 + group]);
}

/* 0: F16 factor; 2: an index for each 4; 66: a word of signs and scale for each run. */
RQ_DECODER(rq_decode_iq3_xxs)
{
    const rq_byte *index = &block[2 + 2 * group];
    const uint32_t word = rq_load32(&block[66 + 4 * (group >> 2)]);
    rq_scale_signed(out, rq_entry_pair(books->iq3_xxs[index[0]], books->iq3_xxs[index[1]]),
                    rq_odd_scale(rq_load_f16(block), rq_field(word, 28, 4), 0.25F),
                    rq_even_signs(rq_field(word, 7 * (group & 3), 7)));
}

/* 0: F16 factor; 2: a low index byte for each 4; 66: ninth bits; 74: signs; 106: a nibble a run. */
RQ_DECODER(rq_decode_iq3_s)
{
    const int ninth = rq_field(block[66 + (group >> 2)], 2 * (group & 3), 2);
    const int first = block[2 + 2 * group] | (ninth & 1) << 8;
    const int second = block[3 + 2 * group] | (ninth & 2) << 7;
    const int scale = rq_field(block[106 + (group >> 3)], group & 4, 4);
    rq_scale_signed(out, rq_entry_pair(books->iq3_s[first], books->iq3_s[second]),
                    rq_odd_scale(rq_load_f16(block), scale, 1), block[74 + group]);
}

/* An IQ1 entry, shifted by an eighth: down if `shift_down` is 1, else up. */
RQ_SHARED void rq_scale_iq1(float out[8], const int8_t *entry, float scale, int shift_down)
{
    const uint64_t codes = rq_entry8(entry);
    const float shift = rq_with_sign(0.125F, shift_down);
    for (int j = 0; j < 8; j++)
        out[j] = scale * ((float)(int8_t)rq_code(codes, j) + shift);
}

/* 0: F16 factor; 2: low index bytes; 34: for each run, high index bits, a scale and a shift. */
RQ_DECODER(rq_decode_iq1_s)
{
    const uint32_t word = rq_load16(&block[34 + 2 * (group >> 2)]);
    const int index = block[2 + group] | rq_field(word, 3 * (group & 3), 3) << 8;
    rq_scale_iq1(out, books->iq1_s[index],
                 rq_odd_scale(rq_load_f16(block), rq_field(word, 12, 3), 1), rq_field(word, 15, 1));
}

/* 0: low index bytes; 32: high index bits and a shift for each group; 48: four words, each of four
 * 3-bit scales and a nibble of the F16 factor. */
RQ_READS uint16_t rq_iq1_m_factor(const rq_byte *block)
{
    return (uint16_t)(block[49] >> 4 | (block[51] & 0xF0) | (block[53] & 0xF0) << 4 |
                      (block[55] & 0xF0) << 8);
}

RQ_DECODER(rq_decode_iq1_m)
{
    const uint16_t factor = rq_iq1_m_factor(block);
    const int nibble = rq_field(block[32 + (group >> 1)], 4 * (group & 1), 4);
    const int scale = rq_field(rq_load16(&block[48 + 2 * (group >> 3)]), 3 * (group >> 1 & 3), 3);
    rq_scale_iq1(out, books->iq1_s[block[group] | (nibble & 7) << 8],
                 rq_odd_scale(rq_f16_to_float(factor), scale, 1), nibble >> 3);
}

/* The scale of the value at (row, col) of an RQ_FP8 or RQ_FP4 tensor. */
RQ_SHARED float rq_tensor_scale(const rq_tensor *tensor, int row, int col)
{
    const size_t cols = tensor->cols;
    const int tile = rq_fp8_tile(tensor), bits = 5 + (tile > 32) + (tile > 64);
    const size_t at = tensor->type == RQ_FP8
                          ? (row >> bits) * ((cols + tile - 1) >> bits) + (col >> bits)
                          : (row * cols + col) / RQ_FP4_BLOCK;
    return tensor->float_scales ? rq_bits_float(rq_load32(tensor->scales + 4 * at))
                                : rq_e8m0_to_float(tensor->scales[at]);
}

/* Value `at` of an RQ_F32, RQ_F16 or RQ_BF16 array. */
RQ_SHARED float rq_plain_value(rq_type type, const uint8_t *data, size_t at)
{
    if (type == RQ_F32)
        return rq_bits_float(rq_load32(data + 4 * at));
    const uint16_t code = rq_load16(data + 2 * at);
    return type == RQ_F16 ? rq_f16_to_float(code) : rq_bf16_to_float(code);
}

RQ_SHARED void rq_decode_fp8(float out[8], const uint8_t *codes, float scale)
{
    for (int j = 0; j < 8; j++)
        out[j] = scale * rq_e4m3_to_float(codes[j]);
}

RQ_SHARED void rq_decode_fp4(float out[8], const uint8_t *codes, float scale)
{
    const uint32_t nibbles = rq_load32(codes);
    for (int j = 0; j < 8; j++)
        out[j] = scale * rq_e2m1_to_float(nibbles >> 4 * j);
}

/* Values col .. col + 7 of a row, for any type but the integers. `col` is a multiple of 8, and the
 * row must have all eight. */
RQ_SHARED void rq_tensor_decode8(float out[8], const rq_tensor *tensor, int row, int col,
                                 const rq_codebooks *books)
{
    const size_t at = (size_t)row * tensor->cols + col;
    switch (tensor->type) {
#define RQ_DECODE_CASE(TYPE, decode, values, bytes)                                                \
    case TYPE:                                                                                     \
        decode(out, tensor->data + at / (values) * (bytes), (int)(at % (values) / 8), books);      \
        break;
        RQ_BLOCK_TYPES(RQ_DECODE_CASE)
#undef RQ_DECODE_CASE
    case RQ_FP8:
        rq_decode_fp8(out, tensor->data + at, rq_tensor_scale(tensor, row, col));
        break;
    case RQ_FP4:
        rq_decode_fp4(out, tensor->data + at / 2, rq_tensor_scale(tensor, row, col));
        break;
    default:
        for (int j = 0; j < 8; j++)
            out[j] = rq_plain_value(tensor->type, tensor->data, at + j);
    }
}

#endif
