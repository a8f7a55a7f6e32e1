#include "backend/operations/common.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "synth/random.h"

operation_settings settings;

rq_backend_options options_for(bool exact, int context, int tails)
{
    return (rq_backend_options){.exact = exact,
                                .profile = settings.time,
                                .max_rows = MAX_ROWS,
                                .context = context,
                                .tails = tails,
                                .pages = tails * RQ_CEIL_DIV(context, RQ_PAGE_TOKENS),
                                .processors = settings.processors,
                                .shared_memory = settings.shared_memory};
}

void open_twins(twins *t, const rq_network *network, bool exact, int context, int tails)
{
    twins_open(t, settings.device, network, options_for(exact, context, tails));
}

rq_model *synthetic(const char *name, int layers, int experts)
{
    rq_model *model;
    rq_error err;
    const rq_synthetic_spec spec = {name, layers, experts, .overlap_experts = true};
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    return model;
}

void report(twins *t, const char *name)
{
    print_message("%-18s %-7s worst error %.1e\n", name, t->options.exact ? "exact" : "default",
                  t->worst);
    settings.faults += t->faults;
    twins_close(t);
}

void needs_real(void)
{
    if (!settings.real)
        skip();
}

void needs_cuda(void)
{
    if (strcmp(settings.device->name, "cuda") != 0)
        skip();
}

static void retype(retyped *r, rq_tensor *tensor, rq_type type)
{
    *tensor = (rq_tensor){.type = type, .rows = tensor->rows, .cols = tensor->cols};
    tensor->scale_tile = type == RQ_FP8 && tensor->rows > tensor->cols ? 32 : 0; /* a mixture */
    void *storage = r->storage[r->stored++] = malloc(rq_tensor_bytes(tensor));
    assert_non_null(storage);
    rq_random_fill(tensor, storage, 1 / sqrtf((float)tensor->cols), r->stored);
}

void free_retyped(retyped *r)
{
    while (r->stored)
        free(r->storage[--r->stored]);
}

static void retype_expert(retyped *r, rq_expert *expert, rq_type type)
{
    retype(r, &expert->gate, type);
    retype(r, &expert->up, type);
    retype(r, &expert->down, type);
}

void retype_layer(retyped *r, const rq_network *from, rq_type type)
{
    *r = (retyped){.network = *from, .layer = from->layers[0]};
    r->network.layers = &r->layer;
    r->network.layer_count = 1;
    rq_layer *l = &r->layer;
    const rq_weight_role dense[] = {RQ_W_Q_A,   RQ_W_Q_B,    RQ_W_KV,          RQ_W_OUT_A,
                                    RQ_W_OUT_B, RQ_W_ROUTER, RQ_W_SHARED_GATE, RQ_W_SHARED_DOWN};
    for (size_t i = 0; i < RQ_COUNT(dense); i++)
        retype(r, &l->weights[dense[i]], type);
    /* Files do mix a gate and an up matrix, but only of GGUF's types. */
    retype(r, &l->weights[RQ_W_SHARED_UP], type == RQ_FP8 || type == RQ_FP4 ? type : RQ_Q4_K);
    memcpy(r->experts, l->experts, from->shape.experts * sizeof *l->experts);
    l->experts = r->experts;
    for (int e = 0; e < from->shape.experts; e++)
        retype_expert(r, &r->experts[e], type);
}
