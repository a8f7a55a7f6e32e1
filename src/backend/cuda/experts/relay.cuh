/* How the GPU and the host share a layer's experts, through pinned memory.
 *
 * After the routing, a kernel *asks*: it writes the picks that are the host's, and their inputs.
 * The host splits them (backend/offload/split.h), and computes the CPU's. Meanwhile the others
 * cross the bus into the staging buffer, and the GPU runs all the picks. The CPU's get whatever
 * lies in their place there, which spares the products a special case and takes far less time than
 * the CPU needs. A last kernel *collects*: it overwrites those outputs.
 *
 * A recorded step has no break in which the host could act. So a thread on the host spins on a mark
 * in the mailbox, and the two kernels spin on it in turn. But the host may be reading a slow disk,
 * or be suspended, so after a quarter of a second a kernel *abandons* the step, whose later layers
 * then ask nothing. It is run again as a prompt is: the thread that launches the kernels does the
 * host's part between them. One of several ranks never does this, since the others would not. */
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "backend/cuda/experts/fetch.cuh"

namespace rq::cuda
{

enum Mark : uint32_t { ANSWERED, SPLIT, ASKED };

/* What the kernels are told of a layer, and pass on to the host. */
struct Question {
    int layer, rows, used;
    bool fetches; /* a kernel follows that can fetch experts */
};

/* In pinned memory. */
struct Mailbox {
    alignas(128) uint32_t mark; /* in a cache line of its own, since both sides poll it */
    alignas(128) Question question;
    bool abandoned;
    uint32_t fetch_nanoseconds;
    int32_t picks[RQ_SHARED_ROWS * RQ_MAX_EXPERTS_USED]; /* -1 for the GPU's */
    alignas(128) FetchList fetches;
};

/* A layer's picks, and how to tell the host's. */
struct Picks : Question {
    Routing routing;
    const size_t *origins;
    size_t staging_at;
    bool spins; /* the step is recorded */

    RQ_DEVICE bool on_host(int pick) const { return origins[routing.picks[pick]] >= staging_at; }
};

struct Exchange {
    Mailbox *mailbox;
    float *inputs, *outputs; /* pinned: [rows][width] and [picks][width] */
    /* On the device, where the kernels can read them quickly. */
    bool *abandoned;
    FetchList *fetches;
    int width;
    bool abandons;
};

class Relay
{
public:
    ~Relay();
    /* `abandoned` is a byte of device memory that is 0. The thread calls `answer` for each question
     * of a recorded step. */
    rq_status open(Queue &queue, const rq_shape &shape, int rows, bool *abandoned,
                   FetchList *fetches, rq_pool *pool, std::function<void()> answer, rq_error *err);

    void never_abandon() { exchange_.abandons = false; }
    const Exchange &exchange() const { return exchange_; }
    void mark(Mark mark) const
    {
        __atomic_store_n(&exchange_.mailbox->mark, mark, __ATOMIC_RELEASE);
    }

    void ask(Queue &queue, const Picks &picks, Operand input) const;
    /* `outputs` has a row for each pick. */
    void collect(Queue &queue, const Picks &picks, Operand outputs) const;

    /* Between these two the thread spins, and the pool is its own. */
    void start();
    void stop();

    /* While it is stopped. It tells whether the last step was abandoned, and forgets it. */
    bool take_abandoned(Queue &queue);

private:
    void serve();
    void poll();

    rq_pool *pool_ = nullptr;
    std::function<void()> answer_;
    PinnedMemory pinned_;
    Exchange exchange_{};

    std::thread thread_;
    std::mutex mutex_; /* the thread holds it unless it sleeps */
    std::condition_variable changed_;
    std::atomic<bool> on_duty_{false};
    bool closing_ = false;
};

} // namespace rq::cuda
