/* Products for many rows, at the speed of the tensor cores.
 *
 * A *job* multiplies 256 weight rows by a bundle of up to 128 rows of the batch. The weights are
 * the left operand: each of eight warps expands its own two tiles in registers, so no expanded
 * weight is ever stored. The bundle's rows are gathered into slabs in shared memory, a step of 128
 * columns at a time.
 *
 * With a few picks for each expert, the time goes into expanding the weights. Bundles are then
 * short, which leaves an SM the registers for two blocks.
 *
 * There are two kernels, which share multiply.cuh and write.cuh. In one_job.cu a block does one
 * job, and its warps take turns at fetching and multiplying. In many_jobs.cu, for Hopper, a block
 * stays for job after job, and a third team does the fetching. */
#pragma once

#include "backend/cuda/primitives/handover.cuh"
#include "backend/cuda/products/products.cuh"
#include "backend/cuda/weights/codec/codecs.cuh"

namespace rq::cuda::prefill
{

constexpr int TEAMS = 2; /* that multiply */
constexpr int WARPS = TEAMS * TEAM_WARPS;
constexpr int THREADS = WARPS * WARP;
constexpr int WARP_TILES = 2;
constexpr int JOB_TILES = WARPS * WARP_TILES, JOB_ROWS = JOB_TILES * TILE_ROWS;
constexpr int STEP_CHUNKS = STEP_COLS / GROUP_COLS;

/* A step's inputs: two slabs, each with a line for every member of the bundle. */
template <int BUNDLE>
constexpr int SLABS_BYTES = STEP_COLS / SLAB_VALUES *BUNDLE *SLAB_LINE;

/* Under a byte a weight, as routed experts have. */
template <class C>
constexpr bool NARROW = C::PANEL_BYTES < TILE_ROWS *PANEL_COLS;

/* A product, cut into jobs. Each gives `cols` output columns for a bundle: 256, or 128 if the
 * product is gated or so grouped. */
struct Plan : Product {
    int rows, bundle_size, cols;
    const rq_codebooks *books;

    __host__ __device__ int jobs_per_bundle() const { return RQ_CEIL_DIV(weights.rows, cols); }
    int max_jobs() const { return max_bundles(rows, bundle_size) * jobs_per_bundle(); }

    RQ_DEVICE int panels() const { return weights.cols / PANEL_COLS; }
    RQ_DEVICE int bundles() const
    {
        return routed() ? *routing.bundle_count : RQ_CEIL_DIV(rows, bundle_size);
    }

    /* A warp's tile i is in this matrix, at this place among the job's. A team's results must lie
     * together in the output: they are a whole step, or with a gate, the tiles that F16_PAIRS puts
     * in one half of a step. */
    RQ_DEVICE const Matrix &matrix(int i) const { return i && gated() ? up : weights; }
    RQ_DEVICE int tile(int warp, int i) const
    {
        const int team = warp / TEAM_WARPS, member = warp % TEAM_WARPS;
        return gated() ? TEAMS * member + team : (WARP_TILES * team + i) * TEAM_WARPS + member;
    }
};

void launch_one_job_each(Queue &queue, const Plan &plan);
/* For Hopper, and any codec but BLOCKS. */
void launch_many_jobs_each(Queue &queue, const Plan &plan);

/* In shared memory. */
template <int BUNDLE>
struct Job {
    size_t origin; /* of the expert */
    int first_col, count;
    /* For each member of the bundle: */
    uint32_t input_chunks[BUNDLE]; /* where its input starts, in units of 16 bytes */
    int output_rows[BUNDLE];
    alignas(8) float factors[BUNDLE]; /* what gives the number to store: after SwiGLU, if any */

    /* Thread i of at least BUNDLE calls it. */
    RQ_DEVICE void describe(const Plan &p, int number, int bundles, int i)
    {
        /* Neighbouring jobs cover this many jobs' weights, so that those stay in L2 while the
         * bundles go by. */
        constexpr int BAND = 16;
        const int band = number / (BAND * bundles) * BAND, within = number - band * bundles;
        const int width = min(BAND, p.jobs_per_bundle() - band);
        const int col = (band + within % width) * p.cols;
        const Bundle bundle = p.bundle(within / width, p.rows, p.bundle_size);
        if (i == 0)
            origin = bundle.origin, first_col = col, count = bundle.count;
        if (i >= bundle.count)
            return;
        const int row = p.output_row(bundle, i);
        input_chunks[i] =
            p.input_row(row) * (p.input.stride / GROUP_COLS) + p.input_col(col) / GROUP_COLS;
        output_rows[i] = row;
        factors[i] = (p.gated() ? 1 : p.factor(row)) * power_of_two(-p.output.exponent);
    }
};

/* Thread i of GATHERERS, which copy a job's inputs into slabs, from `step` on. The lines past the
 * last member keep what they held, and give sums that nobody reads. */
template <int BUNDLE, int GATHERERS>
class Gatherer
{
public:
    RQ_DEVICE Gatherer(const Plan &p, const Job<BUNDLE> &job, int step, int i)
        : from_(static_cast<const uint4 *>(p.input.data) + (step * STEP_CHUNKS + i % SLAB_CHUNKS)),
          to_(slab_offset(i / SLAB_CHUNKS, i % SLAB_CHUNKS)),
          lines_(step < p.weights.steps() ? job.count - i / SLAB_CHUNKS : 0)
    {
#pragma unroll
        for (int n = 0; n < BUNDLE / APART; n++)
            starts_[n] = job.input_chunks[i / SLAB_CHUNKS + n * APART];
    }

    RQ_DEVICE void start_step(uint32_t slabs)
    {
        uint32_t to = slabs + to_;
        /* Or the compiler would work these two out anew for each copy. */
        asm volatile("" : "+l"(from_), "+r"(to));
#pragma unroll
        for (int n = 0; n < BUNDLE / APART; n++) {
            const uint4 *from = from_ + starts_[n];
            if (n * APART < lines_) {
                copy_async(to + n * APART * SLAB_LINE, from);
                copy_async(to + (BUNDLE + n * APART) * SLAB_LINE, from + SLAB_CHUNKS);
            }
        }
        from_ += STEP_CHUNKS;
    }

private:
    static constexpr int APART = GATHERERS / SLAB_CHUNKS; /* this thread's lines */

    const uint4 *from_;
    uint32_t to_;
    int lines_;
    uint32_t starts_[BUNDLE / APART];
};

} // namespace rq::cuda::prefill
