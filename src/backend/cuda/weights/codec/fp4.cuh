/* The codec of the released experts: the checkpoint's FP4 and GGUF's MXFP4. */
#pragma once

#include "backend/cuda/weights/codec/codec.cuh"

namespace rq::cuda
{

/* A step is [2 rows][32 lanes] of 16 bytes, a word a group, then a byte a row for each lane: the
 * upper half of an F16 scale.
 *
 * An E2M1 code with its sign at bit 7 of a byte and the rest at bits 3 to 1 is the upper half of
 * the F16 of its value times 2^-14. Each byte of a word holds one code that way, and another in the
 * bits left over: its sign at bit 0 and the rest at bits 6 to 4. */
struct Fp4Codec : WithoutTable {
    static constexpr int SCALES_AT = 2 * WARP_CHUNK;
    static constexpr int STEP_BYTES = SCALES_AT + 2 * WARP;
    static constexpr int PANEL_BYTES = PANEL_STEPS * STEP_BYTES;
    static constexpr bool WHOLE_STEPS = true;
    static constexpr bool INTEGERS = false;
    static constexpr int AHEAD = 2;

    /* Of the scales as they are kept, the largest with which Fp4AsFp8Codec holds every code. */
    static constexpr float MOST_FOR_FP8 = 0x1p11F;

    struct Raw {
        uint4 codes[2];
        uint32_t scales;
    };

    static RQ_DEVICE uint32_t code(const Source &source, int row, int i)
    {
        if (source.tensor.type == RQ_MXFP4)
            return source.block<32, 17>(row)[1 + i % 16] >> (i / 16 * 4) & 15;
        return source.block<2, 1>(row)[i / 2] >> (i % 2 * 4) & 15;
    }

    static RQ_DEVICE float scale(const Source &source, int row)
    {
        if (source.tensor.type == RQ_MXFP4)
            return rq_e8m0_to_float(source.block<32, 17>(row)[0]);
        return rq_tensor_scale(&source.tensor, source.rows[row], source.col);
    }

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        uint8_t *step = panel + half * STEP_BYTES;
        for (int row = 0; row < 2; row++) {
            uint32_t words[LANE_GROUPS] = {};
            bool zero = true;
#pragma unroll
            for (int i = 0; i < LANE_COLS; i++) {
                const uint32_t c = code(source, row, i), sign = c >> 3, size = c & 7;
                const int pair = i % GROUP_COLS / 2;
                const uint32_t byte = pair < 2 ? sign << 7 | size << 1 : sign | size << 4;
                words[i / GROUP_COLS] |= byte << (16 * (i % 2) + (pair % 2 ? 0 : 8));
                zero = zero && size == 0;
            }
            store_at(step, row * WARP + lane_id(), to_chunk(words));
            /* Any scale will do for a block of zeros, and some writers give it a huge one. */
            const float half_step = zero ? 0 : 0.5F * scale(source, row) * source.factor;
            const float factor = 2 * half_step * E2M1_AS_F16_FACTOR;
            const bool is_power = __float_as_uint(factor) << 11 == 0; /* or else a byte loses it */
            if (!zero)
                source.expect_range(half_step, is_power ? factor : INFINITY);
            if (source.suits_fp8 && factor > MOST_FOR_FP8)
                source.faults->beyond_fp8 = true;
            step[SCALES_AT + 2 * lane_id() + row] = to_halves(factor, 0) >> 8;
        }
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        const Address step = panel + half * STEP_BYTES;
        return {{load_weights16(step + lane * 16), load_weights16(step + WARP_CHUNK + lane * 16)},
                load_weights2(step + SCALES_AT + lane * 2)};
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        constexpr uint32_t CODES = 0x8E00 * BOTH_HALVES, SIGNS = 0x80808080;
        const __half2 scales = as_halves(__byte_perm(raw.scales, 0, 0x1404));
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint32_t first = word_of(raw.codes[row], group);
            const uint32_t second = (first << 7 & SIGNS) | (first >> 3 & ~SIGNS);
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++) {
                const uint32_t codes = (pair < 2 ? first : second) << (pair % 2 * 8) & CODES;
                out.set(row, pair, __hmul2(as_halves(codes), both(scales, row)));
            }
        }
        return out;
    }
};

} // namespace rq::cuda
