/* Sending experts from the host to the device by its copy engines, beside the kernels of a step. */
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "backend/cuda/weights/weights.cuh"

namespace rq::cuda
{

/* A matrix crosses the bus in the file's layout and is then rearranged, so several *lanes* take
 * turns to keep the bus busy. One that is not in pinned memory is first copied, or read from disk,
 * into a *ring* that is: it is *staged*. The ring is short enough to stay in a large processor's
 * cache, so that a staged byte leaves the host's memory only once. Threads keep it full between
 * their other work. */
class Uploader
{
public:
    static constexpr int LANES = 4;

    Uploader(Queue &queue, const Weights &weights) : queue_(queue), weights_(weights) {}
    ~Uploader();
    /* Pins the host's copies, layer by layer for as long as the system allows it. False if that was
     * not to the end. */
    bool pin(rq_host_experts *experts, const rq_placement &placement, bool wanted);
    /* `landings` is device memory: rq_host_matrix_read_bytes() for each lane. */
    void open(const rq_network &network, uint8_t *landings, rq_pool *pool);

    /* A layer's slots on the host before this one are pinned. */
    int pinned_end(int layer) const { return pins_[layer].end; }
    const uint8_t *device_address(int layer, const uint8_t *pinned) const
    {
        return pins_[layer].on_device + (pinned - pins_[layer].on_host);
    }

    /* What is sent from now on starts after the event. */
    void wait_for(cudaEvent_t event);
    /* A pinned matrix is sent at once. */
    void add(int layer, int slot, rq_weight_role role, size_t origin);
    /* Any thread may call it until `deliver`. It stages a matrix, if the ring has room. */
    void stage_if_room();
    /* Sends what was added. The queue's later kernels start after it has arrived. */
    void deliver();
    /* The share of the pool's time that has gone into staging, so far. */
    double staging_seconds() const { return staging_nanoseconds_ * 1e-9 / rq_pool_threads(pool_); }
    /* Once a matrix could not be read, a slot may be half written, and every step must fail. */
    void report_failure();

private:
    struct Parcel {
        int layer, slot;
        rq_weight_role role;
        size_t origin;
    };
    struct Pin {
        uint8_t *on_host, *on_device;
        int end;
    };
    /* Whoever uses one holds its mutex. */
    struct Lane {
        cudaStream_t stream = nullptr;
        cudaEvent_t sent = nullptr;
        uint8_t *landing = nullptr;
        std::mutex mutex;
    };
    struct Buffer {
        uint8_t *memory = nullptr;
        cudaEvent_t sent = nullptr;
        double asked_at = 0; /* whether it was */
        std::mutex mutex;
    };

    void open_ring(size_t buffer_bytes, size_t unpinned_matrices);
    void send(const Parcel &parcel, const rq_tensor &matrix, cudaEvent_t sent);
    Buffer &buffer_for(size_t parcel) { return ring_[parcel % ring_.size()]; }
    void stage(size_t parcel);
    void await_room_and_stage();
    void check(cudaError_t result);

    Queue &queue_;
    const Weights &weights_;
    rq_host_experts *experts_ = nullptr;
    rq_pool *pool_ = nullptr;
    int device_ = 0;
    std::vector<Pin> pins_;
    size_t unpinned_ = 0; /* the most experts of one layer */
    Lane lanes_[LANES];
    PinnedMemory ring_memory_;
    std::deque<Buffer> ring_;
    std::vector<Parcel> parcels_; /* that are to be staged */

    /* The pool's threads share these. */
    std::atomic<size_t> next_lane_{0}, next_parcel_{0};
    std::atomic<uint64_t> staging_nanoseconds_{0};
    std::atomic<cudaError_t> failure_{cudaSuccess};
    std::atomic<rq_status> read_status_{RQ_OK};
    rq_error read_error_{}; /* of the thread that set the status */
};

} // namespace rq::cuda
