/* Launching kernels one after another, and timing them.
 *
 * A decode step is hundreds of kernels of a few microseconds, so where the GPU allows it they
 * overlap: a kernel may start before the one ahead of it has ended, fetch its weights, and only
 * then call `await`. To keep that safe every kernel follows one of two patterns:
 *
 *   - most call `admit_next` first and `await` later;
 *   - a matrix product calls `await` first and `admit_next` after it.
 *
 * So before its `await` a kernel may read what was written before the last stage of products ahead
 * of it, and what comes by post (see posting.cuh). It may write nothing but mail. The exception is
 * a stage's later products, which do not depend on its first and so may run whole. At least one
 * block of every kernel must call `await`, or the order breaks.
 */
#pragma once

#include <vector>

#include "backend/cuda/runtime/probe.cuh"

namespace rq::cuda
{

RQ_DEVICE uint64_t nanoseconds_now()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    return now;
}

/* The first parameter of every kernel. */
struct Turn {
    uint64_t *stamp; /* when profiling, receives the time in nanoseconds at which the wait ended */

    RQ_DEVICE void admit_next() const
    {
#if __CUDA_ARCH__ >= 900
        asm volatile("griddepcontrol.launch_dependents;");
#endif
    }

    /* Returns once all earlier kernels have ended and their writes can be seen. */
    RQ_DEVICE void await() const
    {
#if __CUDA_ARCH__ >= 900
        asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
        note_start();
    }

    RQ_DEVICE void note_start() const
    {
        if (stamp && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0)
            *stamp = nanoseconds_now();
    }
};

struct Grid {
    dim3 blocks;
    int threads;
    size_t shared_bytes = 0;
    bool needs_cache = false; /* its loads in flight need more of L1 than overlapping leaves */
    bool together = false;    /* its blocks wait for one another, so all must be running */
};

class Queue
{
public:
    void open(const Card &card, bool profile);
    ~Queue();

    const Card &card() const { return card_; }
    cudaStream_t stream() const { return stream_; }

    /* Keeps the first failure for `finish`. */
    bool check(cudaError_t result);
    /* The same for a failure that spoils only the step. It is forgotten once it is reported. */
    void fail_step(rq_status status, const rq_error &why)
    {
        step_status_ = status, step_error_ = why;
    }
    rq_status finish(rq_error *err);
    /* From now on `finish` also reports weights that FP8 cannot hold. */
    void expect_fp8() { in_fp8_ = true; }
    /* For kernels to write. `finish` reports all but tiny weights. */
    Faults *faults() const { return faults_; }

    /* Whether the kernels that follow may overlap. */
    void set_overlap(bool wanted) { overlap_ = wanted && card_.overlaps; }

    template <class... Params, class... Args>
    void launch(void (*kernel)(Turn, Params...), Grid grid, const Args &...args)
    {
        launch_as(next_turn(), kernel, grid, args...);
    }

    /* For a kernel that runs several stages: the turn of the current one, to launch it with later.
     */
    Turn next_turn();

    template <class... Params, class... Args>
    void launch_as(Turn first, void (*kernel)(Turn, Params...), Grid grid, const Args &...args)
    {
        const auto with_exact_types = [&](Turn turn, Params... params) {
            void *pointers[] = {&turn, &params...};
            launch_untyped(reinterpret_cast<const void *>(kernel), grid, pointers);
        };
        with_exact_types(first, args...);
    }

    /* Calls launch_one(0) to launch_one(count - 1), whose kernels may all run at once. */
    template <class LaunchOne>
    void side_by_side(int count, LaunchOne launch_one)
    {
        fork(count - 1);
        for (int i = 0; i < count; i++) {
            target_ = i ? sides_[i - 1].stream : stream_;
            launch_one(i);
        }
        target_ = stream_;
        join(count - 1);
    }

    void copy(void *to, const void *from, size_t bytes);

    /* Profiling. The kernels that follow belong to this stage; a null name is time left out. */
    void stage(const char *name, double bytes = 0, double flops = 0);
    /* Starts the stage's clock, for one that does not begin with a kernel. */
    void note_start();
    /* Ends the last stage, so that the host's time until the next is not counted. */
    void pause();
    /* The stages so far. A recorded step keeps a copy, and puts it back when it is replayed. */
    std::vector<rq_stage_time> &stages() { return stages_; }
    int report(rq_stage_time *out, int capacity);

private:
    void launch_untyped(const void *kernel, Grid grid, void **arguments);
    void prepare(const void *kernel, bool needs_cache);
    void fork(int sides);
    void join(int sides);

    struct Side {
        cudaStream_t stream;
        cudaEvent_t event;
    };

    Card card_{};
    cudaStream_t stream_ = nullptr;
    cudaStream_t target_ = nullptr; /* of the next launch */
    std::vector<Side> sides_;
    cudaError_t failure_ = cudaSuccess;
    rq_status step_status_ = RQ_OK;
    rq_error step_error_{};
    Faults *faults_ = nullptr;
    bool overlap_ = false, in_fp8_ = false;
    std::vector<const void *> prepared_;

    uint64_t *stamps_ = nullptr; /* on the device, one a stage; null unless profiling */
    std::vector<rq_stage_time> stages_;
    bool stage_stamped_ = true;
};

} // namespace rq::cuda
