/* Decode steps, recorded as graphs. All that varies between two steps of one shape is in Rows. */
#pragma once

#include <algorithm>
#include <array>
#include <list>
#include <variant>

#include "backend/cuda/runtime/queue.cuh"

namespace rq::cuda
{

struct Embed {
};
struct SumExperts {
};
struct SumRanks {
};
using Operation =
    std::variant<Embed, rq_mix_args, rq_multiply_args, rq_store_args, rq_select_args,
                 rq_attend_args, rq_route_args, SumExperts, rq_tap_args, rq_join_args,
                 rq_remember_args, rq_store_index_args, rq_look_up_args, rq_recall_args, SumRanks>;

/* The root mean square that each activation is expected to have, from the weights that last wrote
 * it. It gives the activation's scale: see operand.cuh. */
using Magnitudes = std::array<float, RQ_ACT_COUNT>;

struct StepShape {
    int replay_key, rows;
    int reach; /* no row's position is higher */

    bool operator==(const StepShape &other) const
    {
        return replay_key == other.replay_key && rows == other.rows && reach == other.reach;
    }
};

class Recordings
{
public:
    ~Recordings()
    {
        while (!steps_.empty())
            forget_oldest();
    }

    /* True if the step is on record. Otherwise what is launched from now on is recorded. */
    bool begin(Queue &queue, StepShape shape)
    {
        const auto known = std::find_if(steps_.begin(), steps_.end(),
                                        [&](const Step &s) { return s.shape == shape; });
        if (known != steps_.end()) {
            steps_.splice(steps_.begin(), steps_, known);
            return true;
        }
        if (steps_.size() == MOST_STEPS)
            forget_oldest();
        steps_.push_front({shape});
        recording_ = true;
        queue.check(cudaStreamBeginCapture(queue.stream(), cudaStreamCaptureModeRelaxed));
        return false;
    }

    /* Those of the step that was begun last. */
    std::vector<Operation> &operations() { return steps_.front().operations; }

    /* Runs the step, and leaves `magnitudes` as its operations did. */
    void end(Queue &queue, Magnitudes &magnitudes)
    {
        Step &step = steps_.front();
        if (recording_) {
            cudaGraph_t graph = nullptr;
            if (queue.check(cudaStreamEndCapture(queue.stream(), &graph)))
                queue.check(cudaGraphInstantiate(&step.graph, graph));
            if (graph)
                cudaGraphDestroy(graph);
            step.stages = queue.stages();
            step.magnitudes = magnitudes;
            recording_ = false;
        }
        queue.stages() = step.stages;
        magnitudes = step.magnitudes;
        if (step.graph)
            queue.check(cudaGraphLaunch(step.graph, queue.stream()));
    }

private:
    /* A graph takes a few megabytes, and some milliseconds to record. */
    static constexpr size_t MOST_STEPS = 48;

    struct Step {
        StepShape shape;
        cudaGraphExec_t graph;
        std::vector<rq_stage_time> stages;
        Magnitudes magnitudes;
        std::vector<Operation> operations;
    };

    void forget_oldest()
    {
        if (steps_.back().graph)
            cudaGraphExecDestroy(steps_.back().graph);
        steps_.pop_back();
    }

    std::list<Step> steps_; /* the latest used first */
    bool recording_ = false;
};

} // namespace rq::cuda
