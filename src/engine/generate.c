#include "engine/generate.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/os.h"
#include "engine/model_tokenizer.h"
#include "text/chat/reply.h"

/* Carries a job's events from the engine's thread to the caller's. */
typedef struct {
    const rq_generation *generation;
    rq_reply *reply;
    bool stopped; /* by a callback */

    rq_semaphore news;
    pthread_mutex_t lock;
    rq_outcome latest; /* under the lock */
    int32_t *tokens;   /* [context]; as many as `latest` counts are settled */
    rq_error error;
} relay;

static bool listen(void *user, const rq_event *event)
{
    relay *r = user;
    pthread_mutex_lock(&r->lock);
    r->latest = (rq_outcome){event->finish, *event->usage};
    if (event->kind == RQ_EVENT_TOKEN)
        r->tokens[event->usage->generated_tokens - 1] = event->chosen.token;
    if (event->error)
        r->error = *event->error;
    pthread_mutex_unlock(&r->lock);
    rq_semaphore_post(&r->news);
    return true;
}

static void pass_on(void *user, rq_part part, const char *text, size_t size)
{
    relay *r = user;
    const rq_generation *g = r->generation;
    const rq_text_callback callback = part == RQ_PART_REASONING ? g->on_reasoning : g->on_answer;
    if (callback && !r->stopped)
        r->stopped = !callback(g->user, text, size);
}

static void follow(rq_outcome *out, relay *r, rq_job *job, int32_t skipped)
{
    const rq_generation *g = r->generation;
    int fed = 0;
    do {
        rq_semaphore_wait(&r->news);
        pthread_mutex_lock(&r->lock);
        *out = r->latest;
        pthread_mutex_unlock(&r->lock);
        if (g->on_progress && !g->on_progress(g->user, &out->usage))
            r->stopped = true;
        for (; fed < out->usage.generated_tokens && !r->stopped; fed++)
            if (r->tokens[fed] != skipped)
                rq_reply_feed(r->reply, r->tokens[fed]);
        if (r->stopped)
            rq_job_cancel(job);
    } while (out->finish == RQ_FINISH_NONE);
}

static float given_or(float given, float fallback)
{
    return given == RQ_MODEL_DEFAULT ? fallback : given;
}

rq_sampling rq_sampling_settle(rq_sampling s, const rq_engine *engine)
{
    const rq_sampling_defaults model = rq_model_sampling(rq_engine_model(engine));
    s.temperature = given_or(s.temperature, model.temperature);
    s.top_k = s.top_k == RQ_MODEL_DEFAULT ? model.top_k : s.top_k;
    s.top_p = given_or(s.top_p, model.top_p);
    s.min_p = given_or(s.min_p, model.min_p);
    s.repetition_penalty = given_or(s.repetition_penalty, model.repetition_penalty);
    s.presence_penalty = given_or(s.presence_penalty, model.presence_penalty);
    s.frequency_penalty = given_or(s.frequency_penalty, model.frequency_penalty);
    return s;
}

/* NULL for raw text. */
static const rq_chat_format *format_of(const rq_generation *g, const rq_model *model)
{
    if (!g->chat)
        return NULL;
    return g->chat->revision ? g->chat->revision : rq_model_chat_format(model);
}

static rq_status relay_reply(rq_outcome *out, relay *r, rq_engine *engine, const rq_prompt *prompt,
                             rq_error *err)
{
    const rq_generation *g = r->generation;
    const rq_tokenizer *tokenizer = rq_engine_tokenizer(engine);
    const rq_reply_options options = {.revision = format_of(g, rq_engine_model(engine)),
                                      .in_reasoning = prompt->in_reasoning,
                                      .sink = pass_on,
                                      .user = r};
    const rq_request request = {
        .prompt = prompt->tokens.ids,
        .prompt_length = prompt->tokens.count,
        .preamble = prompt->preamble,
        .max_tokens = g->max_tokens ? g->max_tokens : INT_MAX,
        .ignore_eos = g->ignore_eos,
        .sampling = rq_sampling_settle(g->sampling, engine),
        .listener = listen,
        .user = r,
    };
    rq_job *job;
    RQ_TRY(rq_reply_open(&r->reply, tokenizer, &options, err));
    RQ_TRY(rq_engine_submit(&job, engine, &request, err));
    follow(out, r, job, g->ignore_eos ? rq_tokenizer_marker(tokenizer, RQ_MARKER_EOS) : -1);
    rq_job_close(job);

    if (out->finish == RQ_FINISH_ERROR)
        return rq_fail(err, r->error.status, "%s", r->error.message);
    rq_reply_summary summary;
    RQ_TRY(rq_reply_finish(&summary, r->reply, err));
    if (r->stopped)
        out->finish = RQ_FINISH_CANCELLED;
    return RQ_OK;
}

static rq_status encode(rq_prompt *out, const rq_model *model, const rq_tokenizer *tokenizer,
                        const rq_generation *g, rq_error *err)
{
    if (g->chat) {
        rq_chat chat = *g->chat;
        chat.revision = format_of(g, model);
        return rq_chat_encode(out, tokenizer, &chat, err);
    }
    *out = (rq_prompt){0};
    const rq_status status = rq_tokenizer_encode(&out->tokens, tokenizer, g->text.data,
                                                 g->text.size, RQ_TEXT_MARKED, err);
    if (status != RQ_OK)
        rq_tokens_free(&out->tokens);
    return status;
}

rq_status rq_generation_check(const rq_generation *generation, const rq_model *model, int context,
                              rq_error *err)
{
    rq_tokenizer *tokenizer;
    rq_prompt prompt;
    RQ_TRY(rq_model_tokenizer(&tokenizer, model, err));
    const rq_status status = encode(&prompt, model, tokenizer, generation, err);
    rq_tokenizer_close(tokenizer);
    RQ_TRY(status);
    const size_t length = prompt.tokens.count;
    rq_tokens_free(&prompt.tokens);
    return rq_check_prompt_length(length, context, err);
}

rq_status rq_generate(rq_outcome *out, rq_engine *engine, const rq_generation *generation,
                      rq_error *err)
{
    rq_prompt prompt;
    RQ_TRY(encode(&prompt, rq_engine_model(engine), rq_engine_tokenizer(engine), generation, err));
    relay r = {
        .generation = generation,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .tokens = calloc(rq_engine_context(engine), sizeof(int32_t)),
    };
    rq_semaphore_init(&r.news);
    const rq_status status =
        r.tokens ? relay_reply(out, &r, engine, &prompt, err) : rq_fail_memory(err);
    rq_semaphore_destroy(&r.news);
    rq_reply_close(r.reply);
    free(r.tokens);
    rq_tokens_free(&prompt.tokens);
    return status;
}
