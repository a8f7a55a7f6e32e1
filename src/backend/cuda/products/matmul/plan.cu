/* Cutting a stage's products into jobs, and choosing their kernels. */
#include "backend/cuda/products/matmul/job.cuh"

namespace rq::cuda::prefill
{
namespace
{

using Plans = std::vector<Plan>;

/* Gives dense products the shortest bundles with which no SM has more than one block. Failing that
 * they get the longest. */
template <class Blocks>
bool spread(Plans &plans, const Card &card, Blocks blocks_of)
{
    for (int size = SHORT_BUNDLE; size <= MATMUL_BUNDLE; size += BUNDLE_STEP) {
        int blocks = 0;
        for (Plan &p : plans)
            if (!p.routed()) {
                p.bundle_size = size;
                blocks += blocks_of(p);
            }
        if (blocks <= card.processors)
            return true;
    }
    return false;
}

/* Takes out the products that half_jobs.cu can do, if it can do them in a single round. */
Plans take_half_jobs(Plans &plans, const Card &card)
{
    Plans taken, left;
    for (const Plan &p : plans)
        (has_half_jobs(p) && !p.input_factors ? taken : left).push_back(p);
    for (Plan &p : taken)
        p.cols = JOB_ROWS / TEAMS;
    if (!card.hopper || !spread(taken, card, half_jobs))
        return {};
    plans = left;
    return taken;
}

void launch(Queue &queue, const Plan &p)
{
    /* BLOCKS is expanded in a call, which no product in the background may overlap. */
    if (queue.card().hopper && p.weights.codec != Codec::BLOCKS)
        launch_many_jobs_each(queue, p);
    else
        launch_in_turn(queue, p);
}

} // namespace
} // namespace rq::cuda::prefill

namespace rq::cuda
{

void matmul(Queue &queue, const Products &products, int rows, const MatmulOptions &options)
{
    using namespace prefill;
    Plans plans;
    for (const Product &p : products) {
        const bool halved = p.gated() || p.group_rows % JOB_ROWS;
        plans.push_back({p, rows, p.routed() ? matmul_bundle(rows * p.picks_per_row, p.experts) : 0,
                         halved ? JOB_ROWS / 2 : JOB_ROWS, options.books, options.gives_way});
        if (options.fp8.codes && p.weights.suits_fp8)
            round_inputs(queue, plans.back(), options.fp8);
    }
    Plans halves = take_half_jobs(plans, queue.card());
    spread(plans, queue.card(), [](const Plan &p) { return p.max_jobs(); });

    /* With few rows, one product cannot fill the card. */
    queue.side_by_side(plans.size() + !halves.empty(), [&](size_t i) {
        if (i < plans.size())
            launch(queue, plans[i]);
        else
            launch_half_a_job_each(queue, halves);
    });
}

} // namespace rq::cuda
