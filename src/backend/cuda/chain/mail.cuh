/* Where a chain posts results, as posting.cuh describes: for its own later stages, and for the
 * hyper-connection after it, which then posts its own there too.
 *
 * Chains take four mailboxes in turn. A chain may still be reading the box of the one before it, so
 * it blanks the box before that. That box is next used two chains later. Whatever reads it then has
 * been admitted by the chain in between, which had waited for this one to end.
 */
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cuda/primitives/memory.cuh"
#include "backend/cuda/primitives/posting.cuh"
#include "backend/cuda/runtime/queue.cuh"

namespace rq::cuda::chain
{

/* What has been used of a mailbox. */
struct UsedBox {
    uint8_t *start;
    int bytes;

    /* All THREADS of all blocks call it, once the launches before this one have ended. */
    template <int THREADS>
    RQ_DEVICE void blank() const
    {
#pragma unroll 1
        for (int i = blockIdx.x * THREADS + threadIdx.x; i * sizeof(uint4) < bytes;
             i += gridDim.x * THREADS)
            reinterpret_cast<uint4 *>(start)[i] = {BLANK, BLANK, BLANK, BLANK};
    }
};

class Mailboxes
{
public:
    static constexpr int COUNT = 4;
    static constexpr int BOX_BYTES = 448 << 10; /* enough for Pro */
    static constexpr int BYTES = COUNT * BOX_BYTES;

    /* Before a run of launches that may be replayed after any other. */
    void open(Queue &queue, uint8_t *memory)
    {
        for (int i = 0; i < COUNT; i++)
            boxes_[i] = {memory + i * BOX_BYTES, 0};
        queue.check(cudaMemsetAsync(memory, BLANK & 0xFF, BYTES, queue.stream()));
    }

    /* Turns to the next box, for a chain. Returns what that chain must blank. */
    UsedBox turn()
    {
        std::rotate(boxes_.begin(), boxes_.begin() + 1, boxes_.end());
        return std::exchange(boxes_[2], {boxes_[2].start, 0});
    }

    /* Some of the current box. Chain's planning has seen to it that there is room. */
    template <class T = uint8_t>
    T *take(size_t bytes)
    {
        UsedBox &box = boxes_[0];
        const int at = std::exchange(box.bytes, box.bytes + RQ_ROUND_UP(bytes, CACHE_LINE));
        return reinterpret_cast<T *>(box.start + at);
    }

private:
    std::array<UsedBox, COUNT> boxes_{};
};

} // namespace rq::cuda::chain
