#include "measure/scorer.h"

#include <math.h>
#include <stdlib.h>

#include "base/watch.h"
#include "engine/logprobs.h"
#include "model/forward.h"
#include "model/skipping.h"

typedef struct {
    const rq_score_job *job;
    rq_scores *scores;
    int vocab;
    int32_t *pages;             /* 0, 1, 2... */
    float *rows, *base_rows;    /* [RQ_MAX_LOGIT_ROWS][vocab] */
    double logprob_sum, kl_sum; /* over the scored predictions */
    int compared, agreed;
} scorer;

/* Log-probabilities after `count` rows of the model's last batch, from `first`. */
static rq_status predict(float *out, rq_scored_model model, int first, int count, rq_error *err)
{
    const int vocab = model.network->shape.vocab;
    int32_t rows[RQ_MAX_LOGIT_ROWS];
    for (int i = 0; i < count; i++)
        rows[i] = first + i;
    model.be->ops->head(model.be, rows, count);
    RQ_TRY(model.be->ops->logits(model.be, out, 0, count, err));
    for (int i = 0; i < count; i++)
        RQ_TRY(rq_log_softmax(out + (size_t)i * vocab, vocab, err));
    return RQ_OK;
}

static int32_t likeliest(const float *row, int vocab)
{
    rq_scored_token best = {0};
    rq_top_tokens(&best, 1, row, vocab);
    return best.token;
}

/* Takes the prediction in `slot` of the scorer's rows as the one made after ids[index]. */
static void record(scorer *s, int slot, int index)
{
    const rq_score_job *job = s->job;
    const float *row = s->rows + (size_t)slot * s->vocab;
    const float *base = s->base_rows + (size_t)slot * s->vocab;
    s->scores->scored[index] = true;
    rq_top_tokens(s->scores->top + (size_t)index * job->top, job->top, row, s->vocab);
    if (index + 1 < job->count) {
        s->scores->next_logprob[index] = row[job->ids[index + 1]];
        s->logprob_sum += s->scores->next_logprob[index];
        s->scores->predictions++;
    }
    if (job->base.be) {
        s->kl_sum += rq_divergence(base, row, s->vocab);
        s->agreed += likeliest(base, s->vocab) == likeliest(row, s->vocab);
        s->compared++;
    }
}

static void start_pass(rq_scored_model model, const rq_batch *batch, bool skips, int ahead)
{
    const rq_span *span = batch->spans;
    if (span->position == 0)
        rq_announce(model.be, batch->tokens, 0, span->rows);
    rq_announce(model.be, batch->tokens + span->rows, span->position + span->rows, ahead);
    rq_forward(model.be, model.network, batch, skips ? &(rq_forward_options){.skips = true} : NULL);
}

/* Reads a chunk of the run that begins at ids[start], and scores what it can. `ahead` rows follow.
 */
static rq_status score_batch(scorer *s, int start, int position, rq_chunk chunk, int ahead,
                             rq_error *err)
{
    const rq_score_job *job = s->job;
    const int index = start + position;
    const rq_span span = {0, position, chunk.rows, s->pages, job->ids + index};
    const rq_batch batch = {job->ids + index, span.rows, &span, 1};
    start_pass(job->model, &batch, chunk.skips, ahead);
    if (job->base.be)
        start_pass(job->base, &batch, chunk.skips, ahead);

    for (int first = RQ_MAX(job->window / 2 - position, 0); first < span.rows;
         first += RQ_MAX_LOGIT_ROWS) {
        const int count = RQ_MIN(span.rows - first, RQ_MAX_LOGIT_ROWS);
        RQ_TRY(predict(s->rows, job->model, first, count, err));
        if (job->base.be)
            RQ_TRY(predict(s->base_rows, job->base, first, count, err));
        for (int i = 0; i < count; i++)
            record(s, i, index + first + i);
    }
    if (job->base.be)
        RQ_TRY(job->base.be->ops->finish(job->base.be, err));
    return job->model.be->ops->finish(job->model.be, err);
}

/* Only tokens far before a window's first prediction can skip, and only if both models let them. */
static rq_chunk next_chunk(const rq_score_job *job, int position, int length)
{
    const int own = rq_reach(job->model.network);
    const int other = job->base.be ? rq_reach(job->base.network) : own;
    const rq_chunking chunking = {own && other ? RQ_MAX(own, other) : 0, job->chunk, 0};
    const int most = RQ_MAX(RQ_MIN(job->chunk, length - job->decode - position), 1);
    const rq_chunk far = rq_next_chunk(chunking, job->window / 2 + 1 - position);
    return (rq_chunk){far.skips ? RQ_MIN(far.rows, most) : most, far.skips};
}

static rq_status score_runs(scorer *s, rq_error *err)
{
    const rq_score_job *job = s->job;
    const int run = job->window ? job->window : job->count;
    const int length = job->window ? run - 1 : run; /* a window's last token is only predicted */
    for (int start = 0; start + run <= job->count; start += run) {
        for (int position = 0, rows; position < length; position += rows) {
            const rq_chunk chunk = next_chunk(job, position, length);
            rows = chunk.rows;
            const int ahead = RQ_MIN(rows > 1 ? job->chunk : 1, length - position - rows);
            const rq_status status = score_batch(s, start, position, chunk, ahead, err);
            RQ_TRY(rq_watch_check_all(err));
            RQ_TRY(status);
            if (job->progress.report)
                job->progress.report(job->progress.user, start + position + rows, job->count);
        }
    }
    s->scores->perplexity =
        s->scores->predictions ? exp(-s->logprob_sum / s->scores->predictions) : NAN;
    s->scores->mean_kl = s->kl_sum / RQ_MAX(s->compared, 1);
    s->scores->top1_agreement = (double)s->agreed / RQ_MAX(s->compared, 1);
    return RQ_OK;
}

rq_status rq_score(rq_scores *out, const rq_score_job *job, rq_error *err)
{
    const int vocab = job->model.network->shape.vocab;
    const int pages = RQ_CEIL_DIV(job->count, RQ_PAGE_TOKENS);
    const size_t block = (size_t)RQ_MAX_LOGIT_ROWS * vocab;
    *out = (rq_scores){
        .scored = calloc(job->count, sizeof *out->scored),
        .next_logprob = calloc(job->count, sizeof *out->next_logprob),
        .top = calloc((size_t)job->count * job->top + 1, sizeof *out->top),
    };
    scorer s = {
        .job = job,
        .scores = out,
        .vocab = vocab,
        .pages = calloc(pages, sizeof *s.pages),
        .rows = calloc(block, sizeof *s.rows),
        .base_rows = calloc(block, sizeof *s.base_rows),
    };
    const bool ready =
        out->scored && out->next_logprob && out->top && s.pages && s.rows && s.base_rows;
    for (int i = 0; ready && i < pages; i++)
        s.pages[i] = i;
    const rq_status status = ready ? score_runs(&s, err) : rq_fail_memory(err);
    free(s.base_rows);
    free(s.rows);
    free(s.pages);
    return status;
}

void rq_scores_free(rq_scores *scores)
{
    free(scores->top);
    free(scores->next_logprob);
    free(scores->scored);
    *scores = (rq_scores){0};
}
