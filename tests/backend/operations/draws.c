/* Drawing tokens. */
#include "backend/operations/common.h"

#include <math.h>
#include <stdlib.h>

#include "model/forward.h"

static rq_draw varied_draw(uint64_t seed, const rq_adjustment *adjustments, const uint32_t *allowed)
{
    const float temperatures[] = {0, 0.3F, 1, 2};
    const int top_ks[] = {0, 1, 5, 200};
    const float top_ps[] = {1, 0.95F, 0.5F, 0.01F}, min_ps[] = {0, 0, 0.05F, 1};
    const uint64_t bits = rq_mix64(seed);
    return (rq_draw){.temperature = temperatures[bits & 3],
                     .top_k = top_ks[bits >> 2 & 3],
                     .top_p = top_ps[bits >> 4 & 3],
                     .min_p = min_ps[bits >> 6 & 3],
                     .seed = seed,
                     .position = (int)(bits >> 48),
                     .adjustments = adjustments,
                     .adjustment_count = bits >> 8 & 1 ? 300 : 0,
                     .allowed = bits >> 9 & 1 ? allowed : NULL};
}

typedef struct {
    double value;
    int32_t token;
} candidate;

static int best_first(const void *a, const void *b)
{
    const candidate *x = a, *y = b;
    return x->value != y->value ? (x->value < y->value) - (x->value > y->value)
                                : x->token - y->token;
}

/* The rule of backend/draw.h, by sorting. It shares nothing with either back end but the noise. */
static int32_t draw_by_sorting(const float *logits, int vocab, const rq_draw *draw)
{
    candidate *all = test_malloc(vocab * sizeof *all);
    for (int32_t token = 0; token < vocab; token++)
        all[token] = (candidate){logits[token], token};
    for (const rq_adjustment *by = draw->adjustments;
         by < draw->adjustments + draw->adjustment_count; by++)
        all[by->token].value = rq_adjusted(logits[by->token], *by);
    for (int token = 0; draw->allowed && token < vocab; token++)
        if (!(draw->allowed[token / 32] >> token % 32 & 1))
            all[token].value = -INFINITY;
    qsort(all, vocab, sizeof *all, best_first);

    int32_t drawn = all->token;
    const int kept = draw->temperature == 0 ? 0 : draw->top_k ? draw->top_k : vocab;
    double total = 0, before = 0, winning = -INFINITY;
    for (int i = 0; i < kept; i++)
        total += exp((all[i].value - all->value) / draw->temperature);
    for (int i = 0; i < kept && (draw->top_p == 1 || before < draw->top_p * total); i++) {
        const double mass = exp((all[i].value - all->value) / draw->temperature);
        const double noisy = all[i].value / draw->temperature +
                             rq_draw_noise(rq_draw_key(draw->seed, draw->position), all[i].token);
        before += mass;
        if (mass >= draw->min_p && noisy > winning) {
            winning = noisy;
            drawn = all[i].token;
        }
    }
    test_free(all);
    return drawn;
}

static void check_draws(const char *name)
{
    enum { ROWS = RQ_MAX_LOGIT_ROWS, ROUNDS = 8, ADJUSTED = 300 };
    rq_model *model = synthetic(name, 1, 7);
    const size_t vocab = rq_model_network(model)->shape.vocab;
    twins t;
    open_twins(&t, rq_model_network(model), false, ROWS, 1);
    rq_backend *be = t.tested;
    made_batch made;
    make_batch(&made, &t, &(stretch){0, ROWS}, 1);
    rq_forward(be, t.network, &made.batch, NULL);

    int32_t rows[ROWS], tokens[ROWS];
    for (int i = 0; i < ROWS; i++)
        rows[i] = i;
    rq_adjustment adjustments[ADJUSTED];
    for (int i = 0; i < ADJUSTED; i++)
        adjustments[i] =
            (rq_adjustment){(int32_t)(i * (vocab / ADJUSTED)), 1.3F, (float)(i % 7) - 2};
    uint32_t *allowed = test_malloc(RQ_CEIL_DIV(vocab, 32) * sizeof *allowed);
    for (size_t i = 0; i < RQ_CEIL_DIV(vocab, 32); i++)
        allowed[i] = (uint32_t)rq_mix64(i);
    float *logits = test_malloc(ROWS * vocab * sizeof *logits);
    rq_error err;
    be->ops->head(be, rows, ROWS);
    assert_ok(be->ops->logits(be, logits, 0, ROWS, &err), err);

    for (int round = 0; round < ROUNDS; round++) {
        rq_draw draws[ROWS];
        for (int i = 0; i < ROWS; i++)
            draws[i] = varied_draw((uint64_t)round * ROWS + i, adjustments, allowed);
        assert_ok(be->ops->draw(be, tokens, draws, ROWS, &err), err);
        for (int i = 0; i < ROWS; i++)
            assert_int_equal(tokens[i], draw_by_sorting(logits + i * vocab, (int)vocab, &draws[i]));
    }
    test_free(logits);
    test_free(allowed);
    test_free(made.pages);
    twins_close(&t);
    rq_model_close(model);
}

void test_draws(void **state)
{
    (void)state;
    check_draws("tiny:q2");
}

void test_draws_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_draws("flash:q2");
}
