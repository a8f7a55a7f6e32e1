/* The codecs of IQ2_XS, IQ3_XXS, IQ1_S and IQ1_M, whose values are picked from a *grid*.
 *
 * In each, a weight is a small integer times a scale's code + 1/2, times its block's F16 factor,
 * over 2^UNIT_BITS. A grid says how a step is laid out and how it gives those integers, and
 * GridCodec does the rest. It is a struct with
 *
 *     STEP_BYTES, RUNS, UNIT_BITS
 *     ENTRIES, COPIES, entry(books, index)    a table of words in shared memory
 *     Share, pack(step, source), load(step)   a lane's part of a step
 *     factor(block)
 *     Unpacked(share)     with scales[RUNS], whose halves are the two rows' codes, and
 *                         values<ZERO>(row, group, table), eight bytes that have ZERO added
 */
#pragma once

#include "backend/cuda/weights/codec/signs.cuh"

namespace rq::cuda
{

/* The two low bits of each of eight bytes, as nibbles. */
RQ_DEVICE uint32_t as_nibbles(uint32_t first, uint32_t second)
{
    first &= 0x03030303, second &= 0x03030303;
    return __byte_perm(first | first >> 4, second | second >> 4, 0x6420);
}

/* The address of a group's entry, given the low and the high bytes of four groups' indices. A dot
 * product picks the index, scales it and adds, all at once. */
template <int COPIES>
RQ_DEVICE uint32_t wide_entry_address(uint32_t table, uint32_t low, uint32_t high, int group)
{
    constexpr uint32_t ENTRY_BYTES = COPIES * sizeof(uint32_t);
    return __dp2a_lo(__byte_perm(low, high, group < 2 ? 0x5140 : 0x7362),
                     ENTRY_BYTES << 8 * (group % 2), table);
}

/* A byte for each row, of a nibble for each run. */
RQ_DEVICE void split_scales(uint32_t (&scales)[2], uint32_t bytes)
{
    const uint32_t apart = __byte_perm(bytes, 0, 0x4140);
    scales[0] = apart & 15 * BOTH_HALVES;
    scales[1] = apart >> 4 & 15 * BOTH_HALVES;
}

/* The sign of column i of group g is bit 4i + g. */
RQ_DEVICE uint32_t signs_by_column(int group, uint32_t seven)
{
    const uint32_t eight = rq_even_signs(seven);
    uint32_t signs = 0;
#pragma unroll
    for (int i = 0; i < GROUP_COLS; i++)
        signs |= (eight >> i & 1) << (4 * i + group);
    return signs;
}

/* Sets bit 2 of the nibbles whose columns are negative. */
RQ_DEVICE uint32_t with_signs(uint32_t nibbles, uint32_t signs, int group)
{
    return masked_or(group < 3 ? signs << (2 - group) : signs >> 1, PICKS_SECOND, nibbles);
}

/* A step is [32 lanes] of 16 bytes, then [32 lanes] of two bytes of scales. The 16 are each row's
 * low index bytes, then each row's signs, which hide the indices' ninth bits. An entry's nibbles
 * say which of the three magnitudes each column has. */
struct Iq2XsGrid {
    static constexpr int STEP_BYTES = WARP_CHUNK + WARP * sizeof(uint16_t), BLOCK_BYTES = 74;
    static constexpr int RUNS = 2, UNIT_BITS = 2, ENTRIES = 512, COPIES = 16;

    struct Share {
        uint4 words;
        uint32_t scales;
    };

    static RQ_DEVICE uint32_t entry(const rq_codebooks *books, int index)
    {
        const uint2 bytes = reinterpret_cast<const uint2 *>(books->iq2_xs)[index];
        return iq2_nibbles(as_nibbles(bytes.x >> 4, bytes.y >> 4)); /* 8, 25, 43 give 0, 1, 2 */
    }

    static RQ_DEVICE uint32_t factor(const uint8_t *block) { return rq_load16(block); }

    static RQ_DEVICE void pack(uint8_t *step, const Source &source)
    {
        uint32_t words[4] = {}, scales = 0;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = source.block<256, BLOCK_BYTES>(row);
            for (int group = 0; group < LANE_GROUPS; group++) {
                const uint32_t filed = rq_load16(block + 2 + 8 * source.piece() + 2 * group);
                words[row] |= (filed & 255) << 8 * group;
                words[2 + row] ^= signs_by_column(group, filed >> 9) ^ (filed >> 8 & 1) << group;
            }
            scales |= block[66 + source.piece()] << 8 * row;
        }
        store_at(step, lane_id(), to_chunk(words));
        store_at(step + WARP_CHUNK, lane_id(), static_cast<uint16_t>(scales));
    }

    template <class Address>
    static RQ_DEVICE Share load(Address step, int lane)
    {
        return {load_weights16(step + lane * 16), load_weights2(step + WARP_CHUNK + lane * 2)};
    }

    struct Unpacked : Signs {
        uint32_t low[2], scales[RUNS];

        RQ_DEVICE explicit Unpacked(const Share &share)
            : Signs(share.words.z, share.words.w), low{share.words.x, share.words.y}
        {
            split_scales(scales, share.scales);
        }

        template <uint32_t ZERO>
        RQ_DEVICE uint2 values(int row, int group, uint32_t table) const
        {
            /* Puts bits 0 to 3 of one half into a byte each. */
            const uint32_t high = (row ? hidden >> 16 : hidden & 15) * 0x00204081 & 0x01010101;
            const uint32_t nibbles =
                load_weights4(wide_entry_address<COPIES>(table, low[row], high, group));
            return iq2_values<ZERO>(nibbles, signs[row], group, table);
        }
    };
};

/* A step is [32 lanes] of each row's eight indices, then [32 lanes] of each row's signs, which hide
 * its scale. An entry is the magnitudes of four columns. */
struct Iq3XxsGrid {
    static constexpr int STEP_BYTES = WARP_CHUNK + WARP * sizeof(uint2), BLOCK_BYTES = 98;
    static constexpr int RUNS = 1, UNIT_BITS = 1, ENTRIES = 256, COPIES = WARP;

    struct Share {
        uint4 indices;
        uint2 signs;
    };

    static RQ_DEVICE uint32_t entry(const rq_codebooks *books, int index)
    {
        return reinterpret_cast<const uint32_t *>(books->iq3_xxs)[index];
    }

    static RQ_DEVICE uint32_t factor(const uint8_t *block) { return rq_load16(block); }

    static RQ_DEVICE void pack(uint8_t *step, const Source &source)
    {
        uint32_t indices[4], signs[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = source.block<256, BLOCK_BYTES>(row);
            const uint32_t filed = rq_load32(block + 66 + 4 * source.piece());
            indices[2 * row] = rq_load32(block + 2 + 8 * source.piece());
            indices[2 * row + 1] = rq_load32(block + 6 + 8 * source.piece());
            signs[row] = filed >> 28;
            for (int group = 0; group < LANE_GROUPS; group++)
                signs[row] ^= signs_by_column(group, filed >> 7 * group & 127);
        }
        store_at(step, lane_id(), to_chunk(indices));
        store_at(step + WARP_CHUNK, lane_id(), uint2{signs[0], signs[1]});
    }

    template <class Address>
    static RQ_DEVICE Share load(Address step, int lane)
    {
        return {load_weights16(step + lane * 16), load_weights8(step + WARP_CHUNK + lane * 8)};
    }

    struct Unpacked : Signs {
        uint4 indices;
        uint32_t scales[RUNS];

        RQ_DEVICE explicit Unpacked(const Share &share)
            : Signs(share.signs.x, share.signs.y), indices(share.indices), scales{hidden}
        {
        }

        template <uint32_t ZERO>
        RQ_DEVICE uint2 values(int row, int group, uint32_t table) const
        {
            /* No magnitude is 0, so one subtraction from this negates four. */
            constexpr uint32_t NOUGHT = ZERO ? ZERO : 0x01010100, IN_ORDER = 0x32103210;
            constexpr uint32_t ENTRY_BYTES = COPIES * sizeof(uint32_t);
            const uint32_t picks = with_signs(IN_ORDER, signs[row], group);
            const auto four = [&](int half) {
                const uint32_t magnitudes =
                    load_weights4(__dp4a(word_of(indices, 2 * row + group / 2),
                                         ENTRY_BYTES << 8 * (group % 2 * 2 + half), table));
                return pick_bytes(magnitudes + ZERO, NOUGHT - magnitudes,
                                  half ? high_half(picks) : picks);
            };
            return {four(0), four(1)};
        }
    };
};

/* What IQ1_S and IQ1_M share. A value is 8 times -1, 0 or 1, shifted up or down by 1. The shift is
 * the twelfth bit of an index, and bit 2 of all its entry's nibbles, whose low bits are 1 to 3.
 * Copies of so large a table would hardly spare a conflict.
 *
 * A step starts with [32 lanes] of each row's low index bytes, then [32 lanes] of a word that has a
 * byte for each group. */
struct Iq1Grid {
    static constexpr int UNIT_BITS = 2, SHIFTED = 2048, ENTRIES = 2 * SHIFTED, COPIES = 1;
    static constexpr int HIGH_AT = WARP * sizeof(uint2), END = HIGH_AT + WARP * sizeof(uint32_t);

    static RQ_DEVICE uint32_t entry(const rq_codebooks *books, int index)
    {
        const uint2 bytes = reinterpret_cast<const uint2 *>(books->iq1_s)[index % SHIFTED];
        const uint32_t plus_two = as_nibbles(bytes.x, bytes.y) ^ 2 * ALL_NIBBLES;
        return plus_two | (index < SHIFTED ? 0 : PICKS_SECOND);
    }

    template <uint32_t ZERO>
    static RQ_DEVICE uint2 look_up(uint32_t address)
    {
        constexpr uint32_t UP = 0x0901F900 ^ ZERO, DOWN = 0x07FFF700 ^ ZERO;
        const uint32_t up = held(UP, threadIdx.x), picks = load_weights4(address);
        return {pick_bytes(up, DOWN, picks), pick_bytes(up, DOWN, picks >> 16)};
    }
};

/* A group's byte has three high index bits for each row. The top two bits of bytes 0 and 1 are row
 * 0's scale and shift, and those of the others row 1's. */
struct Iq1SGrid : Iq1Grid {
    static constexpr int STEP_BYTES = END, BLOCK_BYTES = 50, RUNS = 1;

    struct Share {
        uint2 low;
        uint32_t high;
    };

    static RQ_DEVICE uint32_t factor(const uint8_t *block) { return rq_load16(block); }

    static RQ_DEVICE void pack(uint8_t *step, const Source &source)
    {
        uint32_t low[2], high = 0;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = source.block<256, BLOCK_BYTES>(row);
            const uint32_t filed = rq_load16(block + 34 + 2 * source.piece());
            low[row] = rq_load32(block + 2 + 4 * source.piece());
            for (int group = 0; group < LANE_GROUPS; group++)
                high |= (filed >> 3 * group & 7) << (8 * group + 3 * row);
            high |= ((filed >> 12 & 3) << 6 | (filed & 0xC000)) << 16 * row;
        }
        store_at(step, lane_id(), uint2{low[0], low[1]});
        store_at(step + HIGH_AT, lane_id(), high);
    }

    template <class Address>
    static RQ_DEVICE Share load(Address step, int lane)
    {
        return {load_weights8(step + lane * 8), load_weights4(step + HIGH_AT + lane * 4)};
    }

    struct Unpacked : Share {
        uint32_t scales[RUNS];

        RQ_DEVICE explicit Unpacked(const Share &share)
            : Share(share), scales{(high >> 6 & 3 * BOTH_HALVES) | (high >> 12 & 4 * BOTH_HALVES)}
        {
        }

        template <uint32_t ZERO>
        RQ_DEVICE uint2 values(int row, int group, uint32_t table) const
        {
            const uint32_t half = table + (high >> (15 + 16 * row) & 1) * SHIFTED * 4;
            return look_up<ZERO>(wide_entry_address<COPIES>(half, row ? low.y : low.x,
                                                            high >> 3 * row & 0x07070707, group));
        }
    };
};

/* A group's byte has the high nibble of each row's index. [32 lanes] of two bytes of scales follow.
 */
struct Iq1MGrid : Iq1Grid {
    static constexpr int STEP_BYTES = END + WARP * sizeof(uint16_t), BLOCK_BYTES = 56, RUNS = 2;

    struct Share {
        uint2 low;
        uint32_t high, scale_bytes;
    };

    static RQ_DEVICE uint32_t factor(const uint8_t *block) { return rq_iq1_m_factor(block); }

    static RQ_DEVICE void pack(uint8_t *step, const Source &source)
    {
        const int piece = source.piece();
        uint32_t low[2], high = 0, scales = 0;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = source.block<256, BLOCK_BYTES>(row);
            const uint32_t nibbles = rq_load16(block + 32 + 2 * piece);
            const uint32_t six = rq_load16(block + 48 + piece / 2 * 2) >> piece % 2 * 6;
            low[row] = rq_load32(block + 4 * piece);
            for (int group = 0; group < LANE_GROUPS; group++)
                high |= (nibbles >> 4 * group & 15) << (8 * group + 4 * row);
            scales |= ((six & 7) | (six << 1 & 0x70)) << 8 * row;
        }
        store_at(step, lane_id(), uint2{low[0], low[1]});
        store_at(step + HIGH_AT, lane_id(), high);
        store_at(step + END, lane_id(), static_cast<uint16_t>(scales));
    }

    template <class Address>
    static RQ_DEVICE Share load(Address step, int lane)
    {
        return {load_weights8(step + lane * 8), load_weights4(step + HIGH_AT + lane * 4),
                load_weights2(step + END + lane * 2)};
    }

    struct Unpacked : Share {
        uint32_t scales[RUNS];

        RQ_DEVICE explicit Unpacked(const Share &share) : Share(share)
        {
            split_scales(scales, scale_bytes);
        }

        template <uint32_t ZERO>
        RQ_DEVICE uint2 values(int row, int group, uint32_t table) const
        {
            return look_up<ZERO>(wide_entry_address<COPIES>(table, row ? low.y : low.x,
                                                            high >> 4 * row & 0x0F0F0F0F, group));
        }
    };
};

/* A panel is the grid's two steps, then a word of two F16 factors for each pair of rows. One table
 * serves both kinds of product. */
template <class Grid>
struct GridCodec {
    static constexpr int FACTORS_AT = PANEL_STEPS * Grid::STEP_BYTES;
    static constexpr int PANEL_BYTES = FACTORS_AT + TILE_ROWS * sizeof(__half);
    static constexpr int TABLE_BYTES = Grid::ENTRIES * Grid::COPIES * sizeof(uint32_t);
    static constexpr bool WHOLE_STEPS = false;
    static constexpr bool INTEGERS = true;
    static constexpr int RUNS = Grid::RUNS, DOTS_START = 0;
    static constexpr int AHEAD = 2;

    struct Raw {
        typename Grid::Share share;
        uint32_t factors;
    };

    template <int THREADS>
    static RQ_DEVICE void fill_table(uint4 *table, const rq_codebooks *books)
    {
#pragma unroll
        for (int i = 0; i < TABLE_BYTES / sizeof *table; i += THREADS) {
            uint32_t words[4];
#pragma unroll
            for (unsigned j = 0; j < 4; j++)
                words[j] = Grid::entry(books, (4 * (i + threadIdx.x) + j) / Grid::COPIES);
            table[i + threadIdx.x] = to_chunk(words);
        }
    }

    static RQ_DEVICE uint32_t lane_table(const uint4 *table)
    {
        return shared_address(table) + lane_id() % Grid::COPIES * sizeof(uint32_t);
    }

    static constexpr int INTEGER_COPIES = Grid::COPIES;

    static RQ_DEVICE uint32_t integer_entry(const rq_codebooks *books, int index)
    {
        return Grid::entry(books, index);
    }

    static RQ_DEVICE uint32_t lane_integer_table(const uint4 *table)
    {
        return lane_table(table);
    }

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        const auto factor = [&](int row) {
            return Grid::factor(source.block<256, Grid::BLOCK_BYTES>(row));
        };
        Grid::pack(panel + half * Grid::STEP_BYTES, source);
        if (half == 0 && lane_id() % QUAD == 0)
            store_at(panel + FACTORS_AT, lane_id() / QUAD, factor(0) | factor(1) << 16);
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        return {Grid::load(panel + half * Grid::STEP_BYTES, lane),
                load_weights4(panel + FACTORS_AT + lane / QUAD * 4)};
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t table)
    {
        const typename Grid::Unpacked u(raw.share);
        const __half2 scales =
            __hmul2(plus_half(u.scales[group * RUNS / LANE_GROUPS]), as_halves(raw.factors));
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint2 bytes = u.template values<0x80808080>(row, group, table);
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++)
                out.set(row, pair,
                        __hmul2(biased_bytes(pair < 2 ? bytes.x : bytes.y, pair % 2, 128,
                                             Grid::UNIT_BITS),
                                both(scales, row)));
        }
        return out;
    }

    static RQ_DEVICE int byte_of(int col)
    {
        return col;
    }

    struct Integers {
        uint32_t words[2][LANE_COLS / 4];
        int odd_scales[2][RUNS];
        float factors[2];
    };

    static RQ_DEVICE Integers integers(const Raw &raw, uint32_t table)
    {
        constexpr float HALF_UNIT = 0.5F / (1 << Grid::UNIT_BITS);
        const typename Grid::Unpacked u(raw.share);
        const float2 factors = scaled(from_halves(raw.factors), HALF_UNIT);
        Integers out = {{}, {}, {factors.x, factors.y}};
#pragma unroll
        for (int row = 0; row < 2; row++) {
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                out.odd_scales[row][run] = __dp2a_lo(u.scales[run], 2U << 8 * row, 1U);
#pragma unroll
            for (int group = 0; group < LANE_GROUPS; group++) {
                const uint2 bytes = u.template values<0>(row, group, table);
                out.words[row][2 * group] = bytes.x;
                out.words[row][2 * group + 1] = bytes.y;
            }
        }
        return out;
    }

    static RQ_DEVICE float weigh(const Integers &w, int row, const int (&dots)[RUNS], uint32_t)
    {
        int sum = 0;
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            sum += w.odd_scales[row][run] * dots[run];
        return w.factors[row] * sum;
    }
};

} // namespace rq::cuda
