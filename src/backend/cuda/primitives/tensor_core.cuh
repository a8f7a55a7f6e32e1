/* Products on tensor cores, in F16 unless they say otherwise. Hopper's wgmma appears here and
 * nowhere else.
 *
 * A warp multiplies a 16 x 16 left operand, held in registers, by 16 x 8 pieces of a right one.
 * With g = lane / 4 and t = lane % 4, a lane holds
 *
 *     left   x: row g, pair t    y: row g + 8, pair t    z, w: the same rows, pair t + 4
 *     right  column g, pairs t and t + 4
 *     sums   [0], [1]: row g, columns 2t and 2t + 1      [2], [3]: row g + 8
 *
 * where pair p is positions 2p and 2p + 1 along the summed axis.
 */
#pragma once

#include "backend/cuda/primitives/memory.cuh"

namespace rq::cuda
{

using Fragment = uint4;

constexpr int QUAD = 4; /* lanes that share a row */
constexpr int MMA_ROWS = 16;
constexpr int MMA_COLS = 8;
constexpr int MMA_DEPTH = 16;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool ASYNC_PRODUCTS = true;
#else
constexpr bool ASYNC_PRODUCTS = false;
#endif

RQ_DEVICE void mma(float *sums, const Fragment &left, uint32_t right0, uint32_t right1)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right0), "r"(right1));
}

/* The same for TF32, where a word is one value and not a pair. Its low 13 bits are ignored. */
RQ_DEVICE void mma_tf32(float *sums, const Fragment &left, uint32_t right0, uint32_t right1)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right0), "r"(right1));
}

/* Four 8 x 8 matrices from shared memory: lane l names row l % 8 of matrix l / 8. */
template <bool TRANSPOSE = false>
RQ_DEVICE uint4 load_matrices(uint32_t address)
{
    uint4 v;
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "r"(address)
                     : "memory");
    return v;
}

/* A *slab* is a right operand in shared memory: lines of 64 F16 values, starting at a multiple of
 * 1,024 bytes. Within a line, 16-byte chunk c sits at c ^ (line % 8), which spreads a column over
 * all the banks. */
constexpr int SLAB_VALUES = 64;
constexpr int SLAB_LINE = SLAB_VALUES * sizeof(__half);
constexpr int SLAB_CHUNKS = SLAB_LINE / 16;
constexpr int SLAB_ALIGNMENT = 8 * SLAB_LINE;

/* The first place in `memory` where slabs can start. */
RQ_DEVICE uint8_t *align_slabs(uint8_t *memory)
{
    return memory + -shared_address(memory) % SLAB_ALIGNMENT;
}

RQ_DEVICE uint32_t slab_offset(int line, int chunk)
{
    return line * SLAB_LINE + (chunk ^ line % 8) * 16;
}

/* sums[i] += left[i] times the slab, whose first COLS lines are the columns; `depth` picks which 16
 * of a line's 64 values are summed over. */
template <int COLS, int TILES, int SUMS>
RQ_DEVICE void warp_slab_product(float (&sums)[TILES][SUMS], const Fragment (&left)[TILES],
                                 uint32_t slab, int depth)
{
    static_assert(2 * SUMS >= COLS);
    const uint32_t mine =
        slab + slab_offset(lane_id() % 8 + lane_id() / 16 * 8, 2 * depth + lane_id() / 8 % 2);
#pragma unroll
    for (int col = 0; col < COLS; col += 2 * MMA_COLS) {
        const uint4 right = load_matrices(mine + col * SLAB_LINE);
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            mma(&sums[i][col / 2], left[i], right.x, right.y);
            mma(&sums[i][col / 2 + 4], left[i], right.z, right.w);
        }
    }
}

/* The slab the other way round: a line's 64 values are the columns, and `depth` picks which 16
 * lines are summed over. */
RQ_DEVICE void warp_slab_product_across(float *sums, const Fragment &left, uint32_t slab, int depth)
{
    const uint32_t lines = slab + depth * MMA_DEPTH * SLAB_LINE;
#pragma unroll
    for (int chunk = 0; chunk < SLAB_CHUNKS; chunk += 2) {
        const uint4 right =
            load_matrices<true>(lines + slab_offset(lane_id() % 16, chunk + lane_id() / 16));
        mma(&sums[4 * chunk], left, right.x, right.y);
        mma(&sums[4 * chunk + 4], left, right.z, right.w);
    }
}

/* slab_product and slab_product_across do the same for four consecutive warps together, each with
 * its own left operand, and on Hopper run in the background. The order of calls is
 *
 *     begin_products(); slab_product()...; commit_products(); await_products<n>();
 *
 * and until the wait covers a product, its left operand and sums must be left alone. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* `next_slab` is the distance to the slab that has a product's next 64 columns, if it is across. */
RQ_DEVICE uint64_t slab_descriptor(uint32_t address, uint64_t next_slab = SLAB_ALIGNMENT)
{
    constexpr uint64_t EIGHT_LINES = SLAB_ALIGNMENT / 16, SWIZZLE_128 = 1;
    return address / 16 | next_slab / 16 << 16 | EIGHT_LINES << 32 | SWIZZLE_128 << 62;
}

// clang-format off
#define RQ_FOUR(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define RQ_EIGHT(i) RQ_FOUR(i), RQ_FOUR((i) + 4)
#define RQ_SUMS_8 RQ_EIGHT(0)
#define RQ_SUMS_16 RQ_SUMS_8, RQ_EIGHT(8)
#define RQ_SUMS_24 RQ_SUMS_16, RQ_EIGHT(16)
#define RQ_SUMS_32 RQ_SUMS_24, RQ_EIGHT(24)
#define RQ_SUMS_40 RQ_SUMS_32, RQ_EIGHT(32)
#define RQ_SUMS_48 RQ_SUMS_40, RQ_EIGHT(40)
#define RQ_SUMS_56 RQ_SUMS_48, RQ_EIGHT(48)
#define RQ_SUMS_64 RQ_SUMS_56, RQ_EIGHT(56)
#define RQ_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define RQ_NAMES_16 RQ_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RQ_NAMES_24 RQ_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define RQ_NAMES_32 RQ_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define RQ_NAMES_40 RQ_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define RQ_NAMES_48 RQ_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define RQ_NAMES_56 RQ_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define RQ_NAMES_64 RQ_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define RQ_WGMMA(cols, shape, count, other_names)                                            \
    if constexpr (COLS == cols)                                                              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols shape                         \
                     " {" RQ_NAMES_##count "}, " other_names ";"                             \
                     : RQ_SUMS_##count                                                       \
                     : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(descriptor),  \
                       "n"(TRANSPOSE ? 1 : 0))

template <int COLS, bool TRANSPOSE>
RQ_DEVICE void wgmma(float *sums, const Fragment &left, uint64_t descriptor)
{
    static_assert(COLS == 32 || (COLS >= 64 && COLS <= 128 && COLS % 16 == 0));
    RQ_WGMMA(32, "k16.f32.f16.f16", 16, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21");
    RQ_WGMMA(64, "k16.f32.f16.f16", 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37");
    RQ_WGMMA(80, "k16.f32.f16.f16", 40, "{%40, %41, %42, %43}, %44, 1, 1, 1, %45");
    RQ_WGMMA(96, "k16.f32.f16.f16", 48, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53");
    RQ_WGMMA(112, "k16.f32.f16.f16", 56, "{%56, %57, %58, %59}, %60, 1, 1, 1, %61");
    RQ_WGMMA(128, "k16.f32.f16.f16", 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69");
}

template <int COLS>
RQ_DEVICE void wgmma_fp8(float *sums, const Fragment &left, uint64_t descriptor)
{
    static_assert(COLS == 32 || (COLS >= 64 && COLS <= 128 && COLS % 16 == 0));
    constexpr bool TRANSPOSE = false;
    RQ_WGMMA(32, "k32.f32.e4m3.e4m3", 16, "{%16, %17, %18, %19}, %20, 1, 1, 1");
    RQ_WGMMA(64, "k32.f32.e4m3.e4m3", 32, "{%32, %33, %34, %35}, %36, 1, 1, 1");
    RQ_WGMMA(80, "k32.f32.e4m3.e4m3", 40, "{%40, %41, %42, %43}, %44, 1, 1, 1");
    RQ_WGMMA(96, "k32.f32.e4m3.e4m3", 48, "{%48, %49, %50, %51}, %52, 1, 1, 1");
    RQ_WGMMA(112, "k32.f32.e4m3.e4m3", 56, "{%56, %57, %58, %59}, %60, 1, 1, 1");
    RQ_WGMMA(128, "k32.f32.e4m3.e4m3", 64, "{%64, %65, %66, %67}, %68, 1, 1, 1");
}
// clang-format on

#endif

template <int COLS, int TILES, int SUMS>
RQ_DEVICE void slab_product(float (&sums)[TILES][SUMS], const Fragment (&left)[TILES],
                            uint32_t slab, int depth)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#pragma unroll
    for (int i = 0; i < TILES; i++)
        wgmma<COLS, false>(sums[i], left[i], slab_descriptor(slab) + 2 * depth);
#else
    warp_slab_product<COLS>(sums, left, slab, depth);
#endif
}

/* For Hopper only: the same with E4M3, of which a word has four and a line 128. The sums keep about
 * 14 bits. */
template <int COLS>
RQ_DEVICE void slab_product_fp8(float (&sums)[COLS / 2], const Fragment &left, uint32_t slab,
                                int depth)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wgmma_fp8<COLS>(sums, left, slab_descriptor(slab) + 2 * depth);
#endif
}

/* This one takes two slabs of LINES lines, one after the other. */
template <int LINES>
RQ_DEVICE void slab_product_across(float (&sums)[SLAB_VALUES], const Fragment &left, uint32_t slabs,
                                   int depth)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wgmma<2 * SLAB_VALUES, true>(
        sums, left, slab_descriptor(slabs, LINES * SLAB_LINE) + depth * MMA_DEPTH * SLAB_CHUNKS);
#else
    warp_slab_product_across(sums, left, slabs, depth);
    warp_slab_product_across(sums + SLAB_VALUES / 2, left, slabs + LINES * SLAB_LINE, depth);
#endif
}

/* Each thread that wrote a slab calls this before the barrier that publishes it. */
RQ_DEVICE void release_slabs()
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

RQ_DEVICE void begin_products()
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

RQ_DEVICE void commit_products()
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}

/* Waits until at most PENDING committed groups are unfinished. */
template <int PENDING>
RQ_DEVICE void await_products()
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#endif
}

/* Keeps the compiler from moving its own uses of the sums across this point. It belongs before
 * begin_products() if they were just written, and after the wait if they are about to be read. */
template <int TILES, int SUMS>
RQ_DEVICE void pin_sums(float (&sums)[TILES][SUMS])
{
    if constexpr (ASYNC_PRODUCTS) {
#pragma unroll
        for (int i = 0; i < TILES * SUMS; i++)
            asm volatile("" : "+f"(sums[i / SUMS][i % SUMS])::"memory");
    }
}

} // namespace rq::cuda
