/* Adding up the outputs of several ranks, through the collectives of rq_peers. */
#pragma once

#include "backend/cuda/primitives/operand.cuh"
#include "backend/cuda/runtime/arena.cuh"
#include "backend/cuda/runtime/queue.cuh"

namespace rq::cuda
{

/* This rank's part of a sublayer's output: each row of `dense`, plus `routed_parts` rows of
 * `routed`. The sum over all ranks replaces `dense`. */
struct RankOutput {
    Operand dense, routed;
    int routed_parts;

    RankOutput from_row(int row) const
    {
        return {dense.from_row(row), routed.from_row(row * routed_parts), routed_parts};
    }
};

class RankSums
{
public:
    static constexpr int MOST_CHUNKS = 4;

    /* A failure is kept in the queue. */
    RankSums(Queue &queue, rq_peers &peers, int width);
    ~RankSums();

    /* For up to RQ_DECODE_ROWS rows. Every rank adds the parts in the order of the ranks, so a
     * row's bits do not depend on the others. */
    void add_in_order(const RankOutput &output, int rows);

    /* For more. A chunk of rows travels on a stream of its own, and the queue's goes on
     * until it awaits that chunk. */
    void start_reducing(int chunk, const RankOutput &output, int rows);
    void await(int chunk);

private:
    void connect();
    void fold(Operand to, const RankOutput &output, int rows);
    void add(float *to, const float *parts, int values, int count);

    Queue &queue_;
    rq_peers &peers_;
    const int width_;
    bool connected_ = false;
    DeviceMemory memory_;
    float *sent_ = nullptr, *received_ = nullptr;
    cudaStream_t stream_ = nullptr;
    cudaEvent_t reduced_[MOST_CHUNKS] = {};
};

} // namespace rq::cuda
