#include "model/costs.h"

#include "backend/cache.h"

typedef struct {
    rq_tensor_visitor visit;
    void *user;
} visitor;

static void visit_present(visitor v, const rq_tensor *tensor, rq_use use)
{
    if (tensor->data)
        v.visit(v.user, tensor, use);
}

static void visit_each(visitor v, const rq_tensor *const *tensors, size_t count, rq_use use)
{
    for (size_t i = 0; i < count; i++)
        visit_present(v, tensors[i], use);
}

static void visit_mixer(visitor v, const rq_mixer *mixer)
{
    const rq_tensor *const parts[] = {&mixer->fn, &mixer->base, &mixer->scale, &mixer->norm};
    visit_each(v, parts, RQ_COUNT(parts), RQ_USE_DENSE);
}

static void visit_compressor(visitor v, const rq_compressor *c)
{
    const rq_tensor *const parts[] = {&c->value, &c->gate, &c->norm};
    visit_each(v, parts, RQ_COUNT(parts), RQ_USE_DENSE);
    visit_present(v, &c->ape, RQ_USE_TABLE);
}

static void visit_expert(visitor v, const rq_expert *expert, rq_use use)
{
    const rq_tensor *const parts[] = {&expert->gate, &expert->up, &expert->down};
    visit_each(v, parts, RQ_COUNT(parts), use);
}

static void visit_layer(visitor v, const rq_layer *l, int experts)
{
    const rq_tensor *const dense[] = {
        &l->q_a,     &l->q_norm,        &l->q_b,    &l->kv,
        &l->kv_norm, &l->sinks,         &l->out_a,  &l->out_b,
        &l->index_q, &l->index_weights, &l->router, &l->router_bias,
    };
    visit_each(v, dense, RQ_COUNT(dense), RQ_USE_DENSE);
    visit_mixer(v, &l->attention_mixer);
    visit_mixer(v, &l->expert_mixer);
    visit_compressor(v, &l->compressor);
    visit_compressor(v, &l->index_compressor);
    visit_present(v, &l->token_routes, RQ_USE_TABLE);
    visit_expert(v, &l->shared, RQ_USE_DENSE);
    for (int i = 0; i < experts; i++)
        visit_expert(v, &l->experts[i], RQ_USE_EXPERT);
}

void rq_network_visit(const rq_network *network, rq_tensor_visitor visit, void *user)
{
    const visitor v = {visit, user};
    visit_present(v, &network->embedding, RQ_USE_TABLE);
    for (int i = 0; i < network->layer_count; i++)
        visit_layer(v, &network->layers[i], network->shape.experts);
    visit_mixer(v, &network->head_mixer);
    visit_present(v, &network->head, RQ_USE_HEAD);
}

static void add_to_totals(void *user, const rq_tensor *tensor, rq_use use)
{
    rq_weight_totals *totals = user;
    const double bytes = (double)rq_tensor_bytes(tensor);
    const double values = (double)tensor->rows * tensor->cols;
    totals->bytes[use] += bytes;
    totals->values[use] += values;
    totals->total_bytes += bytes;
    totals->total_values += values;
    totals->type_bytes[tensor->type] += bytes;
}

rq_weight_totals rq_network_weigh(const rq_network *network)
{
    rq_weight_totals totals = {0};
    rq_network_visit(network, add_to_totals, &totals);
    return totals;
}

rq_cost rq_context_cost(const rq_network *network, int position, bool exact)
{
    const rq_shape *shape = &network->shape;
    double attended = 0, scored = 0;
    for (int i = 0; i < network->layer_count; i++) {
        const int ratio = network->layers[i].ratio;
        const int compressed = ratio ? (position + 1) / ratio : 0;
        const bool selects = ratio == RQ_RATIO_INDEXED && compressed > shape->top_k;
        attended += RQ_MIN(position + 1, RQ_WINDOW) + (selects ? shape->top_k : compressed);
        scored += selects ? compressed : 0;
    }
    /* An attention row is multiplied twice, as key and as value. */
    return (rq_cost){
        .bytes =
            attended * rq_row_bytes(exact) + scored * (RQ_INDEX_CODE_BYTES + RQ_INDEX_SCALE_BYTES),
        .flops = 2 * (2 * attended * shape->heads * RQ_HEAD_DIM +
                      scored * shape->index_heads * RQ_INDEX_DIM),
    };
}
