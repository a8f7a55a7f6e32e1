#include "backend/cuda/runtime/probe.cuh"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "backend/cuda/primitives/tensor_core.cuh"

extern "C" {
#include "base/host.h"
}

namespace rq::cuda
{
namespace
{

constexpr int OLDEST_MAJOR = 8;

/* Left to the driver, for kernels, their stacks and the recorded steps. */
constexpr size_t DRIVER_BYTES = 512 << 20;
/* Of unified memory, left to the system: it cannot page out what the GPU holds. */
constexpr size_t SYSTEM_BYTES = size_t{3} << 30;

/* Prefill reads every expert once a batch, so large batches pay; but their scratch is about 300 kB
 * a row, which a small card misses. */
constexpr size_t LARGE_CARD_BYTES = size_t{40} << 30;
constexpr int LARGE_CARD_ROWS = 8192, SMALL_CARD_ROWS = 4096;

/* The driver picks among the variants in the build, or compiles one, so the code must be asked. */
struct Form {
    int architecture;
    bool async_products;

    bool overlaps() const { return architecture >= 900; }
};

#ifdef __CUDA_ARCH__
__device__ Form compiled_form = {__CUDA_ARCH__, ASYNC_PRODUCTS};
#else
__device__ Form compiled_form;
#endif

/* Machine code also runs on later cards of the same major version. An empty list is unknown. */
bool has_machine_code(const cudaDeviceProp &card)
{
    bool found = !*RQ_MACHINE_CODE;
    char *end = const_cast<char *>(RQ_MACHINE_CODE);
    for (long built; (built = strtol(end, &end, 10)) > 0;)
        found |= built / 10 == card.major && built % 10 <= card.minor;
    return found;
}

int driver_version()
{
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
}

rq_status explain(cudaError_t result, const cudaDeviceProp &card, rq_error *err)
{
    const int driver = driver_version();
    if (!driver)
        return rq_fail(err, RQ_ERR_DEVICE, "no NVIDIA driver was found");
    if (result == cudaErrorInsufficientDriver || result == cudaErrorUnsupportedPtxVersion)
        return rq_fail(err, RQ_ERR_DEVICE,
                       "the NVIDIA driver is for CUDA %d.%d, and this build for %d.%d; update the "
                       "driver, or build with an older toolkit",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                       CUDART_VERSION % 1000 / 10);
    if (result == cudaErrorNoKernelImageForDevice)
        return rq_fail(err, RQ_ERR_DEVICE,
                       "this build has no code for the %s, of compute capability %d.%d; build "
                       "again on this machine",
                       card.name, card.major, card.minor);
    return rq_fail(err, RQ_ERR_DEVICE, "the NVIDIA driver says: %s", cudaGetErrorString(result));
}

/* It becomes the calling thread's. */
rq_status find_card(cudaDeviceProp &card, Form &form, int number, rq_error *err)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaSuccess && number >= count)
        return rq_fail(err, RQ_ERR_DEVICE, "there is no GPU number %d; they are 0 to %d", number,
                       count - 1);
    if (result == cudaSuccess)
        result = cudaGetDeviceProperties(&card, number);
    if (result == cudaSuccess && card.major < OLDEST_MAJOR)
        return rq_fail(err, RQ_ERR_DEVICE,
                       "the %s has compute capability %d.%d, and %d.0 is needed", card.name,
                       card.major, card.minor, OLDEST_MAJOR);
    if (result == cudaSuccess)
        result = cudaSetDevice(number);
    if (result == cudaSuccess)
        result = cudaMemcpyFromSymbol(&form, compiled_form, sizeof form);
    return result == cudaSuccess ? RQ_OK : explain(result, card, err);
}

/* Its memory moves two words a cycle. */
double peak_bandwidth(int number)
{
    int kilohertz = 0, bits = 0;
    cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, number);
    cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, number);
    return 2 * 1e3 * kilohertz * bits / 8;
}

void write_details(rq_device_info *out, const cudaDeviceProp &card, Form form)
{
    const int driver = driver_version();
    snprintf(out->name, sizeof out->name, "%.*s", static_cast<int>(sizeof out->name - 1),
             card.name);
    snprintf(out->details, sizeof out->details,
             "compute capability %d.%d, %d SMs, %zu KB shared%s; driver for CUDA %d.%d, toolkit "
             "%d.%d; compute_%d%s as %s",
             card.major, card.minor, card.multiProcessorCount, card.sharedMemPerBlockOptin >> 10,
             card.integrated ? ", unified" : "", driver / 1000, driver % 1000 / 10,
             CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, form.architecture / 10,
             form.async_products ? "a" : "", has_machine_code(card) ? "machine code" : "PTX");
    if (!has_machine_code(card))
        snprintf(out->notice, sizeof out->notice,
                 "this build has no machine code for compute capability %d.%d, so the driver "
                 "compiles the kernels, which can take a minute; building again with a toolkit "
                 "that knows the card avoids that",
                 card.major, card.minor);
}

} // namespace

rq_status probe(rq_device_info *out, int number, rq_error *err)
{
    cudaDeviceProp card{};
    Form form{};
    RQ_TRY(find_card(card, form, number, err));
    size_t free_bytes = 0, total_bytes = 0;
    if (const cudaError_t result = cudaMemGetInfo(&free_bytes, &total_bytes))
        return explain(result, card, err);
    rq_host host;
    rq_host_describe(&host, "");
    /* The driver counts the page cache as used, though the system gives it up when asked. */
    if (card.integrated)
        free_bytes = host.free_bytes - std::min(host.free_bytes, SYSTEM_BYTES);

    *out = {};
    out->free_bytes = free_bytes - std::min(free_bytes, DRIVER_BYTES);
    out->preferred_rows = total_bytes >= LARGE_CARD_BYTES ? LARGE_CARD_ROWS : SMALL_CARD_ROWS;
    out->host_bytes = host.free_bytes;
    out->number = number;
    out->unified = card.integrated;
    out->bandwidth = peak_bandwidth(number);
    for (const char byte : card.uuid.bytes)
        out->identity = rq_mix64(out->identity + static_cast<uint8_t>(byte));
    cudaGetDeviceCount(&out->count);
    write_details(out, card, form);
    return RQ_OK;
}

rq_status describe_card(Card *out, const rq_backend_options &options, rq_error *err)
{
    cudaDeviceProp card{};
    Form form{};
    RQ_TRY(find_card(card, form, options.device_number, err));
    *out = {options.processors ? options.processors : card.multiProcessorCount,
            options.shared_memory ? options.shared_memory : card.sharedMemPerBlockOptin,
            form.async_products, form.overlaps()};
    if (out->processors > card.multiProcessorCount ||
        out->shared_bytes > card.sharedMemPerBlockOptin)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "the %s has %d multiprocessors and %zu bytes of shared memory, and can only "
                       "behave as a smaller card",
                       card.name, card.multiProcessorCount, card.sharedMemPerBlockOptin);
    out->shared_percent = static_cast<int>(100 * out->shared_bytes / card.sharedMemPerBlockOptin);
    if (out->shared_bytes < LEAST_SHARED_BYTES)
        return rq_fail(err, RQ_ERR_ARGUMENT, "the kernels need %zu bytes of shared memory or more",
                       LEAST_SHARED_BYTES);
    if (out->hopper && out->shared_bytes < card.sharedMemPerBlockOptin)
        return rq_fail(
            err, RQ_ERR_ARGUMENT,
            "the kernels for Hopper need its %zu bytes of shared memory; to behave as a "
            "card with less, build that card's kernels, with -DRORQUAL_CUDA_FORM=80 or 90",
            card.sharedMemPerBlockOptin);
    return RQ_OK;
}

} // namespace rq::cuda
