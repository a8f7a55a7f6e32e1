#include "support/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_STEPS = 1000000 };

static double scripted_clock(void *be)
{
    return ((const scripted_backend *)be)->now;
}

static void keep_notice(void *user, const char *message)
{
    rig *r = user;
    r->notice_count++;
    snprintf(r->notice, sizeof r->notice, "%s", message);
}

static int given_or(int given, int fallback)
{
    return given ? given : fallback;
}

void rig_open(rig *r, rig_options o)
{
    o.sequences = given_or(o.sequences, 16);
    o.max_rows = given_or(o.max_rows, SCRIPT_MAX_ROWS);
    o.context = given_or(o.context, 1 << 17);
    o.pages = given_or(o.pages, 2 * o.context / RQ_PAGE_TOKENS + 2);
    const int tails = o.sequences + given_or(o.saved_tails, 64);
    *r = (rig){
        .options = o,
        .be = scripted_open(o.model, o.pages, tails),
        .rules = {SCRIPT_VOCAB, SCRIPT_VOCAB, o.context, SCRIPT_EOS,
                  o.drafts && o.draft != RQ_DRAFT_MODEL},
    };
    const rq_scheduler_options options = {
        .be = &r->be->base,
        .network = &r->be->network,
        .sequences = o.sequences,
        .max_rows = o.max_rows,
        .least_rows = o.least_rows,
        .draft = o.drafts ? o.draft : RQ_DRAFT_NONE,
        .draft_tokens = o.draft_tokens,
        .cache = {SCRIPT_SIZES, o.pages, tails, o.spill, o.key, {keep_notice, r}},
        .clock = {scripted_clock, r->be},
    };
    rq_error err;
    assert_ok(rq_scheduler_open(&r->scheduler, &options, &err), err);
}

void rig_close(rig *r)
{
    const rq_statistics s = rig_statistics(r);
    assert_int_equal(s.running + s.waiting + s.used_pages, 0);
    assert_int_equal(s.free_pages + s.cached_pages, r->options.pages);
    rq_scheduler_close(r->scheduler);
    scripted_close(r->be);
}

bool rig_step(rig *r)
{
    const bool busy = rq_scheduler_step(r->scheduler);
    rq_scheduler_conclude(r->scheduler);
    return busy;
}

void rig_drain(rig *r)
{
    for (int steps = 0; rig_step(r); steps++)
        assert_true(steps < MOST_STEPS);
}

rq_statistics rig_statistics(const rig *r)
{
    return rq_scheduler_statistics(r->scheduler);
}

void client_add(client *c, uint64_t seed, int count)
{
    for (int i = 0; i < count; i++) {
        const int32_t token = rq_mix64(rq_mix64(seed) + i) % SCRIPT_VOCAB;
        assert_int_equal(rq_tokens_append(&c->tokens, &token, 1, NULL), RQ_OK);
    }
}

static bool hear(void *user, const rq_event *event)
{
    client *c = user;
    assert_int_equal(c->finish, RQ_FINISH_NONE);
    c->usage = *event->usage;
    c->finish = event->finish;
    if (event->kind == RQ_EVENT_PROMPT_TOKEN)
        assert_int_equal(event->chosen.token, c->tokens.ids[++c->prompt_scores]);
    if (event->kind != RQ_EVENT_TOKEN)
        return true;

    if (c->request.top_logprobs && !c->request.guide.allowed)
        assert_int_equal(event->top[0].token, event->chosen.token);
    if (c->usage.generated_tokens > 1)
        c->longest_pause = RQ_MAX(c->longest_pause, c->rig->be->now - c->last_token_at);
    c->last_token_at = c->rig->be->now;
    assert_int_equal(rq_tokens_append(&c->tokens, &event->chosen.token, 1, NULL), RQ_OK);
    return c->usage.generated_tokens != c->stop_after;
}

void client_submit(client *c, rig *r, int max_tokens)
{
    *c =
        (client){.tokens = c->tokens, .request = c->request, .stop_after = c->stop_after, .rig = r};
    c->request.prompt = c->tokens.ids;
    c->request.prompt_length = c->tokens.count;
    c->request.max_tokens = max_tokens;
    c->request.sampling = RQ_SAMPLING_DEFAULTS;
    c->request.listener = hear;
    c->request.user = c;
    rq_error err;
    assert_ok(rq_job_open(&c->job, &c->request, &r->rules, r->be->now, &err), err);
    rq_scheduler_add(r->scheduler, c->job);
}

void client_collect(client *c)
{
    assert_int_not_equal(c->finish, RQ_FINISH_NONE);
    rq_job_close(c->job);
    c->job = NULL;
    assert_int_equal(c->tokens.count, c->usage.prompt_tokens + c->usage.generated_tokens);
    if (c->request.guide.allowed || c->rig->options.model.rounds)
        return;
    const size_t bytes = c->tokens.count * sizeof(int32_t);
    int32_t *cold = memcpy(malloc(bytes), c->tokens.ids, bytes);
    script_continue(c->rig->options.model, cold, c->usage.prompt_tokens, c->usage.generated_tokens);
    assert_int_equal(memcmp(cold, c->tokens.ids, bytes), 0);
    free(cold);
}

int client_ask(client *c, rig *r, int max_tokens)
{
    client_submit(c, r, max_tokens);
    rig_drain(r);
    client_collect(c);
    assert_int_not_equal(c->finish, RQ_FINISH_ERROR);
    return c->usage.prompt_tokens - c->usage.cached_tokens;
}

void client_free(client *c)
{
    rq_tokens_free(&c->tokens);
    *c = (client){0};
}
