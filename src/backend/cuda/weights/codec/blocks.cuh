/* The codec of every type that has none of its own. A panel is the file's bytes for its 256 columns
 * of each row: the tile's even rows, then its odd ones. They go through the decoders that the host
 * uses, but for the last step, which here makes pairs of F16. */
#pragma once

#include <type_traits>

#include "backend/cuda/weights/codec/codec.cuh"

/* A namespace of its own, which only the decoders reach, through their arguments. */
namespace rq::cuda::overloads
{

/* The bytes of a block whose fields are aligned to 2 bytes, or to 4, or to 8. */
enum ByteOf2 : uint8_t {};
enum ByteOf4 : uint8_t {};
enum ByteOf8 : uint8_t {};

template <int BYTES>
using ByteOfBlock =
    std::conditional_t<BYTES % 8 == 0, ByteOf8,
                       std::conditional_t<BYTES % 4 == 0, ByteOf4,
                                          std::conditional_t<BYTES % 2 == 0, ByteOf2, uint8_t>>>;

template <class Byte>
RQ_DEVICE uint16_t rq_load16(const Byte *at)
{
    return *reinterpret_cast<const uint16_t *>(at);
}

template <class Byte>
RQ_DEVICE uint32_t rq_load32(const Byte *at)
{
    return std::is_same_v<Byte, ByteOf2> ? __byte_perm(rq_load16(at), rq_load16(at + 2), 0x5410)
                                         : *reinterpret_cast<const uint32_t *>(at);
}

template <class Byte>
RQ_DEVICE uint64_t rq_load64(const Byte *at)
{
    return std::is_same_v<Byte, ByteOf8> ? *reinterpret_cast<const uint64_t *>(at)
                                         : rq_load32(at) | uint64_t{rq_load32(at + 4)} << 32;
}

/* Where a decoder puts a group. The overloads below stand in for those of format/blocks.h. */
struct GroupPairs {
    __half2 *pairs;

    /* Sets each pair to finish(pair, its two bytes of `codes` less `centre`). */
    template <class Finish>
    RQ_DEVICE void set(uint64_t codes, int centre, Finish finish) const
    {
#pragma unroll
        for (int pair = 0; pair < GROUP_PAIRS; pair++)
            pairs[pair] = finish(pair, biased_bytes(codes >> pair / 2 * 32, pair % 2, centre));
    }
};

constexpr uint64_t BYTE_SIGNS = 0x8080808080808080;

RQ_DEVICE void rq_scale_centred(GroupPairs out, uint64_t codes, float scale, int centre)
{
    out.set(codes, centre, [&](int, __half2 v) { return __hmul2(v, __float2half2_rn(scale)); });
}

RQ_DEVICE void rq_scale_offset(GroupPairs out, uint64_t codes, float scale, float offset)
{
    out.set(codes, 0, [&](int, __half2 v) {
        return __hfma2(v, __float2half2_rn(scale), __float2half2_rn(offset));
    });
}

RQ_DEVICE void rq_scale_iq4(GroupPairs out, uint64_t codes, float scale, const rq_codebooks *books)
{
    uint64_t values = 0;
#pragma unroll
    for (int j = 0; j < GROUP_COLS; j++)
        values |= uint64_t{static_cast<uint8_t>(books->iq4_nl[rq_code(codes, j)])} << 8 * j;
    rq_scale_centred(out, values ^ BYTE_SIGNS, scale, 128);
}

RQ_DEVICE void rq_scale_e2m1(GroupPairs out, uint64_t codes, float scale)
{
#pragma unroll
    for (int pair = 0; pair < GROUP_PAIRS; pair++)
        out.pairs[pair] =
            as_halves(to_halves(scale * rq_e2m1_to_float(rq_code(codes, 2 * pair)),
                                scale * rq_e2m1_to_float(rq_code(codes, 2 * pair + 1))));
}

RQ_DEVICE void rq_scale_signed(GroupPairs out, uint64_t magnitudes, float scale, uint32_t signs)
{
    constexpr uint32_t TO_SIGN_BITS = 1 << 15 | 1 << 30; /* moves bits 0 and 1 to 15 and 31 */
    const __half2 factor = __float2half2_rn(scale);
    const __half2 excess = __hmul2(factor, __float2half2_rn(-1024)); /* exact */
#pragma unroll
    for (int pair = 0; pair < GROUP_PAIRS; pair++) {
        const __half2 v =
            __hfma2(bytes_plus_1024(magnitudes >> pair / 2 * 32, pair % 2), factor, excess);
        out.pairs[pair] =
            as_halves(masked_xor(signs * (TO_SIGN_BITS >> 2 * pair), F16_SIGNS, as_word(v)));
    }
}

RQ_DEVICE void rq_scale_iq1(GroupPairs out, const int8_t *entry, float scale, int shift_down)
{
    const __half2 shift = __float2half2_rn(rq_with_sign(0.125F, shift_down));
    out.set(rq_entry8(entry) ^ BYTE_SIGNS, 128,
            [&](int, __half2 v) { return __hmul2(__hadd2(v, shift), __float2half2_rn(scale)); });
}

} // namespace rq::cuda::overloads

namespace rq::cuda
{

using overloads::ByteOfBlock;
using overloads::GroupPairs;

/* The codec for one type. A lane's share stays where it is until it is expanded. */
template <class Format>
struct BlockCodec {
    static constexpr int PIECES = Format::VALUES / LANE_COLS; /* in a block */
    static constexpr int ROW_BYTES = PANEL_COLS / Format::VALUES * Format::BYTES;
    static constexpr int PANEL_BYTES = TILE_ROWS * ROW_BYTES;
    static constexpr int TABLE_BYTES = 0;
    static constexpr bool WHOLE_STEPS = false;
    static constexpr bool INTEGERS = false;

    struct Raw {
        const uint8_t *panel;
        int half, lane = lane_id();
    };

    static RQ_DEVICE Raw load(uint32_t panel, int half, int lane = lane_id())
    {
        return {static_cast<const uint8_t *>(__cvta_shared_to_generic(panel)), half, lane};
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, const rq_codebooks *books)
    {
        const unsigned piece = raw.half * QUAD + raw.lane % QUAD;
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint8_t *block = raw.panel + (row * TILE_ROWS / 2 + raw.lane / QUAD) * ROW_BYTES +
                                   piece / PIECES * Format::BYTES;
            __half2 pairs[GROUP_PAIRS];
            Format::decode(GroupPairs{pairs}, block, piece % PIECES * LANE_GROUPS | group, books);
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++)
                out.set(row, pair, pairs[pair]);
        }
        return out;
    }
};

template <rq_type TYPE>
struct BlockFormat;

#define RQ_BLOCK_FORMAT(type, decoder, values, bytes)                                              \
    template <>                                                                                    \
    struct BlockFormat<type> {                                                                     \
        static constexpr int VALUES = values, BYTES = bytes;                                       \
        static RQ_DEVICE void decode(GroupPairs out, const uint8_t *block, int group,              \
                                     const rq_codebooks *books)                                    \
        {                                                                                          \
            decoder(out, reinterpret_cast<const ByteOfBlock<bytes> *>(block), group, books);       \
        }                                                                                          \
    };
RQ_BLOCK_TYPES(RQ_BLOCK_FORMAT)
#undef RQ_BLOCK_FORMAT

/* F32, F16 or BF16, as blocks of 32. */
template <rq_type TYPE>
struct BlockFormat {
    static constexpr int VALUES = LANE_COLS, BYTES = VALUES * (TYPE == RQ_F32 ? 4 : 2);

    static RQ_DEVICE void decode(GroupPairs out, const uint8_t *block, int group,
                                 const rq_codebooks *)
    {
#pragma unroll
        for (int pair = 0, at = group * GROUP_COLS; pair < GROUP_PAIRS; pair++, at += 2)
            out.pairs[pair] = as_halves(
                to_halves(rq_plain_value(TYPE, block, at), rq_plain_value(TYPE, block, at + 1)));
    }
};

/* Calls visit(type as a constant) for any type of a GGUF's matrices. */
template <class Visit>
RQ_DEVICE void with_type(int type, Visit visit)
{
#define RQ_VISIT(TYPE, ...)                                                                        \
    case TYPE:                                                                                     \
        return visit(std::integral_constant<rq_type, TYPE>{});
    switch (type) {
        RQ_BLOCK_TYPES(RQ_VISIT)
        RQ_VISIT(RQ_F32)
        RQ_VISIT(RQ_F16)
        RQ_VISIT(RQ_BF16)
    }
#undef RQ_VISIT
}

/* The bytes of rq_codebooks that a type reads, if it has no codec of its own. */
struct BookRange {
    int first, end;
};

inline BookRange book_range(int type)
{
#define RQ_RANGE_OF(book)                                                                          \
    BookRange                                                                                      \
    {                                                                                              \
        offsetof(rq_codebooks, book), offsetof(rq_codebooks, book) + sizeof(rq_codebooks::book)    \
    }
    switch (type) {
    case RQ_IQ2_S:
        return RQ_RANGE_OF(iq2_s);
    case RQ_IQ3_S:
        return RQ_RANGE_OF(iq3_s);
    case RQ_IQ4_NL:
    case RQ_IQ4_XS:
        return RQ_RANGE_OF(iq4_nl);
    default:
        return {sizeof(rq_codebooks), 0};
    }
#undef RQ_RANGE_OF
}

} // namespace rq::cuda
