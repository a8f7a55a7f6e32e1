/* The forward pass of the demo model against tests/golden, on every usable device.
 *
 * usage: test_goldens [FILTER [PROCESSORS [SHARED_MEMORY]]]
 * A test is named PLACE_MODE_WHAT, where the place is a device or, for a GPU with experts on the
 * host, starts with "host". So 'cuda*' is a filter. The numbers make the GPU behave as a smaller
 * card would. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/model.h"
#include "support/driver.h"
#include "support/golden.h"
#include "support/outliers.h"
#include "support/testing.h"

enum {
    VOCAB = GOLDEN_VOCAB,
    SHORT_PROMPTS = 6, /* through 260 tokens, which pass the window and the indexer's top-k */
    CROWD = 32,
    ROW_BYTES = VOCAB * sizeof(float),
};

/* KL grows with the variance of the rounding. Inputs as 8-bit integers, with a scale for 32, give
 * 4.5e-4 in the reference (tests/golden/README.md). A block's step follows its largest value, whose
 * mean square is 5.7 for 32 normal values and 256 with an outlier among them. That is one block of
 * an input's eight. This takes every matrix to read such an input, though only some do. */
#define OUTLIER_KL (4.5e-4 * (7 + 256 / 5.7) / 8)

/* The sizes of a prompt's batches, in turn and over again. A zero ends the list. */
static const int WHOLE[] = {GOLDEN_LONGEST, 0};
static const int ODD[] = {3, 61, 1, 7, 131, 2, 65, 259, 9, 0};
static const int SINGLE[] = {1, 0};
static const int DRAFTS[] = {RQ_DECODE_SPAN, 0};

typedef struct {
    const char *device;
    rq_backend_options options;
} setting;

static const rq_network *demo;
static float logits[GOLDEN_POSITIONS][VOCAB];

static driver open_for(const setting *s, const rq_network *network, int sequences)
{
    rq_backend_options options = s->options;
    options.max_rows = GOLDEN_LONGEST;
    options.context = GOLDEN_LONGEST + GOLDEN_GREEDY;
    options.tails = sequences;
    options.threads = RQ_MAX(options.threads, 1);
    return driver_open(s->device, network, options);
}

/* Feeds `whole` in batches of `sizes`. `out`, if not NULL, receives a row a token. */
static void run(const driver *d, float *out, feed whole, const int *sizes)
{
    for (int done = 0, turn = 0; done < whole.rows; turn = sizes[turn + 1] ? turn + 1 : 0) {
        const feed part = {whole.sequence, whole.tokens, whole.position + done,
                           RQ_MIN(sizes[turn], whole.rows - done)};
        driver_step(d, out ? out + (size_t)done * VOCAB : NULL, &part, 1);
        done += part.rows;
    }
}

/* Prompt i becomes sequence i. */
static void run_prompts(const driver *d, float (*out)[VOCAB], int prompts, const int *sizes)
{
    for (int i = 0; i < prompts; i++) {
        const golden *g = &golden_prompts()[i];
        run(d, out[g->first], (feed){i, g->ids, 0, g->length}, sizes);
    }
}

static void run_exactly(float (*out)[VOCAB], const rq_network *network)
{
    driver d = open_for(&(setting){"cpu", {.exact = true}}, network, GOLDEN_PROMPTS);
    run_prompts(&d, out, GOLDEN_PROMPTS, WHOLE);
    driver_close(&d);
}

/* The goldens list 16 tokens a position. This has the whole vocabulary, and answers to them. */
static const float *reference(void)
{
    static float exact[GOLDEN_POSITIONS][VOCAB];
    static bool known;
    if (!known)
        run_exactly(exact, demo);
    known = true;
    return exact[0];
}

static void assert_logits(const setting *s, int prompts)
{
    const golden_limits limits = golden_limits_for(s->options.exact);
    const golden *last = &golden_prompts()[prompts - 1];
    assert_golden(logits[0], prompts, limits);
    assert_divergence(logits[0], reference(), last->first + last->length, limits.mean_kl);
}

/* Feeds the golden continuations of all prompts together, and checks each token that is drawn. */
static void assert_greedy(const driver *d, const setting *s)
{
    const golden *prompts = golden_prompts();
    const rq_draw draws[GOLDEN_PROMPTS] = {{0}};
    int equal = 0;
    for (int step = 0; step < GOLDEN_GREEDY; step++) {
        feed feeds[GOLDEN_PROMPTS];
        for (int i = 0; i < GOLDEN_PROMPTS; i++)
            feeds[i] = (feed){i, prompts[i].ids, prompts[i].length + step - 1, 1};
        float rows[GOLDEN_PROMPTS][VOCAB];
        driver_step(d, rows[0], feeds, GOLDEN_PROMPTS);
        int32_t drawn[GOLDEN_PROMPTS];
        rq_error err;
        assert_ok(d->be->ops->draw(d->be, drawn, draws, GOLDEN_PROMPTS, &err), err);
        for (int i = 0; i < GOLDEN_PROMPTS; i++) {
            const golden *g = &prompts[i];
            if (drawn[i] == g->ids[g->length + step])
                equal++;
            else if (g->greedy_margin[step] >= golden_limits_for(s->options.exact).greedy_margin)
                fail_msg("prompt of %d tokens: step %d differs at a margin of %g", g->length, step,
                         g->greedy_margin[step]);
        }
    }
    print_message("greedy tokens equal: %d of %d\n", equal, GOLDEN_PROMPTS * GOLDEN_GREEDY);
}

/* The demo model's routing is uneven enough for experts to move, if some are on either side. */
static void assert_traffic(const driver *d, rq_expert_options experts)
{
    const rq_host_traffic traffic = d->be->ops->traffic(d->be);
    print_message("%d picks on the CPU, %d crossings, %d swaps\n", (int)traffic.host_picks,
                  (int)traffic.crossings, (int)traffic.swaps);
    assert_true(traffic.host_picks > 0);
    assert_int_equal(traffic.swaps > 0, !experts.fixed);
    if (!experts.on_host)
        assert_true(traffic.disk_bytes > 0);
}

static void check_goldens(const setting *s, const int *sizes)
{
    driver d = open_for(s, demo, GOLDEN_PROMPTS);
    run_prompts(&d, logits, GOLDEN_PROMPTS, sizes);
    assert_logits(s, GOLDEN_PROMPTS);
    assert_greedy(&d, s);
    if (s->options.experts.on_host || s->options.experts.on_disk)
        assert_traffic(&d, s->options.experts);
    driver_close(&d);
}

static void one_prefill(void **state)
{
    check_goldens(*state, WHOLE);
}

static void odd_chunks(void **state)
{
    check_goldens(*state, ODD);
}

static void token_by_token(void **state)
{
    check_goldens(*state, SINGLE);
}

/* The official code rounds every product's input to FP8, and these are its errors. They have no
 * median, so the mean's limit serves. */
static void in_fp8(void **state)
{
    const golden_limits limits = {0.14, 0.14, 3e-3, 0.965, INFINITY};
    driver d = open_for(*state, demo, GOLDEN_PROMPTS);
    run_prompts(&d, logits, GOLDEN_PROMPTS, WHOLE);
    assert_golden(logits[0], GOLDEN_PROMPTS, limits);
    assert_divergence(logits[0], reference(), GOLDEN_POSITIONS, limits.mean_kl);
    driver_close(&d);
}

static void plain_twins(void **state)
{
    driver d = open_for(*state, demo, SHORT_PROMPTS);
    run_prompts(&d, logits, SHORT_PROMPTS, WHOLE);
    assert_logits(*state, SHORT_PROMPTS);
    driver_close(&d);
}

/* Every batch has a span, of its own length, from each prompt that is not finished. */
static void sequences_together(void **state)
{
    static float rows[GOLDEN_LONGEST][VOCAB];
    const golden *prompts = golden_prompts();
    setting threaded = *(setting *)*state;
    threaded.options.threads = 3;
    driver d = open_for(&threaded, demo, GOLDEN_PROMPTS);
    int done[GOLDEN_PROMPTS] = {0};
    for (int turn = 0; done[GOLDEN_PROMPTS - 1] < GOLDEN_LONGEST; turn++) {
        feed feeds[GOLDEN_PROMPTS];
        int count = 0;
        for (int k = 0; k < GOLDEN_PROMPTS; k++) {
            const int i = (3 * k + turn) % GOLDEN_PROMPTS;
            const int size =
                RQ_MIN(ODD[(i + turn) % (RQ_COUNT(ODD) - 1)], prompts[i].length - done[i]);
            if (size > 0)
                feeds[count++] = (feed){i, prompts[i].ids, done[i], size};
            done[i] += size;
        }
        driver_step(&d, rows[0], feeds, count);
        for (int i = 0, row = 0; i < count; row += feeds[i++].rows)
            memcpy(logits[prompts[feeds[i].sequence].first + feeds[i].position], rows[row],
                   (size_t)feeds[i].rows * ROW_BYTES);
    }
    assert_logits(*state, GOLDEN_PROMPTS);
    driver_close(&d);
}

/* As a prefill and as decode steps, which may round their inputs differently. */
static void check_outliers(const setting *s, const rq_network *network, const float *expected)
{
    driver d = open_for(s, network, GOLDEN_PROMPTS);
    run_prompts(&d, logits, GOLDEN_PROMPTS, WHOLE);
    assert_divergence(logits[0], expected, GOLDEN_POSITIONS, OUTLIER_KL);
    run_prompts(&d, logits, GOLDEN_PROMPTS, DRAFTS);
    assert_divergence(logits[0], expected, GOLDEN_POSITIONS, OUTLIER_KL);
    driver_close(&d);
}

static void outliers(void **state)
{
    static outlier_network changed;
    if (!changed.owned)
        changed = outliers_add(demo, RQ_BF16);
    check_outliers(*state, &changed.network, reference());
}

/* Q8_0 changes the weights, so the expected values are those of the changed weights. */
static void outliers_in_q8_0(void **state)
{
    static outlier_network changed;
    static float expected[GOLDEN_POSITIONS][VOCAB];
    if (!changed.owned) {
        changed = outliers_add(demo, RQ_Q8_0);
        run_exactly(expected, &changed.network);
    }
    check_outliers(*state, &changed.network, expected[0]);
}

static const int32_t *long_text(void)
{
    return golden_prompts()[GOLDEN_PROMPTS - 1].ids;
}

/* The second run has another tail, other pages and another number of threads. */
static void same_bits_twice(void **state)
{
    enum { LENGTH = 300 };
    setting s = *(setting *)*state;
    for (int i = 0; i < 2; i++) {
        s.options.threads = 1 + 2 * i;
        driver d = open_for(&s, demo, 2);
        run(&d, logits[i * LENGTH], (feed){i, long_text(), 0, LENGTH}, ODD);
        driver_close(&d);
    }
    assert_memory_equal(logits[0], logits[LENGTH], (size_t)LENGTH * ROW_BYTES);
}

/* Tokens 248 to 263 end a group of each ratio, and a page. */
enum { DECODE_FROM = 248, DECODED = 16 };

static void prefill_and_decode(const driver *d, float *out, const int *sizes)
{
    run(d, NULL, (feed){0, long_text(), 0, DECODE_FROM}, WHOLE);
    run(d, out, (feed){0, long_text(), DECODE_FROM, DECODED}, sizes);
}

static void same_bits_in_spans(void **state)
{
    static const int spans[][4] = {{8, 0}, {3, 7, 6, 0}, {2, 5, 4, 0}};
    driver d = open_for(*state, demo, 1);
    prefill_and_decode(&d, logits[0], SINGLE);
    for (size_t i = 0; i < RQ_COUNT(spans); i++) {
        prefill_and_decode(&d, logits[DECODED], spans[i]);
        assert_memory_equal(logits[0], logits[DECODED], (size_t)DECODED * ROW_BYTES);
    }
    driver_close(&d);
}

/* The others are short, but for one that is much longer. The row's place changes at every step. */
static void same_bits_in_a_crowd(void **state)
{
    driver d = open_for(*state, demo, CROWD);
    prefill_and_decode(&d, logits[0], SINGLE);
    int lengths[CROWD] = {DECODE_FROM, 600};
    for (int i = 0; i < CROWD; i++) {
        lengths[i] = lengths[i] ? lengths[i] : i % 7;
        run(&d, NULL, (feed){i, long_text() + 20 * i, 0, lengths[i]}, WHOLE);
    }
    for (int step = 0; step < DECODED; step++) {
        feed feeds[CROWD];
        for (int i = 0; i < CROWD; i++)
            feeds[(i + 2 * step) % CROWD] = (feed){i, long_text() + 20 * i, lengths[i] + step, 1};
        driver_step(&d, logits[DECODED], feeds, CROWD);
        assert_memory_equal(logits[step], logits[DECODED + 2 * step], ROW_BYTES);
    }
    driver_close(&d);
}

/* Before each true token, up to eight wrong ones are fed at its place and then forgotten. */
static void taking_tokens_back(void **state)
{
    enum { STEPS = 14 };
    static const int starts[] = {0, 119, 247};
    const int32_t *wrong = long_text() + 500;
    driver d = open_for(*state, demo, 2);
    for (size_t i = 0; i < RQ_COUNT(starts); i++) {
        for (int sequence = 0; sequence < 2; sequence++)
            run(&d, NULL, (feed){sequence, long_text(), 0, starts[i]}, WHOLE);
        run(&d, logits[0], (feed){0, long_text(), starts[i], STEPS}, SINGLE);
        for (int step = 0; step < STEPS; step++) {
            const int position = starts[i] + step;
            run(&d, NULL, (feed){1, wrong, position, RQ_SPARE_SLOTS}, step % 2 ? SINGLE : DRAFTS);
            run(&d, NULL, (feed){1, wrong + 1, position, 1 + step % RQ_SPARE_SLOTS}, DRAFTS);
            run(&d, logits[STEPS], (feed){1, long_text(), position, 1}, SINGLE);
            assert_memory_equal(logits[step], logits[STEPS], ROW_BYTES);
        }
    }
    driver_close(&d);
}

enum { EXACT = 1, DEFAULT = 2, PLAIN = 4, SAME_BITS = 8 /* not while experts move */ };

static const struct {
    const char *name;
    CMUnitTestFunction run;
    int modes;
} CASES[] = {
    {"plain_twins", plain_twins, PLAIN},
    {"one_prefill", one_prefill, EXACT | DEFAULT},
    {"odd_chunks", odd_chunks, EXACT | DEFAULT},
    {"token_by_token", token_by_token, EXACT | DEFAULT},
    {"sequences_together", sequences_together, EXACT | DEFAULT},
    {"outliers", outliers, DEFAULT},
    {"outliers_in_q8_0", outliers_in_q8_0, DEFAULT},
    {"same_bits_twice", same_bits_twice, EXACT | DEFAULT | SAME_BITS},
    {"same_bits_in_spans", same_bits_in_spans, EXACT | DEFAULT | SAME_BITS},
    {"same_bits_in_a_crowd", same_bits_in_a_crowd, EXACT | DEFAULT | SAME_BITS},
    {"taking_tokens_back", taking_tokens_back, EXACT | DEFAULT | SAME_BITS},
};

static int run_cases(const char *device, const char *place, int mode, rq_backend_options options)
{
    options.exact = mode != DEFAULT;
    options.plain = mode == PLAIN;
    setting s = {device, options};
    char names[RQ_COUNT(CASES)][80];
    struct CMUnitTest tests[RQ_COUNT(CASES)];
    const bool moving = options.experts.on_host && !options.experts.fixed;
    size_t count = 0;
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        snprintf(names[i], sizeof names[i], "%s_%s_%s", place, options.exact ? "exact" : "default",
                 CASES[i].name);
        if (CASES[i].modes & mode && !(CASES[i].modes & SAME_BITS && moving))
            tests[count++] = (struct CMUnitTest){names[i], CASES[i].run, NULL, NULL, &s};
    }
    return _cmocka_run_group_tests(device, tests, count, NULL, NULL);
}

/* The demo model has 24 routed experts. With 3 on the host, one layer has none there. */
static int run_with_host_experts(int mode, rq_backend_options options)
{
    static const struct {
        const char *name;
        rq_expert_options experts;
    } places[] = {
        {"host_few", {3, 3, .fixed = true}},
        {"host_all", {24, 24, .fixed = true}},
        {"host_moving", {14, .copied = 14}},
        {"host_moving_from_file", {14, .copied = 0}},
        {"host_moving_unpinned", {14, 7, .unpinned = true}},
        {"host_moving_on_disk", {18, 9, .on_disk = true}},
        {"host_fixed_on_disk", {18, 6, .fixed = true, .on_disk = true, .cache_bytes = 1 << 20}},
    };
    int failed = 0;
    for (size_t i = 0; i < RQ_COUNT(places); i++) {
        options.experts = places[i].experts;
        failed += run_cases("cuda", places[i].name, mode, options);
    }
    return failed;
}

/* On the CPU, a third of the experts are on disk, and a few of those fit in the cache. */
static int run_from_disk(rq_backend_options options)
{
    options.experts = (rq_expert_options){.copied = 16, .on_disk = true, .cache_bytes = 400 << 10};
    setting fast = {"cpu", options}, exact = fast;
    exact.options.exact = true;
    const struct CMUnitTest tests[] = {
        {"cpu_disk_exact_odd_chunks", odd_chunks, NULL, NULL, &exact},
        {"cpu_disk_default_same_bits_in_a_crowd", same_bits_in_a_crowd, NULL, NULL, &fast},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

static int run_in_fp8(rq_backend_options options)
{
    options.fp8 = true;
    setting resident = {"cuda", options}, on_host = resident;
    on_host.options.experts = (rq_expert_options){14, 14, .fixed = true};
    const struct CMUnitTest tests[] = {
        {"cuda_fp8_one_prefill", in_fp8, NULL, NULL, &resident},
        {"host_fp8_one_prefill", in_fp8, NULL, NULL, &on_host},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const rq_backend_options options = {
        .processors = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0,
        .shared_memory = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 0,
    };
    rq_model *model = NULL;
    rq_error err;
    if (rq_model_open(&model, DEMO_MODEL, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return 1;
    }
    demo = rq_model_network(model);
    int failed = run_cases("cpu", "cpu", PLAIN, options);
    for (int mode = EXACT; mode <= DEFAULT; mode++)
        failed += run_cases("cpu", "cpu", mode, options) +
                  run_cases(tested_gpu(), tested_gpu(), mode, options) +
                  run_with_host_experts(mode, options);
    failed += run_in_fp8(options) + run_from_disk(options);
    rq_model_close(model);
    return failed > 0;
}
