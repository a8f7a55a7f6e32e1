/* Sending experts from the host to the device, beside the kernels of a step. */
#pragma once

#include "backend/cuda/weights/weights.cuh"

namespace rq::cuda
{

/* A matrix crosses the bus in the file's layout and is then rearranged, so several *lanes* take
 * turns to keep the bus busy. */
class Uploader
{
public:
    static constexpr int LANES = 4;

    /* What each lane needs on the device: room for the largest matrix of a routed expert. */
    static size_t landing_bytes(const rq_network &network);

    explicit Uploader(Queue &queue) : queue_(queue) {}
    ~Uploader();
    /* The device reads the matrices within `copies` directly, if the system lets them be pinned. */
    void open(const rq_network &network, uint8_t *landings, rq_mapping copies, rq_pool *pool);

    /* Whether the GPU reads the copies where they lie. */
    bool is_direct() const { return registered_; }

    /* What is sent from now on starts after the event. */
    void wait_for(cudaEvent_t event);
    void send(const rq_tensor &matrix, size_t origin, const Matrix &layout);
    /* The queue's later kernels start after all that was sent. */
    void deliver();

private:
    struct Lane {
        cudaStream_t stream;
        cudaEvent_t sent;
        uint8_t *landing;
        uint8_t *staging; /* pinned; null if the matrices themselves are */
    };

    Queue &queue_;
    rq_pool *pool_ = nullptr;
    void *registered_ = nullptr;
    PinnedMemory staging_;
    Lane lanes_[LANES] = {};
    int next_ = 0;
};

} // namespace rq::cuda
