/* Where each weight goes in device memory, and in which form. */
#include "backend/cuda/weights/weights.cuh"

namespace rq::cuda
{
namespace
{

/* The released weights, in the products that are large beside their inputs. */
bool suits_fp8(rq_weight_role role, const Matrix &m)
{
    if (rq_is_routed(role))
        return m.codec == Codec::FP4;
    return m.codec == Codec::FP8 && !m.float_scales && (role == RQ_W_Q_B || role == RQ_W_OUT_B);
}

class Planner
{
public:
    Planner(Weights &weights, Arena &arena, const rq_network &network, bool exact)
        : w_(weights), arena_(arena), network_(network), exact_(exact)
    {
    }

    void *bytes(const void *from, size_t size)
    {
        rq_tensor source{};
        source.data = static_cast<const uint8_t *>(from);
        return add(Upload::BYTES, source, size);
    }

    void place(RoleMatrices &out, int layer, rq_weight_role first, rq_weight_role end)
    {
        for (int role = first; role < end; role++)
            if (!rq_is_routed(static_cast<rq_weight_role>(role)))
                out[role] = place(layer, static_cast<rq_weight_role>(role));
    }

    /* The origins are filled in later, at the end of `host_origins`. */
    LayerWeights layer(int index, const RoleMatrices &outside, int resident, const rq_slot_map *map)
    {
        LayerWeights l = {outside, rope_table(rq_plan_of_layer(&network_, index)->rope_rates)};
        place(l.roles, index, RQ_FIRST_LAYER_ROLE, RQ_FIRST_MODEL_ROLE);

        Arena within;
        for (const rq_weight_role role : EXPERT_ROLES)
            l.roles[role] = lay_out(within, index, role);
        l.resident = resident;
        l.slot_bytes = within.size();
        l.slots_at = arena_.take_bytes(resident * l.slot_bytes);
        for (int slot = 0; slot < resident; slot++)
            for (const rq_weight_role role : EXPERT_ROLES)
                add_matrix(l.slots_at + slot * l.slot_bytes,
                           tensor(index, role, map ? map->expert_in[slot] : slot), l[role]);

        const int experts = rq_experts_in_layer(&network_, index);
        w_.host_origins.resize(w_.host_origins.size() + experts);
        l.origins = static_cast<size_t *>(
            bytes(&*(w_.host_origins.end() - experts), experts * sizeof(size_t)));
        return l;
    }

private:
    const rq_tensor &tensor(int layer, rq_weight_role role, int expert = 0) const
    {
        return *rq_network_weight(&network_, layer, role, expert);
    }

    float magnitude(int layer, rq_weight_role role) const
    {
        return arena_.only_measures() || exact_ ? 1 : rq_magnitude(&network_, layer, role);
    }

    void *add(Upload::Kind kind, const rq_tensor &tensor, size_t size)
    {
        w_.uploads.push_back({kind, arena_.take_bytes(size), size, tensor});
        return reinterpret_cast<void *>(w_.uploads.back().to);
    }

    void add_matrix(size_t origin, const rq_tensor &tensor, const Matrix &m)
    {
        w_.uploads.push_back({Upload::MATRIX, origin, rq_tensor_bytes(&tensor), tensor, m});
    }

    Matrix lay_out(Arena &arena, int layer, rq_weight_role role) const
    {
        const rq_role_info &info = rq_roles[role];
        const rq_tensor &own = tensor(layer, role);
        const rq_type partner = info.partner ? tensor(layer, info.partner).type : own.type;
        const bool filed = exact_ || info.use == RQ_USE_TABLE;
        Matrix m =
            describe_matrix(own, filed ? Codec::AS_FILED : codec_for(own.type, partner, own.cols),
                            magnitude(layer, role));
        m.suits_fp8 = suits_fp8(role, m);
        m.at = arena.take_bytes(m.bytes());
        m.scales_at = arena.take_bytes(filed ? rq_tensor_scale_bytes(&own) : 0);
        return m;
    }

    /* The head's mixer has fewer controls than the others, and is padded with zeros to match. */
    Matrix place(int layer, rq_weight_role role)
    {
        const rq_tensor &t = tensor(layer, role);
        const rq_use use = rq_roles[role].use;
        Matrix m{};
        if (!t.data || use == RQ_USE_EMBEDDING)
            return m;
        if (use == RQ_USE_ON_DISK) {
            m.magnitude = magnitude(layer, role);
            return m;
        }
        if (use == RQ_USE_MIXER || use == RQ_USE_FLOATS || use == RQ_USE_ROUTES) {
            const size_t rows = use == RQ_USE_MIXER ? RQ_CONTROLS : t.rows;
            const size_t words = std::max<size_t>(rows * t.cols, RQ_CONTROLS);
            m.at = reinterpret_cast<size_t>(
                add(use == RQ_USE_ROUTES ? Upload::INTEGERS : Upload::FLOATS, t,
                    words * sizeof(uint32_t)));
            m.magnitude = use == RQ_USE_FLOATS ? magnitude(layer, role) : 1;
            return m;
        }
        m = lay_out(arena_, layer, role);
        add_matrix(0, t, m);
        return m;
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
    const rq_network &network_;
    bool exact_;
};

} // namespace

void Weights::plan(Arena &arena, const rq_network &network, const rq_backend_options &options,
                   const rq_placement *placement)
{
    const int count = rq_layers_and_stages(&network);
    const auto map = [&](int layer) { return placement ? &placement->layers[layer] : nullptr; };
    *this = {};
    model_layers = network.layer_count;
    /* Reserved, because uploads point into it as it grows. */
    host_origins.reserve(rq_all_experts(&network));
    Planner planner(*this, arena, network, options.exact);
    RoleMatrices outside{};
    planner.place(outside, RQ_NO_LAYER, RQ_FIRST_MODEL_ROLE, RQ_W_COUNT);
    for (int i = 0; i < count; i++)
        layers.push_back(planner.layer(
            i, outside, rq_resident_slots(&network, options.experts.on_host, i), map(i)));
    books = static_cast<const rq_codebooks *>(planner.bytes(&rq_codebook_tables, sizeof *books));
    rope_rates = static_cast<const float *>(
        planner.bytes(host_rope_rates.data(), host_rope_rates.size() * sizeof(float)));
    rope_tables = static_cast<int>(host_rope_rates.size() / RQ_ROPE_PAIRS);

    staging_at = arena.mark();
    size_t *next = host_origins.data();
    for (int i = 0; i < count; i++) {
        const int experts = rq_experts_in_layer(&network, i);
        for (int e = 0; e < experts; e++)
            *next++ = origin(i, placement ? map(i)->slot_of[e] : e);
        if (layers[i].resident < experts)
            staging_bytes =
                std::max(staging_bytes, origin(i, experts - 1) + layers[i].slot_bytes - staging_at);
    }
    arena.take_bytes(staging_bytes);
}

} // namespace rq::cuda
