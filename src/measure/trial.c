#include "measure/trial.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "measure/random_cache.h"
#include "model/forward.h"

enum {
    /* The crowd has the first sequences. */
    WORKING_SEQUENCE = RQ_TRIAL_CROWD_ROWS,
    PREFILLED_SEQUENCE, /* keeps the state from which every way of decoding starts */
    CROWD_STEPS = RQ_TRIAL_DECODED / RQ_TRIAL_CROWD_ROWS,
};

typedef struct {
    rq_backend *be;
    const rq_network *network;
    const rq_trial_prompt *prompt;
    rq_trial_listener listener;
    int max_rows, sequence_pages;
    int32_t *pages;                                   /* 0, 1, 2...: each sequence has a stretch */
    int32_t *tokens;                                  /* [max_rows] */
    float *logits;                                    /* [RQ_MAX_LOGIT_ROWS][vocab] */
    int32_t history[RQ_NGRAM + RQ_TRIAL_MOST_TOKENS]; /* zeros, then the prompt's ids */

    /* The step being built, and its rows that the listener gets. */
    rq_batch batch;
    rq_span spans[RQ_TRIAL_CROWD_ROWS];
    int32_t shown_rows[RQ_TRIAL_MOST_TOKENS];
    int shown_tokens[RQ_TRIAL_MOST_TOKENS], shown;

    /* Of the way in hand. */
    double row_seconds[RQ_TRIAL_DECODED];
    int steps, step_rows;
} trial;

static int compare_numbers(const void *a, const void *b)
{
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double rq_median(double *values, int count)
{
    qsort(values, count, sizeof *values, compare_numbers);
    return values[(count - 1) / 2];
}

/* Adds ids[first] and the next to the step, and shows those whose index is `phase` modulo
 * `period`. */
static void add_span(trial *t, int sequence, int first, int rows, int period, int phase)
{
    t->spans[t->batch.span_count++] =
        (rq_span){sequence, t->prompt->depth + first, rows, t->pages + sequence * t->sequence_pages,
                  t->history + RQ_NGRAM + first};
    for (int token = first; token < first + rows; token++) {
        if (token % period == phase) {
            t->shown_rows[t->shown] = t->batch.rows;
            t->shown_tokens[t->shown++] = token;
        }
        t->tokens[t->batch.rows++] = t->prompt->ids[token];
    }
}

static rq_status run_step(trial *t, rq_way way, rq_error *err)
{
    static const rq_draw GREEDY = {.top_p = 1};
    const rq_backend_ops *ops = t->be->ops;
    rq_draw draws[RQ_MAX_LOGIT_ROWS];
    for (int i = 0; i < RQ_MAX_LOGIT_ROWS; i++)
        draws[i] = GREEDY;

    const double start = rq_seconds();
    rq_forward(t->be, t->network, &t->batch, NULL);
    for (int first = 0; first < t->shown; first += RQ_MAX_LOGIT_ROWS) {
        const int count = RQ_MIN(t->shown - first, RQ_MAX_LOGIT_ROWS);
        int32_t drawn[RQ_MAX_LOGIT_ROWS];
        ops->head(t->be, t->shown_rows + first, count);
        RQ_TRY(ops->draw(t->be, drawn, draws, count, err));
        if (first == 0) {
            t->row_seconds[t->steps++] = (rq_seconds() - start) / t->batch.rows;
            t->step_rows = RQ_MAX(t->step_rows, t->batch.rows);
        }
        RQ_TRY(ops->logits(t->be, t->logits, 0, count, err));
        for (int i = 0; i < count; i++)
            t->listener.row(t->listener.user, way, t->shown_tokens[first + i],
                            t->logits + (size_t)i * t->network->shape.vocab, drawn[i]);
    }
    t->batch.rows = t->batch.span_count = t->shown = 0;
    return ops->finish(t->be, err);
}

static void end_way(trial *t, rq_way way)
{
    t->listener.done(t->listener.user, way, t->step_rows,
                     rq_median(t->row_seconds, t->steps) * t->step_rows);
    t->steps = t->step_rows = 0;
}

static void copy_sequence(const trial *t, int to, int from)
{
    t->be->ops->cache_copy(t->be, RQ_TAILS, to, from);
    for (int i = 0; i < t->sequence_pages; i++)
        t->be->ops->cache_copy(t->be, RQ_PAGES, to * t->sequence_pages + i,
                               from * t->sequence_pages + i);
}

static rq_status prefill(trial *t, int sequence, int count, bool shown, rq_error *err)
{
    for (int first = 0; first < count; first += t->max_rows) {
        add_span(t, sequence, first, RQ_MIN(t->max_rows, count - first), 1, shown ? 0 : -1);
        RQ_TRY(run_step(t, RQ_WAY_PREFILL, err));
    }
    return RQ_OK;
}

/* Large batches take other kernels than small ones. The copies take turns to show a row. */
static rq_status prefill_copies(trial *t, rq_error *err)
{
    const int copies = RQ_MIN(t->max_rows / t->prompt->count, RQ_TRIAL_CROWD_ROWS);
    if (copies < 2)
        return RQ_OK;
    for (int sequence = 0; sequence < copies; sequence++)
        add_span(t, sequence, 0, t->prompt->count, copies, sequence);
    RQ_TRY(run_step(t, RQ_WAY_FULL_BATCH, err));
    end_way(t, RQ_WAY_FULL_BATCH);
    return RQ_OK;
}

/* Steps of one row also leave each sequence of the crowd at its place in the prompt. */
static rq_status decode(trial *t, rq_way way, int first, int rows, rq_error *err)
{
    copy_sequence(t, WORKING_SEQUENCE, PREFILLED_SEQUENCE);
    for (int done = 0; done < RQ_TRIAL_DECODED; done += rows) {
        if (way == RQ_WAY_ONE_ROW && done % CROWD_STEPS == 0)
            copy_sequence(t, done / CROWD_STEPS, WORKING_SEQUENCE);
        RQ_TRY(t->be->ops->finish(t->be, err));
        add_span(t, WORKING_SEQUENCE, first + done, rows, 1, 0);
        RQ_TRY(run_step(t, way, err));
    }
    end_way(t, way);
    return RQ_OK;
}

static rq_status decode_crowd(trial *t, int first, rq_error *err)
{
    for (int step = 0; step < CROWD_STEPS; step++) {
        for (int sequence = 0; sequence < RQ_TRIAL_CROWD_ROWS; sequence++)
            add_span(t, sequence, first + sequence * CROWD_STEPS + step, 1, 1, 0);
        RQ_TRY(run_step(t, RQ_WAY_CROWD, err));
    }
    end_way(t, RQ_WAY_CROWD);
    return RQ_OK;
}

static rq_status run_ways(trial *t, rq_error *err)
{
    const int prefilled = t->prompt->count - RQ_TRIAL_DECODED;
    RQ_TRY(prefill(t, PREFILLED_SEQUENCE, prefilled, false, err));
    RQ_TRY(prefill(t, WORKING_SEQUENCE, t->prompt->count, true, err));
    end_way(t, RQ_WAY_PREFILL);
    RQ_TRY(prefill_copies(t, err));
    RQ_TRY(decode(t, RQ_WAY_ONE_ROW, prefilled, 1, err));
    RQ_TRY(decode(t, RQ_WAY_DRAFT, prefilled, RQ_TRIAL_DRAFT_ROWS, err));
    return decode_crowd(t, prefilled, err);
}

rq_status rq_trial_fill_cache(rq_backend *be, const rq_network *network, const rq_plan *plan,
                              rq_error *err)
{
    const int pages = plan->options.pages / plan->sequences;
    const rq_random_cache cache = {plan->sequences, pages, pages, plan->options.exact,
                                   .lifelike = true};
    return rq_random_cache_fill(be, network, &cache, err);
}

rq_status rq_trial_run(rq_backend *be, const rq_network *network, const rq_plan *plan,
                       const rq_trial_prompt *prompt, rq_trial_listener listener, rq_error *err)
{
    RQ_TRY(rq_trial_fill_cache(be, network, plan, err));
    trial t = {
        .be = be,
        .network = network,
        .prompt = prompt,
        .listener = listener,
        .max_rows = plan->options.max_rows,
        .sequence_pages = plan->options.pages / plan->sequences,
        .pages = calloc(plan->options.pages, sizeof(int32_t)),
        .tokens = calloc(plan->options.max_rows, sizeof(int32_t)),
        .logits = calloc((size_t)RQ_MAX_LOGIT_ROWS * network->shape.vocab, sizeof(float)),
    };
    t.batch = (rq_batch){.tokens = t.tokens, .spans = t.spans};
    memcpy(t.history + RQ_NGRAM, prompt->ids, prompt->count * sizeof *prompt->ids);
    for (int i = 0; t.pages && i < plan->options.pages; i++)
        t.pages[i] = i;
    const rq_status status =
        t.pages && t.tokens && t.logits ? run_ways(&t, err) : rq_fail_memory(err);
    free(t.logits);
    free(t.tokens);
    free(t.pages);
    return status;
}
