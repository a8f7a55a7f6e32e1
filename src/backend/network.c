#include "backend/network.h"

#include <assert.h>

const rq_tensor *rq_network_weight(const rq_network *network, int layer, rq_weight_role role,
                                   int expert)
{
    if (role >= RQ_FIRST_DRAFT_ROLE)
        return &network->draft.weights[role];
    if (role >= RQ_FIRST_MODEL_ROLE)
        return &network->weights[role];
    if (!rq_is_routed(role))
        return &network->layers[layer].weights[role];
    const rq_expert *e = &network->layers[layer].experts[expert];
    return role == RQ_W_EXPERT_GATE ? &e->gate : role == RQ_W_EXPERT_UP ? &e->up : &e->down;
}

int rq_experts_before(const rq_network *network, int layer)
{
    int experts = 0;
    while (layer--)
        experts += rq_experts_in_layer(network, layer);
    return experts;
}

int rq_all_experts(const rq_network *network)
{
    return rq_experts_before(network, rq_layers_and_stages(network));
}

int rq_matrices_in_role(const rq_network *network, int layer, rq_weight_role role)
{
    return rq_is_routed(role) ? rq_experts_in_layer(network, layer) : 1;
}

static void visit_roles(const rq_network *network, int layer, rq_weight_role first,
                        rq_weight_role end, rq_weight_visitor visit, void *user)
{
    for (rq_weight_role role = first; role < end; role++)
        for (int expert = 0; expert < rq_matrices_in_role(network, layer, role); expert++) {
            const rq_tensor *tensor = rq_network_weight(network, layer, role, expert);
            if (tensor->data && rq_roles[role].use != RQ_USE_ON_DISK)
                visit(user, tensor, role);
        }
}

void rq_network_visit(const rq_network *network, rq_weight_visitor visit, void *user)
{
    for (int layer = 0; layer < rq_layers_and_stages(network); layer++)
        visit_roles(network, layer, RQ_FIRST_LAYER_ROLE, RQ_FIRST_MODEL_ROLE, visit, user);
    visit_roles(network, RQ_NO_LAYER, RQ_FIRST_MODEL_ROLE, RQ_W_COUNT, visit, user);
}

rq_network rq_network_slice(rq_layer *layers, const rq_network *network, int first, int count)
{
    rq_network slice = *network;
    slice.layers = layers;
    slice.layer_count = count;
    slice.draft = (rq_draft_network){0};
    for (int i = 0; i < count; i++) {
        layers[i] = network->layers[first + i];
        rq_layer_plan *plan = &layers[i].plan;
        int *const numbers[] = {&plan->layer, &plan->cache_from, &plan->selection_from};
        for (size_t n = 0; n < RQ_COUNT(numbers); n++) {
            assert(*numbers[n] == RQ_NO_LAYER || *numbers[n] >= first);
            *numbers[n] -= *numbers[n] == RQ_NO_LAYER ? 0 : first;
        }
    }
    return slice;
}

rq_row_counts rq_most_rows(const rq_network *network, int context)
{
    rq_row_counts most = {0};
    for (int layer = 0; layer < network->layer_count; layer++) {
        const rq_layer_plan *plan = rq_plan_of_layer(network, layer);
        const int visible = rq_visible_rows(plan, context - 1);
        most.visible = RQ_MAX(most.visible, visible);
        most.scored = RQ_MAX(most.scored, plan->top_k ? visible : 0);
        most.attended = RQ_MAX(most.attended, rq_attended_rows(plan, context - 1));
    }
    return most;
}
