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
template <class C, int ROWS>
struct HalfDots {
    static constexpr int STEP_BYTES = STEP_COLS * sizeof(__half);

    uint4 x[LANE_GROUPS] = {};
    float sums[4] = {};

    template <class Table>
    RQ_DEVICE void add(const typename C::Raw &raw, const uint8_t *step, int row_bytes, int rows,
                       Table table)
    {
        const uint4 *mine =
            reinterpret_cast<const uint4 *>(step + (ROWS > 1 ? lane_id() / QUAD * row_bytes : 0));
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++) {
            if (lane_id() < rows * QUAD)
                x[group] = mine[group * QUAD + lane_id() % QUAD];
            const Group w = C::expand(raw, group, table);
            mma(sums, w.fragments[0], x[group].x, x[group].y);
            mma(sums, w.fragments[1], x[group].z, x[group].w);
        }
    }

    /* Leaves the sums as [rows][TILE_PAIRS], and they start again. Lane t of quad g has weight
     * rows 2g and 2g + 1 against input rows 2t and 2t + 1. */
    RQ_DEVICE void take(float2 *out, int rows)
    {
#pragma unroll
        for (int odd = 0; odd < RQ_MIN(ROWS, 2); odd++) {
            const int row = lane_id() % QUAD * 2 + odd;
            if (row < rows)
                out[(ROWS > 2 ? row : odd) * TILE_PAIRS + lane_id() / QUAD] = {sums[odd],
                                                                               sums[2 + odd]};
            sums[odd] = sums[2 + odd] = 0;
        }
    }
};

/* Integer products, with the input rounded to 8 bits in blocks of 32: a lane's share of a step.
 * A step is [2][4 lanes] of 16 bytes, then [4 lanes] of a scale and the two sums. */
template <class C, int ROWS>
struct IntegerDots {
    static constexpr int STEP_BYTES = STEP_COLS + QUAD * sizeof(uint2);

    float sums[ROWS][2] = {};

    /* Rounds a chunk of F16_CHUNKS. Chunk 4q + t of a step is group q of lane t, so four threads of
     * a warp share each block. A NaN spoils its scale, and so the product. */
    static RQ_DEVICE void stage(uint8_t *to, int chunk, uint4 halves)
    {
        constexpr float LARGEST_CODE = 127;
        const int t = chunk % QUAD, group = chunk / QUAD % LANE_GROUPS;
        uint8_t *step = to + chunk / STEP_CHUNKS * STEP_BYTES;
        float values[GROUP_COLS], largest = 0;
#pragma unroll
        for (int i = 0; i < GROUP_COLS; i++) {
            const float2 pair = from_halves(word_of(halves, i / 2));
            values[i] = i % 2 ? pair.y : pair.x;
            largest = max_or_nan(largest, fabsf(values[i]));
        }
        largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, QUAD));
        largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, 2 * QUAD));
        const float inverse = largest > 0 ? __fdividef(LARGEST_CODE, largest) : 0;
        int sum = 0;
#pragma unroll
        for (int i = 0; i < GROUP_COLS; i++) {
            const int code = __float2int_rn(values[i] * inverse),
                      byte = C::byte_of(group % 2 * GROUP_COLS + i);
            step[(group / 2 * QUAD + t) * 16 + byte] = code;
            sum += code;
        }
        sum += __shfl_xor_sync(ALL_LANES, sum, QUAD);
        const int second_sum = __shfl_xor_sync(ALL_LANES, sum, 2 * QUAD);
        if (group == 0)
            reinterpret_cast<uint2 *>(step + STEP_COLS)[t] = {
                __float_as_uint(largest * (1 / LARGEST_CODE)),
                __byte_perm(sum, second_sum, 0x5410)};
    }

    RQ_DEVICE void add(const typename C::Raw &raw, const uint8_t *step, int row_bytes, int,
                       uint32_t table)
    {
        constexpr int RUN_WORDS = LANE_COLS / 4 / C::RUNS;
        const typename C::Integers w = C::integers(raw, table);
#pragma unroll
        for (int row = 0; row < ROWS; row++, step += row_bytes) {
            const uint4 a = reinterpret_cast<const uint4 *>(step)[lane_id() % QUAD];
            const uint4 b = reinterpret_cast<const uint4 *>(step)[lane_id() % QUAD + QUAD];
            const uint2 rest = reinterpret_cast<const uint2 *>(step + STEP_COLS)[lane_id() % QUAD];
            const uint32_t x[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int dots[C::RUNS];
#pragma unroll
                for (int &dot : dots)
                    dot = C::DOTS_START;
#pragma unroll
                for (int word = 0; word < LANE_COLS / 4; word++)
                    dots[word / RUN_WORDS] =
                        __dp4a(static_cast<int>(w.words[i][word]), static_cast<int>(x[word]),
                               dots[word / RUN_WORDS]);
                sums[row][i] =
                    fmaf(C::weigh(w, i, dots, rest.y), __uint_as_float(rest.x), sums[row][i]);
            }
        }
    }

    RQ_DEVICE void take(float2 *out, int)
    {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float2 result = {lanes_sum<QUAD>(sums[row][0]), lanes_sum<QUAD>(sums[row][1])};
            if (lane_id() % QUAD == 0)
                out[row * TILE_PAIRS + lane_id() / QUAD] = result;
            sums[row][0] = sums[row][1] = 0;
        }
    }
};

template <class C, int ROWS>
using Dots = std::conditional_t<C::INTEGERS, IntegerDots<C, ROWS>, HalfDots<C, ROWS>>;

/* IntegerDots::stage, for whichever codec takes integers. */
template <bool RARE>
RQ_DEVICE void stage_integers(Codec codec, uint8_t *to, int chunk, uint4 halves)
{
    if (codec == Codec::IQ2)
        IntegerDots<Iq2Codec, 1>::stage(to, chunk, halves);
    else if (!RARE || codec == Codec::Q2K)
        IntegerDots<Q2kCodec, 1>::stage(to, chunk, halves);
    else /* all grids keep the columns in order */
        IntegerDots<GridCodec<Iq1SGrid>, 1>::stage(to, chunk, halves);
}

} // namespace rq::cuda::decode
