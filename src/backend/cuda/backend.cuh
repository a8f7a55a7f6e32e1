/* The CUDA back end's state. Its public methods are the operations of backend/backend.h.
 *
 * The operations of a step are first *collected* into a list. When the step ends, or somebody wants
 * to look at a result, the list is *lowered* to launches, with all of it in view. A decode step is
 * lowered once, into a graph. */
#pragma once

#include <optional>

#include "backend/cuda/chain/chain.cuh"
#include "backend/cuda/ngram_rows.cuh"
#include "backend/cuda/products/products.cuh"
#include "backend/cuda/rank_sums.cuh"
#include "backend/cuda/runtime/recordings.cuh"
#include "backend/cuda/scratch.cuh"
#include "backend/cuda/weights/weights.cuh"

namespace rq::cuda
{

class Backend : public rq_backend
{
public:
    /* device.cu */
    Backend(const rq_network &network, const rq_backend_options &options);
    ~Backend();
    rq_status open(rq_error *err);
    rq_status finish(rq_error *err) { return queue_.finish(err); }
    rq_host_traffic traffic() { return host_ ? host_->traffic() : rq_host_traffic{}; }
    int profile(rq_stage_time *out, int capacity) { return queue_.report(out, capacity); }

    void expect(const rq_batch *batch) { ngrams_.expect(batch); }

    /* step.cu */
    bool begin(const rq_batch *batch, int replay_key);
    void collect(const Operation &operation) { collected_.push_back(operation); }
    /* It comes before each call that is not `collect`, on whichever thread that is made. */
    void lower();
    void end();
    /* Waits for a step that has the CPU's help. It too comes before each call, but after `head`. */
    bool repeat_if_abandoned();
    void head(const int32_t *rows, int count);
    rq_status draw(int32_t *tokens, const rq_draw *draws, int count, rq_error *err);

    /* sum.cu */
    void sum();

    /* guess.cu */
    rq_status guess(rq_guess *out, const rq_guess_args *args, const rq_draw *draws, rq_error *err);

    /* transfer.cu */
    rq_status logits(float *out, int first, int count, rq_error *err);
    rq_status get(void *out, int layer, rq_activation which, rq_error *err);
    rq_status put(const void *in, int layer, rq_activation which, rq_error *err);
    void cache_read(void *out, rq_cache_range range);
    void cache_write(const void *in, rq_cache_range range);
    void cache_copy(rq_cache_part part, int to, int from);

    /* bandwidth.cu */
    rq_status bandwidth(double *out, rq_error *err);

private:
    rq_status take_memory(rq_error *err);
    rq_status load_weights(rq_error *err);
    size_t describe_rows(const rq_batch &batch);
    void look_up_embeddings(int first_row, int rows);
    void guess_slots(const rq_guess_args &args, int first_span, const Drawing &drawing);
    uint8_t *cache_at(rq_cache_part part, int index) const;

    /* Each launches one operation: step.cu, layer.cu, multiply.cu, engram.cu and drafter.cu. */
    void launch(Embed);
    void launch(const rq_mix_args &args);
    void launch(const rq_store_args &args);
    void launch(const rq_store_index_args &args);
    void launch(const rq_select_args &args);
    void launch(const rq_attend_args &args);
    void launch(const rq_route_args &args);
    void launch(SumExperts) { routed_parts_ = picks_per_row_; }
    void launch(const rq_multiply_args &args);
    void launch(const rq_look_up_args &args);
    void launch(const rq_recall_args &args);
    void launch(const rq_tap_args &args);
    void launch(const rq_join_args &args);
    void launch(const rq_remember_args &args);

    /* chain/lowering.cu. Whatever launches a kernel of its own must first end the chain. */
    void end_chain();
    void end_chain_for(MixArgs &mix);
    chain::Chain new_chain() const;
    void multiply_in_chain(const char *stage, const Products &products);
    bool launch_before_routing(const rq_multiply_args &args);
    bool launch_around_selection(const rq_multiply_args &args, const rq_select_args &select);
    size_t launch_reordered(size_t first);

    /* sum.cu */
    void launch(SumRanks);
    size_t launch_around_sum(size_t first);
    void launch_rows(const Operation &operation, int first, int count);
    RankOutput take_output();

    /* multiply.cu */
    Product resolve(const rq_layer_plan &plan, const rq_product &product, bool settled);
    Products resolve(const rq_multiply_args &args, bool settled);
    void name_stage(const char *name, const Products &products, int rows);
    void multiply(const char *stage, const Products &products, int rows, Path path);
    void before_products(const rq_multiply_args &args, bool observed);
    void after_products(const rq_multiply_args &args);
    bool groups_picks() const;
    /* Experts that cross the bus meanwhile need an SM now and then, to be rearranged. */
    bool gives_way() const { return host_ && host_->sends_ahead(); }

    const LayerWeights &weights(const rq_layer_plan &plan) const
    {
        return weights_.layers[plan.layer];
    }
    const Matrix &outside(rq_weight_role role) const { return weights_.layers[0][role]; }

    Operand act(rq_activation which, const rq_layer_plan &plan) const
    {
        return scratch_.operand(shape_, plan, which, path_).for_magnitude(magnitudes_[which]);
    }
    /* For the activations that are alike in all layers. */
    Operand act(rq_activation which) const { return act(which, *rq_plan_of_layer(&network_, 0)); }
    /* The same, for an operation that is about to write values of that magnitude. */
    Operand output(rq_activation which, const rq_layer_plan &plan, float magnitude)
    {
        magnitudes_[which] = magnitude;
        return act(which, plan);
    }
    Operand logit_rows() const { return {scratch_.logits, logit_pitch(shape_.vocab), Format::F32}; }
    Operand features(rq_tap_source source) const;
    float key_magnitude(const rq_layer_plan &plan) const;
    LayerState state(const rq_layer_plan &plan) const;
    StoreArgs store_args(const rq_store_args &args) const;
    template <class Visit>
    void for_each_span(Visit visit) const;

    const rq_network &network_;
    const rq_shape &shape_;
    const rq_backend_options options_;
    rq_pool *pool_ = nullptr;
    Queue queue_;
    Recordings recordings_;
    chain::Mailboxes mailboxes_;

    DeviceMemory weight_memory_, scratch_memory_, tails_, pages_;
    size_t weight_bytes_ = 0, scratch_bytes_ = 0;
    Weights weights_;
    Scratch scratch_{};
    std::vector<rq_layer_cache> layer_caches_;
    rq_cache_sizes cache_sizes_{};
    std::optional<HostExperts> host_;
    NgramRows ngrams_{queue_};
    std::optional<RankSums> ranks_;

    /* What the host writes for the device to read. */
    PinnedMemory pinned_memory_;
    int *row_words_ = nullptr;
    float *embedded_ = nullptr;
    uint8_t *draw_pinned_ = nullptr;
    rq_guess *guesses_ = nullptr;       /* but this one the device writes */
    cudaEvent_t inputs_read_ = nullptr; /* the device is done with the first two */

    /* The current batch. */
    const rq_batch *batch_ = nullptr;
    int rows_ = 0, reach_ = 0;
    double mean_position_ = 0;
    Path path_ = Path::DECODE;
    bool drafting_ = false, decoding_ = false, on_record_ = false, ngrams_gathered_ = false;
    std::vector<Operation> collected_;
    std::optional<chain::Chain> chain_; /* of the last few operations, and not launched yet */
    chain::Posted posted_input_{};      /* by the last launch */

    /* What the operations lowered so far have left. */
    Magnitudes magnitudes_;
    float feature_magnitudes_[RQ_TAP_PREVIOUS + 1] = {1, 1, 1};
    std::vector<rq_store_args> stores_; /* each layer's last, whose norms give its rows' size */
    std::vector<rq_weight_role> index_norms_; /* and the same for its index rows */
    bool routing_is_new_ = false; /* no later launch of products has waited for the picks */
    int picks_per_row_ = 0;       /* of the last routing */
    int routed_parts_ = 0;        /* of the output, that the next `mix` must add up */
};

} // namespace rq::cuda
