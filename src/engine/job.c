#include "engine/job.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "engine/logprobs.h"

enum { MASK_WORD_BITS = 32 };

rq_status rq_check_prompt_length(size_t length, int context, rq_error *err)
{
    if (length == 0)
        return rq_fail(err, RQ_ERR_ARGUMENT, "the prompt is empty");
    if (length > (size_t)context)
        return rq_fail(err, RQ_ERR_CONTEXT,
                       "the prompt has %zu tokens and the context holds %d; shorten it, or raise "
                       "the context (-c)",
                       length, context);
    return RQ_OK;
}

static rq_status check(const rq_request *request, const rq_job_rules *rules, rq_error *err)
{
    RQ_TRY(rq_check_prompt_length(request->prompt_length, rules->context, err));
    for (size_t i = 0; i < request->prompt_length; i++)
        if (request->prompt[i] < 0 || request->prompt[i] >= rules->vocab)
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "token id %d is out of range: this model's ids are 0 to %d",
                           request->prompt[i], rules->vocab - 1);
    if (request->max_tokens < 0)
        return rq_fail(err, RQ_ERR_ARGUMENT, "max_tokens must not be negative");
    if (request->top_logprobs < 0 || request->top_logprobs > RQ_MAX_TOP_LOGPROBS)
        return rq_fail(err, RQ_ERR_ARGUMENT, "top_logprobs must be from 0 to %d, not %d",
                       RQ_MAX_TOP_LOGPROBS, request->top_logprobs);
    return RQ_OK;
}

static rq_status allocate(rq_job *job, const rq_request *request, rq_error *err)
{
    const rq_job_rules *rules = &job->rules;
    job->tokens = malloc(job->limit * sizeof *job->tokens);
    job->sequence.pages = calloc(RQ_CEIL_DIV(job->limit, RQ_PAGE_TOKENS), sizeof(int32_t));
    const bool widens = request->guide.allowed && rules->guide_vocab < rules->vocab;
    if (widens)
        job->mask = calloc(RQ_CEIL_DIV(rules->vocab, MASK_WORD_BITS), sizeof *job->mask);
    if (!job->tokens || !job->sequence.pages || (widens && !job->mask))
        return rq_fail_memory(err);
    memcpy(job->tokens, request->prompt, job->count * sizeof *job->tokens);
    RQ_TRY(rq_sampler_init(&job->sampler, request, rules->vocab, err));
    return rules->looks_up ? rq_lookup_init(&job->lookup, job->tokens, job->count, job->limit, err)
                           : RQ_OK;
}

rq_status rq_job_open(rq_job **out, const rq_request *request, const rq_job_rules *rules,
                      double now, rq_error *err)
{
    *out = NULL;
    RQ_TRY(check(request, rules, err));
    rq_job *job = calloc(1, sizeof *job);
    if (!job)
        return rq_fail_memory(err);
    job->request = *request;
    job->request.prompt = NULL;
    job->request.sampling.biases = NULL;
    job->rules = *rules;
    job->count = job->usage.prompt_tokens = (int)request->prompt_length;
    job->limit = job->count + RQ_MIN(request->max_tokens, rules->context - job->count);
    job->sequence.salt = request->cache_salt;
    job->submitted_at = now;
    rq_latch_init(&job->done);

    const rq_status status = allocate(job, request, err);
    if (status == RQ_OK)
        *out = job;
    else
        rq_job_free(job);
    return status;
}

void rq_job_free(rq_job *job)
{
    rq_latch_destroy(&job->done);
    rq_lookup_free(&job->lookup);
    rq_sampler_free(&job->sampler);
    free(job->mask);
    free(job->sequence.pages);
    free(job->tokens);
    free(job);
}

void rq_job_cancel(rq_job *job)
{
    atomic_store(&job->cancelled, true);
}

void rq_job_wait(rq_job *job)
{
    rq_latch_wait(&job->done);
}

void rq_job_close(rq_job *job)
{
    if (!job)
        return;
    rq_job_cancel(job);
    rq_job_wait(job);
    rq_job_free(job);
}

bool rq_job_is_scoring(const rq_job *job)
{
    return job->request.prompt_logprobs && job->scored < job->usage.prompt_tokens - 1;
}

int rq_job_reusable(const rq_job *job)
{
    return rq_job_is_scoring(job) ? job->scored : job->count - 1;
}

const uint32_t *rq_job_mask(rq_job *job)
{
    const rq_guide *guide = &job->request.guide;
    const uint32_t *mask = guide->allowed ? guide->allowed(guide->state) : NULL;
    if (!mask || !job->mask)
        return mask;
    return memcpy(job->mask, mask,
                  RQ_CEIL_DIV(job->rules.guide_vocab, MASK_WORD_BITS) * sizeof *mask);
}

static void finish_as(rq_job *job, rq_finish finish)
{
    if (job->finish == RQ_FINISH_NONE)
        job->finish = finish;
}

static void tell(rq_job *job, rq_event event)
{
    event.usage = &job->usage;
    if (!job->request.listener(job->request.user, &event))
        finish_as(job, RQ_FINISH_STOP);
}

static void finish_if_full(rq_job *job)
{
    const bool as_asked = job->usage.generated_tokens == job->request.max_tokens;
    if (job->count == job->limit)
        finish_as(job, as_asked ? RQ_FINISH_LENGTH : RQ_FINISH_CONTEXT);
}

void rq_job_progress(rq_job *job, double now)
{
    rq_usage *usage = &job->usage;
    if (!job->started) {
        job->started = true;
        job->started_at = now;
        usage->queue_seconds = now - job->submitted_at;
        usage->cached_tokens = job->sequence.length;
    }
    if (usage->generated_tokens)
        return;
    usage->read_tokens = RQ_MAX(usage->read_tokens, job->sequence.length);
    usage->prefill_seconds = now - job->started_at;
    tell(job, (rq_event){.kind = RQ_EVENT_PROGRESS});
    if (job->sequence.length == job->count)
        finish_if_full(job);
}

static void tell_token(rq_job *job, rq_event_kind kind, int32_t token, float *logits)
{
    rq_scored_token top[RQ_MAX_TOP_LOGPROBS];
    rq_event event = {.kind = kind, .chosen.token = token, .top = top};
    if (logits && rq_log_softmax(logits, job->rules.vocab, &job->error) != RQ_OK) {
        finish_as(job, RQ_FINISH_ERROR);
        return;
    }
    if (logits) {
        event.chosen.logprob = logits[token];
        event.top_count = RQ_MIN(job->request.top_logprobs, job->rules.vocab);
        rq_top_tokens(top, event.top_count, logits, job->rules.vocab);
    }
    tell(job, event);
}

void rq_job_score_prompt(rq_job *job, float *logits)
{
    tell_token(job, RQ_EVENT_PROMPT_TOKEN, job->tokens[++job->scored], logits);
}

void rq_job_accept(rq_job *job, int32_t token, float *logits, double now)
{
    const rq_request *request = &job->request;
    job->tokens[job->count++] = token;
    if (job->usage.generated_tokens++ == 0)
        job->first_token_at = now;
    job->usage.decode_seconds = now - job->first_token_at;
    rq_sampler_accept(&job->sampler, token);
    rq_lookup_accept(&job->lookup, job->tokens, job->count);
    if (request->guide.accept)
        request->guide.accept(request->guide.state, token);

    tell_token(job, RQ_EVENT_TOKEN, token, logits);
    if (token == job->rules.eos && !request->ignore_eos)
        finish_as(job, RQ_FINISH_STOP);
    finish_if_full(job);
}

void rq_job_conclude(rq_job *job, double now)
{
    if (!job->started)
        job->usage.queue_seconds = now - job->submitted_at;
    tell(job, (rq_event){.kind = RQ_EVENT_DONE,
                         .finish = job->finish,
                         .error = job->finish == RQ_FINISH_ERROR ? &job->error : NULL});
    rq_latch_open(&job->done);
}
