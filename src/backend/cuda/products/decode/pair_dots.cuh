/* A warp's arithmetic for many rows: two tiles against up to four input rows, which are read from
 * shared memory once for both. The inputs and the order of the sums are those of dots.cuh.
 *
 * Each form has
 *
 *     read(step)                  takes a step of the inputs, given its address in the first row
 *     add(tile, raw, table)       multiplies a step of one tile by it
 *     take(tile) -> float2        ends a run. Lane t of quad g gets weight rows 2g and 2g + 1
 *                                 against input row t
 *
 * Rows that a segment lacks may hold anything, since no sum mixes two rows.
 */
#pragma once

#include "backend/cuda/products/decode/dots.cuh"

namespace rq::cuda::decode
{

constexpr int PAIR = 2;

/* Input row i is column 2i of the product. */
template <class C, int ROWS>
struct PairHalves {
    const uint32_t mine;
    const bool reads;
    uint4 x[LANE_GROUPS] = {};
    float sums[PAIR][4] = {};

    RQ_DEVICE PairHalves(int row_bytes, int rows)
        : mine(lane_id() / (2 * QUAD) * row_bytes + lane_id() % QUAD * sizeof(uint4)),
          reads(lane_id() / QUAD % 2 == 0 && lane_id() / (2 * QUAD) < rows)
    {
    }

    RQ_DEVICE void read(uint32_t step)
    {
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++)
            load_if(reads, x[group], step + mine + group * QUAD * sizeof(uint4));
    }

    template <class Table>
    RQ_DEVICE void add(int tile, const typename C::Raw &raw, Table table)
    {
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++) {
            const Group w = C::expand(raw, group, table);
            mma(sums[tile], w.fragments[0], x[group].x, x[group].y);
            mma(sums[tile], w.fragments[1], x[group].z, x[group].w);
        }
    }

    RQ_DEVICE float2 take(int tile)
    {
        const float2 run = {sums[tile][0], sums[tile][2]};
#pragma unroll
        for (float &sum : sums[tile])
            sum = 0;
        return run;
    }
};

/* ROWS is the number that there are. */
template <class C, int ROWS>
struct PairIntegers {
    const int row_bytes;
    typename IntegerDots<C>::Input x[ROWS];
    float sums[PAIR][2][QUAD] = {}; /* [tile][weight row][input row] */

    RQ_DEVICE PairIntegers(int row_bytes, int) : row_bytes(row_bytes) {}

    RQ_DEVICE void read(uint32_t step)
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            x[i].read(step + i * row_bytes, lane_id() % QUAD);
    }

    RQ_DEVICE void add(int tile, const typename C::Raw &raw, uint32_t table)
    {
        const typename C::Integers w = C::integers(raw, table);
#pragma unroll
        for (int n = 0; n < 2 * ROWS; n++)
            x[n / 2].multiply(sums[tile][n % 2][n / 2], w, n % 2);
    }

    /* Two lanes that far apart add up two rows: the lower lane gets the first, and the upper one
     * the second, if there is one. */
    static RQ_DEVICE float fold(float first, float second, bool has_second, int distance)
    {
        const bool upper = has_second && lane_id() & distance;
        return (upper ? second : first) +
               __shfl_xor_sync(ALL_LANES, upper || !has_second ? first : second, distance);
    }

    RQ_DEVICE float2 take(int tile)
    {
        float run[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float(&s)[QUAD] = sums[tile][row];
            const float even = fold(s[0], s[2], ROWS > 2, 2);
            run[row] = fold(even, ROWS > 1 ? fold(s[1], s[3], ROWS > 3, 2) : 0, ROWS > 1, 1);
#pragma unroll
            for (float &sum : s)
                sum = 0;
        }
        return {run[0], run[1]};
    }
};

template <class C, int ROWS>
using PairDots = std::conditional_t<C::INTEGERS, PairIntegers<C, ROWS>, PairHalves<C, ROWS>>;

} // namespace rq::cuda::decode
