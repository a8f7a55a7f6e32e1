/* NEON with dot products: Armv8.2 onwards. avx2/target.h describes each operation. */
#ifndef RQ_BACKEND_CPU_NEON_TARGET_H
#define RQ_BACKEND_CPU_NEON_TARGET_H

#include <arm_neon.h>

#define LANES 4
#include "backend/cpu/vector/types.h"
#include "format/numbers.h"

#define LANE_NUMBERS ((words){0, 1, 2, 3})

enum { INTEGER_INPUTS = 3, FLOAT_INPUTS = 6, STRIP_VECTORS = 4, FULL_BIAS = 0 };

INLINE words held(words v)
{
    return v;
}

INLINE floats fused(floats a, floats b, floats c)
{
    return vfmaq_f32(c, a, b);
}

INLINE floats larger(floats a, floats b)
{
    return vmaxq_f32(a, b);
}

INLINE floats smaller(floats a, floats b)
{
    return vminq_f32(a, b);
}

INLINE ints larger_ints(ints a, ints b)
{
    return vmaxq_s32(a, b);
}

INLINE four_floats add_quads(floats v)
{
    return v;
}

INLINE words load_quads(const uint8_t *at, size_t within, size_t between)
{
    (void)within;
    (void)between;
    return (words)vld1q_u8(at);
}

INLINE words load_bytes(const uint8_t *at, size_t between)
{
    (void)between;
    uint32_t four;
    memcpy(&four, at, sizeof four);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

INLINE floats load_f16(const uint8_t *at)
{
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(at)));
}

INLINE floats splat_f16(const uint8_t *at, size_t between)
{
    (void)between;
    return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(rq_load16(at))));
}

INLINE floats load_bf16(const uint8_t *at)
{
    return (floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(at)), 16);
}

INLINE shorts load_signed_bytes(const uint8_t *at)
{
    return (shorts)vmovl_s8(vld1_s8((const int8_t *)at));
}

INLINE void widen_f16(floats out[2], shorts codes)
{
    out[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(codes)));
    out[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(codes));
}

INLINE floats low_f16(words codes)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(codes)));
}

INLINE words shuffle(words table, words index)
{
    return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
}

INLINE words look_up(words table, words index)
{
    return shuffle(table, index & 0x0F0F0F0F);
}

INLINE void zip_words(words out[2], words a, words b)
{
    out[0] = vzip1q_u32(a, b);
    out[1] = vzip2q_u32(a, b);
}

INLINE ints dot_small(ints sums, words codes, words in)
{
    return vdotq_s32(sums, (int8x16_t)codes, (int8x16_t)in);
}

INLINE ints dot_full(ints sums, words codes, words in)
{
    return dot_small(sums, codes, in);
}

#endif
