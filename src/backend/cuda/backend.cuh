/* The CUDA back end's state. Its methods are the operations of backend/backend.h. */
#pragma once

#include <optional>

#include "backend/cuda/products.cuh"
#include "backend/cuda/recordings.cuh"
#include "backend/cuda/scratch.cuh"
#include "backend/cuda/weights.cuh"

namespace rq::cuda
{

class Backend : public rq_backend
{
public:
    /* device.cu */
    Backend(const rq_network &network, const rq_backend_options &options);
    ~Backend();
    rq_status open(rq_error *err);
    rq_status finish(rq_error *err);
    rq_host_traffic traffic() { return host_ ? host_->traffic() : rq_host_traffic{}; }
    int profile(rq_stage_time *out, int capacity) { return queue_.report(out, capacity); }

    /* step.cu */
    bool begin(const rq_batch *batch, int recipe);
    void end();
    void embed();
    void head(const int32_t *rows, int count);
    rq_status draw(int32_t *tokens, const rq_draw *draws, int count, rq_error *err);

    /* layer.cu */
    void mix(int layer, rq_mix_site site, bool write_back);
    void project(int layer);
    void store(int layer);
    void query(int layer);
    void select(int layer);
    void attend(int layer);
    void output_a(int layer);
    void output_b(int layer);
    void route(int layer);
    void experts_up(int layer);
    void experts_down(int layer);

    /* drafter.cu */
    void tap(int index);
    void join();
    void remember(int stage);

    /* guess.cu */
    rq_status guess(rq_guess *out, const rq_draw *draws, rq_error *err);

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
    void look_up_embeddings();
    void guess_slots(int first_span, const Drawing &drawing);
    uint8_t *cache_at(rq_cache_part part, int index) const;

    /* The head counts as one more layer. */
    int ratio(int layer) const
    {
        return layer < network_.layer_count ? network_.layers[layer].ratio : 0;
    }
    bool selecting(int layer) const;
    Operand act(rq_activation which, int layer = 0) const
    {
        return scratch_.operand(shape_, ratio(layer), which, path_)
            .for_magnitude(magnitudes_[which]);
    }
    /* The same, for an operation that is about to write values of that magnitude. */
    Operand output(rq_activation which, float magnitude, int layer = 0)
    {
        magnitudes_[which] = magnitude;
        return act(which, layer);
    }
    Product projection(const Matrix &weights, rq_activation from, rq_activation to, int layer = 0);
    Operand hidden(const ExpertWeights &weights, float limit, rq_activation which);
    float key_magnitude(int layer) const;
    Operand routed_output() const;
    Operand logit_rows() const { return {scratch_.logits, logit_pitch(shape_.vocab), Format::F32}; }
    Operand memo() const;
    Operand features(int tap) const;
    LayerState state(int layer) const;
    StoreArgs store_args(int layer) const;
    Product routed(const Matrix &weights, Operand input, Operand output, int picks_per_input) const;
    void multiply(const char *stage, const Products &products, int rows, Path path,
                  bool leads = false);
    void multiply_decode(const Products &products, int rows, bool leads);
    template <class Visit>
    void for_each_span(Visit visit) const;

    const rq_network &network_;
    const rq_shape &shape_;
    const rq_backend_options options_;
    rq_pool *pool_ = nullptr;
    Queue queue_;
    Recordings recordings_;

    DeviceMemory weight_memory_, scratch_memory_, tails_, pages_;
    size_t weight_bytes_ = 0, scratch_bytes_ = 0;
    Weights weights_;
    Scratch scratch_{};
    std::vector<rq_layer_cache> layer_caches_;
    rq_cache_sizes cache_sizes_{};
    std::optional<HostExperts> host_;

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
    rq_drafter_kind drafting_ = RQ_DRAFTER_NONE; /* whose batch it is */
    bool decoding_ = false, on_record_ = false;
    std::optional<Stage> held_; /* a stage that `leads`, until the next is launched with it */
    Magnitudes magnitudes_;
    int routed_parts_ = 0; /* of the output that awaits its write-back */
};

} // namespace rq::cuda
