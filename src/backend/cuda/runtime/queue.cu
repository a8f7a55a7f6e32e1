#include "backend/cuda/runtime/queue.cuh"

#include <algorithm>
#include <utility>

namespace rq::cuda
{
namespace
{

constexpr size_t MAX_STAGES = 1 << 14;

__global__ void stamp_kernel(Turn turn)
{
    turn.await();
}

/* A value that is not finite is one step's fault, so it is forgotten once somebody has heard. */
rq_status report_faults(Faults &faults, bool in_fp8, rq_error *err)
{
    if (faults.large_weights)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "some weights are not finite, or so much larger than the rest of their "
                       "matrix that the GPU's 16-bit products cannot hold them; check the file, or "
                       "use --exact or --device cpu");
    if (faults.beyond_fp8 && in_fp8)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "some weights are so much larger than the rest of their matrix "
                       "that FP8 cannot hold them; run without --fp8");
    return err && std::exchange(faults.not_finite, false) ? rq_fail_not_finite(err) : RQ_OK;
}

} // namespace

void Queue::open(const Card &card, bool profile)
{
    card_ = card;
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    target_ = stream_;
    if (check(cudaMallocHost(&faults_, sizeof *faults_)))
        *faults_ = {};
    if (profile)
        check(cudaMalloc(&stamps_, MAX_STAGES * sizeof *stamps_));
}

Queue::~Queue()
{
    cudaFree(stamps_);
    cudaFreeHost(faults_);
    for (const Side &side : sides_) {
        cudaEventDestroy(side.event);
        cudaStreamDestroy(side.stream);
    }
    if (stream_)
        cudaStreamDestroy(stream_);
}

bool Queue::check(cudaError_t result)
{
    if (failure_ == cudaSuccess)
        failure_ = result;
    return failure_ == cudaSuccess;
}

rq_status Queue::finish(rq_error *err)
{
    if (check(cudaStreamSynchronize(stream_))) {
        const rq_status status =
            faults_ ? report_faults(*faults_, in_fp8_, err) : RQ_OK; /* if it opened */
        if (!err || step_status_ == RQ_OK)
            return status;
        *err = step_error_;
        return std::exchange(step_status_, RQ_OK);
    }
    if (failure_ == cudaErrorMemoryAllocation)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "the GPU ran out of memory; close other programs that use it, or lower "
                       "--gpu-memory");
    return rq_fail(err, RQ_ERR_DEVICE, "the GPU failed: %s", cudaGetErrorString(failure_));
}

void Queue::copy(void *to, const void *from, size_t bytes)
{
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
}

void Queue::prepare(const void *kernel, bool needs_cache)
{
    /* Kernels share an SM only if they agree on how its memory is split. As a smaller card, an SM
     * must not hold more blocks than that card's would. */
    const bool splits = (overlap_ && !needs_cache) || card_.shared_percent < 100;
    const int share = splits ? card_.shared_percent : cudaSharedmemCarveoutDefault;
    if (std::find(prepared_.begin(), prepared_.end(), kernel) != prepared_.end())
        return;
    prepared_.push_back(kernel);
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(card_.shared_bytes - attributes.sharedSizeBytes)));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, share));
}

void Queue::launch_untyped(const void *kernel, Grid grid, void **arguments)
{
    prepare(kernel, grid.needs_cache);
    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                         {cudaLaunchAttributeCooperative}};
    attributes[0].val.programmaticStreamSerializationAllowed = overlap_;
    attributes[1].val.cooperative = grid.together;
    const cudaLaunchConfig_t config = {grid.blocks, dim3(grid.threads), grid.shared_bytes,
                                       target_,     attributes,         RQ_COUNT(attributes)};
    check(cudaLaunchKernelExC(&config, kernel, arguments));
}

void Queue::fork(int sides)
{
    for (int i = 0; i < sides; i++) {
        if (i == static_cast<int>(sides_.size())) {
            Side side{};
            check(cudaStreamCreateWithFlags(&side.stream, cudaStreamNonBlocking));
            check(cudaEventCreateWithFlags(&side.event, cudaEventDisableTiming));
            sides_.push_back(side);
        }
        check(cudaEventRecord(sides_[i].event, stream_));
        check(cudaStreamWaitEvent(sides_[i].stream, sides_[i].event));
    }
}

void Queue::join(int sides)
{
    for (int i = 0; i < sides; i++) {
        check(cudaEventRecord(sides_[i].event, sides_[i].stream));
        check(cudaStreamWaitEvent(stream_, sides_[i].event));
    }
}

Turn Queue::next_turn()
{
    if (stage_stamped_)
        return {nullptr};
    stage_stamped_ = true;
    return {stamps_ + stages_.size() - 1};
}

void Queue::stage(const char *name, double bytes, double flops)
{
    if (!stamps_ || stages_.size() == MAX_STAGES)
        return;
    if (!stage_stamped_) /* it launched nothing */
        stages_.pop_back();
    stages_.push_back({name, 0, bytes, flops});
    stage_stamped_ = false;
}

void Queue::note_start()
{
    if (stamps_)
        launch(stamp_kernel, {1, 1});
}

void Queue::pause()
{
    stage(nullptr);
    note_start();
}

int Queue::report(rq_stage_time *out, int capacity)
{
    std::vector<uint64_t> stamps(stages_.size());
    copy(stamps.data(), stamps_, stamps.size() * sizeof *stamps_);
    if (finish(nullptr) != RQ_OK)
        return 0;
    int count = 0;
    for (size_t i = 0; i + 1 < stages_.size(); i++) {
        const rq_stage_time &stage = stages_[i];
        if (!stage.name)
            continue;
        rq_stage_time *sum = std::find_if(out, out + count, [&](const rq_stage_time &seen) {
            return strcmp(seen.name, stage.name) == 0;
        });
        if (sum == out + capacity)
            continue;
        if (sum == out + count)
            out[count++] = {stage.name, 0, 0, 0};
        sum->seconds += 1e-9 * static_cast<double>(stamps[i + 1] - stamps[i]);
        sum->bytes += stage.bytes;
        sum->flops += stage.flops;
    }
    return count;
}

} // namespace rq::cuda
