/* What the codecs of the IQ types share: their signs, and picking bytes by nibbles. */
#pragma once

#include "backend/cuda/weights/codec/codec.cuh"

namespace rq::cuda
{

/* A row's 32 signs fill a word, in which each of its groups has its own bit of every nibble. A
 * group's signs have even parity, so the word has room for four more bits: with them XORed into the
 * lowest nibble, the XOR of all eight nibbles gives them back. */
struct Signs {
    uint32_t hidden; /* row 0's four bits in the low half, and row 1's in the high one */
    uint32_t signs[2];

    RQ_DEVICE Signs(uint32_t first, uint32_t second)
    {
        uint32_t folded = __byte_perm(first, second, 0x5410) ^ __byte_perm(first, second, 0x7632);
        folded ^= folded >> 8;
        hidden = (folded ^ folded >> 4) & 15 * BOTH_HALVES;
        signs[0] = masked_xor(hidden, 15, first);
        signs[1] = second ^ hidden >> 16;
    }
};

/* The small integers in a word's halves, each plus 1/2, and then over 2^shift. */
RQ_DEVICE __half2 plus_half(uint32_t codes, int shift = 0)
{
    return __hadd2(as_halves(codes | (F16_1024 - (shift << 10)) * BOTH_HALVES),
                   __float2half2_rn((0.5F - 1024) / (1 << shift)));
}

constexpr uint32_t ALL_NIBBLES = 0x11111111;
constexpr uint32_t PICKS_SECOND = 4 * ALL_NIBBLES; /* the bit of each nibble that does */

/* Four of eight bytes, by the low four nibbles of `picks`. */
RQ_DEVICE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t picks)
{
    uint32_t out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(first), "r"(second), "r"(picks));
    return out;
}

/* A word's high half by a dot product, for a codec that keeps the unit for shifts busier. */
RQ_DEVICE uint32_t high_half(uint32_t word)
{
    return __dp2a_lo(word, 1U << 8, 0U);
}

/* A constant whose lowest byte is never picked. With a byte there that differs between lanes, the
 * compiler keeps it in a register, where it would make a constant anew for each use. */
RQ_DEVICE uint32_t held(uint32_t constant, uint32_t variable)
{
    return (constant & 0xFFFFFF00) | (variable & 0xFF);
}

/* The IQ2 types' tables have a nibble for each magnitude: 3, 5 or 6 for 8, 25 or 43. Any two of its
 * three bits tell them apart, so a sign can be XORed into the third, wherever that is. This takes
 * nibbles of 0, 1 or 2. */
RQ_DEVICE uint32_t iq2_nibbles(uint32_t ranks)
{
    return 3 * ALL_NIBBLES + 2 * ranks - (ranks >> 1 & ALL_NIBBLES);
}

/* Their eight values as bytes, XORed with ZERO, where `bit` of each nibble of `signs` negates one.
 */
template <uint32_t ZERO>
RQ_DEVICE uint2 iq2_values(uint32_t nibbles, uint32_t signs, int bit, uint32_t variable)
{
    if (bit == 3)
        signs >>= 1, bit = 2;
    const auto both_signs = [&](int nibble, uint64_t magnitude) {
        return magnitude << 8 * nibble | (256 - magnitude) << 8 * (nibble ^ 1 << bit);
    };
    const uint64_t bytes = both_signs(3, 8) | both_signs(5, 25) | both_signs(6, 43);
    const uint32_t first = held(bytes ^ ZERO, variable);
    const uint32_t second = bytes >> 32 ^ ZERO;
    const uint32_t picks = masked_xor(signs, ALL_NIBBLES << bit, nibbles);
    return {pick_bytes(first, second, picks), pick_bytes(first, second, high_half(picks))};
}

} // namespace rq::cuda
