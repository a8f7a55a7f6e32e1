/* The codec of Q2_K. A lane's 32 columns are two runs of 16, with a scale and a minimum each. */
#pragma once

#include "backend/cuda/weights/codec/codec.cuh"

namespace rq::cuda
{

/* A step is [32 lanes] of 16 bytes of codes, then [32 lanes] of a word of scales. After the two
 * steps come [16 rows] of two F16: the factor of the scales, and minus that of the minimums.
 *
 * Code word 2 row + run has pair p at bits 2p of its halves. The word of scales has the same four
 * runs' scales as the nibbles of its low half, and their minimums in its high half. */
struct Q2kCodec : WithoutTable {
    static constexpr int STEP_BYTES = WARP_CHUNK + WARP * sizeof(uint32_t);
    static constexpr int FACTORS_AT = PANEL_STEPS * STEP_BYTES;
    static constexpr int PANEL_BYTES = FACTORS_AT + TILE_ROWS * sizeof(uint32_t);
    static constexpr bool WHOLE_STEPS = false;
    static constexpr bool INTEGERS = true;
    static constexpr int RUNS = 2, DOTS_START = 0;
    static constexpr int AHEAD = 2;

    struct Raw {
        uint4 codes;
        uint32_t scales;
        uint2 factors;
    };

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        uint32_t words[4] = {}, scales = 0;
#pragma unroll
        for (int run = 0; run < 4; run++) {
            const uint8_t *block = source.block<256, 84>(run / 2);
            const uint8_t *codes = block + 16 + source.piece() / 4 * 32 + run % 2 * 16;
            for (int i = 0; i < 16; i++)
                words[run] |= (codes[i] >> source.piece() % 4 * 2 & 3U)
                              << (16 * (i % 2) + i / 2 * 2);
            const uint32_t filed = block[2 * source.piece() + run % 2];
            scales |= ((filed & 15) | filed >> 4 << 16) << (4 * run);
            if (half == 0 && lane_id() % QUAD == 0 && run % 2 == 0)
                store_at(panel + FACTORS_AT, lane_id() / QUAD * 2 + run / 2,
                         rq_load16(block + 80) | (rq_load16(block + 82) ^ 0x8000) << 16);
        }
        store_at(panel + half * STEP_BYTES, lane_id(), to_chunk(words));
        store_at(panel + half * STEP_BYTES + WARP_CHUNK, lane_id(), scales);
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        const Address step = panel + half * STEP_BYTES;
        return {load_weights16(step + lane * 16), load_weights4(step + WARP_CHUNK + lane * 4),
                load_weights8(panel + FACTORS_AT + lane / QUAD * 8)};
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const __half2 line = __hmul2(fields<4>(raw.scales >> (8 * row), group / 2 * 4),
                                         as_halves(row ? raw.factors.y : raw.factors.x));
            const uint32_t codes = word_of(raw.codes, 2 * row + group / 2) >> (group % 2 * 8);
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++)
                out.set(row, pair,
                        __hfma2(fields<2>(codes, 2 * pair), both(line, 0), both(line, 1)));
        }
        return out;
    }

    /* Masking a code word four ways gives pairs p and p + 4 of its run as four bytes. */
    static RQ_DEVICE int byte_of(int col)
    {
        return (col & 16) + col % 8 / 2 * 4 + col % 2 * 2 + col / 8 % 2;
    }

    struct Integers {
        uint32_t words[2][LANE_COLS / 4];
        uint32_t scales[2]; /* bytes: the two runs' scales, then their minimums */
        float2 factors[2];
    };

    static RQ_DEVICE Integers integers(const Raw &raw, uint32_t)
    {
        Integers out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
#pragma unroll
            for (int i = 0; i < LANE_COLS / 4; i++)
                out.words[row][i] = word_of(raw.codes, 2 * row + i / 4) >> (i % 4 * 2) & 0x03030303;
            out.scales[row] =
                __byte_perm(raw.scales, raw.scales >> 4, row ? 0x7351 : 0x6240) & 0x0F0F0F0F;
            out.factors[row] = from_halves(row ? raw.factors.y : raw.factors.x);
        }
        return out;
    }

    static RQ_DEVICE float weigh(const Integers &w, int row, const int (&dots)[RUNS], uint32_t sums)
    {
        const int both = __byte_perm(dots[0], dots[1], 0x5410);
        const int scales = static_cast<int>(w.scales[row]);
        const float scaled = __int_as_float(__dp2a_lo(both, scales, FLOATING_ZERO)) - FLOATING_BIAS;
        const int minimums = __dp2a_hi(static_cast<int>(sums), scales, FLOATING_ZERO);
        return fmaf(w.factors[row].x, scaled, times_floating(w.factors[row].y, minimums));
    }
};

} // namespace rq::cuda
