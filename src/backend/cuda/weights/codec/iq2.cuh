/* The codec of IQ2_XXS. */
#pragma once

#include "backend/cuda/weights/codec/signs.cuh"

namespace rq::cuda
{

/* A panel is [2 steps][32 lanes] of 16 bytes, then a word of two F16 factors for each pair of rows.
 * A lane's 16 bytes are each row's four grid indices, then each row's word of signs.
 *
 * The signs of pair p of group q are bits 15 - j and 31 - j with j = 4p + q, so one shift brings
 * both to an F16 pair's sign bits. They hide the scale. */
struct Iq2Codec {
    static constexpr int FACTORS_AT = PANEL_STEPS * WARP_CHUNK;
    static constexpr int PANEL_BYTES = FACTORS_AT + TILE_ROWS * sizeof(__half);
    static constexpr bool WHOLE_STEPS = false;
    static constexpr bool INTEGERS = true;
    static constexpr int RUNS = 1, DOTS_START = FLOATING_ZERO;
    static constexpr int AHEAD = 2;

    /* The grid in shared memory, as F16 quarters. A 16-byte load is served eight lanes at a time,
     * so each of eight lanes has a copy in banks of its own. */
    static constexpr int ENTRIES = 256, COPIES = 8;
    static constexpr int TABLE_BYTES = ENTRIES * COPIES * sizeof(uint4);

    struct Raw {
        uint4 words;
        uint32_t factors;
    };

    template <int THREADS>
    static RQ_DEVICE void fill_table(uint4 *table, const rq_codebooks *books)
    {
#pragma unroll
        for (int i = 0; i < ENTRIES * COPIES; i += THREADS) {
            const int slot = i + threadIdx.x;
            const uint2 bytes = reinterpret_cast<const uint2 *>(books->iq2_xxs)[slot / COPIES];
            uint32_t words[GROUP_PAIRS];
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++) {
                const uint32_t biased = (pair < 2 ? bytes.x : bytes.y) ^ 0x80808080;
                words[pair] =
                    as_word(__hmul2(biased_bytes(biased, pair % 2), __float2half2_rn(0.25F)));
            }
            table[slot] = to_chunk(words);
        }
    }

    static RQ_DEVICE uint32_t lane_table(const uint4 *table)
    {
        return shared_address(table + lane_id() % COPIES);
    }

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        uint32_t words[4], factors = 0;
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = source.block<256, 66>(row),
                          *piece = block + 2 + 8 * source.piece();
            const uint32_t filed = rq_load32(piece + 4);
            uint32_t signs = 0;
            for (int group = 0; group < LANE_GROUPS; group++) {
                const uint32_t seven = filed >> (7 * group) & 127;
                const uint32_t eight = seven | (__popc(seven) & 1) << 7;
                for (int i = 0; i < GROUP_COLS; i++)
                    signs |= (eight >> i & 1) << (15 + 16 * (i % 2) - (i / 2 * 4 + group));
            }
            words[row] = rq_load32(piece);
            words[2 + row] = signs ^ filed >> 28;
            factors |= rq_load16(block) << (16 * row);
        }
        store_at(panel, half * WARP + lane_id(), to_chunk(words));
        if (half == 0 && lane_id() % QUAD == 0)
            store_at(panel + FACTORS_AT, lane_id() / QUAD, factors);
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        return {load_weights16(panel + half * WARP_CHUNK + lane * 16),
                load_weights4(panel + FACTORS_AT + lane / QUAD * 4)};
    }

    /* A dot product picks the group's index out of its word, scales it and adds, all at once. */
    static RQ_DEVICE uint32_t entry_address(uint32_t table, uint32_t indices, int group)
    {
        return __dp4a(indices, static_cast<uint32_t>(COPIES * sizeof(uint4)) << 8 * group, table);
    }

    /* With both rows' scales, four times too large. */
    struct Untangled : Signs {
        __half2 scales;

        RQ_DEVICE explicit Untangled(const Raw &raw)
            : Signs(raw.words.z, raw.words.w),
              scales(__hmul2(plus_half(hidden), as_halves(raw.factors)))
        {
        }
    };

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t table)
    {
        const Untangled u(raw);
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint4 entry =
                load_weights16(entry_address(table, word_of(raw.words, row), group));
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++) {
                const uint32_t signed_entry =
                    masked_xor(u.signs[row] << (4 * pair + group), F16_SIGNS, word_of(entry, pair));
                out.set(row, pair, __hmul2(as_halves(signed_entry), both(u.scales, row)));
            }
        }
        return out;
    }

    /* For integers the grid is a word an entry, with a copy for each lane. Its nibbles, in the
     * order of a group's signs, say which of the three magnitudes each value has. With the signs
     * XORed in, they make a byte permute pick the values out of the six. */
    static RQ_DEVICE int byte_of(int col)
    {
        return (col & 24) + col % 2 * 4 + 3 - col % 8 / 2;
    }

    static constexpr int INTEGER_COPIES = WARP;

    static RQ_DEVICE uint32_t integer_entry(const rq_codebooks *books, int index)
    {
        const uint2 bytes = reinterpret_cast<const uint2 *>(books->iq2_xxs)[index];
        uint32_t nibbles = 0;
#pragma unroll
        for (int i = 0; i < GROUP_COLS; i++) /* 8, 25 and 43, over 16, are 0, 1 and 2 */
            nibbles |= ((i < 4 ? bytes.x : bytes.y) >> (i % 4 * 8 + 4) & 3) << 4 * byte_of(i);
        return iq2_nibbles(nibbles);
    }

    struct Integers {
        uint32_t words[2][LANE_COLS / 4];
        float scales[2];
    };

    static RQ_DEVICE uint32_t lane_integer_table(const uint4 *table)
    {
        return shared_address(table) + lane_id() * sizeof(uint32_t);
    }

    static RQ_DEVICE Integers integers(const Raw &raw, uint32_t table)
    {
        const Signs u(raw.words.z, raw.words.w);
        const float2 scales =
            __half22float2(__hmul2(plus_half(u.hidden, 2), as_halves(raw.factors)));
        Integers out = {{}, {scales.x, scales.y}};
#pragma unroll
        for (int i = 0; i < 2 * LANE_GROUPS; i++) {
            const int row = i / LANE_GROUPS, group = i % LANE_GROUPS;
            const uint32_t nibbles =
                load_weights4(entry_address(table, word_of(raw.words, row), group));
            const uint2 bytes = iq2_values<0>(nibbles, u.signs[row], 3 - group, table);
            out.words[row][2 * group] = bytes.x;
            out.words[row][2 * group + 1] = bytes.y;
        }
        return out;
    }

    static RQ_DEVICE float weigh(const Integers &w, int row, const int (&dots)[RUNS], uint32_t)
    {
        return times_floating(w.scales[row], dots[0]);
    }
};

} // namespace rq::cuda
