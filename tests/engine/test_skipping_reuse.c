/* With a real model whose prompts skip, in a cache that starts full of NaN, every kind of reuse
 * gives the log-probabilities of a run of everything. It uses a GPU if there is one.
 *
 * usage: test_skipping_reuse [DEEP_V41]
 */
#include <math.h>
#include <string.h>

#include "engine/engine.h"
#include "engine/scheduler.h"
#include "model/skipping.h"
#include "support/driver.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { VOCAB = 768, CONTEXT = 1024, BATCH = 64, TAILS = 6, TOP = 8, FAR = 41, REPLY = 12 };

typedef struct {
    int32_t tokens[CONTEXT];
    rq_scored_token top[CONTEXT][TOP]; /* of the prediction of each token */
    int heard;                         /* the position of the next token to be told */
    rq_job *job;
} probe;

static rq_model *model;
static driver d;
static rq_scheduler *scheduler;
static probe cold;
static int length; /* of a prompt whose first FAR tokens skip */

static double no_clock(void *user)
{
    (void)user;
    return 0;
}

static void start(rq_draft_mode draft, int saved_tails, rq_spill_options spill)
{
    const rq_network *network = rq_model_network(model);
    d = driver_open(
        "auto", network,
        (rq_backend_options){
            .exact = true, .threads = 1, .max_rows = BATCH, .context = CONTEXT, .tails = TAILS});
    const rq_scheduler_options options = {.be = d.be,
                                          .network = network,
                                          .sequences = 2,
                                          .max_rows = BATCH,
                                          .draft = draft,
                                          .cache = {rq_cache_layout(NULL, network, true),
                                                    TAILS * d.pages_each, 2 + saved_tails,
                                                    .spill = spill},
                                          .clock = {no_clock, NULL}};
    rq_error err;
    assert_ok(rq_scheduler_open(&scheduler, &options, &err), err);
}

static void stop(void)
{
    rq_scheduler_close(scheduler);
    driver_close(&d);
}

static bool hear(void *user, const rq_event *event)
{
    probe *p = user;
    if (event->error)
        fail_msg("%s", event->error->message);
    if (event->top_count) {
        memcpy(p->top[p->heard], event->top, sizeof p->top[0]);
        p->tokens[p->heard++] = event->chosen.token;
    }
    return true;
}

/* The first `prompt` tokens of the cold run, which asks for every log-probability. */
static void submit(probe *p, int prompt, int max_tokens, uint64_t salt)
{
    rq_request request = {.prompt = cold.tokens,
                          .prompt_length = prompt,
                          .max_tokens = max_tokens,
                          .ignore_eos = true,
                          .sampling = RQ_SAMPLING_DEFAULTS,
                          .logprobs = true,
                          .prompt_logprobs = p == &cold,
                          .top_logprobs = TOP,
                          .cache_salt = salt,
                          .listener = hear,
                          .user = p};
    request.sampling.temperature = 0;
    p->heard = p == &cold ? 1 : prompt;
    rq_error err;
    assert_ok(
        rq_job_open(&p->job, &request, &(rq_job_rules){VOCAB, VOCAB, CONTEXT, 0, true}, 0, &err),
        err);
    rq_scheduler_add(scheduler, p->job);
}

/* Runs all jobs to their end, compares this one's predictions, and returns its usage. */
static rq_usage collect(probe *p)
{
    while (rq_scheduler_step(scheduler))
        continue;
    rq_scheduler_conclude(scheduler);
    const rq_usage usage = p->job->usage;
    rq_job_close(p->job);
    for (int at = usage.prompt_tokens; at < p->heard; at++)
        for (int k = 0; k < TOP; k++)
            if (!(fabsf(p->top[at][k].logprob - cold.top[at][k].logprob) <= 1e-4))
                fail_msg("at position %d: %g, not %g", at, p->top[at][k].logprob,
                         cold.top[at][k].logprob);
    return usage;
}

/* Returns how many tokens came from the cache. */
static int ask(int prompt, uint64_t salt)
{
    static probe p;
    submit(&p, prompt, 1, salt);
    const rq_usage usage = collect(&p);
    assert_int_equal(usage.generated_tokens, 1);
    return usage.cached_tokens;
}

static void step_until_skipped(const probe *p)
{
    rq_scheduler_step(scheduler);
    assert_int_equal(p->job->sequence.length, FAR);
    assert_false(rq_sequence_is_sound(&p->job->sequence));
}

static int run_cold(void **state)
{
    (void)state;
    const int reach = rq_reach(rq_model_network(model));
    print_message("a reach of %d\n", reach);
    length = FAR + reach + RQ_SPARE_SLOTS;
    for (int i = 0; i < length; i++) /* it repeats, so that there are drafts to look up */
        cold.tokens[i] = (int32_t)(rq_mix64(i % 50 + i / 90) % VOCAB);
    start(RQ_DRAFT_NONE, 2, (rq_spill_options){0});
    submit(&cold, length, REPLY, 0);
    collect(&cold);
    stop();
    return 0;
}

/* The reply's drafts are mostly wrong, and are taken back at both places in a pair. */
static void drafts_then_the_device_ram_and_disk(void **state)
{
    (void)state;
    static probe p;
    const rq_path folder = scratch_path("cache");
    const rq_spill_options spill = {64 << 20, folder.text, RQ_DEFAULT_DISK_BYTES};
    const bool drafter = rq_model_network(model)->draft.kind;
    start(drafter ? RQ_DRAFT_MODEL : RQ_DRAFT_LOOKUP, 2, spill);
    submit(&p, length, REPLY, 0);
    step_until_skipped(&p);
    const rq_usage usage = collect(&p);
    assert_true(!drafter || usage.drafted_tokens > usage.accepted_tokens);
    assert_memory_equal(p.tokens + length, cold.tokens + length, REPLY * sizeof *p.tokens);

    assert_int_equal(ask(length + 2, 0), length);
    for (uint64_t salt = 1; salt <= 3; salt++) /* these push it out */
        ask(2, salt);
    assert_true(rq_scheduler_statistics(scheduler).ram_bytes > 0);
    assert_int_equal(ask(length, 0), length - 1);
    stop();

    start(RQ_DRAFT_NONE, 2, spill);
    assert_int_equal(ask(length - RQ_SPARE_SLOTS + 1, 0), length - RQ_SPARE_SLOTS);
    assert_int_equal(ask(length + REPLY - 1, 0), length + REPLY - 2);
    stop();
}

static void nothing_is_left_of_a_prompt_cancelled_while_it_skips(void **state)
{
    (void)state;
    static probe p;
    start(RQ_DRAFT_NONE, 2, (rq_spill_options){0});
    submit(&p, length, 1, 0);
    step_until_skipped(&p);
    rq_scheduler_step(scheduler);
    rq_job_cancel(p.job);
    collect(&p);
    assert_int_equal(ask(FAR + BATCH + 1, 0), 0);
    stop();
}

/* It runs whole beside a short prompt, and then skips. */
static void a_prompt_that_shares_its_batches(void **state)
{
    (void)state;
    static probe p, other;
    start(RQ_DRAFT_NONE, 2, (rq_spill_options){0});
    submit(&other, 10, 1, 1);
    submit(&p, length + 1, 1, 0);
    rq_scheduler_step(scheduler);
    assert_true(p.job->sequence.length > 0 && rq_sequence_is_sound(&p.job->sequence));
    for (int i = 0; i < 2; i++)
        rq_scheduler_step(scheduler);
    assert_false(rq_sequence_is_sound(&p.job->sequence));
    assert_int_equal(collect(&p).generated_tokens + collect(&other).generated_tokens, 2);
    stop();
}

int main(int argc, char **argv)
{
    rq_error err;
    if (rq_model_open(&model, argc > 1 ? argv[1] : DEMO_V41, &err) != RQ_OK ||
        rq_model_find_drafter(model, NULL, RQ_DRAFTER_DSPARK, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return 1;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_then_the_device_ram_and_disk),
        cmocka_unit_test(nothing_is_left_of_a_prompt_cancelled_while_it_skips),
        cmocka_unit_test(a_prompt_that_shares_its_batches),
    };
    const int failed = cmocka_run_group_tests(tests, run_cold, NULL);
    rq_model_close(model);
    return failed > 0;
}
