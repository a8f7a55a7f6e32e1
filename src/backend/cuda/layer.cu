/* A layer's operations other than its products, as launches of kernels. */
#include <utility>

#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

/* None for a drafter's stage: its guesses are checked, so its NaN can only cost time. */
Faults *faults_of(const Queue &queue, const rq_network &network, const rq_layer_plan &plan)
{
    return plan.layer < network.layer_count ? queue.faults() : nullptr;
}

} // namespace

template <class Visit>
void Backend::for_each_span(Visit visit) const
{
    for (int i = 0, row = 0; i < batch_->span_count; row += batch_->spans[i++].rows)
        visit(Span{row, batch_->spans[i].rows, batch_->spans[i].position});
}

float Backend::key_magnitude(const rq_layer_plan &plan) const
{
    const float window = weights(plan)[stores_[plan.layer].window_norm].magnitude;
    if (!plan.ratio)
        return window;
    const int source = plan.cache_from;
    return std::max(window, weights_.layers[source][stores_[source].compressor.norm].magnitude);
}

LayerState Backend::state(const rq_layer_plan &plan) const
{
    const size_t table = weights(plan).rope_table;
    const int source = plan.ratio ? plan.cache_from : plan.layer;
    const rq_layer_cache &at = layer_caches_[plan.layer];
    const auto factor_for = [&](float magnitude) {
        return power_of_two(-act(RQ_ACT_HEADS).for_magnitude(magnitude).exponent);
    };
    return {{scratch_.row_words},
            tails_.get(),
            pages_.get(),
            cache_sizes_.tail_bytes,
            cache_sizes_.page_bytes,
            at,
            rq_stored_row_bytes(at.format),
            rq_stored_row_bytes(at.compressed_format),
            Compression(plan),
            options_.exact,
            decoding_ ? nullptr : scratch_.fresh_rows,
            act(RQ_ACT_SELECTION).row<int32_t>(0),
            scratch_.turns + table * options_.max_rows * RQ_ROPE_PAIRS,
            weights_.rope_rates + table * RQ_ROPE_PAIRS,
            factor_for(key_magnitude(plan)),
            factor_for(weights_.layers[source][index_norms_[source]].magnitude),
            faults_of(queue_, network_, plan)};
}

void Backend::launch(const rq_mix_args &args)
{
    const LayerWeights &w = weights(*args.plan);
    const rq_mixer &m = args.mixer;
    const Mixer mixer = {w.values(m.fn), w.values(m.base), w.values(m.scale), w.values(m.norm)};
    const Operand input = m.norm ? output(args.to, *args.plan, w[m.norm].magnitude) : Operand{};
    MixArgs all = {act(RQ_ACT_STREAMS).row<float>(0),
                   act(RQ_ACT_CONTROLS).row<float>(0),
                   scratch_.last_pre,
                   scratch_.mix_sums,
                   input,
                   act(RQ_ACT_OUTPUT),
                   act(RQ_ACT_EXPERT_OUTPUTS),
                   std::exchange(routed_parts_, 0),
                   args.write_back,
                   mixer,
                   args.blend,
                   rows_,
                   shape_.width,
                   shape_.sinkhorn_iterations,
                   shape_.norm_eps,
                   shape_.mix_eps};
    end_chain_for(all);
    mix(queue_, all);
}

StoreArgs Backend::store_args(const rq_store_args &args) const
{
    const LayerWeights &w = weights(*args.plan);
    const auto floats = [&](rq_activation which) { return act(which, *args.plan).row<float>(0); };
    const auto compressor = [&](rq_activation pool, rq_compressor c) {
        return Compressor{floats(pool), w.values(c.ape), w.values(c.norm)};
    };
    return {state(*args.plan),
            act(RQ_ACT_LATENT),
            floats(RQ_ACT_RAW_LATENT),
            w.values(args.latent_norm),
            floats(RQ_ACT_RAW_KV),
            w.values(args.window_norm),
            compressor(RQ_ACT_POOL, args.compressor),
            compressor(RQ_ACT_INDEX_POOL, args.index_compressor),
            act(RQ_ACT_POOLED, *args.plan),
            shape_.q_rank,
            shape_.norm_eps,
            path_ == Path::DECODE && rq_selects(args.plan)};
}

void Backend::launch(const rq_store_args &args)
{
    const rq_layer_plan &plan = *args.plan;
    const int values = shape_.q_rank + RQ_HEAD_DIM + act(RQ_ACT_POOL, plan).stride +
                       act(RQ_ACT_INDEX_POOL, plan).stride;
    stores_[plan.layer] = args;
    index_norms_[plan.layer] = args.index_compressor.norm;
    magnitudes_[RQ_ACT_LATENT] = weights(plan)[args.latent_norm].magnitude;
    magnitudes_[RQ_ACT_POOLED] = weights(plan)[args.compressor.norm].magnitude;
    queue_.stage("cache rows", 1.0 * rows_ * values * sizeof(float));
    store(queue_, store_args(args), rows_);
    if (args.updates_tails && !decoding_)
        commit(queue_, store_args(args), rows_);
}

void Backend::launch(const rq_store_index_args &args)
{
    const rq_layer_plan &plan = *args.plan;
    index_norms_[plan.layer] = args.norm;
    queue_.stage("cache rows", 1.0 * rows_ * RQ_INDEX_DIM * sizeof(float));
    store_index(queue_,
                {state(plan), act(RQ_ACT_RAW_INDEX_ROW, plan).row<float>(0),
                 weights(plan).values(args.norm), shape_.norm_eps},
                rows_);
}

void Backend::launch(const rq_remember_args &args)
{
    commit(queue_, store_args({args.plan, RQ_W_NONE, args.window_norm}), rows_);
}

void Backend::launch(const rq_select_args &args)
{
    const rq_layer_plan &plan = *args.plan;
    const IndexArgs index = {scratch_.index,
                             state(plan),
                             act(RQ_ACT_INDEX_QUERIES, plan).unscaled(),
                             act(RQ_ACT_INDEX_WEIGHTS, plan),
                             act(RQ_ACT_SELECTION).row<int32_t>(0),
                             act(RQ_ACT_CANDIDATES).row<int32_t>(0),
                             shape_.index_heads};
    round_index_queries(queue_, index, rows_);
    if (decoding_)
        select_decode(queue_, index, rows_, reach_, mean_position_);
    else
        for_each_span([&](Span span) { select_prefill(queue_, index, span); });
}

void Backend::launch(const rq_attend_args &args)
{
    constexpr float INVERSE_ROOT_DIM = 0.04419417382415922F; /* 1 / sqrt(512) */
    const rq_layer_plan &plan = *args.plan;
    const Operand queries = act(RQ_ACT_QUERIES);
    const Operand heads = output(RQ_ACT_HEADS, plan, key_magnitude(plan));
    const int exponent = heads.exponent + (plan.normalises_queries ? 0 : queries.exponent);
    const AttendArgs attend = {state(plan),
                               queries.unscaled(),
                               weights(plan).values(args.sinks),
                               shape_.heads,
                               plan.normalises_queries,
                               rq_selects(&plan),
                               std::ldexp(shape_.norm_eps, -2 * queries.exponent),
                               std::ldexp(INVERSE_ROOT_DIM * LOG2_E, exponent),
                               scratch_.work};
    const Compression &compression = attend.state.plan;
    const double keys = 1.0 * rows_ * Keys(static_cast<int>(mean_position_), compression).count;
    const double query_bytes = 2.0 * rows_ * queries.stride * queries.value_bytes();
    const double key_bytes = decoding_ ? keys * attend.state.compressed_bytes : 0;
    queue_.stage("attention", query_bytes + key_bytes, 4 * keys * shape_.heads * RQ_HEAD_DIM);
    if (path_ == Path::EXACT)
        attend_exact(queue_, attend, rows_);
    else if (path_ == Path::DECODE)
        attend_decode(queue_, attend, rows_,
                      drafting_ ? RQ_WINDOW_SLOTS : Keys(reach_, compression).count);
    else
        for_each_span([&](Span span) { attend_prefill(queue_, attend, span, gives_way()); });
    if (!decoding_)
        commit(queue_, store_args(stores_[plan.layer]), rows_);
}

void Backend::launch(const rq_route_args &args)
{
    const LayerWeights &w = weights(*args.plan);
    const int experts = rq_experts_of(&shape_, args.plan);
    picks_per_row_ = rq_experts_used_of(&shape_, args.plan);
    const int bundle_size = path_ == Path::PREFILL ? matmul_bundle(rows_ * picks_per_row_, experts)
                            : path_ == Path::EXACT ? EXACT_BUNDLE
                            : groups_picks()       ? DECODE_BUNDLE
                                                   : 1;
    RouteArgs routing = {scratch_.routing,
                         act(RQ_ACT_ROUTER, *args.plan),
                         w.values(args.bias),
                         w.values<int32_t>(args.table),
                         w.origins,
                         {scratch_.row_words},
                         experts,
                         picks_per_row_,
                         bundle_size,
                         shape_.route_scale,
                         faults_of(queue_, network_, *args.plan)};
    if (host_)
        host_->count(routing, args.plan->layer);
    if (!chain_ || !chain_->add(routing)) {
        end_chain();
        queue_.stage("routing");
        route(queue_, routing, rows_);
    }
    routing_is_new_ = true;
}

} // namespace rq::cuda
