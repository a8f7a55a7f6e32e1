/* A quicker way to expand Q2_K, for panels whose scales are small. It gives the same bits. */
#pragma once

#include "backend/cuda/weights/codec/q2_k.cuh"

namespace rq::cuda
{

/* A code that is masked out at bit 9 of an F16 is worth itself times 2^-15, and at bits 7 and 5 a
 * quarter and a sixteenth of that. So it needs no conversion if the scale is that much larger. */
struct SmallQ2kCodec : Q2kCodec {
    static constexpr int PLACES = 3, FIRST_BIT = 5;
    static constexpr float LEAST_BOOST = 0x1p15F, MOST_BOOST = 0x1p19F;

    /* Whether F16 holds the boosted scales of a lane's four rows. */
    static RQ_DEVICE bool suits(const Raw &first, const Raw &second)
    {
        constexpr float LARGEST_SCALE = 15;
        const auto larger = [](uint2 factors) {
            return __hmax2(__habs2(as_halves(factors.x)), __habs2(as_halves(factors.y)));
        };
        return __hlt(__low2half(__hmax2(larger(first.factors), larger(second.factors))),
                     __float2half(F16_LARGEST / MOST_BOOST / (LARGEST_SCALE + 0.5F)));
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const __half2 factors = __hmul2(as_halves(row ? raw.factors.y : raw.factors.x),
                                            __floats2half2_rn(LEAST_BOOST, 1));
            const __half2 line =
                __hmul2(fields<4>(raw.scales >> (8 * row), group / 2 * 4), factors);
            const __half2 larger = __hmul2(both(line, 0), __floats2half2_rn(16, 4));
            const uint32_t codes = word_of(raw.codes, 2 * row + group / 2);
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++) {
                /* One shift brings three of the word's pairs to their places. */
                const int in_word = group % 2 * GROUP_PAIRS + pair, place = in_word % PLACES;
                const int down = 2 * (in_word - place) - FIRST_BIT;
                const uint32_t moved = down < 0 ? codes << FIRST_BIT : codes >> max(down, 0);
                out.set(row, pair,
                        __hfma2(as_halves(moved & 3 * BOTH_HALVES << (FIRST_BIT + 2 * place)),
                                place == PLACES - 1 ? both(line, 0) : both(larger, place),
                                both(line, 1)));
            }
        }
        return out;
    }
};

} // namespace rq::cuda
