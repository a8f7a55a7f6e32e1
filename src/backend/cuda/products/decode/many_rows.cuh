/* One streamed product for many rows: routed experts, or dense weights that take integers.
 *
 * The product falls into *segments*, each a matrix, or one group of it, with up to four rows to
 * multiply. A segment falls into *pairs* of tiles: a gate's tile and its `up`, or two neighbours.
 * Each SM has one block, with an equal share of all the pairs. The block holds the inputs of that
 * share's segments in shared memory, and its warps then take the pairs one by one.
 */
#pragma once

#include <optional>

#include "backend/cuda/products/products.cuh"
#include "backend/cuda/weights/codec/blocks.cuh"

namespace rq::cuda::decode
{

struct ManyRowsLaunch {
    static constexpr int MAX_HELD = 3;
    static constexpr int ONE_ROW_COST = 32;      /* of a pair, by which the shares are made equal */
    static constexpr int STATIC_BYTES = 2 << 10; /* of the kernel and the driver */

    Product product;
    int rows, most_bundles, split_bits;
    int further_row_cost;
    int segment_rows; /* fewer than DECODE_BUNDLE only if there is no room for them */
    int slices;       /* the segments that a bundle then takes, in each group */
    int groups, segment_tiles, segment_pairs;
    int held;  /* segments at a time */
    int warps; /* that have a ring. The others only help with the inputs */

    /* Shared memory has the codec's table or the code books, the inputs, the sums of the pairs that
     * warps share, and the warps' rings. */
    const rq_codebooks *books;
    BookRange book_range;
    int input_at, row_bytes;   /* [held][segment_rows] */
    int sums_at, shared_pairs; /* [shared_pairs][runs][lanes] of four sums */
    int rings_at, slots, unit_bytes;
    uint32_t panel_bytes;
};

struct ManyRowsPlan {
    ManyRowsLaunch launch;
    int blocks;
    size_t shared_bytes;
};

/* The kernels have loops for one type at a time, and only for the types without a codec. */
inline bool can_stream(const Product &p)
{
    const Matrix &m = p.weights;
    return m.codec != Codec::BLOCKS || (codec_for(static_cast<rq_type>(m.type)) == Codec::BLOCKS &&
                                        (!p.gated() || p.up.type == m.type));
}

/* Planning needs no GPU. */
std::optional<ManyRowsPlan> plan_many_rows(const Card &card, int rows, const rq_codebooks *books,
                                           const Product &p);
void launch_many_rows(Queue &queue, const ManyRowsPlan &plan);

} // namespace rq::cuda::decode
