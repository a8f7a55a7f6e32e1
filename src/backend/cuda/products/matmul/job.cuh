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
 * The kernels share multiply.cuh and write.cuh. In in_turn.cu a block's warps take turns at
 * fetching and multiplying. In many_jobs.cu and half_jobs.cu, for Hopper, another team does the
 * fetching. */
#pragma once

#include "backend/cuda/primitives/handover.cuh"
#include "backend/cuda/products/products.cuh"
#include "backend/cuda/weights/codec/as_fp8.cuh"
#include "backend/cuda/weights/codec/codecs.cuh"

namespace rq::cuda::prefill
{

constexpr int TEAMS = 2; /* that multiply */
constexpr int WARPS = TEAMS * TEAM_WARPS;
constexpr int THREADS = WARPS * WARP;
constexpr int WARP_TILES = 2;
constexpr int JOB_TILES = WARPS * WARP_TILES, JOB_ROWS = JOB_TILES * TILE_ROWS;
constexpr int STEP_CHUNKS = STEP_COLS / GROUP_COLS;

template <class C>
constexpr bool IN_FP8 = std::is_same_v<C, Fp4AsFp8Codec> || std::is_same_v<C, Fp8AsFp8Codec>;

/* A step's inputs: two slabs, or one in FP8, each with a line for every member of the bundle. */
template <class C>
constexpr int STEP_SLABS = IN_FP8<C> ? 1 : STEP_COLS / SLAB_VALUES;
template <class C, int BUNDLE>
constexpr int SLABS_BYTES = STEP_SLABS<C> *BUNDLE *SLAB_LINE;

/* Under a byte a weight, as routed experts have. */
template <class C>
constexpr bool NARROW = C::PANEL_BYTES < TILE_ROWS *PANEL_COLS;

/* A product, cut into jobs. Each gives `cols` output columns for a bundle: 256, or 128 if the
 * product is gated or so grouped. */
struct Plan : Product {
    int rows, bundle_size, cols;
    const rq_codebooks *books;
    bool gives_way; /* see MatmulOptions */
    /* If not null the input is in FP8, its stride counts pairs, and each row has a factor. */
    const float *input_factors;

    __host__ __device__ int jobs_per_bundle() const { return RQ_CEIL_DIV(weights.rows, cols); }
    int max_jobs() const { return max_bundles(rows, bundle_size) * jobs_per_bundle(); }
    /* To launch, of a kernel whose blocks can stay, if the card holds that many. */
    int blocks(int room) const { return gives_way ? max_jobs() : RQ_MIN(max_jobs(), room); }

    RQ_DEVICE int panels() const { return weights.cols / PANEL_COLS; }
    RQ_DEVICE int bundles() const
    {
        return routed() ? *routing.bundle_count : RQ_CEIL_DIV(rows, bundle_size);
    }

    /* The number of a block's job after that one, for one thread to ask. Experts' bundles differ in
     * length, so their jobs go to whichever block is ready. Each job makes one claim, and the last
     * clears the count. */
    RQ_DEVICE int job_after(int number, int jobs) const
    {
        return gridDim.x + (routed() ? atomicInc(routing.claims, jobs - 1) : number);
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

void launch_in_turn(Queue &queue, const Plan &plan);
/* For Hopper, and any codec but BLOCKS. */
void launch_many_jobs_each(Queue &queue, const Plan &plan);

/* For Hopper, and products that are `in_fp8`: has the plan read a copy of its input in FP8. */
void round_inputs(Queue &queue, Plan &plan, Fp8Inputs room);

/* For Hopper, and plans whose jobs give 128 columns. A plan takes half_jobs() blocks. */
bool has_half_jobs(const Product &product);
int half_jobs(const Plan &plan);
void launch_half_a_job_each(Queue &queue, const std::vector<Plan> &plans);

/* In shared memory. */
template <int BUNDLE>
struct Job {
    size_t origin; /* of the expert */
    int first_col, count;
    /* For each member of the bundle: */
    uint32_t input_chunks[BUNDLE]; /* where its input starts, in units of 16 bytes */
    int output_rows[BUNDLE];
    alignas(8) float factors[BUNDLE]; /* what gives the number to store, or to put into SwiGLU */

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
        factors[i] = (p.input_factors ? p.input_factors[p.input_row(row)] : 1) *
                     (p.gated() ? 1 : p.factor(row) * power_of_two(-p.output.exponent));
    }

    /* What `write` needs of another. Thread i takes what it described, so no barrier need follow
     * before it describes the next. */
    RQ_DEVICE void copy(const Job &from, int i)
    {
        if (i == 0)
            first_col = from.first_col, count = from.count;
        if (i < BUNDLE)
            output_rows[i] = from.output_rows[i], factors[i] = from.factors[i];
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

    /* The next SLABS, which lie one after another. */
    template <int SLABS>
    RQ_DEVICE void start(uint32_t slabs)
    {
        uint32_t to = slabs + to_;
        work_out(from_, to);
#pragma unroll
        for (int n = 0; n < BUNDLE / APART; n++) {
            const uint4 *from = from_ + starts_[n];
            if (n * APART < lines_)
#pragma unroll
                for (int slab = 0; slab < SLABS; slab++)
                    copy_async(to + (slab * BUNDLE + n * APART) * SLAB_LINE,
                               from + slab * SLAB_CHUNKS);
        }
        from_ += SLABS * SLAB_CHUNKS;
    }

private:
    static constexpr int APART = GATHERERS / SLAB_CHUNKS; /* this thread's lines */

    const uint4 *from_;
    uint32_t to_;
    int lines_;
    uint32_t starts_[BUNDLE / APART];
};

} // namespace rq::cuda::prefill
