/* A layer's operations, as launches of kernels. */
#include <utility>

#include "backend/cuda/backend.cuh"
#include "backend/cuda/stream/launch.cuh"

namespace rq::cuda
{
namespace
{

/* For the profile: how many experts' weights a product reads if picks are spread evenly. */
double matrices_read(const Product &p, int rows)
{
    const double unpicked = p.routed() ? std::pow(1 - 1.0 * p.picks_per_row / p.experts, rows) : 0;
    return p.routed() ? p.experts * (1 - unpicked) : 1;
}

} // namespace

void Backend::multiply(const char *stage, const Products &products, int rows, Path path, bool leads)
{
    double bytes = 0, flops = 0;
    for (const Product &p : products) {
        bytes += matrices_read(p, rows) * static_cast<double>(p.weights.bytes() + p.up.bytes());
        flops += 2.0 * rows * std::max(p.picks_per_row, 1) * (p.weights.rows + p.up.rows) *
                 p.weights.cols;
    }
    queue_.stage(stage, bytes, flops);
    if (path == Path::EXACT) {
        for (const Product &p : products)
            exact_product(queue_, p, rows, weights_.books);
    } else if (path == Path::PREFILL) { /* with few rows, one product cannot fill the card */
        queue_.side_by_side(products.count, [&](int i) {
            matmul(queue_, products.items[i], rows, weights_.books);
        });
    } else {
        multiply_decode(products, rows, leads);
    }
}

/* A stage that leads can wait for the next one's launch, if nobody looks at its result in between.
 */
void Backend::multiply_decode(const Products &products, int rows, bool leads)
{
    using namespace stream;
    const Card &card = queue_.card();
    const std::optional<Stage> before = std::exchange(held_, std::nullopt);
    if (before) {
        if (auto both = plan_lone(card, rows, weights_.books, before->products, products)) {
            both->launch.barrier = scratch_.barrier;
            both->launch.second_turn = queue_.next_turn();
            return launch_lone(queue_, before->turn, *both);
        }
        launch_lone(queue_, before->turn, *plan_lone(card, rows, weights_.books, before->products));
    }
    const StagePlan plan = plan_stage(card, rows, weights_.books, products);
    if (leads && on_record_ && plan.is_one_launch()) {
        held_ = {products, queue_.next_turn()};
        return;
    }
    for (const CrowdPlan &crowd : plan.crowds)
        launch_crowd(queue_, crowd);
    for (const LonePlan &lone : plan.lones)
        launch_lone(queue_, queue_.next_turn(), lone);
    matvec(queue_, plan.rest, rows, weights_.books, plan.rest.count < products.count);
}

template <class Visit>
void Backend::for_each_span(Visit visit) const
{
    for (int i = 0, row = 0; i < batch_->span_count; row += batch_->spans[i++].rows)
        visit(Span{row, batch_->spans[i].rows, batch_->spans[i].position});
}

bool Backend::selecting(int layer) const
{
    return Keys(reach_, ratio(layer), shape_.top_k).selected;
}

Operand Backend::routed_output() const
{
    return {scratch_.routed_output, shape_.width, act(RQ_ACT_OUTPUT).format};
}

LayerState Backend::state(int layer) const
{
    const size_t table = weights_.layers[layer].rope_table;
    const auto factor_for = [&](float magnitude) {
        return power_of_two(-act(RQ_ACT_HEADS).for_magnitude(magnitude).exponent);
    };
    return {{scratch_.row_words},
            tails_.get(),
            pages_.get(),
            cache_sizes_.tail_bytes,
            cache_sizes_.page_bytes,
            layer_caches_[layer],
            ratio(layer),
            shape_.top_k,
            options_.exact,
            decoding_ ? nullptr : scratch_.fresh_rows,
            act(RQ_ACT_SELECTION).row<int32_t>(0),
            scratch_.turns + table * options_.max_rows * RQ_ROPE_PAIRS,
            weights_.rope_rates + table * RQ_ROPE_PAIRS,
            factor_for(key_magnitude(layer)),
            factor_for(weights_.layers[layer].index_compressor.norm.magnitude),
            queue_.faults()};
}

float Backend::key_magnitude(int layer) const
{
    const LayerWeights &w = weights_.layers[layer];
    return std::max(w.kv_norm.magnitude, ratio(layer) ? w.compressor.norm.magnitude : 0);
}

Product Backend::projection(const Matrix &weights, rq_activation from, rq_activation to, int layer)
{
    return dense(weights, act(from), output(to, weights.gain() * magnitudes_[from], layer));
}

/* The output of a SwiGLU of the input. */
Operand Backend::hidden(const ExpertWeights &weights, float limit, rq_activation which)
{
    const float input = magnitudes_[RQ_ACT_INPUT];
    return output(which, std::min(weights.gate.gain() * input, limit) *
                             std::min(weights.up.gain() * input, limit));
}

void Backend::mix(int layer, rq_mix_site site, bool write_back)
{
    const LayerWeights &w = weights_.layers[layer];
    const MixerWeights head =
        layer < network_.layer_count ? weights_.head_mixer : weights_.draft.head_mixer;
    const MixerWeights mixers[] = {w.attention_mixer, w.expert_mixer, head, {}, w.attention_mixer};
    const Operand input = site == RQ_MIX_MEMO   ? memo()
                          : site == RQ_MIX_NONE ? Operand{}
                                                : output(RQ_ACT_INPUT, mixers[site].magnitude);
    cuda::mix(queue_, {act(RQ_ACT_STREAMS).row<float>(0), act(RQ_ACT_CONTROLS).row<float>(0),
                       scratch_.mix_sums, input, act(RQ_ACT_OUTPUT), routed_output(), routed_parts_,
                       write_back, mixers[site].mixer, rows_, shape_.width,
                       shape_.sinkhorn_iterations, shape_.norm_eps, shape_.mix_eps});
}

void Backend::project(int layer)
{
    const LayerWeights &w = weights_.layers[layer];
    const Operand input = act(RQ_ACT_INPUT);
    Products products;
    const auto add_compressor = [&](const CompressorWeights &c, Operand pool) {
        products.add(dense(c.value, input, pool));
        products.add(dense(c.gate, input, pool.from_col(c.value.rows)));
    };
    if (ratio(layer))
        add_compressor(w.compressor, act(RQ_ACT_POOL, layer));
    if (ratio(layer) == RQ_RATIO_INDEXED) {
        add_compressor(w.index_compressor, act(RQ_ACT_INDEX_POOL, layer));
        products.add(dense(w.index_weights, input, act(RQ_ACT_INDEX_WEIGHTS, layer)));
    }
    products.add(dense(w.q_a, input, act(RQ_ACT_RAW_LATENT)));
    products.add(dense(w.kv, input, act(RQ_ACT_RAW_KV)));
    multiply("projections", products, rows_, path_);
}

StoreArgs Backend::store_args(int layer) const
{
    const LayerWeights &w = weights_.layers[layer];
    const auto floats = [&](rq_activation which) { return act(which, layer).row<float>(0); };
    return {state(layer),
            act(RQ_ACT_LATENT),
            floats(RQ_ACT_RAW_LATENT),
            w.q_norm.values,
            floats(RQ_ACT_RAW_KV),
            w.kv_norm.values,
            {floats(RQ_ACT_POOL), w.compressor.ape, w.compressor.norm.values},
            {floats(RQ_ACT_INDEX_POOL), w.index_compressor.ape, w.index_compressor.norm.values},
            shape_.q_rank,
            shape_.norm_eps};
}

void Backend::store(int layer)
{
    const int values = shape_.q_rank + RQ_HEAD_DIM + act(RQ_ACT_POOL, layer).stride +
                       act(RQ_ACT_INDEX_POOL, layer).stride;
    queue_.stage("cache rows", 1.0 * rows_ * values * sizeof(float));
    magnitudes_[RQ_ACT_LATENT] = weights_.layers[layer].q_norm.magnitude;
    cuda::store(queue_, store_args(layer), rows_);
}

void Backend::query(int layer)
{
    const LayerWeights &w = weights_.layers[layer];
    Products products;
    if (selecting(layer))
        products.add(projection(w.index_q, RQ_ACT_LATENT, RQ_ACT_INDEX_QUERIES, layer));
    products.add(projection(w.q_b, RQ_ACT_LATENT, RQ_ACT_QUERIES));
    multiply("queries", products, rows_, path_);
}

void Backend::select(int layer)
{
    if (!selecting(layer))
        return;
    const IndexArgs args = {state(layer),
                            act(RQ_ACT_INDEX_QUERIES, layer).unscaled(),
                            act(RQ_ACT_INDEX_WEIGHTS, layer),
                            scratch_.index_queries,
                            scratch_.index_weights,
                            static_cast<float *>(scratch_.work),
                            scratch_.score_capacity,
                            scratch_.winner_scores,
                            scratch_.winner_rows,
                            act(RQ_ACT_SELECTION).row<int32_t>(0),
                            shape_.index_heads};
    round_index_queries(queue_, args, rows_);
    if (decoding_)
        select_decode(queue_, args, rows_, reach_, mean_position_);
    else
        for_each_span([&](Span span) { select_prefill(queue_, args, span); });
}

void Backend::attend(int layer)
{
    constexpr float INVERSE_ROOT_DIM = 0.04419417382415922F; /* 1 / sqrt(512) */
    const Operand queries = act(RQ_ACT_QUERIES), heads = output(RQ_ACT_HEADS, key_magnitude(layer));
    const AttendArgs args = {state(layer),
                             queries.unscaled(),
                             weights_.layers[layer].sinks,
                             shape_.heads,
                             std::ldexp(shape_.norm_eps, -2 * queries.exponent),
                             std::ldexp(INVERSE_ROOT_DIM * LOG2_E, heads.exponent),
                             scratch_.work};
    const double keys =
        1.0 * rows_ * Keys(static_cast<int>(mean_position_), ratio(layer), shape_.top_k).count;
    const double query_bytes = 2.0 * rows_ * args.queries.stride * args.queries.value_bytes();
    queue_.stage("attention", query_bytes + (decoding_ ? keys * rq_row_bytes(options_.exact) : 0),
                 4 * keys * shape_.heads * RQ_HEAD_DIM);
    if (path_ == Path::EXACT)
        attend_exact(queue_, args, rows_);
    else if (path_ == Path::DECODE)
        attend_decode(queue_, args, rows_,
                      drafting_ ? RQ_WINDOW_SLOTS : Keys(reach_, ratio(layer), shape_.top_k).count);
    else
        for_each_span([&](Span span) { attend_prefill(queue_, args, span); });
    if (!decoding_)
        commit(queue_, store_args(layer), rows_);
}

void Backend::output_a(int layer)
{
    Product p = projection(weights_.layers[layer].out_a, RQ_ACT_HEADS, RQ_ACT_GROUPS);
    p.group_rows = shape_.group_rank;
    multiply("output A", {p}, rows_, path_, true);
}

void Backend::output_b(int layer)
{
    const Product p = dense(weights_.layers[layer].out_b, act(RQ_ACT_GROUPS), act(RQ_ACT_OUTPUT));
    multiply("output B", {p}, rows_, path_);
    routed_parts_ = 0;
}

void Backend::route(int layer)
{
    const LayerWeights &w = weights_.layers[layer];
    Products products;
    products.add(dense(w.router, act(RQ_ACT_INPUT), act(RQ_ACT_ROUTER)));
    const float limit = network_.layers[layer].shared_swiglu_limit;
    products.add({w.shared.gate, w.shared.up, limit, act(RQ_ACT_INPUT),
                  hidden(w.shared, limit, RQ_ACT_SHARED_HIDDEN)});
    multiply("router, shared up", products, rows_, path_);
}

Product Backend::routed(const Matrix &weights, Operand input, Operand output,
                        int picks_per_input) const
{
    Product p = dense(weights, input, output);
    p.routing = scratch_.routing;
    p.picks_per_row = shape_.experts_used;
    p.picks_per_input = picks_per_input;
    p.experts = shape_.experts;
    p.grouped = path_ != Path::DECODE || should_group(rows_, shape_.experts_used, queue_.card());
    return p;
}

void Backend::experts_up(int layer)
{
    const LayerWeights &w = weights_.layers[layer];
    const float limit = network_.layers[layer].swiglu_limit;
    Product up = routed(w.routed.gate, act(RQ_ACT_INPUT), hidden(w.routed, limit, RQ_ACT_HIDDEN),
                        shape_.experts_used);
    up.up = w.routed.up;
    up.limit = limit;

    const int bundle_size = path_ == Path::PREFILL ? matmul_bundle(up, rows_)
                            : path_ == Path::EXACT ? EXACT_BUNDLE
                            : up.grouped           ? STREAM_BUNDLE
                                                   : 1;
    queue_.stage("routing");
    RouteArgs args = {scratch_.routing, act(RQ_ACT_ROUTER),   w.router_bias,  w.token_routes,
                      w.origins,        {scratch_.row_words}, shape_.experts, shape_.experts_used,
                      bundle_size,      shape_.route_scale,   queue_.faults()};
    if (host_)
        host_->count(args, layer);
    cuda::route(queue_, args, rows_);
    if (host_)
        host_->before_up(layer, scratch_.routing, act(RQ_ACT_INPUT));
    multiply("experts up", {up}, rows_, path_, true);
}

void Backend::experts_down(int layer)
{
    const LayerWeights &w = weights_.layers[layer];
    Product down = routed(w.routed.down, act(RQ_ACT_HIDDEN), routed_output(), 1);
    down.weighted = down.settled = true;
    Products products;
    products.add(down);
    products.add(dense(w.shared.down, act(RQ_ACT_SHARED_HIDDEN), act(RQ_ACT_OUTPUT)));
    if (host_)
        host_->before_down(layer);
    multiply("experts down", products, rows_, path_);
    if (host_)
        host_->after_down(layer, scratch_.routing, routed_output());
    routed_parts_ = shape_.experts_used;
}

} // namespace rq::cuda
