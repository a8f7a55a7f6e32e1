/* The checkpoint's weights as the left operands of products in FP8.
 *
 * A fragment then has a whole group's eight columns, so `expand` gives two groups at a time. These
 * codecs add
 *
 *     GAIN          the weights are this many times what the plain codec gives
 *     column(i)     of a group, that byte i of a row's two words stands for
 */
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/weights/codec/fp4.cuh"
#include "backend/cuda/weights/codec/signs.cuh"
#include "backend/cuda/weights/codec/wide.cuh"

namespace rq::cuda
{

/* A scale is a power of two, so E4M3 holds a block exactly, if it is within about a hundred times
 * its matrix's usual size, either way. Smaller ones lose digits, and larger ones are a fault. */
struct Fp4AsFp8Codec : Fp4Codec {
    static constexpr float LARGEST_SCALE = 64; /* 6 times the next power is more than E4M3 holds */
    static constexpr float SHRINK = LARGEST_SCALE / MOST_FOR_FP8;
    static constexpr float GAIN = SHRINK * E2M1_AS_F16_FACTOR;

    static RQ_DEVICE int column(int i) { return (0x4062 >> i % 4 * 4 & 15) + i / 4; }

    static RQ_DEVICE Group expand(const Raw &raw, int two_groups, uint32_t)
    {
        return {{fragment(raw, 2 * two_groups), fragment(raw, 2 * two_groups + 1)}};
    }

    static RQ_DEVICE Fragment fragment(const Raw &raw, int group)
    {
        constexpr uint32_t SIGNS = 0x80808080, HIGH_SIZES = 0x70707070, LOW_SIZES = 0x07070707;
        const __half2 scales = as_halves(__byte_perm(raw.scales, 0, 0x1404));
        uint32_t words[2][2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            /* The block's eight sizes, a byte each, for the codes to pick among. */
            const auto sizes = [&](float a, float b, float c, float d) {
                const auto pair = [&](float x, float y) {
                    return __hmul2(both(scales, row), __floats2half2_rn(SHRINK * x, SHRINK * y));
                };
                return __nv_fp8x4_e4m3(pair(a, b), pair(c, d)).__x;
            };
            const uint32_t small = sizes(0, 0.5F, 1, 1.5F), large = sizes(2, 3, 4, 6);
            const uint32_t codes = word_of(raw.codes[row], group);
            const uint32_t picks = masked_or(codes >> 1, LOW_SIZES, codes & HIGH_SIZES);
#pragma unroll
            for (int half = 0; half < 2; half++)
                words[row][half] =
                    masked_or(__byte_perm(codes, codes << 7, half ? 0x7362 : 0x5140), SIGNS,
                              pick_bytes(small, large, half ? high_half(picks) : picks));
        }
        return {words[0][0], words[1][0], words[0][1], words[1][1]};
    }
};

/* With a scale that is a power of two, a weight keeps its digits unless it is under an eighth of
 * its matrix's usual size. One of some thousands of times that size is a fault. */
struct Fp8AsFp8Codec : Fp8Codec {
    static constexpr float GAIN = RQ_E4M3_MAX / MOST_FOR_FP8;

    static RQ_DEVICE int column(int i) { return i; }

    static RQ_DEVICE Group expand(const Raw &raw, int two_groups, uint32_t)
    {
        const __half2 scale = __hmul2(as_halves(raw.scales), __float2half2_rn(GAIN));
        const auto fragment = [&](const uint4 &codes) {
            const auto word = [&](uint32_t four) {
                const auto pair = [&](int i) { return __hmul2(e4m3_pair(four, i), scale); };
                return __nv_fp8x4_e4m3(pair(0), pair(1)).__x;
            };
            return Fragment{word(codes.x), word(codes.z), word(codes.y), word(codes.w)};
        };
        return {{fragment(raw.codes[2 * two_groups]), fragment(raw.codes[2 * two_groups + 1])}};
    }
};

/* Calls visit(C{}) with the one of these that goes with a codec, if there is one. */
template <class Visit>
void with_fp8_codec(Codec codec, Visit visit)
{
    if (codec == Codec::FP4)
        visit(Fp4AsFp8Codec{});
    else if (codec == Codec::FP8)
        visit(Fp8AsFp8Codec{});
}

} // namespace rq::cuda
