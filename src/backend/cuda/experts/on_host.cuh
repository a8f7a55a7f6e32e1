/* Running with some of the routed experts on the host.
 *
 * Each has a place in the device's *staging buffer*, which holds one layer's. Mostly the picked
 * ones are *shared* out (relay.cuh): some cross the bus into their places, and the CPU computes the
 * rest. A long batch picks nearly all, with too many rows for the CPU, so the layer's cross *whole*
 * and need not wait for its routing. Their gate and `up` matrices are then replaced while the GPU
 * works on their `down` ones, and the other way round, so the bus never waits. */
#pragma once

#include "backend/cuda/experts/relay.cuh"
#include "backend/cuda/experts/uploader.cuh"

extern "C" {
#include "backend/offload/split.h"
}

namespace rq::cuda
{

/* On the device; all null if no expert is on the host. It must start as zeros. */
struct HostScratch {
    unsigned *counts; /* for each expert of each layer and stage, since the last review */
    bool *abandoned;
    uint8_t *landings;
    FetchMemory fetch;

    void plan(Arena &arena, const rq_network &network, const rq_backend_options &options);
};

class HostExperts
{
public:
    HostExperts(Queue &queue, const rq_network &network, const rq_backend_options &options,
                const Weights &weights);
    ~HostExperts();

    /* on_host.cu */
    /* First the slots are given out, for the weights' plan to follow. */
    rq_status assign_slots(rq_error *err);
    const rq_placement &placement() const { return placement_; }
    rq_status open(HostScratch scratch, rq_pool *pool, rq_progress progress, rq_error *err);
    /* Between steps, busy experts move in. */
    void review();
    void count(RouteArgs &args, int layer) const;
    rq_host_traffic traffic() const;

    /* sharing.cu */
    void begin(int rows, bool decoding, bool recorded);
    void expect(const rq_batch &batch);
    void end();
    /* Sleeps until a recorded step is over, which leaves the host all its cores. True if the step
     * was abandoned. */
    bool await_step();
    /* Whether some layer's experts cross during the step's other work. */
    bool sends_ahead() const;
    int host_slots(int layer) const
    {
        return placement_.layers[layer].experts - placement_.layers[layer].resident;
    }
    bool crosses_whole(int layer) const;
    /* Around the two products of a layer that has slots on the host; the second only if they cross
     * whole. If somebody will look between them, the CPU takes no part. */
    void before_up(int layer, const Routing &routing, Operand input, bool observed);
    void before_down(int layer);
    void after_down(int layer, const Routing &routing, Operand outputs);

private:
    enum Half { UP, DOWN };
    static constexpr int BATCH_SIZES = 11; /* each twice the last */
    static_assert(RQ_SHARED_ROWS == 1 << (BATCH_SIZES - 1));

    void add(int layer, int slot, size_t origin, Half half);
    void take_counts();
    void keep_failure(rq_status status, const rq_error &why);
    void send_origins(int layer);
    void swap(rq_swap slots);
    void rebalance(double seconds);
    void remember() const;

    void send_whole(int layer, Half half);
    Picks picks(int layer, const Routing &routing) const;
    rq_way_rates &rates() { return rates_[31 - __builtin_clz(rows_)]; }
    void learn(rq_way_rates &rates, rq_expert_way way, double work, double seconds) const;
    void split(const Question &question, bool observed);
    void send_split(const Question &question);
    void launch_fetch(int layer);
    void time_crossing();
    void compute(const Question &question);
    void answer();

    Queue &queue_;
    const rq_network &network_;
    const rq_backend_options &options_;
    const Weights &weights_;
    rq_placement placement_{};
    HostScratch scratch_{};
    std::unique_ptr<rq_host_experts, void (*)(rq_host_experts *)> experts_{nullptr,
                                                                           rq_host_experts_close};
    Uploader uploader_;
    Relay relay_;
    rq_host_traffic traffic_{};

    /* The current step. */
    int rows_ = 0;
    bool decoding_ = false, recorded_ = false, running_ = false;
    rq_status status_ = RQ_OK; /* of the CPU's part; a failure lasts */
    rq_error error_{};
    cudaEvent_t step_done_ = nullptr;
    cudaEvent_t staging_free_[2] = {}; /* the GPU no longer reads that half of them */
    int last_staged_ = 0;              /* the layer whose they were */

    /* The last layer that was shared out. How long its experts took to cross is known only later.
     */
    rq_pick_split split_{};
    bool computed_ = false; /* the CPU did its share while staging */
    rq_way_rates rates_[BATCH_SIZES];
    rq_way_rates *crossing_rates_ = nullptr; /* which are to learn it at the next question */
    cudaEvent_t crossing_[2] = {};           /* outside a recorded step, its start and its end */

    std::vector<uint32_t> counts_;
    int unreviewed_steps_ = 0;
    double reviewed_at_ = 0, remembered_at_ = 0;
    double credit_ = 0; /* the seconds that may go into swaps */
};

} // namespace rq::cuda
