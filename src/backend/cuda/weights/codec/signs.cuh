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

/* The small integers in a word's halves, each plus 1/2. */
RQ_DEVICE __half2 plus_half(uint32_t codes)
{
    return __hadd2(as_halves(codes | F16_1024 * BOTH_HALVES), __float2half2_rn(0.5F - 1024));
}

constexpr uint32_t PICKS_SECOND = 0x44444444; /* the bit of each nibble that does */
constexpr uint32_t IQ2_POSITIVE = 0x2B1908, IQ2_NEGATIVE = 0xD5E7F8; /* 8, 25 and 43 */

/* Four of eight bytes, by the low or the high four nibbles of `picks`. A dot product shifts those
 * down, since the unit for shifts is the busier one. */
RQ_DEVICE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t picks, int half)
{
    uint32_t out;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(out)
        : "r"(first), "r"(second), "r"(half ? __dp2a_lo(picks, 1U << 8, 0U) : picks));
    return out;
}

/* Eight bytes, each one of the low three of two constants. With any variable as the first's last
 * byte, the compiler keeps it in a register, where it would make a constant anew for each use. */
RQ_DEVICE uint2 pick_of_six(uint32_t picks, uint32_t first, uint32_t second, uint32_t variable)
{
    first = (first & 0xFFFFFF) | variable << 24;
    return {pick_bytes(first, second, picks, 0), pick_bytes(first, second, picks, 1)};
}

} // namespace rq::cuda
