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

/* One block, with a thread for each pick. */
__global__ void __launch_bounds__(THREADS)
    ask_kernel(Turn turn, const __grid_constant__ Exchange x, const __grid_constant__ Picks p,
               Operand input)
{
    __shared__ bool wanted[RQ_DECODE_ROWS];
    turn.admit_next();
    if (threadIdx.x < RQ_DECODE_ROWS)
        wanted[threadIdx.x] = false;
    __syncthreads(); /* they are clear */
    turn.await();

    const int pick = threadIdx.x;
    const bool abandoned = __ldcg(reinterpret_cast<const char *>(x.abandoned));
    const bool real = pick < p.rows * p.used, on_host = real && p.on_host(pick) && !abandoned;
    if (on_host)
        wanted[pick / p.used] = true;
    if (!__syncthreads_or(on_host)) /* the wanted rows are marked */
        return;
    if (real)
        x.mailbox->picks[pick] = on_host ? p.routing.picks[pick] : -1;
    for (int row = 0; row < p.rows; row++)
        if (wanted[row])
#pragma unroll 4
            for (int pair = threadIdx.x; pair < x.width / 2; pair += THREADS)
                reinterpret_cast<float2 *>(x.inputs)[row * x.width / 2 + pair] =
                    input.load(row, pair);
    __syncthreads(); /* the question is written, and the fence sends it ahead of its mark */
    if (threadIdx.x == 0) {
        x.mailbox->layer = p.layer;
        x.mailbox->rows = p.rows;
        x.mailbox->used = p.used;
        __threadfence_system();
        *static_cast<volatile uint32_t *>(&x.mailbox->pending) = 1;
    }
}

RQ_DEVICE void await_answer(const Exchange &x)
{
    for (Deadline deadline;;) {
        uint32_t pending;
        asm volatile("ld.acquire.sys.u32 %0, [%1];"
                     : "=r"(pending)
                     : "l"(&x.mailbox->pending)
                     : "memory");
        if (!pending || *static_cast<volatile bool *>(x.abandoned))
            return;
        if (deadline.has_passed(Deadline::SECOND / 4))
            *x.abandoned = x.mailbox->abandoned = true;
    }
}

/* A block for each pick. */
__global__ void __launch_bounds__(THREADS)
    collect_kernel(Turn turn, const __grid_constant__ Exchange x, const __grid_constant__ Picks p,
                   Operand outputs)
{
    turn.admit_next();
    const int pick = blockIdx.x;
    const bool on_host = p.on_host(pick); /* the picks are older than the last products */
    turn.await();
    if (!on_host)
        return;
    const float weight = p.routing.weights[pick];
    if (threadIdx.x == 0)
        await_answer(x);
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

rq_status Relay::open(Queue &queue, rq_host_experts *experts, rq_pool *pool, const rq_shape &shape,
                      bool *abandoned, rq_error *err)
{
    const size_t values = static_cast<size_t>(RQ_DECODE_ROWS) * shape.width;
    const auto plan = [&](Arena arena) {
        exchange_ = {arena.take<Mailbox>(1), arena.take<float>(values),
                     arena.take<float>(values * shape.experts_used), abandoned, shape.width};
        return arena.size();
    };
    queue.check(allocate(pinned_, plan(Arena())));
    RQ_TRY(queue.finish(err));
    memset(pinned_.get(), 0, plan(Arena(pinned_.get())));
    experts_ = experts;
    pool_ = pool;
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
    queue.launch(ask_kernel, {1, THREADS}, exchange_, picks, input);
}

void Relay::collect(Queue &queue, const Picks &picks, Operand outputs, bool patient) const
{
    queue.stage("experts on the host");
    if (patient) {
        queue.note_start();
        queue.wait_for_zero(&exchange_.mailbox->pending);
    }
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
    exchange_.mailbox->pending = 0;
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
    Mailbox &box = *exchange_.mailbox;
    for (double roused = 0; on_duty_; rq_relax()) {
        if (__atomic_load_n(&box.pending, __ATOMIC_ACQUIRE)) {
            rq_host_experts_run(experts_, exchange_.outputs, exchange_.inputs, box.picks, box.rows,
                                box.layer);
            served_ += std::count_if(box.picks, box.picks + box.rows * box.used,
                                     [](int32_t expert) { return expert >= 0; });
            __atomic_store_n(&box.pending, 0, __ATOMIC_RELEASE);
        } else if (const double now = rq_seconds(); now - roused > RQ_POOL_SPIN_SECONDS / 2) {
            rq_pool_rouse(pool_);
            roused = now;
        }
    }
}

} // namespace rq::cuda
