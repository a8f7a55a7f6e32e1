/* Fitting a product of many rows into a block's shared memory. */
#include <algorithm>

#include "backend/cuda/products/decode/many_rows.cuh"
#include "backend/cuda/products/decode/pair_dots.cuh"
#include "backend/cuda/products/decode/pair_ring.cuh"

namespace rq::cuda::decode
{
namespace
{

constexpr int LEAST_WARPS = 4;

/* With one slot a warp would stand still for every copy. */
constexpr int LEAST_SLOTS = 2, MOST_SLOTS = 8;

/* Of all a block's rings. More does not keep the memory any busier. */
constexpr int RINGS_BYTES = 104 << 10;

/* For the runs that warps share at the end: two for each. */
constexpr int SUMS_BYTES = 2 * WARPS * WARP * sizeof(float4);

/* What each further row adds to ONE_ROW_COST. It is the more, the cheaper a codec is to unpack. */
int further_row_cost(Codec codec)
{
    if (!takes_integers(codec))
        return 0;
    return codec == Codec::Q2K ? 11 : codec == Codec::IQ2 ? 9 : 7;
}

/* All but what depends on the room. */
ManyRowsLaunch describe(int rows, const rq_codebooks *books, const Product &p)
{
    const Matrix &m = p.weights;
    ManyRowsLaunch launch = {p, rows, p.max_bundles(rows, DECODE_BUNDLE), __builtin_ctz(p.split())};
    launch.groups = p.group_rows ? m.rows / p.group_rows : 1;
    launch.segment_tiles = m.tiles() / launch.groups;
    launch.segment_pairs = p.gated() ? launch.segment_tiles : RQ_CEIL_DIV(launch.segment_tiles, 2);
    launch.books = books;
    launch.book_range = book_range(m.type);
    launch.input_at =
        RQ_ROUND_UP(std::max(launch.book_range.end - launch.book_range.first, 0), CACHE_LINE);
    launch.panel_bytes = launch.unit_bytes = m.panel_bytes();
    int step_bytes = Dots<HalvesCodec>::STEP_BYTES;
    with_codec(m.codec, [&](auto codec) {
        using C = decltype(codec);
        launch.input_at = C::TABLE_BYTES;
        launch.unit_bytes = UNIT_BYTES<C>;
        step_bytes = Dots<C>::STEP_BYTES;
    });
    /* Neighbouring rows are read together, from different halves of the banks. */
    launch.row_bytes = RQ_ROUND_UP(m.steps() * step_bytes, CACHE_LINE) + CACHE_LINE / 2;
    launch.further_row_cost = further_row_cost(m.codec);
    return launch;
}

/* Holds as many segments as leave room for the least rings, and then lets those grow. */
std::optional<ManyRowsPlan> fit(const Card &card, ManyRowsLaunch launch, int segment_rows,
                                int warps)
{
    const int room = static_cast<int>(card.shared_bytes) - ManyRowsLaunch::STATIC_BYTES;
    const int slot_bytes = warps * PairRing::slot_bytes(launch.unit_bytes); /* of all the rings */
    const int segment_bytes = RQ_ROUND_UP(segment_rows * launch.row_bytes, CACHE_LINE);
    const int spare = room - launch.input_at - LEAST_SLOTS * slot_bytes;
    if (spare < segment_bytes)
        return {};
    launch.segment_rows = segment_rows;
    launch.warps = warps;
    launch.slices = RQ_CEIL_DIV(std::min(launch.rows, DECODE_BUNDLE), segment_rows);
    const int pairs = launch.most_bundles * launch.slices * launch.groups * launch.segment_pairs;
    const int blocks = std::min(card.processors, pairs);
    const int spanned = RQ_CEIL_DIV(pairs, blocks * launch.segment_pairs) + 1;
    launch.held = std::min({spare / segment_bytes, spanned, ManyRowsLaunch::MAX_HELD});
    launch.sums_at = launch.input_at + launch.held * segment_bytes;
    const int pair_sums_bytes = WARP * sizeof(float4) << launch.split_bits;
    const int sums_bytes = std::min(spare - launch.held * segment_bytes, SUMS_BYTES);
    launch.shared_pairs = launch.split_bits ? sums_bytes / pair_sums_bytes : 0;
    launch.rings_at = launch.sums_at + launch.shared_pairs * pair_sums_bytes;
    launch.slots = std::clamp(std::min(room - launch.rings_at, RINGS_BYTES) / slot_bytes,
                              LEAST_SLOTS, MOST_SLOTS);
    return ManyRowsPlan{launch, blocks,
                        static_cast<size_t>(launch.rings_at + launch.slots * slot_bytes)};
}

} // namespace

std::optional<ManyRowsPlan> plan_many_rows(const Card &card, int rows, const rq_codebooks *books,
                                           const Product &p)
{
    const bool integers = takes_integers(p.weights.codec);
    if (!can_stream(p) || !(p.routed() || integers))
        return {};
    const ManyRowsLaunch launch = describe(rows, books, p);
    /* Slices read the weights again, so they are only for what matvec cannot take. */
    const int least_rows = integers ? 1 : DECODE_BUNDLE;
    for (int segment_rows = DECODE_BUNDLE; segment_rows >= least_rows; segment_rows /= 2)
        for (int warps = WARPS; warps >= LEAST_WARPS; warps -= LEAST_WARPS)
            if (const auto plan = fit(card, launch, segment_rows, warps))
                return plan;
    return {};
}

} // namespace rq::cuda::decode
