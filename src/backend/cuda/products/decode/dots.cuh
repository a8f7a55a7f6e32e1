/* A streaming warp's arithmetic: its runs of weights against a few input rows in shared
 * memory.
 *
 * There are two forms, each a struct that adds up one run a step at a time.
 */
#pragma once

#include "backend/cuda/weights/codec/codecs.cuh"

namespace rq::cuda::decode
{

constexpr int WARPS = 16;
constexpr int THREADS = WARPS * WARP;
constexpr int TILE_PAIRS = TILE_ROWS / 2;
constexpr int STEP_CHUNKS = STEP_COLS / GROUP_COLS;

/* What one copy brings: a step if that is large and stands alone, otherwise a panel. */
template <class C>
constexpr int UNIT_STEPS = (C::WHOLE_STEPS && C::PANEL_BYTES >= TILE_ROWS * PANEL_COLS)
                               ? 1
                               : PANEL_STEPS;

template <class C>
constexpr int UNIT_BYTES = C::PANEL_BYTES *UNIT_STEPS<C> / PANEL_STEPS;

/* Tells the compiler that all lanes have the same value. */
template <class T>
RQ_DEVICE T uniform(T value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

/* F16 products on the tensor cores. The input is a plain copy. Quad i reads row i, which makes it
 * column i of the product; the other columns are ignored. */
template <class C>
struct HalfDots {
    static constexpr int STEP_BYTES = STEP_COLS * sizeof(__half);

    const unsigned lane, rows;
    uint32_t mine;
    uint4 x[LANE_GROUPS] = {};
    float sums[4] = {};

    RQ_DEVICE HalfDots(int lane, int row_bytes, int rows)
        : lane(lane), rows(rows), mine(lane / QUAD * row_bytes + lane % QUAD * sizeof(uint4))
    {
        work_out(mine);
    }

    /* `step` is the inputs' address in the first row. */
    template <class Table>
    RQ_DEVICE void add(const typename C::Raw &raw, uint32_t step, Table table)
    {
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++) {
            load_if(lane < rows * QUAD, x[group], step + mine + group * QUAD * sizeof(uint4));
            const Group w = C::expand(raw, group, table);
            mma(sums, w.fragments[0], x[group].x, x[group].y);
            mma(sums, w.fragments[1], x[group].z, x[group].w);
        }
    }

    /* A result that all the weights so far went into. */
    RQ_DEVICE float latest() const
    {
        return sums[0];
    }

    /* Leaves the sums as [rows][TILE_PAIRS], and they start again. Lane t of quad g has weight
     * rows 2g and 2g + 1 against input rows 2t and 2t + 1. */
    RQ_DEVICE void take(float2 *out)
    {
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            const unsigned row = lane % QUAD * 2 + odd;
            if (row < rows)
                out[row * TILE_PAIRS + lane / QUAD] = {sums[odd], sums[2 + odd]};
            sums[odd] = sums[2 + odd] = 0;
        }
    }
};

/* Integer products for one input row, rounded to 8 bits in blocks of 32: a lane's share of a step.
 * A step is [2][4 lanes] of 16 bytes, then [4 lanes] of a scale and the two sums. */
template <class C>
struct IntegerDots {
    static constexpr int STEP_BYTES = STEP_COLS + QUAD * sizeof(uint2);

    const unsigned lane;
    float sums[2] = {};

    RQ_DEVICE IntegerDots(int lane, int, int) : lane(lane) {}

    /* Rounds a chunk of F16_CHUNKS. Chunk 4q + t of a step is group q of lane t, so four threads of
     * a warp share each block. A NaN spoils its scale, and so the product. */
    static RQ_DEVICE void stage(uint8_t *to, unsigned chunk, uint4 halves)
    {
        constexpr float LARGEST_CODE = 127;
        const unsigned t = chunk % QUAD, group = chunk / QUAD % LANE_GROUPS;
        uint8_t *step = to + chunk / STEP_CHUNKS * STEP_BYTES;
        const auto size = [&](int i) { return __habs2(as_halves(word_of(halves, i))); };
        const float2 sizes = __half22float2(
            __hmax2_nan(__hmax2_nan(size(0), size(1)), __hmax2_nan(size(2), size(3))));
        float largest = max_or_nan(sizes.x, sizes.y);
        largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, QUAD));
        largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, 2 * QUAD));
        const float inverse = largest > 0 ? __fdividef(LARGEST_CODE, largest) : 0;
        uint8_t *codes = step + (group / 2 * QUAD + t) * 16 +
                         group % 2 * (C::byte_of(GROUP_COLS) - C::byte_of(0));
        uint32_t sum = 0; /* only its low half counts, in which FLOATING_ZERO has no bits */
#pragma unroll
        for (int i = 0; i < GROUP_COLS; i++) {
            const float2 pair = from_halves(word_of(halves, i / 2));
            const uint32_t code =
                __float_as_uint(fmaf(i % 2 ? pair.y : pair.x, inverse, FLOATING_BIAS));
            codes[C::byte_of(i)] = code;
            sum += code;
        }
        sum += __shfl_xor_sync(ALL_LANES, sum, QUAD);
        const uint32_t second_sum = __shfl_xor_sync(ALL_LANES, sum, 2 * QUAD);
        if (group == 0)
            reinterpret_cast<uint2 *>(step + STEP_COLS)[t] = {
                __float_as_uint(largest * (1 / LARGEST_CODE)),
                __byte_perm(sum, second_sum, 0x5410)};
    }

    /* A lane's share of a step of one input row. */
    struct Input {
        uint4 codes[2];
        uint2 rest;

        RQ_DEVICE void read(uint32_t step, int t)
        {
            const uint32_t rest_at = step + STEP_COLS + t * sizeof(uint2);
            codes[0] = load_weights16(step + t * sizeof(uint4));
            codes[1] = load_weights16(step + (QUAD + t) * sizeof(uint4));
            rest = C::RUNS > 1 ? load_weights8(rest_at) : uint2{load_weights4(rest_at)};
        }

        /* Adds its product with the lane's weight row 0 or 1. */
        RQ_DEVICE void multiply(float &sum, const typename C::Integers &w, int row) const
        {
            constexpr int WORDS = LANE_COLS / 4;
            int dots[C::RUNS];
#pragma unroll
            for (int &dot : dots)
                dot = C::DOTS_START;
#pragma unroll
            for (int word = 0; word < WORDS; word++) {
                int &dot = dots[word * C::RUNS / WORDS];
                dot = __dp4a(static_cast<int>(w.words[row][word]),
                             static_cast<int>(word_of(codes[word / 4], word % 4)), dot);
            }
            sum = fmaf(C::weigh(w, row, dots, rest.y), __uint_as_float(rest.x), sum);
        }
    };

    RQ_DEVICE void add(const typename C::Raw &raw, uint32_t step, uint32_t table)
    {
        const typename C::Integers w = C::integers(raw, table);
        Input x;
        x.read(step, lane % QUAD);
        x.multiply(sums[0], w, 0);
        x.multiply(sums[1], w, 1);
    }

    RQ_DEVICE float latest() const
    {
        return sums[0] + sums[1];
    }

    RQ_DEVICE void take(float2 *out)
    {
        const float2 result = {lanes_sum<QUAD>(sums[0]), lanes_sum<QUAD>(sums[1])};
        if (lane % QUAD == 0)
            out[lane / QUAD] = result;
        sums[0] = sums[1] = 0;
    }
};

/* All THREADS call it, and a barrier must follow. */
template <class C>
RQ_DEVICE void fill_integer_table(uint8_t *table, unsigned thread, const rq_codebooks *books)
{
    constexpr int CHUNKS = C::TABLE_BYTES / sizeof(uint4) / THREADS, COPIES = C::INTEGER_COPIES;
    uint32_t words[CHUNKS][4];
#pragma unroll
    for (int n = 0; n < 4 * CHUNKS; n++)
        words[n / 4][n % 4] =
            n % 4 % COPIES
                ? words[n / 4][n % 4 - 1]
                : C::integer_entry(books, (4 * (n / 4 * THREADS + thread) + n % 4) / COPIES);
#pragma unroll
    for (int i = 0; i < CHUNKS; i++)
        store_at(table, i * THREADS + thread, to_chunk(words[i]));
}

template <class C>
using Dots = std::conditional_t<C::INTEGERS, IntegerDots<C>, HalfDots<C>>;

} // namespace rq::cuda::decode
