#include "measure/reference.h"

#include <math.h>
#include <stdlib.h>

#include "model/forward.h"

/* How many values share a scale. These are the coarsest that any back end takes. */
enum { DENSE_BLOCK = 32, ROUTED_BLOCK = 256, LARGEST_INTEGER = 127 };

typedef struct {
    const rq_network *network;
    const rq_trial_prompt *prompt;
    const rq_plan *plan;
    rq_backend *be;
    int32_t *pages;
    float *values; /* room for any activation of the whole prompt, or for the head's logits */
    bool rounds;
    rq_progress progress;
    int layers_done;
} reference_pass;

double rq_reference_error(const rq_reference *reference, int token, const float *logits)
{
    const int vocab = reference->vocab;
    const float *wanted = reference->logits + (size_t)token * vocab;
    double sum = 0, squares = 0, error_sum = 0, error_squares = 0;
    for (int i = 0; i < vocab; i++) {
        const double error = (double)logits[i] - wanted[i];
        sum += wanted[i];
        squares += (double)wanted[i] * wanted[i];
        error_sum += error;
        error_squares += error * error;
    }
    const double distance = fabs(error_squares - error_sum * error_sum / vocab);
    const double error = distance == 0 ? 0 : sqrt(distance / (squares - sum * sum / vocab));
    return isfinite(error) ? error : INFINITY;
}

static void round_block(float *values, int count)
{
    float largest = 0;
    for (int i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    const float step = largest / LARGEST_INTEGER;
    for (int i = 0; step > 0 && i < count; i++)
        values[i] = rintf(values[i] / step) * step;
}

/* The CPU's `get` and `put` fail only on values that are not finite, which the logits show too. */
static void observe(void *user, rq_backend *be, int layer, rq_site site)
{
    reference_pass *p = user;
    const rq_activation which = rq_site_activation(site);
    if (site == RQ_SITE_LAYER_OUTPUT && p->progress.report)
        p->progress.report(p->progress.user, ++p->layers_done, 2 * p->network->layer_count);
    if (!p->rounds || which == RQ_ACT_STREAMS)
        return;
    const bool routed = site == RQ_SITE_EXPERT_INPUT || site == RQ_SITE_HIDDEN;
    const int block = routed ? ROUTED_BLOCK : DENSE_BLOCK;
    const int count = p->prompt->count * rq_widest_activation(p->network, which);
    be->ops->get(be, p->values, layer, which, NULL);
    for (int at = 0; at < count; at += block)
        round_block(p->values + at, block);
    be->ops->put(be, p->values, layer, which, NULL);
}

/* Keeps the logits or, in the pass that rounds, their errors. */
static rq_status run_pass(rq_reference *out, reference_pass *p, rq_error *err)
{
    const int tokens = p->prompt->count;
    static const int32_t EARLIER[RQ_NGRAM] = {0};
    const rq_span span = {0, p->prompt->depth, tokens, p->pages, EARLIER + RQ_NGRAM};
    const rq_batch batch = {p->prompt->ids, tokens, &span, 1};
    RQ_TRY(rq_trial_fill_cache(p->be, p->network, p->plan, err));
    rq_forward(p->be, p->network, &batch, &(rq_forward_options){.observe = observe, .user = p});
    for (int first = 0; first < tokens; first += RQ_MAX_LOGIT_ROWS) {
        const int count = RQ_MIN(tokens - first, RQ_MAX_LOGIT_ROWS);
        int32_t rows[RQ_MAX_LOGIT_ROWS];
        for (int i = 0; i < count; i++)
            rows[i] = first + i;
        float *logits = p->rounds ? p->values : out->logits + (size_t)first * out->vocab;
        p->be->ops->head(p->be, rows, count);
        RQ_TRY(p->be->ops->logits(p->be, logits, 0, count, err));
        for (int i = 0; i < count; i++) {
            out->unit[first + i] =
                rq_reference_error(out, first + i, logits + (size_t)i * out->vocab);
            if (isinf(out->unit[first + i]))
                return rq_fail(err, RQ_ERR_FORMAT,
                               "the CPU's exact mode gave a logit that is not finite, so there is "
                               "nothing to compare with; the weights may be damaged");
        }
    }
    return RQ_OK;
}

static rq_status run_passes(rq_reference *out, reference_pass *p, rq_error *err)
{
    for (int i = 0; i < p->plan->options.pages; i++)
        p->pages[i] = i;
    RQ_TRY(p->plan->device->open(&p->be, p->network, &p->plan->options, err));
    rq_status status = run_pass(out, p, err);
    p->rounds = true;
    if (status == RQ_OK)
        status = run_pass(out, p, err);
    p->be->ops->close(p->be);
    return status;
}

rq_status rq_reference_compute(rq_reference *out, const rq_network *network,
                               const rq_trial_prompt *prompt, int threads, rq_progress progress,
                               rq_error *err)
{
    const rq_shape *shape = &network->shape;
    *out = (rq_reference){.vocab = shape->vocab};
    const rq_plan_request request = {.device = "cpu",
                                     .threads = threads,
                                     .exact = true,
                                     .context = prompt->depth + prompt->count,
                                     .batch_rows = prompt->count};
    rq_plan plan;
    RQ_TRY(rq_plan_make(&plan, network, &request, err));

    size_t values = (size_t)RQ_MAX_LOGIT_ROWS * shape->vocab;
    for (rq_activation which = 0; which < RQ_ACT_COUNT; which++)
        values = RQ_MAX(values, (size_t)prompt->count * rq_widest_activation(network, which));
    reference_pass p = {.network = network,
                        .prompt = prompt,
                        .plan = &plan,
                        .pages = calloc(plan.options.pages, sizeof(int32_t)),
                        .values = calloc(values, sizeof(float)),
                        .progress = progress};
    out->logits = calloc((size_t)prompt->count * shape->vocab, sizeof(float));
    const rq_status status =
        p.pages && p.values && out->logits ? run_passes(out, &p, err) : rq_fail_memory(err);
    free(p.values);
    free(p.pages);
    return status;
}
