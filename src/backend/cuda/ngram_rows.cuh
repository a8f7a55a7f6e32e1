/* Engram's tables stay on the host's disk. The rows that a batch needs are gathered in pinned
 * memory, where a kernel then reads them. */
#pragma once

#include "backend/cuda/runtime/arena.cuh"
#include "backend/cuda/runtime/queue.cuh"

extern "C" {
#include "backend/engram/reader.h"
}

namespace rq::cuda
{

class NgramRows
{
public:
    explicit NgramRows(Queue &queue) : queue_(queue) {}
    ~NgramRows();
    rq_status open(const rq_network &network, const rq_backend_options &options, rq_error *err);

    void expect(const rq_batch *batch) { rq_engram_expect(reader_, batch); }
    /* These wait for the disk. A failure is kept for the queue's `finish`. */
    void gather(int layer, const rq_batch *batch);
    void gather_all(const rq_batch *batch);

    /* [rows][lookups 256], for a kernel. */
    const void *of(int layer) const { return tables_[layer].rows; }
    /* Once that kernel has been launched. The next `gather` waits for it. */
    void release(int layer);

private:
    struct Table {
        uint8_t *rows; /* null if the layer has none */
        cudaEvent_t read;
    };

    Queue &queue_;
    rq_engram_reader *reader_ = nullptr;
    rq_type type_ = RQ_BF16;
    PinnedMemory memory_;
    std::vector<Table> tables_; /* by layer */
};

} // namespace rq::cuda
