/* Choosing a row's experts, which one warp does. Lane i has experts i, i + 32 and so on. */
#pragma once

#include "backend/cuda/primitives/memory.cuh"
#include "backend/cuda/primitives/posting.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda::picking
{

/* sqrt(log(1 + e^logit)), to a few units in the last place and with no branch. For y up to 1,
 * log(1 + y) is twice the sum of z^n / n over the odd n, where z = y / (2 + y). */
RQ_DEVICE float affinity(float logit)
{
    constexpr int LAST_POWER = 13;
    const float y = expf(-fabsf(logit)), z = __fdividef(y, 2 + y);
    float series = 0, root;
#pragma unroll
    for (int n = LAST_POWER; n > 0; n -= 2)
        series = fmaf(series, z * z, 2.0F / n);
    asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(fmaf(series, z, fmaxf(logit, 0))));
    return root;
}

/* Lane i gets the expert with the i-th largest key, the lower one on a tie. No real key is 0. */
template <int COUNT>
RQ_DEVICE int best_experts(uint32_t *keys, int used, int lane)
{
    int pick = 0;
#pragma unroll 1
    for (int rank = 0; rank < used; rank++) {
        uint32_t largest = 0, where = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            largest = max(largest, keys[i]);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            where |= (keys[i] == largest) << i;
        const uint32_t own = (__ffs(where) - 1) * WARP + lane;
        const bool leads = largest == __reduce_max_sync(ALL_LANES, largest);
        const int expert = __reduce_min_sync(ALL_LANES, leads ? own : RQ_MAX_EXPERTS);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            keys[i] = i * WARP + lane == expert ? 0 : keys[i];
        pick = lane == rank ? expert : pick;
    }
    return pick;
}

struct Pick {
    int number, expert;
    float weight;
    size_t origin;
};

/* The lane's logits of one row, which may come by post. `wait` comes before they are asked for. */
template <int COUNT, class Wait>
RQ_DEVICE void read_logits(uint32_t (&logits)[COUNT], const RouteArgs &a, int row, int lane,
                           Wait wait)
{
    const float *first = a.logits.row<float>(row) + lane;
    wait();
    until_delivered([&] {
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (i * WARP < a.experts - lane)
                look(logits[i], first + i * WARP);
#pragma unroll
        for (const uint32_t word : logits)
            largest = max(largest, word);
        return largest == BLANK && a.by_post;
    });
}

/* Lane i gets pick i of the row. */
template <int COUNT, class Wait, class Finish>
RQ_DEVICE void pick_among(const RouteArgs &a, int row, int lane, Wait wait, Finish finish)
{
    const bool picks = lane < a.used;
    int expert = a.token_routes && picks ? a.token_routes[a.rows[row].token * a.used + lane] : 0;
    const int biased = a.bias ? a.experts - lane : 0;
    float biases[COUNT], scores[COUNT], nan_if_any = 0;
    uint32_t keys[COUNT] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        biases[i] = i * WARP < biased ? load_early(a.bias + lane + i * WARP) : 0;
        /* The addresses are then in L1 when some are needed. */
#pragma unroll
    for (int i = 0; i < COUNT * sizeof *a.origins; i += SECTOR)
        touch(a.origins + min((i * WARP + lane * SECTOR) / int{sizeof *a.origins}, a.experts - 1));
    read_logits(keys, a, row, lane, wait);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        scores[i] = affinity(__uint_as_float(keys[i]));
        keys[i] = i * WARP < a.experts - lane ? order_key(scores[i] + biases[i]) : 0;
        nan_if_any = fmaf(scores[i] + biases[i], 0, nan_if_any);
    }
    if (a.bias)
        expert = best_experts<COUNT>(keys, a.used, lane);
    const int number = row * a.used + lane;
    const size_t origin = a.origins[expert];

    float score = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float theirs = __shfl_sync(ALL_LANES, scores[i], expert);
        score = picks && expert / WARP == i ? theirs : score;
    }
    const float total = lanes_sum<RQ_MAX_EXPERTS_USED>(score);
    if (picks)
        finish(Pick{number, expert, a.scale * score / (total + RQ_LEAST_SCORE_SUM), origin});
    if (a.faults && a.bias)
        a.faults->expect_finite(nan_if_any);
}

/* The warp calls wait() before it needs the logits, and then the lanes that have a pick call
 * finish(the pick). There are at most MOST experts. */
template <int MOST, class... Calls>
RQ_DEVICE void pick_row(const RouteArgs &a, int row, int lane, Calls... calls)
{
    constexpr int FEWEST = 256, STEP = 128;
    if constexpr (MOST > FEWEST)
        if (a.experts <= MOST - STEP)
            return pick_row<MOST - STEP>(a, row, lane, calls...);
    pick_among<MOST / WARP>(a, row, lane, calls...);
}

/* Leaves a pick where other kernels, and the host, find it. */
RQ_DEVICE void publish(const RouteArgs &a, const Pick &pick, int all_rows)
{
    a.routing.picks[pick.number] = pick.expert;
    a.routing.weights[pick.number] = pick.weight;
    if (a.counts)
        atomicAdd(a.counts + pick.expert, a.count_weight);
    if (a.bundle_size == 1) { /* nothing to group */
        a.routing.order[pick.number] = pick.number;
        a.routing.bundles[pick.number] = {pick.origin, pick.number, 1};
        if (pick.number == 0)
            *a.routing.bundle_count = all_rows * a.used;
    }
}

} // namespace rq::cuda::picking
