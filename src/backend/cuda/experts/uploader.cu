#include "backend/cuda/experts/uploader.cuh"

extern "C" {
#include "base/clock.h"
}

namespace rq::cuda
{
namespace
{

/* With half as many, the bus runs dry. With more, they no longer stay in a cache. */
constexpr size_t RING_BUFFERS = 12;

/* Asking the driver takes a lock that the senders need. */
constexpr double ASK_SECONDS = 15e-6;

const rq_tensor &matrix_of(const rq_expert &expert, rq_weight_role role)
{
    return role == RQ_W_EXPERT_GATE ? expert.gate
           : role == RQ_W_EXPERT_UP ? expert.up
                                    : expert.down;
}

} // namespace

bool Uploader::pin(rq_host_experts *experts, const rq_placement &placement, bool wanted)
{
    bool refused = false;
    experts_ = experts;
    for (int layer = 0; layer < placement.layer_count; layer++) {
        const rq_slot_map &map = placement.layers[layer];
        const rq_mapping copies = rq_host_layer_memory(experts, layer);
        Pin &pin = pins_.emplace_back(Pin{nullptr, nullptr, map.resident});
        void *memory = const_cast<uint8_t *>(copies.data);
        if (wanted && copies.size && !refused) {
            refused = cudaHostRegister(memory, copies.size, cudaHostRegisterMapped) != cudaSuccess;
            cudaGetLastError(); /* a refusal only makes it slower */
            pin.on_host = refused ? nullptr : static_cast<uint8_t *>(memory);
        }
        if (pin.on_host) {
            queue_.check(cudaHostGetDevicePointer(&pin.on_device, memory, 0));
            while (pin.end < map.experts &&
                   rq_host_tier_of(experts, layer, pin.end) == RQ_TIER_COPY)
                pin.end++;
        }
        unpinned_ = std::max<size_t>(unpinned_, map.experts - pin.end);
    }
    return !refused;
}

/* If that much cannot be pinned either, a shorter ring does. */
void Uploader::open_ring(size_t buffer_bytes, size_t unpinned_matrices)
{
    size_t buffers = std::min(RING_BUFFERS, unpinned_matrices);
    cudaError_t result;
    while ((result = allocate(ring_memory_, buffers * buffer_bytes)) != cudaSuccess &&
           buffers > 1) {
        cudaGetLastError();
        buffers /= 2;
    }
    queue_.check(result);
    ring_.resize(buffers);
    for (size_t i = 0; i < buffers; i++) {
        ring_[i].memory = ring_memory_.get() + i * buffer_bytes;
        queue_.check(cudaEventCreateWithFlags(&ring_[i].sent, cudaEventDisableTiming));
    }
}

void Uploader::open(const rq_network &network, uint8_t *landings, rq_pool *pool)
{
    pool_ = pool;
    queue_.check(cudaGetDevice(&device_));
    if (unpinned_)
        open_ring(rq_host_matrix_read_bytes(&network), unpinned_ * std::size(EXPERT_ROLES));

    /* A lane's small kernels must not queue behind all the blocks of a large product. */
    int lowest = 0, highest = 0;
    queue_.check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    for (int i = 0; i < LANES; i++) {
        Lane &lane = lanes_[i];
        queue_.check(cudaStreamCreateWithPriority(&lane.stream, cudaStreamNonBlocking, highest));
        queue_.check(cudaEventCreateWithFlags(&lane.sent, cudaEventDisableTiming));
        lane.landing = landings + i * rq_host_matrix_read_bytes(&network);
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
    for (const Buffer &buffer : ring_)
        if (buffer.sent)
            cudaEventDestroy(buffer.sent);
    for (const Pin &pin : pins_)
        if (pin.on_host)
            cudaHostUnregister(pin.on_host);
}

void Uploader::check(cudaError_t result)
{
    if (result != cudaSuccess)
        failure_ = result;
}

void Uploader::wait_for(cudaEvent_t event)
{
    for (const Lane &lane : lanes_)
        queue_.check(cudaStreamWaitEvent(lane.stream, event));
}

/* `sent` may be null. */
void Uploader::send(const Parcel &parcel, const rq_tensor &matrix, cudaEvent_t sent)
{
    Lane &lane = lanes_[next_lane_++ % LANES];
    const std::lock_guard lock(lane.mutex);
    check(send_rows(lane.stream, lane.landing, parcel.origin,
                    weights_.layers[parcel.layer][parcel.role], 0, matrix, queue_.faults()));
    if (sent)
        check(cudaEventRecord(sent, lane.stream));
}

void Uploader::add(int layer, int slot, rq_weight_role role, size_t origin)
{
    const Parcel parcel = {layer, slot, role, origin};
    if (slot < pinned_end(layer))
        send(parcel, matrix_of(*rq_host_expert(experts_, layer, slot), role), nullptr);
    else
        parcels_.push_back(parcel);
}

/* The caller holds its buffer, which is free. */
void Uploader::stage(size_t index)
{
    const double start = rq_seconds();
    const Parcel &parcel = parcels_[index];
    Buffer &buffer = buffer_for(index);
    rq_tensor matrix;
    rq_error why;
    const rq_status status = rq_host_matrix_read(&matrix, buffer.memory, experts_, parcel.layer,
                                                 parcel.slot, parcel.role, &why);
    if (status == RQ_OK)
        send(parcel, matrix, buffer.sent);
    else if (rq_status none = RQ_OK; read_status_.compare_exchange_strong(none, status))
        read_error_ = why;
    staging_nanoseconds_ += static_cast<uint64_t>((rq_seconds() - start) * 1e9);
}

void Uploader::stage_if_room()
{
    size_t index = next_parcel_;
    if (index >= parcels_.size())
        return;
    Buffer &buffer = buffer_for(index);
    const std::unique_lock lock(buffer.mutex, std::try_to_lock);
    if (!lock || rq_seconds() - buffer.asked_at < ASK_SECONDS)
        return;
    buffer.asked_at = rq_seconds();
    check(cudaSetDevice(device_));
    if (cudaEventQuery(buffer.sent) == cudaSuccess &&
        next_parcel_.compare_exchange_strong(index, index + 1))
        stage(index);
}

void Uploader::await_room_and_stage()
{
    const size_t index = next_parcel_++;
    const std::lock_guard lock(buffer_for(index).mutex);
    check(cudaSetDevice(device_));
    check(cudaEventSynchronize(buffer_for(index).sent));
    stage(index);
}

void Uploader::report_failure()
{
    if (read_status_ != RQ_OK)
        queue_.fail_step(read_status_, read_error_);
}

void Uploader::deliver()
{
    const rq_task stage_next = [](void *self, size_t, int) {
        static_cast<Uploader *>(self)->await_room_and_stage();
    };
    rq_pool_for(pool_, parcels_.size() - next_parcel_, stage_next, this);
    next_parcel_ = 0;
    parcels_.clear();

    queue_.check(failure_);
    report_failure();
    for (const Lane &lane : lanes_) {
        queue_.check(cudaEventRecord(lane.sent, lane.stream));
        queue_.check(cudaStreamWaitEvent(queue_.stream(), lane.sent));
    }
}

} // namespace rq::cuda
