/* From a job's sums to the product's output. Each team writes its own columns. */
#pragma once

#include "backend/cuda/products/matmul/multiply.cuh"

namespace rq::cuda::prefill
{

/* A team's results for some members, in 16 bits, on their way to being written a row at a time. The
 * padding puts the rows that a warp writes together into different banks. */
template <int BUNDLE>
struct Results {
    static constexpr int MEMBERS = BUNDLE == SHORT_BUNDLE ? 16 : 32;
    alignas(16) uint32_t pairs[MEMBERS][STEP_COLS / 2 + 4];
};

/* Calls emit(member, pair, values) for the warp's results for COUNT members from `first` on. `pair`
 * counts through the team's tiles. */
template <bool GATED, int COUNT, int BUNDLE, class Emit>
RQ_DEVICE void for_each_result(const Sums<BUNDLE> &sums, const Plan &p, const Job<BUNDLE> &job,
                               int first, int count, Emit emit)
{
    const int pair = warp_id() % TEAM_WARPS * TILE_ROWS / 2 + lane_id() / QUAD;
    const Swiglu swiglu = p.swiglu();
    const float stored = power_of_two(-p.output.exponent);
#pragma unroll
    for (int run = first; run < first + COUNT; run += BUNDLE_STEP) {
        if (run >= count)
            break;
        float2 factors[BUNDLE_STEP / MMA_COLS];
#pragma unroll
        for (int i = 0; i < BUNDLE_STEP / MMA_COLS; i++)
            factors[i] =
                reinterpret_cast<const float2 *>(job.factors + run)[i * QUAD + lane_id() % QUAD];
#pragma unroll
        for (int i = 0; i < BUNDLE_STEP / QUAD; i++) {
            const int member = run + i / 2 * MMA_COLS + lane_id() % QUAD * 2 + i % 2;
            const int at = run / 2 + i / 2 * 4 + i % 2;
            const float factor = i % 2 ? factors[i / 2].y : factors[i / 2].x;
            const float2 a = {sums[0][at], sums[0][at + 2]}, b = {sums[1][at], sums[1][at + 2]};
            const Swiglu mine = {swiglu.gate_scale * factor, swiglu.up_scale * factor,
                                 swiglu.limit};
            emit(member, pair, GATED ? scaled(mine(a, b), stored) : scaled(a, factor));
            if (!GATED)
                emit(member, pair + TEAM_WARPS * TILE_ROWS / 2, scaled(b, factor));
        }
    }
}

/* The team writes `cols` output columns from `first_col` on. */
template <bool GATED, Format FORMAT, int BUNDLE>
RQ_DEVICE void write_halves(const Sums<BUNDLE> &sums, const Plan &p, const Job<BUNDLE> &job,
                            Results<BUNDLE> &results, int first_col, int cols)
{
    constexpr int MEMBERS = Results<BUNDLE>::MEMBERS;
    constexpr int CHUNKS = GATED ? STEP_CHUNKS / 2 : STEP_CHUNKS, AT_ONCE = TEAM / CHUNKS;
    constexpr int APART = CHUNKS / 4; /* rows that a warp can read together without conflict */
    const int count = job.count, chunk = lane_id() % CHUNKS, warp = warp_id() % TEAM_WARPS;
    const int my_first = warp / APART * 8 + warp % APART + lane_id() / CHUNKS * APART;
    uint4 *to = static_cast<uint4 *>(p.output.data) + (first_col / GROUP_COLS + chunk);
    const int end = chunk * GROUP_COLS < cols ? count : 0;
#pragma unroll
    for (int first = 0; first < BUNDLE; first += MEMBERS) {
        if (first >= count)
            break;
        sync_team(); /* the last results have gone */
        for_each_result<GATED, MEMBERS>(
            sums, p, job, first, count, [&](int member, int pair, float2 v) {
                results.pairs[member - first][pair] =
                    FORMAT == Format::BF16 ? to_bfloats(v.x, v.y) : to_halves(v.x, v.y);
            });
        sync_team(); /* these are whole */
#pragma unroll
        for (int i = 0; i < MEMBERS; i += AT_ONCE) {
            /* In F16_PAIRS, a chunk has a pair from each quarter of the row. */
            const uint32_t *r = results.pairs[my_first + i];
            const uint4 words = FORMAT == Format::BF16
                                    ? reinterpret_cast<const uint4 *>(r)[chunk]
                                    : uint4{r[chunk], r[chunk + CHUNKS], r[chunk + 2 * CHUNKS],
                                            r[chunk + 3 * CHUNKS]};
            const uint32_t at =
                job.output_rows[first + my_first + i] * (p.output.stride / GROUP_COLS);
            if (first + my_first + i < end)
                to[at] = words;
        }
    }
}

/* A gated product gives F16_PAIRS, since its output is another's input. */
template <int BUNDLE>
RQ_DEVICE void write(const Sums<BUNDLE> &sums, const Plan &p, const Job<BUNDLE> &job,
                     Results<BUNDLE> &results, int team)
{
    const int before = team * (p.gated() ? STEP_COLS / 2 : STEP_COLS);
    const int first_col = job.first_col + before;
    const int cols = min(p.cols, p.weights.rows - job.first_col) - before;
    if (p.gated()) {
        write_halves<true, Format::F16_PAIRS>(sums, p, job, results, first_col, cols);
    } else if (p.output.format == Format::F16_PAIRS) {
        write_halves<false, Format::F16_PAIRS>(sums, p, job, results, first_col, cols);
    } else if (p.output.format == Format::BF16) {
        write_halves<false, Format::BF16>(sums, p, job, results, first_col, cols);
    } else {
        const int count = job.count;
        float2 *to = static_cast<float2 *>(p.output.data) + first_col / 2;
        for_each_result<false, BUNDLE>(sums, p, job, 0, count, [&](int member, int pair, float2 v) {
            if (member < count && 2 * pair < cols)
                to[static_cast<size_t>(job.output_rows[member]) * (p.output.stride / 2) + pair] = v;
        });
    }
}

} // namespace rq::cuda::prefill
