#include "support/lockstep.h"

#include <math.h>
#include <string.h>

/* The relative L2 error allowed in a row of an operation that multiplies by `weights`, or by none.
 *
 * Exact mode differs from the twin only in the order of its F32 sums. On the GPU, a weight, an
 * input and a result are each rounded to F16 (3e-4 each) and a sublayer's output to BF16 (2e-3). On
 * the CPU, and against 2-bit weights in the GPU's decode, inputs are rounded to 8 bits (1e-2). The
 * limits are about three times those, since the shortest rows have four values. */
static void expect_rounding(twins *t, const rq_tensor *weights)
{
    bool decoding = t->batch->rows <= RQ_DECODE_ROWS;
    for (int i = 0; i < t->batch->span_count; i++)
        decoding = decoding && t->batch->spans[i].rows <= RQ_DECODE_SPAN;
    const bool two_bits = weights && (weights->type == RQ_IQ2_XXS || weights->type == RQ_Q2_K);
    const bool integers = strcmp(t->device->name, "cpu") == 0 || (decoding && two_bits);
    t->tolerance = t->options.exact ? 1e-4 : integers ? 4e-2 : 6e-3;
}

int pages_each(const twins *t)
{
    return t->options.pages / t->options.tails;
}

void make_batch(made_batch *out, const twins *t, const stretch *stretches, int count)
{
    *out = (made_batch){.pages = test_calloc(t->options.pages, sizeof *out->pages)};
    for (int i = 0; i < t->options.pages; i++)
        out->pages[i] = t->options.pages - 1 - i;
    int rows = 0;
    for (int i = 0; i < count; i++) {
        out->spans[i] = (rq_span){i, stretches[i].position, stretches[i].rows,
                                  out->pages + (size_t)i * pages_each(t)};
        for (int j = 0; j < stretches[i].rows; j++, rows++)
            out->tokens[rows] =
                (int32_t)(rq_mix64(rows + stretches[i].position) % t->network->shape.vocab);
    }
    out->batch = (rq_batch){out->tokens, rows, out->spans, count};
}

#define BOTH(t, op, ...)                                                                           \
    ((t)->twin->ops->op((t)->twin, __VA_ARGS__), (t)->tested->ops->op((t)->tested, __VA_ARGS__))

#define RUN(t, op, layer, weights) (expect_rounding(t, weights), BOTH(t, op, layer))

static bool has_choice(const twins *t, int layer)
{
    int end = 0;
    for (int i = 0; i < t->batch->span_count; i++)
        end = RQ_MAX(end, t->batch->spans[i].position + t->batch->spans[i].rows);
    return t->network->layers[layer].ratio == RQ_RATIO_INDEXED &&
           end / RQ_RATIO_INDEXED > t->network->shape.top_k;
}

static void check_mix(twins *t, int layer, rq_mix_site site, bool write_back)
{
    expect_rounding(t, NULL);
    BOTH(t, mix, layer, site, write_back);
    twins_compare(t, layer, RQ_ACT_STREAMS);
    if (site != RQ_MIX_HEAD)
        twins_compare(t, layer, RQ_ACT_CONTROLS);
    twins_compare(t, layer, RQ_ACT_INPUT);
}

/* With one head's weight, or none, scores are exact and many are equal; with a negative one, the
 * best are all zero. Then nothing may differ. */
static void check_tied_selection(twins *t, int layer)
{
    const size_t heads = t->network->shape.index_heads;
    float *weights = test_calloc(t->batch->rows * heads, sizeof *weights);
    for (int sign = -1; sign <= 1; sign++) {
        for (int row = 0; row < t->batch->rows; row++)
            weights[row * heads + row % heads] = (float)sign;
        twins_put(t, layer, RQ_ACT_INDEX_WEIGHTS, weights);
        BOTH(t, select, layer);
        twins_compare_selection(t, layer, 0);
    }
    for (size_t i = 0; i < t->batch->rows * heads; i++) /* every score is below zero */
        weights[i] = -1 - (float)(i % 3);
    twins_put(t, layer, RQ_ACT_INDEX_WEIGHTS, weights);
    BOTH(t, select, layer);
    twins_compare_selection(t, layer, 1);
    test_free(weights);
}

static void check_attention(twins *t, int layer, bool ties)
{
    const rq_layer *l = &t->network->layers[layer];
    RUN(t, project, layer, &l->q_a);
    for (int which = RQ_ACT_RAW_LATENT; which <= RQ_ACT_INDEX_WEIGHTS; which++)
        twins_compare(t, layer, which);
    RUN(t, store, layer, NULL);
    twins_compare(t, layer, RQ_ACT_LATENT);
    RUN(t, query, layer, &l->q_b);
    twins_compare(t, layer, RQ_ACT_QUERIES);
    if (has_choice(t, layer)) {
        twins_compare(t, layer, RQ_ACT_INDEX_QUERIES);
        BOTH(t, select, layer);
        twins_compare_selection(t, layer, 1); /* the last place can be a near tie */
        if (ties)
            check_tied_selection(t, layer);
    }
    RUN(t, attend, layer, NULL);
    /* If a new row was rounded the other way, attention had different inputs: by a step of FP8, an
     * eighth, in one of 512 values that may be three times the usual size. */
    t->tolerance += twins_compare_cache(t, layer) ? 0 : 3.0 / 8 / sqrt(RQ_HEAD_DIM);
    twins_compare(t, layer, RQ_ACT_HEADS);
    RUN(t, output_a, layer, &l->out_a);
    twins_compare(t, layer, RQ_ACT_GROUPS);
    RUN(t, output_b, layer, &l->out_b);
    twins_compare(t, layer, RQ_ACT_OUTPUT);
}

static void check_experts(twins *t, int layer)
{
    const rq_layer *l = &t->network->layers[layer];
    RUN(t, route, layer, &l->router);
    twins_compare(t, layer, RQ_ACT_ROUTER);
    twins_compare(t, layer, RQ_ACT_SHARED_HIDDEN);
    RUN(t, experts_up, layer, &l->experts[0].gate);
    twins_compare_picks(t, layer);
    twins_compare(t, layer, RQ_ACT_PICK_WEIGHTS);
    twins_compare(t, layer, RQ_ACT_HIDDEN);
    RUN(t, experts_down, layer, &l->experts[0].down);
    twins_compare(t, layer, RQ_ACT_OUTPUT);
}

void check_batch(twins *t, const stretch *stretches, int count, scope scope)
{
    made_batch made;
    make_batch(&made, t, stretches, count);
    t->batch = &made.batch;
    BOTH(t, begin, t->batch, 0);
    t->twin->ops->embed(t->twin);
    t->tested->ops->embed(t->tested);
    for (int layer = scope.first_layer; layer <= scope.last_layer; layer++) {
        check_mix(t, layer, RQ_MIX_ATTENTION, layer > scope.first_layer);
        check_attention(t, layer, scope.ties);
        check_mix(t, layer, RQ_MIX_EXPERTS, true);
        check_experts(t, layer);
    }
    check_mix(t, scope.last_layer, RQ_MIX_HEAD, true);
    t->twin->ops->end(t->twin);
    t->tested->ops->end(t->tested);
    if (scope.head)
        twins_compare_logits(t, (const int32_t[]){made.batch.rows - 1, 0, made.batch.rows / 2}, 3);
    t->batch = NULL;
    test_free(made.pages);
}

void check_crowd(twins *t, int count, int longest, scope scope)
{
    stretch stretches[MAX_SPANS];
    for (int i = 0; i < count; i++)
        stretches[i] =
            (stretch){(int)(rq_mix64(i) % (t->options.context - longest)), 1 + i % longest};
    check_batch(t, stretches, count, scope);
}
