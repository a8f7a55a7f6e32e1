/* The CPU's part in a step of a few rows, which needs no break in the step's graph.
 *
 * After a layer's routing, a kernel *asks*: if any pick is of an expert on the host, it writes the
 * picks and their inputs into pinned memory, and then marks them as pending. A thread on the host
 * spins on that mark, has the pool compute those picks, and clears it. Meanwhile the GPU runs all
 * the picks. The host's get whatever lies in the staging buffer, which spares the products a
 * special case and takes far less time than the CPU needs. A last kernel *collects*: once the mark
 * is clear, it overwrites those outputs.
 *
 * The quickest way to wait is for that kernel to spin. But the host may be reading a slow disk, or
 * be suspended, so after a quarter of a second it *abandons* the step, whose later layers then ask
 * nothing. The host runs such a step again *patiently*: the stream waits, with no kernel running,
 * at a cost of about 10 microseconds a layer. */
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "backend/cuda/runtime/arena.cuh"
#include "backend/cuda/stages.cuh"

extern "C" {
#include "backend/offload/host_experts.h"
}

namespace rq::cuda
{

/* In pinned memory. */
struct Mailbox {
    alignas(128) uint32_t pending; /* in a cache line of its own, since both sides poll it */
    alignas(128) int layer, rows, used;
    bool abandoned;
    int32_t picks[RQ_DECODE_ROWS * RQ_MAX_EXPERTS_USED]; /* -1 for the GPU's */
};

/* A layer's picks, and how to tell the host's. */
struct Picks {
    Routing routing;
    const size_t *origins;
    size_t staging_at;
    int layer, rows, used;

    RQ_DEVICE bool on_host(int pick) const { return origins[routing.picks[pick]] >= staging_at; }
};

struct Exchange {
    Mailbox *mailbox;
    float *inputs, *outputs; /* pinned: [rows][width] and [picks][width] */
    bool *abandoned;         /* on the device, where the kernels can read it quickly */
    int width;
};

class Relay
{
public:
    ~Relay();
    /* `abandoned` is a byte of device memory that is 0. */
    rq_status open(Queue &queue, rq_host_experts *experts, rq_pool *pool, const rq_shape &shape,
                   bool *abandoned, rq_error *err);

    void ask(Queue &queue, const Picks &picks, Operand input) const;
    /* `outputs` has a row for each pick. */
    void collect(Queue &queue, const Picks &picks, Operand outputs, bool patient) const;

    /* Between these two the thread spins, and the pool is its own. */
    void start();
    void stop();

    /* While it is stopped. The first tells whether the last step was abandoned, and forgets it. */
    bool take_abandoned(Queue &queue);
    uint64_t served() const { return served_; }

private:
    void serve();
    void poll();

    rq_host_experts *experts_ = nullptr;
    rq_pool *pool_ = nullptr;
    PinnedMemory pinned_;
    Exchange exchange_{};
    uint64_t served_ = 0;

    std::thread thread_;
    std::mutex mutex_; /* the thread holds it unless it sleeps */
    std::condition_variable changed_;
    std::atomic<bool> on_duty_{false};
    bool closing_ = false;
};

} // namespace rq::cuda
