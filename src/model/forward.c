#include "model/forward.h"

enum { RECIPE_NONE, RECIPE_MODEL, RECIPE_MODEL_AND_TAPS, RECIPE_DRAFTER };

typedef struct {
    rq_backend *be;
    const rq_network *network;
    const rq_observer *observer;
    bool output_pending; /* a sublayer's output has not reached the streams yet */
} pass;

static void show(const pass *p, int layer, rq_activation which)
{
    if (p->observer)
        p->observer->ready(p->observer->user, p->be, layer, which);
}

/* One sublayer's write-back and the next one's blend are a single operation. */
static void mix(pass *p, int layer, rq_mix_site site)
{
    p->be->ops->mix(p->be, layer, site, p->output_pending);
    p->output_pending = false;
}

/* The streams hold the output of `layer`. */
static void tap(const pass *p, int layer)
{
    const rq_draft_network *draft = &p->network->draft;
    for (int i = 0; i < draft->tap_count; i++)
        if (draft->taps[i] == layer)
            p->be->ops->tap(p->be, i);
}

static void attention(pass *p, int layer)
{
    const rq_backend_ops *ops = p->be->ops;
    mix(p, layer, RQ_MIX_ATTENTION);
    if (layer < p->network->layer_count)
        tap(p, layer - 1);
    show(p, layer, RQ_ACT_INPUT);
    ops->project(p->be, layer);
    ops->store(p->be, layer);
    show(p, layer, RQ_ACT_LATENT);
    ops->query(p->be, layer);
    if (p->network->layers[layer].ratio == RQ_RATIO_INDEXED)
        ops->select(p->be, layer);
    ops->attend(p->be, layer);
    show(p, layer, RQ_ACT_HEADS);
    ops->output_a(p->be, layer);
    show(p, layer, RQ_ACT_GROUPS);
    ops->output_b(p->be, layer);
    p->output_pending = true;
}

static void experts(pass *p, int layer)
{
    const rq_backend_ops *ops = p->be->ops;
    mix(p, layer, RQ_MIX_EXPERTS);
    show(p, layer, RQ_ACT_INPUT);
    ops->route(p->be, layer);
    show(p, layer, RQ_ACT_SHARED_HIDDEN);
    ops->experts_up(p->be, layer);
    show(p, layer, RQ_ACT_PICKS);
    show(p, layer, RQ_ACT_HIDDEN);
    ops->experts_down(p->be, layer);
    p->output_pending = true;
}

static void enqueue_layers(pass *p)
{
    const int layers = p->network->layer_count;
    p->be->ops->embed(p->be);
    for (int layer = 0; layer < layers; layer++) {
        attention(p, layer);
        experts(p, layer);
        if (p->observer) {
            mix(p, layer, RQ_MIX_NONE);
            show(p, layer, RQ_ACT_STREAMS);
        }
    }
    mix(p, layers - 1, RQ_MIX_HEAD);
    show(p, layers, RQ_ACT_INPUT);
    tap(p, layers - 1);
}

/* A stage's window rows come from its input alone, so keeping up with the model runs no layer. */
static void update_drafter(pass *p)
{
    const rq_backend_ops *ops = p->be->ops;
    ops->join(p->be);
    if (p->network->draft.kind == RQ_DRAFTER_MTP)
        mix(p, p->network->layer_count, RQ_MIX_MEMO);
    for (int stage = p->network->layer_count; stage < rq_layers_and_stages(p->network); stage++)
        ops->remember(p->be, stage);
}

void rq_forward(rq_backend *be, const rq_network *network, const rq_batch *batch,
                const rq_observer *observer)
{
    pass p = {.be = be, .network = network, .observer = observer};
    const int recipe = network->draft.kind ? RECIPE_MODEL_AND_TAPS : RECIPE_MODEL;
    if (!be->ops->begin(be, batch, observer ? RECIPE_NONE : recipe)) {
        enqueue_layers(&p);
        if (network->draft.kind)
            update_drafter(&p);
    }
    be->ops->end(be);
}

/* MTP's own output takes the place of the model's state, for a further draft to start from. */
static void enqueue_stages(pass *p)
{
    const rq_backend_ops *ops = p->be->ops;
    const bool mtp = p->network->draft.kind == RQ_DRAFTER_MTP;
    const int end = rq_layers_and_stages(p->network);
    ops->embed(p->be);
    if (mtp) {
        ops->tap(p->be, RQ_TAP_TOKEN);
        ops->tap(p->be, RQ_TAP_STATE);
        ops->join(p->be);
    }
    for (int stage = p->network->layer_count; stage < end; stage++) {
        attention(p, stage);
        experts(p, stage);
    }
    mix(p, end - 1, RQ_MIX_HEAD);
    if (mtp)
        ops->tap(p->be, RQ_TAP_STATE);
}

void rq_forward_drafter(rq_backend *be, const rq_network *network, const rq_batch *batch)
{
    pass p = {.be = be, .network = network};
    if (!be->ops->begin(be, batch, RECIPE_DRAFTER))
        enqueue_stages(&p);
    be->ops->end(be);
}
