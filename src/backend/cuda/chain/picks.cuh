/* How a chain's blocks come by the batch's picks. */
#pragma once

#include "backend/cuda/chain/task.cuh"
#include "backend/cuda/experts/pick.cuh"

namespace rq::cuda::chain
{

/* A block's own copy. */
struct Picks {
    size_t origins[MOST_PICKS];
    float weights[MOST_PICKS];
    Signals<1> read; /* a lane arrives for each pick */
};

/* For the warps that multiply. The first blocks had the router, and so are idle while the others
 * have the shared expert. */
RQ_DEVICE void make_picks(const Launch &launch, int row)
{
    const auto finish = [&](const picking::Pick &pick) {
        post(&launch.picks[pick.number].origin, pick.origin);
        post(launch.pick_weights + pick.number, pick.weight);
        Turn{}.await();
        picking::publish(launch.route, pick, launch.rows);
    };
    picking::pick_row<MOST_EXPERTS>(
        launch.route, row, fresh_lane(), [] {}, finish);
    __syncwarp();
}

/* For the feeders, a lane for each pick. */
RQ_DEVICE void read_picks(const Launch &launch, int crew, Picks &picks)
{
    const int number = crew * WARP + lane_id();
    const bool exists = number < launch.rows * launch.route.used;
    uint4 bundle = {};
    uint32_t weight = 0;
    until_delivered([&] {
        if (exists) {
            look(bundle, launch.picks + number);
            look(weight, launch.pick_weights + number);
        }
        return max(max(bundle.x, bundle.y), weight) == BLANK;
    });
    if (exists) {
        picks.origins[number] = static_cast<size_t>(bundle.y) << 32 | bundle.x;
        picks.weights[number] = __uint_as_float(weight);
        picks.read.arrive({});
    }
    __syncwarp();
}

} // namespace rq::cuda::chain
