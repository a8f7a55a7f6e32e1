/* Running with some of the routed experts on the host.
 *
 * A step of a few rows has the CPU compute them where they lie (relay.cuh). A larger batch would
 * use nearly all, so each layer's are *staged* on the GPU (uploader.cuh). Their gate and
 * `up` matrices are replaced while the GPU works on their `down` ones, and the other way round, so
 * the bus never waits and there need be room for only one layer. Between steps, busy experts move
 * in. */
#pragma once

#include "backend/cuda/experts/relay.cuh"
#include "backend/cuda/experts/uploader.cuh"

namespace rq::cuda
{

/* On the device; all null if no expert is on the host. It must start as zeros. */
struct HostScratch {
    unsigned *counts; /* for each expert of each layer and stage, since the last review */
    bool *abandoned;
    uint8_t *landings;

    void plan(Arena &arena, const rq_network &network, const rq_backend_options &options);
};

class HostExperts
{
public:
    HostExperts(Queue &queue, const rq_network &network, const rq_backend_options &options,
                const Weights &weights);
    ~HostExperts();

    /* First the slots are given out, for the weights' plan to follow. */
    rq_status assign_slots(rq_error *err);
    const rq_placement &placement() const { return placement_; }
    rq_status open(HostScratch scratch, rq_pool *pool, rq_progress progress, rq_error *err);

    /* Around a step. The CPU takes part only if nobody will look at what the experts compute. */
    void review();
    /* Only a step that can be run again is not `patient`: see relay.cuh. */
    void begin(int rows, bool unobserved, bool patient);
    void end();
    /* Sleeps until a step in which the CPU takes part is over, which leaves it all the cores. True
     * if the step was abandoned. */
    bool await_step();

    /* Around a layer's operations. */
    /* Otherwise they come over the bus, and a layer's two products cannot share a launch. */
    bool on_cpu() const { return on_cpu_; }
    void count(RouteArgs &args, int layer) const;
    void before_up(int layer, const Routing &routing, Operand input);
    void before_down(int layer);
    void after_down(int layer, const Routing &routing, Operand outputs);

    rq_host_traffic traffic() const { return {relay_.served(), swaps_}; }

private:
    enum Half { UP, DOWN };

    bool has_any(int layer) const
    {
        return placement_.layers[layer].resident < placement_.layers[layer].experts;
    }
    Picks picks(int layer, const Routing &routing) const;
    void send(int layer, int slot, size_t origin, Half half);
    void stage(int layer, Half half);
    void take_counts();
    void swap(rq_swap slots);
    void remember() const;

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

    int rows_ = 0;
    bool on_cpu_ = false, patient_ = false, running_ = false;
    cudaEvent_t step_done_ = nullptr;
    cudaEvent_t staging_free_[2] = {}; /* the GPU no longer reads that half of them */
    int last_staged_ = 0;              /* the layer whose they were */

    std::vector<uint32_t> counts_;
    int unreviewed_steps_ = 0;
    double reviewed_at_ = 0, remembered_at_ = 0;
    double credit_ = 0; /* the seconds that may go into swaps */
    uint64_t swaps_ = 0;
};

} // namespace rq::cuda
