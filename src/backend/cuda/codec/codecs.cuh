/* The list of codecs, and how a warp reads a tile in any of them. */
#pragma once

#include <type_traits>

#include "backend/cuda/codec/fp4.cuh"
#include "backend/cuda/codec/iq2.cuh"
#include "backend/cuda/codec/k_quants.cuh"
#include "backend/cuda/codec/wide.cuh"

namespace rq::cuda
{

/* Calls visit(C{}) with the codec of that name, which is not AS_FILED. */
#pragma nv_exec_check_disable
template <class Visit>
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
        return visit(Q3kCodec{});
    }
}

/* Any type in the file's layout, through the decoders that the host uses. It expands as it loads.
 */
struct FiledCodec : HalvesCodec {
};

struct LaneHalves {
    uint32_t pairs[LANE_PAIRS];
};

template <class Decode>
RQ_DEVICE LaneHalves decode_groups(Decode decode)
{
    LaneHalves out;
#pragma unroll
    for (int group = 0; group < LANE_GROUPS; group++) {
        float values[GROUP_COLS];
        decode(values, group);
#pragma unroll
        for (int pair = 0; pair < GROUP_PAIRS; pair++)
            out.pairs[GROUP_PAIRS * group + pair] =
                to_halves(values[2 * pair], values[2 * pair + 1]);
    }
    return out;
}

/* Values 32 piece to 32 piece + 31 of a row of any GGUF type. One copy serves a whole kernel. */
static __device__ __noinline__ LaneHalves decode_filed(const uint8_t *row, unsigned piece, int type,
                                                       const rq_codebooks *books)
{
    __builtin_assume(__isGlobal(row) && __isGlobal(books));
#define RQ_DECODE_CASE(TYPE, decoder, VALUES, BYTES)                                               \
    case TYPE:                                                                                     \
        return decode_groups([&](float *values, int group) {                                       \
            constexpr unsigned PIECES = (VALUES) / LANE_COLS;                                      \
            decoder(values, row + piece / PIECES * (BYTES), piece % PIECES * LANE_GROUPS | group,  \
                    books);                                                                        \
        });
    switch (type) {
        RQ_BLOCK_TYPES(RQ_DECODE_CASE)
    }
#undef RQ_DECODE_CASE
    return decode_groups([&](float *values, int group) {
        for (int i = 0; i < GROUP_COLS; i++)
            values[i] = rq_plain_value(static_cast<rq_type>(type), row,
                                       piece * LANE_COLS + group * GROUP_COLS + i);
    });
}

/* One warp's view of one tile. A tile past the matrix's end reads as its last. */
template <class C>
struct TileReader {
    const uint8_t *tile;

    RQ_DEVICE void open(const Matrix &m, size_t origin, int index, const rq_codebooks *)
    {
        tile = reinterpret_cast<const uint8_t *>(origin + m.at) +
               static_cast<size_t>(min(index, m.tiles() - 1)) * m.pitch;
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
struct TileReader<FiledCodec> {
    const uint8_t *rows[2];
    const rq_codebooks *books;
    int type, panel_bytes;

    RQ_DEVICE void open(const Matrix &m, size_t origin, int index, const rq_codebooks *codebooks)
    {
        for (int i = 0; i < 2; i++) {
            const size_t row = min(index * TILE_ROWS + lane_id() / QUAD * 2 + i, m.rows - 1);
            rows[i] = reinterpret_cast<const uint8_t *>(origin + m.at) + row * m.pitch;
        }
        books = codebooks;
        type = m.type;
        panel_bytes = m.pitch / (m.cols / PANEL_COLS);
    }

    RQ_DEVICE FiledCodec::Raw load(int panel, int half) const
    {
        const int piece = (panel * PANEL_STEPS + half) * QUAD + lane_id() % QUAD;
        const LaneHalves a = decode_filed(rows[0], piece, type, books);
        const LaneHalves b = decode_filed(rows[1], piece, type, books);
        FiledCodec::Raw raw;
#pragma unroll
        for (int f = 0; f < FiledCodec::FRAGMENTS; f++)
            raw.fragments[f] = {a.pairs[2 * f], b.pairs[2 * f], a.pairs[2 * f + 1],
                                b.pairs[2 * f + 1]};
        return raw;
    }

    RQ_DEVICE void prefetch(int first, int last) const
    {
        const uint8_t *row = lane_id() % 2 ? rows[1] : rows[0];
        for (int at = first * panel_bytes + lane_id() / 2 % 2 * CACHE_LINE; at < last * panel_bytes;
             at += 2 * CACHE_LINE)
            prefetch_line(row + at);
    }
};

} // namespace rq::cuda
