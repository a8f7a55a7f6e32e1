/* The codecs of Q2_K and Q3_K. In both, a lane's 32 columns are two runs of 16 with a scale each.
 */
#pragma once

#include "backend/cuda/weights/codec/codec.cuh"

namespace rq::cuda
{

/* The two low bits of column i of a lane, from a K block's 64 bytes of them. */
RQ_DEVICE uint32_t low_two_bits(const uint8_t *codes, int piece, int i)
{
    return codes[piece / 4 * 32 + i] >> (piece % 4 * 2) & 3;
}

/* A step is [32 lanes] of 16 bytes of codes, then [32 lanes] of a word of scales. After the two
 * steps come [16 rows] of two F16: the factor of the scales, and minus that of the minimums.
 *
 * Code word 2 row + run has pair p at bits 2p of its halves. The word of scales has the same four
 * runs' scales as the nibbles of its low half, and their minimums in its high half. */
struct Q2kCodec {
    static constexpr int STEP_BYTES = WARP_CHUNK + WARP * sizeof(uint32_t);
    static constexpr int FACTORS_AT = PANEL_STEPS * STEP_BYTES;
    static constexpr int PANEL_BYTES = FACTORS_AT + TILE_ROWS * sizeof(uint32_t);
    static constexpr bool WHOLE_STEPS = false;
    static constexpr bool INTEGERS = true;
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
            for (int i = 0; i < 16; i++)
                words[run] |= low_two_bits(block + 16, source.piece(), run % 2 * 16 + i)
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
    static RQ_DEVICE Raw load(Address panel, int half)
    {
        const Address step = panel + half * STEP_BYTES;
        return {load_weights16(step + lane_id() * 16),
                load_weights4(step + WARP_CHUNK + lane_id() * 4),
                load_weights8(panel + FACTORS_AT + lane_id() / QUAD * 8)};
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

    static RQ_DEVICE float dot(const Integers &w, int row, const InputBytes &x)
    {
        const int dots = __byte_perm(x.dot(w.words[row], 0, 4), x.dot(w.words[row], 4, 4), 0x5410);
        const int scales = static_cast<int>(w.scales[row]);
        return fmaf(w.factors[row].x, __dp2a_lo(dots, scales, 0),
                    w.factors[row].y * __dp2a_hi(static_cast<int>(x.sums), scales, 0));
    }
};

/* A lane has seven words a step, as [32 lanes] of 16 bytes, of 8 and of 4. After the two steps
 * comes a word of two F16 factors for each pair of rows.
 *
 * Words 3 row + w hold pairs 5w to 5w + 4 as 3-bit fields of their halves, and in the halves' top
 * bits, bit w of pair 15. The last word is the four scales, as bytes with 128 added. */
struct Q3kCodec {
    static constexpr int STEP_BYTES = 7 * WARP * sizeof(uint32_t);
    static constexpr int MORE_AT = WARP_CHUNK, SCALES_AT = MORE_AT + WARP * sizeof(uint2);
    static constexpr int FACTORS_AT = PANEL_STEPS * STEP_BYTES;
    static constexpr int PANEL_BYTES = FACTORS_AT + TILE_ROWS * sizeof(__half);
    static constexpr bool WHOLE_STEPS = false;
    static constexpr bool INTEGERS = false;
    static constexpr int AHEAD = 2;
    static constexpr int WORD_PAIRS = 5, CODE_BIAS = 4;

    struct Raw {
        uint32_t codes[6];
        uint32_t scales, factors;
    };

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        uint32_t words[6] = {}, scales = 0, factors = 0;
        const int piece = source.piece();
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = source.block<256, 110>(row);
#pragma unroll
            for (int i = 0; i < LANE_COLS; i++) {
                const uint32_t code = low_two_bits(block + 32, piece, i) | (block[i] >> piece & 1)
                                                                               << 2;
                const int pair = i / 2, base = 16 * (i % 2);
                if (pair < LANE_PAIRS - 1)
                    words[3 * row + pair / WORD_PAIRS] |= code << (base + pair % WORD_PAIRS * 3);
                else
                    for (int w = 0; w < 3; w++)
                        words[3 * row + w] |= (code >> w & 1) << (base + 15);
            }
            for (int run = 0; run < 2; run++) {
                const int u = 2 * piece + run;
                const uint32_t six = (block[96 + u % 8] >> (u / 8 * 4) & 15) |
                                     (block[104 + u % 4] >> (u / 4 * 2) & 3) << 4;
                scales |= (six - 32 + 128) << (8 * (2 * run + row));
            }
            factors |= rq_load16(block + 108) << (16 * row);
        }
        uint8_t *step = panel + half * STEP_BYTES;
        store_at(step, lane_id(), uint4{words[0], words[1], words[2], words[3]});
        store_at(step + MORE_AT, lane_id(), uint2{words[4], words[5]});
        store_at(step + SCALES_AT, lane_id(), scales);
        if (half == 0 && lane_id() % QUAD == 0)
            store_at(panel + FACTORS_AT, lane_id() / QUAD, factors);
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half)
    {
        const Address step = panel + half * STEP_BYTES;
        const uint4 four = load_weights16(step + lane_id() * 16);
        const uint2 more = load_weights8(step + MORE_AT + lane_id() * 8);
        return {{four.x, four.y, four.z, four.w, more.x, more.y},
                load_weights4(step + SCALES_AT + lane_id() * 4),
                load_weights4(panel + FACTORS_AT + lane_id() / QUAD * 4)};
    }

    static RQ_DEVICE __half2 code_pair(const uint32_t *words, int pair)
    {
        if (pair == LANE_PAIRS - 1)
            return fields<3>((words[0] & F16_SIGNS) >> 15 | (words[1] & F16_SIGNS) >> 14 |
                                 (words[2] & F16_SIGNS) >> 13,
                             0, CODE_BIAS);
        const uint32_t word = words[pair / WORD_PAIRS];
        const int at = pair % WORD_PAIRS * 3;
        return at < 9 ? fields<3>(word, at, CODE_BIAS) : fields<3>(word >> 9, at - 9, CODE_BIAS);
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        const __half2 scales = __hmul2(biased_bytes(raw.scales, group / 2), as_halves(raw.factors));
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++)
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++)
                out.set(row, pair,
                        __hmul2(code_pair(&raw.codes[3 * row], GROUP_PAIRS * group + pair),
                                both(scales, row)));
        return out;
    }
};

} // namespace rq::cuda
