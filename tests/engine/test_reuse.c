/* On each demo model in exact mode, every kind of reuse gives the log-probabilities of a cold
 * start. A cold start here is a request for the prompt's log-probabilities, which computes all of
 * it. */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "engine/engine.h"
#include "support/golden.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { LONGEST = 420, SHARED = 262, TOP = 8, CLIENTS = 16 };

typedef struct {
    int32_t tokens[LONGEST];
    int prompt, length;
    rq_scored_token top[LONGEST][TOP]; /* of the prediction of each token */
    int heard;                         /* the position of the next token to be told */
    rq_usage usage;
    rq_job *job;
} probe;

static const char *model_path;
static const golden *text;

static rq_engine *start(rq_plan_request request, rq_engine_config config)
{
    rq_model *model;
    rq_plan plan;
    rq_engine *engine;
    rq_error err;
    request.context = 2 * RQ_PAGE_TOKENS;
    request.threads = 1;
    request.pool = RQ_POOL_SMALL;
    assert_ok(rq_model_open(&model, model_path, &err), err);
    assert_ok(rq_plan_make(&plan, rq_model_network(model), &request, &err), err);
    assert_ok(rq_engine_start(&engine, model, &plan, &config, &err), err);
    return engine;
}

static bool hear(void *user, const rq_event *event)
{
    probe *p = user;
    p->usage = *event->usage;
    if (event->top_count) {
        memcpy(p->top[p->heard], event->top, sizeof p->top[0]);
        p->tokens[p->heard++] = event->chosen.token;
    }
    return true;
}

static void submit(probe *p, rq_engine *engine, int max_tokens, bool cold, float temperature)
{
    rq_request request = {
        .prompt = p->tokens,
        .prompt_length = p->prompt,
        .max_tokens = max_tokens,
        .ignore_eos = true,
        .sampling = RQ_SAMPLING_DEFAULTS,
        .logprobs = true,
        .prompt_logprobs = cold,
        .top_logprobs = TOP,
        .listener = hear,
        .user = p,
    };
    request.sampling.temperature = temperature;
    p->heard = cold ? 1 : p->prompt;
    p->length = p->prompt + max_tokens;
    rq_error err;
    assert_ok(rq_engine_submit(&p->job, engine, &request, &err), err);
}

static void collect(probe *p)
{
    rq_job_wait(p->job);
    rq_job_close(p->job);
    assert_int_equal(p->heard, p->length);
}

/* The start of a golden prompt; with a `variant`, its tokens from `from` on are others. */
static probe *prompt_of(probe *p, int length, int from, int variant)
{
    const int32_t *ids = text->ids;
    for (int i = 0; i < length; i++)
        p->tokens[i] = ids[i < from ? i : i + 50 * variant];
    p->prompt = length;
    return p;
}

/* Holds each prediction to the mean error that the goldens allow float32. */
static void assert_close(const probe *warm, const probe *cold, int position)
{
    double error = 0;
    for (int k = 0; k < TOP; k++)
        error += fabsf(warm->top[position][k].logprob - cold->top[position][k].logprob) / TOP;
    if (!(error <= golden_limits_for(true).mean_error))
        fail_msg("at position %d the error is %g", position, error);
}

/* The golden prompt, and two variants of it that part just before and after a page's edge. */
static const int PARTINGS[] = {LONGEST, RQ_PAGE_TOKENS - 2, SHARED};
static probe cold_runs[RQ_COUNT(PARTINGS)];

static int run_cold(void **state)
{
    (void)state;
    rq_engine *engine = start((rq_plan_request){.exact = true}, (rq_engine_config){0});
    for (size_t i = 0; i < RQ_COUNT(PARTINGS); i++) {
        submit(prompt_of(&cold_runs[i], SHARED + 2 * CLIENTS, PARTINGS[i], i), engine, 1, true, 0);
        collect(&cold_runs[i]);
        assert_int_equal(cold_runs[i].usage.cached_tokens, 0);
    }
    rq_engine_close(engine);
    return 0;
}

/* Asks for the token after `length` of a variant, and returns how many came from the cache. */
static int ask(rq_engine *engine, int variant, int length)
{
    static probe p;
    submit(prompt_of(&p, length, PARTINGS[variant], variant), engine, 1, false, 0);
    collect(&p);
    assert_close(&p, &cold_runs[variant], length);
    return p.usage.cached_tokens;
}

static void test_extending_and_going_back_around_each_boundary(void **state)
{
    (void)state;
    static const int LENGTHS[] = {3, 4, 5, 127, 128, 129, 255, 256, 257};
    rq_engine *engine = start((rq_plan_request){.exact = true}, (rq_engine_config){0});
    for (size_t i = 0; i < RQ_COUNT(LENGTHS); i++)
        assert_int_equal(ask(engine, 0, LENGTHS[i]), i ? LENGTHS[i - 1] : 0);
    /* As far back as a tail reaches, and onto other tokens. */
    assert_int_equal(ask(engine, 0, 255 - RQ_SPARE_SLOTS + 1), 255 - RQ_SPARE_SLOTS);
    assert_int_equal(ask(engine, 1, 270), PARTINGS[1]);
    assert_int_equal(ask(engine, 0, SHARED + RQ_SPARE_SLOTS), 257);
    assert_int_equal(ask(engine, 2, 280), SHARED);
    rq_engine_close(engine);
}

static bool wait_at_gate(void *gate, const rq_event *event)
{
    if (event->kind == RQ_EVENT_DONE) {
        pthread_barrier_wait(gate); /* the engine's thread is held */
        pthread_barrier_wait(gate); /* and is let go */
    }
    return true;
}

/* Holds the engine in a listener meanwhile, so that on a busy machine too the clients arrive
 * before it starts on the first. */
static void submit_together(probe probes[CLIENTS], rq_engine *engine)
{
    pthread_barrier_t gate;
    pthread_barrier_init(&gate, NULL, 2);
    const rq_request holder = {.prompt = probes[0].tokens,
                               .prompt_length = 1,
                               .sampling = RQ_SAMPLING_DEFAULTS,
                               .listener = wait_at_gate,
                               .user = &gate};
    rq_job *job;
    rq_error err;
    assert_ok(rq_engine_submit(&job, engine, &holder, &err), err);
    pthread_barrier_wait(&gate);
    for (int i = 0; i < CLIENTS; i++)
        submit(&probes[i], engine, 1, false, 0);
    pthread_barrier_wait(&gate);
    rq_job_close(job);
    pthread_barrier_destroy(&gate);
}

/* Sixteen clients at once share a start, on a pool so small that their states go to RAM. Then
 * they come back from there, and after a restart from disk. */
static void test_sharing_eviction_ram_and_disk(void **state)
{
    (void)state;
    static probe probes[CLIENTS];
    const rq_path folder = scratch_path("cache");
    const rq_engine_config config = {.spill = {128 << 20, folder.text, RQ_DEFAULT_DISK_BYTES}};
    const rq_plan_request request = {.exact = true, .sequences = CLIENTS, .pool_tokens = 1024};
    rq_engine *engine = start(request, config);
    for (int round = 0; round < 3; round++) {
        if (round == 2) {
            assert_true(rq_engine_statistics(engine).ram_bytes > 0);
            rq_engine_close(engine);
            engine = start(request, config);
        }
        for (int i = 0; i < CLIENTS; i++) {
            const int variant = i % RQ_COUNT(PARTINGS);
            prompt_of(&probes[i], SHARED + CLIENTS + i / 2 + 3 * round, PARTINGS[variant], variant);
        }
        submit_together(probes, engine);
        for (int i = 0; i < CLIENTS; i++) {
            collect(&probes[i]);
            assert_close(&probes[i], &cold_runs[i % RQ_COUNT(PARTINGS)], probes[i].prompt);
            assert_true(probes[i].usage.cached_tokens >= (round ? SHARED : i ? PARTINGS[1] : 0));
        }
    }
    rq_engine_close(engine);
}

static int draft_and_compare(int prompt, float temperature)
{
    static probe probes[2];
    for (int drafts = 0; drafts < 2; drafts++) {
        const rq_engine_config config = {.draft = drafts ? RQ_DRAFT_LOOKUP : RQ_DRAFT_NONE};
        rq_engine *engine = start((rq_plan_request){0}, config);
        submit(prompt_of(&probes[drafts], prompt, LONGEST, 0), engine, 150, false, temperature);
        collect(&probes[drafts]);
        rq_engine_close(engine);
    }
    assert_memory_equal(probes[0].tokens, probes[1].tokens, sizeof probes[0].tokens);
    assert_memory_equal(probes[0].top, probes[1].top, sizeof probes[0].top);
    assert_true(probes[1].usage.drafted_tokens > probes[1].usage.accepted_tokens);
    return probes[1].usage.accepted_tokens;
}

static void test_drafts_change_not_a_bit(void **state)
{
    (void)state;
    assert_true(draft_and_compare(120, 0) + draft_and_compare(40, 0.7F) > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_extending_and_going_back_around_each_boundary),
        cmocka_unit_test(test_sharing_eviction_ram_and_disk),
        cmocka_unit_test(test_drafts_change_not_a_bit),
    };
    model_path = DEMO_MODEL;
    text = &golden_prompts()[GOLDEN_PROMPTS - 1];
    const int failed = cmocka_run_group_tests_name("V4", tests, run_cold, NULL);

    static golden v41_text = {.length = GOLDEN_LONGEST};
    golden_read(&v41_text, "v41/prompt");
    model_path = DEMO_V41;
    text = &v41_text;
    return failed + cmocka_run_group_tests_name("V4.1", tests, run_cold, NULL);
}
