/* Engram: the way of a table's rows to the device, and the gate that lets what is made of them into
 * the streams. */
#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 512;

/* A thread takes eight values of row x, so that its loads, which cross the bus, are wide. */
__global__ void __launch_bounds__(THREADS) look_up_kernel(Turn turn, Operand to, Operand from)
{
    constexpr int PAIRS = GROUP_COLS / 2;
    turn.admit_next();
    const int chunk = min(blockIdx.y * THREADS + threadIdx.x, from.stride / GROUP_COLS - 1);
    const uint4 bfloats =
        from.format == Format::BF16 ? from.row<uint4>(blockIdx.x)[chunk] : uint4{};
    turn.await();
    if (chunk != blockIdx.y * THREADS + threadIdx.x)
        return;
#pragma unroll
    for (int i = 0; i < PAIRS; i++)
        to.store(blockIdx.x, chunk * PAIRS + i,
                 from.format == Format::BF16 ? from_bfloats(word_of(bfloats, i))
                                             : from.load(blockIdx.x, chunk * PAIRS + i));
}

struct RecallArgs {
    Operand streams;                      /* [rows][4 width] */
    Operand engram;                       /* [rows][5 width]: four keys, then the value */
    const float2 *stream_norm, *key_norm; /* [4][width] */
    int width;
    float norm_eps;
};

/* A block takes stream y of row x. */
__global__ void __launch_bounds__(THREADS)
    recall_kernel(Turn turn, const __grid_constant__ RecallArgs a)
{
    constexpr float LEAST_MATCH = 1e-6F;
    turn.admit_next();
    turn.await();
    const int pairs = a.width / 2, first = blockIdx.y * pairs;
    float2 *streams = a.streams.row<float2>(blockIdx.x);
    float dot = 0, stream_squares = 0, key_squares = 0;
#pragma unroll 5
    for (int pair = first + threadIdx.x; pair < first + pairs; pair += THREADS) {
        const float2 x = streams[pair], key = a.engram.load(blockIdx.x, pair);
        const float2 p = a.stream_norm[pair], q = a.key_norm[pair];
        dot += x.x * p.x * (key.x * q.x) + x.y * p.y * (key.y * q.y);
        stream_squares += x.x * x.x + x.y * x.y;
        key_squares += key.x * key.x + key.y * key.y;
    }
    const auto inverse_rms = [&](float squares) {
        return rsqrtf(block_sum(squares) / a.width + a.norm_eps);
    };
    float match = block_sum(dot) * rsqrtf(a.width);
    match *= inverse_rms(stream_squares);
    match *= inverse_rms(key_squares);
    const float root = sqrtf(max_or_nan(fabsf(match), LEAST_MATCH));
    const float gate = 1 / (1 + expf(match < 0 ? root : -root));
#pragma unroll 5
    for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
        const float2 x = streams[first + pair];
        const float2 value = a.engram.load(blockIdx.x, RQ_STREAMS * pairs + pair);
        streams[first + pair] = {fmaf(gate, value.x, x.x), fmaf(gate, value.y, x.y)};
    }
}

} // namespace

/* A recorded step has had all its rows gathered at its start. Any other batch has them gathered
 * here, while the device works on the layers before. */
void Backend::launch(const rq_look_up_args &args)
{
    const rq_layer_plan &plan = *args.plan;
    if (!ngrams_gathered_)
        ngrams_.gather(plan.layer, batch_);
    const Operand to = output(RQ_ACT_NGRAMS, plan, weights(plan)[RQ_W_ENGRAM_TABLE].magnitude);
    const Operand from = {const_cast<void *>(ngrams_.of(plan.layer)), to.stride,
                          options_.exact ? Format::F32 : Format::BF16};
    queue_.stage("Engram's rows", 1.0 * rows_ * to.stride * to.value_bytes());
    queue_.launch(look_up_kernel,
                  {dim3(rows_, RQ_CEIL_DIV(to.stride, GROUP_COLS * THREADS)), THREADS}, to, from);
    if (!on_record_)
        ngrams_.release(plan.layer);
}

void Backend::launch(const rq_recall_args &args)
{
    const LayerWeights &w = weights(*args.plan);
    const Operand streams = act(RQ_ACT_STREAMS), engram = act(RQ_ACT_ENGRAM, *args.plan);
    queue_.stage("Engram's gate",
                 1.0 * rows_ *
                     (2 * streams.stride * sizeof(float) + engram.stride * engram.value_bytes()));
    queue_.launch(recall_kernel, {dim3(rows_, RQ_STREAMS), THREADS},
                  RecallArgs{streams, engram, w.values<float2>(args.stream_norm),
                             w.values<float2>(args.key_norm), shape_.width, shape_.norm_eps});
}

} // namespace rq::cuda
