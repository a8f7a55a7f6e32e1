#include "backend/cuda/experts/relay.cuh"

#include <utility>

extern "C" {
#include "base/clock.h"
}

namespace rq::cuda
{
namespace
{

constexpr int THREADS = RQ_DECODE_ROWS * RQ_MAX_EXPERTS_USED;
constexpr int IN_FLIGHT = 4; /* of a thread's loads, which cross the bus */

constexpr int PROMPT_BLOCK_ROWS = 8;

/* Until the mark has come down to `wanted`, or the step is abandoned. */
RQ_DEVICE void await_mark(const Exchange &x, Mark wanted)
{
    for (Deadline deadline;;) {
        uint32_t mark;
        asm volatile("ld.acquire.sys.u32 %0, [%1];"
                     : "=r"(mark)
                     : "l"(&x.mailbox->mark)
                     : "memory");
        if (mark <= wanted || *static_cast<volatile bool *>(x.abandoned))
            return;
        if (x.abandons && deadline.has_passed(Deadline::SECOND / 4))
            *x.abandoned = x.mailbox->abandoned = true;
    }
}

/* The whole block brings the host's list to the device. It cannot be longer than the picks. */
RQ_DEVICE void take_fetches(const Exchange &x, int picks)
{
    static_assert(THREADS <= RQ_MAX_EXPERTS);
    if (threadIdx.x == 0)
        await_mark(x, SPLIT);
    __syncthreads(); /* the list is written, unless the step is abandoned */
    const FetchList &list = x.mailbox->fetches;
    if (threadIdx.x < picks)
        reinterpret_cast<uint4 *>(x.fetches->items)[threadIdx.x] =
            __ldcv(reinterpret_cast<const uint4 *>(list.items) + threadIdx.x);
    if (threadIdx.x == THREADS - 1 && !*static_cast<volatile bool *>(x.abandoned))
        x.fetches->count = __ldcv(&list.count);
}

/* A thread for each pick of the block's rows. One block has all those of a recorded step. */
__global__ void __launch_bounds__(THREADS)
    ask_kernel(Turn turn, const __grid_constant__ Exchange x, const __grid_constant__ Picks p,
               Operand input, int block_rows)
{
    __shared__ bool wanted[RQ_DECODE_ROWS];
    turn.admit_next();
    if (threadIdx.x < RQ_DECODE_ROWS)
        wanted[threadIdx.x] = false;
    __syncthreads(); /* they are clear */
    turn.await();

    const int first_row = blockIdx.x * block_rows, rows = min(block_rows, p.rows - first_row);
    const int pick = first_row * p.used + threadIdx.x;
    const bool abandoned = __ldcg(reinterpret_cast<const char *>(x.abandoned));
    const bool real = threadIdx.x < rows * p.used, on_host = real && p.on_host(pick) && !abandoned;
    if (on_host)
        wanted[threadIdx.x / p.used] = true;
    if (threadIdx.x == 0 && p.spins)
        x.fetches->count = 0;
    if (!__syncthreads_or(on_host) && p.spins) /* the wanted rows are marked */
        return;
    if (real)
        x.mailbox->picks[pick] = on_host ? p.routing.picks[pick] : -1;
    for (int row = first_row; row < first_row + rows; row++)
        if (wanted[row - first_row])
#pragma unroll 4
            for (int pair = threadIdx.x; pair < x.width / 2; pair += THREADS)
                reinterpret_cast<float2 *>(x.inputs)[row * x.width / 2 + pair] =
                    input.load(row, pair);
    if (!p.spins)
        return;
    __syncthreads(); /* the question is written, and the fence sends it ahead of its mark */
    if (threadIdx.x == 0) {
        x.mailbox->question = p;
        __threadfence_system();
        *static_cast<volatile uint32_t *>(&x.mailbox->mark) = ASKED;
    }
    if (p.fetches)
        take_fetches(x, p.rows * p.used);
}

/* A block for each pick. */
__global__ void __launch_bounds__(THREADS)
    collect_kernel(Turn turn, const __grid_constant__ Exchange x, const __grid_constant__ Picks p,
                   Operand outputs)
{
    turn.admit_next();
    const int pick = blockIdx.x;
    /* The picks and their split are older than the last products. One thread reads for all, since
     * the split of an abandoned step may still change. */
    const bool on_cpu = __syncthreads_or(threadIdx.x == 0 && p.on_host(pick) &&
                                         __ldcv(&x.mailbox->picks[pick]) >= 0);
    turn.await();
    if (!on_cpu)
        return;
    const float weight = p.routing.weights[pick];
    if (threadIdx.x == 0 && p.spins)
        await_mark(x, ANSWERED);
    __syncthreads(); /* the answer is there, or nobody will use it */

    const float2 *from = reinterpret_cast<const float2 *>(x.outputs) + pick * x.width / 2;
    for (int first = threadIdx.x; first < x.width / 2; first += IN_FLIGHT * THREADS) {
        float2 v[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            v[i] =
                first + i * THREADS < x.width / 2 ? __ldcv(from + first + i * THREADS) : float2{};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < x.width / 2)
                outputs.store(pick, first + i * THREADS, {v[i].x * weight, v[i].y * weight});
    }
}

} // namespace

rq_status Relay::open(Queue &queue, const rq_shape &shape, int rows, bool *abandoned,
                      FetchList *fetches, rq_pool *pool, std::function<void()> answer,
                      rq_error *err)
{
    const size_t values = static_cast<size_t>(rows) * shape.width;
    const auto plan = [&](Arena arena) {
        exchange_ = {arena.take<Mailbox>(1),
                     arena.take<float>(values),
                     arena.take<float>(values * shape.experts_used),
                     abandoned,
                     fetches,
                     shape.width,
                     true};
        return arena.size();
    };
    queue.check(allocate(pinned_, plan(Arena())));
    RQ_TRY(queue.finish(err));
    memset(pinned_.get(), 0, plan(Arena(pinned_.get())));
    pool_ = pool;
    answer_ = std::move(answer);
    thread_ = std::thread(&Relay::serve, this);
    return RQ_OK;
}

Relay::~Relay()
{
    if (!thread_.joinable())
        return;
    on_duty_ = false;
    {
        const std::lock_guard lock(mutex_);
        closing_ = true;
    }
    changed_.notify_one();
    thread_.join();
}

void Relay::ask(Queue &queue, const Picks &picks, Operand input) const
{
    const int block_rows = picks.spins ? int{RQ_DECODE_ROWS} : PROMPT_BLOCK_ROWS;
    queue.launch(ask_kernel, {RQ_CEIL_DIV(picks.rows, block_rows), THREADS}, exchange_, picks,
                 input, block_rows);
}

void Relay::collect(Queue &queue, const Picks &picks, Operand outputs) const
{
    queue.launch(collect_kernel, {picks.rows * picks.used, THREADS}, exchange_, picks, outputs);
}

void Relay::start()
{
    {
        const std::lock_guard lock(mutex_);
        on_duty_ = true;
    }
    changed_.notify_one();
}

void Relay::stop()
{
    on_duty_ = false;
    const std::lock_guard lock(mutex_);
}

/* Its last question may be unanswered, and no longer needs to be. */
bool Relay::take_abandoned(Queue &queue)
{
    if (!std::exchange(exchange_.mailbox->abandoned, false))
        return false;
    mark(ANSWERED);
    queue.check(cudaMemsetAsync(exchange_.abandoned, 0, sizeof(bool), queue.stream()));
    return true;
}

void Relay::serve()
{
    std::unique_lock lock(mutex_);
    while (!closing_) {
        poll();
        changed_.wait(lock, [&] { return on_duty_ || closing_; });
    }
}

/* Waking a thread takes as long as an expert does, so the pool is kept awake between questions. */
void Relay::poll()
{
    for (double roused = 0; on_duty_; rq_relax()) {
        if (__atomic_load_n(&exchange_.mailbox->mark, __ATOMIC_ACQUIRE) == ASKED) {
            answer_();
        } else if (const double now = rq_seconds(); now - roused > RQ_POOL_SPIN_SECONDS / 2) {
            rq_pool_rouse(pool_);
            roused = now;
        }
    }
}

} // namespace rq::cuda
