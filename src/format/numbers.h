/* The narrow floating-point formats, for the host and the GPU alike. Narrowing goes to the nearest
 * value, and a tie to the even code. */
#ifndef RQ_FORMAT_NUMBERS_H
#define RQ_FORMAT_NUMBERS_H

#include <math.h>
#include <string.h>

#include "base/common.h"

#define RQ_E4M3_MAX 448.0F
#define RQ_E2M1_MAX 6.0F

RQ_SHARED uint32_t rq_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

RQ_SHARED float rq_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Little-endian fields at any address. */
RQ_SHARED uint16_t rq_load16(const uint8_t *at)
{
    return (uint16_t)(at[0] | at[1] << 8);
}

RQ_SHARED uint32_t rq_load32(const uint8_t *at)
{
    return rq_load16(at) | (uint32_t)rq_load16(at + 2) << 16;
}

RQ_SHARED uint64_t rq_load64(const uint8_t *at)
{
    return rq_load32(at) | (uint64_t)rq_load32(at + 4) << 32;
}

/* The code of a finite `magnitude` in a format with that many mantissa bits and that exponent
 * bias, and no upper limit. Adding a power of two whose last place is the format's step makes the
 * hardware do the rounding, subnormals included. */
RQ_SHARED uint32_t rq_narrow(float magnitude, int mantissa_bits, int bias)
{
    const uint32_t least = 128 - bias;
    const uint32_t exponent = RQ_MAX(rq_float_bits(magnitude) >> 23, least);
    const uint32_t anchor = (exponent + 23 - mantissa_bits) << 23;
    const uint32_t steps = rq_float_bits(magnitude + rq_bits_float(anchor)) - anchor;
    return ((exponent - least) << mantissa_bits) + steps;
}

/* The inverse of rq_narrow. It forms no subnormal float, which some processors handle slowly. */
RQ_SHARED float rq_widen(uint32_t code, int mantissa_bits, int bias)
{
    const uint32_t shifted = (code << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23);
    const float least_normal = rq_bits_float((uint32_t)(128 - bias) << 23);
    const float value = rq_bits_float(shifted);
    return code >> mantissa_bits ? value : 2 * value - least_normal;
}

/* `magnitude`, negated if bit 0 of `negative` is set. */
RQ_SHARED float rq_with_sign(float magnitude, uint32_t negative)
{
    return rq_bits_float(rq_float_bits(magnitude) ^ negative << 31);
}

RQ_SHARED float rq_f16_to_float(uint16_t code)
{
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
#else
    const uint32_t magnitude = code & 0x7FFFU;
    return rq_with_sign(magnitude >= 0x7C00 ? rq_bits_float(0x7F800000U | magnitude << 13)
                                            : rq_widen(magnitude, 10, 15),
                        code >> 15);
#endif
}

/* Overflows to infinity. */
RQ_SHARED uint16_t rq_float_to_f16(float value)
{
    const float magnitude = fabsf(value);
    const uint32_t special = magnitude >= 65520.0F ? 0x7C00 : 0x7E00;
    const uint32_t code = magnitude < 65520.0F ? rq_narrow(magnitude, 10, 15) : special;
    return (uint16_t)(code | (rq_float_bits(value) >> 16 & 0x8000));
}

RQ_SHARED float rq_bf16_to_float(uint16_t code)
{
    return rq_bits_float((uint32_t)code << 16);
}

RQ_SHARED uint16_t rq_float_to_bf16(float value)
{
    const uint32_t bits = rq_float_bits(value);
    const bool nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return (uint16_t)(nan ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

RQ_SHARED float rq_round_to_bf16(float value)
{
    return rq_bf16_to_float(rq_float_to_bf16(value));
}

/* 0x7F and 0xFF are NaN; there is no infinity. */
RQ_SHARED float rq_e4m3_to_float(uint8_t code)
{
    const uint32_t magnitude = code & 0x7FU;
    return rq_with_sign(magnitude == 0x7F ? rq_bits_float(0x7FC00000U) : rq_widen(magnitude, 3, 7),
                        code >> 7);
}

/* Saturates at 448. */
RQ_SHARED uint8_t rq_float_to_e4m3(float value)
{
    const float magnitude = fabsf(value);
    const uint32_t special = magnitude >= RQ_E4M3_MAX ? 0x7E : 0x7F;
    const uint32_t code = magnitude < RQ_E4M3_MAX ? rq_narrow(magnitude, 3, 7) : special;
    return (uint8_t)(code | (rq_float_bits(value) >> 24 & 0x80));
}

/* Reads the low four bits. The constant lists twice 0, 0.5, 1, 1.5, 2, 3, 4 and 6. */
RQ_SHARED float rq_e2m1_to_float(uint32_t code)
{
    return rq_with_sign(0.5F * (float)(0xC8643210U >> 4 * (code & 7) & 15), code >> 3);
}

/* Saturates at 6, NaN too. */
RQ_SHARED uint8_t rq_float_to_e2m1(float value)
{
    const float magnitude = fabsf(value);
    const uint32_t code = magnitude < RQ_E2M1_MAX ? rq_narrow(magnitude, 1, 1) : 7;
    return (uint8_t)(code | (rq_float_bits(value) >> 28 & 8));
}

/* 2^(code - 127). The format's NaN, 255, gives infinity. */
RQ_SHARED float rq_e8m0_to_float(uint8_t code)
{
    return rq_bits_float(code ? (uint32_t)code << 23 : 0x00400000U);
}

/* The least power of two that is not below `value`, a positive normal number. It is read from the
 * bits, because log2f can be wrong just above a power of two. */
RQ_SHARED uint8_t rq_float_to_e8m0(float value)
{
    return (uint8_t)((rq_float_bits(value) + 0x7FFFFF) >> 23);
}

/* The E8M0 scale that the model gives a block of E4M3 codes whose largest magnitude is `largest`.
 * A code is then rq_float_to_e4m3(value / scale). */
RQ_SHARED uint8_t rq_e4m3_block_scale(float largest)
{
    return rq_float_to_e8m0(fmaxf(largest, 1e-4F) * (1.0F / RQ_E4M3_MAX));
}

/* The same for a block of E2M1 codes. */
RQ_SHARED uint8_t rq_e2m1_block_scale(float largest)
{
    return rq_float_to_e8m0(fmaxf(largest, RQ_E2M1_MAX * 0x1p-126F) * (1.0F / RQ_E2M1_MAX));
}

#endif
