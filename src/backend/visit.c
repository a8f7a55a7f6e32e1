#include "backend/visit.h"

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

static void visit_draft(visitor v, const rq_draft_network *d)
{
    const rq_tensor *const dense[] = {&d->state,      &d->state_norm, &d->token,
                                      &d->token_norm, &d->markov_out, &d->confidence};
    visit_each(v, dense, RQ_COUNT(dense), RQ_USE_DENSE);
    visit_mixer(v, &d->head_mixer);
    visit_present(v, &d->markov_in, RQ_USE_TABLE);
}

void rq_network_visit(const rq_network *network, rq_tensor_visitor visit, void *user)
{
    const visitor v = {visit, user};
    visit_present(v, &network->embedding, RQ_USE_TABLE);
    for (int i = 0; i < rq_layers_and_stages(network); i++)
        visit_layer(v, &network->layers[i], network->shape.experts);
    visit_mixer(v, &network->head_mixer);
    visit_present(v, &network->head, RQ_USE_HEAD);
    visit_draft(v, &network->draft);
}
