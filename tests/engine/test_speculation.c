/* The engine on the real model and its real drafters: drafts change nothing but the time. The tests
 * take a GPU if there is one. */
#include <math.h>
#include <string.h>

#include "engine/draft/draft_options.h"
#include "engine/engine.h"
#include "model/drafter/guess.h"
#include "support/golden.h"
#include "support/testing.h"

enum { CONTEXT = 2 * RQ_PAGE_TOKENS, LONGEST_REPLY = 48, STREAMS = 16, TOP = RQ_MAX_TOP_LOGPROBS };

static const char *const MODELS[] = {DEMO_MODEL, DEMO_DSPARK};
static const rq_draw GREEDY[RQ_MAX_LOGIT_ROWS];

/* Stands between the engine and the back end, to watch the steps and to plant faults. */
static struct {
    const rq_device *device;
    const rq_backend_ops *real;
    rq_backend_ops ops;
    int vocab;
    int spoiled;            /* the position at which a first draft is made wrong, or 0 */
    bool takes_likeliest;   /* drafts are greedy, and stand if they are the model's likeliest */
    bool rejected[CONTEXT]; /* with one sequence: where drafts began to be taken back */
    int end;
    int32_t next[RQ_DECODE_ROWS], draft_after[RQ_MAX_LOGIT_ROWS]; /* -1 for none */
} spy;

static bool spy_begin(rq_backend *be, const rq_batch *batch, int replay_key)
{
    const rq_span *span = batch->spans;
    if (!rq_is_for_drafter(batch)) {
        spy.rejected[span->position] |= span->position < spy.end;
        spy.end = span->position + span->rows;
    }
    for (int row = 0; batch->rows <= RQ_DECODE_ROWS && row < batch->rows; span++)
        for (int i = 1; i <= span->rows; i++, row++)
            spy.next[row] = i < span->rows ? batch->tokens[row + 1] : -1;
    return spy.real->begin(be, batch, replay_key);
}

static void spy_head(rq_backend *be, const int32_t *rows, int count)
{
    for (int i = 0; i < count; i++)
        spy.draft_after[i] = rows[i] < RQ_DECODE_ROWS ? spy.next[rows[i]] : -1;
    spy.real->head(be, rows, count);
}

static rq_status spy_draw(rq_backend *be, int32_t *tokens, const rq_draw *draws, int count,
                          rq_error *err)
{
    RQ_TRY(spy.real->draw(be, tokens, draws, count, err));
    if (!spy.takes_likeliest)
        return RQ_OK;
    int32_t likeliest[RQ_MAX_LOGIT_ROWS];
    RQ_TRY(spy.real->draw(be, likeliest, GREEDY, count, err));
    for (int i = 0; i < count; i++)
        if (spy.draft_after[i] == likeliest[i])
            tokens[i] = likeliest[i];
    return RQ_OK;
}

static rq_status spy_guess(rq_backend *be, rq_guess *out, const rq_guess_args *args,
                           const rq_draw *draws, rq_error *err)
{
    RQ_TRY(spy.real->guess(be, out, args, spy.takes_likeliest ? GREEDY : draws, err));
    if (draws->position == spy.spoiled)
        out->token = spy.vocab - 1; /* a marker that prose never has */
    return RQ_OK;
}

static rq_status spy_open(rq_backend **out, const rq_network *network,
                          const rq_backend_options *options, rq_error *err)
{
    RQ_TRY(spy.device->open(out, network, options, err));
    spy.real = (*out)->ops;
    spy.ops = *spy.real;
    spy.ops.begin = spy_begin;
    spy.ops.head = spy_head;
    spy.ops.draw = spy_draw;
    spy.ops.guess = spy_guess;
    spy.vocab = network->shape.vocab;
    (*out)->ops = &spy.ops;
    return RQ_OK;
}

static rq_engine *start(const char *path, rq_draft_mode mode, int draft_tokens, int sequences)
{
    static const rq_device spied = {.open = spy_open};
    rq_model *model;
    rq_plan plan;
    rq_engine *engine;
    rq_error err;
    const rq_plan_request request = {.threads = 1,
                                     .context = CONTEXT,
                                     .sequences = sequences,
                                     .pool = RQ_POOL_SMALL,
                                     .pool_tokens = sequences * CONTEXT};
    assert_ok(rq_model_open(&model, path, &err), err);
    assert_ok(rq_plan_make(&plan, rq_model_network(model), &request, &err), err);
    assert_ok(rq_draft_plan(&plan, NULL, model, &request, &(rq_draft_options){.mode = mode}, &err),
              err);
    memset(&spy, 0, sizeof spy);
    spy.device = plan.device;
    plan.device = &spied;
    const rq_engine_config config = {.draft = mode, .draft_tokens = draft_tokens};
    assert_ok(rq_engine_start(&engine, model, &plan, &config, &err), err);
    return engine;
}

typedef struct {
    struct {
        rq_scored_token chosen, top[TOP];
    } tokens[LONGEST_REPLY];
    int count;
    rq_usage usage;
    rq_job *job;
} reply;

static bool hear(void *user, const rq_event *event)
{
    reply *r = user;
    r->usage = *event->usage;
    if (event->kind == RQ_EVENT_TOKEN) {
        memcpy(r->tokens[r->count].top, event->top, sizeof r->tokens[0].top);
        r->tokens[r->count++].chosen = event->chosen;
    }
    return true;
}

/* The prompt is `length` tokens of prose, from `first`. */
static void submit(reply *r, rq_engine *engine, int first, int length, rq_request request)
{
    *r = (reply){0};
    request.prompt = golden_prompts()[GOLDEN_PROSE].ids + first;
    request.prompt_length = length;
    request.ignore_eos = request.logprobs = true;
    request.top_logprobs = TOP;
    request.listener = hear;
    request.user = r;
    rq_error err;
    assert_ok(rq_engine_submit(&r->job, engine, &request, &err), err);
}

static void collect(reply *r)
{
    rq_job_wait(r->job);
    rq_job_close(r->job);
}

static void assert_same(const reply *a, const reply *b, int count)
{
    for (int i = 0; i < count; i++) {
        assert_true(a[i].count > 0);
        assert_memory_equal(a[i].tokens, b[i].tokens, sizeof a[i].tokens);
    }
}

enum { AROUND = 10, OFFSETS = 2 * AROUND };

/* Each position near the end of the first window, and near the end of the first page. */
static int position_around(int offset)
{
    return (offset < AROUND ? RQ_WINDOW : RQ_PAGE_TOKENS) - AROUND / 2 + offset % AROUND;
}

static void ask_around_boundaries(reply out[OFFSETS], rq_engine *engine)
{
    rq_request request = {.max_tokens = 12, .sampling = RQ_SAMPLING_DEFAULTS};
    request.sampling.temperature = 0;
    for (int i = 0; i < OFFSETS; i++) {
        spy.spoiled = position_around(i);
        spy.end = 0;
        submit(&out[i], engine, 0, spy.spoiled - 1, request);
        collect(&out[i]);
    }
    rq_engine_close(engine);
}

static void test_greedy_bits_are_the_same_with_rejections_at_every_offset(void **state)
{
    (void)state;
    static reply plain[OFFSETS], drafted[OFFSETS];
    ask_around_boundaries(plain, start(DEMO_MODEL, RQ_DRAFT_NONE, 0, 1));
    for (size_t m = 0; m < RQ_COUNT(MODELS); m++) {
        ask_around_boundaries(drafted, start(MODELS[m], RQ_DRAFT_MODEL, RQ_MAX_DRAFT, 1));
        assert_same(plain, drafted, OFFSETS);
        int accepted = 0;
        for (int i = 0; i < OFFSETS; i++) {
            assert_true(spy.rejected[position_around(i)]);
            accepted += drafted[i].usage.accepted_tokens;
        }
        assert_true(accepted > OFFSETS);
    }
}

/* Bans a different third of the vocabulary at each token but every fourth. */
typedef struct {
    int count;
    uint32_t mask[GOLDEN_VOCAB / 32];
} fussy;

static const uint32_t *fussy_allowed(void *state)
{
    fussy *f = state;
    memset(f->mask, 0, sizeof f->mask);
    for (int t = 0; t < GOLDEN_VOCAB; t++)
        f->mask[t / 32] |= (uint32_t)((t + f->count) % 3 != 0) << t % 32;
    return f->count % 4 ? f->mask : NULL;
}

static void fussy_accept(void *state, int32_t token)
{
    (void)token;
    ((fussy *)state)->count++;
}

/* Each sequence has its own mix of settings. Prompts are short enough to be read in decode steps,
 * whose bits do not depend on which of them arrive together. */
static void ask_with_all_settings(reply out[STREAMS], rq_engine *engine, float bias)
{
    const rq_bias biases[] = {{223, bias}, {314, bias}, {696, bias}};
    fussy guides[STREAMS] = {0};
    for (int i = 0; i < STREAMS; i++) {
        rq_request request = {.max_tokens = 20 + i, .sampling = RQ_SAMPLING_DEFAULTS};
        rq_sampling *s = &request.sampling;
        s->seed = i;
        s->temperature = i % 3 * 0.5F;
        s->top_p = i & 1 ? 0.8F : 1;
        s->repetition_penalty = i & 2 ? 1.3F : 1;
        s->frequency_penalty = i & 2 ? 0.5F : 0;
        s->biases = biases;
        s->bias_count = i < STREAMS / 2 ? 0 : RQ_COUNT(biases);
        if (i & 4)
            request.guide = (rq_guide){fussy_allowed, fussy_accept, &guides[i]};
        submit(&out[i], engine, 9 * i, RQ_DECODE_ROWS / STREAMS, request);
    }
    for (int i = 0; i < STREAMS; i++)
        collect(&out[i]);
    rq_engine_close(engine);
}

static void test_seeded_sequences_are_the_same_under_any_settings(void **state)
{
    (void)state;
    static reply plain[STREAMS], drafted[STREAMS];
    ask_with_all_settings(plain, start(DEMO_MODEL, RQ_DRAFT_NONE, 0, STREAMS), 2);
    for (size_t m = 0; m < RQ_COUNT(MODELS); m++) {
        ask_with_all_settings(drafted, start(MODELS[m], RQ_DRAFT_MODEL, 3, STREAMS), 2);
        assert_same(plain, drafted, STREAMS);
        for (int i = 0; i < STREAMS; i++)
            assert_in_range(drafted[i].usage.accepted_tokens, 1,
                            drafted[i].usage.drafted_tokens - 1);
        ask_with_all_settings(drafted, start(MODELS[m], RQ_DRAFT_AUTO, 0, STREAMS), 2);
        assert_same(plain, drafted, STREAMS);
    }
}

/* The sequences with biases repeat a few tokens, which gives lookup much to guess. */
static void test_so_they_are_with_lookup(void **state)
{
    (void)state;
    static reply plain[STREAMS], drafted[STREAMS];
    ask_with_all_settings(plain, start(DEMO_MODEL, RQ_DRAFT_NONE, 0, STREAMS), 50);
    ask_with_all_settings(drafted, start(DEMO_MODEL, RQ_DRAFT_LOOKUP, 0, STREAMS), 50);
    assert_same(plain, drafted, STREAMS);
    for (int i = STREAMS / 2; i < STREAMS; i++)
        assert_true(drafted[i].usage.accepted_tokens > 0);
}

enum { RANKS = 4 };

/* How often each of the likeliest tokens was drawn, less how often plain sampling would draw it. */
typedef struct {
    double excess[RANKS], variance[RANKS];
} census;

/* A position is left out if the listed tokens do not reach `top_p`. */
static void count_draw(census *c, rq_scored_token chosen, const rq_scored_token *top, float top_p)
{
    double kept = top_p < 1 ? 0 : 1;
    int size = top_p < 1 ? 0 : TOP;
    while (size < TOP && kept < top_p)
        kept += expf(top[size++].logprob);
    for (int rank = 0; kept >= top_p && rank < RANKS; rank++) {
        const double chance = rank < size ? expf(top[rank].logprob) / kept : 0;
        c->excess[rank] += (chosen.token == top[rank].token) - chance;
        c->variance[rank] += chance * (1 - chance);
    }
}

static void count_replies(census *c, rq_engine *engine, float top_p, int first_seed)
{
    static reply replies[STREAMS];
    for (int i = 0; i < STREAMS; i++) {
        rq_request request = {.max_tokens = LONGEST_REPLY, .sampling = RQ_SAMPLING_DEFAULTS};
        request.sampling.top_p = top_p;
        request.sampling.seed = first_seed + i;
        submit(&replies[i], engine, 9 * i, RQ_DECODE_ROWS / STREAMS, request);
    }
    for (reply *r = replies; r < replies + STREAMS; r++) {
        collect(r);
        for (int i = 0; i < r->count; i++)
            count_draw(c, r->tokens[i].chosen, r->tokens[i].top, top_p);
    }
}

/* The largest departure from the model's distribution, in standard deviations. Runs with and
 * without drafts have different seeds: with the same, they would be the same. */
static double departure(rq_draft_mode mode, float top_p, bool planted)
{
    enum { REPLIES = 2 * STREAMS };
    rq_engine *engine = start(DEMO_MODEL, mode, 1, STREAMS);
    spy.takes_likeliest = planted;
    census c = {0};
    for (int done = 0; done < REPLIES; done += STREAMS)
        count_replies(&c, engine, top_p, (int)mode * REPLIES + done);
    assert_int_equal(rq_engine_statistics(engine).accepted_tokens > 0, mode != RQ_DRAFT_NONE);
    rq_engine_close(engine);
    double largest = 0;
    for (int rank = 0; rank < RANKS; rank++)
        largest = fmax(largest, fabs(c.excess[rank]) / sqrt(c.variance[rank]));
    print_message("%s, top-p %g: %.1f standard deviations\n",
                  planted                  ? "planted fault"
                  : mode == RQ_DRAFT_MODEL ? "drafts"
                                           : "no drafts",
                  top_p, largest);
    return largest;
}

/* By chance, one of four ranks would pass the limit about once in 4,000 runs. */
static void test_sampling_keeps_its_distribution(void **state)
{
    (void)state;
    static const double LIMIT = 4;
    static const float TOP_PS[] = {1, 0.7F};
    for (size_t i = 0; i < RQ_COUNT(TOP_PS); i++) {
        assert_true(departure(RQ_DRAFT_NONE, TOP_PS[i], false) < LIMIT);
        assert_true(departure(RQ_DRAFT_MODEL, TOP_PS[i], false) < LIMIT);
        assert_true(departure(RQ_DRAFT_MODEL, TOP_PS[i], true) > LIMIT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_greedy_bits_are_the_same_with_rejections_at_every_offset),
        cmocka_unit_test(test_seeded_sequences_are_the_same_under_any_settings),
        cmocka_unit_test(test_so_they_are_with_lookup),
        cmocka_unit_test(test_sampling_keeps_its_distribution),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
