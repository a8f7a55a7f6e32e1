/* Measuring how fast the device reads its memory: the yardstick of `bench`. */
#include "backend/cuda/backend.cuh"
#include "backend/cuda/primitives/memory.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 512, IN_FLIGHT = 4;
constexpr size_t BLOCK_BYTES = THREADS * IN_FLIGHT * sizeof(uint4);
constexpr size_t MOST_BYTES = size_t{8} << 30;
constexpr int REPEATS = 4;

__global__ void __launch_bounds__(THREADS)
    read_kernel(Turn turn, const uint8_t *from, uint32_t *sink)
{
    turn.await();
    uint32_t folded = 0;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
        const uint4 v = load_weights16(from + blockIdx.x * BLOCK_BYTES +
                                       (i * THREADS + threadIdx.x) * sizeof(uint4));
        folded += v.x ^ v.y ^ v.z ^ v.w;
    }
    if (folded == 0x9E3779B9) /* hardly ever, but the loads cannot be left out */
        *sink = folded;
}

} // namespace

/* It reads the weights, since they are there and are not zeros. */
rq_status Backend::bandwidth(double *out, rq_error *err)
{
    const size_t blocks = std::min(weight_bytes_, MOST_BYTES) / BLOCK_BYTES;
    cudaEvent_t start = nullptr, stop = nullptr;
    queue_.check(cudaEventCreate(&start));
    queue_.check(cudaEventCreate(&stop));
    queue_.set_overlap(false);
    *out = 0;
    for (int i = 0; i < REPEATS; i++) {
        queue_.check(cudaEventRecord(start, queue_.stream()));
        queue_.launch(read_kernel, {static_cast<unsigned>(blocks), THREADS}, weight_memory_.get(),
                      scratch_.draw.floors);
        queue_.check(cudaEventRecord(stop, queue_.stream()));
        float milliseconds = 0;
        if (queue_.check(cudaEventSynchronize(stop)) &&
            queue_.check(cudaEventElapsedTime(&milliseconds, start, stop)))
            *out = std::max(*out, 1e3 * static_cast<double>(blocks * BLOCK_BYTES) / milliseconds);
    }
    cudaEventDestroy(start);
    cudaEventDestroy(stop);
    return queue_.finish(err);
}

} // namespace rq::cuda
