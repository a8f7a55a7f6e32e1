/* The list of codecs, and how a warp reads a tile in any of them. */
#pragma once

#include "backend/cuda/weights/codec/blocks.cuh"
#include "backend/cuda/weights/codec/fp4.cuh"
#include "backend/cuda/weights/codec/grids.cuh"
#include "backend/cuda/weights/codec/iq2.cuh"
#include "backend/cuda/weights/codec/k_quants.cuh"
#include "backend/cuda/weights/codec/q2_k.cuh"
#include "backend/cuda/weights/codec/wide.cuh"

namespace rq::cuda
{

/* Calls visit(C{}) with the codec of that name, and does nothing for AS_FILED or BLOCKS. A kernel
 * that is short of time or registers has a faster version without the RARE ones. */
#pragma nv_exec_check_disable
template <bool RARE = true, class Visit>
__host__ __device__ __forceinline__ void with_codec(Codec codec, Visit visit)
{
    switch (codec) {
    case Codec::HALVES:
        return visit(HalvesCodec{});
    case Codec::Q8:
        return visit(Q8Codec{});
    case Codec::FP8:
        return visit(Fp8Codec{});
    case Codec::FP4:
        return visit(Fp4Codec{});
    case Codec::IQ2:
        return visit(Iq2Codec{});
    case Codec::Q2K:
        return visit(Q2kCodec{});
    default:
        break;
    }
    if constexpr (RARE) {
        switch (codec) {
        case Codec::IQ1S:
            return visit(GridCodec<Iq1SGrid>{});
        case Codec::IQ1M:
            return visit(GridCodec<Iq1MGrid>{});
        case Codec::IQ2XS:
            return visit(GridCodec<Iq2XsGrid>{});
        case Codec::IQ3XXS:
            return visit(GridCodec<Iq3XxsGrid>{});
        case Codec::Q3K:
            return visit(KCodec<3>{});
        case Codec::Q4K:
            return visit(KCodec<4>{});
        case Codec::Q5K:
            return visit(KCodec<5>{});
        case Codec::Q6K:
            return visit(KCodec<6>{});
        default:
            break;
        }
    }
}

constexpr bool is_common(Codec codec)
{
    return codec == Codec::HALVES || codec == Codec::Q8 || codec == Codec::FP8 ||
           codec == Codec::FP4 || codec == Codec::IQ2 || codec == Codec::Q2K;
}

/* Codec::BLOCKS of any type, for the kernels that are too large to have a copy for each. It expands
 * as it loads. */
struct AnyBlockCodec : HalvesCodec {
};

/* One copy serves a whole kernel. */
static __device__ __noinline__ AnyBlockCodec::Raw expand_blocks(const uint8_t *panel, int half,
                                                                int type, const rq_codebooks *books)
{
    __builtin_assume(__isGlobal(panel) && __isGlobal(books));
    AnyBlockCodec::Raw raw;
    with_type(type, [&](auto known) {
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++) {
            const Group g =
                BlockCodec<BlockFormat<known.value>>::expand({panel, half}, group, books);
            raw.fragments[2 * group] = g.fragments[0];
            raw.fragments[2 * group + 1] = g.fragments[1];
        }
    });
    return raw;
}

/* One warp's view of one tile. */
template <class C>
struct TileReader {
    const uint8_t *tile;

    RQ_DEVICE void open(const Matrix &m, size_t origin, int index, const rq_codebooks *)
    {
        tile = m.tile(origin, index);
    }

    RQ_DEVICE typename C::Raw load(int panel, int half) const
    {
        return C::load(tile + panel * C::PANEL_BYTES, half);
    }

    /* Starts panels first to last - 1 on their way into L2. */
    RQ_DEVICE void prefetch(int first, int last) const
    {
        prefetch_run(tile + first * C::PANEL_BYTES, (last - first) * C::PANEL_BYTES);
    }
};

template <>
struct TileReader<AnyBlockCodec> {
    const uint8_t *tile;
    const rq_codebooks *books;
    int type, panel_bytes;

    RQ_DEVICE void open(const Matrix &m, size_t origin, int index, const rq_codebooks *codebooks)
    {
        *this = {m.tile(origin, index), codebooks, m.type, m.panel_bytes()};
    }

    RQ_DEVICE AnyBlockCodec::Raw load(int panel, int half) const
    {
        return expand_blocks(tile + panel * panel_bytes, half, type, books);
    }

    RQ_DEVICE void prefetch(int first, int last) const
    {
        prefetch_run(tile + first * panel_bytes, (last - first) * panel_bytes);
    }
};

} // namespace rq::cuda
