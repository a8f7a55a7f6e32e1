#include "backend/cuda/rank_sums.cuh"

#include <utility>

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 256;
/* Up to here, one exchange of more bytes is quicker than two. */
constexpr int GATHERED_ROWS = 8;

/* Block x has a row, and a thread has a pair of its columns. */
__global__ void __launch_bounds__(THREADS)
    fold_kernel(Turn turn, Operand to, const __grid_constant__ RankOutput output)
{
    turn.admit_next();
    turn.await();
    const int row = blockIdx.x, pair = blockIdx.y * THREADS + threadIdx.x;
    if (2 * pair >= to.stride)
        return;
    float2 sum = output.dense.load(row, pair), parts[RQ_MAX_EXPERTS_USED] = {};
#pragma unroll
    for (int i = 0; i < RQ_MAX_EXPERTS_USED; i++)
        if (i < output.routed_parts)
            parts[i] = output.routed.load(row * output.routed_parts + i, pair);
#pragma unroll
    for (const float2 part : parts)
        sum = {sum.x + part.x, sum.y + part.y};
    to.store(row, pair, sum);
}

/* `parts` is [count][values]. */
__global__ void __launch_bounds__(THREADS)
    add_kernel(Turn turn, float *to, const float *parts, int values, int count)
{
    turn.admit_next();
    turn.await();
    const int at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= values)
        return;
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < count; i++)
        sum += parts[i * values + at];
    to[at] = sum;
}

/* The values that one rank adds up, in whole lines of 16 bytes. */
int stretch_of(int values, int ranks)
{
    return RQ_ROUND_UP(RQ_CEIL_DIV(values, ranks), 4);
}

/* Between two ranks, both ways send the same bytes. */
int most_gathered_rows(int ranks)
{
    return ranks == 2 ? int{RQ_DECODE_ROWS} : GATHERED_ROWS;
}

} // namespace

RankSums::RankSums(Queue &queue, rq_peers &peers, int width)
    : queue_(queue), peers_(peers), width_(width)
{
    const int stretches = peers.count * stretch_of(RQ_DECODE_ROWS * width, peers.count);
    const auto plan = [&](Arena arena) {
        sent_ = arena.take<float>(stretches);
        received_ = arena.take<float>(
            std::max(stretches, peers.count * most_gathered_rows(peers.count) * width));
        return arena.size();
    };
    queue.check(allocate(memory_, plan(Arena())));
    queue.check(cudaMemsetAsync(memory_.get(), 0, plan(Arena(memory_.get())), queue.stream()));

    int urgent = 0; /* so that an exchange takes the first processors that a product leaves */
    queue.check(cudaDeviceGetStreamPriorityRange(nullptr, &urgent));
    queue.check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, urgent));
    for (cudaEvent_t &event : reduced_)
        queue.check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
}

RankSums::~RankSums()
{
    for (const cudaEvent_t event : reduced_)
        if (event)
            cudaEventDestroy(event);
    if (stream_)
        cudaStreamDestroy(stream_);
}

/* NCCL may connect a collective when it first runs, which must not be in a recorded step. The
 * ranks' very first sum, which times their link, is not in one. */
void RankSums::connect()
{
    if (std::exchange(connected_, true))
        return;
    const int ranks = peers_.count, rows = most_gathered_rows(ranks);
    peers_.all_gather(&peers_, received_, sent_, static_cast<size_t>(rows) * width_,
                      queue_.stream());
    if (rows < RQ_DECODE_ROWS)
        peers_.all_to_all(&peers_, received_, sent_, stretch_of(RQ_DECODE_ROWS * width_, ranks),
                          queue_.stream());
}

void RankSums::fold(Operand to, const RankOutput &output, int rows)
{
    if (output.routed_parts || to.data != output.dense.data)
        queue_.launch(fold_kernel, {dim3(rows, RQ_CEIL_DIV(width_ / 2, THREADS)), THREADS}, to,
                      output);
    else
        queue_.note_start();
}

void RankSums::add(float *to, const float *parts, int values, int count)
{
    queue_.launch(add_kernel, {RQ_CEIL_DIV(values, THREADS), THREADS}, to, parts, values, count);
}

void RankSums::add_in_order(const RankOutput &output, int rows)
{
    const int ranks = peers_.count, values = rows * width_;
    float *total = output.dense.row<float>(0);
    connect();
    if (rows <= most_gathered_rows(ranks)) {
        fold(output.dense, output, rows);
        peers_.all_gather(&peers_, received_, total, values, queue_.stream());
        return add(total, received_, values, ranks);
    }
    /* Each rank adds up one stretch, and hands that round. */
    const int stretch = stretch_of(values, ranks);
    float *own = sent_ + static_cast<size_t>(peers_.rank) * stretch;
    fold({sent_, width_, Format::F32}, output, rows);
    peers_.all_to_all(&peers_, received_, sent_, stretch, queue_.stream());
    add(own, received_, stretch, ranks);
    peers_.all_gather(&peers_, sent_, own, stretch, queue_.stream());
    add(total, sent_, values, 1);
}

void RankSums::start_reducing(int chunk, const RankOutput &output, int rows)
{
    fold(output.dense, output, rows);
    queue_.check(cudaEventRecord(reduced_[chunk], queue_.stream()));
    queue_.check(cudaStreamWaitEvent(stream_, reduced_[chunk]));
    peers_.all_reduce(&peers_, output.dense.data,
                      output.dense.format == Format::F32 ? RQ_F32 : RQ_BF16,
                      static_cast<size_t>(rows) * width_, stream_);
    queue_.check(cudaEventRecord(reduced_[chunk], stream_));
}

void RankSums::await(int chunk)
{
    queue_.note_start();
    queue_.check(cudaStreamWaitEvent(queue_.stream(), reduced_[chunk]));
}

} // namespace rq::cuda
