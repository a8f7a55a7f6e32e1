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

/* DSpark's taps lie side by side, so the first one's rows have them all. */
Operand Backend::features(int tap) const
{
    const rq_draft_network &draft = network_.draft;
    const Format format = input_format(path_);
    if (draft.kind == RQ_DRAFTER_DSPARK)
        return Operand{scratch_.draft.features, draft.tap_count * shape_.width, format}.from_col(
            tap * shape_.width);
    const DraftWeights &w = weights_.draft;
    const bool token = tap == RQ_TAP_TOKEN;
    return Operand{token ? scratch_.draft.token_features : scratch_.draft.features, shape_.width,
                   format}
        .for_magnitude((token ? w.token_norm : w.state_norm).magnitude);
}

Operand Backend::memo() const
{
    const float magnitude = network_.draft.kind == RQ_DRAFTER_DSPARK
                                ? weights_.draft.state_norm.magnitude
                                : weights_.layers[network_.layer_count].attention_mixer.magnitude;
    return Operand{scratch_.draft.memo, shape_.width, input_format(path_)}.for_magnitude(magnitude);
}

void Backend::tap(int index)
{
    const DraftWeights &w = weights_.draft;
    const Streams streams = {act(RQ_ACT_STREAMS), state(network_.layer_count), shape_.width};
    queue_.stage("drafter's taps");
    if (network_.draft.kind == RQ_DRAFTER_DSPARK) {
        queue_.launch(mean_kernel, {rows_, THREADS}, features(index),
                      scratch_.draft.exponents + index, streams);
    } else if (index == RQ_TAP_TOKEN) {
        queue_.launch(norm_kernel, {rows_, THREADS}, features(index), streams.batch, nullptr, 0,
                      Norm{w.token_norm.values, shape_.width, shape_.norm_eps});
    } else {
        const Grid grid = {dim3(rows_, RQ_STREAMS), THREADS};
        queue_.launch(state_kernel, grid, features(index), streams,
                      Norm{w.state_norm.values, shape_.width, shape_.norm_eps});
        queue_.launch(keep_kernel, grid, streams);
    }
}

void Backend::join()
{
    const char *const stage = "drafter's input";
    const DraftWeights &w = weights_.draft;
    const Operand output = act(RQ_ACT_OUTPUT);
    routed_parts_ = 0;
    if (network_.draft.kind == RQ_DRAFTER_DSPARK) {
        const int taps = network_.draft.tap_count, *exponents = scratch_.draft.exponents;
        queue_.stage(stage);
        queue_.launch(align_kernel, {dim3(rows_, taps), THREADS}, features(0), exponents,
                      shape_.width);
        multiply(stage, {dense(w.state, features(0), output)}, rows_, path_);
        queue_.launch(norm_kernel, {rows_, THREADS}, memo(), output, exponents, taps,
                      Norm{w.state_norm.values, shape_.width, shape_.norm_eps});
        return;
    }
    const Operand streams = {act(RQ_ACT_STREAMS).data, shape_.width, Format::F32};
    multiply(stage, {dense(w.token, features(RQ_TAP_TOKEN), output)}, rows_, path_);
    multiply(stage, {dense(w.state, features(RQ_TAP_STATE), streams)}, RQ_STREAMS * rows_, path_);
    queue_.launch(add_kernel, {dim3(rows_, RQ_STREAMS), THREADS}, streams, output);
}

void Backend::remember(int stage)
{
    const Product p = dense(weights_.layers[stage].kv, memo(), act(RQ_ACT_RAW_KV));
    multiply("drafter's windows", {p}, rows_, path_);
    commit(queue_, store_args(stage), rows_);
}

} // namespace rq::cuda
