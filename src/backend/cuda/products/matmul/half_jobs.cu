/* The kernel for Hopper when a stage's dense products have too few rows to fill the card. Their
 * time then goes into bringing weights to the few SMs that have jobs. So here a block does one
 * team's half of one job, with a tile for each of its eight warps, and all of those products share
 * a launch. */
#include <algorithm>

#include "backend/cuda/products/matmul/pipeline.cuh"

namespace rq::cuda::prefill
{
namespace
{

template <class C>
using HalfPipeline = Pipeline<C, MATMUL_BUNDLE, 1>;

/* The codecs that dense weights mostly have. */
#pragma nv_exec_check_disable
template <class Visit>
__host__ __device__ __forceinline__ void with_wide_codec(Codec codec, Visit visit)
{
    if (codec == Codec::HALVES)
        visit(HalvesCodec{});
    else if (codec == Codec::Q8)
        visit(Q8Codec{});
    else if (codec == Codec::FP8)
        visit(Fp8Codec{});
}

/* Every job here gives 128 columns, which without a gate are the first team's. */
__host__ __device__ int blocks_per_job(const Plan &p)
{
    return p.gated() ? TEAMS : 1;
}

struct Launch {
    Plan plans[MAX_PRODUCTS];
    int ends[MAX_PRODUCTS]; /* of each one's blocks */
};

/* The second team hands its sums to the first, which writes both. */
template <class Pipe>
RQ_DEVICE void multiply_half(Pipe &pipe, const Plan &p, int half)
{
    constexpr int SUMS = Pipe::BUNDLE / 2;
    static_assert(sizeof pipe.slabs >= SUMS * TEAM * sizeof(float));
    PipeFeed<Pipe> feed(pipe);
    const auto &job = pipe.jobs[0];
    pipe.described.await({});
    const int count = __shfl_sync(ALL_LANES, job.count, 0); /* see uniform_warp_id */
    Sums<Pipe::BUNDLE, 1> own;
    multiply<typename Pipe::Codec, Pipe::BUNDLE>(own, count, p.panels(), feed, 0);

    float *handed = reinterpret_cast<float *>(pipe.slabs) + threadIdx.x % TEAM; /* [SUMS][TEAM] */
    sync_first<THREADS>(); /* no product still reads the slabs */
    if (team_id() == 1)
#pragma unroll
        for (int i = 0; i < SUMS; i++)
            handed[i * TEAM] = own[0][i];
    sync_first<THREADS>(); /* the sums are there */
    if (team_id() == 1)
        return;
    Sums<Pipe::BUNDLE> sums;
#pragma unroll
    for (int i = 0; i < SUMS; i++)
        sums[0][i] = own[0][i], sums[1][i] = handed[i * TEAM];
    write(sums, p, job, pipe.results[0], half);
}

__global__ void __launch_bounds__(THREADS + TEAM, 1)
    half_jobs_kernel(Turn turn, const __grid_constant__ Launch launch)
{
    if constexpr (ASYNC_PRODUCTS) {
        int which = 0;
        while (blockIdx.x >= launch.ends[which])
            which++;
        const Plan &p = launch.plans[which];
        const int block = blockIdx.x - (which ? launch.ends[which - 1] : 0);
        const int number = block / blocks_per_job(p), team = block % blocks_per_job(p);
        with_wide_codec(p.weights.codec, [&](auto codec) {
            auto &pipe = HalfPipeline<decltype(codec)>::open(p.books);
            turn.await();
            turn.admit_next();
            if (team_id() == TEAMS)
                fetch_jobs(pipe, p, number, team);
            else
                multiply_half(pipe, p, team);
        });
    }
}

} // namespace

bool has_half_jobs(const Product &product)
{
    bool wide = false;
    with_wide_codec(product.weights.codec, [&](auto) { wide = true; });
    return wide && !product.routed();
}

int half_jobs(const Plan &plan)
{
    return plan.max_jobs() * blocks_per_job(plan);
}

void launch_half_a_job_each(Queue &queue, const std::vector<Plan> &plans)
{
    Launch launch{};
    int blocks = 0;
    size_t bytes = 0;
    for (size_t i = 0; i < plans.size(); i++) {
        launch.plans[i] = plans[i];
        launch.ends[i] = blocks += half_jobs(plans[i]);
        with_wide_codec(plans[i].weights.codec, [&](auto codec) {
            bytes = std::max(bytes, HalfPipeline<decltype(codec)>::block_bytes());
        });
    }
    queue.launch(half_jobs_kernel, {blocks, THREADS + TEAM, bytes}, launch);
}

} // namespace rq::cuda::prefill
