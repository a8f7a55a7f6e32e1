#include "model/forward.h"

enum { RECIPE_NONE, RECIPE_ALL_LAYERS };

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

static void attention(pass *p, int layer)
{
    const rq_backend_ops *ops = p->be->ops;
    mix(p, layer, RQ_MIX_ATTENTION);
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
}

void rq_forward(rq_backend *be, const rq_network *network, const rq_batch *batch,
                const rq_observer *observer)
{
    pass p = {.be = be, .network = network, .observer = observer};
    if (!be->ops->begin(be, batch, observer ? RECIPE_NONE : RECIPE_ALL_LAYERS))
        enqueue_layers(&p);
    be->ops->end(be);
}
