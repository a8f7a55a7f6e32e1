/* Selection and sampling, which sort nothing, against the same rules carried out by sorting. */
#include <stdlib.h>

#include "backend/cpu/rank.h"
#include "backend/cpu/sample.h"
#include "support/testing.h"

enum { MOST = 700, TRIALS = 1500 };

typedef struct {
    float value;
    int32_t id;
} entry;

static uint64_t draws;

static int below(int limit)
{
    return (int)(rq_mix64(draws++) % limit);
}

/* Coarse values tie, and among them are both zeros. */
static void fill(float *values, int count)
{
    const int steps = below(2) ? 5 : 1 << 20;
    const float range = (float[]){1e-3F, 3, 40}[below(3)];
    for (int i = 0; i < count; i++) {
        values[i] = (below(2) ? range : -range) * (float)below(steps) / (float)steps;
        if (i > 0 && below(50) == 0)
            values[i] = below(2) ? NAN : -INFINITY;
    }
}

static int best_first(const void *left, const void *right)
{
    const entry *a = left;
    const entry *b = right;
    return a->value == b->value ? a->id - b->id : a->value > b->value ? -1 : 1;
}

static void sort(entry *out, const float *values, int count)
{
    for (int i = 0; i < count; i++)
        out[i] = (entry){isnan(values[i]) ? -INFINITY : values[i], i};
    qsort(out, count, sizeof *out, best_first);
}

static void selects_the_largest_with_ties_to_the_lower_row(void **state)
{
    (void)state;
    for (int trial = 0; trial < TRIALS; trial++) {
        const int count = 1 + below(MOST);
        const int wanted = 1 + below(count);
        float values[MOST];
        entry sorted[MOST];
        fill(values, count);
        sort(sorted, values, count);
        bool expected[MOST] = {false};
        for (int i = 0; i < wanted; i++)
            expected[sorted[i].id] = true;

        int32_t got[MOST + 1];
        got[wanted] = -1;
        rq_top_indices(got, values, count, wanted);
        for (int i = 0; i < wanted; i++)
            assert_true(expected[got[i]] && (i == 0 || got[i] > got[i - 1]));
        assert_int_equal(got[wanted], -1);
    }
}

static int with_ties(const entry *sorted, int kept, int count)
{
    while (kept < count && sorted[kept].value == sorted[kept - 1].value)
        kept++;
    return kept;
}

static int count_kept(const entry *sorted, int vocab, const rq_draw *draw)
{
    int kept = with_ties(sorted, draw->top_k ? RQ_MIN(draw->top_k, vocab) : vocab, vocab);
    double total = 0;
    for (int i = 0; i < kept; i++)
        total += expf(sorted[i].value - sorted[0].value);
    if (draw->top_p < 1) {
        kept = 1;
        for (double mass = 1; mass < draw->top_p * total; kept++)
            mass += expf(sorted[kept].value - sorted[0].value);
        kept = with_ties(sorted, kept, vocab);
    }
    while (expf(sorted[kept - 1].value - sorted[0].value) < draw->min_p)
        kept--;
    return kept;
}

static int32_t draw_by_sorting(const float *logits, int vocab, const rq_draw *draw)
{
    float values[MOST];
    for (int t = 0; t < vocab; t++) {
        values[t] = logits[t];
        for (int i = 0; i < draw->adjustment_count; i++)
            if (draw->adjustments[i].token == t)
                values[t] = rq_adjusted(values[t], draw->adjustments[i]);
        if (draw->allowed && !(draw->allowed[t / 32] & 1U << t % 32))
            values[t] = -INFINITY;
        if (draw->temperature > 0)
            values[t] /= draw->temperature;
    }
    entry sorted[MOST];
    sort(sorted, values, vocab);
    if (draw->temperature > 0) {
        const int kept = count_kept(sorted, vocab, draw);
        for (int i = 0; i < kept; i++)
            sorted[i].value += rq_draw_noise(rq_draw_key(draw->seed, draw->position), sorted[i].id);
        qsort(sorted, kept, sizeof *sorted, best_first);
    }
    return sorted[0].id;
}

static void draws_by_the_rule(void **state)
{
    (void)state;
    for (int trial = 0; trial < TRIALS; trial++) {
        const int vocab = 2 + below(MOST - 1);
        float logits[MOST];
        fill(logits, vocab);
        uint32_t allowed[RQ_CEIL_DIV(MOST, 32)];
        for (size_t i = 0; i < RQ_COUNT(allowed); i++)
            allowed[i] = (uint32_t)rq_mix64(draws++) | (i == 0);
        const rq_adjustment adjustments[] = {{1 + below(vocab - 1), 1.3F, 2}, {0, 2, -1}};
        const rq_draw draw = {
            .temperature = (float[]){0, 0.3F, 1, 2}[below(4)],
            .top_k = below(2) ? 0 : 1 + below(below(2) ? 5 : MOST),
            .top_p = (float[]){1, 1, 0.9F, 0.3F, 0}[below(5)],
            .min_p = (float[]){0, 0, 0.05F, 1}[below(4)],
            .seed = rq_mix64(draws++),
            .position = trial,
            .adjustments = adjustments,
            .adjustment_count = below(3),
            .allowed = below(3) ? NULL : allowed,
        };
        float scratch[2 * MOST];
        assert_int_equal(rq_sample(logits, vocab, &draw, scratch),
                         draw_by_sorting(logits, vocab, &draw));
    }
}

static void draws_a_valid_token_from_spoilt_logits(void **state)
{
    (void)state;
    const rq_draw draw = {.temperature = 1, .top_k = 2, .top_p = 0.5F};
    float scratch[6];
    assert_int_equal(rq_sample((float[]){NAN, NAN, NAN}, 3, &draw, scratch), 0);
    assert_int_equal(rq_sample((float[]){NAN, INFINITY, INFINITY}, 3, &draw, scratch), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(selects_the_largest_with_ties_to_the_lower_row),
        cmocka_unit_test(draws_by_the_rule),
        cmocka_unit_test(draws_a_valid_token_from_spoilt_logits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
