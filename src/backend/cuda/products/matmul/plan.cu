/* Cutting a product into jobs, and choosing their kernel. */
#include "backend/cuda/products/matmul/job.cuh"

namespace rq::cuda
{

void matmul(Queue &queue, const Product &product, int rows, const rq_codebooks *books)
{
    using namespace prefill;
    const bool halved = product.gated() || product.group_rows % JOB_ROWS;
    Plan p = {product, rows, MATMUL_BUNDLE, halved ? JOB_ROWS / 2 : JOB_ROWS, books};
    if (p.routed())
        p.bundle_size = matmul_bundle(rows * p.picks_per_row, p.experts);
    else /* shorter bundles make more jobs, for SMs that would have none */
        while (p.bundle_size > SHORT_BUNDLE &&
               p.max_bundles(rows, p.bundle_size / 2) * p.jobs_per_bundle() <=
                   queue.card().processors)
            p.bundle_size /= 2;
    /* BLOCKS is expanded in a call, which no product in the background may overlap. */
    if (queue.card().hopper && p.weights.codec != Codec::BLOCKS)
        launch_many_jobs_each(queue, p);
    else
        launch_one_job_each(queue, p);
}

} // namespace rq::cuda
