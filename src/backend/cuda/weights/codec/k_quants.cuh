/* The codecs of Q3_K to Q6_K. */
#pragma once

#include "backend/cuda/weights/codec/codec.cuh"

namespace rq::cuda
{

/* A lane's 32 codes of one row are BITS words. The even columns are in their low halves and the odd
 * ones in their high halves, as many as fit whole. The bits that are left at the top of each half,
 * joined from word to word, are the last few columns. */
template <int BITS>
struct RowCodes {
    static constexpr int WORD_PAIRS = 16 / BITS, WHOLE_PAIRS = BITS * WORD_PAIRS, SPARE = 16 % BITS;

    /* The words start as 0. */
    static RQ_DEVICE void put(uint32_t *words, int col, uint32_t code)
    {
        const int pair = col / 2, base = 16 * (col % 2);
        if (pair < WHOLE_PAIRS) {
            words[pair / WORD_PAIRS] |= code << (base + pair % WORD_PAIRS * BITS);
        } else if constexpr (SPARE > 0) {
#pragma unroll
            for (int bit = 0, at = (pair - WHOLE_PAIRS) * BITS; bit < BITS; bit++, at++)
                words[at / SPARE] |= (code >> bit & 1) << (base + 16 - SPARE + at % SPARE);
        }
    }

    /* Columns 2 pair and 2 pair + 1, less `bias`. */
    static RQ_DEVICE __half2 get(const uint32_t *words, int pair, int bias)
    {
        constexpr int REACH = 10 / BITS * BITS; /* of `fields` */
        if (pair < WHOLE_PAIRS) {
            const int at = pair % WORD_PAIRS * BITS;
            return fields<BITS>(words[pair / WORD_PAIRS] >> at / REACH * REACH, at % REACH, bias);
        }
        uint32_t joined = 0;
#pragma unroll
        for (int word = 0; word < BITS; word++) {
            const int start = word * SPARE - (pair - WHOLE_PAIRS) * BITS; /* within the code */
            const int first = max(start, 0), end = min(start + SPARE, BITS);
            if (first < end)
                joined |= words[word] >> (16 - SPARE - start) &
                          ((1U << end) - (1U << first)) * BOTH_HALVES;
        }
        return fields<BITS>(joined, 0, bias);
    }
};

/* A lane has 2 BITS words of codes in a step, as [32 lanes] of 16 bytes as often as they fill
 * those, and then of 8. [32 lanes] of a word of scales follow. After the two steps come the F16
 * factors, row by row.
 *
 * Q3_K and Q6_K centre their codes, and have a signed scale for each 16: the word is both rows'
 * first scales and then their second, with 128 added. Q4_K and Q5_K have a scale and a minimum for
 * all 32: the word is row 0's two and then row 1's. The minimums' factor is kept negated. */
template <int BITS>
struct KCodec : WithoutTable {
    static constexpr bool CENTRED = BITS == 3 || BITS == 6;
    static constexpr int CHUNKS = BITS / 2, REST_AT = CHUNKS * WARP_CHUNK;
    static constexpr int SCALES_AT = 2 * BITS * WARP * sizeof(uint32_t);
    static constexpr int STEP_BYTES = SCALES_AT + WARP * sizeof(uint32_t);
    static constexpr int FACTORS_AT = PANEL_STEPS * STEP_BYTES;
    static constexpr int PANEL_BYTES = FACTORS_AT + TILE_ROWS * (CENTRED ? 1 : 2) * sizeof(__half);
    static constexpr bool WHOLE_STEPS = false;
    static constexpr bool INTEGERS = false;
    static constexpr int AHEAD = 2;

    struct Raw {
        uint32_t codes[2 * BITS];
        uint32_t scales, factors[CENTRED ? 1 : 2];
    };

    static RQ_DEVICE const uint8_t *block_of(const Source &source, int row)
    {
        return source.block < 256, BITS == 3   ? 110
                                   : BITS == 4 ? 144
                                   : BITS == 5 ? 176
                                               : 210 > (row);
    }

    static RQ_DEVICE uint64_t filed_codes(const uint8_t *block, int group)
    {
        return BITS == 3   ? rq_q3_k_codes(block, group)
               : BITS == 4 ? rq_q4_k_codes(block, group)
               : BITS == 5 ? rq_q5_k_codes(block, group)
                           : rq_q6_k_codes(block, group);
    }

    /* A row's two bytes of the word of scales. */
    static RQ_DEVICE uint32_t filed_scales(const uint8_t *block, int piece, int row)
    {
        if (!CENTRED)
            return (rq_k_run_scale(block, piece) | rq_k_run_minimum(block, piece) << 8) << 16 * row;
        const auto biased = [&](int u) -> uint32_t {
            return 128 +
                   (BITS == 3 ? rq_q3_k_scale(block, u) : static_cast<int8_t>(block[192 + u]));
        };
        return (biased(2 * piece) | biased(2 * piece + 1) << 16) << 8 * row;
    }

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        uint32_t words[2 * BITS] = {}, scales = 0;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = block_of(source, row);
#pragma unroll
            for (int group = 0; group < LANE_GROUPS; group++) {
                const uint64_t codes = filed_codes(block, source.piece() * LANE_GROUPS + group);
#pragma unroll
                for (int i = 0; i < GROUP_COLS; i++)
                    RowCodes<BITS>::put(words + BITS * row, group * GROUP_COLS + i,
                                        rq_code(codes, i));
            }
            scales |= filed_scales(block, source.piece(), row);
            if (half || lane_id() % QUAD)
                continue;
            const int at = lane_id() / QUAD * 2 + row;
            if (CENTRED)
                store_at(panel + FACTORS_AT, at, rq_load16(block + (BITS == 3 ? 108 : 208)));
            else
                store_at(panel + FACTORS_AT, at, rq_load32(block) ^ 0x80000000);
        }
        uint8_t *step = panel + half * STEP_BYTES;
#pragma unroll
        for (int i = 0; i < CHUNKS; i++)
            store_at(step + i * WARP_CHUNK, lane_id(),
                     uint4{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]});
        if constexpr (BITS % 2)
            store_at(step + REST_AT, lane_id(), uint2{words[4 * CHUNKS], words[4 * CHUNKS + 1]});
        store_at(step + SCALES_AT, lane_id(), scales);
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        const Address step = panel + half * STEP_BYTES;
        Raw raw;
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            const uint4 chunk = load_weights16(step + i * WARP_CHUNK + lane * 16);
#pragma unroll
            for (int j = 0; j < 4; j++)
                raw.codes[4 * i + j] = word_of(chunk, j);
        }
        if constexpr (BITS % 2) {
            const uint2 rest = load_weights8(step + REST_AT + lane * 8);
            raw.codes[4 * CHUNKS] = rest.x, raw.codes[4 * CHUNKS + 1] = rest.y;
        }
        raw.scales = load_weights4(step + SCALES_AT + lane * 4);
        if constexpr (CENTRED) {
            raw.factors[0] = load_weights4(panel + FACTORS_AT + lane / QUAD * 4);
        } else {
            const uint2 factors = load_weights8(panel + FACTORS_AT + lane / QUAD * 8);
            raw.factors[0] = factors.x, raw.factors[1] = factors.y;
        }
        return raw;
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        constexpr int BIAS = CENTRED ? 1 << (BITS - 1) : 0;
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const __half2 scales =
                __hmul2(biased_bytes(raw.scales, CENTRED ? group / 2 : row, CENTRED ? 128 : 0),
                        as_halves(raw.factors[CENTRED ? 0 : row]));
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++) {
                const __half2 codes =
                    RowCodes<BITS>::get(raw.codes + BITS * row, GROUP_PAIRS * group + pair, BIAS);
                out.set(row, pair,
                        CENTRED ? __hmul2(codes, both(scales, row))
                                : __hfma2(codes, both(scales, 0), both(scales, 1)));
            }
        }
        return out;
    }
};

} // namespace rq::cuda
