#include "engine/step.h"

#include <stdlib.h>
#include <string.h>

#include "model/forward.h"
#include "model/skipping.h"

rq_status rq_step_init(rq_step *step, rq_backend *be, const rq_network *network,
                       const rq_model *model, int max_rows, rq_clock clock, rq_error *err)
{
    *step = (rq_step){
        .be = be,
        .network = network,
        .model = model,
        .clock = clock,
        .tokens = calloc(max_rows, sizeof *step->tokens),
        .logits = calloc(network->shape.vocab, sizeof *step->logits),
    };
    return step->tokens && step->logits ? RQ_OK : rq_fail_memory(err);
}

void rq_step_free(rq_step *step)
{
    free(step->logits);
    free(step->tokens);
}

void rq_step_clear(rq_step *step)
{
    step->batch = (rq_batch){.tokens = step->tokens, .spans = step->spans};
    step->draw_count = 0;
    step->skips = false;
}

void rq_step_add(rq_step *step, rq_job *job, int rows, const rq_proposal *draft)
{
    rq_batch *batch = &step->batch;
    const rq_sequence *sequence = &job->sequence;
    const int drafts = draft ? draft->count : 0;
    const bool draws = sequence->length + rows == job->count && job->count < job->limit;
    step->entries[batch->span_count] =
        (rq_step_entry){job, batch->rows, drafts, draws ? step->draw_count : -1};
    step->spans[batch->span_count++] = (rq_span){sequence->tail, sequence->length, rows + drafts,
                                                 sequence->pages, job->tokens + sequence->length};

    memcpy(step->tokens + batch->rows, job->tokens + sequence->length, rows * sizeof(int32_t));
    batch->rows += rows;
    for (int i = 0; draws && i <= drafts; i++) {
        step->draw_rows[step->draw_count] = batch->rows - 1;
        step->draws[step->draw_count++] = rq_sampler_draw(&job->sampler, job->count + i);
        if (i < drafts)
            step->tokens[batch->rows++] = draft->tokens[i];
    }
}

static rq_status check_files(const rq_step *step, rq_error *err)
{
    return step->model ? rq_model_check_files(step->model, err) : RQ_OK;
}

/* Reports the log-probability of each prompt token that follows a row of the span. */
static rq_status score_prompt(rq_step *step, const rq_step_entry *entry, const rq_span *span,
                              rq_error *err)
{
    rq_backend *be = step->be;
    rq_job *job = entry->job;
    const int end = RQ_MIN(span->position + span->rows, job->usage.prompt_tokens - 1);
    while (job->scored < end && !job->finish) {
        int32_t rows[RQ_MAX_LOGIT_ROWS];
        const int count = RQ_MIN(end - job->scored, RQ_MAX_LOGIT_ROWS);
        for (int i = 0; i < count; i++)
            rows[i] = entry->first_row + job->scored - span->position + i;
        be->ops->head(be, rows, count);
        for (int i = 0; i < count && !job->finish; i++) {
            RQ_TRY(be->ops->logits(be, step->logits, i, 1, err));
            if (i == 0)
                RQ_TRY(check_files(step, err));
            rq_job_score_prompt(job, step->logits);
        }
    }
    return RQ_OK;
}

/* Everything up to `draw` only enqueues, so masks are worked out while the device computes. */
static rq_status compute(rq_step *step, rq_error *err)
{
    rq_backend *be = step->be;
    rq_forward(be, step->network, &step->batch,
               step->skips ? &(rq_forward_options){.skips = true} : NULL);
    for (int i = 0; i < step->batch.span_count; i++)
        if (step->entries[i].job->request.prompt_logprobs)
            RQ_TRY(score_prompt(step, &step->entries[i], &step->spans[i], err));
    if (!step->draw_count)
        return be->ops->finish(be, err);

    be->ops->head(be, step->draw_rows, step->draw_count);
    for (int i = 0; i < step->batch.span_count; i++)
        if (step->entries[i].first_draw >= 0)
            step->draws[step->entries[i].first_draw].allowed = rq_job_mask(step->entries[i].job);
    return be->ops->draw(be, step->drawn, step->draws, step->draw_count, err);
}

/* Gives the job the draw after `depth` of its drafts, and tells whether the next draft equals it.
 * Rejected rows stay past the sequence's length, where they will be overwritten. */
static rq_status hand_over(bool *goes_on, rq_step *step, const rq_step_entry *entry, int depth,
                           double now, rq_error *err)
{
    rq_job *job = entry->job;
    const int draw = entry->first_draw + depth;
    /* A row of NaNs draws token 0, so that token's logits are checked too. */
    float *logits = job->request.logprobs || !step->drawn[draw] ? step->logits : NULL;
    if (logits)
        RQ_TRY(step->be->ops->logits(step->be, logits, draw, 1, err));
    rq_job_accept(job, step->drawn[draw], logits, now);
    *goes_on = !job->finish && depth < entry->drafts &&
               step->drawn[draw] == step->tokens[step->draw_rows[draw + 1]];
    job->sequence.length += *goes_on;
    job->usage.accepted_tokens += *goes_on;
    return RQ_OK;
}

/* The rows of a draft were drawn before the tokens ahead of them were known. Those at `depth` are
 * drawn again where that has brought a mask, or changed a penalty. */
static rq_status draw_again(rq_step *step, const bool *going, int depth, rq_error *err)
{
    rq_draw draws[RQ_MAX_LOGIT_ROWS];
    bool again[RQ_MAX_LOGIT_ROWS] = {false};
    int count = 0;
    for (int i = 0; i < step->batch.span_count; i++) {
        rq_job *job = step->entries[i].job;
        const uint32_t *mask = going[i] ? rq_job_mask(job) : NULL;
        if (!mask && !(going[i] && rq_sampler_has_penalties(&job->sampler)))
            continue;
        while (count < step->entries[i].first_draw + depth)
            draws[count++] = (rq_draw){.top_p = 1};
        again[count] = true;
        draws[count] = rq_sampler_draw(&job->sampler, job->count);
        draws[count++].allowed = mask;
    }
    int32_t drawn[RQ_MAX_LOGIT_ROWS];
    if (count)
        RQ_TRY(step->be->ops->draw(step->be, drawn, draws, count, err));
    for (int i = 0; i < count; i++)
        if (again[i])
            step->drawn[i] = drawn[i];
    return RQ_OK;
}

/* All jobs move through their drafts together, so that they share the calls to draw again. */
static rq_status hand_over_all(rq_step *step, double now, rq_error *err)
{
    bool going[RQ_DECODE_ROWS], any = true;
    for (int i = 0; i < step->batch.span_count; i++)
        going[i] = step->entries[i].first_draw >= 0 && !step->entries[i].job->finish;
    for (int depth = 0; any; depth++) {
        if (depth)
            RQ_TRY(draw_again(step, going, depth, err));
        any = false;
        for (int i = 0; i < step->batch.span_count; i++) {
            if (going[i])
                RQ_TRY(hand_over(&going[i], step, &step->entries[i], depth, now, err));
            any |= going[i];
        }
    }
    return RQ_OK;
}

rq_status rq_step_run(rq_step *step, rq_error *err)
{
    RQ_TRY(compute(step, err));
    RQ_TRY(check_files(step, err));
    const double now = step->clock.seconds(step->clock.user);
    for (int i = 0; i < step->batch.span_count; i++) {
        const rq_step_entry *entry = &step->entries[i];
        rq_sequence *sequence = &entry->job->sequence;
        const int end = step->spans[i].position + step->spans[i].rows;
        sequence->written = RQ_MAX(sequence->written, end);
        sequence->length = end - entry->drafts;
        if (step->skips)
            sequence->sound_from = end + rq_reach(step->network);
        entry->job->usage.drafted_tokens += entry->drafts;
        entry->job->usage.draft_rounds += entry->drafts > 0;
        if (!entry->job->finish)
            rq_job_progress(entry->job, now);
    }
    return hand_over_all(step, now, err);
}
