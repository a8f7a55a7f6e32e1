/* A drafter's way in: from the model's streams to the window rows of its stages. */
#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 1024;

/* The streams of a batch, and the ring in which MTP keeps those of earlier tokens. */
struct Streams {
    Operand batch; /* [rows][4 width] */
    LayerState state;
    int width;

    RQ_DEVICE const float2 *of_row(size_t row, int stream) const
    {
        return batch.row<float2>(row) + stream * width / 2;
    }

    RQ_DEVICE float2 *in_ring(const RowInfo &info, int position, int stream) const
    {
        return reinterpret_cast<float2 *>(state.tail(info) + state.at.states) +
               (position % RQ_STATE_SLOTS * RQ_STREAMS + stream) * width / 2;
    }
};

struct Norm {
    const float *weights;
    int width;
    float eps;

    /* The whole block writes the norm of the pairs that `read` gives as that row of `to`. */
    template <class Read>
    RQ_DEVICE void apply(Operand to, size_t row, Read read) const
    {
        float squares = 0;
        for (int pair = threadIdx.x; pair < width / 2; pair += THREADS) {
            const float2 v = read(pair);
            squares += v.x * v.x + v.y * v.y;
        }
        const float factor = rsqrtf(block_sum(squares) / width + eps);
        for (int pair = threadIdx.x; pair < width / 2; pair += THREADS) {
            const float2 v = read(pair), w = reinterpret_cast<const float2 *>(weights)[pair];
            to.store(row, pair, {v.x * factor * w.x, v.y * factor * w.y});
        }
    }
};

/* In all these kernels a block takes row x of the batch and, where it has one, stream y. */

/* DSpark's features are means of the streams, which no norm has bounded: in one model they differ a
 * hundred thousand times between tokens. So each tap of each row is stored on a scale of its own,
 * whose exponent goes to exponents[row][tap]. */
__global__ void __launch_bounds__(THREADS)
    mean_kernel(Turn turn, Operand to, int *exponents, const __grid_constant__ Streams streams)
{
    turn.admit_next();
    turn.await();
    const auto mean = [&](int pair) {
        float2 sum = {0, 0};
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++) {
            const float2 v = streams.of_row(blockIdx.x, i)[pair];
            sum = {sum.x + v.x, sum.y + v.y};
        }
        return scaled(sum, 1.0F / RQ_STREAMS);
    };
    float sizes = 0;
    for (int pair = threadIdx.x; pair < streams.width / 2; pair += THREADS)
        sizes += fabsf(mean(pair).x) + fabsf(mean(pair).y);
    /* No value is over `width` times the mean size, which F16 then holds. */
    constexpr int MOST_EXPONENT = 60;
    const int exponent =
        max(min(ilogbf(block_sum(sizes) / streams.width), MOST_EXPONENT), -MOST_EXPONENT);
    for (int pair = threadIdx.x; pair < streams.width / 2; pair += THREADS)
        to.store(blockIdx.x, pair, scaled(mean(pair), power_of_two(-exponent)));
    if (threadIdx.x == 0)
        exponents[blockIdx.x * RQ_MAX_TAPS] = exponent;
}

/* The scale of a row's largest tap. */
RQ_DEVICE int common_exponent(const int *exponents, int taps)
{
    int largest = exponents[blockIdx.x * RQ_MAX_TAPS];
    for (int tap = 1; tap < taps; tap++)
        largest = max(largest, exponents[blockIdx.x * RQ_MAX_TAPS + tap]);
    return largest;
}

/* Brings tap y to that scale, so that one product can read all of them. */
__global__ void __launch_bounds__(THREADS)
    align_kernel(Turn turn, Operand features, const int *exponents, int width)
{
    turn.admit_next();
    turn.await();
    const Operand tap = features.from_col(blockIdx.y * width);
    const float factor = power_of_two(exponents[blockIdx.x * RQ_MAX_TAPS + blockIdx.y] -
                                      common_exponent(exponents, gridDim.y));
    for (int pair = threadIdx.x; pair < width / 2; pair += THREADS)
        tap.store(blockIdx.x, pair, scaled(tap.load(blockIdx.x, pair), factor));
}

/* Of the start of each row. If that is a product of `taps` features, it gets their scale back. */
__global__ void __launch_bounds__(THREADS)
    norm_kernel(Turn turn, Operand to, Operand from, const int *exponents, int taps, Norm norm)
{
    turn.admit_next();
    turn.await();
    const float factor = taps ? power_of_two(common_exponent(exponents, taps)) : 1;
    norm.apply(to, blockIdx.x,
               [&](int pair) { return scaled(from.load(blockIdx.x, pair), factor); });
}

/* Position 0 has no state before it. It takes its own, for a row that nothing attends to. */
__global__ void __launch_bounds__(THREADS)
    state_kernel(Turn turn, Operand to, const __grid_constant__ Streams streams, Norm norm)
{
    turn.admit_next();
    turn.await();
    const RowInfo info = streams.state.rows[blockIdx.x];
    const float2 *before = info.before || !info.position
                               ? streams.of_row(blockIdx.x - min(info.before, 1), blockIdx.y)
                               : streams.in_ring(info, info.position - 1, blockIdx.y);
    norm.apply(to, blockIdx.x * RQ_STREAMS + blockIdx.y, [&](int pair) { return before[pair]; });
}

__global__ void __launch_bounds__(THREADS)
    keep_kernel(Turn turn, const __grid_constant__ Streams streams)
{
    turn.admit_next();
    turn.await();
    const RowInfo info = streams.state.rows[blockIdx.x];
    if (info.after >= RQ_STATE_SLOTS) /* a later row would replace it */
        return;
    for (int pair = threadIdx.x; pair < streams.width / 2; pair += THREADS)
        streams.in_ring(info, info.position, blockIdx.y)[pair] =
            streams.of_row(blockIdx.x, blockIdx.y)[pair];
}

/* `streams` has a row for each stream. */
__global__ void __launch_bounds__(THREADS) add_kernel(Turn turn, Operand streams, Operand addend)
{
    turn.admit_next();
    turn.await();
    float2 *to = streams.row<float2>(blockIdx.x * RQ_STREAMS + blockIdx.y);
    for (int pair = threadIdx.x; pair < streams.stride / 2; pair += THREADS) {
        const float2 v = addend.load(blockIdx.x, pair);
        to[pair] = {to[pair].x + v.x, to[pair].y + v.y};
    }
}

} // namespace

/* The means lie side by side, so their rows have them all. */
Operand Backend::features(rq_tap_source source) const
{
    const Operand stored = {
        source == RQ_TAP_FIRST ? scratch_.draft.token_features : scratch_.draft.features,
        (source == RQ_TAP_MEAN ? network_.draft.tap_count : 1) * shape_.width, input_format(path_)};
    return source == RQ_TAP_MEAN ? stored : stored.for_magnitude(feature_magnitudes_[source]);
}

void Backend::launch(const rq_tap_args &args)
{
    const LayerWeights &w = weights(*args.plan);
    const Streams streams = {act(RQ_ACT_STREAMS), state(*args.plan), shape_.width};
    const Norm norm = {w.values(args.norm), shape_.width, shape_.norm_eps};
    feature_magnitudes_[args.source] = w[args.norm].magnitude;
    const Operand to = features(args.source);
    queue_.stage("drafter's taps");
    if (args.source == RQ_TAP_MEAN) {
        queue_.launch(mean_kernel, {rows_, THREADS}, to.from_col(args.slot * shape_.width),
                      scratch_.draft.exponents + args.slot, streams);
    } else if (args.source == RQ_TAP_FIRST) {
        queue_.launch(norm_kernel, {rows_, THREADS}, to, streams.batch, nullptr, 0, norm);
    } else {
        const Grid grid = {dim3(rows_, RQ_STREAMS), THREADS};
        queue_.launch(state_kernel, grid, to, streams, norm);
        queue_.launch(keep_kernel, grid, streams);
    }
}

void Backend::launch(const rq_join_args &args)
{
    const char *const stage = "drafter's input";
    const LayerWeights &w = weights(*args.plan);
    const Operand sum = act(RQ_ACT_OUTPUT);
    if (!args.token) {
        const int taps = network_.draft.tap_count, *exponents = scratch_.draft.exponents;
        const Operand means = features(RQ_TAP_MEAN);
        queue_.stage(stage);
        queue_.launch(align_kernel, {dim3(rows_, taps), THREADS}, means, exponents, shape_.width);
        multiply(stage, {dense(w[args.state], means, sum)}, rows_, path_);
        queue_.launch(norm_kernel, {rows_, THREADS},
                      output(RQ_ACT_MEMO, *args.plan, w[args.norm].magnitude), sum, exponents, taps,
                      Norm{w.values(args.norm), shape_.width, shape_.norm_eps});
        return;
    }
    const Operand streams = {act(RQ_ACT_STREAMS).data, shape_.width, Format::F32};
    multiply(stage, {dense(w[args.token], features(RQ_TAP_FIRST), sum)}, rows_, path_);
    multiply(stage, {dense(w[args.state], features(RQ_TAP_PREVIOUS), streams)}, RQ_STREAMS * rows_,
             path_);
    queue_.launch(add_kernel, {dim3(rows_, RQ_STREAMS), THREADS}, streams, sum);
}

} // namespace rq::cuda
