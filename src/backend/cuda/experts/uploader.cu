#include "backend/cuda/experts/uploader.cuh"

namespace rq::cuda
{

size_t Uploader::landing_bytes(const rq_network &network)
{
    size_t bytes = 0;
    for (int i = 0; i < rq_layers_and_stages(&network); i++) {
        const rq_expert &any = *rq_network_experts(&network, i);
        for (const rq_tensor *matrix : {&any.gate, &any.up, &any.down})
            bytes = std::max(bytes, rq_copied_bytes(matrix));
    }
    return RQ_ROUND_UP(bytes, Arena::ALIGNMENT);
}

void Uploader::open(const rq_network &network, uint8_t *landings, rq_mapping copies, rq_pool *pool)
{
    const size_t bytes = landing_bytes(network);
    void *memory = const_cast<uint8_t *>(copies.data);
    pool_ = pool;
    if (memory && cudaHostRegister(memory, copies.size, cudaHostRegisterDefault) == cudaSuccess) {
        registered_ = memory;
    } else {
        cudaGetLastError(); /* a refusal only makes it slower */
        queue_.check(allocate(staging_, LANES * bytes));
    }

    /* A lane's small kernels must not queue behind all the blocks of a large product. */
    int lowest = 0, highest = 0;
    queue_.check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    for (int i = 0; i < LANES; i++) {
        Lane &lane = lanes_[i];
        queue_.check(cudaStreamCreateWithPriority(&lane.stream, cudaStreamNonBlocking, highest));
        queue_.check(cudaEventCreateWithFlags(&lane.sent, cudaEventDisableTiming));
        lane.landing = landings + i * bytes;
        lane.staging = staging_ ? staging_.get() + i * bytes : nullptr;
    }
}

Uploader::~Uploader()
{
    for (const Lane &lane : lanes_) {
        if (lane.sent)
            cudaEventDestroy(lane.sent);
        if (lane.stream)
            cudaStreamDestroy(lane.stream);
    }
    if (registered_)
        cudaHostUnregister(registered_);
}

void Uploader::wait_for(cudaEvent_t event)
{
    for (const Lane &lane : lanes_)
        queue_.check(cudaStreamWaitEvent(lane.stream, event));
}

void Uploader::send(const rq_tensor &matrix, size_t origin, const Matrix &layout)
{
    const Lane &lane = lanes_[next_];
    next_ = (next_ + 1) % LANES;
    if (lane.staging) /* it still holds the lane's last matrix */
        queue_.check(cudaStreamSynchronize(lane.stream));
    queue_.check(send_rows(lane.stream, lane.landing, origin, layout, 0,
                           lane.staging ? rq_copy_matrix(lane.staging, &matrix, pool_) : matrix,
                           queue_.faults()));
}

void Uploader::deliver()
{
    for (const Lane &lane : lanes_) {
        queue_.check(cudaEventRecord(lane.sent, lane.stream));
        queue_.check(cudaStreamWaitEvent(queue_.stream(), lane.sent));
    }
}

} // namespace rq::cuda
