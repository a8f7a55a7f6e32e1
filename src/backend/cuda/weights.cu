/* Where each weight goes in device memory, and in which form. */
#include "backend/cuda/weights.cuh"

namespace rq::cuda
{
namespace
{

class Planner
{
public:
    Planner(Weights &weights, Arena &arena, bool exact) : w_(weights), arena_(arena), exact_(exact)
    {
    }

    void *bytes(const void *from, size_t size)
    {
        rq_tensor source{};
        source.data = static_cast<const uint8_t *>(from);
        return add(Upload::BYTES, source, size);
    }

    const float *floats(const rq_tensor &tensor, size_t at_least = 0)
    {
        return static_cast<const float *>(
            add(Upload::FLOATS, tensor, sizeof(float) * std::max(values(tensor), at_least)));
    }

    NormWeights norm(const rq_tensor &tensor) { return {floats(tensor), magnitude(tensor)}; }

    Matrix dense(const rq_tensor &tensor, Codec codec)
    {
        const Matrix m = lay_out(arena_, tensor, codec, 1);
        add_matrix(0, tensor, m);
        return m;
    }

    Matrix dense(const rq_tensor &tensor)
    {
        return dense(tensor, codec_for(tensor.type, tensor.cols));
    }

    MixerWeights mixer(const rq_mixer &m)
    {
        return {{floats(m.fn, static_cast<size_t>(RQ_CONTROLS) * m.fn.cols),
                 floats(m.base, RQ_CONTROLS), floats(m.scale, 3), floats(m.norm)},
                magnitude(m.norm)};
    }

    /* The origins are filled in later, at the end of `host_origins`. */
    LayerWeights layer(const rq_layer &layer, int experts, int resident, const rq_seating *seating)
    {
        LayerWeights l{};
        l.rope_table = rope_table(layer.rope_rates);
        l.attention_mixer = mixer(layer.attention_mixer);
        l.q_a = dense(layer.q_a);
        l.kv = dense(layer.kv);
        l.compressor = compressor(layer.compressor);
        l.index_compressor = compressor(layer.index_compressor);
        l.index_weights = dense(layer.index_weights);
        l.q_norm = norm(layer.q_norm);
        l.kv_norm = norm(layer.kv_norm);
        l.q_b = dense(layer.q_b);
        l.index_q = dense(layer.index_q);
        l.sinks = floats(layer.sinks);
        l.out_a = dense(layer.out_a);
        l.out_b = dense(layer.out_b);
        l.expert_mixer = mixer(layer.expert_mixer);
        l.router = dense(layer.router);
        l.router_bias = floats(layer.router_bias);
        l.token_routes = static_cast<const int32_t *>(add(
            Upload::INTEGERS, layer.token_routes, sizeof(int32_t) * values(layer.token_routes)));
        l.shared = lay_out(arena_, layer.shared, 1);
        add_expert(0, layer.shared, l.shared);

        Arena within;
        l.routed = lay_out(within, layer.experts[0], experts);
        l.resident = resident;
        l.seat_bytes = within.size();
        l.seats_at = arena_.take_bytes(resident * l.seat_bytes);
        for (int seat = 0; seat < resident; seat++)
            add_expert(l.seats_at + seat * l.seat_bytes,
                       layer.experts[seating ? seating->expert_in[seat] : seat], l.routed);
        w_.host_origins.resize(w_.host_origins.size() + experts);
        l.origins = static_cast<size_t *>(
            bytes(&*(w_.host_origins.end() - experts), experts * sizeof(size_t)));
        return l;
    }

    DraftWeights draft(const rq_draft_network &d)
    {
        return {mixer(d.head_mixer), dense(d.state),
                dense(d.token),      dense(d.markov_in, Codec::AS_FILED),
                dense(d.markov_out), norm(d.state_norm),
                norm(d.token_norm),  floats(d.confidence)};
    }

private:
    static size_t values(const rq_tensor &tensor)
    {
        return static_cast<size_t>(tensor.rows) * tensor.cols;
    }

    void *add(Upload::Kind kind, const rq_tensor &tensor, size_t size)
    {
        if (!tensor.data)
            return nullptr;
        w_.uploads.push_back({kind, arena_.take_bytes(size), size, tensor});
        return reinterpret_cast<void *>(w_.uploads.back().to);
    }

    /* Of the same matrix in `experts` consecutive experts, which share one layout. */
    float magnitude(const rq_tensor &tensor, int experts = 1) const
    {
        return arena_.only_measures() || exact_ ? 1
                                                : rq_magnitude(&tensor, experts, sizeof(rq_expert));
    }

    Matrix lay_out(Arena &arena, const rq_tensor &tensor, Codec codec, int experts) const
    {
        if (!tensor.data)
            return {};
        Matrix m =
            describe_matrix(tensor, exact_ ? Codec::AS_FILED : codec, magnitude(tensor, experts));
        m.at = arena.take_bytes(m.bytes());
        m.scales_at =
            arena.take_bytes(m.codec == Codec::AS_FILED ? rq_tensor_scale_bytes(&tensor) : 0);
        return m;
    }

    ExpertWeights lay_out(Arena &arena, const rq_expert &first, int experts) const
    {
        const Codec common = codec_for(first.gate.type, first.up.type, first.gate.cols);
        return {lay_out(arena, first.gate, common, experts),
                lay_out(arena, first.up, common, experts),
                lay_out(arena, first.down, codec_for(first.down.type, first.down.cols), experts)};
    }

    void add_matrix(size_t origin, const rq_tensor &tensor, const Matrix &m)
    {
        if (tensor.data)
            w_.uploads.push_back({Upload::MATRIX, origin, rq_tensor_bytes(&tensor), tensor, m});
    }

    void add_expert(size_t origin, const rq_expert &expert, const ExpertWeights &layout)
    {
        add_matrix(origin, expert.gate, layout.gate);
        add_matrix(origin, expert.up, layout.up);
        add_matrix(origin, expert.down, layout.down);
    }

    CompressorWeights compressor(const rq_compressor &c)
    {
        return {dense(c.value), dense(c.gate), floats(c.ape), norm(c.norm)};
    }

    int rope_table(const float *rates)
    {
        std::vector<float> &tables = w_.host_rope_rates;
        for (size_t at = 0;; at += RQ_ROPE_PAIRS) {
            if (at == tables.size())
                tables.insert(tables.end(), rates, rates + RQ_ROPE_PAIRS);
            if (std::equal(rates, rates + RQ_ROPE_PAIRS, &tables[at]))
                return static_cast<int>(at / RQ_ROPE_PAIRS);
        }
    }

    Weights &w_;
    Arena &arena_;
    bool exact_;
};

} // namespace

void Weights::plan(Arena &arena, const rq_network &network, const rq_backend_options &options,
                   const rq_placement *placement)
{
    const int count = rq_layers_and_stages(&network), experts = network.shape.experts;
    const auto seating = [&](int layer) { return placement ? &placement->layers[layer] : nullptr; };
    *this = {};
    model_layers = network.layer_count;
    /* Reserved, because uploads point into it as it grows. */
    host_origins.reserve(static_cast<size_t>(count) * experts);
    Planner planner(*this, arena, options.exact);
    for (int i = 0; i < count; i++)
        layers.push_back(planner.layer(network.layers[i], experts,
                                       rq_resident_seats(&network, options.experts.on_host, i),
                                       seating(i)));
    head_mixer = planner.mixer(network.head_mixer);
    head = planner.dense(network.head);
    draft = planner.draft(network.draft);
    books = static_cast<const rq_codebooks *>(planner.bytes(&rq_codebook_tables, sizeof *books));
    rope_rates = static_cast<const float *>(
        planner.bytes(host_rope_rates.data(), host_rope_rates.size() * sizeof(float)));
    rope_tables = static_cast<int>(host_rope_rates.size() / RQ_ROPE_PAIRS);

    guests_at = arena.mark();
    for (int i = 0; i < count; i++) {
        for (int e = 0; e < experts; e++)
            host_origins[i * experts + e] = origin(i, placement ? seating(i)->seat_of[e] : e);
        if (layers[i].resident < experts)
            guest_bytes =
                std::max(guest_bytes, origin(i, experts - 1) + layers[i].seat_bytes - guests_at);
    }
    arena.take_bytes(guest_bytes);
}

} // namespace rq::cuda
