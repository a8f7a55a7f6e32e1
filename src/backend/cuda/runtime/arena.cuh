/* Memory that is planned first and taken in one piece. */
#pragma once

#include <algorithm>
#include <memory>

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda
{

/* Hands out consecutive addresses. The same code measures a layout, from address 0, and then places
 * it, from the address of an allocation of that size. */
class Arena
{
public:
    static constexpr size_t ALIGNMENT = 256;

    explicit Arena(const void *start = nullptr)
        : start_(reinterpret_cast<size_t>(start)), next_(start_), end_(start_)
    {
    }

    size_t take_bytes(size_t bytes)
    {
        const size_t at = next_;
        next_ += RQ_ROUND_UP(bytes, ALIGNMENT);
        end_ = std::max(end_, next_);
        return at;
    }

    template <class T>
    T *take(size_t count)
    {
        return reinterpret_cast<T *>(take_bytes(count * sizeof(T)));
    }

    /* What is taken after a rewind shares its memory with what was taken since the mark. */
    size_t mark() const { return next_; }
    void rewind(size_t mark) { next_ = mark; }

    bool only_measures() const { return !start_; }
    size_t size() const { return end_ - start_; }

private:
    size_t start_, next_, end_;
};

template <cudaError_t (*RELEASE)(void *)>
struct Release {
    void operator()(uint8_t *memory) const { RELEASE(memory); }
};
using DeviceMemory = std::unique_ptr<uint8_t, Release<cudaFree>>;
using PinnedMemory = std::unique_ptr<uint8_t, Release<cudaFreeHost>>;

inline cudaError_t allocate(DeviceMemory &out, size_t bytes)
{
    uint8_t *memory = nullptr;
    const cudaError_t result = cudaMalloc(&memory, bytes);
    out.reset(memory);
    return result;
}

inline cudaError_t allocate(PinnedMemory &out, size_t bytes)
{
    uint8_t *memory = nullptr;
    const cudaError_t result = cudaMallocHost(&memory, bytes);
    out.reset(memory);
    return result;
}

} // namespace rq::cuda
