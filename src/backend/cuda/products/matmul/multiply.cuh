/* A job's products, as one warp does them. A *feed* supplies both operands, a step at a time:
 *
 *     TILES                of each warp
 *     take(panel, half)    gives the step's slabs, once they are whole
 *     raw(half, i)         is then the lane's share of the warp's tile i
 *     after_group(panel, half, group)  hears from add_step that the group's products have begun
 *     release(half)        hears that the oldest step in use has been multiplied
 */
#pragma once

#include "backend/cuda/products/matmul/job.cuh"
#include "backend/cuda/weights/codec/small_q2_k.cuh"

namespace rq::cuda::prefill
{

template <int ROWS, int TILES = WARP_TILES>
using Sums = float[TILES][ROWS / 2];

template <int TILES>
using Groups = Group[TILES];

/* `table` is the lane's address in the codec's table. */
template <class C, class Feed>
RQ_DEVICE void expand(Groups<Feed::TILES> &groups, const Feed &feed, int half, int group,
                      uint32_t table)
{
#pragma unroll
    for (int i = 0; i < Feed::TILES; i++)
        groups[i] = C::expand(feed.raw(half, i), group, table);
}

/* A short bundle has too few rows to keep Hopper's background products busy, so there each warp
 * does its own, as on other cards. */
template <int BUNDLE>
constexpr bool IN_BACKGROUND = ASYNC_PRODUCTS &&BUNDLE > SHORT_BUNDLE;

/* sums += a step's group of that number, times the first ROWS lines of its slabs. */
template <class C, int BUNDLE, int ROWS, int TILES>
RQ_DEVICE void add_group(Sums<ROWS, TILES> &sums, const Groups<TILES> &groups, int group,
                         uint32_t slabs)
{
    const uint32_t slab = slabs + group / 2 * BUNDLE * SLAB_LINE;
    const int depth = group % 2 * 2;
    constexpr int EVEN_ROWS = ROWS - ROWS % (2 * MMA_COLS);
    if constexpr (EVEN_ROWS > 0)
#pragma unroll
        for (int d = 0; d < 2; d++) {
            Fragment left[TILES];
#pragma unroll
            for (int i = 0; i < TILES; i++)
                left[i] = groups[i].fragments[d];
            if constexpr (IN_FP8<C>)
#pragma unroll
                for (int i = 0; i < TILES; i++)
                    slab_product_fp8<ROWS>(sums[i], left[i], slab, depth + d);
            else if constexpr (IN_BACKGROUND<BUNDLE>)
                slab_product<ROWS>(sums, left, slab, depth + d);
            else
                warp_slab_product<EVEN_ROWS>(sums, left, slab, depth + d);
        }
    if constexpr (EVEN_ROWS < ROWS) { /* of the last eight, one load has both depths */
        const uint4 right = load_matrices(slab + EVEN_ROWS * SLAB_LINE +
                                          slab_offset(lane_id() % 8, 2 * depth + lane_id() / 8));
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            mma(&sums[i][EVEN_ROWS / 2], groups[i].fragments[0], right.x, right.y);
            mma(&sums[i][EVEN_ROWS / 2], groups[i].fragments[1], right.z, right.w);
        }
    }
}

template <class C, int BUNDLE, int ROWS, class Feed>
RQ_DEVICE void add_step(Sums<ROWS, Feed::TILES> &sums, int panel, int half, uint32_t slabs,
                        Feed &feed, uint32_t table)
{
    if constexpr (IN_BACKGROUND<BUNDLE>)
        begin_products();
#pragma unroll
    for (int group = 0; group < LANE_GROUPS; group++) {
        Groups<Feed::TILES> groups;
        expand<C>(groups, feed, half, group, table);
        add_group<C, BUNDLE, ROWS>(sums, groups, group, slabs);
        feed.after_group(panel, half, group);
    }
    if constexpr (IN_BACKGROUND<BUNDLE>) {
        commit_products();
        await_products<0>();
    }
    feed.release(half);
}

/* `slabs` are those of its first step, which has been taken. */
template <class C, int BUNDLE, int ROWS, class Feed>
RQ_DEVICE void add_panel(Sums<ROWS, Feed::TILES> &sums, int panel, uint32_t slabs, Feed &feed,
                         uint32_t table)
{
#pragma unroll
    for (int half = 0; half < PANEL_STEPS; half++) {
        if (half)
            slabs = feed.take(panel, half);
        add_step<C, BUNDLE, ROWS>(sums, panel, half, slabs, feed, table);
    }
}

/* Each step's products end before the next step is taken. */
template <class C, int BUNDLE, int ROWS, class Feed>
RQ_DEVICE void multiply_in_turn(Sums<ROWS, Feed::TILES> &sums, int panels, Feed &feed,
                                uint32_t table)
{
#pragma unroll 1
    for (int panel = 0; panel < panels; panel++) {
        const uint32_t slabs = feed.take(panel, 0);
        if constexpr (std::is_same_v<C, Q2kCodec>)
            if (__all_sync(ALL_LANES, SmallQ2kCodec::suits(feed.raw(0, 0), feed.raw(0, 1)))) {
                add_panel<SmallQ2kCodec, BUNDLE, ROWS>(sums, panel, slabs, feed, table);
                continue;
            }
        add_panel<C, BUNDLE, ROWS>(sums, panel, slabs, feed, table);
    }
}

/* Each group is expanded while the two before it are multiplied.
 *
 * No product runs on from one round of the loop into the next. The compiler would keep its
 * operands' registers for the whole kernel, and on running out it makes every product wait for the
 * last. */
template <class C, int BUNDLE, int ROWS, class Feed>
RQ_DEVICE void multiply_ahead(Sums<ROWS, Feed::TILES> &sums, int panels, Feed &feed, uint32_t table)
{
    constexpr int STEP_GROUPS = 2 * STEP_SLABS<C>, PANEL_GROUPS = PANEL_STEPS * STEP_GROUPS;
    Groups<Feed::TILES> groups;
    uint32_t slabs;
    const auto prepare = [&](int panel, int n) {
        if (n % STEP_GROUPS == 0)
            slabs = feed.take(panel, n / STEP_GROUPS);
        expand<C>(groups, feed, n / STEP_GROUPS, n % STEP_GROUPS, table);
    };
    const auto end_panel = [&] {
        await_products<0>();
        feed.release(1);
    };
    prepare(0, 0);
#pragma unroll 1
    for (int panel = 0;; end_panel()) {
#pragma unroll
        for (int n = 0; n < PANEL_GROUPS; n++) {
            begin_products();
            add_group<C, BUNDLE, ROWS>(sums, groups, n % STEP_GROUPS, slabs);
            commit_products();
            if (n + 1 < PANEL_GROUPS) {
                prepare(panel, n + 1);
                await_products<1>();
            }
            if (n == STEP_GROUPS)
                feed.release(0);
        }
        if (++panel == panels)
            break;
        prepare(panel, 0);
    }
    end_panel();
}

/* The loop is compiled for a few numbers of rows. This is the next below `rows`, or 0. Experts'
 * bundles have every size, and dense ones whichever fills the card. The usual types of both get the
 * most loops. */
template <class C, int BUNDLE>
constexpr __host__ __device__ int fewer_rows(int rows)
{
    constexpr bool USUAL = NARROW<C> ? std::is_same_v<C, Iq2Codec> || std::is_same_v<C, Q2kCodec> ||
                                           std::is_base_of_v<Fp4Codec, C>
                                     : !std::is_same_v<C, AnyBlockCodec>;
    constexpr int STEP = USUAL ? BUNDLE_STEP : 2 * BUNDLE_STEP;
    if (BUNDLE == SHORT_BUNDLE)
        return NARROW<C> ? rows - STEP / 2 : 0;
    if (rows > MATMUL_BUNDLE / 2)
        return rows - (NARROW<C> || USUAL ? STEP : MATMUL_BUNDLE / 2);
    return rows > SHORT_BUNDLE ? SHORT_BUNDLE : 0;
}

/* For a bundle of `count`, with the least of those loops that covers it. */
template <class C, int BUNDLE, int ROWS = BUNDLE, class Feed>
RQ_DEVICE void multiply(Sums<BUNDLE, Feed::TILES> &out, int count, int panels, Feed &feed,
                        uint32_t table)
{
    if constexpr (constexpr int FEWER = fewer_rows<C, BUNDLE>(ROWS); FEWER > 0)
        if (count <= FEWER)
            return multiply<C, BUNDLE, FEWER>(out, count, panels, feed, table);
    Sums<ROWS, Feed::TILES> sums = {};
    pin_sums(sums);
    /* F16 weights are their own operands, so there is nothing to expand. */
    if constexpr (IN_BACKGROUND<BUNDLE> && !std::is_base_of_v<HalvesCodec, C>)
        multiply_ahead<C, BUNDLE, ROWS>(sums, panels, feed, table);
    else
        multiply_in_turn<C, BUNDLE, ROWS>(sums, panels, feed, table);
    pin_sums(sums);
#pragma unroll
    for (int n = 0; n < Feed::TILES * BUNDLE / 2; n++) {
        const int tile = n % Feed::TILES, i = n / Feed::TILES;
        out[tile][i] = 2 * i < ROWS ? sums[tile][i] : 0;
    }
}

} // namespace rq::cuda::prefill
