/* What a codec is, and the pieces that codecs share. matrix.cuh describes tiles and panels.
 *
 * A codec is a struct with
 *
 *     PANEL_BYTES
 *     WHOLE_STEPS    each step has all its bytes in its own half of the panel
 *     AHEAD          how many steps a lane can afford to hold in registers
 *     Raw            a lane's share of one step, still packed
 *     pack(panel, half, source)      writes the lane's share
 *     load(panel, half, lane) -> Raw from a pointer, or from an address in shared memory
 *     expand(raw, group, table) -> Group
 *     TABLE_BYTES    of a table in shared memory
 *     fill_table(table, books)       by a whole block; a barrier must follow
 *     lane_table(table)              what `expand` wants for `table`
 *
 * The narrowest types are bound by unpacking and not by memory, so for decode they also have a
 * cheaper product with inputs rounded to 8 bits. They set INTEGERS, and add
 *
 *     byte_of(col)                   where a lane's input keeps each of its 32 columns
 *     integer_entry(books, index)    a word of their table, which has INTEGER_COPIES of each
 *     lane_integer_table(table)      what `integers` wants for `table`
 *     integers(raw, table) -> Integers
 *     RUNS                           1, or 2 if each 16 of those columns have a scale of their own
 *     DOTS_START                     what each run's product is added to
 *     weigh(integers, row, dots, sums)   scales the runs' products for the lane's row 0 or 1, given
 *                                    the input's sums over each 16 columns as two 16-bit numbers
 *
 * `half` is the step within the panel. The product kernels are generic over this, so a format is
 * tuned once for decode and prefill.
 */
#pragma once

#include "backend/cuda/primitives/minifloat.cuh"
#include "backend/cuda/primitives/tensor_core.cuh"
#include "backend/cuda/weights/matrix.cuh"

namespace rq::cuda
{

/* Eight columns of a lane's two rows: the left operands of two products. */
struct Group {
    Fragment fragments[2];

    /* Sets columns 2 pair and 2 pair + 1 of the lane's row 0 or 1. */
    RQ_DEVICE void set(int row, int pair, __half2 values)
    {
        Fragment &f = fragments[pair / 2];
        (pair % 2 ? (row ? f.w : f.z) : (row ? f.y : f.x)) = as_word(values);
    }
};

constexpr int GROUP_PAIRS = GROUP_COLS / 2;
constexpr int LANE_PAIRS = LANE_COLS / 2;
constexpr int WARP_CHUNK = WARP * sizeof(uint4); /* 16 bytes for each lane */
constexpr float F16_LARGEST = 65504, F16_SMALLEST = 0x1p-24F;

struct WithoutTable {
    static constexpr int TABLE_BYTES = 0;

    template <int THREADS>
    static RQ_DEVICE void fill_table(uint4 *, const rq_codebooks *)
    {
    }
    static RQ_DEVICE uint32_t lane_table(const uint4 *) { return 0; }
    static RQ_DEVICE uint32_t lane_integer_table(const uint4 *) { return 0; }
};

/* The 32 columns of two rows that a lane packs, in the file's layout. */
struct Source {
    rq_tensor tensor;
    int rows[2];
    int col;
    float factor; /* 2^-exponent, for the codecs that have one */
    bool suits_fp8;
    Faults *faults;

    /* Given the extremes that F16 must hold of a block that is not all zeros. */
    RQ_DEVICE void expect_range(float smallest, float largest) const
    {
        if (!(largest <= F16_LARGEST))
            faults->large_weights = true;
        if (smallest < F16_SMALLEST)
            faults->tiny_weights = true;
    }

    /* The start of the block that holds them, for blocks of VALUES values and BYTES bytes. */
    template <int VALUES, int BYTES>
    RQ_DEVICE const uint8_t *block(int row) const
    {
        return tensor.data + (static_cast<size_t>(rows[row]) * tensor.cols + col) / VALUES * BYTES;
    }

    /* Which 32 of a 256-value block they are. */
    RQ_DEVICE int piece() const { return col % PANEL_COLS / LANE_COLS; }
};

template <class T>
RQ_DEVICE void store_at(uint8_t *at, int index, T value)
{
    reinterpret_cast<T *>(at)[index] = value;
}

RQ_DEVICE uint4 to_chunk(const uint32_t (&words)[4])
{
    return {words[0], words[1], words[2], words[3]};
}

/* (word & mask) | bits and (word & mask) ^ bits, each as one instruction. */
RQ_DEVICE uint32_t masked_or(uint32_t word, uint32_t mask, uint32_t bits)
{
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(out) : "r"(word), "r"(mask), "r"(bits));
    return out;
}

RQ_DEVICE uint32_t masked_xor(uint32_t word, uint32_t mask, uint32_t bits)
{
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(out) : "r"(word), "r"(mask), "r"(bits));
    return out;
}

/* The F16 1024 has a last place of 1, so a small integer put into its mantissa is added to it. */
constexpr uint32_t F16_1024 = 0x6400;

/* The BITS-wide fields at bit `at` of both halves of a word, less `bias`, as exact F16 values. The
 * exponent is chosen to make that bit worth 1, which spares a shift. Needs at + BITS <= 10. */
template <int BITS>
RQ_DEVICE __half2 fields(uint32_t word, int at, int bias = 0)
{
    const uint32_t power = (F16_1024 - (at << 10)) * BOTH_HALVES;
    const uint32_t mask = ((1 << BITS) - 1) * BOTH_HALVES << at;
    return __hsub2(as_halves(masked_or(word, mask, power)),
                   as_halves(power | bias * BOTH_HALVES << at));
}

/* Bytes 2 pair and 2 pair + 1 of a word, each plus 1024, as F16. */
RQ_DEVICE __half2 bytes_plus_1024(uint32_t word, int pair)
{
    return as_halves(__byte_perm(word, F16_1024 >> 8, pair ? 0x4342 : 0x4140));
}

/* The same bytes, less `bias` and over 2^shift. */
RQ_DEVICE __half2 biased_bytes(uint32_t word, int pair, int bias = 128, int shift = 0)
{
    const uint32_t power = F16_1024 - (shift << 10);
    return __hsub2(as_halves(__byte_perm(word, power >> 8, pair ? 0x4342 : 0x4140)),
                   as_halves((power + bias) * BOTH_HALVES));
}

/* An integer sum that starts from FLOATING_ZERO, and stays within 2^22 of it, has the bits of the
 * F32 that is FLOATING_BIAS larger. That spares a conversion, for which the unit is the busiest. */
constexpr int FLOATING_ZERO = 0x4B400000;
constexpr float FLOATING_BIAS = 0x1.8p23F;

/* Such a sum times an F16 value, rounded once. */
RQ_DEVICE float times_floating(float factor, int sum)
{
    return fmaf(factor, __int_as_float(sum), -FLOATING_BIAS * factor);
}

/* One of a word's two F16 values, twice. */
RQ_DEVICE __half2 both(__half2 pair, int which)
{
    return which ? __high2half2(pair) : __low2half2(pair);
}

} // namespace rq::cuda
