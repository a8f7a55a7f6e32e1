/* A drafter's way in: from the model's streams to the window rows of its stages. */
#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 1024;

/* No norm has bounded DSpark's features, so they are scaled down to be safe in F16. */
constexpr float FEATURE_SCALE = 0x1p-5F;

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

__global__ void __launch_bounds__(THREADS)
    mean_kernel(Turn turn, Operand to, const __grid_constant__ Streams streams)
{
    turn.admit_next();
    turn.await();
    for (int pair = threadIdx.x; pair < streams.width / 2; pair += THREADS) {
        float2 sum = {0, 0};
#pragma unroll
        for (int i = 0; i < RQ_STREAMS; i++) {
            const float2 v = streams.of_row(blockIdx.x, i)[pair];
            sum = {sum.x + v.x, sum.y + v.y};
        }
        constexpr float FACTOR = FEATURE_SCALE / RQ_STREAMS;
        to.store(blockIdx.x, pair, {sum.x * FACTOR, sum.y * FACTOR});
    }
}

/* Of the start of each row, times `factor`. */
__global__ void __launch_bounds__(THREADS)
    norm_kernel(Turn turn, Operand to, Operand from, float factor, Norm norm)
{
    turn.admit_next();
    turn.await();
    norm.apply(to, blockIdx.x, [&](int pair) {
        const float2 v = from.load(blockIdx.x, pair);
        return float2{v.x * factor, v.y * factor};
    });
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
    return {tap == RQ_TAP_TOKEN ? scratch_.draft.token_features : scratch_.draft.features,
            shape_.width, format};
}

void Backend::tap(int index)
{
    const DraftWeights &w = weights_.draft;
    const Streams streams = {act(RQ_ACT_STREAMS), state(network_.layer_count), shape_.width};
    queue_.stage("drafter's taps");
    if (network_.draft.kind == RQ_DRAFTER_DSPARK) {
        queue_.launch(mean_kernel, {rows_, THREADS}, features(index), streams);
    } else if (index == RQ_TAP_TOKEN) {
        queue_.launch(norm_kernel, {rows_, THREADS}, features(index), streams.batch, 1.0F,
                      Norm{w.token_norm, shape_.width, shape_.norm_eps});
    } else {
        const Grid grid = {dim3(rows_, RQ_STREAMS), THREADS};
        queue_.launch(state_kernel, grid, features(index), streams,
                      Norm{w.state_norm, shape_.width, shape_.norm_eps});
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
        multiply(stage, {dense(w.state, features(0), output)}, rows_, path_);
        queue_.launch(norm_kernel, {rows_, THREADS}, memo(), output, 1 / FEATURE_SCALE,
                      Norm{w.state_norm, shape_.width, shape_.norm_eps});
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
