/* Choosing a row's experts. */
#pragma once

#include "backend/cuda/primitives/handover.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda::picking
{

constexpr int THREADS = RQ_MAX_EXPERTS;

/* The experts' addresses, and then each row's keys and scores. */
constexpr int shared_bytes(int rows)
{
    return RQ_MAX_EXPERTS * (sizeof(size_t) + rows * (sizeof(uint32_t) + sizeof(float)));
}

RQ_DEVICE float affinity(float logit)
{
    constexpr float LINEAR_ABOVE = 20;
    return sqrtf(logit > LINEAR_ABOVE ? logit : log1pf(expf(logit)));
}

/* Lane i gets the expert with the i-th largest key, the lower one on a tie. No real key is 0. */
template <int LANE_EXPERTS>
RQ_DEVICE int best_experts(const uint32_t *keys, int used)
{
    uint32_t mine[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++)
        mine[i] = keys[i * WARP + lane_id()];
    int pick = 0;
    for (int rank = 0; rank < used; rank++) {
        uint32_t largest = 0, where = 0;
#pragma unroll
        for (const uint32_t key : mine)
            largest = max(largest, key);
        largest = __reduce_max_sync(ALL_LANES, largest);
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++)
            where |= (mine[i] == largest) << i;
        const int expert = __reduce_min_sync(ALL_LANES, (__ffs(where) - 1U) * WARP + lane_id());
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++)
            mine[i] = i * WARP + lane_id() == expert ? 0 : mine[i];
        pick = lane_id() == rank ? expert : pick;
    }
    return pick;
}

struct Pick {
    int number, expert;
    float weight;
    size_t origin;
};

/* Starts what pick_rows() reads of the weights on its way into L2. */
RQ_DEVICE void prefetch(const RouteArgs &a)
{
    if (threadIdx.x >= a.experts)
        return;
    prefetch_line(a.origins + threadIdx.x);
    if (a.bias)
        prefetch_line(a.bias + threadIdx.x);
}

/* The block's first THREADS call it. A thread scores one expert for each row, and then lane i of
 * warp w has pick i of row w. All call `wait` before they need the logits. Those warps call
 * announce(the expert's address) as soon as they can, and those lanes finish(the pick). */
template <int MOST_ROWS, class Wait, class Announce, class Finish>
RQ_DEVICE void pick_rows(const RouteArgs &a, int first_row, int rows, uint8_t *memory, Wait wait,
                         Announce announce, Finish finish)
{
    size_t *origins = reinterpret_cast<size_t *>(memory);
    uint32_t *keys = reinterpret_cast<uint32_t *>(origins + RQ_MAX_EXPERTS);
    float *scores = reinterpret_cast<float *>(keys + rows * RQ_MAX_EXPERTS);
    const int warp = uniform_warp_id(), row = first_row + warp;
    const bool scoring = threadIdx.x < a.experts, picking = warp < rows && lane_id() < a.used;
    const float bias = scoring && a.bias ? a.bias[threadIdx.x] : 0;
    int expert =
        a.token_routes && picking ? a.token_routes[a.rows[row].token * a.used + lane_id()] : 0;
    const size_t origin = scoring ? a.origins[threadIdx.x] : 0;
    wait();

    float logits[MOST_ROWS];
#pragma unroll
    for (int i = 0; i < MOST_ROWS; i++)
        logits[i] = scoring && i < rows ? a.logits.row<float>(first_row + i)[threadIdx.x] : 0;
#pragma unroll
    for (int i = 0; i < MOST_ROWS; i++) {
        if (i >= rows)
            break;
        const float score = scoring ? affinity(logits[i]) : 0;
        if (a.faults && a.bias)
            a.faults->expect_finite(score + bias);
        keys[i * RQ_MAX_EXPERTS + threadIdx.x] = scoring ? order_key(score + bias) : 0;
        scores[i * RQ_MAX_EXPERTS + threadIdx.x] = score;
    }
    origins[threadIdx.x] = origin;
    sync_first<THREADS>(); /* the keys, the scores and the addresses are there */
    if (warp >= rows)
        return;
    constexpr int HALF = RQ_MAX_EXPERTS / 2;
    keys += warp * RQ_MAX_EXPERTS;
    if (a.bias)
        expert = a.experts <= HALF ? best_experts<HALF / WARP>(keys, a.used)
                                   : best_experts<2 * HALF / WARP>(keys, a.used);
    announce(origins[expert]);

    const float score = picking ? scores[warp * RQ_MAX_EXPERTS + expert] : 0;
    const float total = lanes_sum<RQ_MAX_EXPERTS_USED>(score);
    if (picking)
        finish(Pick{row * a.used + lane_id(), expert,
                    a.scale * score / (total + RQ_LEAST_SCORE_SUM), origins[expert]});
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
