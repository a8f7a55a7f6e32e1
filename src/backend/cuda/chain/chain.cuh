/* A chain on the host, where it grows a stage at a time. Planning needs no GPU. */
#pragma once

#include "backend/cuda/chain/launch.cuh"

namespace rq::cuda::chain
{

/* When a stage of products may start. */
enum class Start {
    IN_TURN,
    EARLY, /* it needs nothing of the stage before, and a routing after it needs nothing of it */
};

class Chain
{
public:
    Chain(const Card &card, int rows, const rq_codebooks *books = nullptr);

    /* Each returns false, and changes nothing, if the stage cannot join. Routing never begins a
     * chain, since it has a kernel of its own. */
    bool add(const Products &products, Start start = Start::IN_TURN);
    bool add(const RouteArgs &args);

    /* Gives what was added last its place in the profile. */
    void time_as(Turn turn) { launch_.stages[first_added_].turn = turn; }

    const Launch &launch() const { return launch_; }
    int blocks() const { return blocks_; }
    size_t shared_bytes() const;

    /* In kernel.cu. `barrier` is as in Launch. */
    void run(Queue &queue, unsigned *barrier) const;

private:
    bool can_grow() const;
    void append(Work work, int needed_stages, int jobs = 0);
    void deal_last_stage(bool from_last_block);
    bool add_stage(const Products &products, Start start);
    bool shares_well(const Products &two) const;

    Card card_;
    Launch launch_{};
    int blocks_ = 0;
    int first_added_ = 0;    /* the stage with which the last addition began */
    int awaited_stages_ = 0; /* those whose results every block has, by the last wait */
    bool last_is_early_ = false;
};

} // namespace rq::cuda::chain
